"""Reading the samples of 12- and 16-bit images, of which Pillow keeps all the bits only if they are grayscale."""

import sys
from typing import IO

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from toolkit.data.orientation import apply_orientation, read_orientation
from toolkit.records.preprocessing import UINT16_MAX

HIGH_BIT_DEPTHS = (12, 16)
WHITE_IS_ZERO = 0
COPIED_TAGS_KEY = "toolkit_tiff_tags"  # in `Image.info`
# Pillow keeps the high byte of a 16-bit color sample. The raw mode of the opposite byte order yields the low byte.
LOW_BYTE_RAW_MODES = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, opposite in {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}.items()
}


def get_tiff_tags(image: Image.Image) -> dict[int, object]:
    tags = getattr(image, "tag_v2", None) or image.info.get(COPIED_TAGS_KEY, {})
    return {tag: tags.get(tag) for tag in (BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION)}


def get_bit_depth(image: Image.Image) -> int:
    """Return 8 (or fewer bits), 12, 16, or 32 (floats and signed integers). A loaded color PNG or PPM gives 8."""
    if _is_uint16_grayscale(image):
        return 12 if get_tiff_tags(image)[BITSPERSAMPLE] == (12,) else 16
    if image.mode in ("I", "F"):
        return 32
    if image.format == "TIFF":
        bits_per_sample = get_tiff_tags(image)[BITSPERSAMPLE]
        return 16 if isinstance(bits_per_sample, tuple) and 16 in bits_per_sample else 8
    for tile in getattr(image, "tile", ()):
        if image.format == "PNG" and tile.args.endswith(";16B"):
            return 16
        if image.format == "PPM" and isinstance(tile.args, tuple) and tile.args[-1] > 255:  # (raw mode, maxval)
            return 16
    return 8


def read_samples(image: Image.Image, file: IO[bytes] | None) -> np.ndarray | None:
    """Return upright uint16 [height, width] or [height, width, 3 or 4] of a 12- or 16-bit image opened from `file`.

    Values are unscaled, with black at 0. Returns None if Pillow cannot supply the low bytes.
    """
    samples = _load_upright(image).astype(np.uint16)
    tags = get_tiff_tags(image)
    if not _is_uint16_grayscale(image):
        if file is None or tags[PLANAR_CONFIGURATION] == 2 or (low_bytes := _read_low_bytes(file, image)) is None:
            return None
        samples = samples << 8 | low_bytes
    if "transparency" in image.info:
        samples[(np.atleast_3d(samples) == image.info["transparency"]).all(axis=2)] = UINT16_MAX
    return UINT16_MAX - samples if tags[PHOTOMETRIC_INTERPRETATION] == WHITE_IS_ZERO else samples


def _is_uint16_grayscale(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")  # Pillow widens 16-bit PGM


def _load_upright(image: Image.Image) -> np.ndarray:
    image.load()
    return np.asarray(apply_orientation(image, read_orientation(image)))


def _read_low_bytes(file: IO[bytes], image: Image.Image) -> np.ndarray | None:
    with Image.open(file, formats=[str(image.format)]) as reopened:
        for index, tile in enumerate(reopened.tile):
            raw_mode, *other_args = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            if (swapped_mode := LOW_BYTE_RAW_MODES.get(str(raw_mode))) is None:
                return None
            reopened.tile[index] = tile._replace(args=(swapped_mode, *other_args) if other_args else swapped_mode)
        return _load_upright(reopened)
