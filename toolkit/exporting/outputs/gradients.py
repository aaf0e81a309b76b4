"""Reverse-mode differentiation of a classifier head, written as ordinary ONNX nodes.

Every tensor of a head is one vector for each image, so each gradient is a float32 matrix [batch, features].
"""

import math
from collections.abc import Callable, Mapping, Sequence

from onnx_ir import Node, Value

from toolkit.exporting.outputs.editor import QDQ_OPERATORS, GraphEditor, get_input

# Maps a node, the index of an input and the gradient of the node's output to the gradient of that input.
GradientRule = Callable[[GraphEditor, Node, int, Value], Value]
# On vectors these change only the shape or the number format. Quantization gets the straight-through gradient.
IDENTITY_OPERATORS = ("Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose")


def backpropagate(
    editor: GraphEditor, rules: Mapping[str, GradientRule], nodes: Sequence[Node], gradient: Value, source: Value
) -> Value:
    """Return the gradient of `source`. `nodes` are in reverse order, and `gradient` is that of the first's output."""
    gradients = {nodes[0].outputs[0] if nodes else source: gradient}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and value in editor.image_values:
                term = rules[node.op_type](editor, node, index, gradients[node.outputs[0]])
                gradients[value] = editor.add_node("Add", gradients[value], term) if value in gradients else term
    return gradients[source]


def _read_matrix(editor: GraphEditor, value: Value) -> Value:
    """Return an activation as [batch, features], or a constant as [1, features] or [1, 1]."""
    return editor.add_node("Flatten", editor.read_as_float(value), axis=int(value in editor.image_values))


def _is_between(editor: GraphEditor, value: Value, low: Value | float, high: Value | float) -> Value:
    """Return 1.0 where `low` < `value` < `high`, and 0.0 elsewhere."""
    mask = editor.add_node("And", editor.add_node("Greater", value, low), editor.add_node("Less", value, high))
    return editor.add_node("CastLike", mask, value)


def differentiate_identity(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    return gradient


def _differentiate_layer(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    weight = editor.add_node("Flatten", editor.read_as_float(get_input(node, 1)))  # shared with the forward pass
    has_outputs_first = node.op_type == "Conv" or bool(node.attributes.get_int("transB"))
    alpha = node.attributes.get_float("alpha", 1.0)
    return editor.add_node("Gemm", gradient, weight, transB=int(not has_outputs_first), alpha=alpha)


def _differentiate_sub(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    return editor.add_node("Neg", gradient) if index else gradient


def _differentiate_mul(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    return editor.add_node("Mul", gradient, _read_matrix(editor, get_input(node, 1 - index)))


def _differentiate_div(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    quotient = editor.add_node("Div", gradient, _read_matrix(editor, get_input(node, 1)))
    if index == 0:
        return quotient
    return editor.add_node("Neg", editor.add_node("Mul", quotient, _read_matrix(editor, node.outputs[0])))


def _differentiate_batch_norm(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    scale, variance = (_read_matrix(editor, get_input(node, position)) for position in (1, 4))
    std = editor.add_node("Sqrt", editor.add_node("Add", variance, node.attributes.get_float("epsilon", 1e-5)))
    return editor.add_node("Mul", gradient, editor.add_node("Div", scale, std))


def _differentiate_layer_norm(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    add = editor.add_node

    def center(matrix: Value) -> Value:
        return add("Sub", matrix, add("ReduceMean", matrix, [1]))

    centered = center(_read_matrix(editor, get_input(node)))
    variance = add("ReduceMean", add("Mul", centered, centered), [1])
    std = add("Sqrt", add("Add", variance, node.attributes.get_float("epsilon", 1e-5)))
    normalized = add("Div", centered, std)
    scaled = add("Mul", gradient, _read_matrix(editor, get_input(node, 1)))
    projection = add("Mul", normalized, add("ReduceMean", add("Mul", scaled, normalized), [1]))
    return add("Div", add("Sub", center(scaled), projection), std)


def _differentiate_clip(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    """Also for ReLU. It reads the output, because the input does not exist once the runtime has fused the node."""
    bounds: list[Value | float] = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
    for position, bound in enumerate(node.inputs[1:]):
        if bound is not None:
            bounds[position] = editor.read_as_float(bound)
    return editor.add_node("Mul", gradient, _is_between(editor, _read_matrix(editor, node.outputs[0]), *bounds))


def _differentiate_hard_sigmoid(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    mask = _is_between(editor, _read_matrix(editor, node.outputs[0]), 0.0, 1.0)
    return editor.add_node("Mul", gradient, editor.add_node("Mul", mask, node.attributes.get_float("alpha", 0.2)))


def _differentiate_hard_swish(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    add = editor.add_node
    x = _read_matrix(editor, get_input(node))
    gate = add("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    return add("Mul", gradient, add("Add", gate, add("Mul", add("Div", x, 6.0), _is_between(editor, x, -3.0, 3.0))))


def _differentiate_sigmoid(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    y = _read_matrix(editor, node.outputs[0])
    return editor.add_node("Mul", gradient, editor.add_node("Mul", y, editor.add_node("Sub", 1.0, y)))


def _differentiate_tanh(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    y = _read_matrix(editor, node.outputs[0])
    return editor.add_node("Mul", gradient, editor.add_node("Sub", 1.0, editor.add_node("Mul", y, y)))


def _differentiate_erf(editor: GraphEditor, node: Node, index: int, gradient: Value) -> Value:
    add = editor.add_node
    x = _read_matrix(editor, get_input(node))
    return add("Mul", gradient, add("Mul", add("Exp", add("Neg", add("Mul", x, x))), 2 / math.sqrt(math.pi)))


GRADIENT_RULES: dict[str, GradientRule] = {
    **dict.fromkeys((*IDENTITY_OPERATORS, *QDQ_OPERATORS, "Add", "Sum"), differentiate_identity),
    **dict.fromkeys(("Conv", "Gemm", "MatMul"), _differentiate_layer),
    "Sub": _differentiate_sub,
    "Mul": _differentiate_mul,
    "Div": _differentiate_div,
    "BatchNormalization": _differentiate_batch_norm,
    "LayerNormalization": _differentiate_layer_norm,
    "Relu": _differentiate_clip,
    "Clip": _differentiate_clip,
    "HardSigmoid": _differentiate_hard_sigmoid,
    "HardSwish": _differentiate_hard_swish,
    "Sigmoid": _differentiate_sigmoid,
    "Tanh": _differentiate_tanh,
    "Erf": _differentiate_erf,
}
