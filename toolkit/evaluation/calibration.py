"""Probability calibration: its metrics, temperature scaling and logit adjustment."""

import numpy as np

from toolkit.records.bench_results import ReliabilityBin, ThresholdResult

BIN_COUNT = 15
CONFIDENCE_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
TEMPERATURES = np.geomspace(1 / 8, 4, 101)
ADJUSTMENT_STRENGTHS = np.linspace(0, 1, 11)  # multipliers of the log class count


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature at which the top-1 probability best predicts correctness, by binary cross-entropy.

    `logits` is `[images, classes]` or `[images, views, classes]`, and `labels` is `[images]`. The targets are smoothed
    as in Platt scaling, so n correct images out of n give a confidence near (n + 1) / (n + 2) instead of 1.
    """
    smoothing = 1 / (len(labels) + 2)
    logits = logits.reshape(-1, logits.shape[-1])
    labels = labels.repeat(len(logits) // len(labels))
    targets = np.where(logits.argmax(axis=1) == labels, 1 - smoothing, smoothing)
    sorted_logits = np.sort(logits, axis=1)
    margins = sorted_logits[:, :-1] - sorted_logits[:, -1:]

    def compute_loss(temperature: float) -> float:
        max_margins = margins[:, -1] / temperature
        error_log_odds = max_margins + np.log(np.exp(margins / temperature - max_margins[:, None]).sum(axis=1))
        return float(np.mean(np.logaddexp(0, error_log_odds) - (1 - targets) * error_log_odds))

    return float(min(TEMPERATURES.astype(logits.dtype), key=compute_loss))


def fit_logit_adjustment(logits: np.ndarray, labels: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
    """Return the `[classes]` logit offsets that correct the bias against classes with low training `class_counts`.

    Oversampling does not remove that bias, because the network memorizes a rare class's few images. This is logit
    adjustment (Menon et al., 2021), at the strength that minimizes the class-balanced cross-entropy on `labels`.
    """
    temperature = fit_temperature(logits, labels)
    weights = 1 / np.bincount(labels)[labels]
    log_inverse_frequency = np.log(class_counts.max() / np.maximum(class_counts, 1), dtype=logits.dtype)
    log_inverse_frequency[class_counts == 0] = 0

    def compute_loss(adjustment: np.ndarray) -> float:
        adjusted = (logits + adjustment) / temperature
        adjusted -= adjusted.max(axis=1, keepdims=True)
        return float(weights @ (np.log(np.exp(adjusted).sum(axis=1)) - adjusted[np.arange(len(labels)), labels]))

    adjustments = (float(strength) * temperature * log_inverse_frequency for strength in ADJUSTMENT_STRENGTHS)
    return min(adjustments, key=compute_loss)


def compute_reliability_bins(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[ReliabilityBin, ...]:
    """Group the predictions into `BIN_COUNT` equal-width bins of `confidence`. Empty bins are omitted."""
    bin_indices = np.minimum((confidence * BIN_COUNT).astype(int), BIN_COUNT - 1)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    return tuple(
        ReliabilityBin(int(mask.sum()), float(confidence[mask].mean()), float(is_correct[mask].mean()))
        for mask in masks
    )


def compute_calibration_error(bins: tuple[ReliabilityBin, ...]) -> float:
    """Return the expected calibration error: the mean of |confidence - accuracy| over `bins`, weighted by images."""
    gaps = [abs(bin_.probability - bin_.accuracy) for bin_ in bins]
    return float(np.average(gaps, weights=[bin_.images for bin_ in bins]))


def evaluate_thresholds(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[ThresholdResult, ...]:
    """Return the coverage and accuracy of the predictions at or above each of `CONFIDENCE_THRESHOLDS`."""
    results = []
    for threshold in CONFIDENCE_THRESHOLDS:
        accepted = is_correct[confidence >= threshold]
        accuracy = float(accepted.mean()) if len(accepted) else None
        results.append(ThresholdResult(threshold, len(accepted) / len(is_correct), accuracy))
    return tuple(results)
