"""The acceptance test: a paired non-inferiority test of a candidate's accuracy against a reference's.

Both models predict the same images, so only the images on which exactly one of them is correct are evidence.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from toolkit.evaluation.intervals import compute_binomial_tail

Verdict = Literal["passed", "failed", "inconclusive"]

# A class has regressed when its recall drops by more than this and a sign test excludes chance.
MAX_RECALL_DROP = 0.10
BISECTION_STEPS = 40


@dataclass(frozen=True)
class AcceptanceResult:
    """The result of `check_acceptance`. Accuracies and their differences are fractions, not percentages."""

    reference_accuracy: float
    candidate_accuracy: float
    difference: float  # candidate minus reference, averaged over all views
    interval: tuple[float, float]  # two-sided confidence interval of `difference`
    margin: float
    confidence: float
    lost_count: int  # images that only the reference predicts correctly
    gained_count: int  # images that only the candidate predicts correctly
    image_count: int
    regressed_classes: tuple[int, ...]  # class indices; always empty for plain accuracy

    @property
    def verdict(self) -> Verdict:
        """`passed` if `interval` excludes a drop over `margin`; `failed` if it proves one, or if a class regressed."""
        lower, upper = self.interval
        if self.regressed_classes or upper < -self.margin:
            return "failed"
        return "passed" if lower >= -self.margin else "inconclusive"


def check_acceptance(
    reference: np.ndarray,
    candidate: np.ndarray,
    labels: np.ndarray,
    *,
    margin: float,
    confidence: float = 0.95,
    balanced: bool = False,
) -> AcceptanceResult:
    """Test whether `candidate` is at most `margin` less accurate than `reference`.

    Args:
        reference: Predicted class indices, `[images]` or `[views, images]`. The views of one image, such as shifted
            copies, count as one observation. The accuracies and counts are those of the first view.
        candidate: As `reference`, for the same images. An index that is no class, such as -1, is a wrong prediction.
        labels: True class indices, `[images]`.
        margin: The largest acceptable accuracy drop: 0.005 is half a point.
        confidence: The two-sided coverage of the interval. At 0.95, each bound is wrong 2.5% of the time.
        balanced: Use the mean recall of the classes, and also fail if one class's recall drops significantly.
    """
    reference_correct = np.atleast_2d(reference) == labels
    candidate_correct = np.atleast_2d(candidate) == labels
    class_counts = np.bincount(labels)
    weights = 1 / class_counts[labels] if balanced else np.ones(len(labels))
    weights /= weights.sum()
    differences = weights * (candidate_correct.mean(axis=0) - reference_correct.mean(axis=0))
    reference_first_view = reference_correct[0]
    candidate_first_view = candidate_correct[0]
    regressed_classes = _find_regressed_classes(reference_first_view, candidate_first_view, labels) if balanced else ()
    return AcceptanceResult(
        reference_accuracy=float(np.average(reference_first_view, weights=weights)),
        candidate_accuracy=float(np.average(candidate_first_view, weights=weights)),
        difference=math.fsum(differences.tolist()),
        interval=_compute_score_interval(differences, float(weights.max()), confidence),
        margin=margin,
        confidence=confidence,
        lost_count=int(np.sum(reference_first_view & ~candidate_first_view)),
        gained_count=int(np.sum(candidate_first_view & ~reference_first_view)),
        image_count=len(labels),
        regressed_classes=regressed_classes,
    )


def _compute_score_interval(differences: np.ndarray, max_weight: float, confidence: float) -> tuple[float, float]:
    """Tango's (1998) score interval of the sum of the weighted per-image `differences`.

    Tango's 1/n is replaced by the mean weight of a discordant image, which equals 1/n for plain accuracy on one view.
    That mean includes one pseudo-observation of `max_weight`, since an unobserved loss may be in the rarest class.
    """
    gain = float(differences[differences > 0].sum())
    loss = float(-differences[differences < 0].sum())
    mean_weight = (float(differences @ differences) + max_weight**2) / (gain + loss + max_weight)
    z = NormalDist().inv_cdf((1 + confidence) / 2)

    def is_plausible(difference: float) -> bool:
        # The maximum-likelihood loss rate, given `difference`, is the larger root of a quadratic.
        linear = (2 - gain + loss) * difference - gain - loss
        loss_rate = (math.sqrt(max(0.0, linear**2 + 8 * loss * difference * (1 - difference))) - linear) / 4
        variance = mean_weight * (2 * loss_rate + difference * (1 - difference))
        return (gain - loss - difference) ** 2 <= z**2 * variance

    def find_bound(outside: float) -> float:
        inside = gain - loss
        for _ in range(BISECTION_STEPS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return outside

    return find_bound(-1.0), find_bound(1.0)


def _find_regressed_classes(
    reference_correct: np.ndarray, candidate_correct: np.ndarray, labels: np.ndarray
) -> tuple[int, ...]:
    """Return the classes whose recall dropped significantly. All three arguments have the shape `[images]`."""
    class_counts = np.bincount(labels)
    lost = np.bincount(labels, reference_correct & ~candidate_correct).astype(int)
    gained = np.bincount(labels, candidate_correct & ~reference_correct).astype(int)
    correct = np.bincount(labels, candidate_correct)
    significance = 0.05 / np.count_nonzero(class_counts)
    return tuple(
        int(label)
        for label in np.flatnonzero(lost - gained > MAX_RECALL_DROP * class_counts)
        # A rare class has too few images for the sign test, so a recall of zero after three losses also counts.
        if compute_binomial_tail(lost[label], lost[label] + gained[label]) < significance
        or (not correct[label] and lost[label] >= 3)
    )
