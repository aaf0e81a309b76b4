"""Finds the smallest increase of a class's logit at which validation images support a required recall."""

import math

import numpy as np
from scipy import special

from toolkit.records.extra_outputs import ClassScores

SIGNIFICANCE = 0.05  # the probability that the true recall is below the required one
# Added to the shift, so that the image which determines it is not a tie that another runtime rounds the other way.
TIE_MARGIN = 0.01


def compute_min_image_count(recall: float) -> int:
    """Return the fewest images of a class that can support `recall`, which they do only if none is missed."""
    return math.ceil(math.log(SIGNIFICANCE) / math.log(recall))


def compute_recall_bound(hit_count: int, image_count: int) -> float:
    """Return the one-sided Clopper-Pearson lower bound of the recall."""
    return float(special.betaincinv(hit_count, image_count - hit_count + 1, SIGNIFICANCE)) if hit_count else 0.0


def compute_logit_shift(logits: np.ndarray, class_index: int, recall: float) -> float:
    """Return the value to add to logit `class_index` so that `compute_recall_bound` reaches `recall`, or 0 if it does.

    `logits` is [images, classes], for at least `compute_min_image_count` images of that class. The shift is an order
    statistic of their margins, so the bound is valid although the same images select it.
    """
    image_count = len(logits)
    deficits = np.sort(np.delete(logits, class_index, axis=1).max(axis=1) - logits[:, class_index])
    hit_count = next(count for count in range(image_count + 1) if compute_recall_bound(count, image_count) >= recall)
    return max(0.0, float(deficits[hit_count - 1]) + TIE_MARGIN)


def score_class(predictions: np.ndarray, labels: np.ndarray, class_index: int) -> ClassScores:
    is_correct = predictions == labels
    recall, precision = (
        float(is_correct[mask].mean()) if mask.any() else None
        for mask in (labels == class_index, predictions == class_index)
    )
    return ClassScores(int(np.count_nonzero(labels == class_index)), recall, precision, float(is_correct.mean()))
