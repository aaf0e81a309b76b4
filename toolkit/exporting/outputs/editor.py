"""Inspects an ONNX classifier's graph, and appends nodes and outputs to it."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Node, Value
from onnx_ir.passes.common import RemoveUnusedNodesPass

from toolkit.errors import ExportError
from toolkit.exporting.opset import upgrade_opset
from toolkit.runtime.model import Model
from toolkit.runtime.session import format_runtime_error, open_session

SHAPE_OPERATORS = ("Shape", "Size")
QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
Operand = Value | np.ndarray | float | Sequence[int] | None
Tensors = Mapping[Value, np.ndarray]


class GraphEditor:
    """An editable copy of `graph`, which has the input and the scores output of `model`."""

    def __init__(self, graph: onnx.ModelProto, model: Model) -> None:
        self.model = model
        self._ir_model = ir.from_proto(upgrade_opset(graph))
        self.graph = self._ir_model.graph
        self.values = ir.convenience.create_value_mapping(self.graph)
        self.input = self.values[model.input]
        self.scores = self.values[model.output]
        used_names = {*self.values, *(node.name for node in self.graph)}
        names = (f"added_{index}" for index in itertools.count())
        self._unused_names = (name for name in names if name not in used_names)

    @cached_property
    def image_values(self) -> set[Value]:
        """The tensors that depend on the pixel values, and not only on the input's shape."""
        return self._find_dependent_values(excluded_operators=SHAPE_OPERATORS)

    @cached_property
    def _variable_values(self) -> set[Value]:
        return self._find_dependent_values(excluded_operators=())

    def _find_dependent_values(self, excluded_operators: Collection[str]) -> set[Value]:
        values = {self.input}
        for node in self.graph:
            if not values.isdisjoint(_list_inputs(node, excluded_operators)):
                values.update(node.outputs)
        return values

    def list_image_inputs(self, node: Node) -> list[Value]:
        """Return the distinct tensors in `image_values` that `node` or its subgraphs read."""
        return [value for value in dict.fromkeys(_list_inputs(node, SHAPE_OPERATORS)) if value in self.image_values]

    def is_layer(self, node: Node) -> bool:
        """Whether `node` is a convolution or matrix product of its first input with constant weights."""
        return node.op_type in ("Conv", "Gemm", "MatMul") and self._variable_values.isdisjoint(node.inputs[1:])

    def find_logits(self) -> Value:
        """Return the scores, or the input of the softmax that computes them. Raises ExportError if there is none."""
        value = self.scores
        if self.model.score_type.kind != "logits":
            while (node := value.producer()) and node.op_type in ("Identity", "Cast", *QDQ_OPERATORS):
                value = get_input(node)
            if not (node and node.op_type in ("Softmax", "LogSoftmax")):
                raise ExportError(f"The output {self.scores.name} is neither logits nor a softmax of logits.")
            value = get_input(node)
        return value

    def compute_tensors(self, values: Iterable[Value], tensor: np.ndarray) -> dict[Value, np.ndarray]:
        """Run the unoptimized graph on the input `tensor`, and return the contents of `values`."""
        values = list(dict.fromkeys(values))
        try:
            session = open_session(self.build_probe_model(values).SerializeToString(), optimize=False, spin=False)
            arrays = session.run([value.name for value in values], {self.input.name: tensor})
        except Exception as error:  # the runtime's exceptions share no base class
            raise ExportError(f"The graph's tensors cannot be inspected: {format_runtime_error(error)}") from error
        return dict(zip(values, arrays, strict=True))

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> Value:
        """Append a node with one output. Numbers become float32 or int64 constants, and None omits an input."""
        inputs = [item if isinstance(item, Value | None) else self.add_constant(item) for item in operands]
        name = next(self._unused_names)
        node = ir.node(operator, inputs, attributes, outputs=[Value(name=name)], name=name)
        self.graph.append(node)
        return node.outputs[0]

    def add_constant(self, values: np.ndarray | float | Sequence[int]) -> Value:
        array = np.asarray(values)
        dtype = np.int64 if array.dtype.kind == "i" else np.float32
        return self.add_initializer(array.astype(dtype, order="C"), next(self._unused_names))

    def add_initializer(self, array: np.ndarray, name: str) -> Value:
        value = Value(name=name, const_value=ir.tensor(array, name=name))
        self.graph.register_initializer(value)
        return value

    def read_as_float(self, value: Value) -> Value:
        """Return `value` in float32. A quantized tensor is read after its Q/DQ pair.

        A second consumer before the pair would prevent the runtime from fusing the producer into an int8 kernel.
        """
        while len(consumers := value.consumers()) == 1 and consumers[0].op_type in QDQ_OPERATORS:
            value = consumers[0].outputs[0]
        return self.add_node("Cast", value, to=ir.DataType.FLOAT)

    def read_logits(self) -> Value:
        """Return the logits as float32 [batch, classes]."""
        return self.add_node("Flatten", self.read_as_float(self.find_logits()))

    def add_output(self, name: str, value: Value, shape: Sequence[int | str | None]) -> None:
        """Declare the float32 `value` as the last output. `shape` omits the batch axis."""
        if existing := self.values.get(name):
            if existing.is_graph_output() or existing is self.input:
                raise ExportError(f"The graph already has an input or output named {name}.")
            existing.name = next(self._unused_names)
        value.name = name
        value.dtype = ir.DataType.FLOAT
        value.shape = ir.Shape([self.model.dimensions[0], *shape])
        self.graph.outputs.append(value)

    def replace_uses(self, value: Value, replacement: Value) -> None:
        """Make the consumers of `value` read `replacement`. A graph output keeps its name and type."""
        for node, index in tuple(value.uses()):
            if node is not replacement.producer():
                node.replace_input_with(index, replacement)
        if value.is_graph_output():
            self.graph.outputs[self.graph.outputs.index(value)] = replacement
            value.name, replacement.name = replacement.name, value.name
            replacement.type = value.type
            replacement.shape = value.shape

    def build_probe_model(self, probes: Iterable[Value]) -> onnx.ModelProto:
        """Return the current graph, with `probes` as further outputs. They have no declared type."""
        self.graph.sort()
        graph = ir.to_proto(self._ir_model)
        graph.graph.output.extend(onnx.ValueInfoProto(name=item.name) for item in probes if not item.is_graph_output())
        return graph

    def build_model(self) -> onnx.ModelProto:
        self.graph.sort()
        RemoveUnusedNodesPass()(self._ir_model)
        return ir.to_proto(self._ir_model)


def get_input(node: Node, index: int = 0) -> Value:
    value = node.inputs[index]
    assert value is not None
    return value


def list_nested_nodes(node: Node) -> list[Node]:
    """Return `node` and all nodes in its subgraphs."""
    subgraphs = [item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]
    return [node, *(inner for subgraph in subgraphs for inner in ir.traversal.RecursiveGraphIterator(subgraph))]


def _list_inputs(node: Node, excluded_operators: Collection[str]) -> list[Value]:
    consumers = (item for item in list_nested_nodes(node) if item.op_type not in excluded_operators)
    return [value for consumer in consumers for value in consumer.inputs if value is not None]
