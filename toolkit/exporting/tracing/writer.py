"""Writes a recorded graph as ONNX."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx
import onnxscript
import torch
from onnxscript import ir

from toolkit.exporting.pooling import OPSET, Value, op
from toolkit.exporting.tracing.formulas import Formula, sort_subformulas
from toolkit.exporting.tracing.graph import CONDITIONAL, CONSTANT, IMAGE, ITEM, Node, find_ancestors
from toolkit.exporting.tracing.operators import get_translation
from toolkit.exporting.tracing.torch_internals import OpRecorder, SymbolicTensor, torch_dtype_to_onnx_dtype

IR_VERSION = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", OPSET)])
INPUT, OUTPUT = "image", "logits"
AXES = {0: "batch", 2: "height", 3: "width"}
INT, FLOAT = ir.DataType.INT64, ir.DataType.DOUBLE  # as in Python, so that sizes are rounded as in the module
ONNX_TYPES = {"b": ir.DataType.BOOL, "i": INT, "f": FLOAT}


def _replace_zero(value: Value) -> Value:
    """Replace a divisor of 0, which would crash the process, with 1. A size may be computed on an unused path."""
    return op.Add(value, op.Cast(op.Equal(value, 0), to=INT))


# Keyed like `formulas.OPERATIONS`. The operands already have a common type.
ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": op.Add, "sub": op.Sub, "mul": op.Mul, "neg": op.Neg, "pos": op.Identity, "abs": op.Abs,
    "int_floordiv": lambda a, b: op.Div(op.Sub(a, op.Mod(a, _replace_zero(b))), _replace_zero(b)),
    "mod": lambda a, b: op.Mod(a, _replace_zero(b)), "int_truediv": op.Div, "float_truediv": op.Div,
    "float_pow": op.Pow, "pow_by_natural": op.Pow, "sym_sqrt": op.Sqrt, "sym_min": op.Min, "sym_max": op.Max,
    "eq": op.Equal, "ne": lambda a, b: op.Not(op.Equal(a, b)), "lt": op.Less, "le": op.LessOrEqual,
    "gt": op.Greater, "ge": op.GreaterOrEqual, "and_": op.And, "or_": op.Or, "sym_not": op.Not,
    "sym_float": op.Identity, "trunc": op.Identity, "floor": op.Floor, "ceil": op.Ceil, "round": op.Round,
}  # fmt: skip


def build_model(result: Node, weight_names: dict[int, str]) -> onnx.ModelProto:
    """Return the model that computes `result`. `weight_names` maps a tensor's id to its initializer name."""
    graph = ir.Graph([], [], nodes=[], name="main_graph", opset_imports={"": OPSET})
    model = ir.Model(graph, ir_version=IR_VERSION)
    scope = Scope(model, weight_names, graph, {})
    graph.outputs.extend(scope.emit_outputs([result]))
    for value in graph.inputs:
        value.shape = ir.Shape(
            [AXES[axis] if size is None else size for axis, size in enumerate(scope.get_input_shape)]
        )
    for function in model.functions.values():
        graph.opset_imports[function.domain] = 1
    onnxscript.optimizer.optimize_ir(model)
    graph.outputs[0].name = OUTPUT
    graph.outputs[0].shape = ir.Shape([graph.inputs[0].shape[0], result.shape[1]])  # type: ignore[index]
    return _strip_annotations(ir.to_proto(model))


def _strip_annotations(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove the optimizer's metadata, and the inferred shapes, which the runtime infers again."""
    graphs = [model.graph]
    for graph in graphs:
        graph.ClearField("value_info")
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        items: list[Any] = [*graph.node, *graph.input, *graph.output, *graph.initializer]
        for item in items:
            item.ClearField("metadata_props")
    return model


class Scope:
    """The main graph or one branch of an `If`, which can also use the values of its enclosing scopes."""

    def __init__(self, model: ir.Model, weight_names: dict[int, str], graph: ir.Graph, values: dict[Any, Any]) -> None:
        self.model = model
        self.weight_names = weight_names
        self.graph = graph
        self.values = values  # the ONNX value of each node and formula that is already emitted
        self.recorder = OpRecorder(op, {})  # type: ignore[abstract]

    def emit_outputs(self, results: Sequence[Node]) -> list[Value]:
        with onnxscript.evaluator.default_as(self.recorder):
            self._emit_nodes(results)
            outputs = [_set_type(op.Identity(self.values[node]), node) for node in results]
        for node in self.recorder.nodes:  # a name must be unique in the whole model
            self.model.meta["nodes"] = number = self.model.meta.get("nodes", 0) + 1
            node.name = f"{node.op_type}_{number}"
            for index, value in enumerate(node.outputs):
                value.name = f"{node.name}_{index}"
        self.graph.extend(self.recorder.nodes)
        for key, function in self.recorder.functions.items():
            if key not in self.model.functions:
                self.model.functions[key] = ir.serde.deserialize_function(function.to_function_proto())  # type: ignore[union-attr]
        return outputs

    def _emit_nodes(self, results: Iterable[Node]) -> None:
        for node in sorted(find_ancestors(results, self.values), key=lambda node: node.number):
            self.values[node] = _set_type(self._emit_node(node), node)

    def _emit_node(self, node: Node) -> Any:
        if node.operator == IMAGE:
            self.get_input_shape = node.shape
            self.graph.inputs.append(SymbolicTensor(op, name=INPUT))
            return self.graph.inputs[0]
        if node.operator == CONSTANT:
            return self._emit_initializer(node)
        if node.operator == CONDITIONAL:
            return self._emit_conditional(*node.arguments[:3])
        arguments = self._convert_argument(node.arguments)
        if node.operator == ITEM:
            return arguments[0][arguments[1]]
        keywords = {
            name: -1 if (name, value) == ("dtype", None) else self._convert_argument(value)
            for name, value in node.keywords
        }
        function: Any = get_translation(
            node.operator,
            any(dependency.dtype and dependency.dtype.is_complex for dependency in node.iterate_dependencies()),
        )
        return function(*arguments, **keywords)

    def _emit_initializer(self, node: Node) -> Value:
        (tensor,) = node.arguments
        initializers = self.model.graph.initializers
        name = self.weight_names.setdefault(id(tensor), f"constant_{len(initializers)}")
        if name not in initializers:
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            data = ir.tensor(real.detach().contiguous().numpy(), name=name)
            initializers[name] = SymbolicTensor(op, name=name, const_value=data)
        return initializers[name]

    def _emit_conditional(self, condition: Formula, *branch_results: Sequence[Node]) -> Sequence[Value]:
        predicate = self._emit_formula(condition)
        branches = []
        for name, results in zip(("then_branch", "else_branch"), branch_results, strict=True):
            graph = ir.Graph([], [], nodes=[], name=name)
            graph.outputs.extend(Scope(self.model, self.weight_names, graph, dict(self.values)).emit_outputs(results))
            branches.append(ir.AttrGraph(name, graph))
        outputs = [SymbolicTensor(op) for _ in branch_results[0]]
        self.recorder.nodes.append(ir.Node("", "If", [predicate], branches, outputs=outputs))
        return outputs

    def _convert_argument(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return [self._convert_argument(item) for item in value]
        if isinstance(value, Node):
            return self.values[value]
        if isinstance(value, Formula):
            return self._emit_formula(value)
        if isinstance(value, torch.dtype):
            return torch_dtype_to_onnx_dtype(value)
        return str(value) if isinstance(value, torch.device | torch.memory_format | torch.layout) else value

    def _emit_formula(self, formula: Formula) -> Value:
        for subformula in sort_subformulas(formula, self.values):
            self.values[subformula] = value = self._emit_arithmetic(subformula)
            value.dtype, value.shape = ONNX_TYPES[subformula.values.dtype.kind], ir.Shape([])
        return self.values[formula]

    def _emit_arithmetic(self, formula: Formula) -> Value:
        if formula.operation == "constant":
            return op.Constant(value=ir.tensor(formula.values))
        if formula.operation == "input":
            return op.Gather(op.Shape(self.model.graph.inputs[0]), list(AXES)[formula.arguments[0]])
        operands = [self.values[subformula] for subformula in formula.arguments]
        result_dtype = ONNX_TYPES[formula.values.dtype.kind]
        if formula.operation == "sym_ite":  # the runtime has no Where for booleans
            common_dtype = FLOAT if result_dtype == FLOAT else INT
            value = op.Where(operands[0], *(_cast(operand, common_dtype) for operand in operands[1:]))
        else:
            common_dtype = (
                FLOAT if FLOAT in (result_dtype, *(operand.dtype for operand in operands)) else operands[0].dtype
            )
            value = ARITHMETIC[formula.operation](*(_cast(operand, common_dtype) for operand in operands))
        return value if common_dtype == result_dtype else op.Cast(value, to=result_dtype)


def _cast(value: Value, dtype: ir.DataType) -> Value:
    return value if value.dtype == dtype else op.Cast(value, to=dtype)


def _set_type(value: Any, node: Node) -> Any:
    if node.dtype is not None:
        value.dtype = torch_dtype_to_onnx_dtype(node.dtype.to_real())
        value.shape = ir.Shape([*node.shape, 2] if node.dtype.is_complex else node.shape)  # real and imaginary parts
    return value
