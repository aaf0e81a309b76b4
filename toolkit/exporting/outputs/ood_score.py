"""The `ood_score` output: `OodScorer.compute_scores` in ONNX nodes."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from toolkit.evaluation.neighbors import MIN_NORM
from toolkit.evaluation.ood import MahalanobisMetric, OodScorer
from toolkit.exporting.outputs.editor import GraphEditor


def build_ood_score(editor: GraphEditor, features: Sequence[Value], logits: Value, scorer: OodScorer) -> Value:
    """Return the score, float32 [batch]. `logits` and each of `features` are float32 matrices."""
    add = editor.add_node
    distances = [_build_distance(editor, *pair) for pair in zip(features, scorer.metrics, strict=True)]
    uncertainty = add("Sub", add("ReduceMean", logits, [1]), add("ReduceMax", logits, [1]))
    weighted = add("Mul", add("Concat", *distances, uncertainty, axis=1), scorer.weights)
    return add("Add", add("ReduceSum", weighted, [1], keepdims=0), scorer.offset)


def _build_distance(editor: GraphEditor, features: Value, metric: MahalanobisMetric) -> Value:
    """Return `metric.compute_distances(features)` as [batch, 1]."""
    add = editor.add_node
    unit = add("Div", features, add("Max", add("ReduceL2", features, [1]), MIN_NORM))
    centered = add("Sub", unit, metric.center)
    # With P = I - A A', the distance to a mean m is x'x - |A'x|^2 - 2 x'P m + m'P m.
    products = metric.multiply(metric.means)
    own_term = add(
        "Sub",
        add("ReduceSumSquare", centered, [1]),
        add("ReduceSumSquare", add("MatMul", centered, metric.directions), [1]),
    )
    class_terms = add("Gemm", centered, -2 * products, np.sum(products * metric.means, axis=1), transB=1)
    return add("Add", own_term, add("ReduceMin", class_terms, [1]))
