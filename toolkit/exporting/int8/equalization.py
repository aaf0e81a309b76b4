"""Cross-layer equalization: balances the ranges of a tensor's channels, which all share one scale in int8.

In mobile networks and transformers one channel's range can be 100 times another's, leaving the smaller two levels.
Multiplying a channel in its producer, and dividing the weights that consume it, does not change the fp32 result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from toolkit.exporting.int8.calibration import ChannelStatistics
from toolkit.exporting.int8.placement import (
    Layer,
    Topology,
    get_activation_floor,
    get_constants,
    get_consumers,
    get_inputs,
    is_token_projection,
)

if TYPE_CHECKING:
    from torch import Tensor

MAX_FACTOR = 16  # a channel with a small range on the calibration images may have a larger one on others
# The exponent of the ratio of ranges. A depthwise filter has its own scale, so dividing it loses no precision. In a
# dense convolution the imbalance only moves into the weights.
DEPTHWISE_STRENGTH = 0.75
DENSE_STRENGTH = 0.5
MIN_IMBALANCE = 4  # the largest range over the median range, above which an extra Mul is worth its latency
SCALE_EQUIVARIANT_OPERATORS = ("Relu", "Add", "MaxPool", "AveragePool")  # they propagate a channel's factor
FLOAT_OPERATORS = ("HardSwish", "Mul")  # these run in float, so one more multiplication after them is cheap


@dataclass(frozen=True)
class Equalization:
    factors: dict[Value, np.ndarray]  # one for each channel of a tensor; its consumers' weights are divided by them
    # A tensor gets its factors from the convolutions that produce it, unless it is in one of these three collections.
    multiplied: set[Value]  # a Mul applies the factors
    gated: dict[Value, int]  # a Mul applies them to the gate, which is this input of the tensor's producer
    normalized: set[Value]  # the parameters of the LayerNormalization that produces the tensor apply them
    restored: set[Value]  # inputs of a hard-swish or SiLU, which are divided by the factors before the activation


def compute_equalization(topology: Topology, statistics: dict[Value, ChannelStatistics]) -> Equalization:
    result = Equalization({}, set(), {}, set(), set())
    magnitudes = {value: _estimate_magnitude(channels) for value, channels in statistics.items()}
    _equalize_convolution_inputs(topology, magnitudes, result)
    _equalize_projection_inputs(topology, magnitudes, result)
    for output, layer in topology.layers.items():
        has_floor = layer.weight.ndim == 4 and output in magnitudes and get_activation_floor(output) is not None
        if has_floor and _is_imbalanced(magnitudes[output]):
            result.factors[output] = compute_equalization_factors(magnitudes[output], depthwise=True)
            result.restored.add(output)
    return result


def _equalize_convolution_inputs(topology: Topology, magnitudes: dict[Value, np.ndarray], result: Equalization) -> None:
    for group in _find_factor_groups(topology.graph):
        group_magnitudes = [magnitudes[value] for value in group if value in magnitudes]
        producers = [value.producer() for value in group]
        consumers = [node for value in group for node in get_consumers(value) if not _is_scale_equivariant(node)]
        layers = [_get_convolution(topology, node) for node in consumers]
        if not (layers and all(layers) and len(set(map(len, group_magnitudes))) == 1):
            continue
        magnitude = np.max(group_magnitudes, axis=0)
        depthwise = all(layer and layer.groups == len(magnitude) > 1 for layer in layers)
        producer = producers[0] if len(group) == 1 else None
        if producer and (gate_index := _find_gate(producer)) is not None:
            result.gated[producer.outputs[0]] = gate_index
        elif producer and producer.op_type in FLOAT_OPERATORS and depthwise:
            result.multiplied.update(group)
        elif not all(_is_scale_equivariant(node) or _get_convolution(topology, node) for node in producers):
            continue
        result.factors.update(dict.fromkeys(group, compute_equalization_factors(magnitude, depthwise=depthwise)))


def _equalize_projection_inputs(topology: Topology, magnitudes: dict[Value, np.ndarray], result: Equalization) -> None:
    """Equalize the inputs of a transformer's linear layers, as SmoothQuant does (Xiao et al., 2023)."""
    # The last matrix product is the classifier. Its input is the embedding, which must keep its values.
    products = [node for node in topology.graph if node.op_type in ("Gemm", "MatMul")][:-1]
    projections = {node for node in products if is_token_projection(node) and node.outputs[0] in topology.layers}
    for value, magnitude in magnitudes.items():
        if not projections.issuperset(get_consumers(value)):
            continue
        if _is_channel_normalization(value.producer(), len(magnitude)):
            result.normalized.add(value)
        elif _is_imbalanced(magnitude):
            result.multiplied.add(value)
        else:
            continue
        result.factors[value] = compute_equalization_factors(magnitude, depthwise=False)


def _estimate_magnitude(channels: ChannelStatistics) -> np.ndarray:
    """Estimate each channel's largest absolute value on unseen images.

    With many classes, a channel can be inactive on every calibration image, and would be clipped if it were amplified.
    The logarithms of the ranges are therefore shrunk toward the largest, by their correlation between two halves of the
    images.
    """
    largest = max(float(channels.magnitude.max()), 1e-12)
    if len(channels.image_magnitudes) < 2:
        return channels.magnitude
    halves = np.log([channels.image_magnitudes[start::2].max(axis=0) / largest + 1 / 64 for start in (0, 1)])
    first, second = halves - halves.mean(axis=1, keepdims=True)
    correlation = first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12)
    return largest * (channels.magnitude / largest) ** max(0.0, float(correlation))


def _find_gate(node: Node) -> int | None:
    """If `node` multiplies a feature map by a squeeze-and-excitation gate, return the gate's input index.

    The gate has one value for each channel, so scaling it costs almost nothing.
    """
    for index, operand in enumerate(get_inputs(node) if node.op_type == "Mul" else ()):
        sigmoid = operand.producer()
        if sigmoid and sigmoid.op_type in ("Sigmoid", "HardSigmoid") and sigmoid.inputs[0] not in node.inputs:
            return index
    return None


def _is_imbalanced(magnitude: np.ndarray) -> bool:
    return bool(magnitude.max() > MIN_IMBALANCE * np.median(magnitude))


def _is_channel_normalization(node: Node | None, channel_count: int) -> bool:
    """Whether `node` is a LayerNormalization whose scale and bias are constants with one value for each channel."""
    if node is None or node.op_type != "LayerNormalization":
        return False
    return [constant.shape for constant in get_constants(node)] == [(channel_count,)] * (len(get_inputs(node)) - 1)


def compute_equalization_factors[Values: (np.ndarray, "Tensor")](magnitude: Values, *, depthwise: bool) -> Values:
    """Return a factor for each channel, given its largest `magnitude` and whether its consumer is `depthwise`."""
    strength = DEPTHWISE_STRENGTH if depthwise else DENSE_STRENGTH
    return (((magnitude.max() + 1e-12) / (magnitude + 1e-12)) ** strength).clip(None, MAX_FACTOR)


def _is_scale_equivariant(node: Node | None) -> bool:
    return node is not None and node.op_type in SCALE_EQUIVARIANT_OPERATORS


def _get_convolution(topology: Topology, node: Node | None) -> Layer | None:
    layer = topology.layers.get(node.outputs[0]) if node else None
    return layer if layer and layer.weight.ndim == 4 else None


def _find_factor_groups(graph: ir.Graph) -> Iterator[set[Value]]:
    """Yield the sets of tensors that must share their factors, such as those along a chain of residual additions."""
    groups = {value: {value} for node in graph for value in node.outputs}
    for node in filter(_is_scale_equivariant, graph):
        merged = set[Value]().union(*(groups.get(value, {value}) for value in (*get_inputs(node), node.outputs[0])))
        groups |= dict.fromkeys(merged, merged)
    yield from {id(group): group for group in groups.values()}.values()
