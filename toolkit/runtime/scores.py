"""Converts a model's raw output to class scores, and scores to probabilities or logits."""

import math

import numpy as np

from toolkit.records.cards import ScoreType

# A quantized or saturated probability can be exactly 0, which has no logarithm.
MIN_PROBABILITY = 1e-12
MAX_SCALAR_CLASS_COUNT = 64  # up to this, Python reduces one row in less time than a NumPy call takes


def convert_to_class_scores(output: np.ndarray, score_type: ScoreType) -> np.ndarray:
    """Return float scores of shape [images, classes]. A one-column `output` is the second of two classes."""
    scores = output if output.dtype.char in "fd" else output.astype(np.result_type(output, np.float32))
    if (score_type.scale, score_type.offset) != (1, 0):
        scores = (scores - score_type.offset) / score_type.scale
    if scores.shape[1] > 1:
        return scores
    if score_type.kind == "logits":
        return np.hstack([np.zeros_like(scores), scores])
    complement = 1 - convert_to_probabilities(scores, score_type)
    return np.hstack([complement if score_type.kind == "probabilities" else _compute_clamped_log(complement), scores])


def has_finite_maxima(scores: np.ndarray) -> bool:
    """Whether each row of `scores` [images, classes] has a finite maximum, and so no NaN."""
    if len(scores) == 1 and scores.size <= MAX_SCALAR_CLASS_COUNT and math.isfinite(sum(scores.tolist()[0])):
        return True
    return bool(np.isfinite(scores.max(axis=1)).all())


def convert_to_probabilities(scores: np.ndarray, score_type: ScoreType) -> np.ndarray:
    """Convert `scores` [images, classes] to probabilities. Sigmoid outputs are kept, so rows need not sum to 1."""
    scores = scores.astype(np.float64)
    if score_type.kind != "logits":
        return np.clip(scores if score_type.kind == "probabilities" else np.exp(scores), 0, 1)
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def select_top_classes(scores: np.ndarray, score_type: ScoreType, top: int) -> list[list[tuple[int, float]]]:
    """Return the index and probability of the `top` classes of each row of `scores`, the most probable first."""
    if top == len(scores) == 1 and scores.size <= MAX_SCALAR_CLASS_COUNT and score_type.kind == "logits":
        (logits,) = scores.tolist()
        maximum = max(logits)
        return [[(logits.index(maximum), 1 / sum([math.exp(logit - maximum) for logit in logits]))]]
    order = scores.argmax(axis=1)[:, None] if top == 1 else np.argsort(-scores, axis=1, kind="stable")[:, :top]
    probabilities = convert_to_probabilities(scores, score_type)
    return [
        [(index, probabilities.item(row, index)) for index in indices] for row, indices in enumerate(order.tolist())
    ]


def convert_to_logits(scores: np.ndarray, score_type: ScoreType) -> np.ndarray:
    """Convert `scores` [images, classes] to finite logits or log-probabilities, either of which a softmax accepts."""
    return scores if score_type.kind == "logits" else _compute_clamped_log(convert_to_probabilities(scores, score_type))


def _compute_clamped_log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, MIN_PROBABILITY))
