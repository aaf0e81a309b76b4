"""Adds a model's preprocessing before its graph, and the conversion to probabilities after it."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from toolkit.exporting.opset import IR_VERSION, MIN_OPSET, upgrade_opset
from toolkit.exporting.pixel_input.builder import FLOAT, UINT8, NodeBuilder
from toolkit.exporting.pixel_input.resampling import Resampler, resample_exactly, resample_fast
from toolkit.exporting.pixel_input.resizing import add_resizing
from toolkit.records.cards import ScoreType
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Size
from toolkit.runtime.model import Model

INPUT, OUTPUT = "pixels", "probabilities"


def add_preprocessing(
    graph: onnx.ModelProto, model: Model, size: Size, batch_size: int | None, score_count: int
) -> onnx.ModelProto:
    """Return `graph`, which `model` describes, with the input `INPUT` and the first output `OUTPUT`.

    The other outputs follow it. `batch_size` is None if the model takes any. `score_count` is the width of the
    model's output; a single score is that of the second of two classes.
    """
    wrapped = ir.from_proto(upgrade_opset(graph))
    network = wrapped.graph
    pixels = _create_pixels_input(batch_size)
    builder = NodeBuilder()
    tensor = _add_scaling(
        builder, add_resizing(builder, pixels, model.preparation, size, _get_resampler(model.precision)), model
    )
    next(value for value in network.inputs if value.name == model.input).replace_all_uses_with(tensor)
    network.inputs[:] = [pixels]  # old files also list their weights as inputs
    network.insert_before(network[0], builder.nodes)
    input_node_count = len(builder.nodes)
    scores = next(value for value in network.outputs if value.name == model.output)
    probabilities = _add_probabilities(builder, scores, score_count, model.score_type)
    probabilities.name = OUTPUT
    probabilities.dtype = FLOAT
    probabilities.shape = ir.Shape([batch_size or "batch", max(2, score_count)])
    network.extend(builder.nodes[input_node_count:])
    network.outputs[:] = [probabilities, *(value for value in network.outputs if value is not scores)]
    return ir.to_proto(NameFixPass()(wrapped).model)  # the network may already use the new names


def build_resizing_model(preparation: PreprocessingConfig, size: Size, precision: str) -> onnx.ModelProto:
    """Return a model from `INPUT` to the resized uint8 NCHW images, with the nodes that `add_preprocessing` adds."""
    pixels = _create_pixels_input(None)
    builder = NodeBuilder()
    images = add_resizing(builder, pixels, preparation, size, _get_resampler(precision))
    images.dtype = UINT8
    graph = ir.Graph([pixels], [images], nodes=builder.nodes, name="resizing", opset_imports={"": MIN_OPSET})
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION))


def _get_resampler(precision: str) -> Resampler:
    return resample_exactly if precision == "int8" else resample_fast


def _create_pixels_input(batch_size: int | None) -> ir.Value:
    return ir.val(INPUT, UINT8, [batch_size or "batch", "height", "width", 3])


def _add_scaling(builder: NodeBuilder, images: ir.Value, model: Model) -> ir.Value:
    """Convert the uint8 NCHW `images` as `Model.create_input_tensor` does."""
    overrides = model.overrides
    if overrides.bgr and model.preparation.channels == 3:
        images = builder.add("Gather", images, [2, 1, 0], axis=1)
    if model.dtype != "uint8":
        images = builder.cast(images, FLOAT)
        if overrides.max_pixel_value != 255:
            images = builder.add("Div", images, np.float32(255))
        if (normalization := overrides.normalization) and not normalization.is_identity:
            centered = builder.add("Sub", images, np.array(normalization.mean, np.float32).reshape(-1, 1, 1))
            images = builder.add("Div", centered, np.array(normalization.std, np.float32).reshape(-1, 1, 1))
    if model.dtype not in ("uint8", "float32"):
        images = builder.cast(images, ir.DataType.from_numpy(np.dtype(model.dtype)))
    if model.layout == "nhw":
        return builder.add("Squeeze", images, [1])
    return builder.add("Transpose", images, perm=[0, 2, 3, 1]) if model.layout == "nhwc" else images


def _add_probabilities(builder: NodeBuilder, scores: ir.Value, score_count: int, score_type: ScoreType) -> ir.Value:
    """Convert the model's output `scores` to float32 [batch, classes], as `runtime/scores.py` does."""
    if scores.dtype != FLOAT:
        scores = builder.cast(scores, FLOAT)
    if scores.shape is None or scores.shape.rank() != 2:
        scores = builder.add("Reshape", scores, [-1, score_count])
    if (score_type.scale, score_type.offset) != (1, 0):
        centered = builder.add("Sub", scores, np.float32(score_type.offset))
        scores = builder.add("Div", centered, np.float32(score_type.scale))
    has_one_score = score_count == 1
    if score_type.kind == "logits":
        return builder.add("Softmax", builder.add("Pad", scores, [0, 1, 0, 0]) if has_one_score else scores, axis=1)
    if score_type.kind == "log-probabilities":
        scores = builder.add("Exp", scores)
    scores = builder.add("Clip", scores, np.float32(0), np.float32(1))
    return builder.add("Concat", builder.add("Sub", np.float32(1), scores), scores, axis=1) if has_one_score else scores
