"""ONNX Runtime's WebGPU provider: a plug-in that reaches any GPU through Vulkan, Direct3D or Metal."""

import threading
from collections.abc import Callable, Mapping
from functools import cache

import onnxruntime as ort

from toolkit.runtime import session as sessions
from toolkit.runtime.backends.base import BackendConfig, InputShape, LoadedModel
from toolkit.runtime.backends.providers import Provider, serialize_calls

# All of a process's sessions share one WebGPU device and its command queue.
DEVICE_LOCK = threading.Lock()


class WebGpu(Provider):
    device = "webgpu"
    modes = (*Provider.modes, "graph")
    capture_option = "enableGraphCapture"
    tunable_options: Mapping[str, str] = {"preferredLayout": "NCHW"}
    setup_lines = (
        "import onnxruntime_ep_webgpu",
        "onnxruntime.register_execution_provider_library('webgpu', onnxruntime_ep_webgpu.get_library_path())",
    )
    packages = ("onnxruntime-ep-webgpu",)
    install_hint = (
        'For WebGPU: pip install "onnx-cnn-toolkit[webgpu]". On Linux it needs libvulkan.so.1 and a Vulkan driver.'
    )

    def load_libraries(self) -> str | None:
        try:
            with DEVICE_LOCK:
                _register_plugin()
        except ImportError:
            return "the extra webgpu is not installed"
        except Exception as error:  # the runtime's exceptions share no base class
            return sessions.format_runtime_error(error)
        return None if sessions.list_devices(self.provider) else "no GPU was found"

    def open(self, config: BackendConfig) -> Callable[[InputShape], LoadedModel]:
        return serialize_calls(super().open(config), DEVICE_LOCK)

    def get_timing_warning(self) -> str | None:
        if sessions.list_devices(self.provider)[0].device.type == ort.OrtHardwareDeviceType.GPU:
            return None
        return "This is a software adapter: its timings say nothing about a GPU."

    def generate_session_code(self, config: BackendConfig) -> list[str]:
        return [
            f"devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == {self.provider!r}]",
            f"options.add_provider_for_devices(devices[:1], {self.build_provider_options(config)})",
            f"session = onnxruntime.InferenceSession({str(config.source)!r}, options)",
        ]


@cache
def _register_plugin() -> None:
    import onnxruntime_ep_webgpu

    ort.set_default_logger_severity(sessions.LOG_LEVEL_FATAL)
    if not sessions.list_devices(sessions.WEBGPU):  # the calling program may have registered it
        ort.register_execution_provider_library("toolkit-webgpu", onnxruntime_ep_webgpu.get_library_path())
