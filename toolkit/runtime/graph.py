"""Infers the score type of an ONNX graph's outputs.

Values cannot distinguish logits from probabilities: logits may sum to 1, and a quantized softmax does not. So each
output is traced back, through operators that only reshape or rescale it, to the operator that determines its type.

This module reads protobufs directly: importing onnx-ir loads sympy, which would delay `predict` and `bench`.
"""

import math
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from toolkit.records.cards import ScoreType

LOGITS = ScoreType()
LOG_PROBABILITIES = ScoreType("log-probabilities")
PROBABILITIES = ScoreType("probabilities")
NOT_SCORES = ScoreType("not scores")
RESHAPE_OPERATORS = re.compile("Identity|Cast|CastLike|Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Expand|Dropout")
# These select, average or round values, which preserves the score type.
TYPE_PRESERVING_OPERATORS = re.compile(
    RESHAPE_OPERATORS.pattern
    + "|Gather|Slice|Split|Clip|Relu|Round|Floor|ReduceMean|ReduceMax|(Global)?(Average|Max)Pool"
)
ACTIVATION_SCORE_TYPES = {"Softmax": PROBABILITIES, "Sigmoid": PROBABILITIES, "HardSigmoid": PROBABILITIES}
ACTIVATION_SCORE_TYPES |= {"LogSoftmax": LOG_PROBABILITIES}
DECISION_OPERATORS = re.compile("ArgMax|ArgMin|TopK|ZipMap|Greater(OrEqual)?|Less(OrEqual)?|Equal")
# The index of the input that is a quantized operator's output scale. The zero point is the next input.
OUTPUT_SCALE_INDICES = {"QuantizeLinear": 1, "QGemm": 7}
OUTPUT_SCALE_INDICES |= {f"QLinear{name}": 3 for name in ("Softmax", "Sigmoid", "AveragePool", "GlobalAveragePool")}
OUTPUT_SCALE_INDICES |= {f"QLinear{name}": 6 for name in ("Conv", "MatMul", "Add", "Mul")}
MAX_SEARCH_DEPTH = 64  # a longer chain of additions is the network's residual path


class Graph:
    """The graph of `model`, indexed by tensor name. `directory` contains the model's external data."""

    def __init__(self, model: onnx.ModelProto, directory: Path = Path()) -> None:
        self.graph = (onnx.inliner.inline_local_functions(model) if model.functions else model).graph
        self._directory = directory
        self._producers: dict[str, onnx.NodeProto] = {}  # by output name
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._index_graph(self.graph)

    @classmethod
    def read(cls, path: Path) -> "Graph":
        return cls(onnx.load(path, format="protobuf", load_external_data=False), path.parent)

    def _index_graph(self, graph: onnx.GraphProto) -> None:
        self._initializers |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            self._producers |= {name: node for name in node.output if name}
            if node.op_type == "If":  # PyTorch emits one for `squeeze`; its branches differ only in shape
                self._index_graph(branch := node.attribute[0].g)
                for name, branch_output in zip(node.output, branch.output, strict=True):
                    self._producers[name] = onnx.helper.make_node("Identity", [branch_output.name], [name])

    @property
    def precision(self) -> str:
        if any(re.search("^QLinear|^DequantizeLinear|Integer$", node.op_type) for node in self.graph.node):
            return "int8"
        has_fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in self.graph.initializer)
        return "fp16" if has_fp16 else "fp32"

    def get_operator(self, name: str) -> str:
        """Return the type of the node that produces the tensor `name`, or "" if there is none."""
        return self._producers[name].op_type if name in self._producers else ""

    def find_ancestors(self, name: str) -> set[str]:
        """Return `name` and the names of all tensors that it is computed from."""
        ancestors: set[str] = set()
        stack = [name]
        while stack:
            if (name := stack.pop()) not in ancestors:
                ancestors.add(name)
                stack += self._get_inputs(name)
        return ancestors

    def find_source(self, name: str, through: re.Pattern[str] = RESHAPE_OPERATORS) -> str:
        """Trace `name` back through operators that match `through`, and return the tensor reached."""
        while through.fullmatch(self.get_operator(name)):
            name = self._get_inputs(name)[0]
        return name

    def infer_score_type(self, name: str, max_depth: int = MAX_SEARCH_DEPTH) -> ScoreType:
        """Return the score type of the tensor `name`, searching `max_depth` nodes back. The default is logits."""
        operator = self.get_operator(name)
        inputs = self._get_inputs(name)
        if not max_depth or not inputs:
            return LOGITS
        if DECISION_OPERATORS.fullmatch(operator):
            return NOT_SCORES
        if operator in ACTIVATION_SCORE_TYPES or self._is_decomposed_activation(name):
            return ACTIVATION_SCORE_TYPES.get(operator, PROBABILITIES)
        if operator in OUTPUT_SCALE_INDICES:
            scale, zero_point = self._get_quantization_parameters(inputs[OUTPUT_SCALE_INDICES[operator] :])
            float_type = ACTIVATION_SCORE_TYPES.get(operator.removeprefix("QLinear"), LOGITS)
            if operator == "QuantizeLinear":
                float_type = self.infer_score_type(inputs[0], max_depth - 1)
            elif operator.endswith("Pool"):
                float_type = self._infer_dequantized_type(inputs, max_depth - 1)
            return float_type.copy_rescaled(1 / scale, zero_point)
        if operator in ("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Concat", "Max", "Min"):
            return self._infer_arithmetic_type(operator, inputs, max_depth - 1)
        if operator == "DequantizeLinear":
            return self._infer_dequantized_type(inputs, max_depth - 1)
        if not (TYPE_PRESERVING_OPERATORS.fullmatch(operator) or operator in ("Log", "Exp")):
            return LOGITS
        input_type = self.infer_score_type(inputs[0], max_depth - 1)
        if operator == "Log":
            return LOG_PROBABILITIES if input_type.kind == "probabilities" else LOGITS
        if operator == "Exp":
            return PROBABILITIES if input_type.kind == "log-probabilities" else LOGITS
        if operator == "Gather" and self.infer_score_type(inputs[1], max_depth - 1) == NOT_SCORES:
            return NOT_SCORES  # a table lookup by ArgMax returns a label
        return input_type

    def _infer_dequantized_type(self, inputs: list[str], max_depth: int) -> ScoreType:
        """Return the score type after dequantization. `inputs` are a tensor, its scale and its zero point."""
        stored = self.infer_score_type(inputs[0], max_depth)
        scale, zero_point = self._get_quantization_parameters(inputs[1:])
        return LOGITS if stored.kind == "logits" else stored.copy_rescaled(scale, -zero_point * scale)

    def _infer_arithmetic_type(self, operator: str, inputs: list[str], max_depth: int) -> ScoreType:
        """Return the score type of arithmetic on `inputs`. On probabilities, 100 * p or 1 - p changes the range."""
        if operator == "Sub" and (
            self._is_produced_by(inputs[1], "ReduceLogSumExp") or self._is_applied_to_sum(inputs[1], "Log")
        ):
            return LOG_PROBABILITIES
        ranges = []
        for name in inputs:
            if (value := self._get_scalar(name)) is not None:
                ranges.append((value, value))
            elif (input_type := self.infer_score_type(name, max_depth)).kind == "probabilities":
                ranges.append((input_type.offset, input_type.offset + input_type.scale))
            else:
                return LOGITS
        lows, highs = zip(*ranges, strict=True)
        if operator in ("Add", "Sum", "Mean"):
            bounds = [sum(values) / (len(ranges) if operator == "Mean" else 1) for values in (lows, highs)]
        elif operator == "Sub" and (lows[0] == highs[0] or lows[1] == highs[1]):
            bounds = [lows[0] - highs[1], highs[0] - lows[1]]
        elif operator == "Mul" or (operator == "Div" and lows[1] == highs[1] != 0):
            bounds = [a * b if operator == "Mul" else a / b for a in ranges[0] for b in ranges[1]]
        else:
            bounds = [*lows, *highs] if operator in ("Concat", "Max", "Min") else [0.0]
        return (
            PROBABILITIES.copy_rescaled(max(bounds) - min(bounds), min(bounds)) if max(bounds) > min(bounds) else LOGITS
        )

    def _is_decomposed_activation(self, name: str) -> bool:
        """Whether `name` is a decomposed softmax or sigmoid: x / sum(x), x * (1 / sum(x)) or 1 / (1 + exp(x))."""
        operator = self.get_operator(name)
        inputs = self._get_inputs(name)
        if operator == "Mul":
            return any(self._is_applied_to_sum(item, "Reciprocal") for item in inputs)
        if operator not in ("Div", "Reciprocal"):
            return False
        denominator = self.find_source(inputs[-1])
        # An epsilon may be added to the sum.
        terms = self._get_inputs(denominator) if self._is_produced_by(denominator, "Add") else [denominator]
        if any(self._is_produced_by(term, "Exp") for term in terms):
            return 1 in map(self._get_scalar, terms)
        sums = [
            self._get_inputs(self.find_source(term))[0] for term in terms if self._is_produced_by(term, "ReduceSum")
        ]
        return operator == "Div" and any(
            self.find_source(summed) == self.find_source(inputs[0]) or self._is_produced_by(summed, "Exp")
            for summed in sums
        )

    def _get_inputs(self, name: str) -> list[str]:
        return list(self._producers[name].input) if name in self._producers else []

    def _is_produced_by(self, name: str, operator: str) -> bool:
        return self.get_operator(self.find_source(name)) == operator

    def _is_applied_to_sum(self, name: str, operator: str) -> bool:
        """Whether `name` is `operator` applied to a ReduceSum."""
        return self._is_produced_by(name, operator) and self._is_produced_by(
            self._get_inputs(self.find_source(name))[0], "ReduceSum"
        )

    def _get_quantization_parameters(self, names: list[str]) -> tuple[float, float]:
        """Return the scale and zero point from the first two of `names`. They default to 1 and 0."""
        scale, zero_point = map(self._get_scalar, [*names, "", ""][:2])
        return scale or 1.0, zero_point or 0.0

    def _get_scalar(self, name: str) -> float | None:
        """Return the value of the tensor `name` if it is a scalar constant, or else None."""
        values = self.get_constant(name, max_size=1)
        return None if values is None else values.item()

    def get_constant(self, name: str, max_size: int) -> np.ndarray | None:
        """Return the flat float64 values of the tensor `name` if it is a constant of at most `max_size`, or None."""
        name = self.find_source(name)
        if (operator := self.get_operator(name)) in ("QuantizeLinear", "DequantizeLinear"):
            source, *parameter_names = self._get_inputs(name)
            stored = self.get_constant(source, max_size)
            if stored is None or (stored.size > 1 and self._get_scalar(parameter_names[0]) is None):
                return None
            scale, zero_point = self._get_quantization_parameters(parameter_names)
            return stored / scale + zero_point if operator == "QuantizeLinear" else (stored - zero_point) * scale
        value = self._initializers.get(name)
        if operator == "Constant":
            value = onnx.helper.get_attribute_value(self._producers[name].attribute[0])
        if not isinstance(value, onnx.TensorProto):
            return np.array([value], float) if isinstance(value, int | float) else None
        if value.data_type == onnx.TensorProto.STRING or not 1 <= math.prod(value.dims) <= max_size:
            return None
        return onnx.numpy_helper.to_array(value, str(self._directory)).astype(float).ravel()


def count_parameters(path: Path) -> int:
    """Return the number of weights in the file, excluding int64 constants and quantization parameters."""
    graph = onnx.load(path, load_external_data=False).graph
    quantization_nodes = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    quantization_parameters = {name for node in quantization_nodes for name in node.input[1:]}
    return sum(
        math.prod(tensor.dims)
        for tensor in graph.initializer
        if tensor.data_type != onnx.TensorProto.INT64 and tensor.name not in quantization_parameters
    )
