import numpy as np
import pytest

from toolkit.evaluation.acceptance import check_acceptance


def create_predictions(image_count, lost_count, gained_count=0):
    labels = np.arange(image_count) % 10
    reference, candidate = labels.copy(), labels.copy()
    candidate[:lost_count] = -1
    reference[lost_count : lost_count + gained_count] = -1
    return reference, candidate, labels


@pytest.mark.parametrize(
    ("image_count", "lost_count", "gained_count", "expected"),
    [
        (1600, 150, 86, (-0.059, -0.021)),  # Agresti's approval ratings
        (100, 0, 0, (-0.037, 0.037)),  # z^2 / (n + z^2)
        (10, 10, 0, (-1, -0.445)),  # (z^2 - n) / (n + z^2)
    ],
)
def test_interval_matches_tango_score_interval(image_count, lost_count, gained_count, expected):
    result = check_acceptance(*create_predictions(image_count, lost_count, gained_count), margin=0.01)
    assert result.interval == pytest.approx(expected, abs=1e-3)
    assert (result.lost_count, result.gained_count, result.image_count) == (lost_count, gained_count, image_count)
    assert result.difference == pytest.approx(result.candidate_accuracy - result.reference_accuracy)


@pytest.mark.parametrize(
    ("image_count", "lost_count", "margin", "confidence", "expected"),
    [
        (5000, 5, 0.01, 0.95, "passed"),
        (600, 8, 0.01, 0.95, "inconclusive"),
        (600, 8, 0.03, 0.95, "passed"),
        (600, 8, 0.01, 0.5, "failed"),
        (600, 30, 0.01, 0.95, "failed"),
        (20, 0, 0.01, 0.95, "inconclusive"),
    ],
)
def test_verdict_follows_interval_and_margin(image_count, lost_count, margin, confidence, expected):
    predictions = create_predictions(image_count, lost_count)
    assert check_acceptance(*predictions, margin=margin, confidence=confidence).verdict == expected


def test_identical_views_count_as_one_observation():
    reference, candidate, labels = create_predictions(200, 6, 2)
    single = check_acceptance(reference, candidate, labels, margin=0.01)
    repeated = check_acceptance(np.tile(reference, (5, 1)), np.tile(candidate, (5, 1)), labels, margin=0.01)
    assert repeated == single


def test_balanced_accuracy_fails_when_a_rare_class_is_lost():
    labels = (np.arange(5000) < 10).astype(int)
    assert check_acceptance(labels, np.zeros_like(labels), labels, margin=0.01).verdict == "passed"
    result = check_acceptance(labels, np.zeros_like(labels), labels, margin=0.01, balanced=True)
    assert (result.verdict, result.regressed_classes) == ("failed", (1,))
    assert result.candidate_accuracy == pytest.approx(0.5)


@pytest.mark.parametrize("class_counts", [(40, 35), (200, 200), (390, 10), (300, 80, 12, 8)])
@pytest.mark.parametrize("last_class_loss_rate", [0.02, 0.2])
def test_interval_covers_the_true_difference(class_counts, last_class_loss_rate):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_counts)), class_counts)
    loss_rates = np.append(np.full(len(class_counts) - 1, 0.02), last_class_loss_rate)
    gain_rate = 0.01
    covered = []
    for draws in rng.random((500, len(labels))):
        reference = np.where(draws > 1 - gain_rate, -1, labels)
        candidate = np.where(draws < loss_rates[labels], -1, labels)
        lower, upper = check_acceptance(reference, candidate, labels, margin=0.01, balanced=True).interval
        covered.append(lower <= gain_rate - loss_rates.mean() <= upper)
    assert np.mean(covered) >= 0.93
