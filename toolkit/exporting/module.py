"""Exports an arbitrary PyTorch module."""

import copy
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from toolkit.data.leakage import SeenImages
from toolkit.data.provenance import create_data_record
from toolkit.data.sources import open_dataset
from toolkit.errors import ExportError, ToolkitError, summarize_error
from toolkit.exporting.network import export_network
from toolkit.exporting.onnx_file import create_calibration_splits
from toolkit.exporting.pipeline import ExportJob, ExportReport
from toolkit.exporting.reference import ReferenceModel
from toolkit.exporting.writing import get_precision_paths
from toolkit.models.heads import list_configured_heads
from toolkit.models.layers import NormalizedModel
from toolkit.models.networks import count_parameters
from toolkit.models.weights import serialize_tensors
from toolkit.records.cards import Int8Scheme, ModelCard
from toolkit.records.machine import require_memory
from toolkit.records.normalization import Normalization, parse_normalization
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Size, compute_crop_fraction, get_height_width, parse_size

MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf limits an ONNX file to 2 GiB
VERIFY_BYTES_PER_PIXEL = 2048


@dataclass(frozen=True)
class ModuleOptions:
    """The metadata of an export that cannot be derived from the module."""

    size: Size = 224
    channels: int = 3
    normalization: Normalization | None = None
    classes: tuple[str, ...] | int | None = None  # the class names, or the class count
    crop: float | None = None  # replaces the crop of `preparation`, by torchvision's rule
    licence: str | None = None
    preparation: PreprocessingConfig | None = None  # of published weights


def export_model(  # noqa: PLR0913, PLR0917 - the public interface
    module: nn.Module,
    path: str | os.PathLike[str],
    input_size: Size | str = 224,
    channels: int = 3,
    normalize: object = None,
    classes: Iterable[str] | int | None = None,
    *,
    resize: int | None = None,
    precision: str = "fp32",
    int8_scheme: Int8Scheme | None = None,
    dataset: str | os.PathLike[str] | None = None,
    with_preprocessing: bool = False,
) -> ExportReport:
    """Write `module` as one ONNX file that is verified at many sizes, or raise ToolkitError and write nothing.

    `normalize` is "imagenet", "none" or (mean, std), and is added to the graph. With None the file has the
    module's input. `resize` records a resize-then-crop rule. int8 and fp16 need a `dataset`. `module` is not changed.
    `int8_scheme` is "asymmetric" (the default, for CPUs) or "symmetric" (for TensorRT). With `with_preprocessing`, the
    file takes uint8 RGB `pixels` of any size, resizes them to `input_size`, and outputs `probabilities`.

        toolkit.export_model(network, "mine.onnx", input_size=64, normalize="imagenet", classes=["cat", "dog"])
    """
    size = parse_size(input_size)
    class_spec = classes if classes is None or isinstance(classes, int) else tuple(map(str, classes))
    normalization = None if normalize is None else parse_normalization(normalize)
    job = ExportJob(
        get_precision_paths(Path(path), [precision]),
        (precision.lower(),),
        os.fspath(dataset) if dataset else None,
        with_preprocessing=with_preprocessing,
    ).with_int8_scheme(int8_scheme)
    report = export_module(
        module, ModuleOptions(size, channels, normalization, class_spec, compute_crop_fraction(size, resize)), job
    )
    if report.left_out:
        raise ExportError(f"{precision} was not written. {' '.join(report.left_out.values())}")
    return report


def export_module(module: nn.Module, options: ModuleOptions, job: ExportJob) -> ExportReport:
    height, width = get_height_width(options.size)
    channels = options.channels
    normalization = options.normalization
    require_memory(
        VERIFY_BYTES_PER_PIXEL * height * width, f"Verifying at {height}x{width}", "Use a smaller input size."
    )
    if channels not in (1, 3):
        raise ToolkitError(f"channels is {channels}. An image has 1 (grayscale) or 3 (RGB).")
    if normalization is None and (job.dataset or job.with_preprocessing):
        subject = "A dataset" if job.dataset else "with_preprocessing"
        raise ToolkitError(f'{subject} requires a normalization. Pass normalize, which may be "none".')
    if normalization:
        normalization.validate(channels)
    class_names = options.classes if isinstance(options.classes, tuple) else None
    class_count = len(options.classes) if isinstance(options.classes, tuple) else options.classes
    module_copy = _copy_module(module)
    if list_configured_heads(module_copy):
        from toolkit.models.sources.timm_models import require_classifier

        require_classifier(module_copy, class_count)
    dataset = open_dataset(job.dataset, progress=job.progress, pixel_range=None) if job.dataset else None
    weights = serialize_tensors(
        {name: value for name, value in module_copy.state_dict().items() if isinstance(value, Tensor)}
    )
    if len(weights) > MAX_WEIGHT_BYTES:
        raise ExportError(f"The weights take {len(weights) / 1e9:.1f} GB, and an ONNX file is limited to 2 GB.")
    preparation = replace(options.preparation or PreprocessingConfig(3), channels=1 if channels == 1 else 3)
    if options.crop:
        preparation = replace(preparation, crop=options.crop, crop_mode="torchvision")
    card = ModelCard(
        precision="fp32",
        classes=class_names,
        preparation=preparation,
        normalization="in graph" if normalization else "unknown",
        main_size=options.size,
        trained_sizes=(),
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        parameters=count_parameters(module_copy),
        mean=normalization.mean if normalization else None,
        std=normalization.std if normalization else None,
        licence=options.licence,
    )
    del weights
    network = NormalizedModel(module_copy, normalization or Normalization()).eval()
    reference = ReferenceModel(network, channels)
    reference.require_shape((height, width))
    output_count = reference.compute_logits(reference.generate_images((1, height, width))).shape[1]
    if class_count not in (None, output_count, max(2, output_count)):
        raise ToolkitError(f"The model has {output_count} outputs, but {class_count} classes were given.")
    splits = create_calibration_splits(dataset, card, max(2, output_count), SeenImages()) if dataset else None
    if splits is None:
        return export_network(network, card, job)
    return export_network(network, replace(card, data=create_data_record(splits)), job, lambda: splits)


def _copy_module(module: nn.Module) -> nn.Module:
    """Return an unwrapped fp32 copy of `module`, on the CPU and in eval mode."""
    if not isinstance(module, nn.Module):
        raise ToolkitError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    # Non-leaf tensors that a module cached during a training step cannot be deep-copied.
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    non_leaf_tensors = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    detached = {id(tensor): tensor.detach().clone() for tensor in non_leaf_tensors}
    try:
        return copy.deepcopy(module, detached).cpu().float().eval()
    except Exception as error:
        raise ExportError(f"The module cannot be copied to the CPU: {summarize_error(error)}") from error
