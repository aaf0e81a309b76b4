"""Converting arrays of any numeric type and axis order to image files."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.data.decode import decode_image
from toolkit.errors import ToolkitError
from toolkit.records.preprocessing import UINT16_MAX

CHANNEL_COUNTS = (1, 3, 4)
MIN_FLAT_PIXEL_COUNT = 64  # a shorter row of numbers is not taken for an image


@dataclass(frozen=True)
class PixelScale:
    factor: int
    dtype: type[np.uint8] | type[np.uint16]

    def convert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return np.rint(pixels.astype(np.float32) * self.factor).astype(self.dtype)


def select_pixel_scale(images: Iterable[np.ndarray], source: Path) -> PixelScale:
    """Return the one scale for all `images`, from the first of 0..1, 0..255 and 0..65535 that holds their values."""
    low = high = np.float64(0)
    for image in images:
        low = np.minimum(low, image.min())  # propagates NaN
        high = np.maximum(high, image.max())
    if not 0 <= low <= high <= UINT16_MAX:
        raise ToolkitError(
            f"The pixels of {source} span {low:g}..{high:g}. "
            "Save them without normalization, in 0..1, 0..255 or 0..65535."
        )
    return PixelScale(255 if high <= 1 else 1, np.uint8 if high <= 255 else np.uint16)


def reshape_image(values: np.ndarray, location: str) -> np.ndarray:
    """Return [height, width, channels] from that, [channels, height, width], [height, width] or a flattened square."""
    if values.ndim == 1:
        side = math.isqrt(len(values))
        if side * side != len(values):
            raise ToolkitError(
                f"{location} has {len(values):,} values for each image, which is not a square grayscale image, so its "
                "shape and channel order are unknown. Save a .npz file of [count, height, width, channels]."
            )
        return values.reshape(side, side, 1)
    if values.ndim == 2:
        return values[..., None]
    if values.ndim == 3 and values.shape[2] in CHANNEL_COUNTS:
        return values
    if values.ndim == 3 and values.shape[0] in CHANNEL_COUNTS:
        return values.transpose(1, 2, 0)
    raise ToolkitError(
        f"{location} has items of shape {list(values.shape)}: volumes, videos or multispectral images, which are not "
        "supported. An image has 1, 3 or 4 channels."
    )


def encode_netpbm(pixels: np.ndarray) -> tuple[bytes, str]:
    """Return the contents and the suffix of a PGM or PPM file of uint8 or uint16 [height, width, channels] `pixels`.

    A run's fingerprint hashes these bytes, so they must not depend on the version of a compression library.
    """
    if pixels.shape[2] == 4:
        pixels = decode_image(pixels, None)[0].transpose(1, 2, 0)  # composites the alpha channel
    height, width, channel_count = pixels.shape
    magic, suffix = ("P5", ".pgm") if channel_count == 1 else ("P6", ".ppm")
    header = f"{magic} {width} {height} {np.iinfo(pixels.dtype).max}\n"
    return header.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes(), suffix
