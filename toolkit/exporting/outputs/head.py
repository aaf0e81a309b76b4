"""Splits the end of a graph into the last feature map, its pooling, and the head that computes the logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from toolkit.errors import ExportError
from toolkit.exporting.outputs.early_layer import find_early_map
from toolkit.exporting.outputs.editor import QDQ_OPERATORS, GraphEditor, Tensors, get_input
from toolkit.exporting.outputs.gradients import GRADIENT_RULES, IDENTITY_OPERATORS

# Pooling, and the operators in which exporting/pooling.py writes it. `If` skips the pooling at one size.
POOLING_OPERATORS = (
    *("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool", "ReduceMean", "ReduceMax"),
    *("Gather", "MatMul", "If"),
    *IDENTITY_OPERATORS,
    *QDQ_OPERATORS,
)
POOLING_TOLERANCE = 0.05  # relative to the norm of the pooled values; above the quantization error of int8


@dataclass(frozen=True)
class Head:
    """`pooled` concatenates, for each n in `levels`, the feature map pooled to [channels, n, n]."""

    feature_map: Value
    is_channels_last: bool
    levels: tuple[int, ...]
    pooled: Value
    nodes: tuple[Node, ...]  # from `logits` back to `pooled`
    logits: Value
    drawn_map: Value  # on which the heat map is computed: `feature_map`, or an earlier one for a grid head
    convolution_nodes: tuple[Node, ...]  # from `feature_map` back to `drawn_map`
    stride: float  # input pixels per cell of `drawn_map`, along each side


def find_head(editor: GraphEditor, example: np.ndarray) -> Head:
    """Return the graph's head, given an input tensor `example`. Raises ExportError for an unsupported kind."""
    logits = editor.find_logits()
    tensors = editor.compute_tensors(editor.image_values, example)
    nodes, pooled = _trace_back(editor, logits, lambda node: _is_differentiable(editor, node, tensors))
    pooling_nodes, feature_map = _trace_back(editor, pooled, lambda node: _is_pooling(editor, node, tensors))
    shape = tensors[feature_map].shape
    if len(shape) == 3:
        raise _create_head_error("its head reads a sequence of tokens, as in a vision transformer")
    if not pooling_nodes or len(shape) != 4:
        raise _create_head_error(f"its head has the unsupported operator {_get_operator(feature_map)}")
    if _is_vector(tensors[feature_map]):
        raise _create_head_error("its last feature map is 1x1 at the main size")
    # A strided pooling layer may precede the adaptive one, so any map between the two ends may be the pooled one.
    maps = [tensors[value] for value in (feature_map, *(node.outputs[0] for node in pooling_nodes))]
    for is_channels_last, axes in ((False, (0, 1, 2, 3)), (True, (0, 3, 1, 2))):
        for candidate in (array.transpose(axes) for array in maps if array.ndim == 4):
            if candidate.shape[1] == shape[axes[1]] and (levels := _match_levels(candidate, tensors[pooled])):
                is_grid = max(levels) > 1 and not is_channels_last
                path, drawn_map = find_early_map(editor, feature_map, tensors) if is_grid else ((), feature_map)
                cell_count = tensors[drawn_map].size / tensors[drawn_map].shape[axes[1]]
                stride = math.sqrt(example.size / editor.model.preparation.channels / cell_count)
                return Head(
                    feature_map, is_channels_last, levels, pooled, tuple(nodes), logits, drawn_map, path, stride
                )
    raise _create_head_error("its pooling is not a mean or a maximum over square grids")


def find_first_layer(editor: GraphEditor, last_layer: Node, tensors: Tensors) -> Node:
    """Return the first of the fully connected layers that end in `last_layer`, without a branch around any."""
    first_layer = last_layer
    frontier = {get_input(last_layer)}
    for node in reversed(editor.graph):
        if node.outputs[0] in frontier and _is_differentiable(editor, node, tensors):
            frontier.remove(node.outputs[0])
            if editor.is_layer(node) and not frontier:
                first_layer = node
            frontier.update(editor.list_image_inputs(node))
    return first_layer


def compute_bin_mask(length: int, bin_count: int) -> np.ndarray:
    """Return bool [bin_count, length]: the indices in each bin of adaptive pooling along one side."""
    mask = np.zeros((bin_count, length), bool)
    for index in range(bin_count):
        mask[index, index * length // bin_count : math.ceil((index + 1) * length / bin_count)] = True
    return mask


def _trace_back(editor: GraphEditor, start: Value, accepts: Callable[[Node], bool]) -> tuple[list[Node], Value]:
    """Follow the image data back from `start` through accepted nodes. Returns them, and the one tensor they read."""
    frontier = {start}
    nodes = []
    for node in reversed(editor.graph):
        if node.outputs[0] in frontier and accepts(node):
            frontier.remove(node.outputs[0])
            frontier.update(editor.list_image_inputs(node))
            nodes.append(node)
    if len(frontier) != 1:
        operators = ", ".join(sorted(map(_get_operator, frontier)))
        raise _create_head_error(f"its head combines {len(frontier)} branches, which end in {operators}")
    return nodes, frontier.pop()


def _is_differentiable(editor: GraphEditor, node: Node, tensors: Tensors) -> bool:
    """Whether `node` maps vectors to a vector, and has a gradient rule."""
    if node.op_type not in GRADIENT_RULES or node.outputs[0] not in tensors:
        return False
    inputs = [tensors[value] for value in editor.list_image_inputs(node)]
    output = tensors[node.outputs[0]]
    if not all(map(_is_vector, (*inputs, output))):
        return False
    if node.op_type in ("Conv", "Gemm", "MatMul"):
        is_dense = node.attributes.get_int("group", 1) == 1 and not any(node.attributes.get_ints("pads", ()))
        return editor.is_layer(node) and is_dense
    return all(array.size == output.size for array in inputs)


def _is_pooling(editor: GraphEditor, node: Node, tensors: Tensors) -> bool:
    if node.op_type == "Concat":  # of pyramid levels; otherwise it builds the feature map, as in Inception
        return _is_vector(tensors[node.outputs[0]])
    is_no_op = node.op_type == "Sum" and len(node.inputs) == 1  # the quantizer inserts these
    has_one_operand = len(editor.list_image_inputs(node)) == 1
    return (node.op_type in POOLING_OPERATORS or is_no_op) and has_one_operand and not editor.is_layer(node)


def _is_vector(array: np.ndarray) -> bool:
    return sum(length > 1 for length in array.shape[1:]) <= 1


def _match_levels(feature_map: np.ndarray, pooled: np.ndarray) -> tuple[int, ...]:
    """Return the pyramid levels that pool the NCHW `feature_map` to `pooled`, or () if there are none."""
    remaining = pooled.reshape(len(pooled), -1).astype(np.float32)
    channel_count = feature_map.shape[1]
    levels = []
    while remaining.size:
        for level in range(1, math.isqrt(remaining.shape[1] // channel_count) + 1):
            actual = remaining[:, : channel_count * level**2]
            errors = (np.linalg.norm(_pool(feature_map, level, reduce) - actual) for reduce in (np.mean, np.max))
            if min(errors) <= POOLING_TOLERANCE * np.linalg.norm(actual):
                levels.append(level)
                remaining = remaining[:, actual.shape[1] :]
                break
        else:
            return ()
    return tuple(levels)


def _pool(feature_map: np.ndarray, level: int, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    """Pool an NCHW `feature_map` to [batch, channels * level * level]."""
    pooled = feature_map.astype(np.float32)
    for axis in (2, 3):
        masks = compute_bin_mask(pooled.shape[axis], level)
        pooled = np.stack([reduce(pooled.compress(mask, axis), axis) for mask in masks], axis)
    return pooled.reshape(len(pooled), -1)


def _get_operator(value: Value) -> str:
    return node.op_type if (node := value.producer()) else "the input"


def _create_head_error(reason: str) -> ExportError:
    return ExportError(
        f"This network cannot have a heatmap output, because {reason}.\n"
        "A heat map needs a pooled feature map followed by linear layers. Omit heatmap from --extra-outputs."
    )
