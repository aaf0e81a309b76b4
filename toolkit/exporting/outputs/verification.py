"""Checks each edited graph against independent NumPy computations, at a range of input shapes."""

from collections.abc import Iterable

import numpy as np
import onnx
from scipy import ndimage

from toolkit.data.resize import resize_batch
from toolkit.errors import ExportError
from toolkit.exporting.outputs.editor import GraphEditor, get_input
from toolkit.exporting.outputs.head import Head, compute_bin_mask
from toolkit.exporting.outputs.heatmap import MIN_PEAK, HeatmapValues, create_blur_kernel
from toolkit.records.extra_outputs import HEATMAP
from toolkit.records.sizes import Shape, get_height_width
from toolkit.runtime.backends.base import NamedOutputs
from toolkit.runtime.model import Model
from toolkit.runtime.session import format_runtime_error, open_session

# Relative to the largest expected value. A further consumer changes which of a lower precision's nodes are fused.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "int8": 5e-2}
FORMULA_TOLERANCE = 1e-3  # for the added nodes, which compute in float32
FINITE_DIFFERENCE_STEP = 3e-3  # relative to the RMS of the pooled features
GRADIENT_TOLERANCE = 0.05  # relative to the expected magnitude of a derivative along a random direction


def list_shapes(model: Model, main_shape: Shape) -> list[Shape]:
    """Return `main_shape` and, if the model is known to take others, the trained, smallest, odd and large ones."""
    if not (model.is_verified and model.card):  # another shape could crash the process
        return [main_shape]
    preparation = model.preparation
    height, width = main_shape
    shapes = [preparation.smallest, (height + 5, width + 14), (2 * height + 1, width | 1)]
    shapes += map(preparation.get_typical_shape, model.card.trained_sizes)
    fixed_sides = [side if isinstance(side, int) else None for side in model.dimensions[1:]]
    nearest_shapes = (get_height_width(preparation.get_nearest_shape(shape)) for shape in shapes)
    supported = [(fixed_sides[0] or shape[0], fixed_sides[1] or shape[1]) for shape in nearest_shapes]
    return list(dict.fromkeys([main_shape, *supported]))


def generate_input(model: Model, batch_size: int, shape: Shape) -> np.ndarray:
    """Return a deterministic input tensor of smooth images with noise."""
    generator = np.random.default_rng(shape)
    smooth = resize_batch(generator.integers(0, 192, (batch_size, model.preparation.channels, 5, 5), np.uint8), shape)
    return model.create_input_tensor(smooth + generator.integers(0, 64, smooth.shape, np.uint8))


def run_graph(graph: onnx.ModelProto, input_name: str, tensors: Iterable[np.ndarray]) -> list[NamedOutputs]:
    """Return the outputs for each of `tensors`. Raises ExportError if `graph` fails."""
    names = [output.name for output in graph.graph.output]
    try:
        session = open_session(graph.SerializeToString(), spin=False)
        return [dict(zip(names, session.run(names, {input_name: tensor}), strict=True)) for tensor in tensors]
    except Exception as error:  # the runtime's exceptions share no base class
        raise ExportError(f"With the added nodes, the graph fails: {format_runtime_error(error)}") from error


def require_valid(graph: onnx.ModelProto) -> None:
    try:
        onnx.checker.check_model(graph)
    except onnx.checker.ValidationError as error:
        raise ExportError(f"With the added nodes, the graph is not valid: {format_runtime_error(error)}") from error


def require_close(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float, scale: float = 0.0) -> None:
    """Raise ExportError unless `actual` matches `expected`, within `tolerance` of `scale` or its largest magnitude."""
    limit = tolerance * max(scale, float(np.abs(expected).max()))
    if actual.shape != expected.shape:
        symptom = f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    elif not (error := float(np.abs(actual - expected).max())) <= limit:
        symptom = f"is off by {error:.2g} (limit {limit:.2g})"
    else:
        return
    raise ExportError(f"With the added nodes, the output {name} {symptom}.")


def verify_heatmap(head: Head, values: HeatmapValues, outputs: NamedOutputs) -> None:
    """Recompute the heat map in `outputs` from the tensors of `values`, which `outputs` also holds."""
    features, weights, last_weights, pooled_weights = (outputs[str(value.name)] for value in values.list_probes())
    expected_weights = _spread_pooled_weights(pooled_weights, head.levels, last_weights.shape)
    require_close(HEATMAP, last_weights, expected_weights, FORMULA_TOLERANCE)
    terms = weights * np.maximum(features - features.mean(axis=(2, 3), keepdims=True), 0)
    kernel = create_blur_kernel(head.stride)
    blurred = ndimage.correlate(terms.sum(axis=1), kernel[None], mode="constant")
    peaks = np.maximum(blurred.max(axis=(1, 2), keepdims=True), MIN_PEAK)
    # The maps are compared before normalization, which would magnify the rounding errors of a faint one.
    scale = kernel.sum() * np.abs(weights * features).sum(axis=1).max()
    require_close(HEATMAP, outputs[HEATMAP] * peaks, np.maximum(blurred, 0), FORMULA_TOLERANCE, scale)


def _spread_pooled_weights(pooled_weights: np.ndarray, levels: Iterable[int], shape: tuple[int, ...]) -> np.ndarray:
    """Return the weights of a feature map of the NCHW `shape`, given those of its pooling to `levels`."""
    batch_size, channel_count, height, width = shape
    weights = np.zeros(shape)
    for level in levels:
        bins, pooled_weights = np.split(pooled_weights, [channel_count * level**2], axis=1)
        rows, columns = (compute_bin_mask(side, level) for side in (height, width))
        rows, columns = (mask / mask.sum(axis=1, keepdims=True) for mask in (rows, columns))
        weights += rows.T @ bins.reshape(batch_size, channel_count, level, level) @ columns
    return weights


def verify_gradient(editor: GraphEditor, head: Head, values: HeatmapValues, tensor: np.ndarray) -> None:
    """Compare `values.gradient` with finite differences of the head on the input `tensor`. This modifies `editor`."""
    if not head.nodes:
        return
    for node in head.nodes:  # a quantized activation is a step function
        if node.op_type == "DequantizeLinear" and (quantizer := get_input(node).producer()):
            editor.replace_uses(node.outputs[0], get_input(quantizer))
    tensors = editor.compute_tensors([head.pooled, values.gradient, values.class_weights], tensor)
    pooled, gradient, class_weights = tensors.values()
    step = FINITE_DIFFERENCE_STEP * (float(np.sqrt(np.mean(np.square(pooled)))) or 1.0)
    offset = step * np.random.default_rng(0).standard_normal(pooled.shape)
    logits = []
    for change in (offset, -2 * offset):  # cumulative
        editor.replace_uses(head.pooled, editor.add_node("Add", head.pooled, change))
        logits.append(editor.compute_tensors([head.logits], tensor)[head.logits].reshape(class_weights.shape))
    expected = np.sum(class_weights * (logits[0] - logits[1]), axis=1) / 2
    actual = np.sum(gradient * offset.reshape(gradient.shape), axis=1)
    rounding_error = 4 * np.spacing(np.abs(logits[0]).max())
    tolerance = GRADIENT_TOLERANCE * step * np.linalg.norm(gradient, axis=1) + rounding_error
    # The step may cross the kink of a ReLU for some images, whereas an incorrect gradient affects all of them.
    if not (np.abs(actual - expected) <= tolerance).mean() >= 0.5:
        raise ExportError("The heat map's gradient differs from the head's finite differences.")
