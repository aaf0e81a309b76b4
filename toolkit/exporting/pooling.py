"""Adaptive pooling in standard ONNX operators, exact at every input size.

Bin i of n along a side of length L covers the indices (i*L + t) // n for t in 0..L-1, which is PyTorch's floor(i*L/n)
up to ceil((i+1)*L/n). The graph computes them from its input's shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir, opset18

OPSET = 18
op: Any = opset18  # its annotations describe scripts, not graph building
Value = Any  # a tensor in the graph being built
Bins = Sequence[int | Value]


def translate_adaptive_max_pool(x: Value, output_size: Bins) -> tuple[Value, Value]:
    # The indices of the maxima are not computed: an empty tensor makes a model that uses them fail verification.
    return _apply_batched(_build_max_pool, x, output_size), op.Range(_to_scalar(0), _to_scalar(0), _to_scalar(1))


def translate_adaptive_avg_pool(x: Value, output_size: Bins) -> Value:
    return _apply_batched(_build_average_pool, x, output_size)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.adaptive_max_pool2d.default: translate_adaptive_max_pool,
    torch.ops.aten.adaptive_avg_pool2d.default: translate_adaptive_avg_pool,
    torch.ops.aten._adaptive_avg_pool2d.default: translate_adaptive_avg_pool,
}


def _apply_batched(pool: Callable[[Value, Bins, Bins], Value], x: Value, bins: Bins) -> Value:
    """Apply `pool` to `x` of shape [N, C, H, W] or [C, H, W]."""
    sides = list(x.shape)[-2:]
    if len(x.shape) == 4:
        return pool(x, sides, bins)
    return op.Squeeze(pool(op.Unsqueeze(x, [0]), sides, bins), [0])


def _find_static_kernel(sides: Bins, bins: Bins) -> list[int] | None:
    """Return the equivalent pooling kernel if `sides` are static and divisible by `bins`, or else None."""
    pairs = list(zip(sides, bins, strict=True))
    if all(isinstance(side, int) and isinstance(bin_count, int) and side % bin_count == 0 for side, bin_count in pairs):
        return [side // bin_count for side, bin_count in pairs]
    return None


def _is_global(bins: Bins) -> bool:
    return all(isinstance(bin_count, int) and bin_count == 1 for bin_count in bins)


def _build_max_pool(x: Value, sides: Bins, bins: Bins) -> Value:
    if _is_global(bins):
        return op.GlobalMaxPool(x)
    if kernel := _find_static_kernel(sides, bins):
        return op.MaxPool(x, kernel_shape=kernel, strides=kernel)[0]
    shape = op.Shape(x, start=2)
    x = op.Transpose(x, perm=[0, 2, 3, 1])  # channels last, so that each gather copies contiguous blocks
    for axis, bin_count in enumerate(bins, 1):
        indices = _build_bin_indices(op.Gather(shape, _to_scalar(axis - 1)), _to_scalar(bin_count))
        x = op.ReduceMax(op.Gather(x, indices, axis=axis), [axis + 1], keepdims=0)
    return op.Transpose(x, perm=[0, 3, 1, 2])


def _build_bin_indices(length: Value, bin_count: Value) -> Value:
    """Return the input indices of each bin, one row a bin. A short row repeats an index, which keeps its maximum."""
    offsets = op.Range(op.Sub(length, _to_scalar(1)), op.Neg(bin_count), op.Neg(bin_count))
    return op.Div(op.Add(op.Mul(_build_index_column(bin_count), length), op.Max(offsets, _to_scalar(0))), bin_count)


def _build_average_pool(x: Value, sides: Bins, bins: Bins) -> Value:
    if _is_global(bins):
        return op.GlobalAveragePool(x)
    if kernel := _find_static_kernel(sides, bins):
        return op.AveragePool(x, kernel_shape=kernel, strides=kernel)
    shape = op.Shape(x, start=2)
    row_weights, column_weights = (
        _build_bin_weights(op.Gather(shape, _to_scalar(axis)), _to_scalar(bin_count))
        for axis, bin_count in enumerate(bins)
    )
    return op.MatMul(row_weights, op.MatMul(x, op.Transpose(column_weights)))


def _build_bin_weights(length: Value, bin_count: Value) -> Value:
    """Return the averaging matrix, of shape [bin_count, length]."""
    starts = op.Mul(_build_index_column(bin_count), length)
    scaled_indices = op.Mul(op.Range(_to_scalar(0), length, _to_scalar(1)), bin_count)
    is_in_bin = op.And(
        op.Greater(op.Add(scaled_indices, bin_count), starts), op.Less(scaled_indices, op.Add(starts, length))
    )
    weights = op.Cast(is_in_bin, to=ir.DataType.FLOAT)
    return op.Div(weights, op.ReduceSum(weights, [1]))


def _build_index_column(bin_count: Value) -> Value:
    """Return the indices of the bins, of shape [bin_count, 1]."""
    return op.Unsqueeze(op.Range(_to_scalar(0), bin_count, _to_scalar(1)), [1])


def _to_scalar(value: int | Value) -> Value:
    return op.Constant(value_int=value) if isinstance(value, int) else op.Squeeze(value)
