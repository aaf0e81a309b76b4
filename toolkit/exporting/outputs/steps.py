"""Applies the required recall and adds the extra outputs to one graph, and verifies the graph after each step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx_ir import Value

from toolkit.evaluation.ood import calibrate_scorer, fit_metrics
from toolkit.evaluation.required_recall import compute_logit_shift, compute_recall_bound, score_class
from toolkit.exporting.outputs.editor import GraphEditor
from toolkit.exporting.outputs.embedding import build_embedding, build_head_input
from toolkit.exporting.outputs.head import find_head
from toolkit.exporting.outputs.heatmap import build_heatmap
from toolkit.exporting.outputs.inference import compute_values
from toolkit.exporting.outputs.ood_score import build_ood_score
from toolkit.exporting.outputs.plan import OutputPlan
from toolkit.exporting.outputs.recall import add_logit_bias
from toolkit.exporting.outputs.verification import (
    FORMULA_TOLERANCE,
    TOLERANCES,
    require_close,
    require_valid,
    run_graph,
    verify_gradient,
    verify_heatmap,
)
from toolkit.records.cards import ModelCard
from toolkit.records.extra_outputs import EMBEDDING, HEATMAP, OOD_SCORE, OodCalibration, RecallShift, RequiredRecall
from toolkit.runtime.backends.base import NamedOutputs
from toolkit.runtime.scores import convert_to_probabilities

# Takes the outputs of an edited graph for one input, with its probes, and raises ExportError if they are incorrect.
Check = Callable[[NamedOutputs], None]


def apply_output_steps(graph: onnx.ModelProto, card: ModelCard, plan: OutputPlan) -> tuple[onnx.ModelProto, ModelCard]:
    """Return `graph`, which is in the precision of `card`, and that card with everything in `plan.options`."""
    steps = _Steps(graph, card, plan)
    if plan.options.min_recall:
        steps.shift_class(plan.options.min_recall)
    adders = {EMBEDDING: steps.add_embedding, OOD_SCORE: steps.add_ood_score, HEATMAP: steps.add_heatmap}
    for name in plan.options.extra_outputs:
        adders[name]()
    return steps.graph, replace(steps.card, extra_outputs=plan.options.extra_outputs)


class _Steps:
    """Each public method replaces `graph` with a verified successor, and records what it fitted in `card`."""

    def __init__(self, graph: onnx.ModelProto, card: ModelCard, plan: OutputPlan) -> None:
        self.graph = graph
        self.card = card
        self._plan = plan
        self._model = plan.model
        self._example = plan.inputs[0]
        self._tolerance = TOLERANCES[card.precision]
        self._outputs = run_graph(graph, plan.model.input, plan.inputs)  # of `graph`, for each verification input

    def shift_class(self, requirement: RequiredRecall) -> None:
        plan = self._plan
        size = self.card.main_size
        class_index = plan.get_class_index(requirement.label)
        editor = GraphEditor(self.graph, self._model)
        image_sets = [images for images in (plan.validation_images, plan.test_images) if len(images)]
        all_logits = [logits for (logits,) in compute_values(editor, [editor.read_logits()], image_sets, size)]
        is_in_class = plan.validation_images.labels == class_index
        shift = compute_logit_shift(all_logits[0][is_in_class], class_index, requirement.recall)
        bias = np.where(np.arange(all_logits[0].shape[1]) == class_index, shift, 0)
        validation, *test = (
            (
                score_class(logits.argmax(axis=1), images.labels, class_index),
                score_class((logits + bias).argmax(axis=1), images.labels, class_index),
            )
            for logits, images in zip(all_logits, image_sets, strict=True)
        )
        image_count = validation[1].images
        bound = compute_recall_bound(round((validation[1].recall or 0) * image_count), image_count)
        record = RecallShift(size, shift, bound, validation, test[0] if test else None)
        self.card = replace(self.card, min_recall=requirement, recall_shift=record)

        editor = GraphEditor(self.graph, self._model)
        add_logit_bias(editor, bias, self._example)
        name = self._model.output
        for outputs in self._outputs:
            outputs[name] = self._shift_scores(outputs[name], bias)
        self._commit(editor)

    def _shift_scores(self, scores: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return the scores output that results from adding `bias` to the logits."""
        score_type = self._model.score_type
        rows = scores.reshape(-1, len(bias))
        if score_type.kind == "logits":
            return (rows + bias).reshape(scores.shape)
        weighted = convert_to_probabilities(rows, score_type) * np.exp(bias)
        total = weighted.sum(axis=1, keepdims=True)
        shifted = weighted / total if score_type.kind == "probabilities" else rows + bias - np.log(total)
        return shifted.reshape(scores.shape)

    def add_embedding(self) -> None:
        editor = GraphEditor(self.graph, self._model)
        embedding, feature_count = build_embedding(editor, self._example)
        editor.add_output(EMBEDDING, embedding, [feature_count])

        def check(outputs: NamedOutputs) -> None:  # the values are the network's own: only their shape can be wrong
            actual = outputs[EMBEDDING]
            require_close(EMBEDDING, actual, np.resize(actual, (len(actual), feature_count)), 0)

        self._commit(editor, check=check)

    def add_ood_score(self) -> None:
        plan = self._plan
        size = self.card.main_size
        editor = GraphEditor(self.graph, self._model)
        features = [build_head_input(editor, self._example), build_embedding(editor, self._example)[0]]
        logits = editor.read_logits()
        image_sets = [plan.training_images, plan.validation_images]
        training, validation = compute_values(editor, [*features, logits], image_sets, size)
        metrics = fit_metrics(training[:-1], plan.training_images.labels)
        scorer = calibrate_scorer(metrics, validation[:-1], validation[-1])
        calibration = OodCalibration(size, len(image_sets[0]), len(image_sets[1]), scorer.false_rejection_rate)
        self.card = replace(self.card, ood_calibration=calibration)
        editor.add_output(OOD_SCORE, build_ood_score(editor, features, logits, scorer), [])

        def check(outputs: NamedOutputs) -> None:
            expected = scorer.compute_scores(
                [outputs[str(value.name)] for value in features], outputs[str(logits.name)]
            )
            require_close(OOD_SCORE, outputs[OOD_SCORE], expected, 10 * FORMULA_TOLERANCE, 1.0)

        self._commit(editor, [*features, logits], check)

    def add_heatmap(self) -> None:
        editor = GraphEditor(self.graph, self._model)
        head = find_head(editor, self._example)
        values = build_heatmap(editor, head)
        editor.add_output(HEATMAP, values.heatmap, ["heatmap_height", "heatmap_width"])
        self._commit(editor, values.list_probes(), partial(verify_heatmap, head, values))
        if self.card.precision != "fp16":  # its rounding error exceeds the finite differences
            verify_gradient(editor, head, values, self._example)

    def _commit(self, editor: GraphEditor, probes: Sequence[Value] = (), check: Check | None = None) -> None:
        """Adopt the graph of `editor`, if it keeps the earlier outputs and passes `check`, which may read `probes`."""
        graph = editor.build_model()
        require_valid(graph)
        all_outputs = run_graph(editor.build_probe_model(probes), self._model.input, self._plan.inputs)
        for outputs, previous_outputs in zip(all_outputs, self._outputs, strict=True):
            self._require_unchanged(outputs, previous_outputs)
            if check:
                check(outputs)
        self.graph = graph
        self._outputs = [{item.name: outputs[item.name] for item in graph.graph.output} for outputs in all_outputs]

    def _require_unchanged(self, outputs: NamedOutputs, previous_outputs: Mapping[str, np.ndarray]) -> None:
        for name, expected in previous_outputs.items():
            if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
                require_close(name, outputs[name], expected, self._tolerance, float(name == OOD_SCORE))
