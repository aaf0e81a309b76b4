"""Preprocessing an image, or a batch of decoded pixels, to a model's channel count and input size."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from toolkit.data.decode import ImageSource, convert_to_pil_image, decode_raster
from toolkit.data.resampling import convert_raster_to_image, get_planes, get_simd_shape, resize_raster
from toolkit.records.preprocessing import CropMode, Interpolation, PreprocessingConfig
from toolkit.records.sizes import Shape, Size

RESAMPLING_FILTERS = {"bilinear-antialias": Image.Resampling.BILINEAR, "bicubic-antialias": Image.Resampling.BICUBIC}
UNIT_LEVELS = np.arange(256, dtype=np.float32) / 255
MAX_LOOKUP_SIZE = 2048  # up to this many values, one lookup takes less time than two NumPy calls


def load_input(source: ImageSource, preparation: PreprocessingConfig, size: Size) -> tuple[np.ndarray, Shape]:
    """Return one image preprocessed to uint8 [channels, height, width], and its upright shape before any resize.

    The pixels may be a view of an array `source`. Raises UnreadableError if `source` cannot be decoded.
    """

    def select_shape(image_shape: Shape) -> Shape | None:
        is_reduced = preparation.is_decoded_at_reduced_scale(image_shape, size)
        return _get_input_shape(preparation, image_shape, size) if is_reduced else None

    max_decode_side = preparation.get_max_decode_side(size)
    raster, image_shape = decode_raster(source, max_decode_side, preparation.pixel_range, select_shape)
    shape = _get_input_shape(preparation, image_shape, size)
    if preparation.crop:
        batch = preprocess_batch(get_planes(raster)[None], preparation, size if size == "native" else shape)
        return batch[0], image_shape
    if preparation.channels == 1 and (raster.ndim == 3 if isinstance(raster, np.ndarray) else raster.mode == "RGB"):
        raster = convert_raster_to_image(raster).convert("L")
    planes = get_planes(resize_raster(raster, shape))
    return planes if len(planes) == preparation.channels else planes.repeat(3, axis=0), image_shape


def get_ready_array_shape(preparation: PreprocessingConfig, size: Size) -> tuple[int, ...] | None:
    """Return a shape of uint8 arrays whose pixels `load_input` leaves unchanged at `size`, or None if there is none."""
    if size == "native" or preparation.crop or preparation.pixel_range:
        return None
    shape = preparation.get_typical_shape(size)
    max_decode_side = preparation.get_max_decode_side(size)
    if preparation.get_input_shape(shape, size) != shape or max(shape) > (max_decode_side or math.inf):
        return None
    return shape if preparation.channels == 1 else (*shape, 3)


@lru_cache(maxsize=256)
def _get_input_shape(preparation: PreprocessingConfig, image_shape: Shape, size: Size) -> Shape:
    return preparation.get_input_shape(image_shape, size)


def resize_batch(batch: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize an NCHW uint8 `batch` to `shape` with the antialiased bilinear filter, exactly as `resize_raster` does.

    The filter is separable, so concatenating the planes needs at most two Pillow calls for any batch size.
    """
    image_count, channels, height, width = batch.shape
    if get_simd_shape((height, width), shape) != (height, width):
        rasters = (pixels[0] if channels == 1 else pixels.transpose(1, 2, 0) for pixels in batch)
        return np.stack([get_planes(resize_raster(raster, shape)) for raster in rasters])
    planes = batch.reshape(-1, height, width)
    if width != shape[1]:
        planes = _resize_plane(planes.reshape(-1, width), len(planes) * height, shape[1]).reshape(-1, height, shape[1])
    if height != shape[0]:
        strip = planes.transpose(1, 0, 2).reshape(height, -1)
        planes = _resize_plane(strip, shape[0], strip.shape[1]).reshape(shape[0], -1, shape[1]).transpose(1, 0, 2)
    return planes.reshape(image_count, channels, *shape)


def _resize_plane(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))


def convert_channels(batch: np.ndarray, channels: int) -> np.ndarray:
    """Convert an NCHW uint8 `batch` to grayscale (`channels` is 1) or RGB (`channels` is 3)."""
    if batch.shape[1] == channels:
        return batch
    if channels == 3:
        return batch.repeat(3, axis=1)
    image_count, _, height, width = batch.shape
    strip = Image.fromarray(batch.transpose(0, 2, 3, 1).reshape(-1, width, 3))
    return np.asarray(strip.convert("L")).reshape(image_count, 1, height, width)


def preprocess_batch(batch: np.ndarray, preparation: PreprocessingConfig, size: Size) -> np.ndarray:
    """Convert, resize and crop an NCHW uint8 `batch` of decoded images as `preparation` specifies for `size`."""
    height, width = batch.shape[2:]
    shape = preparation.get_input_shape((height, width), size)
    batch = convert_channels(batch, preparation.channels)
    if not preparation.crop or size == "native":
        return resize_batch(batch, shape)
    mode = preparation.crop_mode
    resized_shape = compute_resized_shape((height, width), shape, preparation.crop, mode or "torchvision")
    batch = _resize_each_image(batch, resized_shape, preparation.resize) if mode else resize_batch(batch, resized_shape)
    return _crop_or_pad_center(batch, shape, preparation.fill)


def _resize_each_image(batch: np.ndarray, shape: Shape, interpolation: Interpolation) -> np.ndarray:
    """Resize an NCHW `batch` to `shape` with one Pillow call for each image, as timm and torchvision do.

    Pillow orders its two passes by the shapes, so `resize_batch`, whose order is fixed, rounds differently.
    """
    images = [convert_to_pil_image(pixels).resize(shape[::-1], RESAMPLING_FILTERS[interpolation]) for pixels in batch]
    return np.stack([np.atleast_3d(np.asarray(image)) for image in images]).transpose(0, 3, 1, 2)


def compute_resized_shape(image_shape: Shape, input_shape: Shape, crop_fraction: float, mode: CropMode) -> Shape:
    """Return the shape before the center crop to `input_shape`, with the rounding of the library of `mode`.

    The target is `input_shape` divided by `crop_fraction`. "torchvision" and "center" keep the aspect ratio and cover
    the target, "border" keeps it and fits inside the target, and "squash" stretches the image to the target.
    """
    height, width = image_shape
    target_height, target_width = (
        round(side / crop_fraction) if mode == "torchvision" else math.floor(side / crop_fraction)
        for side in input_shape
    )
    if mode == "squash":
        return target_height, target_width
    if mode == "torchvision" or (mode == "center" and target_height == target_width):  # torchvision's Resize truncates
        is_wider = target_height * width >= target_width * height
        return (
            (target_height, target_height * width // height)
            if is_wider
            else (target_width * height // width, target_width)
        )
    select_ratio = max if mode == "border" else min
    ratio = select_ratio(height / target_height, width / target_width)  # timm's ResizeKeepRatio rounds
    return max(1, round(height / ratio)), max(1, round(width / ratio))


def _crop_or_pad_center(batch: np.ndarray, shape: Shape, fill: tuple[int, int, int]) -> np.ndarray:
    """Center-crop an NCHW `batch` to `shape`, like torchvision's CenterCrop. Shorter sides are padded with `fill`."""
    top, left = (max(0, round((side - target) / 2)) for side, target in zip(batch.shape[2:], shape, strict=True))
    batch = batch[:, :, top : top + shape[0], left : left + shape[1]]
    image_count, channels, height, width = batch.shape
    if (height, width) == shape:
        return batch
    fill_pixel = convert_channels(np.array(fill, np.uint8).reshape(1, 3, 1, 1), channels)
    padded = np.tile(fill_pixel, (image_count, 1, *shape))
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    padded[:, :, top : top + height, left : left + width] = batch
    return padded


def scale_to_unit_range(batch: np.ndarray) -> np.ndarray:
    """Convert a uint8 `batch` to contiguous float32 in 0..1."""
    if batch.size <= MAX_LOOKUP_SIZE:
        return UNIT_LEVELS.take(batch)
    tensor = batch.astype(np.float32, order="C")  # a ufunc that casts its input takes twice as long
    tensor /= 255
    return tensor
