"""The back end interface: load an ONNX model, run and profile it, and report node placement and precisions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from toolkit.records.cards import Int8Scheme
from toolkit.records.settings import PINNED_MODES, SessionMode, SessionSettings
from toolkit.runtime.session import format_runtime_error

NamedOutputs = dict[str, np.ndarray]
InferenceCall = Callable[[np.ndarray], NamedOutputs]
InputShape = tuple[int, ...]
NodeTime = tuple[str, str, float]  # the operator, the node's name, and milliseconds

# Conv runs in cuDNN, so it works even on a GPU for which the runtime has no kernels. Relu tests the runtime's own
# kernels, and comes first so that it is not fused into the convolution.
SELF_TEST_MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
self_test (float[1, 1, 3, 3] image) => (float[1, 1] total)
<float[1, 1, 2, 2] kernel = {1, 1, 1, 1}, float[4, 1] weights = {1, 2, 3, 4}>
{
    positive = Relu(image)
    sums = Conv(positive, kernel)
    features = Flatten(sums)
    total = Gemm(features, weights)
}
"""
SELF_TEST_SHAPE = (1, 1, 3, 3)
SELF_TEST_OUTPUT = 40  # for an input of ones


@dataclass(frozen=True)
class BackendConfig:
    """An ONNX model, and the settings to run it with."""

    source: Path | bytes
    input: str
    outputs: tuple[str, ...]  # the names of the outputs to compute; the first holds the class scores
    axes: tuple[int | str | None, ...]  # the input's declared dimensions: a length, a name, or None if unknown
    dtype: str = "float32"
    precision: str = "fp32"  # the file's
    int8_scheme: Int8Scheme | None = None  # from the file's card; None if the file is not int8 or has no card
    threads: int | None = None
    mode: SessionMode = "plain"
    spin: bool = True  # idle threads busy-wait for the next call
    shapes: tuple[InputShape, ...] = ()  # the expected input shapes, most likely first; others are allowed
    provider_options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadedModel:
    """A model that is loaded for one input shape.

    `call` is thread-safe. It maps a host array to a new host array for each name in `BackendConfig.outputs`.
    """

    call: InferenceCall
    on_cpu: tuple[str, ...] = ()  # convolutions and matrix products that fell back to the CPU
    computed_in: str | None = None  # the precisions that its layers run in, if the runtime reports them


class Backend(ABC):
    name: str  # as --provider takes it
    runtime: str  # the name of the inference library
    precisions: tuple[str, ...]  # the preferred file precisions: fp32, then the lower one
    modes: tuple[SessionMode, ...] = ("plain", "pinned", "binding")
    tunable_options: Mapping[str, str] = {}  # provider options that may be faster, each with its non-default value
    packages: tuple[str, ...] = ()  # required in addition to ONNX Runtime; results record their versions
    install_hint = "Install that provider's libraries."
    on_device = False
    compiles_each_shape = False  # even in plain mode
    runs_calls_in_parallel = False  # concurrent calls run on separate cores

    @abstractmethod
    def load_libraries(self) -> str | None:
        """Load the runtime's libraries. Return the reason for a failure, or None."""

    @abstractmethod
    def open(self, config: BackendConfig) -> Callable[[InputShape], LoadedModel]:
        """Return a function that loads the model for an input shape."""

    @abstractmethod
    def profile(self, config: BackendConfig, tensor: np.ndarray, run_count: int) -> list[NodeTime]:
        """Return each node's duration in each of `run_count` runs. Raises ToolkitError if that is unsupported."""

    @abstractmethod
    def generate_deployment_code(self, config: BackendConfig, shape: InputShape) -> list[str]:
        """Return Python source lines that define `run`, from input array to first output, without the toolkit."""

    def list_settings(self) -> list[SessionSettings]:
        """Return the candidate settings: each mode, then the pinned modes with each subset of `tunable_options`."""
        modes = [mode for mode in self.modes if not (mode == "pinned" and self.compiles_each_shape)]
        options = self.tunable_options.items()
        option_sets = [dict(subset) for count in range(len(options)) for subset in combinations(options, count + 1)]
        return [
            *(SessionSettings(mode) for mode in modes),
            *(SessionSettings(mode, subset) for mode in modes if mode in PINNED_MODES for subset in option_sets),
        ]

    def with_bf16(self) -> "Backend | None":
        """Return a variant that computes floating-point layers in bf16, or None if there is none."""
        return None

    def get_timing_warning(self) -> str | None:
        """Return a warning to show with this back end's latencies, or None."""
        return None

    def get_unavailable_reason(self) -> str | None:
        """Return why the back end cannot run, or None. A listed device may not work, so devices run the self-test."""
        return self.self_test_error if self.on_device else self.load_libraries()

    @cached_property
    def self_test_error(self) -> str | None:
        """The reason why `SELF_TEST_MODEL` fails on this back end, or None if it passes."""
        if reason := self.load_libraries():
            return reason
        import onnx.parser

        source = onnx.parser.parse_model(SELF_TEST_MODEL).SerializeToString()
        config = BackendConfig(source, "image", ("total",), SELF_TEST_SHAPE, threads=1)
        try:
            loaded = self.open(config)(SELF_TEST_SHAPE)
            total = loaded.call(np.ones(SELF_TEST_SHAPE, np.float32))["total"]
        except Exception as error:  # the runtimes' exceptions share no base class
            return format_runtime_error(error)
        if loaded.on_cpu:
            return "convolutions or matrix products fall back to the CPU"
        return None if np.allclose(total, SELF_TEST_OUTPUT, rtol=0.01) else "it computes incorrect outputs"

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached self-test result, because a child process must load the libraries itself."""
        return {key: value for key, value in vars(self).items() if key != "self_test_error"}
