"""Maps a file's `heatmap` output to the pixels of the image, and draws it over the image."""

import numpy as np
from PIL import Image, ImageOps

from toolkit.data.resize import compute_resized_shape
from toolkit.records.sizes import Shape, Size
from toolkit.runtime.model import Model

MAX_OPACITY = 0.7  # of the color at the peak
LOW_COLOR, MIDDLE_COLOR, PEAK_COLOR = "#280078", "#e61e1e", "#fff03c"


def resize_heatmap(heatmap: np.ndarray, image_shape: Shape, model: Model, size: Size) -> np.ndarray:
    """Return `heatmap`, which covers the input of `model`'s network, as float32 of `image_shape` with a peak of 1.

    The parts of the image that a center crop removed are 0. A map without positive values stays 0.
    """
    preparation = model.card.preparation if model.card and model.takes_pixels else model.preparation
    fractions = (1.0, 1.0)  # of the image's height and width that the input covers; above 1 it includes padding
    if preparation.crop and size != "native":
        input_shape = preparation.get_input_shape(image_shape, size)
        resized = compute_resized_shape(
            image_shape, input_shape, preparation.crop, preparation.crop_mode or "torchvision"
        )
        fractions = (input_shape[0] / resized[0], input_shape[1] / resized[1])
    row_weights, column_weights = map(_compute_interpolation_weights, image_shape, heatmap.shape, fractions)
    resized_map = row_weights @ heatmap @ column_weights.T
    return np.divide(resized_map, resized_map.max() or 1, out=resized_map)


def _compute_interpolation_weights(pixel_count: int, cell_count: int, fraction: float) -> np.ndarray:
    """Return float32 [pixel_count, cell_count] linear weights, for cells that span the central `fraction` of a side."""
    positions = ((np.arange(pixel_count) + 0.5) / pixel_count - 0.5) / fraction + 0.5  # 0..1 within the input
    cell_positions = np.clip(positions * cell_count - 0.5, 0, cell_count - 1)
    weights = np.maximum(0, 1 - np.abs(cell_positions[:, None] - np.arange(cell_count)))
    return (weights * ((positions >= 0) & (positions <= 1))[:, None]).astype(np.float32)


def draw_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Return `image` in gray, with `heatmap`, which covers it at any resolution, in color."""
    levels = Image.fromarray(np.round(255 * heatmap).astype(np.uint8)).resize(image.size, Image.Resampling.BILINEAR)
    opacity = levels.point(lambda level: round(level * MAX_OPACITY))
    colors = ImageOps.colorize(levels, LOW_COLOR, PEAK_COLOR, MIDDLE_COLOR)
    return Image.composite(colors, image.convert("L").convert("RGB"), opacity)
