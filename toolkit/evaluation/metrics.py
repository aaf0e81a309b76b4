"""Classification metrics and their confidence intervals."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.evaluation.intervals import compute_clopper_pearson
from toolkit.records.bench_results import ClassMetrics

Z_SCORE_95 = 1.959964
UNBALANCED_RATIO = 2.0


def compute_wilson_interval(correct: float, total: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the proportion `correct / total`."""
    proportion = correct / total
    correction = Z_SCORE_95 * Z_SCORE_95 / total
    center = proportion + correction / 2
    half_width = math.sqrt(correction * (proportion * (1 - proportion) + correction / 4))
    return max(0.0, (center - half_width) / (1 + correction)), min(1.0, (center + half_width) / (1 + correction))


def is_unbalanced(labels: np.ndarray) -> bool:
    """Whether the largest class in `labels` has more than `UNBALANCED_RATIO` times the images of the smallest."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() > UNBALANCED_RATIO * counts.min())


def compute_recalls(predictions: np.ndarray, labels: np.ndarray, class_count: int = 0) -> np.ndarray:
    """Return the recall of at least `class_count` classes, with NaN for a class that has no images."""
    counts = np.bincount(labels, minlength=class_count)
    return np.bincount(labels, predictions == labels, class_count) / np.where(counts, counts, np.nan)


def compute_class_metrics(
    predictions: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> tuple[ClassMetrics, ...]:
    """Return the precision, recall and F1 of each of `classes` that occurs in `labels` or `predictions`."""
    counts = (
        np.bincount(values, minlength=len(classes)).tolist()
        for values in (labels, predictions, labels[predictions == labels])
    )
    return tuple(
        ClassMetrics(
            label=name,
            images=image_count,
            precision=correct_count / predicted_count if predicted_count else None,
            recall=correct_count / image_count if image_count else None,
            f1=2 * correct_count / (image_count + predicted_count),
        )
        for name, image_count, predicted_count, correct_count in zip(classes, *counts, strict=True)
        if image_count or predicted_count
    )


def compute_balanced_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return float(np.nanmean(compute_recalls(predictions, labels)))


def compute_balanced_interval(predictions: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a balanced accuracy: the union of two intervals, each of which undercovers in one case.

    Combining the classes' own intervals (Zou and Donner) undercovers with many small classes, whose sample variances
    are often 0. One interval at Kish's effective sample size undercovers when a rare class has an atypical recall.
    """
    present_classes, counts = np.unique(labels, return_counts=True)
    recall = compute_recalls(predictions, labels)[present_classes]
    mean = recall.mean()
    class_count = len(counts)
    class_bounds = np.array(compute_clopper_pearson(recall * counts, counts))
    lower_margin, upper_margin = np.linalg.norm(class_bounds - recall, axis=1) / class_count
    effective_size = class_count**2 / np.sum(1 / counts)
    lower, upper = compute_clopper_pearson(mean * effective_size, effective_size)
    return float(min(lower, mean - lower_margin)), float(max(upper, mean + upper_margin))


def compute_accuracy(predictions: np.ndarray, labels: np.ndarray, *, balanced: bool) -> float:
    return compute_balanced_accuracy(predictions, labels) if balanced else float(np.mean(predictions == labels))


def compute_confusion_matrix(predictions: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the confusion matrix of the indices `classes`: rows are true classes, columns are predicted ones."""
    return (labels == classes[:, None]).astype(int) @ (predictions[:, None] == classes)


def count_confused_pairs(predictions: np.ndarray, labels: np.ndarray) -> dict[tuple[Any, Any], int]:
    """Return the count of each misclassified (true, predicted) pair, most frequent first."""
    is_wrong = predictions != labels
    return dict(Counter(zip(labels[is_wrong].tolist(), predictions[is_wrong].tolist(), strict=True)).most_common())
