"""Translates PyTorch operators to ONNX, with ONNX Script's library unless its graph is valid at one size only."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from onnxscript import ir

from toolkit.exporting import pooling
from toolkit.exporting.pooling import OPSET, Value, op
from toolkit.exporting.tracing import resizing
from toolkit.exporting.tracing.torch_internals import ONNXRegistry

aten: Any = torch.ops.aten
# ONNX Script translates these too, but their decompositions have simpler graphs and exact shapes.
DECOMPOSED_OPERATORS = (
    aten.flatten,
    aten.unflatten,
    aten.view_as,
    aten.expand_as,
    aten.narrow,
    aten.contiguous,
    aten.dropout,
)


def _translate_batch_norm(x: Value, *arguments: Any) -> Value:
    weight, bias, mean, variance, training, _, epsilon, _ = arguments
    ones, zeros = (op.Constant(value_floats=[value] * x.shape[1]) for value in (1.0, 0.0))
    if training:  # always true without running statistics
        axes = [0, *range(2, len(x.shape))]
        centered = op.Sub(x, op.ReduceMean(x, axes))
        mean, variance = (op.ReduceMean(value, axes, keepdims=0) for value in (x, op.Mul(centered, centered)))
    scale = ones if weight is None else weight
    shift = zeros if bias is None else bias
    return op.BatchNormalization(x, scale, shift, mean, variance, epsilon=epsilon)


def _translate_scalar_tensor(value: Any, dtype: int, **_: Any) -> Value:
    return op.Cast(value, to=ir.DataType.FLOAT if dtype == -1 else dtype)


def _translate_roll(x: Value, shifts: Sequence[Any], axes: Sequence[int] = ()) -> Value:
    if not axes:
        return op.Reshape(_translate_roll(op.Reshape(x, [-1]), shifts, [0]), op.Shape(x))
    for shift, axis in zip(shifts, axes, strict=True):
        length = op.Gather(op.Shape(x), axis)
        x = op.Gather(x, op.Mod(op.Sub(op.Range(0, length, 1), shift), length), axis=axis)
    return x


CUSTOM_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.batch_norm.default: _translate_batch_norm,
    aten.roll.default: _translate_roll,
    aten.scalar_tensor.default: _translate_scalar_tensor,
}
CUSTOM_TRANSLATIONS.update(pooling.TRANSLATIONS | resizing.TRANSLATIONS)


@cache
def get_translation(operator: Any, complex_input: bool = False) -> Callable[..., Any] | None:
    """Return the function that builds the graph of `operator`, or None if it must be decomposed."""
    if operator.overloadpacket in DECOMPOSED_OPERATORS:
        return None
    functions = (
        entry.onnx_function for entry in _get_registry().get_decomps(operator) if entry.is_complex == complex_input
    )
    return CUSTOM_TRANSLATIONS.get(operator) or next(functions, None)


@cache
def _get_registry() -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(OPSET)
