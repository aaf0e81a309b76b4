"""Resampling one image with the antialiased bilinear filter, in its interleaved layout."""

from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pic_scale
from PIL import Image

from toolkit.records.sizes import Shape

# An image of mode L or RGB, or uint8 [height, width] or [height, width, 3]. An array may be a reversed view of BGR.
Raster = Image.Image | np.ndarray

# pic-scale is five times as fast as Pillow, but can omit the filter's last tap, whose weight is under 1 / factor**2.
# From this factor up, photos differ from Pillow's result by 0.15 levels on average.
MIN_SIMD_FACTOR = 6
MIN_SIMD_SIDE = 512  # shorter sides take Pillow little time


def get_raster_shape(raster: Raster) -> Shape:
    return raster.shape[:2] if isinstance(raster, np.ndarray) else (raster.height, raster.width)


def convert_raster_to_image(raster: Raster) -> Image.Image:
    if isinstance(raster, Image.Image):
        return raster
    if _has_reversed_channels(raster):
        return Image.frombytes("RGB", raster.shape[1::-1], np.ascontiguousarray(raster[..., ::-1]).data, "raw", "BGR")
    return Image.fromarray(raster)


def get_planes(raster: Raster) -> np.ndarray:
    """Return a [1 or 3, height, width] view of the pixels of `raster`."""
    pixels = np.asarray(raster)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def get_simd_shape(source_shape: Shape, shape: Shape) -> Shape:
    """Return `source_shape`, with each side that `reduce_large_sides` resizes replaced by that of `shape`."""
    height, width = (
        side if source_side >= max(MIN_SIMD_SIDE, MIN_SIMD_FACTOR * side) else source_side
        for source_side, side in zip(source_shape, shape, strict=True)
    )
    return height, width


def reduce_large_sides(raster: Raster, shape: Shape) -> Image.Image:
    """Resize the sides of `raster` that are at least MIN_SIMD_FACTOR times those of `shape`, and keep the others."""
    source_shape = get_raster_shape(raster)
    if (simd_shape := get_simd_shape(source_shape, shape)) == source_shape:
        return convert_raster_to_image(raster)
    if isinstance(raster, Image.Image):
        return _create_plan(source_shape, simd_shape, raster.mode).resize(raster)
    if _has_reversed_channels(raster):
        return Image.merge("RGB", reduce_large_sides(raster[..., ::-1], shape).split()[::-1])
    mode = "L" if raster.ndim == 2 else "RGB"
    # pic-scale reads only these attributes. Converting to a PIL image would take longer than the resize.
    image = SimpleNamespace(mode=mode, size=source_shape[::-1], tobytes=raster.tobytes)
    return _create_plan(source_shape, simd_shape, mode).resize(image)


def resize_raster(raster: Raster, shape: Shape) -> Raster:
    """Resize each side of `raster` once. The width is first, as in `resize_batch`, so both round alike."""
    if get_raster_shape(raster) == shape:
        return raster
    image = reduce_large_sides(raster, shape)
    for size in ((shape[1], image.height), shape[::-1]):
        if image.size != size:
            image = image.resize(size, Image.Resampling.BILINEAR)
    return image


def _has_reversed_channels(array: np.ndarray) -> bool:
    """NumPy copies such a view one byte at a time."""
    return array.ndim == 3 and array.strides[2] < 0


@lru_cache(maxsize=16)
def _create_plan(source_shape: Shape, shape: Shape, mode: str) -> pic_scale.Plan:
    return pic_scale.Plan(source_shape[::-1], shape[::-1], pic_scale.Resampling.BILINEAR, mode)
