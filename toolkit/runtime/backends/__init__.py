"""The registry of back ends, and their selection by name and precision."""

from collections.abc import Sequence

import onnxruntime as ort

from toolkit.errors import ToolkitError
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.cards import PRECISIONS
from toolkit.records.nvidia import get_driver_cuda_major
from toolkit.runtime import session
from toolkit.runtime.backends.base import Backend
from toolkit.runtime.backends.nvidia import Cuda, TensorRt
from toolkit.runtime.backends.openvino import OpenVino
from toolkit.runtime.backends.providers import Cpu, Provider
from toolkit.runtime.backends.webgpu import WebGpu

CPU = Cpu(session.CPU)
CUDA = Cuda(session.CUDA)
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (CPU, OpenVino(), CUDA, TensorRt(session.TENSORRT), WebGpu(session.WEBGPU))
}
# No file has these precisions. Each maps to the precision of the file whose floating-point layers then run in bf16.
BF16_FILES = {"bf16": "fp32", "int8+bf16": "int8"}


def list_installed_backends() -> dict[str, Backend]:
    """Return `BACKENDS` and the other providers of the installed ONNX Runtime, except Azure's, which runs remotely."""
    providers = map(Provider, ort.get_available_providers())
    return BACKENDS | {provider.name: provider for provider in providers if provider.name not in (*BACKENDS, "azure")}


def get_file_precision(precision: str) -> str:
    """Return the precision of the file that runs for the requested `precision`."""
    if (file_precision := BF16_FILES.get(precision.lower(), precision.lower())) not in PRECISIONS:
        raise ToolkitError(f"Unknown precision {precision!r}. Choose from {', '.join([*PRECISIONS, *BF16_FILES])}.")
    return file_precision


def list_default_backends(precision: str = "fp32") -> list[Backend]:
    """Return the available default back ends for `precision`, the preferred one last. The CPU is the fallback."""
    suitable = [backend for backend in (CPU, CUDA) if precision in backend.precisions]
    return [backend for backend in suitable if not backend.get_unavailable_reason()] or [CPU]


def report_cuda_fallback(progress: ProgressCallback) -> None:
    """Report why the default back end is the CPU, if this machine has an NVIDIA GPU that the provider cannot use."""
    if get_driver_cuda_major() and (reason := CUDA.get_unavailable_reason()):
        progress(LogMessage(f"Using the CPU, because the CUDA provider cannot run: {reason}. See toolkit doctor."))


def list_default_precisions() -> tuple[str, ...]:
    """Return the preferred precisions of the available default back ends, fp32 first."""
    return tuple(dict.fromkeys(precision for backend in list_default_backends() for precision in backend.precisions))


def configure_backends(backends: Sequence[Backend], precision: str) -> list[Backend]:
    """Return the `backends` that support `precision`, configured for it. Raises ToolkitError if none does."""
    if precision.lower() not in BF16_FILES:
        return list(backends)
    if not (supported := [variant for backend in backends if (variant := backend.with_bf16())]):
        raise ToolkitError(f"--precision {precision} needs --provider openvino.")
    for backend in supported:
        if reason := backend.get_unavailable_reason():
            raise ToolkitError(f"--precision {precision} cannot run: {reason}.")
    return supported


def choose_backend(name: str | None, precision: str = "fp32") -> Backend:
    """Return the back end called `name`, or the default for `precision` if `name` is None or "auto".

    Raises ToolkitError if it is unknown or unavailable.
    """
    if name is None or name == "auto":
        return configure_backends(list_default_backends(precision)[-1:], precision)[0]
    installed = list_installed_backends()
    backend = installed.get(name.lower().removesuffix("executionprovider"))
    if backend is None:
        raise ToolkitError(f"Unknown provider {name!r}. This installation offers {', '.join(installed)}.")
    if reason := backend.get_unavailable_reason():
        raise ToolkitError(f"--provider {name} cannot run: {reason}. See toolkit doctor, or use --provider cpu.")
    return configure_backends([backend], precision)[0]
