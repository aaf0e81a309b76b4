"""Loads and runs a model at one input shape in a subprocess.

An unsupported shape may crash the runtime, and load time and peak memory are meaningful only in a fresh process.
"""

import os
import pickle
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from toolkit.errors import ToolkitError
from toolkit.records.nvidia import query_gpu
from toolkit.runtime.backends.base import Backend, BackendConfig, InputShape
from toolkit.runtime.session import format_runtime_error

RUN_COUNT = 3


@dataclass(frozen=True)
class SubprocessCheckResult:
    load_ms: float
    host_memory_mb: float | None
    device_memory_mb: float | None
    class_count: int
    on_cpu: tuple[str, ...]
    computed_in: str | None


def run_subprocess_check(backend: Backend, config: BackendConfig, shape: InputShape) -> SubprocessCheckResult:
    """Measure the model at `shape`. Raises ToolkitError if it fails or crashes the subprocess."""
    package_parent = str(Path(__file__).parents[2])
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_parent]))
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],  # -P: never import from the working directory
        input=pickle.dumps((backend, config, shape)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"},
    )
    if process.returncode or not process.stdout:
        raise ToolkitError(
            f"The model crashed {backend.runtime} on input {list(shape)} (exit status {process.returncode})."
        )
    result: SubprocessCheckResult | str = msgspec.json.decode(
        process.stdout.splitlines()[-1], type=SubprocessCheckResult | str
    )
    if isinstance(result, str):
        raise ToolkitError(f"The model cannot take input {list(shape)}: {result}")
    return result


def _measure_model(backend: Backend, config: BackendConfig, shape: InputShape) -> SubprocessCheckResult:
    if reason := backend.get_unavailable_reason():  # also loads the libraries, outside the timed section
        raise ToolkitError(reason)
    tensor = np.ones(shape, config.dtype)
    mb_before = _get_device_memory_mb(backend)
    start_time = time.perf_counter()
    loaded = backend.open(config)(shape)
    load_ms = (time.perf_counter() - start_time) * 1e3
    for _ in range(RUN_COUNT):  # the runtime plans its memory on the second call
        scores = loaded.call(tensor)[config.outputs[0]]
    if not scores.size or (shape[0] > 1 and len(scores) != shape[0]):
        raise ValueError(f"its output has shape {list(scores.shape)}, not a row for each image")
    mb_after = _get_device_memory_mb(backend)
    return SubprocessCheckResult(
        load_ms=load_ms,
        host_memory_mb=_get_peak_memory_mb(),
        device_memory_mb=None if mb_before is None or mb_after is None else mb_after - mb_before,
        class_count=max(2, scores.size // shape[0]),  # a single score represents two classes
        on_cpu=loaded.on_cpu,
        computed_in=loaded.computed_in,
    )


def _get_peak_memory_mb() -> float | None:
    """Return this process's peak resident memory, in MB."""
    if sys.platform == "linux":  # getrusage would report the parent's peak, which survives exec
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024 / 1e6
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _get_device_memory_mb(backend: Backend) -> float | None:
    """Return the memory in use on all NVIDIA GPUs in MB, or None if it is unknown or `backend` uses no device."""
    used_mib = [value for value in query_gpu("memory.used") if value.isdigit()] if backend.on_device else []
    return sum(map(int, used_mib)) * 2**20 / 1e6 if used_mib else None


if __name__ == "__main__":
    try:
        result: SubprocessCheckResult | str = _measure_model(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        result = format_runtime_error(error)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(result))
