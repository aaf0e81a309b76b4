"""Classifies images with an ONNX file, without torch."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched

import numpy as np

from toolkit.data.decode import ImageSource, UnreadableError, create_unreadable_error, map_in_parallel
from toolkit.data.resize import get_ready_array_shape
from toolkit.data.store import compute_batch_size
from toolkit.errors import ToolkitError
from toolkit.progress import LogMessage, ProgressCallback, ProgressUpdate, emit_warning
from toolkit.records.extra_outputs import EMBEDDING, HEATMAP, OOD_SCORE, OOD_THRESHOLD
from toolkit.records.machine import count_usable_cores
from toolkit.records.normalization import parse_normalization
from toolkit.records.representation import format_record
from toolkit.records.runs import Run
from toolkit.records.settings import SessionMode
from toolkit.records.sizes import Size, get_height_width, parse_size
from toolkit.runtime.backends import CUDA, choose_backend, get_file_precision, report_cuda_fallback
from toolkit.runtime.extra_outputs import iterate_size_warnings, require_extra_output
from toolkit.runtime.heatmaps import resize_heatmap
from toolkit.runtime.inputs import (
    Batch,
    ChannelOrder,
    Input,
    InputKey,
    expand_inputs,
    load_batches,
    preprocess_input,
    validate_channel_order,
)
from toolkit.runtime.locate import open_model
from toolkit.runtime.model import Model, ModelMetadataOverrides
from toolkit.runtime.runner import Runner, create_evaluation_runner, list_expected_batches
from toolkit.runtime.scores import select_top_classes

UNSURE = "unsure"
UNKNOWN = "unknown"
DEFAULT_CHUNK_SIZE = 8  # bounds memory where a chunk holds whole images: for a stream, or without a resize
PHOTO_SHAPE = (1080, 1920)
MIN_PARALLEL_IMAGE_COUNT = 32  # shorter lists do not repay a second session
# Maps a preprocessed NCHW uint8 batch to one result for each key. It may run on several threads at once.
type BatchFunction[Result] = Callable[[Runner, list[InputKey], np.ndarray], list[Result]]


@dataclass(frozen=True)
class ClassProbability:
    label: str
    index: int
    probability: float


@dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image that was passed as pixels, bytes or a file object
    label: str
    index: int
    probability: float
    top: tuple[ClassProbability, ...]
    unsure: bool = False  # if true, `label` is "unsure" and `index` is -1; `top` is unaffected
    unknown: bool = False  # likewise for "unknown", which takes precedence; only with `reject_unknown`
    ood_score: float | None = None  # above 0 for an image of no known class; None if the file lacks that output

    __repr__ = format_record


def _add_ood_score(prediction: Prediction, ood_score: float, reject_unknown: bool) -> Prediction:
    if reject_unknown and not ood_score <= OOD_THRESHOLD:
        return replace(prediction, label=UNKNOWN, index=-1, unsure=False, unknown=True, ood_score=ood_score)
    return replace(prediction, ood_score=ood_score)


def get_model_warning(model: Model) -> str | None:
    """Return a warning if `model` does not record its preprocessing or fails its checksum, or else None."""
    if not model.has_recorded_preprocessing:
        return model.describe_assumptions()
    return None if model.is_verified else f"{model.name} is damaged or was changed after export verified it."


class Classifier:
    """Classifies images with `model`, an .onnx file or a run. It is thread-safe in every mode.

    `normalize`, `classes` and `output` are for files that do not record them. `mode` and `provider_options` are the
    session settings that `bench --detail` and `tune` print. `array_channel_order` is "bgr" for NumPy arrays from
    OpenCV. It does not affect files, PIL images or tensors.
    """

    def __init__(  # noqa: PLR0913 - the public interface
        self,
        model: str | os.PathLike[str] | Run | Model,
        *,
        precision: str | None = None,
        input_size: Size | str | None = None,
        provider: str | None = None,
        threads: int | None = None,
        mode: SessionMode = "plain",
        provider_options: Mapping[str, object] | None = None,
        normalize: object = None,
        classes: Iterable[str] | None = None,
        output: str | None = None,
        array_channel_order: ChannelOrder = "rgb",
        progress: ProgressCallback = emit_warning,
    ) -> None:
        self.array_channel_order = validate_channel_order(array_channel_order)
        if not isinstance(model, Model):
            normalization = None if normalize is None else parse_normalization(normalize)
            overrides = ModelMetadataOverrides(
                normalization, None if classes is None else tuple(classes), output=output
            )
            model = open_model(model, precision, overrides)
        self.model = model
        self.classes = model.classes
        self._progress = progress
        self.input_size = self._validate_size(model.get_main_size() if input_size is None else input_size)
        self.precision = (precision or model.precision).lower()
        if get_file_precision(self.precision) != model.precision:
            raise ToolkitError(f"{model.name} is {model.precision}, not {precision}.")
        backend = choose_backend(provider, self.precision)
        expected_batches = list_expected_batches(model, self.input_size)
        self._runner = Runner(
            model,
            backend,
            threads,
            mode,
            provider_options=provider_options,
            spin=False,
            expected_batches=expected_batches,
        )
        self.provider = backend.name
        self.extra_outputs = self._runner.extra_outputs
        self._has_required_recall = bool(model.card and model.card.recall_shift)
        has_ood_score = OOD_SCORE in self.extra_outputs
        self._ready_shape = None if has_ood_score else get_ready_array_shape(model.preparation, self.input_size)
        has_default_settings = threads is None and mode == "plain" and not provider_options
        self._infers_in_workers = has_default_settings and backend.runs_calls_in_parallel and count_usable_cores() > 1
        if provider in (None, "auto") and self.precision in CUDA.precisions:
            report_cuda_fallback(progress)
        if warning := get_model_warning(model):
            progress(LogMessage(warning))

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        top: int = 1,
        input_size: Size | str | None = None,
        min_probability: float = 0.0,
        *,
        reject_unknown: bool = False,
        array_channel_order: ChannelOrder | None = None,
    ) -> list[Prediction]:
        """Classify each image, in order, from paths, directories, bytes, file objects, PIL images, arrays or tensors.

        Each prediction lists the `top` most probable classes, and is labelled "unsure" if the highest probability is
        below `min_probability`. With `reject_unknown`, which needs the file's `ood_score` output, an image of no known
        class is labelled "unknown". `input_size` and `array_channel_order` default to the classifier's.
        """
        if not 0 <= min_probability <= 1:
            raise ToolkitError("min_probability must be from 0 to 1.")
        if top < 1:
            raise ToolkitError("top must be at least 1.")
        size, order = self._resolve_options(input_size, array_channel_order)
        if reject_unknown:
            require_extra_output(self.model, OOD_SCORE)
        if reject_unknown or self._has_required_recall:
            for warning in iterate_size_warnings(self.model, size, rejects_unknown=reject_unknown):
                self._progress(LogMessage(warning))
        if (  # this array needs no preprocessing, whose checks take as long as a small model
            isinstance(images, np.ndarray)
            and (images.shape, images.dtype.char, size) == (self._ready_shape, "B", self.input_size)
            and (order == "rgb" or images.ndim == 2)
        ):
            batch = images[None, None] if images.ndim == 2 else images.transpose(2, 0, 1)[None]
            (row,) = select_top_classes(self._runner.compute_scores(batch), self.model.score_type, top)
            return [self._create_prediction(None, row, min_probability)]

        def predict_batch(runner: Runner, keys: list[InputKey], pixels: np.ndarray) -> list[Prediction]:
            outputs = runner.compute_outputs(pixels)
            rows = select_top_classes(outputs[self.model.output], self.model.score_type, top)
            predictions = [
                self._create_prediction(key.path, row, min_probability) for key, row in zip(keys, rows, strict=True)
            ]
            if OOD_SCORE not in self.extra_outputs:
                return predictions
            return [
                _add_ood_score(prediction, score, reject_unknown)
                for prediction, score in zip(predictions, outputs[OOD_SCORE].tolist(), strict=True)
            ]

        return self._map_images(predict_batch, expand_inputs(images, order, self._progress), size)

    def compute_embeddings(
        self,
        images: ImageSource | Iterable[ImageSource],
        input_size: Size | str | None = None,
        *,
        array_channel_order: ChannelOrder | None = None,
    ) -> np.ndarray:
        """Return float32 [images, features]: the input of the network's last layer, which is not normalized.

        The arguments are as in `predict`. The file needs the `embedding` output.
        """
        require_extra_output(self.model, EMBEDDING)
        size, order = self._resolve_options(input_size, array_channel_order)

        def embed_batch(runner: Runner, keys: list[InputKey], pixels: np.ndarray) -> list[np.ndarray]:
            return list(runner.compute_outputs(pixels)[EMBEDDING])

        if rows := self._map_images(embed_batch, expand_inputs(images, order, self._progress), size):
            return np.stack(rows)
        preparation = self.model.preparation  # without images, a blank one gives the feature count
        shape = preparation.get_typical_shape(self.model.get_main_size())
        return self._runner.compute_outputs(np.zeros((1, preparation.channels, *shape), np.uint8))[EMBEDDING][:0]

    def compute_heatmaps(
        self,
        images: ImageSource | Iterable[ImageSource],
        input_size: Size | str | None = None,
        *,
        array_channel_order: ChannelOrder | None = None,
    ) -> list[np.ndarray]:
        """Return, for each image, the evidence for its most probable class at each pixel, in 0..1.

        Each map is float32, with the height and width of the upright image. The arguments are as in `predict`. The
        file needs the `heatmap` output.
        """
        require_extra_output(self.model, HEATMAP)
        size, order = self._resolve_options(input_size, array_channel_order)

        def map_batch(runner: Runner, keys: list[InputKey], pixels: np.ndarray) -> list[np.ndarray]:
            heatmaps = zip(runner.compute_outputs(pixels)[HEATMAP], keys, strict=True)
            return [resize_heatmap(heatmap, key.image_shape, self.model, size) for heatmap, key in heatmaps]

        return self._map_images(map_batch, expand_inputs(images, order, self._progress), size)

    def _resolve_options(self, input_size: object, array_channel_order: object) -> tuple[Size, ChannelOrder]:
        """Validate the options of one call. None selects the classifier's."""
        return (
            self.input_size if input_size is None else self._validate_size(input_size),
            self.array_channel_order if array_channel_order is None else validate_channel_order(array_channel_order),
        )

    def _validate_size(self, size: object) -> Size:
        parsed = self.model.resolve_size(parse_size(size))
        if parsed != "native":
            self.model.validate_shape(get_height_width(parsed))
        return parsed

    def _create_prediction(self, path: str | None, row: list[tuple[int, float]], min_probability: float) -> Prediction:
        classes = self.classes
        top_classes = [
            ClassProbability(classes[index] if classes else str(index), index, value) for index, value in row
        ]
        best = top_classes[0]
        unsure = best.probability < min_probability
        label, class_index = (UNSURE, -1) if unsure else (best.label, best.index)
        return Prediction(path, label, class_index, best.probability, tuple(top_classes), unsure)

    def _map_images[Result](self, function: BatchFunction[Result], inputs: Iterable[Input], size: Size) -> list[Result]:
        """Return one result for each of `inputs`, in order. Raises ToolkitError with every unreadable image."""
        if not isinstance(inputs, list) or len(inputs) != 1:
            return self._map_chunks(function, inputs, size)
        try:
            key, pixels = preprocess_input(0, inputs[0], self.model.preparation, size)
        except UnreadableError as error:
            raise create_unreadable_error([str(error)]) from error
        return function(self._runner, [key], pixels[None])

    def _map_chunks[Result](self, function: BatchFunction[Result], inputs: Iterable[Input], size: Size) -> list[Result]:
        errors: dict[int, str] = {}
        image_count = len(inputs) if isinstance(inputs, list) else None

        def load_chunk(chunk: tuple[tuple[int, Input], ...]) -> list[Batch]:
            return load_batches(chunk, self.model.preparation, size, errors)

        def apply_function(runner: Runner, batches: list[Batch]) -> Iterator[tuple[InputKey, Result]]:
            for keys, pixels in batches:
                yield from zip(keys, function(runner, keys, pixels), strict=True)

        chunk_results: Iterable[Iterable[tuple[InputKey, Result]]]
        chunks = batched(enumerate(inputs), self._compute_chunk_size(image_count, size), strict=False)
        if self._infers_in_workers and (image_count is None or image_count >= MIN_PARALLEL_IMAGE_COUNT):
            runner = self._parallel_runner
            chunk_results = map_in_parallel(
                lambda chunk: list(apply_function(runner, load_chunk(chunk))), chunks, 1, runner.worker_count
            )
        else:  # the workers decode the next chunks during inference
            chunk_results = (apply_function(self._runner, item) for item in map_in_parallel(load_chunk, chunks, 1))
        results: dict[int, Result] = {}
        for chunk_result in chunk_results:
            for key, result in chunk_result:
                results[key.image_index] = result
            if image_count and results:
                self._progress(ProgressUpdate("Classifying", len(results), image_count))
        if errors:
            raise create_unreadable_error([errors[index] for index in sorted(errors)])
        return [results[index] for index in range(len(results))]

    def _compute_chunk_size(self, image_count: int | None, size: Size) -> int:
        """Return the number of images that a worker loads at a time: a batch, unless that would leave cores idle."""
        if image_count is None:
            return DEFAULT_CHUNK_SIZE
        shape = PHOTO_SHAPE if size == "native" else self.model.preparation.get_input_shape(PHOTO_SHAPE, size)
        chunk_size = max(DEFAULT_CHUNK_SIZE, compute_batch_size(shape))
        return max(1, min(chunk_size, math.ceil(image_count / count_usable_cores())))

    @cached_property
    def _parallel_runner(self) -> Runner:
        """A runner for one batch on each core, which is faster on many images than all cores on one batch."""
        return create_evaluation_runner(self.model, self._runner.backend, self.input_size)
