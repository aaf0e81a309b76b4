"""ONNX Runtime's execution providers as back ends. Every provider runs each mode through the code here."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime as ort

from toolkit.errors import ToolkitError
from toolkit.records.settings import BOUND_MODES, PINNED_MODES
from toolkit.runtime import session as sessions
from toolkit.runtime.backends.base import (
    Backend,
    BackendConfig,
    InferenceCall,
    InputShape,
    LoadedModel,
    NamedOutputs,
    NodeTime,
)


class Provider(Backend):
    """An execution provider, given by its ONNX Runtime name. Subclasses add provider-specific behavior."""

    runtime = "ONNX Runtime"
    precisions = ("fp32", "fp16")
    on_device = True
    device = "cpu"  # where its IO binding buffers are allocated
    capture_option: str  # the provider option that enables mode graph
    setup_lines: tuple[str, ...] = ()  # Python source that loads its libraries, for `generate_deployment_code`

    def __init__(self, provider: str) -> None:
        self.provider = provider
        self.name = sessions.get_short_name(provider)

    def load_libraries(self) -> str | None:
        if self.on_device:  # otherwise a device's initialization error is both logged and raised
            ort.set_default_logger_severity(sessions.LOG_LEVEL_FATAL)
        is_included = self.provider in ort.get_available_providers()
        return None if is_included else "the installed ONNX Runtime does not include it"

    def build_provider_options(self, config: BackendConfig) -> dict[str, str]:
        """Return the provider options of a session for `config`."""
        return config.provider_options | ({self.capture_option: "1"} if config.mode == "graph" else {})

    def shares_session(self, config: BackendConfig, shape: InputShape) -> bool:
        """Whether `shape` runs in the shared dynamic-shape session, rather than in one pinned to `shape`."""
        return config.mode not in PINNED_MODES

    def open(self, config: BackendConfig) -> Callable[[InputShape], LoadedModel]:
        get_shared_session = cache(lambda: self._create_session(config, {}))

        def load(shape: InputShape) -> LoadedModel:
            if self.shares_session(config, shape):
                session = get_shared_session()
            else:
                session = self._create_session(
                    replace(config, shapes=(shape,)), _get_dimension_overrides(config, shape)
                )
            if config.mode in BOUND_MODES:
                call = self._create_bound_call(session, config, shape)
            else:
                call = _create_unbound_call(session, config)
            return LoadedModel(call, sessions.list_cpu_fallback_nodes(session))

        return load

    def _create_session(self, config: BackendConfig, overrides: dict[str, int]) -> ort.InferenceSession:
        provider = self.provider, self.build_provider_options(config)
        return sessions.open_session(
            config.source, provider, config.threads, dimension_overrides=overrides, spin=config.spin
        )

    def _create_bound_call(
        self, session: ort.InferenceSession, config: BackendConfig, shape: InputShape
    ) -> InferenceCall:
        """Return a call that uses IO binding, with buffers preallocated for `shape`."""
        zeros = np.zeros(shape, config.dtype)
        zero_outputs = _run_uncaptured(session, config, zeros)  # only a run shows the outputs' shapes
        input_buffer, *output_buffers = (
            ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, self.device)
            for array in (zeros, *zero_outputs.values())
        )
        binding = session.io_binding()
        binding.bind_ortvalue_input(config.input, input_buffer)
        for name, buffer in zip(config.outputs, output_buffers, strict=True):
            binding.bind_ortvalue_output(name, buffer)
        indexed_names = list(enumerate(config.outputs))
        lock = threading.Lock()

        def call(tensor: np.ndarray) -> NamedOutputs:
            with lock:  # every caller writes to the same buffers
                input_buffer.update_inplace(tensor)
                session.run_with_iobinding(binding)
                arrays = binding.copy_outputs_to_cpu()  # on the CPU these are the buffers themselves
                return {name: arrays[index].copy() for index, name in indexed_names}

        if config.mode == "graph":
            # A replay repeats only what was captured, so an output of uncaptured nodes would be stale.
            max_value = 255 if config.dtype == "uint8" else 1
            noise = np.random.default_rng(0).uniform(0, max_value, shape).astype(config.dtype)
            expected_outputs = _run_uncaptured(session, config, noise)
            replayed_outputs = [call(tensor) for tensor in (zeros, zeros, noise)][-1]
            for name in config.outputs:
                expected = expected_outputs[name].astype(float)
                if np.abs(replayed_outputs[name] - expected).max() > np.abs(zero_outputs[name] - expected).max() / 2:
                    raise ToolkitError(
                        f"On {self.name}, this file's captured graph ignores new images. Use mode binding."
                    )
        return call

    def profile(self, config: BackendConfig, tensor: np.ndarray, run_count: int) -> list[NodeTime]:
        if self.device != "cpu":
            raise ToolkitError("on a GPU, ONNX Runtime measures each kernel's launch time, not its execution time")
        feeds = [{config.input: tensor}] * run_count
        events = sessions.profile_nodes(config.source, feeds, provider=self.provider, threads=config.threads)
        return [(event["args"]["op_name"], event["name"], event["dur"] / 1e3) for event in events]

    def generate_deployment_code(self, config: BackendConfig, shape: InputShape) -> list[str]:
        overrides = {} if self.shares_session(config, shape) else _get_dimension_overrides(config, shape)
        return [
            "import onnxruntime",
            *self.setup_lines,
            "options = onnxruntime.SessionOptions()",
            f"options.intra_op_num_threads = {config.threads or 0}",
            *(f"options.add_free_dimension_override_by_name{override}" for override in overrides.items()),
            *([f"options.add_session_config_entry{sessions.PINNED_CONFIG_ENTRY}"] if overrides else []),
            *self.generate_session_code(replace(config, shapes=(shape,)) if overrides else config),
            *self._format_run_function(config, shape),
        ]

    def _format_run_function(self, config: BackendConfig, shape: InputShape) -> list[str]:
        """Return source lines that define `run` from `session`, with IO binding if `config.mode` uses it."""
        output = config.outputs[0]
        if config.mode not in BOUND_MODES:
            return ["def run(images):", f"    return session.run([{output!r}], {{{config.input!r}: images}})[0]"]
        return [
            "import numpy",
            f"blank = numpy.zeros({shape}, {config.dtype!r})",
            "uncaptured = onnxruntime.RunOptions()",
            "uncaptured.add_run_config_entry('gpu_graph_id', '-1')",
            f"scores = session.run([{output!r}], {{{config.input!r}: blank}}, uncaptured)[0]",
            "allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type",
            f"source, target = (allocate(array.shape, array.dtype.type, {self.device!r}) for array in (blank, scores))",
            "binding = session.io_binding()",
            f"binding.bind_ortvalue_input({config.input!r}, source)",
            f"binding.bind_ortvalue_output({output!r}, target)",
            "def run(images):  # for this shape only, from one thread at a time",
            "    source.update_inplace(images)",
            "    session.run_with_iobinding(binding)",
            "    return binding.copy_outputs_to_cpu()[0].copy()",
        ]

    def generate_session_code(self, config: BackendConfig) -> list[str]:
        """Return the deployment source lines that create `session` from `options`."""
        providers = sessions.build_provider_list(self.provider, self.build_provider_options(config))
        return [f"session = onnxruntime.InferenceSession({str(config.source)!r}, options, {providers})"]


class Cpu(Provider):
    precisions = ("fp32", "int8")
    on_device = False
    runs_calls_in_parallel = True
    install_hint = "Reinstall onnxruntime."


def serialize_calls(
    load: Callable[[InputShape], LoadedModel], lock: AbstractContextManager
) -> Callable[[InputShape], LoadedModel]:
    """Wrap `load` so that it, and each call that it returns, holds `lock`."""

    def load_locked(shape: InputShape) -> LoadedModel:
        with lock:
            loaded = load(shape)

        def call(tensor: np.ndarray) -> NamedOutputs:
            with lock:
                return loaded.call(tensor)

        return replace(loaded, call=call)

    return load_locked


def _create_unbound_call(session: ort.InferenceSession, config: BackendConfig) -> InferenceCall:
    run = session.run
    input_name = config.input
    output_names = list(config.outputs)
    indexed_names = list(enumerate(output_names))

    def call(tensor: np.ndarray) -> NamedOutputs:
        arrays = run(output_names, {input_name: tensor})
        return {name: arrays[index] for index, name in indexed_names}  # faster than dict(zip(...))

    return call


def _run_uncaptured(session: ort.InferenceSession, config: BackendConfig, tensor: np.ndarray) -> NamedOutputs:
    """Run `session` without capturing or replaying a graph."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    arrays = session.run(list(config.outputs), {config.input: tensor}, options)
    return dict(zip(config.outputs, arrays, strict=True))


def _get_dimension_overrides(config: BackendConfig, shape: InputShape) -> dict[str, int]:
    """Map each named dimension of the input to its length in `shape`."""
    return {axis: length for axis, length in zip(config.axes, shape, strict=True) if isinstance(axis, str)}
