"""PyTorch's ONNX exporter against the toolkit's, on one small model per family, at sizes other than the traced one.

Weights are random. Each export runs in its own process, on one thread, with a CPU time limit. Results are cached
under --work.
"""

import json
import multiprocessing
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from common import parse_arguments, report_results

from toolkit import ToolkitError, export_model
from toolkit.exporting.output_suppression import suppress_output
from toolkit.exporting.random_weights import reinitialize_degenerate_weights
from toolkit.exporting.reference import ReferenceModel
from toolkit.runtime.model import read_model
from toolkit.runtime.session import open_session

TORCHVISION_MODELS = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5
mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t
swin_v2_t vgg11 vit_b_32 wide_resnet50_2
"""
TIMM_MODELS = """
coatnet_nano_rw_224 convnextv2_atto deit_tiny_patch16_224 dla34 edgenext_xx_small efficientformerv2_s0 efficientvit_b0
fastvit_t8 ghostnet_050 lcnet_035 levit_128s mixer_s32_224 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs
nf_regnet_b0 pit_ti_224 poolformer_s12 pvt_v2_b0 repvit_m0_9 resnest14d swin_tiny_patch4_window7_224
tf_efficientnet_lite0 tiny_vit_5m_224 vit_tiny_patch16_224+dynamic_img_size xcit_nano_12_p16_224
"""
MODELS = [
    *(f"torchvision:{name}" for name in TORCHVISION_MODELS.split()),
    *(f"timm:{name}" for name in TIMM_MODELS.split()),
]
TRACE_SIZE = 224
INPUT_SHAPES = (
    (3, TRACE_SIZE, TRACE_SIZE),
    (1, 160, 160),
    (1, 256, 256),
    (2, 199, 301),
    (1, 96, 288),
)  # batch, height, width
TOLERANCE = 1e-4  # relative to the largest logit


def build_reference(model_spec) -> ReferenceModel:
    """`model_spec` is LIBRARY:NAME, followed by +FLAG for each boolean argument of timm's to enable."""
    library, name = model_spec.split(":")
    name, *flags = name.split("+")
    torch.manual_seed(0)
    if library == "timm":
        module = timm.create_model(name, pretrained=False, **dict.fromkeys(flags, True))
    else:
        module = torchvision.models.get_model(name)
    reinitialize_degenerate_weights(module, 3, (TRACE_SIZE, TRACE_SIZE))
    return ReferenceModel(module.eval(), 3)


def export_with_torch(reference: ReferenceModel, path):
    dynamic_shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO),)
    example_inputs = (reference.generate_images((2, TRACE_SIZE, TRACE_SIZE)),)
    torch.onnx.export(reference.module, example_inputs, path, dynamic_shapes=dynamic_shapes)
    return {}


def export_with_toolkit(reference: ReferenceModel, path):
    limits = export_model(reference.module, path, TRACE_SIZE).limits
    return {"takes": limits.sizes.describe_supported_sizes() if any(limits.free[1:]) else "one size"}


def is_shape_declared(path, input_shape):
    try:
        read_model(path).validate_shape(input_shape[1:], input_shape[0])
    except ToolkitError:
        return False
    return True


def verify_export(reference: ReferenceModel, path):
    """Compare the file at `path` with `reference` at each of INPUT_SHAPES.

    The file's metadata must not declare a shape that PyTorch rejects.
    """
    session = open_session(path, threads=1)
    has_metadata = bool(session.get_modelmeta().custom_metadata_map.get("toolkit"))
    failures = []
    supported_count = 0
    for input_shape in INPUT_SHAPES:
        size_text = f"{input_shape[1]}x{input_shape[2]}"
        expected = reference.get_logits(input_shape)
        if expected is None:
            if has_metadata and is_shape_declared(path, input_shape):
                failures.append(f"claims {size_text}")
            continue
        supported_count += 1
        try:
            actual = session.run(None, {session.get_inputs()[0].name: reference.generate_images(input_shape).numpy()})[
                0
            ]
        except Exception:
            failures.append(f"fails at {size_text}")
            continue
        if actual.shape != expected.shape or not np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max():
            failures.append(f"wrong at {size_text}")
    return {"verdict": ", ".join(failures) or "right", "sizes": supported_count}


def export_and_verify(model_spec, export, timeout_seconds, result_path):
    """Runs in a child process. Before each stage, `result_path` gets the verdict that applies if the process dies."""
    torch.set_num_threads(1)
    with suppress_output(), tempfile.TemporaryDirectory() as directory:
        reference = build_reference(model_spec)
        model_path = Path(directory, "model.onnx")
        result_path.write_text(json.dumps({"verdict": f"no answer in {timeout_seconds} s"}), encoding="utf-8")
        start_time = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)  # SIGPROF has no handler, so it terminates the process
        try:
            result = {"verdict": "crashes the runtime", **export(reference, model_path)}
        except (torch.onnx.OnnxExporterError, ToolkitError):
            result = {"verdict": "refuses"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        result["seconds"] = time.process_time() - start_time
        result_path.write_text(json.dumps(result), encoding="utf-8")
        if result["verdict"] != "refuses":
            try:
                result |= verify_export(reference, model_path)
            except ToolkitError:
                result["verdict"] = "cannot be loaded"
            result_path.write_text(json.dumps(result), encoding="utf-8")


def measure_exporter(model_spec, exporter_name):
    cache_path = args.work / "exporters" / exporter_name / f"{model_spec.replace(':', '-')}.json"
    if not cache_path.exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = cache_path.with_suffix(".partial")
        process_arguments = model_spec, *exporters[exporter_name], partial_path
        process = multiprocessing.get_context("fork").Process(target=export_and_verify, args=process_arguments)
        process.start()
        process.join()
        partial_path.rename(cache_path)
    return json.loads(cache_path.read_text(encoding="utf-8"))


args = parse_arguments(__doc__, models=",".join(MODELS), exporters="stock,ours", stock_seconds=60, our_seconds=120)
exporters = {"stock": (export_with_torch, args.stock_seconds), "ours": (export_with_toolkit, args.our_seconds)}
rows = []
for model_spec in args.models.split(","):
    row = {"model": model_spec}
    for name in args.exporters.split(","):
        row |= {f"{name} {key}": value for key, value in measure_exporter(model_spec, name).items()}
    print(row, file=sys.stderr, flush=True)
    rows.append(row)
report_results(args, "exporters", rows, torch=str(torch.__version__), timm=timm.__version__)
