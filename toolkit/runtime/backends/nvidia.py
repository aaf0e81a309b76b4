"""ONNX Runtime's CUDA and TensorRT providers."""

import ctypes
import hashlib
import io
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnxruntime as ort

from toolkit import files
from toolkit.errors import ToolkitError
from toolkit.records.machine import get_cache_directory
from toolkit.records.nvidia import NO_DRIVER_MESSAGE, get_driver_cuda_major
from toolkit.runtime.backends.base import BackendConfig, InputShape, LoadedModel
from toolkit.runtime.backends.providers import Provider, serialize_calls

TENSORRT_MAJOR = 10
MISSING_LIBRARIES = "missing shared libraries"
# Linux and Windows file names. `{cuda}` is the major version of CUDA that ONNX Runtime was built for.
CUDA_LIBRARIES = (
    ("libcudart.so.{cuda}", "cudart64_{cuda}.dll"),
    ("libcublasLt.so.{cuda}", "cublasLt64_{cuda}.dll"),
    ("libcublas.so.{cuda}", "cublas64_{cuda}.dll"),
    ("libcurand.so.10", None),
    ("libcudnn.so.9", "cudnn64_9.dll"),  # loaded with dlopen; every convolution needs it
)
TENSORRT_LIBRARIES = (
    (f"libnvinfer.so.{TENSORRT_MAJOR}", f"nvinfer_{TENSORRT_MAJOR}.dll"),
    (f"libnvonnxparser.so.{TENSORRT_MAJOR}", f"nvonnxparser_{TENSORRT_MAJOR}.dll"),
)
# The provider captures a graph again on each thread's first call. An allocation or a synchronous copy on another
# thread, even for another session, would invalidate that capture.
CAPTURE_LOCK = threading.Lock()


class Nvidia(Provider):
    device = "cuda"
    setup_lines = ("onnxruntime.preload_dlls()",)
    libraries: tuple[tuple[str, str | None], ...] = CUDA_LIBRARIES
    install_hint = "If this machine has an NVIDIA GPU, install its driver; in a container, pass the GPU in."

    def load_libraries(self) -> str | None:
        if not get_driver_cuda_major():
            return NO_DRIVER_MESSAGE
        if reason := super().load_libraries():
            return reason
        missing_libraries = self.find_missing_libraries()
        return f"{MISSING_LIBRARIES}: {', '.join(missing_libraries)}" if missing_libraries else None

    def list_libraries(self) -> list[str]:
        """The file names of the shared libraries that the provider needs on this platform, except the driver's."""
        names = (windows if sys.platform == "win32" else linux for linux, windows in self.libraries)
        return [name.format(cuda=ort.cuda_version.partition(".")[0]) for name in names if name]

    def find_missing_libraries(self) -> list[str]:
        """Load the provider's libraries, and return the names of those that the dynamic loader cannot load."""
        with redirect_stdout(io.StringIO()):  # it prints its failures, and omits those of cuDNN and TensorRT
            ort.preload_dlls()
        missing = []
        for name in self.list_libraries():
            try:
                ctypes.CDLL(name, winmode=0)  # on Windows, search PATH as ONNX Runtime does
            except OSError:
                missing.append(name)
        return missing


class Cuda(Nvidia):
    modes = (*Provider.modes, "graph")
    capture_option = "enable_cuda_graph"
    tunable_options: Mapping[str, str] = {"prefer_nhwc": "1", "fuse_conv_bias": "1"}

    def open(self, config: BackendConfig) -> Callable[[InputShape], LoadedModel]:
        load = super().open(config)
        return serialize_calls(load, CAPTURE_LOCK) if config.mode == "graph" else load


class TensorRt(Nvidia):
    """An engine takes minutes to build, so one covers all the expected shapes, and engines are cached on disk."""

    compiles_each_shape = True
    libraries = (*CUDA_LIBRARIES, *TENSORRT_LIBRARIES)

    def shares_session(self, config: BackendConfig, shape: InputShape) -> bool:
        if not (config.shapes and super().shares_session(config, shape)):
            return False
        min_shape, max_shape = _get_shape_range(config)
        return bool(np.all(min_shape <= shape) and np.all(shape <= max_shape))  # an engine rejects other shapes

    def build_provider_options(self, config: BackendConfig) -> dict[str, str]:
        if config.int8_scheme == "asymmetric":
            raise ToolkitError(
                "TensorRT requires symmetric int8, and this file's int8 scheme is asymmetric. "
                "Export it again with --int8-scheme symmetric."
            )
        options = {f"trt_{precision}_enable": str(config.precision == precision) for precision in ("fp16", "int8")}
        if len(set(config.shapes)) > 1:  # for a single shape, TensorRT builds the engine at the first call
            min_shape, max_shape = _get_shape_range(config)
            for bound, shape in (("min", min_shape), ("opt", config.shapes[0]), ("max", max_shape)):
                options[f"trt_profile_{bound}_shapes"] = f"{config.input}:{'x'.join(map(str, shape))}"
        if isinstance(config.source, Path):
            # The provider does not notice when weights, options or its own version change, so they key the cache.
            cache_key = files.compute_file_sha256(config.source), sorted(set(config.shapes)), options, ort.__version__
            directory = get_cache_directory() / "tensorrt" / hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]
            directory.mkdir(parents=True, exist_ok=True)
            options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(directory)}
        return options


def _get_shape_range(config: BackendConfig) -> tuple[np.ndarray, np.ndarray]:
    return np.min(config.shapes, axis=0), np.max(config.shapes, axis=0)
