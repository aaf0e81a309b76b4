"""Importance sampling oversamples misclassified images, and its loss weights remove the resulting bias."""

import numpy as np
import pytest
import torch
from support import build_trainer, plan_run

from toolkit.training.distributed import SINGLE_PROCESS_GROUP
from toolkit.training.importance import ImportanceSampler
from toolkit.training.sampler import DATASET_INDEX

TRAIN_INDICES = np.arange(1000)


def create_sampler_with_errors(is_misclassified):
    sampler = ImportanceSampler(len(TRAIN_INDICES), 0.1, torch.device("cpu"), SINGLE_PROCESS_GROUP)
    logits = torch.tensor([9.0, 0.0]).repeat(len(TRAIN_INDICES), 1)
    sampler.record_errors(torch.from_numpy(TRAIN_INDICES), logits, torch.from_numpy(is_misclassified).long())
    sampler.end_epoch()
    return sampler


def test_the_first_epoch_draws_every_image_once():
    sampler = ImportanceSampler(1000, 0.1, torch.device("cpu"), SINGLE_PROCESS_GROUP)
    indices, weights = sampler.draw_indices(TRAIN_INDICES, np.ones(1000), np.random.default_rng(0))
    assert indices.tolist() == TRAIN_INDICES.tolist()
    assert weights == pytest.approx(1)


def test_misclassified_images_are_oversampled_ninefold_and_downweighted():
    indices, weights = create_sampler_with_errors(TRAIN_INDICES < 100).draw_indices(
        TRAIN_INDICES, np.ones(1000), np.random.default_rng(0)
    )
    assert np.count_nonzero(indices < 100) == pytest.approx(500, abs=1)
    assert weights[indices < 100].sum() == pytest.approx(100, abs=1)


def test_classes_stay_balanced_by_weight():
    class_weights = np.where(TRAIN_INDICES < 200, 4.0, 1.0)
    indices, weights = create_sampler_with_errors(TRAIN_INDICES < 100).draw_indices(
        TRAIN_INDICES, class_weights, np.random.default_rng(0)
    )
    assert weights[indices < 200].sum() == pytest.approx(500, abs=5)


def test_unsampled_image_keeps_its_error_probability():
    sampler = create_sampler_with_errors(TRAIN_INDICES < 100)
    sampler.end_epoch()
    assert sampler.error_probabilities.round().sum() == 100


def test_resume_within_epoch_samples_same_images():
    record, splits = plan_run(limit=320, batch_size=32, epochs=4, sizes=(28,))
    uninterrupted, resumed = build_trainer(record, splits), build_trainer(record, splits)
    for _ in uninterrupted.iterate_steps():
        if uninterrupted.step == 25:
            resumed.load_state_dict({name: value.clone() for name, value in uninterrupted.state_dict().items()})
    list(resumed.iterate_steps())
    assert all(map(torch.equal, uninterrupted.network.parameters(), resumed.network.parameters()))
    last_epoch = uninterrupted.sampler.plan_epoch(3).table[..., DATASET_INDEX]
    assert len(np.unique(last_epoch)) < last_epoch.size == 320
