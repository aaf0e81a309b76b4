"""Selects the layers that run in int8, and places Q/DQ pairs so that a runtime can fuse them into its kernels."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Node, Value

MAX_NARROW_CHANNELS = 16  # convolutions with at most this many input channels run faster in fp32
KERNEL_CHANNELS = 4  # input channels that the fast int8 convolution kernel reads at once
MIN_LINEAR_WEIGHTS = 10_000  # a linear layer with fewer weights is no faster in int8
FUSED_ACTIVATIONS = ("Relu", "Clip")  # a following QuantizeLinear absorbs these
ACTIVATION_FLOORS = {"HardSwish": -3.0, "Sigmoid": -8.0}  # the output is about 0 for any lower input
# These have int8 kernels. In float, each costs two conversions.
INT8_OPERATORS = ("Add", "Concat", "MaxPool", "AveragePool")
LAYOUT_OPERATORS = ("Transpose", "Reshape", "Flatten")  # these turn a feature map into tokens


def get_inputs(node: Node) -> list[Value]:
    """Return the inputs of `node`, without omitted optional ones."""
    return [value for value in node.inputs if value is not None]


def get_consumers(value: Value) -> list[Node | None]:
    """Return the node of each use of `value`. None stands for a use in a subgraph or as a graph output."""
    consumers = [node if node.graph is value.graph else None for node, _ in value.uses()]
    return [*consumers, None] if value.is_graph_output() else consumers


def feeds_only_convolutions(value: Value) -> bool:
    return all(consumer and consumer.op_type == "Conv" for consumer in get_consumers(value))


def get_only_consumer(value: Value, *operators: str) -> Node | None:
    """Return the consumer of `value`, if it has exactly one and that is one of `operators`."""
    consumer, *others = get_consumers(value) or [None]
    return consumer if consumer and not others and consumer.op_type in operators else None


def get_constants(node: Node) -> list[np.ndarray]:
    """Return the contents of the constant inputs of `node`."""
    return [value.const_value.numpy() for value in get_inputs(node) if value.const_value is not None]


def is_token_projection(node: Node | None) -> bool:
    """Whether `node` multiplies each token by constant weights. Exporters write a 2-D input's linear layer as Gemm."""
    return node is not None and node.op_type == "MatMul" and get_inputs(node)[1].const_value is not None


def skip_fused_activation(value: Value) -> Value:
    """Return the output of the fused activation that is the only consumer of `value`, or else `value`."""
    activation = get_only_consumer(value, *FUSED_ACTIVATIONS)
    return activation.outputs[0] if activation else value


def get_activation_floor(value: Value) -> float | None:
    """If `value` feeds only hard-swish or SiLU activations, return the input below which they output about 0."""
    consumers = get_consumers(value)
    floors = {
        node.outputs[0]: ACTIVATION_FLOORS[node.op_type]
        for node in consumers
        if node and node.op_type in ACTIVATION_FLOORS
    }
    feeds_only_activations = all(
        node and (node.outputs[0] in floors or (node.op_type == "Mul" and floors.keys() & node.inputs))
        for node in consumers
    )
    return min(floors.values()) if floors and feeds_only_activations else None


@dataclass(eq=False)
class Layer:
    """A convolution or matrix product with constant weights. `weight` has the output channels on its first axis."""

    node: Node
    weight: np.ndarray
    bias: np.ndarray | None
    bias_node: Node | None = None  # MatMul has no bias input, so the following Add holds `bias`

    @property
    def input(self) -> Value:
        return get_inputs(self.node)[0]

    @property
    def output(self) -> Value:
        return self.node.outputs[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def is_transposed(self) -> bool:
        """Whether the graph stores the weights with the input channels first."""
        return not self.is_convolution and not self.node.attributes.get_int("transB")

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_stem(self) -> bool:
        """Whether this is a dense convolution with fewer than `KERNEL_CHANNELS` input channels, such as an image's."""
        return self.is_convolution and self.groups == 1 and self.weight.shape[1] < KERNEL_CHANNELS

    @property
    def is_grayscale_stem(self) -> bool:
        """Whether this convolution reads one channel and feeds only convolutions. Such a layer is faster in fp32."""
        has_one_channel = self.is_convolution and self.groups == self.weight.shape[1] == 1
        return has_one_channel and feeds_only_convolutions(skip_fused_activation(self.output))

    @property
    def is_narrow_token_convolution(self) -> bool:
        """Whether this is a stem or depthwise convolution that outputs tokens, as in ViT and ConvNeXt.

        Such a layer is no faster in int8, because its input and output are float. The layer normalization after it
        also amplifies the rounding error of each token with a small norm.
        """
        is_narrow = self.is_convolution and self.weight.shape[1] < KERNEL_CHANNELS
        return is_narrow and any(node and node.op_type in LAYOUT_OPERATORS for node in get_consumers(self.output))

    def broadcast_input_channels(self, values: np.ndarray) -> np.ndarray:
        """Reshape `values`, one for each input channel, to broadcast against `weight`."""
        rows = values.reshape(self.groups, -1).repeat(len(self.weight) // self.groups, axis=0)
        return rows.reshape(rows.shape + (1,) * (self.weight.ndim - 2))


def _parse_layer(node: Node) -> Layer | None:
    """Return `node` as a layer, or None if it cannot be quantized."""
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return None
    parameters = [value.const_value.numpy() for value in get_inputs(node)[1:] if value.const_value is not None]
    is_scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    if len(parameters) != len(node.inputs) - 1 or is_scaled or node.attributes.get_int("transA"):
        return None
    weight, *biases = parameters
    if weight.dtype != np.float32 or (node.op_type != "Conv" and weight.ndim != 2):
        return None
    layer = Layer(node, weight, None)
    layer.weight = weight.T if layer.is_transposed else weight
    if node.op_type != "MatMul":
        layer.bias = np.broadcast_to(np.ravel(biases[0] if biases else 0), len(layer.weight)).astype(np.float32)
    elif addition := get_only_consumer(layer.output, "Add"):
        constants = get_constants(addition)
        if [constant.shape for constant in constants] == [(len(layer.weight),)]:
            layer = Layer(node, layer.weight, constants[0], addition)
    return layer


class Topology:
    """A model's main graph, and the layers in it that int8 can speed up. A layer is identified by its output."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.graph = ir.from_proto(model).graph
        layers = list(filter(None, map(_parse_layer, self.graph)))
        layers = [layer for layer in layers if not layer.is_narrow_token_convolution] or layers
        convolutions = [layer for layer in layers if layer.is_convolution]
        if all(layer.groups == 1 and layer.weight.shape[1] <= MAX_NARROW_CHANNELS for layer in convolutions):
            layers = [layer for layer in layers if not layer.is_convolution] or layers
        large_layers = [layer for layer in layers if layer.is_convolution or layer.weight.size >= MIN_LINEAR_WEIGHTS]
        self.layers = {layer.output: layer for layer in large_layers or layers}

    def find_asymmetric_tensors(self, layers: Collection[Value]) -> dict[Value, Value]:
        """Map each tensor that the asymmetric scheme quantizes for int8 `layers` to the tensor whose range it uses."""
        tensors = {self.layers[output].input: self.layers[output].input for output in layers}
        for node in self.graph:
            output = node.outputs[0]
            activated = skip_fused_activation(output)
            has_int8_inputs = node.op_type in INT8_OPERATORS and all(value in tensors for value in node.inputs)
            # A linear layer's int8 kernel can output floats, but is not selected if an activation consumes them.
            needs_int8_output = output in layers and (node.op_type == "Conv" or activated is not output)
            if node.op_type == "MaxPool" and has_int8_inputs:  # with one range, it needs no requantization
                tensors[output] = tensors[get_inputs(node)[0]]
            elif (has_int8_inputs or needs_int8_output) and None not in get_consumers(activated):
                tensors[activated] = activated
        return tensors

    def find_symmetric_edges(self, layers: Collection[Value]) -> set[tuple[Value, Node]]:
        """Return the (tensor, consumer) pairs that the symmetric scheme quantizes when `layers` are int8.

        This is TensorRT's placement: each layer's input, and the residual input of an Add that follows a convolution.
        The convolution's own output stays in float, so that it fuses with the Add and the activation. Every other
        consumer reads the float tensor, because ONNX Runtime quantizes the weights of an fp32 layer between two Q/DQ
        pairs to 8 bits, which saturate on CPUs without VNNI.
        """
        edges = {(self.layers[output].input, self.layers[output].node) for output in layers}
        convolutions = {output: layer for output, layer in self.layers.items() if layer.is_convolution}
        feature_maps = {*map(skip_fused_activation, convolutions), *(layer.input for layer in convolutions.values())}
        for node in self.graph:
            if node.op_type != "Add":
                continue
            operands = get_inputs(node)
            for branch, residual in (operands, operands[::-1]):
                if branch in convolutions and len(get_consumers(branch)) == 1 and residual in feature_maps:
                    if branch in layers:
                        edges.add((residual, node))
                    break  # the choice of branch must not depend on `layers`: only its residual is calibrated
        return edges
