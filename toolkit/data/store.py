"""Decoded images of mixed shapes, loaded in batches of one shape."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from toolkit.data.decode import UnreadableError, create_unreadable_error, decode_image, map_in_parallel
from toolkit.data.duplicates import FINGERPRINT_DTYPE, compute_spectra
from toolkit.data.pixel_range import LEVELS_DTYPE
from toolkit.data.resize import load_input, preprocess_batch
from toolkit.errors import ToolkitError
from toolkit.files import escape_file_name, read_bytes
from toolkit.records.machine import get_available_memory, require_memory
from toolkit.records.preprocessing import PixelRange, PreprocessingConfig
from toolkit.records.sizes import Shape, Size

# `content` hashes the image's file or array; `original` is its shape before downscaling.
INDEX_DTYPE = np.dtype([("shape", "<i4", 3), ("original", "<i4", 2), ("content", "<u8"), ("levels", LEVELS_DTYPE)])
BATCH_PIXELS = 1 << 16
MAX_CACHED_INPUT_BYTES = 1 << 29
MAX_COPIED_MEMORY_FRACTION = 1 / 4  # of the available memory


def compute_batch_size(shape: Shape) -> int:
    """Return the inference batch size for images of `shape`: small enough for the CPU cache, but several photos."""
    pixel_count = shape[0] * shape[1]
    return max(1, BATCH_PIXELS // pixel_count, min(8, 8 * BATCH_PIXELS // pixel_count))


def compute_short_hash(data: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


@contextmanager
def _name_unreadable_file(path: str) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise create_unreadable_error([f"{path}: {error}"]) from error


@dataclass(frozen=True, eq=False)
class ImageStore:
    pixels: np.ndarray  # the concatenated planes of the first `stored_count` images; may be memory-mapped
    index: np.ndarray
    max_decode_side: int | None = None
    paths: Sequence[str] = ()
    pixel_range: PixelRange | None = None  # that `pixels` were decoded with
    stored_fingerprints: np.ndarray | None = None  # None computes them from `pixels`

    @classmethod
    def from_array(cls, images: np.ndarray) -> "ImageStore":
        images = np.ascontiguousarray(images)
        index = np.zeros(len(images), INDEX_DTYPE)
        index["shape"], index["original"] = images.shape[1:], images.shape[2:]
        index["content"] = np.fromiter(map(compute_short_hash, images), np.uint64, len(images))
        return cls(images.reshape(-1), index)

    def concatenate(self, other: "ImageStore") -> "ImageStore":
        """Return a store of these images followed by those of `other`, which has the same decoding parameters.

        The pixels are copied into memory, unless they are too many and `other` can be read from its files.
        """
        paths = [*self.paths, *other.paths] if self.paths and other.paths else []
        total_bytes = self.decoded_bytes + other.decoded_bytes
        is_small = total_bytes < MAX_COPIED_MEMORY_FRACTION * get_available_memory()
        if paths and not (is_small and self.is_complete and other.is_complete):
            pixels = self.pixels
        else:
            require_memory(total_bytes, "Holding both sets of images", "Use fewer images.")
            pixels = np.concatenate([*self._list_pixel_arrays(), *other._list_pixel_arrays()])
        index = np.concatenate([self.index, other.index])
        fingerprints = np.concatenate([self.fingerprints, other.fingerprints])
        return ImageStore(pixels, index, other.max_decode_side, paths, other.pixel_range, fingerprints)

    def _list_pixel_arrays(self) -> list[np.ndarray]:
        other_images = self._load_images(np.arange(self.stored_count, len(self.index)))
        return [self.pixels, *(image.ravel() for image in other_images)]

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.concatenate([[0], self.index["shape"].prod(axis=1, dtype=np.int64).cumsum()])

    @property
    def decoded_bytes(self) -> int:
        """The size of all images, stored or not."""
        return int(self._offsets[-1])

    @cached_property
    def stored_count(self) -> int:
        """The number of leading images in `pixels`. The others are decoded from `paths` at each use."""
        return int(np.searchsorted(self._offsets, len(self.pixels)))

    @property
    def is_complete(self) -> bool:
        return self.stored_count == len(self.index)

    def get_leading_pixels(self, max_bytes: int) -> np.ndarray:
        """Return the pixels of as many leading images as fit in `max_bytes`."""
        return self.pixels[: self._offsets[self._offsets <= max_bytes].max(initial=0)]

    @cached_property
    def array(self) -> np.ndarray | None:
        """All images as one NCHW array, or None if their shapes differ, or if any is downscaled or not stored."""
        shapes = self.index["shape"]
        if self.is_complete and (shapes == shapes[0]).all() and (shapes[:, 1:] == self.index["original"]).all():
            return self.pixels.reshape(len(shapes), *shapes[0])
        return None

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """For each image, the FINGERPRINT_DTYPE record that near-duplicate detection compares."""
        if self.stored_fingerprints is not None:
            return self.stored_fingerprints
        fingerprints = np.zeros(len(self.index), FINGERPRINT_DTYPE)
        fingerprints["content"] = self.index["content"]
        fingerprints["side"] = self.index["shape"][:, 1:].min(axis=1)
        for positions in self._group_by_stored_shape(np.arange(len(fingerprints))):
            batch_size = max(1, 4 * BATCH_PIXELS // int(self.index["shape"][positions[0]].prod()))
            for batch_positions in np.split(positions, range(batch_size, len(positions), batch_size)):
                fingerprints["spectrum"][batch_positions] = compute_spectra(self._stack_images(batch_positions))
        return fingerprints

    def _group_by_stored_shape(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return positions in `indices`, grouped by the stored shape of the images."""
        shapes = np.ravel_multi_index(tuple(self.index["shape"][indices].T), (4, 1 << 28, 1 << 28))
        order = np.argsort(shapes, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)

    def _load_images(self, indices: np.ndarray) -> Sequence[np.ndarray]:
        """Return the images at `indices` as `max_decode_side` gives them."""
        if (indices < self.stored_count).all():
            return [self._load_image(index) for index in indices]
        return list(map_in_parallel(self._load_image, indices, 1))

    def _stack_images(self, indices: np.ndarray) -> np.ndarray:
        return np.stack(self._load_images(indices)) if self.array is None else self.array[indices]

    def _is_stored_at(self, index: int, max_decode_side: int | None) -> bool:
        """Return whether stored image `index` equals its file decoded at `max_decode_side`."""
        if max_decode_side == self.max_decode_side or not self.paths:
            return True
        longer_side = self.index["original"][index].max()
        return bool(longer_side <= min(max_decode_side or longer_side, self.max_decode_side or longer_side))

    def _load_image(self, index: int) -> np.ndarray:
        if index < self.stored_count:
            return self.pixels[self._offsets[index] : self._offsets[index + 1]].reshape(self.index["shape"][index])
        content = read_bytes(path := self.paths[index])
        if compute_short_hash(content) != self.index["content"][index]:
            raise ToolkitError(f"{escape_file_name(path)} changed while it was in use. Restore it, or start again.")
        return decode_image(content, self.max_decode_side, self.pixel_range)[0]

    def get_image(self, index: int, max_decode_side: int | None) -> np.ndarray:
        """Return uint8 [channels, height, width] of image `index`, decoded again if `max_decode_side` requires it."""
        if self._is_stored_at(index, max_decode_side):
            return self._load_image(index)
        with _name_unreadable_file(self.paths[index]):
            return decode_image(self.paths[index], max_decode_side, self.pixel_range)[0]

    def _find_inputs_to_decode(self, indices: np.ndarray, preparation: PreprocessingConfig, size: Size) -> np.ndarray:
        """Return a mask of the `indices` for which `load_input` resizes other pixels than the stored ones."""
        if not self.paths:
            return np.zeros(len(indices), bool)
        max_decode_side = preparation.get_max_decode_side(size)
        shapes = list(map(tuple, self.index["original"][indices].tolist()))
        needs_decoding = {
            shape: not self._is_stored_at(index, max_decode_side)
            or preparation.is_decoded_at_reduced_scale(shape, size)
            for shape, index in dict(zip(shapes, indices, strict=True)).items()
        }
        return np.array([needs_decoding[shape] for shape in shapes], bool)

    @cached_property
    def _cached_inputs(self) -> dict[tuple[int, PreprocessingConfig, Size], np.ndarray]:
        return {}

    def _decode_inputs(self, indices: np.ndarray, preparation: PreprocessingConfig, size: Size) -> np.ndarray:
        """Preprocess the files at `indices`. The results are kept, since training evaluates them in every epoch."""
        cached_inputs = self._cached_inputs

        def decode_input(index: int) -> np.ndarray:
            if (pixels := cached_inputs.get((index, preparation, size))) is None:
                with _name_unreadable_file(self.paths[index]):
                    pixels, _ = load_input(self.paths[index], preparation, size)
                cached_inputs[index, preparation, size] = pixels
            return pixels

        batch = np.stack(list(map_in_parallel(decode_input, indices.tolist(), 1)))
        if sum(pixels.nbytes for pixels in list(cached_inputs.values())) > MAX_CACHED_INPUT_BYTES:
            cached_inputs.clear()
        return batch

    def group_by_shape(
        self, indices: np.ndarray, preparation: PreprocessingConfig, size: Size
    ) -> dict[Shape, np.ndarray]:
        """Return positions in `indices`, grouped by the images' input shape at `size`, the largest group first."""
        original_shapes, shape_indices = np.unique(self.index["original"][indices], axis=0, return_inverse=True)
        shapes = [preparation.get_input_shape((int(height), int(width)), size) for height, width in original_shapes]
        groups = defaultdict(list)
        for position, shape_index in enumerate(shape_indices.reshape(-1).tolist()):
            groups[shapes[shape_index]].append(position)
        return {shape: np.array(group) for shape, group in sorted(groups.items(), key=lambda item: -len(item[1]))}

    def load_batch(self, indices: np.ndarray, preparation: PreprocessingConfig, size: Size, shape: Shape) -> np.ndarray:
        """Return an NCHW uint8 batch of the images at `indices`, which all have the input shape `shape` at `size`."""
        assert preparation.pixel_range == self.pixel_range, "the images were decoded for another pixel_range"
        target_size: Size = "native" if size == "native" else shape
        needs_decoding = self._find_inputs_to_decode(indices, preparation, size)
        if self.array is not None and not needs_decoding.any():
            return preprocess_batch(self.array[indices], preparation, target_size)
        batch = np.empty((len(indices), preparation.channels, *shape), np.uint8)
        if needs_decoding.any():
            batch[needs_decoding] = self._decode_inputs(indices[needs_decoding], preparation, size)
        if len(stored_positions := np.flatnonzero(~needs_decoding)):
            images = self._load_images(indices[stored_positions])
            for group in self._group_by_stored_shape(indices[stored_positions]):
                group_images = np.stack([images[position] for position in group])
                batch[stored_positions[group]] = preprocess_batch(group_images, preparation, target_size)
        return batch

    def iterate_batches(
        self, indices: np.ndarray, preparation: PreprocessingConfig, size: Size
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions in `indices` and their NCHW uint8 images at `size`, in batches of one shape.

        The batches are prefetched if some images are read from their files.
        """

        def load_positions(batch: tuple[np.ndarray, Shape]) -> tuple[np.ndarray, np.ndarray]:
            positions, shape = batch
            return positions, self.load_batch(indices[positions], preparation, size, shape)

        batches = self.iterate_batch_positions(indices, preparation, size)
        yield from map(load_positions, batches) if self.is_complete else map_in_parallel(load_positions, batches, 1)

    def iterate_batch_positions(
        self, indices: np.ndarray, preparation: PreprocessingConfig, size: Size
    ) -> Iterator[tuple[np.ndarray, Shape]]:
        """Yield each batch's positions in `indices`, and its input shape at `size`."""
        for shape, positions in self.group_by_shape(indices, preparation, size).items():
            batch_size = compute_batch_size(shape)
            yield from (
                (positions[start : start + batch_size], shape) for start in range(0, len(positions), batch_size)
            )
