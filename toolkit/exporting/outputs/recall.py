"""The required recall: a constant that is added to one class's logit."""

import numpy as np

from toolkit.exporting.outputs.editor import GraphEditor, get_input

BIAS_NAME = "required_recall_bias"


def add_logit_bias(editor: GraphEditor, bias: np.ndarray, example: np.ndarray) -> None:
    """Add `bias` [classes] to the logits, before any softmax. `example` is an input tensor.

    It is a node of its own, because the last layer's bias may be quantized, or be one of several.
    """
    logits = editor.find_logits()
    dtype = editor.compute_tensors([logits], example)[logits].dtype
    editor.replace_uses(logits, editor.add_node("Add", logits, editor.add_initializer(bias.astype(dtype), BIAS_NAME)))


def remove_logit_bias(editor: GraphEditor) -> None:
    """Undo `add_logit_bias`, if the graph has its node."""
    if bias := editor.values.get(BIAS_NAME):
        (addition,) = bias.consumers()
        editor.replace_uses(addition.outputs[0], get_input(addition))
