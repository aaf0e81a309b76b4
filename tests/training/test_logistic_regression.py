"""The regression, and the choice of its penalty, on Gaussian classes whose posterior probabilities are known."""

import pytest
import torch

from toolkit.training.logistic_regression import (
    HeldOutProblem,
    LinearClassifier,
    LogisticRegression,
    choose_l2_penalty,
)


def sample_features(image_count, seed, nuisance_scale=1.0):
    """Two classes that differ by 2 in the first of 40 features, and share noise along the first two."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(image_count) % 2
    features = torch.randn(image_count, 40, generator=generator)
    features[:, :2] += (nuisance_scale - 1) * torch.randn(image_count, 1, generator=generator)
    features[:, 0] += 2 * labels
    return features, labels


def create_problem(training_count, nuisance_scale=1.0):
    features, labels = sample_features(training_count, 0, nuisance_scale)
    return HeldOutProblem(LogisticRegression(features[None], labels, 2), *sample_features(2000, 1, nuisance_scale))


def test_penalty_is_high_for_isotropic_noise_and_low_for_correlated_noise():
    # The difference of the class means is optimal for the first, and a large penalty gives just that.
    assert choose_l2_penalty([create_problem(60)]).l2_penalty >= 1
    assert choose_l2_penalty([create_problem(200, nuisance_scale=20)]).l2_penalty <= 0.1


def test_temperature_calibrates_logits_that_a_high_penalty_has_shrunk():
    problem = create_problem(20)
    choice = choose_l2_penalty([problem])
    features, labels = sample_features(5000, 2)
    classifier = problem.regression.fit(choice.l2_penalty).divide_logits(choice.temperature)
    confidence, predictions = classifier.compute_logits(features).softmax(dim=1).max(dim=1)
    assert confidence.mean().item() == pytest.approx((predictions == labels).float().mean().item(), abs=0.03)


def test_a_class_without_training_images_is_no_evidence():
    features, labels = sample_features(40, 0)
    regression = LogisticRegression(features[None], labels, 3)
    assert choose_l2_penalty([HeldOutProblem(regression, features[:3], torch.tensor([0, 1, 2]))]).held_out_count == 2


def test_a_high_penalty_shrinks_toward_the_prior():
    features, labels = sample_features(40, 0)
    prior = LinearClassifier(torch.stack([-torch.eye(40)[0], torch.eye(40)[0]]), torch.tensor([1.0, -1.0]))
    classifier = LogisticRegression(features[None], labels, 2, prior=prior).fit(1000)
    torch.testing.assert_close(classifier.weight, prior.weight, atol=0.01, rtol=0)
