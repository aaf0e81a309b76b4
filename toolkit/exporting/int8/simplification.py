"""Normalizes the patterns that the quantizer recognizes, whichever exporter wrote the graph."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from toolkit import files
from toolkit.exporting.int8.placement import (
    feeds_only_convolutions,
    get_constants,
    get_consumers,
    get_inputs,
    get_only_consumer,
    is_token_projection,
)
from toolkit.runtime.session import CPU, LOG_LEVEL_FATAL

OPSET_FOR_INT8 = 14  # the first with HardSwish; per-channel scales need 13


def simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent of `model` in standard operators, with constants and batch norms folded."""
    if max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < OPSET_FOR_INT8:
        model = onnx.version_converter.convert_version(model, OPSET_FOR_INT8)
    with files.create_native_output_directory() as directory:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(directory / "folded.onnx")
        options.log_severity_level = LOG_LEVEL_FATAL
        ort.InferenceSession(model.SerializeToString(), options, [CPU])
        folded = ir.load(options.optimized_model_filepath)
    for node in folded.graph:
        if (source := _match_hard_swish(node)) is not None:
            _replace_operator(node, "HardSwish", source)
        elif _is_global_pool(node):
            _replace_operator(node, "GlobalAveragePool", get_inputs(node)[0])
        elif node.op_type == "Erf":
            _reorder_gelu(node)
        elif is_token_projection(node):
            _isolate_projection_input(get_inputs(node)[0], folded.graph)
    return clean_model(ir.to_proto(folded))


def _replace_operator(node: ir.Node, operator: str, source: ir.Value) -> None:
    """Change `node` in place to the unary `operator` of `source`."""
    node.op_type = operator
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, source)


def _match_hard_swish(node: ir.Node) -> ir.Value | None:
    """Return x if `node` computes x * HardSigmoid(x). A runtime fuses only HardSwish into a convolution."""
    if node.op_type != "Mul":
        return None
    operands = get_inputs(node)
    for source, gate in (operands, operands[::-1]):
        producer = gate.producer()
        if producer and producer.op_type == "HardSigmoid" and producer.inputs[0] is source:
            alpha = producer.attributes.get_float("alpha", 0.2)
            beta = producer.attributes.get_float("beta", 0.5)
            if np.allclose([alpha, beta], [1 / 6, 0.5]):
                return source
    return None


def _reorder_gelu(erf: ir.Node) -> None:
    """Rewrite x * (c * (erf + 1)) as (x * (erf + 1)) * c. ONNX Runtime fuses only the second into one kernel."""
    addition = get_only_consumer(erf.outputs[0], "Add")
    inner = get_only_consumer(addition.outputs[0], "Mul") if addition else None
    outer = get_only_consumer(inner.outputs[0], "Mul") if inner else None
    if not (addition and inner and outer and get_constants(inner)):
        return
    (constant,) = set(inner.inputs) - set(addition.outputs)
    (source,) = set(outer.inputs) - set(inner.outputs)
    for node, operands in ((inner, (source, addition.outputs[0])), (outer, (inner.outputs[0], constant))):
        for index, operand in enumerate(operands):
            node.replace_input_with(index, operand)


def _isolate_projection_input(value: ir.Value, graph: ir.Graph) -> None:
    """If `value` also has other consumers, give its token projections a copy, which alone is equalized and quantized.

    In a post-norm transformer, `value` is the residual stream, where rounding errors would accumulate.
    """
    consumers = get_consumers(value)
    projections = [node for node in consumers if node and is_token_projection(node)]
    if len(projections) < len(consumers):
        copy = ir.node("Identity", [value], outputs=[ir.Value(name=f"{value.name}_projected")])
        graph.append(copy)
        for projection in projections:
            projection.replace_input_with(0, copy.outputs[0])


def _is_global_pool(node: ir.Node) -> bool:
    """Whether `node` is a mean over height and width that feeds convolutions. Only pooling has an int8 kernel."""
    if node.op_type != "ReduceMean" or not node.attributes.get_int("keepdims", 1):
        return False
    constants = get_constants(node)
    axes = constants[0].tolist() if constants else node.attributes.get_ints("axes", ())
    return feeds_only_convolutions(node.outputs[0]) and sorted(axes) in ([2, 3], [-2, -1])


def clean_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Sort the nodes topologically, and remove inferred shapes and unused nodes, initializers and opsets."""
    model.graph.ClearField("value_info")
    cleaned = ir.from_proto(model)
    cleaned.graph.sort()
    RemoveUnusedNodesPass()(cleaned)
    RemoveUnusedOpsetsPass()(cleaned)
    return ir.to_proto(cleaned)
