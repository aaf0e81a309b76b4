"""Out-of-distribution detection: fits a score from features and logits, and measures how well a score separates.

The distance to the nearest class mean detects unrelated images, on which a network is often confident. The confidence
detects related images between the classes, whose distance is ordinary. The score is a weighted sum of the uncertainty
and two distances, which are measured before and after the hidden layers of the network's head.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.evaluation.neighbors import normalize_rows

FALSE_REJECTION_RATE = 0.05
MIN_VALIDATION_IMAGES = 9  # whose highest score gives a false rejection rate of 10%
# Of the covariances of the pooled features and the embedding. A high rank for both would hide related images, since
# odd images of the known classes would then have the highest scores.
MAX_RANKS = (8, 256)
SHRINKAGE = 0.1  # this multiple of the mean variance is added in every direction
SIGNAL_WEIGHTS = (2.0, 2.0, 1.0)  # of the standardized distances and uncertainty
MIN_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class MahalanobisMetric:
    """Class means of unit-length features, and their shared inverse covariance, I - A A' up to a factor."""

    center: np.ndarray  # [features]; subtracted from every vector, which reduces the cancellation in float32
    means: np.ndarray  # [classes, features], centered
    directions: np.ndarray  # A: [features, rank]

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply `vectors` [count, features] by the inverse covariance."""
        return vectors - vectors @ self.directions @ self.directions.T

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Return the squared distance of each row of `features` to the nearest class mean."""
        centered = normalize_rows(features.astype(np.float64)) - self.center
        products = self.multiply(centered)
        class_terms = np.sum(self.multiply(self.means) * self.means, axis=1) - 2 * products @ self.means.T
        return np.sum(products * centered, axis=1) + class_terms.min(axis=1)


@dataclass(frozen=True, eq=False)
class OodScorer:
    """A score that is above 0 for `false_rejection_rate` of new images of the known classes."""

    metrics: Sequence[MahalanobisMetric]
    weights: np.ndarray  # of each metric's distance and the uncertainty
    offset: float
    false_rejection_rate: float

    def compute_scores(self, features: Sequence[np.ndarray], logits: np.ndarray) -> np.ndarray:
        """`features` has a matrix for each of `metrics`."""
        return _compute_signals(self.metrics, features, logits) @ self.weights + self.offset


def fit_metrics(features: Sequence[np.ndarray], labels: np.ndarray) -> list[MahalanobisMetric]:
    """`features` are the pooled features and the embeddings of the training images."""
    return [fit_metric(matrix, labels, max_rank) for matrix, max_rank in zip(features, MAX_RANKS, strict=True)]


def fit_metric(features: np.ndarray, labels: np.ndarray, max_rank: int) -> MahalanobisMetric:
    """Fit `features` [images, features] with probabilistic PCA: the minor directions share one variance."""
    vectors = normalize_rows(features.astype(np.float32))
    classes, class_indices = np.unique(labels, return_inverse=True)
    means = np.stack([vectors[labels == label].mean(axis=0) for label in classes])
    _, singular_values, directions = np.linalg.svd(vectors - means[class_indices], full_matrices=False)
    variances = np.square(singular_values, dtype=np.float64) / len(vectors)
    feature_count = vectors.shape[1]
    rank = max(1, min(max_rank, (len(vectors) - len(classes)) // 2, feature_count - 1))
    shrinkage = SHRINKAGE * variances.sum() / feature_count + MIN_VARIANCE
    minor_variance = variances[rank:].sum() / max(1, feature_count - rank)
    scales = np.sqrt(np.maximum(0, 1 - (minor_variance + shrinkage) / (variances[:rank] + shrinkage)))
    center = means.mean(axis=0, dtype=np.float64)
    return MahalanobisMetric(center, means - center, directions[:rank].T * scales)


def calibrate_scorer(
    metrics: Sequence[MahalanobisMetric], features: Sequence[np.ndarray], logits: np.ndarray
) -> OodScorer:
    """Set the weights and the threshold on validation images, because training images have lower distances.

    A new image exceeds the k-th highest of n scores with probability k / (n + 1).
    """
    signals = _compute_signals(metrics, features, logits)
    weights = np.array(SIGNAL_WEIGHTS) / sum(SIGNAL_WEIGHTS) / np.sqrt(signals.var(axis=0) + MIN_VARIANCE)
    rank = max(1, math.floor(FALSE_REJECTION_RATE * (len(signals) + 1)))
    threshold = float(np.sort(signals @ weights)[-rank])
    return OodScorer(metrics, weights, -threshold, rank / (len(signals) + 1))


def _compute_signals(
    metrics: Sequence[MahalanobisMetric], features: Sequence[np.ndarray], logits: np.ndarray
) -> np.ndarray:
    """Return [images, 3]: the distances, and the mean log-probability minus the highest, which does not saturate."""
    distances = [metric.compute_distances(matrix) for metric, matrix in zip(metrics, features, strict=True)]
    return np.column_stack([*distances, logits.mean(axis=1) - logits.max(axis=1)])


def compute_auroc(known_scores: np.ndarray, unknown_scores: np.ndarray) -> float:
    """Return the probability that an unknown image has a higher score than a known one. A tie counts as half."""
    sorted_scores = np.sort(known_scores)
    lower_counts = np.searchsorted(sorted_scores, unknown_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_scores, unknown_scores, "right")
    return float(np.mean(lower_counts + lower_or_equal_counts) / (2 * len(known_scores)))
