"""A model with the images that it is scored and timed on."""

import hashlib
import io
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from toolkit.data.dataset import SPLIT_NAMES, TEST, TRAIN, UNUSED, VALIDATION, Dataset
from toolkit.data.decode import convert_to_pil_image
from toolkit.data.leakage import create_evaluation_splits, load_seen_images_for_file
from toolkit.data.provenance import matches_record, restore_splits
from toolkit.data.resize import load_input
from toolkit.data.sources import apply_pixel_range, open_dataset
from toolkit.data.splits import Splits, sample_stratified
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.metrics import compute_class_metrics
from toolkit.files import read_bytes
from toolkit.records.bench_results import SPLIT_DESCRIPTIONS, ClassMetrics, EvaluationData
from toolkit.records.data_sources import SplitName
from toolkit.records.sizes import Shape, Size
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner, get_default_size, resolve_class_count
from toolkit.runtime.scores import convert_to_probabilities

TIMED_BATCH_COUNT = 4  # distinct batches that timing cycles through
TOP_K = 5
MIN_SHARED_CLASSES = 2
HELD_OUT_SPLITS = ("validation", "test")


@dataclass(frozen=True, eq=False)
class TopKPredictions:
    class_indices: np.ndarray  # [images, up to TOP_K], most probable first
    confidence: np.ndarray  # [images]: the top-1 probability

    @property
    def predictions(self) -> np.ndarray:
        return self.class_indices[:, 0]


@dataclass(frozen=True, eq=False)
class BenchTarget:
    """Without labels, `images` are placeholders from the bundled sample, and only latency can be measured."""

    model: Model
    images: ImageSet
    has_labels: bool = True
    description: str = "test images"
    excluded_count: int = 0  # images excluded from scoring because the model was trained on them
    # The images that duplicate, or share a group with, the training images of a recorded split.
    leaked_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    unknown_classes: tuple[str, ...] = ()  # of the data set; the model lacks them, so their images are excluded
    shared_with: tuple[str, ...] = ()  # the other models that determined `images`
    # The images of the classes that this model knows and one of `shared_with` lacks. They are scored separately.
    new_class_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def dataset(self) -> Dataset:
        return self.images.splits.dataset

    @property
    def default_size(self) -> Size:
        return get_default_size(self.model, self.dataset if self.has_labels else None)

    def get_input_shape(self, size: Size) -> Shape:
        """The most common (height, width) of the images after preprocessing for `size`."""
        preprocessing = self.model.preparation
        return (
            self.images.get_most_frequent_shape(preprocessing, size)
            if self.has_labels
            else preprocessing.get_typical_shape(size)
        )

    def load_timing_batches(self, size: Size, batch_size: int) -> list[np.ndarray]:
        """Up to `TIMED_BATCH_COUNT` batches of images, in the layout and dtype of the model's input."""
        shape, batches = self._select_timing_batches(size, batch_size)
        return [
            self.model.create_input_tensor(self.images.store.load_batch(indices, self.model.preparation, size, shape))
            for indices in batches
        ]

    def create_batch_decoder(self, size: Size, batch_size: int) -> Callable[[], np.ndarray]:
        """A function that decodes and preprocesses one batch of in-memory image files into the model's input."""
        shape, batches = self._select_timing_batches(size, batch_size)
        preprocessing = self.model.preparation
        encoded_images = [self._read_encoded_image(index) for index in batches[0]]
        target_size: Size = size if size == "native" else shape
        return lambda: self.model.create_input_tensor(
            np.stack([load_input(data, preprocessing, target_size)[0] for data in encoded_images])
        )

    def _select_timing_batches(self, size: Size, batch_size: int) -> tuple[Shape, np.ndarray]:
        """The most common shape at `size`, and the indices of images that have it, as [batches, batch_size]."""
        shape = self.get_input_shape(size)
        indices = self.images.indices
        if self.has_labels:
            indices = indices[self.images.store.group_by_shape(indices, self.model.preparation, size)[shape]]
        batch_count = TIMED_BATCH_COUNT if batch_size * shape[0] * shape[1] < 1 << 20 else 1
        return shape, np.resize(indices, (batch_count, batch_size))

    def _read_encoded_image(self, index: int) -> bytes:
        store = self.images.store
        if store.paths:
            return read_bytes(store.paths[index])
        pixels = store.get_image(index, None)
        if store.pixel_range:  # convert the 8-bit placeholder image to 16 bits
            pixels = np.interp(pixels, (0, 255), store.pixel_range).astype(np.uint16)
        convert_to_pil_image(pixels).save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()

    def predict_classes(self, runner: Runner, size: Size) -> np.ndarray:
        return self.predict_top_k(runner, size).predictions

    def predict_top_k(self, runner: Runner, size: Size) -> TopKPredictions:
        model = self.model

        def rank_classes(batch: np.ndarray) -> np.ndarray:
            scores = runner.compute_scores(batch)
            confidence = convert_to_probabilities(scores, model.score_type).max(axis=1)
            ranked_indices = []
            for _ in range(min(TOP_K, scores.shape[1])):
                ranked_indices.append(model.get_predicted_classes(scores))
                scores[np.arange(len(scores)), scores.argmax(axis=1)] = -np.inf
            return np.column_stack([confidence, *ranked_indices])

        rows = self.images.evaluate(rank_classes, model.preparation, size, runner.worker_count)
        return TopKPredictions(rows[:, 1:].astype(int), rows[:, 0])

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The class name of each output: from the model or, if it has none, from the data set."""
        dataset = self.dataset
        image_classes = np.array(dataset.classes, object)[dataset.labels]
        names = dict(zip(self.images.splits.labels.tolist(), image_classes, strict=True))
        return self.model.classes or tuple(names.get(index, str(index)) for index in range(self.model.class_count or 0))

    def score_new_classes(self, runner: Runner, size: Size, predictions: np.ndarray) -> tuple[ClassMetrics, ...]:
        """The metrics of the classes of `new_class_indices`. Precision also counts the `predictions` for `images`."""
        if not len(new_images := replace(self.images, indices=self.new_class_indices)):
            return ()
        new_predictions = replace(self, images=new_images).predict_classes(runner, size)
        metrics = compute_class_metrics(
            np.concatenate([predictions, new_predictions]),
            np.concatenate([self.images.labels, new_images.labels]),
            self.classes,
        )
        new_classes = {self.classes[label] for label in new_images.labels.tolist()}
        return tuple(item for item in metrics if item.label in new_classes)

    def create_record(self) -> EvaluationData | None:
        if not self.has_labels:
            return None
        dataset = self.dataset
        images = self.images
        digest = hashlib.sha256(images.store.index["content"][images.indices].tobytes())
        digest.update(dataset.labels[images.indices].astype("<u8").tobytes())
        return EvaluationData(
            model=self.model.name,
            dataset=dataset.name,
            fingerprint=digest.hexdigest(),
            classes=self.classes,
            labels=tuple(images.labels.tolist()),
            unbalanced=images.is_unbalanced,
            largest_class_share=float(np.bincount(images.labels).max() / len(images)),
            description=self.description,
            left_out=self.excluded_count,
            leaked=int(np.count_nonzero(np.isin(images.indices, self.leaked_indices))),
            unknown_classes=self.unknown_classes,
            shared_with=self.shared_with,
            image_ids=tuple(
                hashlib.blake2b(f"{content:x} {dataset.classes[label]!a}".encode(), digest_size=8).hexdigest()
                for content, label in zip(
                    images.store.index["content"][images.indices].tolist(),
                    dataset.labels[images.indices].tolist(),
                    strict=True,
                )
            ),
        )


def create_timing_target(model: Model) -> BenchTarget:
    """A target for timing only, with images from the bundled sample."""
    sample = open_dataset("sample")
    sample = replace(sample, images=replace(sample.images, pixel_range=model.preparation.pixel_range))
    images = ImageSet(Splits(sample, sample.source_splits, sample.labels), np.arange(TIMED_BATCH_COUNT * 16))
    return BenchTarget(model, images, False)


def is_recorded_dataset(model: Model, dataset: Dataset) -> bool:
    """Whether the card of `model` records a split of `dataset`."""
    return model.card is not None and matches_record(dataset, model.card.data)


def create_labelled_target(
    model: Model,
    dataset: Dataset,
    limit: int | None = None,
    split: SplitName = "test",
    *,
    reference: BenchTarget | None = None,
    other_classes: Set[str] = frozenset(),
) -> BenchTarget:
    """A target with up to `limit` images of `split`. On unrecorded data, it excludes those used in training.

    `reference` is the target of a model that recorded a split of `dataset`. If `model` recorded none, it starts from
    those images. `other_classes` are the classes of the models that `model` is compared with.
    """
    card = model.card
    model = resolve_class_count(model, dataset)
    dataset = apply_pixel_range(dataset, model.preparation.pixel_range)
    unknown_classes = _find_added_classes(model, dataset, other_classes)
    output_count = model.class_count or 0
    labels = dataset.map_labels_to_outputs(  # the unknown classes get indices beyond the outputs
        model.classes and (*model.classes, *unknown_classes), output_count + len(unknown_classes)
    )
    description = _describe_scored_images(model, dataset, split)
    excluded_count = 0
    is_leaked = np.zeros(len(labels), bool)
    if card and card.data and matches_record(dataset, card.data):
        splits = restore_splits(dataset, card.data)
        if split != "test":
            mask = _create_split_mask(splits.assignment, split)
            splits = replace(splits, assignment=np.where(mask, np.uint8(TEST), np.uint8(UNUSED)))
        elif card.trained_sizes:
            is_leaked = np.isin(dataset.merged_groups, dataset.merged_groups[splits.get_indices(TRAIN)])
    else:
        seen = load_seen_images_for_file(card, model.path)
        selection_mask = None if split == "test" else _create_split_mask(dataset.source_splits, split)
        if reference:
            description = reference.description
            selection_mask = np.isin(np.arange(len(labels)), reference.images.indices)
            reference_model = reference.model
            if seen.sketch and split in HELD_OUT_SPLITS:
                reference_seen = load_seen_images_for_file(reference_model.card, reference_model.path)
                if reference_seen.includes_sketch(seen.sketch):  # a descendant holds out no image of its ancestors
                    seen = replace(seen, sketch=())
        splits = create_evaluation_splits(dataset, seen, selection_mask)
        excluded_count = int(np.count_nonzero(splits.assignment == UNUSED))
    indices = np.flatnonzero(splits.assignment == TEST)
    indices = indices[~np.isin(dataset.labels[indices], [dataset.classes.index(name) for name in unknown_classes])]
    if not len(indices):
        raise ToolkitError(f"{dataset.name} has no {split} images{' of known classes' if unknown_classes else ''}.")
    images = ImageSet(replace(splits, labels=labels, limit=limit), sample_stratified(indices, dataset.labels, limit))
    return BenchTarget(model, images, True, description, excluded_count, np.flatnonzero(is_leaked), unknown_classes)


def _find_added_classes(model: Model, dataset: Dataset, other_classes: Set[str]) -> tuple[str, ...]:
    """The classes of `dataset` that `model` lacks, unless they could be misspellings of its own, which is an error.

    They are not misspellings if `dataset` also has every class of `model`, or if `other_classes` has them.
    """
    classes = set(model.classes or ())
    unknown_classes = tuple(name for name in dataset.classes if name not in classes)
    is_extension = classes.issubset(dataset.classes) or other_classes >= set(unknown_classes)
    return unknown_classes if is_extension and len(classes.intersection(dataset.classes)) >= MIN_SHARED_CLASSES else ()


def _create_split_mask(assignment: np.ndarray, split: SplitName) -> np.ndarray:
    return np.ones(len(assignment), bool) if split == "all" else assignment == SPLIT_NAMES[split]


def _describe_scored_images(model: Model, dataset: Dataset, split: SplitName) -> str:
    """Describe the scored images. They are test images only if the data set or a training run held them out."""
    is_recorded = is_recorded_dataset(model, dataset)
    if split != "test" and (is_recorded or dataset.source_splits.any()):
        return SPLIT_DESCRIPTIONS[split]
    if TEST in dataset.source_splits or (is_recorded and model.card and model.card.trained_sizes):
        return "test images"
    if VALIDATION in dataset.source_splits:
        return "images of its validation split"
    return "images that export set aside" if is_recorded else "images of unsplit data"
