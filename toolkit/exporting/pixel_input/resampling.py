"""Antialiased resampling of uint8 NCHW images as ONNX nodes. A shape is a float64 [height, width].

ONNX Runtime's `Resize` differs from Pillow by one level in up to 1% of the pixels. An int8 network amplifies that to
another class on up to 5% of photos, so there is also a slower resampler that repeats Pillow's integer arithmetic.
"""

from collections.abc import Callable

import onnx_ir as ir

from toolkit.exporting.pixel_input.builder import DOUBLE, INT64, UINT8, NodeBuilder
from toolkit.records.preprocessing import Interpolation

Resampler = Callable[[NodeBuilder, ir.Value, ir.Value, Interpolation], ir.Value]

RESIZE_MODES = {"bilinear-antialias": "linear", "bicubic-antialias": "cubic"}
FILTER_RADII = {"bilinear-antialias": 1.0, "bicubic-antialias": 2.0}  # in pixels, before scaling
CUBIC_COEFFICIENT = -0.5  # Pillow's
FIXED_POINT_ONE = float(1 << 22)  # of Pillow's integer weights
# A side that is at least this long and shrinks by this factor is left to `Resize`, which bounds the time and memory.
LARGE_SIDE = 512.0
LARGE_FACTOR = 6.0


def get_image_shape(builder: NodeBuilder, images: ir.Value) -> ir.Value:
    return builder.cast(builder.add("Shape", images, start=2), DOUBLE)


def resample_fast(builder: NodeBuilder, images: ir.Value, shape: ir.Value, interpolation: Interpolation) -> ir.Value:
    """Resize `images` to `shape` with one `Resize`."""
    sizes = builder.add("Concat", builder.add("Shape", images, end=2), builder.cast(shape, INT64), axis=0)
    attributes = {"mode": RESIZE_MODES[interpolation], "cubic_coeff_a": CUBIC_COEFFICIENT}
    return builder.add("Resize", images, None, None, sizes, antialias=1, exclude_outside=1, **attributes)


def resample_exactly(builder: NodeBuilder, images: ir.Value, shape: ir.Value, interpolation: Interpolation) -> ir.Value:
    """Resize `images` to `shape` with Pillow's rounding, the width first, unless a side is large."""
    image_shape = get_image_shape(builder, images)
    large_shape = builder.add("Max", LARGE_SIDE, builder.add("Mul", shape, LARGE_FACTOR))
    image_shape = builder.add("Where", builder.add("Less", image_shape, large_shape), image_shape, shape)
    images = resample_fast(builder, images, image_shape, interpolation)
    for axis in (1, 0):
        input_length, output_length = (builder.add("Gather", item, axis) for item in (image_shape, shape))
        indices, weights = _compute_taps(builder, input_length, output_length, interpolation)
        images = _apply_taps(builder, builder.add("Transpose", images, perm=[0, 1, 3, 2]), indices, weights)
    return images


def _compute_taps(
    builder: NodeBuilder, input_length: ir.Value, output_length: ir.Value, interpolation: Interpolation
) -> tuple[ir.Value, ir.Value]:
    """Return the input indices [output_length, taps] of each output pixel, and their weights, which sum to about 1."""
    add = builder.add
    scale = add("Div", input_length, output_length)
    filter_scale = add("Max", 1.0, scale)
    radius = add("Mul", filter_scale, FILTER_RADII[interpolation])
    centers = add("Unsqueeze", add("Mul", add("Range", 0.5, output_length, 1.0), scale), [1])
    first_indices = add("Max", 0.0, add("Floor", add("Add", add("Sub", centers, radius), 0.5)))
    indices = add("Add", first_indices, add("Range", 0.0, add("Mul", radius, 2.0), 1.0))
    distances = add("Abs", add("Div", add("Add", add("Sub", indices, centers), 0.5), filter_scale))
    is_inside = builder.cast(add("Less", indices, input_length), DOUBLE)
    weights = add("Mul", _evaluate_filter(builder, distances, interpolation), is_inside)
    weights = add("Div", weights, add("ReduceSum", weights, [1]))
    weights = add("Div", add("Round", add("Mul", weights, FIXED_POINT_ONE)), FIXED_POINT_ONE)
    return builder.cast(add("Min", indices, add("Sub", input_length, 1.0)), INT64), weights


def _evaluate_filter(builder: NodeBuilder, distances: ir.Value, interpolation: Interpolation) -> ir.Value:
    """Return the filter's values at the non-negative `distances`."""
    add = builder.add
    triangle = add("Max", 0.0, add("Sub", 1.0, distances))
    if interpolation == "bilinear-antialias":
        return triangle
    # With a coefficient of -0.5, Keys' kernel is the sum of a cubic in each of the triangles of radius 1 and 2.
    wide_triangle = add("Max", 0.0, add("Sub", 2.0, distances))
    inner = add("Mul", add("Mul", triangle, triangle), add("Sub", 1.0, add("Mul", triangle, 2.0)))
    outer = add("Mul", add("Mul", wide_triangle, wide_triangle), add("Sub", 1.0, wide_triangle))
    return add("Add", inner, add("Mul", outer, CUBIC_COEFFICIENT))


def _apply_taps(builder: NodeBuilder, images: ir.Value, indices: ir.Value, weights: ir.Value) -> ir.Value:
    """Resample axis 2 of `images`. In float64 the sums of fixed-point products are exact."""
    rows = builder.cast(builder.add("Gather", images, indices, axis=2), DOUBLE)
    sums = builder.add("Squeeze", builder.add("MatMul", builder.add("Unsqueeze", weights, [1]), rows), [3])
    return builder.cast(builder.add("Clip", builder.add("Add", sums, 0.5), 0.0, 255.0), UINT8)
