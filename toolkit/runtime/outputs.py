"""Selects the output of an ONNX file that contains the class scores."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnxruntime as ort

from toolkit.errors import ToolkitError
from toolkit.records.cards import ScoreType
from toolkit.runtime.session import COMPUTE_OPERATORS

if TYPE_CHECKING:
    from toolkit.runtime.graph import Graph

SCORE_TENSOR_TYPES = re.compile(r"tensor\((b?float\d*|double|u?int(8|16))\)")
SCORE_NAMES = re.compile("logit|prob|score|softmax|pred", re.IGNORECASE)
NON_SCORE_NAMES = re.compile("feat|embed|hidden|latent|pool|aux|attn|attention|heatmap|^ood_", re.IGNORECASE)
RANK_PRESERVING_OPERATORS = re.compile(
    "Identity|Cast|Reshape|Flatten|Squeeze|Log|(Log)?Softmax|Sigmoid|(Deq|Q)uantizeLinear"
)


@dataclass(frozen=True)
class Output:
    name: str
    score_type: ScoreType
    width: int | None  # values per image, or None if the file does not declare it
    is_vector: bool  # false for a feature map


def parse_output(declared: ort.NodeArg, score_type: ScoreType, batch_dimension: object) -> Output:
    """Return the properties of the output `declared`. `batch_dimension` is the input's first dimension."""
    shape = declared.shape or [None, None]
    lengths = shape if batch_dimension == 1 and len(shape) == 1 else shape[1:]  # a batch of 1 may be squeezed
    is_static = all(isinstance(length, int) and length > 0 for length in lengths)
    return Output(
        declared.name,
        score_type if SCORE_TENSOR_TYPES.fullmatch(declared.type) else ScoreType("not scores"),
        math.prod(lengths) if is_static else None,
        sum(length != 1 for length in lengths) <= 1,
    )


def choose_output(
    outputs: Sequence[Output], graph: "Graph", requested_name: str | None, classes: Sequence[str] | None
) -> Output:
    """Return the output `requested_name`, or else infer it. Raises ToolkitError if the choice is ambiguous."""
    if requested_name is not None:
        if requested := next((output for output in outputs if output.name == requested_name), None):
            return requested
        raise ToolkitError(
            f"There is no output {requested_name!r}. Pass --output with one of: {_format_outputs(outputs)}."
        )
    candidates = list(outputs)
    filters: list[Callable[[Output], object]] = [
        lambda output: output.score_type.kind != "not scores",
        lambda output: output.is_vector,
        lambda output: not classes or output.width is None or max(output.width, 2) == len(classes),
        lambda output: not NON_SCORE_NAMES.search(output.name),
        lambda output: not any(_is_superseded_by(output, other, graph) for other in candidates if other is not output),
        lambda output: SCORE_NAMES.search(output.name) or (output.score_type.kind != "logits" and output.width != 1),
    ]
    for predicate in filters:  # a filter that would reject every candidate is skipped
        candidates = list(filter(predicate, candidates)) or candidates
    if len({graph.find_source(output.name, RANK_PRESERVING_OPERATORS) for output in candidates}) > 1:
        raise ToolkitError(
            f"Several outputs may contain the scores. Pass --output with one of: {_format_outputs(candidates)}."
        )
    return max(candidates, key=lambda output: output.score_type.kind == "probabilities")


def _is_superseded_by(output: Output, other: Output, graph: "Graph") -> bool:
    """Whether `other` takes precedence. The downstream output does, unless it only reduces the upstream one."""
    ancestors = graph.find_ancestors(output.name)
    other_ancestors = graph.find_ancestors(other.name)
    has_layer = any(COMPUTE_OPERATORS.search(graph.get_operator(name)) for name in ancestors ^ other_ancestors)
    prefers_downstream = has_layer or output.width == other.width
    return (
        graph.find_source(output.name) in other_ancestors
        if prefers_downstream
        else graph.find_source(other.name) in ancestors
    )


def _format_outputs(outputs: Sequence[Output]) -> str:
    return ", ".join(output.name + (f" ({output.width} wide)" if output.width else "") for output in outputs)
