"""Generates int8 and fp16 conversions of an fp32 graph, from the fastest to the most accurate."""

from collections.abc import Iterator

import onnx

from toolkit.exporting.int8.calibration import CalibrationBatches
from toolkit.exporting.int8.qdq import Quantizer
from toolkit.exporting.int8.search import Distance, generate_layer_subsets
from toolkit.exporting.int8.simplification import clean_model, simplify_model
from toolkit.exporting.output_suppression import suppress_output
from toolkit.records.cards import DEFAULT_INT8_SCHEME, Int8Scheme

ConversionAttempt = tuple[str, onnx.ModelProto]  # a description of what stays in fp32, and the model


def iterate_int8_attempts(
    model: onnx.ModelProto,
    calibration_batches: CalibrationBatches,
    measure_distance: Distance,
    scheme: Int8Scheme = DEFAULT_INT8_SCHEME,
) -> Iterator[ConversionAttempt]:
    quantizer = Quantizer(simplify_model(model), calibration_batches, scheme)
    candidate_layers = quantizer.select_layers()
    layer_count = len(candidate_layers)
    for layers in generate_layer_subsets(candidate_layers, lambda layers: measure_distance(quantizer.quantize(layers))):
        fp32_count = layer_count - len(layers)
        yield f"{fp32_count} of its {layer_count} layers in fp32" if fp32_count else "", quantizer.quantize(layers)


def iterate_fp16_attempts(model: onnx.ModelProto) -> Iterator[ConversionAttempt]:
    nodes = list(model.graph.node)
    last_convolution = max((index for index, node in enumerate(nodes) if node.op_type == "Conv"), default=-1)
    yield "", _convert_to_fp16(model, [])
    yield (
        "the layers after the last convolution in fp32",
        _convert_to_fp16(model, [node.name for node in nodes[last_convolution + 1 :]]),
    )


def _convert_to_fp16(model: onnx.ModelProto, fp32_nodes: list[str]) -> onnx.ModelProto:
    from onnxruntime.transformers import float16  # slow to import

    with suppress_output():
        return clean_model(float16.convert_float_to_float16(model, keep_io_types=True, node_block_list=fp32_nodes))
