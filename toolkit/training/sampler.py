"""The sampler: one table per epoch with the image indices and augmentation parameters of all its steps.

A table follows from the seed and the epoch number. With importance sampling it also depends on the previous epoch.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from toolkit.data.dataset import TRAIN
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError
from toolkit.records.runs import RunRecord
from toolkit.records.sizes import Shape
from toolkit.training.importance import ImportanceSampler
from toolkit.training.options import ExecutionContext

MAX_STRETCH = 4 / 3  # of a random crop's aspect ratio
MIXUP_PROBABILITY = 0.5
# Entries of the seeds of two independent random generators.
ORDER_STREAM = 0
AUGMENTATION_STREAM = 1

# The table's columns. The first four hold integers.
TRAIN_INDEX = 0  # within the training split
DATASET_INDEX = 1
LABEL = 2
SAMPLE_ID = 3  # numbers all the samples of a run, in order
WEIGHT = 4  # how many images of a uniformly sampled epoch the sample stands for
MIXUP = 5  # the share of the previous sample in the blended image
BOX_START = slice(6, 8)  # the crop's top and left edges, as fractions of the image's height and width
BOX_EXTENT = slice(8, 10)  # its height and width, likewise; a negative width flips the image
COLUMN_COUNT = 10

# Each input shape of a batch with its image count, in the order of the table's rows.
BatchLayout = tuple[tuple[Shape, int], ...]


@dataclass(frozen=True)
class EpochPlan:
    table: np.ndarray  # float64 [steps_per_epoch, batch_length, COLUMN_COUNT]
    layouts: list[BatchLayout]  # one per step


class Sampler:
    """Plans this process's part of each epoch. With `epoch_period`, the plans repeat after that many epochs.

    Every batch has `batch_length` images, so the last one is filled up with the epoch's first images.
    """

    def __init__(
        self, splits: Splits, record: RunRecord, context: ExecutionContext, epoch_period: int | None = None
    ) -> None:
        self.record = record
        self.recipe = record.recipe
        self.processes = context.processes
        self.epoch_period = epoch_period or self.recipe.epochs
        self.train_indices = splits.get_indices(TRAIN)
        self.labels = splits.labels[self.train_indices]
        self.store = splits.dataset.images
        self.steps_per_epoch = math.ceil(len(self.labels) / self.recipe.batch_size)
        self.step_count = self.steps_per_epoch * self.recipe.epochs
        if len(self.labels) // self.steps_per_epoch < self.processes.size:
            raise ToolkitError(
                f"A batch is too small to share among {self.processes.size} processes. Raise --batch-size."
            )
        self.batch_length = math.ceil(len(self.labels) / (self.steps_per_epoch * self.processes.size))
        self.importance = None
        if self.recipe.importance_sampling:
            self.importance = ImportanceSampler(
                len(splits.labels), self.recipe.label_smoothing, context.device, self.processes
            )

    def plan_epoch(self, epoch: int) -> EpochPlan:
        epoch_in_period = epoch % self.epoch_period
        train_index, weight, flipped = map(self._split_into_batches, self._draw_images(epoch_in_period))
        random = np.random.default_rng([self.record.seed, AUGMENTATION_STREAM, epoch_in_period])
        shapes, shape_ids = self._input_shapes
        shape_id = shape_ids[self._draw_sizes(epoch, random), train_index]
        uniforms = random.random((self.processes.size, *train_index.shape, 8))[self.processes.rank]

        start, extent = self._draw_boxes(self._stored_shapes[train_index], shapes[shape_id], uniforms[..., :6])
        start[..., 1] += flipped * extent[..., 1]
        extent[..., 1] *= 1 - 2 * flipped

        table = np.empty((*train_index.shape, COLUMN_COUNT))
        table[..., TRAIN_INDEX] = train_index
        table[..., DATASET_INDEX] = self.train_indices[train_index]
        table[..., LABEL] = self.labels[train_index]
        table[..., SAMPLE_ID] = epoch_in_period * train_index.size + np.arange(train_index.size).reshape(weight.shape)
        table[..., WEIGHT] = weight
        table[..., MIXUP] = self.recipe.max_mixup * uniforms[..., 6] * (uniforms[..., 7] < MIXUP_PROBABILITY)
        table[..., BOX_START] = start
        table[..., BOX_EXTENT] = extent

        by_shape = np.argsort(shape_id, axis=1, kind="stable")
        layouts = [
            tuple(
                ((height, width), count)
                for (height, width), count in zip(shapes.tolist(), counts, strict=True)
                if count
            )
            for counts in (np.bincount(step_ids, minlength=len(shapes)).tolist() for step_ids in shape_id)
        ]
        return EpochPlan(np.take_along_axis(table, by_shape[..., None], axis=1), layouts)

    @property
    def has_one_shape_per_size(self) -> bool:
        """Whether the batch layouts are few: one per size, and one that mixes the sizes."""
        return len(self._input_shapes[0]) <= len(self.record.sizes)

    def _split_into_batches(self, values: np.ndarray) -> np.ndarray:
        """From a value per image of the epoch to this process's [steps_per_epoch, batch_length]."""
        padded = np.resize(values, (self.steps_per_epoch, self.batch_length, self.processes.size))
        return padded[..., self.processes.rank]

    def _draw_images(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The epoch's indices into the training split, their loss weights, and 1 for those that are flipped."""
        random = np.random.default_rng([self.record.seed, ORDER_STREAM, epoch])
        count = len(self.labels)
        weights = np.ones(count)
        repeat_numbers = np.zeros(count, int)
        probabilities = 1 / np.bincount(self.labels)[self.labels] if self.recipe.balance else np.ones(count)
        if self.importance:
            order, weights = self.importance.draw_indices(self.train_indices, probabilities, random)
            repeat_numbers = np.arange(count) - np.searchsorted(order, order)
            shuffle = random.permutation(count)
            order, weights, repeat_numbers = order[shuffle], weights[shuffle], repeat_numbers[shuffle]
        elif self.recipe.balance:
            order = random.choice(count, count, p=probabilities / probabilities.sum())
        else:
            order = random.permutation(count)
        # Flips alternate between an image's occurrences, which shows both orientations sooner than random flips.
        first_flips = np.random.default_rng(self.record.seed).integers(2, size=count)
        return order, weights, (first_flips[order] + epoch + repeat_numbers) % 2 * self.recipe.flip

    def _draw_sizes(self, epoch: int, random: np.random.Generator) -> np.ndarray:
        """[steps_per_epoch, batch_length] indices into `record.sizes`: one size a step, or all in the mixed phase."""
        weights = np.array(self.recipe.size_weights)
        # Inverse transform sampling takes one random number per step, whatever the number of sizes.
        step_sizes = np.searchsorted(weights.cumsum() / weights.sum(), random.random(self.steps_per_epoch))
        size_indices = np.repeat(step_sizes[:, None], self.batch_length, axis=1)
        first_step = epoch * self.steps_per_epoch
        first_mixed_step = self.step_count - math.ceil(self.recipe.mixed_phase * self.step_count)
        for step in range(max(first_step, first_mixed_step), first_step + self.steps_per_epoch):
            size_indices[step - first_step] = self._mix_sizes(step)
        return size_indices

    def _mix_sizes(self, step: int) -> np.ndarray:
        """A size index per image. A batch too short for all the sizes takes them in rotation."""
        shares = np.array(self.recipe.mixed_weights) / sum(self.recipe.mixed_weights)
        rotation = step if shares.min() * self.batch_length < 1 else 0
        order = np.roll(np.arange(len(shares)), -rotation)
        ends = np.rint(shares[order].cumsum() * self.batch_length).astype(int)
        return np.repeat(order, np.diff(ends, prepend=0))

    def _draw_boxes(
        self, image_shapes: np.ndarray, input_shapes: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each crop's start and extent, as fractions of its image. Shapes are [..., 2], `uniforms` [..., 6] in 0..1."""
        extent = np.ones(image_shapes.shape)
        if self.record.preparation.crop:  # the region that is served: the largest with the input's aspect ratio
            scales = image_shapes / input_shapes
            extent = scales.min(axis=-1, keepdims=True) / scales
        position: np.ndarray | float = 0.5
        if self.recipe.crop_area < 1:
            area = self.recipe.crop_area ** uniforms[..., :1]
            stretch = MAX_STRETCH ** ((2 * uniforms[..., 1:2] - 1) * [1, -1])
            extent = np.minimum(extent * np.sqrt(area * stretch), 1)
            position = uniforms[..., 2:4]
        # Shifts are whole pixels of the image or of the input, whichever has fewer, so they add no blur.
        grid = np.minimum(image_shapes, input_shapes)
        max_shift = np.rint(self.recipe.shift * grid.max(axis=-1, keepdims=True))
        shift = np.floor(uniforms[..., 4:6] * (2 * max_shift + 1)) - max_shift
        return (1 - extent) * position + shift / grid, extent

    @cached_property
    def _stored_shapes(self) -> np.ndarray:
        return self.store.index["shape"][self.train_indices, 1:]

    @cached_property
    def _input_shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct input shapes [count, 2], and each one's index by [size, training image]."""
        shape_ids = np.empty((len(self.record.sizes), len(self.labels)), int)
        ids_by_shape: dict[Shape, int] = {}
        for size_index, size in enumerate(self.record.sizes):
            for shape, members in self.store.group_by_shape(self.train_indices, self.record.preparation, size).items():
                shape_ids[size_index, members] = ids_by_shape.setdefault(shape, len(ids_by_shape))
        return np.array(list(ids_by_shape)), shape_ids
