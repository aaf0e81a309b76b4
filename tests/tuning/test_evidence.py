import numpy as np
import pytest

from toolkit.evaluation.retention import PairedPredictions
from toolkit.tuning.evidence import NO_PREDICTIONS, Assessment, predict_with_offsets

REJECTIONS = {
    "inconclusive": "rejected: the drop may exceed the limit",
    "failed": "rejected: the drop exceeds the limit",
}


def create_assessment(image_count, lost_count, gained_count, unlabelled_count=0):
    """The original is 90% accurate. The candidate agrees with it on every unlabelled image."""
    labels = np.arange(image_count) % 10
    reference = np.where(np.arange(image_count) < image_count // 10, -1, labels)
    candidate = reference.copy()
    candidate[:gained_count] = labels[:gained_count]
    candidate[image_count - lost_count :] = -1
    unlabelled = np.arange(unlabelled_count) % 10
    return Assessment(PairedPredictions(reference[None], candidate[None], labels), unlabelled, unlabelled, 0.99)


@pytest.mark.parametrize(
    ("image_count", "lost_count", "gained_count", "expected"),
    [
        (400, 8, 8, "passed"),
        (400, 16, 17, "inconclusive"),
        (400, 16, 18, "passed"),
        (400, 24, 8, "failed"),
        (20, 0, 0, "inconclusive"),
        (5000, 220, 200, "passed"),
    ],
)
def test_verdict_matches_accuracy_gap_and_rejection(image_count, lost_count, gained_count, expected):
    assessment = create_assessment(image_count, lost_count, gained_count)
    assert assessment.verdict == expected
    assert (assessment.accuracy_gap <= 0) == (expected == "passed")
    assert (assessment.drop_bound <= assessment.accuracy.margin) == (expected == "passed")
    assert assessment.describe_rejection() == REJECTIONS.get(expected)


def test_agreement_on_unlabelled_images_settles_only_an_inconclusive_test():
    assert create_assessment(80, 1, 0).verdict == "inconclusive"
    by_agreement = create_assessment(80, 1, 0, unlabelled_count=1000)
    assert by_agreement.verdict == "passed"
    assert by_agreement.drop_bound <= by_agreement.accuracy.margin < -by_agreement.accuracy.interval[0]
    assert create_assessment(80, 4, 0, unlabelled_count=1000).verdict == "failed"


def test_drop_bound_widens_with_the_network_count():
    assessment = create_assessment(400, 16, 16)
    assert assessment.compute_accuracy_drop_bound(1) == pytest.approx(1.645 * 32**0.5 / 400, abs=2e-3)
    assert assessment.compute_accuracy_drop_bound(10) == pytest.approx(2.568 * 32**0.5 / 400, abs=3e-3)


def test_offsets_change_only_close_decisions_at_any_logit_scale():
    margins = np.array([2.0, -2.0, 0.1, -0.1])
    logits = np.stack([margins, np.zeros(4)], axis=1)
    labels = np.zeros(4, int)
    predictions = predict_with_offsets(logits, labels)
    assert predictions[0].tolist() == [0, 1, 0, 1]
    assert (predictions == labels).mean(axis=0).tolist() == [1.0, 0.0, 0.6, 0.4]
    assert np.array_equal(predict_with_offsets(100 * logits + 7, labels), predictions)


def test_offsets_lower_the_variance_of_the_accuracy_difference_without_bias():
    """Two models of 90% accuracy, whose margins have a correlation of 0.8."""
    labels = np.zeros(150, int)
    margins = np.random.default_rng(0).multivariate_normal([1.28, 1.28], [[1, 0.8], [0.8, 1]], (300, len(labels)))
    differences = []
    for sample in margins:
        logits = np.stack([sample.T, np.zeros_like(sample.T)], axis=-1)
        pairs = PairedPredictions(*(predict_with_offsets(model_logits, labels) for model_logits in logits), labels)
        result = Assessment(pairs, NO_PREDICTIONS, NO_PREDICTIONS, 0.99).accuracy
        differences.append((result.difference, result.candidate_accuracy - result.reference_accuracy))
    with_offsets, without_offsets = np.transpose(differences)
    assert with_offsets.var() < 0.7 * without_offsets.var()
    assert abs(with_offsets.mean()) < 0.003
