"""Queries of the NVIDIA driver, independent of whether torch and ONNX Runtime can use the GPUs."""

import ctypes
import subprocess
import sys

NO_DRIVER_MESSAGE = "no NVIDIA driver with a GPU was found"


def get_driver_cuda_major() -> int | None:
    """Return the latest major CUDA version that the driver supports, or None without a driver and a visible GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    error_code = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    return None if error_code else version.value // 1000


def query_gpu(field: str) -> list[str]:
    """Return nvidia-smi's value of `field` for each GPU, or [] if the query fails."""
    try:
        command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
