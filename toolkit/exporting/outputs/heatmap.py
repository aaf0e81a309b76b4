"""The `heatmap` output: the class activation map of the predicted class.

The weight of a channel in a pooling bin is the gradient of the class's logit with respect to that pooled value. The map
is the weighted sum of the channels at each position, as in Grad-CAM (arXiv 1610.02391), with three changes that keep
the peak off the background:

- Only above-average activations count. A background activates many channels evenly.
- Negative weights count less. An object also activates the channels of similar classes, which would cancel its own.
- A fine map is blurred. Zero padding activates the border's cells in every image, and single cells are noisy.

For a grid head, the weights are first propagated to an earlier feature map: see early_layer.py.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from toolkit.exporting.outputs.early_layer import SPATIAL_RULES
from toolkit.exporting.outputs.editor import GraphEditor
from toolkit.exporting.outputs.gradients import GRADIENT_RULES, backpropagate
from toolkit.exporting.outputs.head import Head

MIN_PEAK = 1e-20  # keeps a map without positive values at 0
BLUR_SIGMA = 3.0  # in input pixels
NEGATIVE_WEIGHT_SCALE = 0.75  # for global pooling; 0 for a grid, where a negative weight also encodes a position


@dataclass(frozen=True)
class HeatmapValues:
    """The output, and the intermediate float32 tensors that its verification reads."""

    heatmap: Value  # [batch, height, width] of `Head.drawn_map`, in 0..1
    features: Value  # `Head.drawn_map`, NCHW
    weights: Value  # of `features`, in its shape
    last_weights: Value  # of `Head.feature_map`, NCHW
    pooled_weights: Value  # of `Head.pooled`, [batch, features]
    class_weights: Value  # [batch, classes]; the explained quantity is their dot product with the logits
    gradient: Value  # of that quantity with respect to `Head.pooled`, [batch, features]

    def list_probes(self) -> list[Value]:
        return [self.features, self.weights, self.last_weights, self.pooled_weights]


def build_heatmap(editor: GraphEditor, head: Head) -> HeatmapValues:
    add = editor.add_node
    last_map, features = (editor.read_as_float(value) for value in (head.feature_map, head.drawn_map))
    if head.is_channels_last:
        last_map = features = add("Transpose", last_map, perm=[0, 3, 1, 2])
    # The mean logit is subtracted, because a term that all classes share does not affect the prediction.
    one_hot = add("Hardmax", editor.read_logits())
    class_weights = add("Sub", one_hot, add("ReduceMean", one_hot, [1]))
    gradient = backpropagate(editor, GRADIENT_RULES, head.nodes, class_weights, head.pooled)
    pooled_weights = add("LeakyRelu", gradient, alpha=NEGATIVE_WEIGHT_SCALE if max(head.levels) == 1 else 0.0)
    bin_masks = add("Flatten", _build_bin_masks(editor, last_map, head.levels))
    position_weights = add("MatMul", _arrange_by_bin(editor, pooled_weights, last_map, head.levels), bin_masks)
    weights = last_weights = add("Reshape", position_weights, add("Shape", last_map))
    if head.convolution_nodes:
        weights = add("Relu", backpropagate(editor, SPATIAL_RULES, head.convolution_nodes, weights, head.drawn_map))
    excess = add("Relu", add("Sub", features, add("ReduceMean", features, [2, 3])))
    activation = add("ReduceSum", add("Mul", weights, excess), [1])
    kernel = create_blur_kernel(head.stride)
    blurred = add("Squeeze", add("Conv", activation, kernel[None, None], pads=[len(kernel) // 2] * 4), [1])
    heatmap = add("Div", add("Relu", blurred), add("Max", add("ReduceMax", blurred, [1, 2]), MIN_PEAK))
    return HeatmapValues(heatmap, features, weights, last_weights, pooled_weights, class_weights, gradient)


def create_blur_kernel(stride: float) -> np.ndarray:
    """Return the square Gaussian kernel for cells of `stride` input pixels. It is 1x1 for a `stride` of 12 or more."""
    sigma = BLUR_SIGMA / stride
    radius = round(2 * sigma)
    weights = np.exp(-0.5 * np.square(np.arange(-radius, radius + 1) / sigma))
    return np.outer(weights, weights)


def _arrange_by_bin(editor: GraphEditor, gradient: Value, feature_map: Value, levels: tuple[int, ...]) -> Value:
    """Reshape `gradient`, which is ordered by level, channel, row and column, to [batch, channels, bins]."""
    add = editor.add_node
    channel_count = add("Shape", feature_map, start=1, end=2)
    parts = []
    first_bin = 0
    for level in levels:
        start, end = (add("Mul", channel_count, [bin_index]) for bin_index in (first_bin, first_bin + level**2))
        parts.append(add("Reshape", add("Slice", gradient, start, end, [1]), [0, -1, level**2]))
        first_bin += level**2
    return add("Concat", *parts, axis=2)


def _build_bin_masks(editor: GraphEditor, feature_map: Value, levels: tuple[int, ...]) -> Value:
    """Return [bins, height, width]: 1 / area at the positions in each bin, and 0 at the others."""
    add = editor.add_node
    bins = np.array([(level, *cell) for level in levels for cell in np.ndindex(level, level)])
    bin_counts, *bin_indices = bins.T[:, :, None]
    masks = []
    for axis, indices in enumerate(bin_indices):
        length = add("Gather", add("Shape", feature_map), 2 + axis)
        starts = add("Div", add("Mul", indices, length), bin_counts)
        ends = add("Div", add("Add", add("Mul", indices + 1, length), bin_counts - 1), bin_counts)
        positions = add("Range", 0, length, 1)
        mask = add("And", add("GreaterOrEqual", positions, starts), add("Less", positions, ends))
        masks.append(add("Unsqueeze", add("Cast", mask, to=ir.DataType.FLOAT), [2 - axis]))
    area_mask = add("Mul", *masks)
    return add("Div", area_mask, add("ReduceSum", area_mask, [1, 2]))
