"""The evaluation loop of an ONNX model over images, shared by the accuracy checks, `bench` and `tune`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from toolkit.data.decode import map_in_parallel
from toolkit.data.splits import Splits
from toolkit.data.store import ImageStore
from toolkit.evaluation.metrics import is_unbalanced
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape, Size

# Maps a preprocessed NCHW uint8 batch to an array with one row per image.
BatchFunction = Callable[[np.ndarray], np.ndarray]
# (vertical, horizontal) translations, in units of 1/28 of the longer side.
SHIFTS = ((0, 0), (1, 1), (-1, -1), (1, -1), (-1, 1))


@dataclass(frozen=True, eq=False)
class ImageSet:
    """A subset of a data set's images, labelled with one model's class indices."""

    splits: Splits
    indices: np.ndarray

    @classmethod
    def from_split(cls, splits: Splits, split: int) -> "ImageSet":
        return cls(splits, splits.get_indices(split))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: np.ndarray | slice) -> "ImageSet":
        return replace(self, indices=self.indices[selection])

    @property
    def store(self) -> ImageStore:
        return self.splits.dataset.images

    @property
    def labels(self) -> np.ndarray:
        return self.splits.labels[self.indices]

    @cached_property
    def is_unbalanced(self) -> bool:
        return is_unbalanced(self.splits.labels) or (len(self) > 0 and is_unbalanced(self.labels))

    def get_most_frequent_shape(self, preprocessing: PreprocessingConfig, size: Size) -> Shape:
        return next(iter(self.store.group_by_shape(self.indices, preprocessing, size)))

    def evaluate(
        self, function: BatchFunction, preprocessing: PreprocessingConfig, size: Size, worker_count: int = 1
    ) -> np.ndarray:
        """Apply `function` to all images at `size`, on `worker_count` threads. Returns its rows in image order."""
        if worker_count > 1:

            def evaluate_batch(batch: tuple[np.ndarray, Shape]) -> tuple[np.ndarray, np.ndarray]:
                positions, shape = batch
                return positions, function(self.store.load_batch(self.indices[positions], preprocessing, size, shape))

            batches = self.store.iterate_batch_positions(self.indices, preprocessing, size)
            results = map_in_parallel(evaluate_batch, batches, 1, worker_count)
        else:
            loaded_batches = self.store.iterate_batches(self.indices, preprocessing, size)
            results = ((positions, function(pixels)) for positions, pixels in loaded_batches)
        batch_positions, outputs = zip(*results, strict=True)
        output_order = np.concatenate(batch_positions)
        return np.concatenate(outputs)[np.argsort(output_order)]


def wrap_with_shifted_views(function: BatchFunction, image_count: int, min_view_count: int) -> BatchFunction:
    """Wrap `function` to run on each image and on shifted copies of it. The result is `[images, views, ...]`.

    It uses the fewest `SHIFTS` that give `min_view_count` views of `image_count` images, or all of them.
    """
    shifts = SHIFTS[: math.ceil(min_view_count / image_count)]
    return lambda batch: np.stack([function(_shift_images(batch, shift)) for shift in shifts], axis=1)


def _shift_images(images: np.ndarray, shift: tuple[int, int]) -> np.ndarray:
    step_pixels = max(1, round(max(images.shape[2:]) / 28))
    for axis, steps in enumerate(shift, 2):
        if steps:
            images = images.take(np.arange(images.shape[axis]) + steps * step_pixels, axis, mode="clip")
    return images
