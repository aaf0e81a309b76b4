"""Train image classifiers, export them to ONNX for every image size, and measure them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.api.benchmarking import benchmark, compare
    from toolkit.api.exporting import export
    from toolkit.api.inspecting import inspect_dataset, mistakes
    from toolkit.api.reporting import report
    from toolkit.api.training import cross_validate, train
    from toolkit.api.tuning import tune
    from toolkit.exporting.module import export_model
    from toolkit.models.pyramid import SpatialPyramidPool
    from toolkit.models.weights import load_model
    from toolkit.runtime.classifier import Classifier

# ONNX Runtime sends telemetry unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "SpatialPyramidPool",
    "ToolkitError",
    "benchmark",
    "compare",
    "cross_validate",
    "export",
    "export_model",
    "inspect_dataset",
    "load_model",
    "mistakes",
    "report",
    "train",
    "tune",
]

# Imported on first access, so that `import toolkit` does not import torch.
_DEFINING_MODULES = {
    "Classifier": "runtime.classifier",
    "SpatialPyramidPool": "models.pyramid",
    "benchmark": "api.benchmarking",
    "compare": "api.benchmarking",
    "cross_validate": "api.training",
    "export": "api.exporting",
    "inspect_dataset": "api.inspecting",
    "mistakes": "api.inspecting",
    "report": "api.reporting",
    "train": "api.training",
    "tune": "api.tuning",
    "export_model": "exporting.module",
    "load_model": "models.weights",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(f"toolkit.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
