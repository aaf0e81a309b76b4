"""Diagnostics: runs each device and back end, and suggests a fix for those that fail."""

import importlib.metadata
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from toolkit.errors import summarize_error
from toolkit.records.nvidia import NO_DRIVER_MESSAGE, get_driver_cuda_major

RUNTIME_WHEEL_PATTERN = re.compile(
    r"onnxruntime([-_](gpu|directml|openvino|qnn|rocm|migraphx|cann|training))?", re.IGNORECASE
)


@dataclass(frozen=True)
class Diagnostic:
    name: str
    state: Literal["works", "absent", "broken"]
    detail: str
    fix: str = ""


def run_diagnostics() -> Iterator[Diagnostic]:
    distributions = importlib.metadata.distributions()
    yield check_runtime_wheels({package.name.lower(): package.version for package in distributions if package.name})
    for package, run_checks in (("torch", _check_torch_devices), ("onnxruntime", _check_backends)):
        try:
            yield from run_checks()
        except Exception as error:  # a broken installation can raise any exception
            yield Diagnostic(package, "broken", summarize_error(error), f"Reinstall {package}.")


def check_runtime_wheels(installed_versions: dict[str, str]) -> Diagnostic:
    """Check that exactly one ONNX Runtime wheel is among `installed_versions`, which maps packages to versions."""
    wheels = sorted(name for name in installed_versions if RUNTIME_WHEEL_PATTERN.fullmatch(name))
    detail = ", ".join(f"{name} {installed_versions[name]}" for name in wheels)
    if len(wheels) == 1:
        return Diagnostic("runtime wheel", "works", detail)
    if not wheels:
        return Diagnostic("runtime wheel", "broken", "none is installed", "pip install onnxruntime")
    preferred_wheel = "onnxruntime-gpu" if "onnxruntime-gpu" in wheels else wheels[-1]
    fix = f"pip uninstall -y {' '.join(wheels)} && pip install {preferred_wheel}"
    return Diagnostic("runtime wheel", "broken", f"{detail} overwrite each other's files", fix)


def suggest_cuda_fix(runtime_cuda: str | None, driver_major: int, error_message: str) -> str:
    """Return the fix for an NVIDIA provider that fails with `error_message` although a driver is present.

    `runtime_cuda` is the CUDA version that ONNX Runtime was built for, and `driver_major` the newest major version
    that the driver supports.
    """
    from toolkit.runtime.backends.nvidia import MISSING_LIBRARIES, TENSORRT_MAJOR

    if not runtime_cuda:
        return 'pip uninstall -y onnxruntime && pip install "onnxruntime-gpu[cuda]"'
    cuda_major = int(runtime_cuda.partition(".")[0])
    if driver_major < cuda_major:
        return f"The NVIDIA driver supports CUDA {driver_major}. Update it to one that supports CUDA {cuda_major}."
    if error_message.startswith(MISSING_LIBRARIES):
        if re.search(r" (lib)?cu", error_message):
            extras = "cuda,cudnn" if "cudnn" in error_message else "cuda"
            return f'Install the CUDA {cuda_major} libraries: pip install "onnxruntime-gpu[{extras}]"'
        return (
            f'For TensorRT: pip install "tensorrt-cu{cuda_major}=={TENSORRT_MAJOR}.*", '
            "and add its tensorrt_libs directory to LD_LIBRARY_PATH (PATH on Windows). "
            f"The provider loads only version {TENSORRT_MAJOR}."
        )
    if "no kernel image" in error_message:
        return "This build of ONNX Runtime has no kernels for this card. Use one that has, or --provider webgpu."
    return "The driver and libraries are present. Check the GPU's free memory with nvidia-smi, or use --provider cpu."


def _check_torch_devices() -> Iterator[Diagnostic]:
    import torch

    from toolkit.models.architectures import get_architecture
    from toolkit.models.networks import BuiltInNetwork
    from toolkit.runtime.backends import CUDA
    from toolkit.training.devices import describe_unusable_gpu

    gpu_count = torch.cuda.device_count() if get_driver_cuda_major() else 0
    for device in ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]:
        try:
            logits = BuiltInNetwork(get_architecture("residual5")).to(device)(torch.rand(2, 3, 32, 32, device=device))
            logits.square().mean().backward()
            if not logits.isfinite().all():
                raise RuntimeError("the logits are not finite")
            suffix = "" if device == "cpu" else f" on {torch.cuda.get_device_name(device)}"
            yield Diagnostic(f"torch {device}", "works", f"torch {torch.__version__} ran a training step{suffix}")
        except RuntimeError as error:
            yield Diagnostic(
                f"torch {device}", "broken", summarize_error(error), describe_unusable_gpu() or "Reinstall torch."
            )
    if not get_driver_cuda_major():
        yield Diagnostic("torch cuda", "absent", NO_DRIVER_MESSAGE, CUDA.install_hint)
    elif not torch.cuda.device_count():
        yield Diagnostic(
            "torch cuda", "broken", "there is a GPU, but torch cannot use it", describe_unusable_gpu() or ""
        )


def _check_backends() -> Iterator[Diagnostic]:
    import onnxruntime as ort

    from toolkit.runtime.backends import CPU, CUDA, list_installed_backends
    from toolkit.runtime.backends.nvidia import Nvidia

    for name, backend in list_installed_backends().items():
        if (error_message := backend.self_test_error) is None:
            detail = f"{backend.runtime} ran a small network correctly. {backend.get_timing_warning() or ''}"
            yield Diagnostic(f"provider {name}", "works", detail.rstrip(". "))
        elif isinstance(backend, Nvidia) and (driver_major := get_driver_cuda_major()):
            fix = suggest_cuda_fix(getattr(ort, "cuda_version", None), driver_major, error_message)
            yield Diagnostic(f"provider {name}", "broken" if backend is CUDA else "absent", error_message, fix)
        else:
            yield Diagnostic(
                f"provider {name}", "broken" if backend is CPU else "absent", error_message, backend.install_hint
            )
