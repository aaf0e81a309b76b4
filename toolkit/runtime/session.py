"""Creates ONNX Runtime sessions that run on the requested provider or fail, with no silent fallback."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from toolkit import files
from toolkit.errors import ToolkitError
from toolkit.records.machine import count_usable_cores

PROVIDER_SUFFIX = "ExecutionProvider"
CPU, CUDA, TENSORRT, WEBGPU = (name + PROVIDER_SUFFIX for name in ("CPU", "CUDA", "Tensorrt", "WebGpu"))
LOG_LEVEL_FATAL = 4  # errors reach the caller as exceptions; logging would only repeat them
# With fixed shapes this optimizer turns a quantized MatMul over tokens into a Gemm, which then runs in fp32.
PINNED_CONFIG_ENTRY = ("optimization.disable_specified_optimizers", "MatMulAddFusion")
COMPUTE_OPERATORS = re.compile("Conv|Gemm|MatMul")
# A source file and line, then either a C++ signature or a function's bare name.
SOURCE_LOCATION = re.compile(
    r"\S+\.(cc|h|cpp):\d+ ((\S+ ){0,4}?\S*onnxruntime::[^ (]+\(.*?\)( const)?( \[with .*?\])? |[\w:]+ )?"
)

ort.disable_telemetry_events()


def get_short_name(provider: str) -> str:
    return provider.removesuffix(PROVIDER_SUFFIX).lower()


def format_runtime_error(error: BaseException) -> str:
    """Format `error` on one line, without ONNX Runtime's status codes, C++ signatures and source paths."""
    message = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", " ".join(str(error).split())
    )
    return SOURCE_LOCATION.sub("", message).strip() or type(error).__name__


def list_devices(provider: str) -> list[ort.OrtEpDevice]:
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]


def build_provider_list(provider: str, provider_options: dict[str, str], disable_tf32: bool = False) -> list[Any]:
    """Return the `providers` argument of InferenceSession. TensorRT falls back to CUDA for unsupported nodes."""
    # cuDNN's default, exhaustive search runs again for every new shape and can take seconds.
    cuda_options = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": str(int(not disable_tf32))}
    if provider == CUDA:
        return [(CUDA, cuda_options | provider_options)]
    fallbacks = [(CUDA, cuda_options)] if provider == TENSORRT else []
    return [(provider, provider_options) if provider_options else provider, *fallbacks]


def open_session(
    model: Path | bytes,
    provider: str | tuple[str, dict[str, str]] = CPU,
    threads: int | None = None,
    *,
    dimension_overrides: Mapping[str, int] | None = None,
    disable_tf32: bool = False,
    optimize: bool = True,
    spin: bool = True,
    profile_prefix: Path | None = None,
) -> ort.InferenceSession:
    """Create a session on `provider`, which is a name, or a name and its options.

    `dimension_overrides` fixes named dimensions. Without `spin`, idle threads sleep instead of busy-waiting.
    `profile_prefix` enables profiling, and is the path prefix of the trace file.
    """
    provider, provider_options = (provider, {}) if isinstance(provider, str) else provider
    options = ort.SessionOptions()
    options.log_severity_level = LOG_LEVEL_FATAL
    options.intra_op_num_threads = threads or count_usable_cores()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    if not spin:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if provider != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if profile_prefix:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_prefix)
    if dimension_overrides:
        options.add_session_config_entry(*PINNED_CONFIG_ENTRY)
        for name, value in dimension_overrides.items():
            options.add_free_dimension_override_by_name(name, value)
    try:
        source = str(model) if isinstance(model, Path) else model
        if provider == WEBGPU:  # a plug-in provider is selected by its device
            options.add_provider_for_devices(list_devices(provider)[:1], provider_options)
        providers = None if provider == WEBGPU else build_provider_list(provider, provider_options, disable_tf32)
        session = ort.InferenceSession(source, options, providers, enable_fallback=False)
    except Exception as error:  # the runtime's exceptions share no base class
        model_name = model.name if isinstance(model, Path) else "the model"
        raise ToolkitError(
            f"ONNX Runtime cannot load {model_name} on {get_short_name(provider)}: {format_runtime_error(error)}"
        ) from error
    if session.get_providers()[0] != provider:
        raise ToolkitError(f"ONNX Runtime could not start {get_short_name(provider)}, and would have used the CPU")
    return session


def list_cpu_fallback_nodes(session: ort.InferenceSession) -> tuple[str, ...]:
    """Return the convolutions and matrix products that fell back to the CPU from another provider."""
    if session.get_providers()[0] == CPU:
        return ()
    subgraphs = [subgraph for subgraph in session.get_provider_graph_assignment_info() if subgraph.ep_name == CPU]
    return tuple(
        node.name or node.op_type
        for subgraph in subgraphs
        for node in subgraph.get_nodes()
        if COMPUTE_OPERATORS.search(node.op_type)
    )


def profile_nodes(model: Path | bytes, feeds: Iterable[dict[str, Any]], **options: Any) -> list[dict[str, Any]]:
    """Run `model` on each of `feeds`, and return the profiler's node events. `options` go to `open_session`."""
    with files.create_native_output_directory() as directory:
        session = open_session(model, profile_prefix=Path(directory, "profile"), spin=False, **options)
        for feed in feeds:
            session.run(None, feed)
        # Some releases leave node names unescaped in the trace.
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    return [event for event in events if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")]
