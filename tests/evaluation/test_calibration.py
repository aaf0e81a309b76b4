import numpy as np
import pytest

from toolkit.evaluation.calibration import (
    compute_calibration_error,
    compute_reliability_bins,
    fit_logit_adjustment,
    fit_temperature,
)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_fit_temperature_recovers_a_known_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(5000, 8))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.07)


@pytest.mark.parametrize("image_count", [3, 10, 100])
def test_confidence_stays_below_one_when_all_predictions_are_correct(image_count):
    logits = np.tile([4.0, 0, 0], (image_count, 1))
    confidence = softmax(logits / fit_temperature(logits, np.zeros(image_count, int)))[0, 0]
    assert confidence == pytest.approx((image_count + 1) / (image_count + 2), abs=0.01)


def test_calibration_error_weights_bins_by_image_count():
    bins = compute_reliability_bins(np.array([0.9, 0.9, 0.9, 0.5]), np.array([True, True, True, False]))
    assert compute_calibration_error(bins) == pytest.approx(0.75 * 0.1 + 0.25 * 0.5)


@pytest.mark.parametrize("bias_strength", [0, 0.3, 0.8])
def test_logit_adjustment_corrects_rare_class_bias(bias_strength):
    rng = np.random.default_rng(0)
    class_counts = np.array([400, 100, 20, 5, 0])
    labels = rng.choice(4, 8000, p=[0.5, 0.3, 0.1, 0.1])
    unbiased_logits = 2 * (rng.normal(size=(8000, 5)) + 2 * np.eye(5)[labels]) - [0, 0, 0, 0, 50]
    bias = bias_strength * np.log([1, 4, 20, 80, 1])
    assert fit_logit_adjustment(unbiased_logits - bias, labels, class_counts) == pytest.approx(bias, abs=0.3)


def test_views_add_evidence_but_do_not_count_as_images():
    logits = np.tile([4.0, 0, 0], (10, 5, 1))
    labels = np.zeros(10, int)
    temperature = fit_temperature(logits[:, 0], labels)
    assert fit_temperature(logits, labels) == temperature
    logits[0, 1:] = [0, 4, 0]
    assert fit_temperature(logits, labels) > temperature
