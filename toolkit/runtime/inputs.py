"""Expands the argument of `Classifier.predict` to single images, and preprocesses them in batches."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from toolkit.data.decode import (
    EncodedImage,
    ImageSource,
    TorchTensor,
    UnreadableError,
    convert_tensor,
    read_stream,
    reject_widened_bytes,
    snapshot_image,
)
from toolkit.data.directories import find_images
from toolkit.data.resize import load_input
from toolkit.data.store import compute_batch_size
from toolkit.errors import ToolkitError
from toolkit.progress import ProgressCallback
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape, Size

ChannelOrder = Literal["rgb", "bgr"]
_SINGLE_IMAGE_TYPES = (np.ndarray, bytes, str, Image.Image, os.PathLike, EncodedImage)


class Input(NamedTuple):
    path: str | None
    source: ImageSource | UnreadableError  # the error, if reading failed when the iterator yielded it
    is_bgr: bool = False


class InputKey(NamedTuple):
    image_index: int  # in the call
    path: str | None
    image_shape: Shape  # upright, before any resize


Batch = tuple[list[InputKey], np.ndarray]  # NCHW uint8 pixels of one shape, and the key of each image


def validate_channel_order(order: object) -> ChannelOrder:
    if order == "rgb":
        return "rgb"
    if order == "bgr":
        return "bgr"
    raise ToolkitError(f'array_channel_order must be "rgb" or "bgr", not {order!r}.')


def expand_inputs(
    images: ImageSource | Iterable[ImageSource], order: ChannelOrder, progress: ProgressCallback
) -> Iterable[Input]:
    """Return one input for each image. Iterables other than lists and tuples stay lazy, to bound memory use."""
    if isinstance(images, bytes) or (isinstance(images, np.ndarray) and images.ndim != 4):  # a server's usual call
        return [Input(None, images, order == "bgr" and not isinstance(images, bytes))]
    is_single = isinstance(images, _SINGLE_IMAGE_TYPES) or hasattr(images, "read") or isinstance(images, TorchTensor)
    items: Iterable[Any] = images if not is_single and isinstance(images, Iterable) else [images]
    is_lazy = not isinstance(items, list | tuple)
    inputs = chain.from_iterable(_iterate_inputs(item, order, progress, snapshot=is_lazy) for item in items)
    return inputs if is_lazy else list(inputs)


def _iterate_inputs(
    item: ImageSource, order: ChannelOrder, progress: ProgressCallback, *, snapshot: bool
) -> Iterator[Input]:
    """Yield the images of a directory, a batch or one image.

    Decoding runs later, on other threads. `snapshot` copies each image first, as an iterator may reuse its storage.
    """
    path = os.fspath(item) if isinstance(item, str | os.PathLike) else None
    if path is not None and os.path.isdir(path):
        if not (paths := find_images(path, progress)):
            raise ToolkitError(f"{path} contains no images.")
        yield from (Input(file, file) for file in paths)
        return
    is_bgr = order == "bgr" and isinstance(item, np.ndarray)
    if hasattr(item, "read"):  # read now, sequentially: it may be closed next, or share an archive with others
        item = read_stream(item)  # type: ignore[arg-type]
    elif not isinstance(item, _SINGLE_IMAGE_TYPES) and isinstance(item, TorchTensor):  # a protocol's check is slow
        item = convert_tensor(item)
    for image in item if isinstance(item, np.ndarray) and item.ndim == 4 else [item]:
        try:
            yield Input(path, snapshot_image(image) if snapshot else image, is_bgr)
        except UnreadableError as error:
            yield Input(path, error)


def preprocess_input(
    index: int, item: Input, preparation: PreprocessingConfig, size: Size
) -> tuple[InputKey, np.ndarray]:
    """Return the key and the uint8 [channels, height, width] of `item`. Raises UnreadableError, with its name."""
    path, source, is_bgr = item
    try:
        if isinstance(source, UnreadableError):
            raise source
        if preparation.pixel_range is None:
            reject_widened_bytes(source)
        pixels, image_shape = load_input(_convert_bgr_to_rgb(source) if is_bgr else source, preparation, size)
    except ToolkitError as error:
        raise UnreadableError(f"{path or f'image {index}'}: {error}") from error
    return InputKey(index, path, image_shape), pixels


def load_batches(
    indexed_inputs: Sequence[tuple[int, Input]], preparation: PreprocessingConfig, size: Size, errors: dict[int, str]
) -> list[Batch]:
    """Preprocess `indexed_inputs` to batches of one shape.

    An unreadable image adds a message to `errors` under its index. If `errors` has any, no batch is returned.
    """
    groups = defaultdict(list)
    for index, item in indexed_inputs:
        try:
            key, pixels = preprocess_input(index, item, preparation, size)
            groups[pixels.shape].append((key, pixels))
        except UnreadableError as error:
            errors[index] = str(error)
    if errors:
        return []
    return [
        ([key for key, _ in batch], np.stack([pixels for _, pixels in batch]))
        for (_, height, width), group in groups.items()
        for batch in batched(group, compute_batch_size((height, width)), strict=False)
    ]


def _convert_bgr_to_rgb(array: Any) -> np.ndarray:
    if array.shape[2:] == (3,):
        return array[..., ::-1]
    return array[..., [2, 1, 0, 3]] if array.shape[2:] == (4,) else array
