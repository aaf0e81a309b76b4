"""The augmenter: from a step's rows of the epoch table to its batch, with batched operations on the training device.

A crop, a shift, a flip and a resize are one operation: resampling a box of each image to the input shape.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from toolkit.records.sizes import Shape
from toolkit.training import sampler as columns
from toolkit.training.image_buffer import ImageBuffer
from toolkit.training.sampler import BatchLayout


@dataclass(frozen=True)
class Batch:
    """One process's part of a step. The tensors of length [batch] follow the order of `groups`."""

    groups: list[Tensor]  # float32 [count, channels, height, width] in 0..1, one per input shape
    labels: Tensor
    dataset_indices: Tensor
    sample_ids: Tensor
    weights: Tensor  # how many images of a uniformly sampled epoch each one stands for
    mixup: Tensor  # each image's share of the one before it


def create_batch(images: ImageBuffer, rows: Tensor, layout: BatchLayout, *, use_mixup: bool) -> Batch:
    """`rows` is [batch, COLUMN_COUNT], as `images.iterate_batches` last yielded it."""
    integers = rows[:, : columns.WEIGHT].T.to(torch.long, memory_format=torch.contiguous_format)
    values = rows.float()
    pixels = images.gather_batch(integers[columns.TRAIN_INDEX])
    image_shapes = images.image_shapes.index_select(0, integers[columns.TRAIN_INDEX])
    starts = values[:, columns.BOX_START] * image_shapes
    extents = values[:, columns.BOX_EXTENT] * image_shapes
    groups, end = [], 0
    for shape, count in layout:
        part = slice(end, end := end + count)
        group = resample_boxes(pixels[part], image_shapes[part], starts[part], extents[part], shape)
        groups.append(
            group.lerp(group.roll(1, 0), values[part, columns.MIXUP, None, None, None]) if use_mixup else group
        )
    return Batch(
        groups,
        labels=integers[columns.LABEL],
        dataset_indices=integers[columns.DATASET_INDEX],
        sample_ids=integers[columns.SAMPLE_ID],
        weights=values[:, columns.WEIGHT],
        mixup=values[:, columns.MIXUP],
    )


def resample_boxes(pixels: Tensor, image_shapes: Tensor, starts: Tensor, extents: Tensor, shape: Shape) -> Tensor:
    """Resize a box of each image to `shape` with Pillow's antialiased bilinear filter. Returns float32 in 0..1.

    pixels: uint8 [count, channels, height, width], padded at the bottom and the right.
    image_shapes: [count, 2], each image's height and width without the padding.
    starts, extents: [count, 2], each box's corner and size in pixels. A negative extent flips that axis. No extent
        exceeds its image. Where a box is shifted past the image, the edge pixels repeat.
    """
    images = pixels.float()
    for axis, length in enumerate(shape):
        images = _resample_rows(images, image_shapes[:, axis], starts[:, axis], extents[:, axis], length).mT
    return images.contiguous().div_(255)


def _resample_rows(images: Tensor, heights: Tensor, starts: Tensor, extents: Tensor, row_count: int) -> Tensor:
    """From [count, channels, padded height, width] to `row_count` rows, each a weighted sum of a few input rows."""
    count, channels, padded_height, width = images.shape
    tap_count = math.ceil(2 * max(1, padded_height / row_count))
    heights, starts, strides = (values.view(count, 1, 1) for values in (heights, starts, extents / row_count))

    def create_range(start: float, length: int, step: int = 1) -> Tensor:
        return torch.arange(start, start + length * step, step, device=images.device)

    # Coordinates are those of pixel centers: row i lies at i. All three have a dimension for output rows.
    centers = (starts - 0.5).addcmul(strides, create_range(0.5, row_count)[:, None])
    centers = centers.clamp_min(0).minimum(heights - 1)
    radii = strides.abs().clamp_min(1)
    taps = (centers - radii).floor() + create_range(1, tap_count)
    valid_taps = taps.clamp_min(0).minimum(heights - 1)
    weights = (radii - (taps - centers).abs()).clamp_min(0) * (taps == valid_taps)
    weights = weights / weights.sum(dim=2, keepdim=True)

    first_rows = create_range(0, count * channels, padded_height).view(count, channels, 1, 1)
    resampled = nn.functional.embedding_bag(
        (first_rows + valid_taps.long()[:, None]).view(-1, tap_count),
        images.reshape(-1, width),
        per_sample_weights=weights[:, None].expand(-1, channels, -1, -1).reshape(-1, tap_count),
        mode="sum",
    )
    return resampled.view(count, channels, row_count, width)
