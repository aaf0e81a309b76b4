from dataclasses import replace

import pytest
from support import build_trainer, plan_run

from toolkit.progress import ignore_progress
from toolkit.tuning.config import DEFAULT_CONFIG
from toolkit.tuning.distillation import train_with_early_stopping


@pytest.mark.parametrize(
    ("target_accuracy", "changes", "expected_epochs"),
    [
        (1.0, {}, 2),
        (1.0, {"early_stopping_fraction": 0.7}, 4),
        (1.0, {"early_stopping_fraction": 0.1}, 2),  # one epoch is never enough evidence
        (1.0, {"early_stopping_fraction": 0.9}, 5),  # the last epoch is never discarded
        (1.0, {"early_stopping_error_margin": 1.0}, 5),
        (0.36, {}, 5),  # 1.5 times the target's error rate, plus the margin, exceeds 1
    ],
)
def test_training_stops_early_only_far_below_the_target(target_accuracy, changes, expected_epochs):
    """On 48 training images, validation accuracy stays below 95%."""
    record, splits = plan_run("spp", limit=48, epochs=5, sizes=(16,))
    trainer = build_trainer(record, splits)
    config = replace(DEFAULT_CONFIG, **changes)
    is_complete = train_with_early_stopping(trainer, target_accuracy, config, "Training", ignore_progress, seconds=1e6)
    assert (len(trainer.history), is_complete) == (expected_epochs, expected_epochs == 5)


def test_training_without_time_skips_to_the_last_epoch_of_its_schedule():
    record, splits = plan_run("spp", limit=48, epochs=5, sizes=(16,))
    shortened, complete = build_trainer(record, splits), build_trainer(record, splits)
    assert train_with_early_stopping(shortened, 0, DEFAULT_CONFIG, "Training", ignore_progress, seconds=0)
    list(complete.iterate_steps())
    assert [epoch.lr for epoch in shortened.history] == [complete.history[0].lr, complete.history[-1].lr]
