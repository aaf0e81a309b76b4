"""Where training runs: the device, its compute precision and its memory."""

import ctypes
import os
import platform
import re
import warnings
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from toolkit.errors import ToolkitError, summarize_error
from toolkit.records.machine import count_usable_cores
from toolkit.records.nvidia import get_driver_cuda_major, query_gpu

MAX_GPU_RESIDENT_FRACTION = 0.4  # of the free memory
MAX_CPU_RESIDENT_BYTES = 1 << 28  # the image store is in host memory already, so only a small copy is worth keeping
# Parameter numbers of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def get_cuda_error(device: torch.device) -> str | None:
    """The error of a trial convolution and matrix product on `device`, or None if they succeed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if not torch.cuda.is_available():
                return "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA"
            ones = torch.ones(1, 1, 3, 3, device=device)
            (torch.nn.functional.conv2d(ones, ones).relu()[0, 0] @ ones[0, 0, :1]).sum().item()
    except RuntimeError as error:
        return summarize_error(error)
    return None


def describe_unusable_gpu() -> str | None:
    """If this machine has an NVIDIA card that torch cannot use, a message that says so, why, and what to do."""
    if not (driver := get_driver_cuda_major()) or not (cuda_error := get_cuda_error(torch.device("cuda"))):
        return None
    gpu_name, capability = (next(iter(query_gpu(field)), "") for field in ("name", "compute_cap"))
    cause = _diagnose_cuda_failure(driver, capability) or cuda_error
    return f"torch cannot use this machine's {gpu_name or 'NVIDIA card'}: {cause}."


def _diagnose_cuda_failure(driver: int, capability: str) -> str | None:
    """The usual causes, with their fixes. Reinstalling from PyPI fixes none of them, since it gives the same build."""
    if not torch.version.cuda:
        return "this build has no CUDA. Install one that has, from PyTorch's own wheel index"
    if driver < (required_version := int(torch.version.cuda.split(".")[0])):
        return (
            f"it needs CUDA {required_version}, and the driver supports only {driver}. "
            f"Update the driver, or install torch from PyTorch's own wheel index for CUDA {driver}"
        )
    min_capability = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if (capability := capability.replace(".", "")).isdigit() and int(capability) < min_capability:
        return (
            f"the card is sm_{capability}, and this build needs sm_{min_capability} or later. "
            "Install torch from PyTorch's own wheel index for an older CUDA"
        )
    return None


def _require_gpu_per_process(name: str) -> None:
    """NCCL hangs if two processes share a GPU, or if one that found none has gone to the CPU."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if process_count == 1 or not torch.cuda.is_available():
        return
    if ":" in name:
        raise ToolkitError(f"{process_count} processes cannot share --device {name}. Use --device cuda.")
    if process_count > (gpu_count := torch.cuda.device_count()):
        raise ToolkitError(
            f"torchrun started {process_count} processes for {gpu_count} GPU(s). "
            f"Use --nproc-per-node {gpu_count}, or --device cpu."
        )


def choose_device(name: str | None) -> torch.device:
    """The named device, or for None a GPU that passes a trial computation, else the CPU."""
    name = (name or "auto").lower()
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ToolkitError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if name != "cpu":
        _require_gpu_per_process(name)
        device = torch.device(name if ":" in name else f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        if (cuda_error := get_cuda_error(device)) is None:
            torch.cuda.set_device(device)
            return device
        if name != "auto":
            raise ToolkitError(f"--device {name} cannot run: {cuda_error}. See toolkit doctor, or use --device cpu.")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(count_usable_cores())
    _keep_freed_memory()
    return torch.device("cpu")


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def get_compute_dtype(device: torch.device, mixed_precision: bool) -> torch.dtype:
    """bf16 only where the hardware has it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_bf16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if mixed_precision and has_bf16 else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def configure_cudnn(device: torch.device, *, benchmark: bool) -> AbstractContextManager[object]:
    """Keep fp32 from being rounded to TF32. With `benchmark`, cuDNN times its kernels for each new shape."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False)


def describe_device(device: torch.device, mixed_precision: bool) -> str:
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    return f"{name}, {'bf16' if get_compute_dtype(device, mixed_precision) == torch.bfloat16 else 'fp32'}"


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    """Whether images of `byte_count` bytes may stay on the device for the whole run."""
    if device.type == "cuda":
        return byte_count < MAX_GPU_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]
    return byte_count < MAX_CPU_RESIDENT_BYTES


def upload_array(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait."""
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
