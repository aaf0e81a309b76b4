"""A network in the search, with its ONNX files: the original, or a student."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from torch import nn

from toolkit import files
from toolkit.benchmarking.target import BenchTarget, create_timing_target
from toolkit.data.dataset import VALIDATION
from toolkit.data.leakage import SeenImages, create_selection_splits, load_inherited_images, load_seen_images_for_file
from toolkit.data.provenance import find_dataset, open_dataset_for_model, restore_splits, update_data_location
from toolkit.data.splits import Splits, split_dataset
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.exporting.network import export_network
from toolkit.exporting.onnx_file import create_file_card
from toolkit.exporting.pipeline import ExportJob, SourceGraph, write_exports
from toolkit.exporting.run_export import create_run_card
from toolkit.models.weights import load_model
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.cards import DEFAULT_INT8_SCHEME
from toolkit.records.runs import EpochRecord, Run, RunRecord
from toolkit.records.sizes import Size
from toolkit.runtime.classifier import get_model_warning
from toolkit.runtime.locate import open_model, read_export
from toolkit.runtime.model import Model, read_model
from toolkit.runtime.runner import resolve_class_count
from toolkit.tuning.options import TuneOptions

ORIGINAL = "original"


@dataclass(eq=False)
class ExportedNetwork:
    """A network with a `record` can be stored as a run."""

    name: str
    models: list[Model]  # the first is the source of the lower precisions
    seen: SeenImages
    record: RunRecord | None = None
    weights: bytes = b""
    history: tuple[EpochRecord, ...] = ()
    epochs: int | None = None  # of a student, over all rounds of training


def export_fp32(network: nn.Module, record: RunRecord, path: Path) -> Model:
    export_network(network.eval(), create_run_card(record, network), ExportJob({"fp32": path}))
    return read_model(path)


def is_checked_for(model: Model, keep: float) -> bool:
    """Whether `model` is a lower precision that passed the accuracy check for the goal `keep`."""
    return model.card is not None and {gate.keep for gate in model.card.gates} == {keep}


def list_missing_precisions(network: ExportedNetwork, options: TuneOptions) -> tuple[str, ...]:
    """The options' lower precisions that can be converted from the fp32 file of `network`, and that it lacks."""
    precisions = [model.precision for model in network.models]
    return tuple(p for p in options.lower_precisions if precisions[0] == "fp32" and p not in precisions)


def add_lower_precisions(
    network: ExportedNetwork, splits: Splits, size: Size, options: TuneOptions, output_directory: Path
) -> dict[str, str]:
    """Give `network` a file in each of the options' lower precisions that retains `options.keep` at `size`.

    Returns the reason for each precision that is left out.
    """
    source_model = network.models[0]
    missing = list_missing_precisions(network, options)
    if not missing:
        return {}
    card = create_file_card(source_model, source_model.get_main_size() if source_model.card else size)
    paths = {precision: output_directory / f"model.{precision}.onnx" for precision in missing}
    job = ExportJob(paths, missing, keep=options.keep)
    report = write_exports(
        SourceGraph(onnx.load(source_model.path), card, model=source_model, sizes=(size,)), job, lambda: splits
    )
    for file in report.written:
        converted_card = replace(card, precision=file.precision, gates=file.gates)
        network.models.append(replace(source_model, path=file.path, precision=file.precision, card=converted_card))
    return report.left_out


def open_original(
    source: Run | Path, options: TuneOptions, temporary_directory: Path, progress: ProgressCallback
) -> tuple[ExportedNetwork, BenchTarget]:
    """The model to tune, and that model with the validation images that select among the candidates."""
    if isinstance(source, Run):
        network, splits = _open_run(source, options, temporary_directory, progress)
    else:
        model = open_model(source, None, options.overrides)
        if model.card and model.card.min_recall:
            raise ToolkitError(
                f"{model.name} has a required recall, which a faster model would not keep. "
                "Tune the model that it was exported from, and then export the result with --min-recall."
            )
        if warning := get_model_warning(model):
            progress(LogMessage(warning))
        if options.dataset is None:
            progress(
                LogMessage(
                    "Without --dataset only threads and pinned shapes are tried, which do not change the outputs."
                )
            )
            return ExportedNetwork(ORIGINAL, [model], SeenImages()), create_timing_target(model)
        data = open_dataset_for_model(options.dataset, model.card.data if model.card else None, None, progress)
        seen = load_seen_images_for_file(model.card, source)
        model = resolve_class_count(model, data)
        labels = data.map_labels_to_outputs(model.classes, model.class_count or 0)
        network = ExportedNetwork(ORIGINAL, [model], seen)
        splits = create_selection_splits(data, model.card.data if model.card else None, labels, seen)
    if not len(images := ImageSet.from_split(splits, VALIDATION)):
        raise ToolkitError(
            f"{splits.dataset.name} has no validation images that the model was not trained on, "
            "and test images never select a candidate. Add training or validation images."
        )
    return network, BenchTarget(network.models[0], images)


def _open_run(
    run: Run, options: TuneOptions, temporary_directory: Path, progress: ProgressCallback
) -> tuple[ExportedNetwork, Splits]:
    record = run.record
    run.require_intact_weights()
    data = find_dataset(record.data, record.preparation.cap, progress, options.dataset)
    record = replace(record, data=update_data_location(record.data, data))
    splits = restore_splits(data, record.data, data.map_labels_to_outputs(record.classes, len(record.classes)))
    if VALIDATION not in splits.assignment:
        progress(
            LogMessage(f"{run.name} has no validation split. It is evaluated on training images, which favours it.")
        )
        splits = replace(splits, assignment=split_dataset(data, initial_assignment=splits.assignment).assignment)
    try:
        models = [read_export(run, "fp32")]
    except ToolkitError:
        models = [export_fp32(load_model(run, options.module), record, temporary_directory / "original.onnx")]
    for precision in options.lower_precisions:
        with suppress(ToolkitError):
            if _is_reusable(model := read_export(run, precision), options.keep):
                models.append(model)
    weights = files.read_bytes(run.weights_path)
    seen = load_inherited_images(run, data, progress)
    return ExportedNetwork(ORIGINAL, models, seen, record, weights, tuple(run.read_history())), splits


def _is_reusable(model: Model, keep: float) -> bool:
    """Whether the stored export `model` is the file that a conversion for the goal `keep` would give.

    The goal decides how many layers stay in fp32. Symmetric int8 is meant for TensorRT, and is slow on a CPU.
    """
    scheme = model.card.get_int8_scheme() if model.card else None
    return is_checked_for(model, keep) and scheme in (None, DEFAULT_INT8_SCHEME)
