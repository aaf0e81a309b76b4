"""Propagates a heat map's weights from the last feature map back to an earlier one.

In a deep network on small images, each cell of the last map sees the whole image, so its position need not be the
object's. An earlier map's is (LayerCAM; Jiang and others, 2021). Every tensor here is NCHW.
"""

import math
import sys

from onnx_ir import Node, Value

from toolkit.exporting.outputs.editor import QDQ_OPERATORS, GraphEditor, Tensors, get_input
from toolkit.exporting.outputs.gradients import GradientRule, differentiate_identity

MAX_REFINEMENT = 2  # of the last map's resolution
MIN_STRIDE = 2  # input pixels per cell


def find_early_map(editor: GraphEditor, last_map: Value, tensors: Tensors) -> tuple[tuple[Node, ...], Value]:
    """Return the nodes from `last_map` back to the earliest map that alone determines it, and that map.

    The search ends at an operator without a rule, and at the resolution of `MAX_REFINEMENT` or `MIN_STRIDE`.
    """
    input_side = max(tensors[editor.input].shape[1:])
    max_side = min(MAX_REFINEMENT * (max(tensors[last_map].shape[2:]) + 1), math.ceil(input_side / MIN_STRIDE))
    frontier = {last_map}
    nodes: list[Node] = []
    result: tuple[tuple[Node, ...], Value] = (), last_map
    for node in reversed(editor.graph):
        if node.outputs[0] not in frontier:
            continue
        inputs = editor.list_image_inputs(node)
        if not _has_rule(editor, node, tensors) or max(tensors[inputs[0]].shape[2:]) > max_side:
            break
        frontier = frontier - {node.outputs[0]} | set(inputs)
        nodes.append(node)
        if len(frontier) == 1 and node.op_type == "Conv":
            result = tuple(nodes), inputs[0]
    return result


def _has_rule(editor: GraphEditor, node: Node, tensors: Tensors) -> bool:
    if node.op_type == "Conv":
        attributes = node.attributes
        steps = {*attributes.get_ints("strides", [1]), *attributes.get_ints("dilations", [1])}
        has_explicit_pads = attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        return editor.is_layer(node) and has_explicit_pads and steps == {1} and attributes.get_int("group", 1) == 1
    shapes = {tensors[value].shape for value in editor.list_image_inputs(node)}
    return node.op_type in SPATIAL_RULES and (node.op_type == "MaxPool" or shapes == {tensors[node.outputs[0]].shape})


def _differentiate_convolution(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    """Convolve with the flipped kernel. OpenVINO miscomputes a ConvTranspose that shares its weights with a Conv."""
    add = editor.add_node
    kernel = add("Transpose", editor.read_as_float(get_input(node, 1)), perm=[1, 0, 2, 3])
    flipped = add("Slice", kernel, [-1, -1], [-sys.maxsize] * 2, [2, 3], [-1, -1])
    margins = add("Sub", add("Shape", kernel, start=2), 1)
    top, left, bottom, right = node.attributes.get_ints("pads", [0] * 4)
    pads = add("Concat", [0, 0], add("Sub", margins, [top, left]), [0, 0], add("Sub", margins, [bottom, right]), axis=0)
    return add("Conv", add("Pad", gradient, pads), flipped)


def _differentiate_relu(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    return editor.add_node("Mul", gradient, editor.add_node("Sign", editor.read_as_float(node.outputs[0])))


def _spread_over_window(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    """Give each cell of a pooling window its weight. The exact gradient would depend on ties, which int8 creates."""
    sizes = editor.add_node("Shape", editor.read_as_float(get_input(node)))
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return editor.add_node("Resize", gradient, None, None, sizes, **options)


SPATIAL_RULES: dict[str, GradientRule] = {
    **dict.fromkeys((*QDQ_OPERATORS, "Identity", "Cast", "Add", "Sum"), differentiate_identity),
    "Conv": _differentiate_convolution,
    "Relu": _differentiate_relu,
    "MaxPool": _spread_over_window,
}
