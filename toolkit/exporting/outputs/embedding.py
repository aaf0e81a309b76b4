"""The feature vectors of a classifier: the `embedding` output, and the features of `ood_score`."""

import numpy as np
from onnx_ir import Node, Value

from toolkit.errors import ExportError
from toolkit.exporting.outputs.editor import GraphEditor, get_input, list_nested_nodes
from toolkit.exporting.outputs.head import find_first_layer


def build_embedding(editor: GraphEditor, example: np.ndarray) -> tuple[Value, int]:
    """Return the last layer's input, float32 [batch, features], and its feature count. `example` is an input tensor."""
    return _read_layer_inputs(editor, _find_last_layers(editor), example)


def build_head_input(editor: GraphEditor, example: np.ndarray) -> Value:
    """Return the features before the head's hidden layers, or the embedding if it has none.

    A hidden layer discards much of what distinguishes unrelated images from the classes.
    """
    tensors = editor.compute_tensors(editor.image_values, example)
    layers = [find_first_layer(editor, layer, tensors) for layer in _find_last_layers(editor)]
    return _read_layer_inputs(editor, layers, example)[0]


def _read_layer_inputs(editor: GraphEditor, nodes: list[Node], example: np.ndarray) -> tuple[Value, int]:
    """Concatenate the inputs of `nodes`, and count the features. An input with several positions is averaged."""
    layers = {get_input(node): node for node in nodes}
    parts = []
    feature_count = 0
    for value, array in editor.compute_tensors(layers, example).items():
        channel_axis = 1 if layers[value].op_type == "Conv" else array.ndim - 1
        part = editor.read_as_float(value)
        if position_axes := [axis for axis in range(1, array.ndim) if axis != channel_axis]:
            part = editor.add_node("ReduceMean", part, position_axes, keepdims=0)
        parts.append(part)
        feature_count += array.shape[channel_axis]
    return parts[0] if len(parts) == 1 else editor.add_node("Concat", *parts, axis=1), feature_count


def _find_last_layers(editor: GraphEditor) -> list[Node]:
    """Return the layers that reach the scores through no other layer, in graph order."""
    frontier = {editor.scores}
    layers = []
    for node in reversed(editor.graph):
        if frontier.isdisjoint(node.outputs):
            continue
        if editor.is_layer(node) or node.op_type == "DynamicQuantizeLinear":  # the latter starts an int8 layer
            layers.append(node)
        elif any(map(editor.is_layer, list_nested_nodes(node))):
            raise ExportError("The network has no single embedding, because its last layer is inside a branch.")
        else:
            frontier.update(editor.list_image_inputs(node))
    if not layers:
        raise ExportError("The network has no embedding, because no linear or convolutional layer computes its scores.")
    return layers[::-1]
