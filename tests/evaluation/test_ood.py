import numpy as np
import pytest

from toolkit.evaluation import ood
from toolkit.evaluation.neighbors import find_nearest_neighbors, normalize_rows
from toolkit.evaluation.ood import calibrate_scorer, compute_auroc, fit_metric, fit_metrics

MEANS = 6 * np.eye(3, 20) + 3


def draw_samples(generator, count):
    labels = np.arange(count) % 3
    features = MEANS[labels] + generator.normal(size=(count, 20)) * np.linspace(0.2, 1, 20)
    return (features, features[:, :10]), features[:, :3], labels


def test_distance_is_mahalanobis_with_shrinkage():
    generator = np.random.default_rng(0)
    (features, _), _, labels = draw_samples(generator, 600)
    vectors = normalize_rows(features)
    means = np.stack([vectors[labels == label].mean(axis=0) for label in range(3)])
    covariance = np.cov((vectors - means[labels]).T, bias=True)
    precision = np.linalg.inv(covariance + ood.SHRINKAGE * np.trace(covariance) / 20 * np.eye(20))
    queries = generator.normal(3, 2, (30, 20))
    differences = normalize_rows(queries)[:, None] - means
    expected = np.einsum("qcf,fg,qcg->qc", differences, precision, differences).min(axis=1)
    ratios = fit_metric(features, labels, 20).compute_distances(queries) / expected
    np.testing.assert_allclose(ratios, ratios[0], 1e-3)


@pytest.mark.parametrize(("image_count", "expected_rate"), [(9, 0.1), (59, 0.05), (70, 3 / 71)])
def test_false_rejection_rate_holds_on_new_images(image_count, expected_rate):
    generator = np.random.default_rng(0)
    features, _, labels = draw_samples(generator, 90)
    metrics = fit_metrics(features, labels)
    scorers = [calibrate_scorer(metrics, *draw_samples(generator, image_count)[:2]) for _ in range(300)]
    assert scorers[0].false_rejection_rate == pytest.approx(expected_rate)
    new_samples = draw_samples(generator, 2000)[:2]
    rate = np.mean([scorer.compute_scores(*new_samples) > 0 for scorer in scorers])
    assert rate == pytest.approx(expected_rate, rel=0.5 if image_count < 20 else 0.2)


def test_score_rises_with_each_signal_alone():
    generator = np.random.default_rng(0)
    features, logits, labels = draw_samples(generator, 300)
    scorer = calibrate_scorer(fit_metrics(features, labels), *draw_samples(generator, 300)[:2])
    pooled, embeddings = features
    assert (scorer.compute_scores((pooled[:, ::-1], embeddings), logits) > 0).all()
    assert (scorer.compute_scores((pooled, embeddings[:, ::-1]), logits) > 0).all()
    assert (scorer.compute_scores(features, 0 * logits) > 0).mean() > 0.9


def test_constant_features_give_finite_scores():
    features = np.zeros((10, 4))
    scorer = calibrate_scorer(fit_metrics([features[:2]] * 2, np.arange(2)), [features] * 2, features)
    assert scorer.compute_scores([features] * 2, features).tolist() == [0] * 10


def test_auroc_counts_ties_as_half():
    assert compute_auroc(np.array([3, 1, 2, 4]), np.array([5, 2])) == (4 + 1.5) / 8


def test_nearest_neighbors_exclude_query_and_ignore_length():
    embeddings = np.array([[1, 0], [9, 1], [0.1, 0.1], [0, 1], [1, 0.01]])
    indices, similarities = find_nearest_neighbors(embeddings, np.array([0, 4]), np.arange(4), 2)
    assert indices.tolist() == [[1, 2], [0, 1]]
    assert similarities[0] == pytest.approx([9 / 82**0.5, 0.5**0.5])
