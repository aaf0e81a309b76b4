import numpy as np
import pytest
from scipy import stats

from toolkit.evaluation.required_recall import compute_logit_shift, compute_min_image_count, compute_recall_bound


@pytest.mark.parametrize(("recall", "expected"), [(0.95, 59), (0.99, 299), (0.9, 29), (0.5, 5)])
def test_min_image_count_is_first_that_supports_recall(recall, expected):
    assert compute_min_image_count(recall) == expected
    assert compute_recall_bound(expected - 1, expected - 1) < recall <= compute_recall_bound(expected, expected)


def test_shift_reaches_true_recall_with_95_percent_confidence():
    generator = np.random.default_rng(0)
    samples = (np.column_stack([np.zeros(120), generator.normal(size=120)]) for _ in range(600))
    true_recalls = stats.norm.cdf([compute_logit_shift(logits, 1, 0.9) for logits in samples])
    assert 0.01 < np.mean(true_recalls < 0.9) < 0.06


def test_supported_recall_gets_no_shift():
    assert compute_logit_shift(np.tile([0.0, 3.0, 1.0], (60, 1)), 1, 0.95) == 0
