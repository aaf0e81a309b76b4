"""The acceptance test for a goal that is a fraction of the reference's accuracy, as `export` and `tune` state it."""

from dataclasses import dataclass

import numpy as np

from toolkit.evaluation.acceptance import AcceptanceResult, check_acceptance
from toolkit.evaluation.metrics import compute_accuracy
from toolkit.records.accuracy_checks import AccuracyCheckResult
from toolkit.records.sizes import Size


@dataclass(frozen=True, eq=False)
class PairedPredictions:
    """Two models' predictions of the same images. The fields are the arguments of `check_acceptance`."""

    reference: np.ndarray
    candidate: np.ndarray
    labels: np.ndarray
    balanced: bool = False

    def check_retention(self, keep_accuracy: float, confidence: float = 0.95) -> AcceptanceResult:
        """Test whether the candidate retains the fraction `keep_accuracy` of the reference's accuracy."""
        reference_accuracy = compute_accuracy(np.atleast_2d(self.reference)[0], self.labels, balanced=self.balanced)
        return self.check_margin((1 - keep_accuracy) * reference_accuracy, confidence)

    def check_margin(self, margin: float, confidence: float) -> AcceptanceResult:
        return check_acceptance(
            self.reference, self.candidate, self.labels, margin=margin, confidence=confidence, balanced=self.balanced
        )

    def create_check_result(self, size: Size, keep_accuracy: float) -> AccuracyCheckResult:
        """Run `check_retention` at 95% confidence, and return the result as a stored record."""
        result = self.check_retention(keep_accuracy)
        return AccuracyCheckResult(
            size=size,
            verdict=result.verdict,
            measure="balanced accuracy" if self.balanced else "accuracy",
            reference=result.reference_accuracy,
            candidate=result.candidate_accuracy,
            lost=result.lost_count,
            gained=result.gained_count,
            total=result.image_count,
            fallen_classes=result.regressed_classes,
            keep=keep_accuracy,
            interval=result.interval,
        )
