"""Infers the pixel range that a graph expects from the constant arithmetic on its input, such as Keras's Rescaling."""

import re

import numpy as np
import onnx

from toolkit.runtime.declarations.base import Declaration, Scaling
from toolkit.runtime.graph import RESHAPE_OPERATORS, Graph

RANGE_PRESERVING_OPERATORS = re.compile(
    RESHAPE_OPERATORS.pattern + "|Gather|Slice|Resize|Pad|Tile|(Deq|Q)uantizeLinear"
)
BYTE_DIVISORS = (30, 300)  # includes 255, 127.5, and ImageNet's std of 58 levels
BYTE_MEANS = (2, 255)
UNIT_MEANS = (0.05, 1)
MAX_UNIT_STD = 0.75  # Inception's `transform_input` takes normalized pixels, and divides by about 2


def infer_input_scaling(graph: Graph, input_name: str) -> Declaration:
    """The declaration has no scaling unless the graph's first operators fit only one pixel range."""
    factor, offset = _trace_affine_transform(graph, input_name)
    with np.errstate(all="ignore"):  # the graph computes (pixel - mean) / std
        mean = -offset / factor
        std = 1 / factor
    scaling = None
    if _is_within(mean, BYTE_MEANS) or _is_within(std, BYTE_DIVISORS):
        scaling = Scaling(255)
    elif _is_within(mean, UNIT_MEANS) and _is_within(std, (0, MAX_UNIT_STD)):
        scaling = Scaling(1)
    return Declaration("its first operators", scaling=scaling)


def _is_within(values: np.ndarray, bounds: tuple[float, float]) -> bool:
    return bool(np.all((bounds[0] < values) & (values < bounds[1])))


def _trace_affine_transform(graph: Graph, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the factor and offset, scalar or for each channel, that the graph applies to `name` before any layer."""
    factor = np.ones(1)
    offset = np.zeros(1)
    while node := _find_only_consumer(graph, name):
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            is_first = node.input[0] == name
            constant = graph.get_constant(node.input[int(is_first)], max_size=3)
            if constant is None or constant.size == 2 or not (is_first or node.op_type in ("Add", "Mul")):
                break
            if node.op_type in ("Add", "Sub"):
                offset = offset + (constant if node.op_type == "Add" else -constant)
            elif constant.all():
                multiplier = constant if node.op_type == "Mul" else 1 / constant
                factor = factor * multiplier
                offset = offset * multiplier
            else:
                break
        elif not RANGE_PRESERVING_OPERATORS.fullmatch(node.op_type) or node.input[0] != name:
            break
        name = node.output[0]
    return factor, offset


def _find_only_consumer(graph: Graph, name: str) -> onnx.NodeProto | None:
    """Return the node that reads the values of the tensor `name`, or None unless there is exactly one."""
    consumers = [node for node in graph.graph.node if name in node.input and node.op_type != "Shape"]
    return consumers[0] if len(consumers) == 1 else None
