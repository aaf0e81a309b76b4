"""Runs a model on a back end, from images to class scores."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from toolkit.data.dataset import Dataset
from toolkit.data.store import BATCH_PIXELS, compute_batch_size
from toolkit.errors import ToolkitError
from toolkit.records.machine import count_usable_cores
from toolkit.records.settings import SessionMode, SessionSettings
from toolkit.records.sizes import Shape, Size, get_height_width
from toolkit.runtime.backends import CPU
from toolkit.runtime.backends.base import Backend, BackendConfig, InferenceCall, NamedOutputs
from toolkit.runtime.extra_outputs import list_extra_outputs
from toolkit.runtime.model import DEFAULT_SIDE, Model, ModelMetadataOverrides
from toolkit.runtime.pixel_input import supports_antialiased_resize
from toolkit.runtime.scores import convert_to_class_scores, has_finite_maxima
from toolkit.runtime.session import format_runtime_error
from toolkit.runtime.subprocess_check import SubprocessCheckResult, run_subprocess_check

ScoresCall = Callable[[np.ndarray], np.ndarray]

MAX_CACHED_SHAPES = 16
BATCH_TOLERANCE = 0.01  # relative to the largest output; above the rounding error of fp16 and TF32 kernels
MAX_WORKERS = 8  # each holds a batch's activations


class Runner:
    """Thread-safe. Calls that use the same buffers are serialized.

    `expected_batches` lists batch sizes and shapes, most likely first, for a back end that optimizes for a range.
    `extra_outputs` names the outputs to compute besides the scores; the default is those that the file's card lists.
    """

    worker_count = 1  # the number of concurrent callers that saturates the CPU

    def __init__(
        self,
        model: Model,
        backend: Backend = CPU,
        threads: int | None = None,
        mode: SessionMode = "plain",
        *,
        provider_options: Mapping[str, object] | None = None,
        spin: bool = True,
        expected_batches: Iterable[tuple[int, Shape]] = (),
        extra_outputs: tuple[str, ...] = (),
    ) -> None:
        self.model = model
        self.extra_outputs = extra_outputs or list_extra_outputs(model)
        self.backend = backend
        self.threads = threads
        self.config = BackendConfig(
            model.path,
            model.input,
            (model.output, *self.extra_outputs),
            model.axes,
            model.dtype,
            model.precision,
            int8_scheme=model.card.get_int8_scheme() if model.card else None,
            threads=threads,
            spin=spin,
            shapes=tuple(model.get_input_shape(batch_size, shape) for batch_size, shape in expected_batches),
        )
        self._checked_shapes: set[Shape] = set()
        self._batch_is_frozen: dict[Shape, bool] = {}
        self._apply_settings(
            SessionSettings(mode, {name: str(value) for name, value in (provider_options or {}).items()})
        )

    def _apply_settings(self, settings: SessionSettings) -> None:
        backend = self.backend
        if settings.mode not in backend.modes:
            raise ToolkitError(f"Mode {settings.mode!r} cannot run on {backend.name}. Use {', '.join(backend.modes)}.")
        for name in settings.provider_options:
            if name not in backend.tunable_options:
                supported = ", ".join(backend.tunable_options) or "none"
                raise ToolkitError(f"provider_options has {name!r}, but {backend.name} supports {supported}.")
        self.mode = settings.mode
        self.config = replace(self.config, mode=settings.mode, provider_options=settings.provider_options)
        self._load = backend.open(self.config)
        self._calls: dict[tuple[int, Shape], InferenceCall] = {}
        self._lock = threading.Lock()

    def with_settings(self, settings: SessionSettings) -> "Runner":
        """Return a runner for the same file, back end and threads, with `settings` and its own sessions."""
        runner = copy.copy(self)
        runner._apply_settings(settings)
        return runner

    def copy_with_preprocessing(self, overrides: ModelMetadataOverrides) -> "Runner":
        """Return a runner that shares the sessions, but normalizes and orders the channels by `overrides`."""
        runner = copy.copy(self)
        runner.model = replace(self.model, overrides=overrides)
        return runner

    def check_in_subprocess(self, batch_size: int, shape: Shape) -> SubprocessCheckResult:
        self.model.validate_shape(shape, batch_size)
        result = run_subprocess_check(self.backend, self.config, self.model.get_input_shape(batch_size, shape))
        self._checked_shapes.add(shape)
        return result

    def generate_deployment_code(self, shape: Shape, batch_size: int | None = None) -> list[str]:
        """Return Python source lines that run the file as this runner does, without the toolkit."""
        input_shape = self.model.get_input_shape(batch_size or self.model.fixed_batch_size or 1, shape)
        return self.backend.generate_deployment_code(self.config, input_shape)

    def get_call(self, batch_size: int, shape: Shape) -> ScoresCall:
        """Return the function from an input of `batch_size` and `shape` to `model.output`, both on the host."""
        call = self._get_inference_call(batch_size, shape)
        output_name = self.model.output
        return lambda tensor: call(tensor)[output_name]

    def _get_inference_call(self, batch_size: int, shape: Shape) -> InferenceCall:
        if call := self._calls.get((batch_size, shape)):
            return call
        with self._lock:
            if (batch_size, shape) not in self._calls:  # another thread may have created it before the lock was free
                if len(self._calls) >= MAX_CACHED_SHAPES:
                    self._calls.clear()
                self._calls[batch_size, shape] = self._create_call(batch_size, shape)
            return self._calls[batch_size, shape]

    def _create_call(self, batch_size: int, shape: Shape) -> InferenceCall:
        model = self.model
        model.validate_shape(shape, batch_size)
        if model.takes_pixels and not supports_antialiased_resize(self.backend):
            raise ToolkitError(
                f"{model.name} needs an antialiased Resize, which {self.backend.name} does not compute. "
                "Use --provider cpu, or a file that was exported without --with-preprocessing."
            )
        has_free_sides = not all(isinstance(side, int) for side in model.dimensions[1:])
        if has_free_sides and not model.is_verified and shape not in self._checked_shapes:
            self.check_in_subprocess(batch_size, shape)
        return self._load(model.get_input_shape(batch_size, shape)).call

    def find_fixed_batch(self, shape: Shape) -> int | None:
        """Return the only batch size that the model takes at `shape`, or None if it takes any.

        A file from another exporter may declare a free batch axis and yet have its example's batch of 1 in a Reshape.
        """
        model = self.model
        if model.fixed_batch_size or (model.is_verified and model.has_recorded_preprocessing):
            return model.fixed_batch_size
        if shape not in self._batch_is_frozen:
            self._batch_is_frozen[shape] = self._detect_frozen_batch(shape)
        return 1 if self._batch_is_frozen[shape] else None

    def _detect_frozen_batch(self, shape: Shape) -> bool:
        """Whether two images run separately, but fail or produce different outputs as one batch."""
        images = np.random.default_rng(0).integers(0, 128, (2, self.model.preparation.channels, *shape), np.uint8)
        images[1] += 128
        tensor = self.model.create_input_tensor(images)
        try:
            expected = np.concatenate([self.get_call(1, shape)(row[None]).flatten() for row in tensor]).astype(float)
        except Exception:  # the batch size is not the cause, and the caller's own run reports the error
            return False
        try:
            actual = self.get_call(2, shape)(tensor).ravel()
        except Exception:  # the runtimes' exceptions share no base class
            return True
        tolerance = BATCH_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        return actual.shape != expected.shape or not np.allclose(actual, expected, atol=tolerance, equal_nan=True)

    def compute_scores(self, images: np.ndarray) -> np.ndarray:
        """Return scores of shape [images, classes] for `images`, a resized NCHW uint8 batch of any length."""
        return self.compute_outputs(images)[self.model.output]

    def compute_outputs(self, images: np.ndarray) -> NamedOutputs:
        """Return the scores of `compute_scores` under `model.output`, and `extra_outputs` with one row an image."""
        model = self.model
        if model.score_type.kind == "not scores":
            raise ToolkitError(
                f"{model.name}'s output {model.output} is not a tensor of class scores. Export the model with them."
            )
        tensor = model.create_input_tensor(images)
        shape = images.shape[2:]
        # If each batch size needs its own session, buffer or compilation, round it up to a power of two.
        accepts_any_batch_size = self.mode == "plain" and not self.backend.compiles_each_shape
        fixed_batch = self.find_fixed_batch(shape) if len(tensor) > 1 else model.fixed_batch_size
        batch_size = fixed_batch or (len(tensor) if accepts_any_batch_size else _round_up_to_power_of_two(len(tensor)))
        if padding_count := -len(tensor) % batch_size:
            tensor = np.concatenate([tensor, tensor[-1:].repeat(padding_count, axis=0)])
        try:
            call = self._get_inference_call(batch_size, shape)
            if len(tensor) == batch_size:
                outputs = call(tensor)
            else:
                results = [call(batch) for batch in np.split(tensor, len(tensor) // batch_size)]
                outputs = {name: np.concatenate([np.atleast_1d(item[name]) for item in results]) for name in results[0]}
            outputs[model.output] = outputs[model.output].reshape(len(tensor), -1)
        except ToolkitError:
            raise
        except Exception as error:
            raise ToolkitError(
                f"{self.model.name} failed on input {list(tensor.shape)}: {format_runtime_error(error)}"
            ) from error
        if padding_count:
            outputs = {name: output[: len(images)] for name, output in outputs.items()}
        scores = outputs[model.output] = convert_to_class_scores(outputs[model.output], model.score_type)
        if not has_finite_maxima(scores):
            raise ToolkitError(f"{model.name} does not output a finite score for each class at {shape[0]}x{shape[1]}.")
        if model.classes and len(model.classes) != scores.shape[1]:
            raise ToolkitError(
                f"{model.name} has {scores.shape[1]} outputs, but {len(model.classes)} classes were named."
            )
        return outputs


def create_evaluation_runner(
    model: Model, backend: Backend = CPU, size: Size = "native", *, extra_outputs: tuple[str, ...] = ()
) -> Runner:
    """Return a runner that maximizes throughput on image sets at `size`.

    One batch per core is faster than all cores on one batch: small layers parallelize poorly, and resizing then
    overlaps with inference.
    """
    worker_count = min(count_usable_cores(), MAX_WORKERS) if backend.runs_calls_in_parallel else 1
    runner = Runner(
        model,
        backend,
        count_usable_cores() - worker_count + 1,
        spin=False,
        expected_batches=list_expected_batches(model, size),
        extra_outputs=extra_outputs,
    )
    runner.worker_count = worker_count
    return runner


def resolve_class_count(model: Model, dataset: Dataset) -> Model:
    """Return `model` with its class count, running it once if the file does not declare that count."""
    if model.class_count is not None:
        return model
    result = Runner(model).check_in_subprocess(
        model.fixed_batch_size or 1, get_height_width(get_default_size(model, dataset))
    )
    return replace(model, class_count=result.class_count)


def get_default_size(model: Model, dataset: Dataset | None) -> Size:
    """Return the main size. If the file neither fixes nor records one, use the dataset's, up to `DEFAULT_SIDE`."""
    return model.get_main_size(min(dataset.median_longer_side, DEFAULT_SIDE) if dataset else DEFAULT_SIDE)


def list_expected_batches(model: Model, size: Size) -> list[tuple[int, Shape]]:
    """Return the smallest and largest batch of each shape that `Runner.compute_scores` can receive at `size`."""
    if size == "native":
        return []
    preparation = model.preparation
    aspects = sorted(preparation.aspects, key=lambda aspect: abs(math.log(aspect)))
    shapes = dict.fromkeys(preparation.get_input_shape((1000, round(1000 * aspect)), size) for aspect in aspects)
    batches = []
    for shape in shapes:
        max_batch_size = _round_up_to_power_of_two(
            max(compute_batch_size(shape), math.ceil(BATCH_PIXELS / math.prod(shape)))
        )
        batches += [(model.fixed_batch_size or batch_size, shape) for batch_size in (1, max_batch_size)]
    return batches


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
