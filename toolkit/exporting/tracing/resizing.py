"""`interpolate` in ONNX, with PyTorch's rounding at every size.

ONNX's Resize rounds output sizes and nearest indices differently from PyTorch, at a few sizes that verification would
rarely include. It is used only where nothing is rounded. Elsewhere the graph computes the interpolation weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from onnxscript import ir

from toolkit.exporting.pooling import Value, op

aten = torch.ops.aten
INT, FLOAT, DOUBLE = ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE
Sizes = Sequence[Any] | None
Factors = Sequence[float] | None


@dataclass(frozen=True)
class _Axis:
    index: int
    input_length: Value
    output_length: Value
    scale: Value  # input pixels for each output pixel


def _build_axes(x: Value, size: Sizes, factors: Factors) -> list[_Axis]:
    axes = []
    for index in range(len(x.shape) - 2):
        input_length = op.Gather(op.Shape(x), index + 2)
        if factors:
            factor = op.Constant(value=ir.tensor(np.array(factors[index], np.float64)))
            output_length = op.Cast(op.Mul(op.Cast(input_length, to=DOUBLE), factor), to=INT)
            scale = op.Where(
                op.Equal(input_length, output_length), _create_constant(1), _create_constant(1 / factors[index])
            )
        else:
            output_length = op.Cast(list(size or ())[index], to=INT)
            scale = op.Div(_cast_to_float(input_length), _cast_to_float(output_length))
        axes.append(_Axis(index + 2, input_length, output_length, scale))
    return axes


def _resize_nearest(x: Value, size: Sizes, factors: Factors) -> Value:
    for axis in _build_axes(x, size, factors):
        indices = op.Cast(op.Mul(_cast_to_float(op.Range(0, axis.output_length, 1)), axis.scale), to=INT)
        x = op.Gather(x, op.Min(indices, op.Sub(axis.input_length, 1)), axis=axis.index)
    return x


@dataclass(frozen=True)
class _Filter:
    mode: Literal["linear", "cubic"]
    antialias: bool

    def __call__(self, x: Value, size: Sizes, align_corners: bool, factors: Factors) -> Value:
        if size and not self.antialias:
            sizes = op.Concat(op.Shape(x, end=2), *(op.Reshape(side, [1]) for side in size), axis=0)
            coordinate_mode = "align_corners" if align_corners else "half_pixel"
            return op.Resize(x, None, None, sizes, mode=self.mode, coordinate_transformation_mode=coordinate_mode)
        for axis in _build_axes(x, size, factors):
            margin = 0 if self.antialias else 2  # without antialiasing, the edge is repeated
            indices = op.Range(-margin, op.Add(axis.input_length, margin), 1)
            x = op.Gather(x, op.Min(op.Max(indices, 0), op.Sub(axis.input_length, 1)), axis=axis.index)
            weights = self._build_weights(axis, indices, align_corners)
            x = op.MatMul(weights, x) if axis.index == 2 else op.MatMul(x, op.Transpose(weights))
        return x

    def _build_weights(self, axis: _Axis, indices: Value, align_corners: bool) -> Value:
        """Return the interpolation matrix, of shape [output length, number of `indices`]."""
        scale, outputs = axis.scale, op.Unsqueeze(_cast_to_float(op.Range(0, axis.output_length, 1)), [1])
        if align_corners:
            interval_count = op.Sub(axis.output_length, 1)
            scale = op.Div(
                _cast_to_float(op.Mul(op.Sub(axis.input_length, 1), op.Min(interval_count, 1))),
                _cast_to_float(op.Max(interval_count, 1)),
            )
        offset = _create_constant(0.5 if self.antialias or not align_corners else 0)
        distance = op.Abs(op.Sub(op.Add(_cast_to_float(indices), offset), op.Mul(op.Add(outputs, offset), scale)))
        weights = self._evaluate_kernel(
            op.Div(distance, op.Max(scale, _create_constant(1))) if self.antialias else distance
        )
        return op.Div(weights, op.ReduceSum(weights, [1]))

    def _evaluate_kernel(self, distance: Value) -> Value:
        if self.mode == "linear":
            return op.Relu(op.Sub(_create_constant(1), distance))
        a = -0.5 if self.antialias else -0.75  # Keys's parameter: Pillow's, and OpenCV's
        near = _evaluate_polynomial(distance, (a + 2, -(a + 3), 0, 1))
        far = _evaluate_polynomial(op.Min(distance, _create_constant(2)), (a, -5 * a, 8 * a, -4 * a))
        return op.Where(op.Less(distance, _create_constant(1)), near, far)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = _create_constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = op.Add(op.Mul(total, x), _create_constant(coefficient))
    return total


def _create_constant(value: float) -> Value:
    return op.Constant(value_float=float(value))


def _cast_to_float(value: Value) -> Value:
    return op.Cast(value, to=FLOAT)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.upsample_nearest1d.vec: _resize_nearest,
    aten.upsample_nearest2d.vec: _resize_nearest,
    aten.upsample_bilinear2d.vec: _Filter("linear", antialias=False),
    aten.upsample_bicubic2d.vec: _Filter("cubic", antialias=False),
    aten._upsample_bilinear2d_aa.vec: _Filter("linear", antialias=True),
    aten._upsample_bicubic2d_aa.vec: _Filter("cubic", antialias=True),
}
