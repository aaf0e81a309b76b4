"""Knowledge distillation. The original's logits are computed once for each image and reused by every student."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.splits import Splits
from toolkit.evaluation.images import ImageSet
from toolkit.progress import ProgressCallback, ProgressUpdate
from toolkit.records.runs import RunRecord
from toolkit.records.sizes import Size
from toolkit.runtime.runner import Runner
from toolkit.runtime.scores import convert_to_logits
from toolkit.training.augmenter import Batch
from toolkit.training.evaluator import Evaluator
from toolkit.training.linear_probe import IMAGES_PER_CLASS
from toolkit.training.model_builder import build_initial_network
from toolkit.training.options import ExecutionContext
from toolkit.training.step import Loss, create_cross_entropy
from toolkit.training.trainer import Trainer
from toolkit.tuning.config import SearchConfig
from toolkit.tuning.fake_quantization import FakeQuantizeMode
from toolkit.tuning.second_teacher import ScoredCrops

TEACHER_WEIGHT = 0.3
TEMPERATURE = 2.0
MIN_PROBE_IMAGES = 1000
WARM_UP_STEPS = 3
TIMED_STEPS = 6


@dataclass(frozen=True)
class Teacher:
    """`splits` holds the training images. The teacher's predictions replace the labels at `unlabelled_indices`."""

    runner: Runner
    size: Size
    splits: Splits
    unlabelled_indices: np.ndarray


class Distiller:
    def __init__(self, teacher: Teacher, context: ExecutionContext) -> None:
        model = teacher.runner.model
        images = ImageSet.from_split(teacher.splits, TRAIN)
        scores = images.evaluate(
            lambda batch: convert_to_logits(teacher.runner.compute_scores(batch), model.score_type).astype(np.float16),
            model.preparation,
            teacher.size,
            teacher.runner.worker_count,
        )
        table = np.zeros((len(teacher.splits.labels), scores.shape[1]), np.float16)
        table[images.indices] = scores
        labels = teacher.splits.labels.copy()
        labels[teacher.unlabelled_indices] = model.get_predicted_classes(table[teacher.unlabelled_indices])
        self.splits = replace(teacher.splits, labels=labels)
        self.context = context
        self.logits = torch.from_numpy(table).to(context.device)

    def create_trainer(
        self, record: RunRecord, weights: dict[str, Tensor], crops: ScoredCrops | None = None
    ) -> Trainer:
        """With `crops`, whose recipe `record` must have, the student learns from both teachers."""
        loss = self._create_two_teacher_loss(crops) if crops else self._create_loss(record.recipe.label_smoothing)
        network = build_initial_network(self.splits, record, self.context, weights)
        trainer = Trainer(
            network, self.splits, record, self.context, loss=loss, epoch_period=crops.epochs if crops else None
        )
        if record.recipe.simulate_int8:
            trainer.train_step.forward_mode = FakeQuantizeMode()
        return trainer

    def run_linear_probe(self, record: RunRecord, weights: dict[str, Tensor]) -> tuple[nn.Module, float]:
        """The student with its classifier fitted to a subset of the training images, and its validation accuracy."""
        subset = replace(self.splits, limit=max(MIN_PROBE_IMAGES, IMAGES_PER_CLASS * len(record.classes)))
        network = build_initial_network(subset, record, self.context, weights)
        evaluator = Evaluator(network, record.preparation, self.context)
        return network, evaluator.measure_accuracy(ImageSet.from_split(subset, VALIDATION), record.main_size)

    def _create_loss(self, smoothing: float) -> Loss:
        hard_loss = create_cross_entropy(smoothing)

        def compute_loss(logits: Tensor, batch: Batch) -> Tensor:
            soft = _compute_soft_loss(logits, self.logits[batch.dataset_indices].float())
            return (1 - TEACHER_WEIGHT) * hard_loss(logits, batch) + TEACHER_WEIGHT * soft

        return compute_loss

    def _create_two_teacher_loss(self, crops: ScoredCrops) -> Loss:
        """The mean of both teachers' logits, with the original's scaled to the second teacher's standard deviation."""
        scale = _compute_mean_std(crops.logits) / _compute_mean_std(
            self.logits[self.splits.get_indices(TRAIN).tolist()].float()
        )

        def compute_loss(logits: Tensor, batch: Batch) -> Tensor:
            original_logits = scale * self.logits[batch.dataset_indices].float()
            blended = original_logits.lerp(original_logits.roll(1, 0), batch.mixup[:, None])
            return _compute_soft_loss(logits, (crops.logits[batch.sample_ids] + blended) / 2)

        return compute_loss


def _compute_soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    targets = (teacher_logits / TEMPERATURE).softmax(dim=1)
    return nn.functional.cross_entropy(logits / TEMPERATURE, targets, reduction="none") * TEMPERATURE**2


def _compute_mean_std(logits: Tensor) -> Tensor:
    return logits.std(dim=1).mean().clamp_min(1e-6)


def measure_epoch_duration(trainer: Trainer) -> float:
    """Seconds per epoch, from a few steps that change the weights. A validation image costs half a training one."""
    with closing(trainer.iterate_steps()) as steps:
        list(islice(steps, WARM_UP_STEPS))  # kernels are chosen, and a CUDA graph is captured, on first use
        trainer.require_finite()  # waits for the device
        first_step, start_seconds = trainer.step, trainer.seconds
        list(islice(steps, TIMED_STEPS))
    wait_start = time.perf_counter()
    trainer.require_finite()
    seconds = trainer.seconds - start_seconds + time.perf_counter() - wait_start
    validation_ratio = len(trainer.validation_images) / len(trainer.sampler.train_indices) / 2
    return seconds / (trainer.step - first_step) * trainer.sampler.steps_per_epoch * (1.05 + validation_ratio)


def get_best_validation_accuracy(trainer: Trainer) -> float:
    return max(epoch.validation_accuracy or 0 for epoch in trainer.history)


def train_with_early_stopping(
    trainer: Trainer,
    target_accuracy: float,
    config: SearchConfig,
    task: str,
    progress: ProgressCallback,
    *,
    seconds: float,
) -> bool:
    """Returns False if training stopped early because validation accuracy was far below `target_accuracy`.

    If training is too slow to finish in `seconds`, it skips ahead to the last epochs of the learning rate schedule.
    """
    step_count, start_time = trainer.sampler.step_count, time.monotonic()
    min_accuracy = 1 - config.early_stopping_error_ratio * (1 - target_accuracy) - config.early_stopping_error_margin
    try:
        for finished_epoch in trainer.iterate_steps():
            progress(ProgressUpdate(task, trainer.step, step_count))
            can_stop = config.early_stopping_fraction * step_count <= trainer.step < step_count
            is_check_due = finished_epoch and can_stop and len(trainer.history) > 1
            if is_check_due and get_best_validation_accuracy(trainer) < min_accuracy:
                return False
            if finished_epoch:
                elapsed_seconds = time.monotonic() - start_time
                affordable_epochs = max(1, int((seconds / elapsed_seconds - 1) * len(trainer.history)))
                trainer.step = max(trainer.step, step_count - affordable_epochs * trainer.sampler.steps_per_epoch)
    finally:
        progress(ProgressUpdate(task, step_count, step_count))
    return True
