"""The steps of `PreprocessingConfig` on an RGB array, as ONNX nodes. `data/resize.py` is their reference.

Images are uint8 NCHW, because CUDA has no antialiased Resize for uint8 NHWC. A shape is a float64 [height, width],
so that it rounds as in Python.
"""

import math
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from toolkit.data.resize import convert_channels
from toolkit.exporting.pixel_input.builder import FLOAT, INT64, UINT8, NodeBuilder
from toolkit.exporting.pixel_input.resampling import Resampler, get_image_shape
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape, Size

PILLOW_LUMA_WEIGHTS = np.array([19595, 38470, 7471], np.float32).reshape(3, 1, 1) / 65536  # the luma is exact


def add_resizing(
    builder: NodeBuilder, pixels: ir.Value, preparation: PreprocessingConfig, size: Size, resample: Resampler
) -> ir.Value:
    """Return the NHWC RGB `pixels` as NCHW images, resized and cropped as `preparation` specifies for `size`."""
    images = builder.add("Transpose", pixels, perm=[0, 3, 1, 2])
    shape = get_image_shape(builder, images)
    input_shape = _select_input_shape(builder, shape, preparation, size)
    if max_side := preparation.get_max_decode_side(size):
        scale = builder.add("Min", 1.0, builder.add("Div", float(max_side), builder.add("ReduceMax", shape)))
        shape = _round_shape(builder, builder.add("Mul", shape, scale))
        images = resample(builder, images, shape, "bilinear-antialias")
    if preparation.channels == 1:
        images = _convert_to_grayscale(builder, images)
    if not preparation.crop:
        return resample(builder, images, input_shape, "bilinear-antialias")
    crop_shape = preparation.get_typical_shape(size)
    shape = _compute_resized_shape(builder, shape, crop_shape, preparation)
    images = resample(builder, images, shape, preparation.resize if preparation.crop_mode else "bilinear-antialias")
    return _crop_or_pad_center(builder, images, shape, crop_shape, preparation)


def _select_input_shape(
    builder: NodeBuilder, shape: ir.Value, preparation: PreprocessingConfig, size: Size
) -> ir.Value:
    """Return `preparation.get_input_shape(shape, size)`, from a table of the aspect ratios at which it changes."""

    def get_input_shape(aspect_ratio: float) -> Shape:
        return preparation.get_input_shape((1, aspect_ratio), size)  # type: ignore[arg-type]

    aspect_ratios = sorted(preparation.aspects)
    input_shapes = [get_input_shape(aspect_ratios[0])]
    thresholds = []
    for low, high in pairwise(aspect_ratios):
        if get_input_shape(high) == input_shapes[-1]:
            continue
        while math.nextafter(low, high) < high:  # bisection, so that a tie is resolved as in Python
            middle = (low + high) / 2
            low, high = (middle, high) if get_input_shape(middle) == input_shapes[-1] else (low, middle)
        thresholds.append(high)
        input_shapes.append(get_input_shape(high))
    if not thresholds:
        return builder.add("Identity", np.array(input_shapes[0], float))
    aspect_ratio = builder.add("Div", builder.add("Gather", shape, 1), builder.add("Gather", shape, 0))
    is_reached = builder.cast(builder.add("GreaterOrEqual", aspect_ratio, thresholds), INT64)
    input_shape = builder.add("Gather", np.array(input_shapes, float), builder.add("ReduceSum", is_reached, keepdims=0))
    return builder.add("Reshape", input_shape, [2])  # ONNX Runtime 1.17 cannot infer this length, and Resize needs it


def _round_shape(builder: NodeBuilder, shape: ir.Value) -> ir.Value:
    return builder.add("Max", 1.0, builder.add("Round", shape))


def _convert_to_grayscale(builder: NodeBuilder, images: ir.Value) -> ir.Value:
    luma = builder.add("ReduceSum", builder.add("Mul", builder.cast(images, FLOAT), PILLOW_LUMA_WEIGHTS), [1])
    return builder.cast(builder.add("Floor", builder.add("Add", luma, np.float32(0.5))), UINT8)


def _compute_resized_shape(
    builder: NodeBuilder, shape: ir.Value, crop_shape: Shape, preparation: PreprocessingConfig
) -> ir.Value:
    """Return the shape before the center crop to `crop_shape`, with the rounding of `preparation.crop_mode`."""
    mode = preparation.crop_mode or "torchvision"
    target = (np.round if mode == "torchvision" else np.floor)(np.array(crop_shape) / (preparation.crop or 1))
    if mode == "squash":
        return builder.add("Identity", target)
    if mode == "torchvision" or (mode == "center" and len(set(target)) == 1):
        # Each side is the target's, or the length that keeps the aspect ratio when the other side is the target's.
        scaled = builder.add("Div", builder.add("Mul", shape, target[::-1]), builder.add("Gather", shape, [1, 0]))
        return builder.add("Max", target, builder.add("Floor", scaled))
    ratio = builder.add("ReduceMax" if mode == "border" else "ReduceMin", builder.add("Div", shape, target))
    return _round_shape(builder, builder.add("Div", shape, ratio))


def _crop_or_pad_center(
    builder: NodeBuilder, images: ir.Value, shape: ir.Value, crop_shape: Shape, preparation: PreprocessingConfig
) -> ir.Value:
    """Center-crop `images` of `shape` to `crop_shape`. Shorter sides are padded with `preparation.fill`."""
    excess = builder.add("Sub", shape, np.array(crop_shape, float))
    starts = builder.cast(builder.add("Max", 0.0, builder.add("Round", builder.add("Div", excess, 2.0))), INT64)
    images = builder.add("Slice", images, starts, builder.add("Add", starts, crop_shape), [2, 3])
    if preparation.crop_mode != "border" and (preparation.crop or 1) <= 1:
        return images
    padding = builder.add("Max", 0.0, builder.add("Neg", excess))
    before = builder.cast(builder.add("Floor", builder.add("Div", padding, 2.0)), INT64)
    after = builder.add("Sub", builder.cast(padding, INT64), before)
    pads = builder.add("Concat", [0, 0], before, [0, 0], after, axis=0)
    fill = convert_channels(np.array(preparation.fill, np.uint8).reshape(1, 3, 1, 1), preparation.channels)
    # Pad has one value for all channels, so the fill color is subtracted first.
    centered = builder.add("Sub", builder.cast(images, FLOAT), fill.astype(np.float32))
    return builder.cast(builder.add("Add", builder.add("Pad", centered, pads), fill.astype(np.float32)), UINT8)
