import numpy as np
import pytest

from toolkit.evaluation.frontier import compute_pareto_mask
from toolkit.evaluation.intervals import compute_mean_interval, compute_median_interval, compute_p90_bound
from toolkit.evaluation.metrics import compute_balanced_accuracy, compute_balanced_interval, compute_wilson_interval


def test_intervals_match_reference_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_median_interval(range(1, 21)) == (6, 15)
    assert compute_mean_interval([1, 2, 3]) == pytest.approx((-0.484, 4.484), abs=1e-3)


def test_majority_class_predictor_has_chance_balanced_accuracy():
    labels = (np.arange(1000) < 10).astype(int)
    predictions = np.zeros(1000, int)
    assert compute_balanced_accuracy(predictions, labels) == 0.5


def test_pareto_frontier_excludes_dominated_points():
    assert compute_pareto_mask([(1, 0.8), (2, 0.9), (3, 0.85), (1, 0.7)]) == [True, True, False, False]


def test_p90_upper_bound_has_95_percent_coverage():
    samples = np.random.default_rng(0).random((400, 64))
    assert np.mean([compute_p90_bound(row) >= 0.9 for row in samples]) >= 0.94
    assert (compute_p90_bound(np.arange(28.0)), compute_p90_bound(np.arange(29.0))) == (None, 28)


def test_rare_class_widens_the_balanced_interval():
    labels = (np.arange(1010) < 10).astype(int)
    lower, upper = compute_balanced_interval(np.where(np.arange(1010) < 2, 0, labels), labels)
    # The Clopper-Pearson interval of 8 in 10 is 0.4439 to 0.9748.
    assert (lower, upper) == pytest.approx((1.4439 / 2, 1.9748 / 2), abs=1e-3)


@pytest.mark.parametrize(
    "class_sizes", [[200, 3], [100] * 9 + [3], [50] + [3] * 20, [20] * 10 + [1] * 30, [500, 200, 100]], ids=len
)
@pytest.mark.parametrize(("common_recall", "rare_recall"), [(0.5, 0.5), (0.95, 0.95), (0.99, 0.5), (0.99, 0.8)])
def test_balanced_interval_has_95_percent_coverage(class_sizes, common_recall, rare_recall):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    recall = np.where(np.equal(class_sizes, min(class_sizes)), rare_recall, common_recall)
    is_correct = np.random.default_rng(0).random((1000, len(labels))) < recall[labels]
    lower, upper = np.transpose([compute_balanced_interval(np.where(row, labels, -1), labels) for row in is_correct])
    assert np.mean((lower <= recall.mean()) & (recall.mean() <= upper)) >= 0.936  # 0.95 minus two standard errors
    # The width is under twice what the true recalls imply, or under the weight of four images of the smallest class.
    standard_error = np.sqrt(np.sum(recall * (1 - recall) / class_sizes)) / len(class_sizes)
    assert np.mean(upper - lower) < max(8 * standard_error, 4 / min(class_sizes) / len(class_sizes))
