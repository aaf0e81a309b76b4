"""Detect chance-level accuracy, which usually means wrong preprocessing, and evaluate the common alternatives."""

import numpy as np

from toolkit.benchmarking.target import BenchTarget
from toolkit.errors import format_truncated_list
from toolkit.evaluation.metrics import compute_balanced_accuracy, compute_confusion_matrix, compute_wilson_interval
from toolkit.evaluation.preprocessing_presets import predict_with_presets, sample_image_indices
from toolkit.records.sizes import Size
from toolkit.runtime.backends import Backend
from toolkit.runtime.runner import Runner


def diagnose_chance_accuracy(
    target: BenchTarget, backend: Backend, size: Size, predictions: np.ndarray
) -> tuple[str, ...]:
    """A note if the balanced accuracy of `predictions` is near chance, as that of a constant prediction is."""
    model = target.model
    labels = target.images.labels
    present_classes = np.unique(labels)
    chance = 1 / (len(present_classes) if len(present_classes) > 1 else model.class_count or 2)
    threshold = min(chance + 0.15, max(3 * chance, 0.05))
    if compute_balanced_accuracy(predictions, labels) > threshold:
        return ()
    note = f"The score is near chance ({chance:.1%})."
    if model.has_recorded_preprocessing:
        return (note,)
    sample_indices = sample_image_indices(len(labels))
    alternatives = predict_with_presets(Runner(model, backend), target.images[sample_indices], size)
    scores = {options: compute_balanced_accuracy(actual, labels[sample_indices]) for options, actual in alternatives}
    scores |= _score_class_permutation(target, predictions, sample_indices)
    best_options = max(scores, key=scores.__getitem__, default="")
    best_score = scores.get(best_options, 0)
    sample_count = len(sample_indices)
    # The maximum over many alternatives is biased upward, so its lower confidence bound must also exceed chance.
    if best_score > threshold and compute_wilson_interval(best_score * sample_count, sample_count)[0] > chance:
        return (f"{note} With {best_options} it is {best_score:.1%} on {sample_count:,} of these images.",)
    return (f"{note} No common preprocessing does clearly better. Check the model's preprocessing and class order.",)


def _score_class_permutation(
    target: BenchTarget, predictions: np.ndarray, sample_indices: np.ndarray
) -> dict[str, float]:
    """Map each output to its most frequent true class. If that is a permutation, return {its options: its score}."""
    labels = target.images.labels
    record = target.create_record()
    present_classes = np.unique(labels)
    if record is None or len(present_classes) != target.model.class_count:
        return {}
    order = compute_confusion_matrix(predictions, labels, present_classes).argmax(axis=0)
    if len(set(order)) < len(order):
        return {}
    names = [record.classes[index] for index in order]
    options = (
        f"--classes {','.join(names)}"
        if len(names) <= 20
        else f"the classes in the order {format_truncated_list(names)}"
    )
    return {options: compute_balanced_accuracy(order[predictions[sample_indices]], labels[sample_indices])}
