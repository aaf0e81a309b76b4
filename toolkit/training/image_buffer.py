"""The training images on the training device, as uint8 padded to one shape: all of them, or one prefetched batch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from toolkit.data.decode import map_in_parallel
from toolkit.data.resize import convert_channels, resize_batch
from toolkit.data.store import ImageStore
from toolkit.records.runs import RunRecord
from toolkit.records.sizes import get_longer_side
from toolkit.training.devices import fits_on_device, upload_array
from toolkit.training.sampler import TRAIN_INDEX, BatchLayout

# An image over this many times the largest input side is downscaled first. That widens the resize's blur by 5% at most.
MAX_OVERSAMPLING = 3
UPLOAD_CHUNK_BYTES = 1 << 23


class ImageBuffer:
    """`pixels` is [images, channels, height, width], with each image in the top left corner. Its address is fixed."""

    def __init__(
        self, store: ImageStore, indices: np.ndarray, record: RunRecord, batch_length: int, device: torch.device
    ) -> None:
        self.store = store
        self.indices = indices
        self.device = device
        stored_shapes = store.index["shape"][indices, 1:]
        self._shapes = np.minimum(stored_shapes, MAX_OVERSAMPLING * max(map(get_longer_side, record.sizes)))
        self._needs_resizing = not np.array_equal(self._shapes, stored_shapes)
        self.image_shapes = upload_array(self._shapes.astype(np.float32), device)  # [len(indices), 2]
        self.padded_shape = (record.preparation.channels, *self._shapes.max(axis=0).tolist())
        image_bytes = int(np.prod(self.padded_shape))
        self.is_resident = fits_on_device(len(indices) * image_bytes, device)
        length = len(indices) if self.is_resident else batch_length
        self.pixels = torch.empty((length, *self.padded_shape), dtype=torch.uint8, device=device)
        if self.is_resident:
            chunk_length = max(1, UPLOAD_CHUNK_BYTES // image_bytes)
            chunks = np.split(np.arange(length), range(chunk_length, length, chunk_length))
            for target, chunk in zip(
                self.pixels.split(chunk_length), map_in_parallel(self._load_padded_images, chunks, 1), strict=True
            ):
                target.copy_(upload_array(chunk, device))

    def iterate_batches(self, table: np.ndarray, layouts: list[BatchLayout]) -> Iterator[tuple[Tensor, BatchLayout]]:
        """Upload an epoch's `table`, and yield each step's rows and layout once its images are on the device."""
        steps = zip(upload_array(table, self.device), layouts, strict=True)
        if self.is_resident:
            yield from steps
            return
        for step, images in zip(
            steps, map_in_parallel(self._load_padded_images, table[..., TRAIN_INDEX].astype(int), 1), strict=True
        ):
            self.pixels.copy_(upload_array(images, self.device))
            yield step

    def gather_batch(self, train_indices: Tensor) -> Tensor:
        """The current batch, whose indices into the training split are `train_indices`."""
        return self.pixels.index_select(0, train_indices) if self.is_resident else self.pixels

    def _load_padded_images(self, train_indices: np.ndarray) -> np.ndarray:
        channels = self.padded_shape[0]
        if self.store.array is not None and not self._needs_resizing:
            return convert_channels(self.store.array[self.indices[train_indices]], channels)
        padded = np.zeros((len(train_indices), *self.padded_shape), np.uint8)
        for target, train_index in zip(padded, train_indices, strict=True):
            height, width = self._shapes[train_index].tolist()
            image = convert_channels(
                self.store.get_image(self.indices[train_index], self.store.max_decode_side)[None], channels
            )
            target[:, :height, :width] = resize_batch(image, (height, width))[0]
        return padded
