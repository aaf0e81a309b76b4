"""Selecting a data set's pixel range: the 12- or 16-bit values that are mapped to 0..255."""

from collections.abc import Sequence

import numpy as np

from toolkit.data.bit_depth import HIGH_BIT_DEPTHS
from toolkit.errors import ToolkitError
from toolkit.files import escape_file_name
from toolkit.records.preprocessing import UINT16_MAX, PixelRange

# Of one image. `extremes` are its minimum and maximum. `core` is the same over 2x2 blocks of unsaturated pixels, so
# it ignores isolated defective pixels and lines. Both are measured only for HIGH_BIT_DEPTHS.
LEVELS_DTYPE = np.dtype([("depth", "u1"), ("extremes", "<u2", 2), ("core", "<u2", 2)])
Levels = tuple[int, tuple[int, int], tuple[int, int]]
EMPTY_RANGE = (UINT16_MAX, 0)
OUTLIER_IMAGE_FRACTION = 0.01  # at each end
MIN_USED_FRACTION = 1 / 4  # values that span less of a range are too narrow for it
MIN_EXTENSION = 64  # beyond a core of nearly constant values


def measure_levels(samples: np.ndarray, depth: int) -> Levels:
    """Return the `LEVELS_DTYPE` entry of uint16 [height, width] or [height, width, channels] samples."""
    samples = np.atleast_3d(samples)[..., :3]
    is_saturated = (samples == 0) | (samples == 2**depth - 1)
    low = _reduce_blocks(np.where(is_saturated, UINT16_MAX, samples), np.maximum).min(initial=UINT16_MAX)
    high = _reduce_blocks(np.where(is_saturated, 0, samples), np.minimum).max(initial=0)
    core = (int(min(low, high)), int(max(low, high))) if high else EMPTY_RANGE
    return depth, (int(samples.min()), int(samples.max())), core


def _reduce_blocks(samples: np.ndarray, reduce: np.ufunc) -> np.ndarray:
    """Apply `reduce` over every 2x2 block."""
    rows = reduce(samples[1:], samples[:-1])
    return reduce(rows[:, 1:], rows[:, :-1])


def select_pixel_range(
    levels: np.ndarray, is_training: np.ndarray, paths: Sequence[str], preferred_range: PixelRange | None = None
) -> PixelRange | None:
    """Return the range for images with these `levels`, or None if scaling by their bit depth suffices.

    The range is the training images' minimum and maximum, but extends beyond their core by at most its span.
    Values further out saturate, and so stay distinct from the core. `preferred_range` is kept if it fits the core.
    """
    depths = np.unique(levels["depth"]).tolist()
    if len(depths) > 1:
        _require_comparable_depths(levels, depths, paths)
    if len(depths) > 1 or depths[0] not in HIGH_BIT_DEPTHS:
        return None
    levels = levels[is_training] if is_training.any() else levels
    core_low, core_high = _compute_core(levels)
    extension = max(core_high - core_low, MIN_EXTENSION)
    low = min(max(int(levels["extremes"].min()), core_low - extension), UINT16_MAX - 1)
    high = max(min(int(levels["extremes"].max()), core_high + extension), low + 1)
    if (
        preferred_range
        and preferred_range[0] <= core_low <= core_high <= preferred_range[1]
        and not _is_narrow((low, high), preferred_range[1] - preferred_range[0])
    ):
        return preferred_range
    # Also for 12-bit files, since an array of their values does not record its depth.
    return (low, high) if _is_narrow((core_low, core_high), UINT16_MAX) else None


def _compute_core(levels: np.ndarray) -> tuple[int, int]:
    """Return the range that contains the cores of all non-outlier images, or the extremes if no image has a core."""
    lows, highs = levels["core"][levels["core"][:, 1] > 0].T
    if not len(lows):
        return int(levels["extremes"].min()), int(levels["extremes"].max())
    return (
        int(np.quantile(lows, OUTLIER_IMAGE_FRACTION, method="nearest")),
        int(np.quantile(highs, 1 - OUTLIER_IMAGE_FRACTION, method="nearest")),
    )


def _is_narrow(value_range: tuple[int, int], span: int) -> bool:
    return value_range[1] - value_range[0] < MIN_USED_FRACTION * span


def _require_comparable_depths(levels: np.ndarray, depths: list[int], paths: Sequence[str]) -> None:
    """Mixed depths are each scaled by their own maximum, which is valid only if none has a narrow range."""
    for depth in set(depths) & set(HIGH_BIT_DEPTHS):
        has_depth = levels["depth"] == depth
        if _is_narrow(core := _compute_core(levels[has_depth]), 2**depth - 1):
            index, other_index = int(has_depth.argmax()), int(has_depth.argmin())
            raise ToolkitError(
                f"The data mixes bit depths: {has_depth.sum():,} image(s) such as {escape_file_name(paths[index])} are "
                f"{depth}-bit with values in about {core[0]}..{core[1]}, and {escape_file_name(paths[other_index])} is "
                f"{levels['depth'][other_index]}-bit. No one range maps both. Convert them to one bit depth."
            )
