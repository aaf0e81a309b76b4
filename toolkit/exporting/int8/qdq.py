"""Writes the graph in QDQ form, with signed per-channel weights.

The asymmetric scheme has uint8 activations and int32 biases, which is fastest on x86. The symmetric scheme has int8
activations with zero point 0 and fp32 biases, as TensorRT requires. Both limit the weights to 7 bits, because CPU
runtimes convert int8 activations to uint8 and then use the same saturating kernels.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto, helper, numpy_helper
from onnx_ir import Value

from toolkit.exporting.int8.calibration import (
    CalibrationBatches,
    ChannelStatistics,
    QuantizationParameters,
    calibrate_activations,
    measure_channels,
)
from toolkit.exporting.int8.equalization import compute_equalization
from toolkit.exporting.int8.placement import (
    KERNEL_CHANNELS,
    Layer,
    Topology,
    get_constants,
    get_consumers,
    is_token_projection,
)
from toolkit.exporting.int8.simplification import clean_model
from toolkit.exporting.int8.weights import QuantizedWeights, quantize_weights
from toolkit.records.cards import DEFAULT_INT8_SCHEME, Int8Scheme

DATA_MOVEMENT_OPERATORS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")  # no value changes
WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Quantizer:
    """Calibrates `model` once, and then writes it with any subset of its layers in int8."""

    def __init__(
        self, model: onnx.ModelProto, batches: CalibrationBatches, scheme: Int8Scheme = DEFAULT_INT8_SCHEME
    ) -> None:
        self.topology = topology = Topology(model)
        self.symmetric = scheme == "symmetric"
        statistics = measure_channels(topology, self._find_tensors(topology.layers), batches)
        self.equalization = compute_equalization(topology, statistics)
        factors = self.equalization.factors
        self.parameters = calibrate_activations(topology, statistics, factors, batches, symmetric=self.symmetric)
        self.layers = {
            output: _rescale_layer(layer, factors.get(layer.input), factors.get(output))
            for output, layer in topology.layers.items()
        }
        self._input_moments = {
            layer.input: _rescale_moments(statistics[layer.input], factors.get(layer.input))
            for layer in topology.layers.values()
        }
        self._weight_cache: dict[tuple[Value, float], QuantizedWeights] = {}

    def select_layers(self) -> list[Value]:
        """Return the layers to quantize in the first attempt: all but the stems that the scheme leaves in fp32."""
        if self.symmetric:  # TensorRT has no int8 kernel for some stems, and then fails to build the engine
            return [output for output, layer in self.layers.items() if not layer.is_stem] or list(self.layers)
        return [output for output, layer in self.layers.items() if not layer.is_grayscale_stem]

    def _find_tensors(self, layers: Collection[Value]) -> dict[Value, Value]:
        """Map each tensor that is quantized when `layers` are int8 to the tensor whose range it uses."""
        if self.symmetric:
            return {value: value for value, _ in self.topology.find_symmetric_edges(layers)}
        return self.topology.find_asymmetric_tensors(layers)

    def _get_weights(self, layer: Layer, input_scale: float) -> QuantizedWeights:
        if (key := (layer.output, input_scale)) not in self._weight_cache:
            mean, covariance = self._input_moments[layer.input]
            dense_covariance = covariance if layer.groups == 1 else None
            self._weight_cache[key] = quantize_weights(layer, input_scale, mean, dense_covariance)
        return self._weight_cache[key]

    def quantize(self, layers: Collection[Value]) -> onnx.ModelProto:
        """Return the equalized model with `layers` in int8."""
        writer = _SymmetricWriter() if self.symmetric else _Writer()
        parameters = {value: self.parameters[source] for value, source in self._find_tensors(layers).items()}
        # The asymmetric scheme quantizes a tensor for all its consumers, the symmetric scheme only along `edges`.
        edges = self.topology.find_symmetric_edges(layers) if self.symmetric else set()
        quantized = set() if self.symmetric else set(parameters)
        input_names: dict[Value, str] = {}  # what consumers read instead of each tensor
        dequantized_names: dict[Value, str] = {}
        # The new constant inputs of the nodes that are not layers.
        constants = {
            node: [constant * self.equalization.factors[value] for constant in get_constants(node)]
            for value in self.equalization.normalized
            if (node := value.producer())
        }

        def append_conversions(value: Value) -> None:
            name = value.name or ""
            if value in self.equalization.multiplied:
                channels_last = is_token_projection(get_consumers(value)[0])
                name = writer.add_channel_scaling(name, self.equalization.factors[value], channels_last=channels_last)
            if value in parameters:
                dequantized_names[value] = writer.add_qdq_pair(name, parameters[value])
                name = name if self.symmetric else dequantized_names[value]
            if value in self.equalization.restored:
                name = writer.add_channel_scaling(name, 1 / self.equalization.factors[value])
            input_names[value] = name

        append_conversions(self.topology.graph.inputs[0])
        for original in self.topology.graph:
            node = ir.serde.serialize_node(original)
            for index, value in enumerate(original.inputs):
                if value in input_names:
                    node.input[index] = dequantized_names[value] if (value, original) in edges else input_names[value]
            output = original.outputs[0]
            has_quantized_input = not quantized.isdisjoint(original.inputs[:1])
            if (layer := self.layers.get(output)) and output in layers:
                input_parameters = parameters[layer.input]
                weights = self._get_weights(layer, input_parameters.scale)
                writer.set_int8_inputs(node, layer, weights, input_parameters)
                if layer.bias_node and weights.bias is not None:
                    constants[layer.bias_node] = [weights.bias * weights.scales * input_parameters.scale]
            elif layer:
                weight = layer.weight.T if layer.is_transposed else layer.weight
                bias = None if layer.bias_node else layer.bias
                node.input[1:] = [writer.add_constant(array) for array in (weight, bias) if array is not None]
            elif (gate := self.equalization.gated.get(output)) is not None:
                node.input[gate] = writer.add_channel_scaling(node.input[gate], self.equalization.factors[output])
            elif original in constants:
                writer.replace_constants(node, original, constants[original])
            if node.op_type in WEIGHTED_OPERATORS and output not in layers and has_quantized_input:
                # ONNX Runtime quantizes the weights of an fp32 layer between two Q/DQ pairs itself: per tensor and to
                # 8 bits, which saturates without VNNI. An operator between DequantizeLinear and the layer prevents it.
                node.input[0] = writer.add_node("Sum", node.input[0])
            writer.nodes.append(node)
            if node.op_type in DATA_MOVEMENT_OPERATORS and has_quantized_input:
                quantized.add(output)
                if None in get_consumers(output):
                    writer.add_propagation_barrier(node)
                    continue  # all consumers read the barrier's float output
            for value in original.outputs:
                append_conversions(value)
        return writer.build_model(self.topology.model)


def _rescale_layer(layer: Layer, input_factors: np.ndarray | None, output_factors: np.ndarray | None) -> Layer:
    """Adapt `layer` to inputs multiplied by `input_factors`, and multiply its outputs by `output_factors`."""
    if input_factors is not None:
        layer = replace(layer, weight=layer.weight / layer.broadcast_input_channels(input_factors))
    if output_factors is not None and layer.bias is not None:
        layer = replace(layer, weight=(layer.weight.T * output_factors).T, bias=layer.bias * output_factors)
    return layer


def _rescale_moments(channels: ChannelStatistics, factors: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the mean and covariance of `channels` after multiplication by `factors`."""
    if factors is None:
        return channels.mean, channels.covariance
    if channels.covariance is None:
        return channels.mean * factors, None
    blocks = factors.reshape(len(channels.covariance), -1, 1)
    return channels.mean * factors, channels.covariance * blocks * blocks.mT


class _Writer:
    """Collects the nodes and constants of the asymmetric scheme. Methods that add a tensor return its name."""

    activation_type: type[np.integer] = np.uint8

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_constant(self, values: np.ndarray | np.generic) -> str:
        name = f"int8_constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add_node(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = f"int8_{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def add_propagation_barrier(self, node: NodeProto) -> None:
        """Append a no-op. ONNX Runtime propagates Q/DQ pairs through `node`, and aborts if one reaches an `If`."""
        name = node.output[0]
        node.output[0] = f"{name}_shielded"
        self.nodes.append(helper.make_node("Sum", node.output[:1], [name], node.output[0]))

    def replace_constants(self, node: NodeProto, original: ir.Node, arrays: list[np.ndarray]) -> None:
        """Replace the constant inputs of `node`, which is a copy of `original`, with `arrays` in float32."""
        indices = [index for index, value in enumerate(original.inputs) if value and value.const_value is not None]
        for index, array in zip(indices, arrays, strict=True):
            node.input[index] = self.add_constant(array.astype(np.float32))

    def add_channel_scaling(self, name: str, factors: np.ndarray, *, channels_last: bool = False) -> str:
        return self.add_node("Mul", name, self.add_constant(factors if channels_last else factors.reshape(1, -1, 1, 1)))

    def add_qdq_pair(self, name: str, parameters: QuantizationParameters) -> str:
        constants = (
            self.add_constant(np.float32(parameters.scale)),
            self.add_constant(self.activation_type(parameters.zero_point)),
        )
        return self.add_node("DequantizeLinear", self.add_node("QuantizeLinear", name, *constants), *constants)

    def _add_dequantized_constant(self, values: np.ndarray, scales: np.ndarray, axis: int) -> str:
        inputs = map(self.add_constant, (values, scales, np.zeros(len(scales), values.dtype)))
        return self.add_node("DequantizeLinear", *inputs, axis=axis)

    def set_int8_inputs(
        self, node: NodeProto, layer: Layer, quantized: QuantizedWeights, parameters: QuantizationParameters
    ) -> None:
        weight = quantized.weight
        if weight.ndim == 4 and layer.is_stem:
            weight = self.pad_stem(node, weight, parameters)
        node.input[1:] = [
            self._add_dequantized_constant(
                weight.T if layer.is_transposed else weight, quantized.scales, int(layer.is_transposed)
            )
        ]
        if quantized.bias is not None and not layer.bias_node:
            node.input.append(self.add_bias(quantized.bias, quantized.scales * np.float32(parameters.scale)))

    def pad_stem(self, node: NodeProto, weight: np.ndarray, parameters: QuantizationParameters) -> np.ndarray:
        """Pad the input of `node` to `KERNEL_CHANNELS` channels, and return `weight` padded to match."""
        channels = weight.shape[1]
        indices = self.add_constant(np.arange(KERNEL_CHANNELS, dtype=np.int64) % channels)  # their weights are 0
        node.input[0] = self.add_qdq_pair(self.add_node("Gather", node.input[0], indices, axis=1), parameters)
        return np.pad(weight, ((0, 0), (0, KERNEL_CHANNELS - channels), (0, 0), (0, 0)))

    def add_bias(self, bias: np.ndarray, scales: np.ndarray) -> str:
        """Return the name of a float tensor that equals the int32 `bias` times `scales`."""
        return self._add_dequantized_constant(bias, scales, 0)

    def build_model(self, original: onnx.ModelProto) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(original)
        model.graph.ClearField("node")
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.constants)
        return clean_model(model)


class _SymmetricWriter(_Writer):
    activation_type = np.int8

    def pad_stem(self, node: NodeProto, weight: np.ndarray, parameters: QuantizationParameters) -> np.ndarray:
        return weight  # TensorRT pads the channels itself

    def add_bias(self, bias: np.ndarray, scales: np.ndarray) -> str:
        return self.add_constant((bias * scales).astype(np.float32))  # TensorRT rejects DequantizeLinear of int32
