"""Whether a candidate retains the original's accuracy. Test images are not used.

A verdict depends only on the two models' predictions, and not on which other candidates were assessed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from toolkit.evaluation.acceptance import AcceptanceResult, Verdict
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.retention import PairedPredictions
from toolkit.exporting.accuracy_check import compute_margins
from toolkit.records.sizes import Size
from toolkit.runtime.runner import Runner
from toolkit.runtime.scores import convert_to_logits

# Two-sided, so each bound has 80% confidence. At 95%, a student as accurate as the original would need thousands of
# validation images to pass. benchmarks/selection.py measures the error rates.
CONFIDENCE = 0.6
# Added to the true class's logit, in standard deviations of the model's margins. Larger offsets lower the variance
# further, but favor one training loss over another. The first is 0, so the first row holds the real predictions.
OFFSETS = (0.0, -0.2, 0.2, -0.4, 0.4)
NO_PREDICTIONS = np.zeros(0, int)


@dataclass(frozen=True, eq=False)
class Assessment:
    """A candidate against the original. The goal is to retain the fraction `keep` of its accuracy."""

    labelled: PairedPredictions  # `[offsets, images]`
    unlabelled_reference: np.ndarray  # predictions of the unlabelled images, `[images]`
    unlabelled_candidate: np.ndarray
    keep: float
    confidence: float = CONFIDENCE

    @cached_property
    def accuracy(self) -> AcceptanceResult:
        return self.labelled.check_retention(self.keep, self.confidence)

    @cached_property
    def deciding_test(self) -> AcceptanceResult:
        """The test on accuracy or, if that is inconclusive and the test on agreement passes, the latter."""
        if self.accuracy.verdict != "inconclusive":
            return self.accuracy
        agreement = self._agreement.check_margin(self.accuracy.margin, self.confidence)
        return agreement if agreement.verdict == "passed" else self.accuracy

    @property
    def verdict(self) -> Verdict:
        return self.deciding_test.verdict

    @property
    def drop_bound(self) -> float:
        """The upper bound of the accuracy drop that `verdict` compares with the margin."""
        return -self.deciding_test.interval[0]

    @property
    def accuracy_gap(self) -> float:
        """The additional accuracy needed to pass; negative if the candidate exceeds the target."""
        return -self.accuracy.interval[0] - self.accuracy.margin

    @property
    def agreement_rate(self) -> float:
        """The fraction of the validation and unlabelled images on which the two models predict the same class."""
        return float(np.mean(self._agreement.reference[0] == self._agreement.candidate[0]))

    def compute_accuracy_drop_bound(self, network_count: int) -> float:
        """A 95% upper bound of the accuracy drop that holds for the best of `network_count` networks (Sidak)."""
        confidence = 2 * 0.95 ** (1 / network_count) - 1
        lower_bounds = (pairs.check_margin(0, confidence).interval[0] for pairs in (self.labelled, self._agreement))
        return max(0.0, -max(lower_bounds))

    def describe_rejection(self) -> str | None:
        """Why the candidate is not accepted, or None if it passed."""
        if self.verdict == "passed":
            return None
        if self.accuracy.regressed_classes:
            return "rejected: the recall of a class dropped"
        return f"rejected: the drop {'exceeds' if self.verdict == 'failed' else 'may exceed'} the limit"

    @cached_property
    def _agreement(self) -> PairedPredictions:
        """Every disagreement as a lost image, which bounds the accuracy drop without labels."""
        labelled, view_count = self.labelled, len(self.labelled.reference)
        classes = np.concatenate([labelled.labels, self.unlabelled_reference])
        unlabelled_matches = np.tile(self.unlabelled_reference == self.unlabelled_candidate, (view_count, 1))
        matches = np.hstack([labelled.reference == labelled.candidate, unlabelled_matches])
        reference = np.broadcast_to(classes, matches.shape)
        return PairedPredictions(reference, np.where(matches, classes, -1), classes, labelled.balanced)


def predict_classes(
    runner: Runner, size: Size, images: ImageSet, unlabelled: ImageSet | None
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions of the labelled `images`, `[offsets, images]`, and of the `unlabelled` images, `[images]`."""
    model = runner.model
    scores = images.evaluate(runner.compute_scores, model.preparation, size, runner.worker_count)
    logits = convert_to_logits(scores, model.score_type)
    labelled = predict_with_offsets(logits, images.labels, model.get_predicted_classes)
    if not unlabelled:
        return labelled, NO_PREDICTIONS
    scores = unlabelled.evaluate(runner.compute_scores, model.preparation, size, runner.worker_count)
    return labelled, model.get_predicted_classes(scores)


def predict_with_offsets(
    logits: np.ndarray,
    labels: np.ndarray,
    get_classes: Callable[[np.ndarray], np.ndarray] = lambda logits: logits.argmax(axis=-1),
) -> np.ndarray:
    """From `logits`, `[images, classes]`, to the predictions at each of OFFSETS, `[offsets, images]`.

    An image near the decision boundary is right or wrong mostly by chance. It now counts as partly right, which
    lowers the variance of the accuracy difference without any further inference. Augmented copies would lower it too,
    but they also measure robustness, which differs between models by several points.
    """
    scale = compute_margins(logits, labels).std()
    is_true_class = np.arange(logits.shape[1]) == labels[:, None]
    return np.stack([get_classes(logits + is_true_class * (scale * offset)) for offset in OFFSETS])
