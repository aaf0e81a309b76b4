"""OpenVINO on the CPU, reading the same ONNX file.

It is fastest with static shapes, so the model is compiled for each input shape, and the modes are equivalent.
"""

import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError, summarize_error
from toolkit.records.machine import count_usable_cores
from toolkit.records.settings import PLAIN_SETTINGS, SessionSettings
from toolkit.runtime.backends.base import (
    Backend,
    BackendConfig,
    InferenceCall,
    InputShape,
    LoadedModel,
    NamedOutputs,
    NodeTime,
)

PRECISION_NAMES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "u8": "int8", "i8": "int8"}
NON_COMPUTE_LAYERS = ("Const", "Input", "Output", "Reorder", "Reshape", "Convert")
MIN_ZERO_COPY_BYTES = 1 << 18  # a smaller input is faster to copy than to wrap in a tensor
SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+: ?")


class OpenVino(Backend):
    name = "openvino"
    runtime = "OpenVINO"
    precisions = ("fp32", "int8")
    packages = ("openvino",)
    install_hint = 'For OpenVINO: pip install "onnx-cnn-toolkit[openvino]"'
    compiles_each_shape = True

    def __init__(self, float_type: str = "f32") -> None:
        self.float_type = float_type  # the type that floating-point layers are computed in

    def load_libraries(self) -> str | None:
        try:
            capabilities = _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        except ModuleNotFoundError:
            return "the extra openvino is not installed"
        except (ImportError, RuntimeError) as error:
            return summarize_error(error)
        return "this processor has no bf16" if self.float_type == "bf16" and "BF16" not in capabilities else None

    def list_settings(self) -> list[SessionSettings]:
        return [PLAIN_SETTINGS]

    def with_bf16(self) -> Backend:
        return OpenVino("bf16")

    def open(self, config: BackendConfig) -> Callable[[InputShape], LoadedModel]:
        def load(shape: InputShape) -> LoadedModel:
            compiled = self._compile(config, shape)
            return LoadedModel(
                _create_call(compiled.create_infer_request(), config.outputs),
                computed_in=_get_layer_precisions(compiled),
            )

        return load

    def _build_properties(self, config: BackendConfig) -> dict[str, object]:
        return {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": config.threads or count_usable_cores(),
            # By default it uses bf16 where supported, and quantizes the inputs of layers with compressed weights.
            "INFERENCE_PRECISION_HINT": self.float_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "ENABLE_CPU_PINNING": False,  # otherwise all models and processes are pinned to the same cores
        }

    def _compile(self, config: BackendConfig, shape: InputShape, **properties: object) -> Any:
        try:
            full_model = _get_core().read_model(config.source)
            results = [full_model.output(name).get_node() for name in config.outputs]
            model = _import_openvino().Model(results, full_model.get_parameters())
            model.reshape(list(shape))
            return _get_core().compile_model(model, "CPU", self._build_properties(config) | properties)
        except Exception as error:  # its front ends' exceptions share no base class
            model_name = config.source.name if isinstance(config.source, Path) else "the model"
            reason = SOURCE_LOCATION.sub("", " ".join(str(error).split()))
            raise ToolkitError(f"OpenVINO cannot load {model_name}: {summarize_error(ToolkitError(reason))}") from error

    def profile(self, config: BackendConfig, tensor: np.ndarray, run_count: int) -> list[NodeTime]:
        request = self._compile(config, tensor.shape, PERF_COUNT=True).create_infer_request()
        for _ in range(run_count):
            request.infer(tensor)
        # It reports each node's mean over the runs.
        nodes = [node for node in request.profiling_info if node.status == node.Status.EXECUTED]
        return [(node.node_type, node.node_name, node.real_time.total_seconds() * 1e3) for node in nodes] * run_count

    def generate_deployment_code(self, config: BackendConfig, shape: InputShape) -> list[str]:
        return [
            "import openvino",
            "core = openvino.Core()",
            f"model = core.read_model({str(config.source)!r})",
            f"model.reshape({list(shape)})",
            f"settings = {self._build_properties(config)}",
            "request = core.compile_model(model, 'CPU', settings).create_infer_request()",
            "def run(images):",
            f"    return request.infer(images)[{config.outputs[0]!r}]",
        ]


def _create_call(request: Any, output_names: tuple[str, ...]) -> InferenceCall:
    """Return a call that runs `request` through its native base class, which skips the Python wrapper's dispatch."""
    openvino = _import_openvino()
    lock = threading.Lock()  # a request runs one input at a time
    infer = openvino._pyopenvino.InferRequest.infer
    buffer = request.get_input_tensor().data
    indexed_names = list(enumerate(output_names))  # `_compile` orders the outputs in the same way

    def call_with_copy(tensor: np.ndarray) -> NamedOutputs:
        with lock:
            buffer[...] = tensor
            arrays = [*infer(request, {}, False, False).values()]  # share no outputs, decode no strings
        return {name: arrays[index] for index, name in indexed_names}

    def call_zero_copy(tensor: np.ndarray) -> NamedOutputs:
        shared = openvino.Tensor(tensor if tensor.flags.carray else tensor.copy(), True)
        with lock:
            arrays = [*infer(request, shared, False, False).values()]
        return {name: arrays[index] for index, name in indexed_names}

    return call_with_copy if buffer.nbytes < MIN_ZERO_COPY_BYTES else call_zero_copy


def _get_layer_precisions(compiled: Any) -> str:
    """Return the precisions of the layers of `compiled`, most frequent first, as in int8+fp32."""
    layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    precision_counts = Counter(
        PRECISION_NAMES.get(layer["runtimePrecision"].astype(str))
        for layer in layers
        if layer["layerType"].astype(str) not in NON_COMPUTE_LAYERS
    )
    return "+".join(name for name, _ in precision_counts.most_common() if name)


@cache
def _import_openvino() -> Any:
    """Import OpenVINO without its telemetry.

    The import writes an identifier to the home directory and sends a usage report, unless openvino_telemetry is
    missing. That package is hidden during the import, which leaves the user's settings unchanged.
    """
    telemetry = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        sys.modules.pop("openvino_telemetry", None)
        if telemetry:
            sys.modules["openvino_telemetry"] = telemetry
    return openvino


@cache
def _get_core() -> Any:
    return _import_openvino().Core()
