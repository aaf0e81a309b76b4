"""Run trials for the search: linear probes, distillation, export and evaluation."""

import hashlib
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN, UNUSED
from toolkit.data.splits import sample_stratified
from toolkit.errors import ExportError
from toolkit.models.sources import build_network
from toolkit.models.weights import serialize_tensors
from toolkit.progress import LogMessage
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY
from toolkit.records.runs import Run
from toolkit.runtime.model import Model
from toolkit.training.calibration import calibrate_last_layer
from toolkit.training.devices import choose_device
from toolkit.training.distributed import SINGLE_PROCESS_GROUP
from toolkit.training.options import ExecutionContext
from toolkit.training.trainer import DivergedError, Trainer
from toolkit.tuning.budget import TimeBudget
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.candidates import Candidate
from toolkit.tuning.distillation import (
    Distiller,
    Teacher,
    get_best_validation_accuracy,
    measure_epoch_duration,
    train_with_early_stopping,
)
from toolkit.tuning.networks import ExportedNetwork, add_lower_precisions, export_fp32
from toolkit.tuning.planning import StudentModel, TrialPlanner
from toolkit.tuning.search import TrialCost
from toolkit.tuning.trials import Trial, TrialResult, TrialStatus
from toolkit.tuning.unlabelled import SemiSupervisedSplits

RETRAIN_LR_MULTIPLIER = 0.5
QAT_LR_MULTIPLIER = 0.1


class TrialRunner:
    """The `TrialExecutor` of `tune`. `parent` is the run being tuned, if any."""

    def __init__(
        self,
        pool: CandidatePool,
        data: SemiSupervisedSplits,
        parent: Run | None,
        temporary_directory: Path,
        budget: TimeBudget,
    ) -> None:
        self.pool = pool
        self.temporary_directory = temporary_directory
        self.budget = budget
        self.distiller = self._create_distiller(data)
        self.planner = TrialPlanner(pool, parent, self.distiller, temporary_directory, budget)
        self._students: dict[Trial, StudentModel] = {}
        # Latencies of trained candidates, scaled to the machine's speed when the untrained students were timed.
        self._normalized_ms: dict[Candidate, float] = {}

    def create_trials(self) -> list[Trial]:
        self._students = self.planner.create_trials()
        return list(self._students)

    def _create_distiller(self, data: SemiSupervisedSplits) -> Distiller:
        """Score the training images with the original's fastest file that retains DEFAULT_KEEP_ACCURACY.

        Where that is too slow for all of them, students train on a stratified sample.
        """
        pool, baseline = self.pool, self.pool.baseline
        models = baseline.network.models if pool.options.keep >= DEFAULT_KEEP_ACCURACY else [baseline.model]
        variants = pool.create_candidates(baseline.network, models, baseline.size)
        variants = [variant for variant in variants if variant.model.precision in variant.backend.precisions]
        pool.measure_latencies(variants)
        fastest = min([baseline, *variants], key=lambda candidate: candidate.p50)

        image_seconds = pool.estimate_seconds(1) * fastest.p50 / baseline.p50
        affordable_count = int(pool.config.scoring_fraction * self.budget.remaining_seconds / image_seconds)
        splits, indices = data.splits, data.splits.get_indices(TRAIN)
        sample = sample_stratified(indices, splits.labels, max(pool.config.min_scored_images, affordable_count))
        if len(sample) < len(indices):
            pool.progress(
                LogMessage(f"The budget allows students {len(sample):,} of {len(indices):,} training images.")
            )
            assignment = np.where(splits.assignment == TRAIN, np.uint8(UNUSED), splits.assignment)
            assignment[sample] = TRAIN
            splits = replace(splits, assignment=assignment)
        teacher = Teacher(fastest.create_evaluation_runner(), fastest.size, splits, data.unlabelled_indices)
        return Distiller(teacher, ExecutionContext(choose_device(pool.options.device), SINGLE_PROCESS_GROUP))

    def get_best_latency_ms(self) -> float:
        return min(self._normalized_ms.get(candidate, candidate.p50) for candidate in self.pool.rank_candidates())

    def run_linear_probe(self, trial: Trial) -> float | None:
        student = self._students[trial]
        if not student.weights:
            return None
        network, accuracy = self.distiller.run_linear_probe(student.record, student.weights)
        student.weights = _copy_weights(network)  # including the fitted classifier
        return accuracy

    def measure_cost(self, trial: Trial) -> TrialCost:
        student = self._students[trial]
        if student.epoch_seconds is None and self.budget.remaining_seconds > student.evaluation_seconds:
            trainer = self._create_trainer(trial, epochs=1000)  # only its first steps run
            if student.weights:
                student.weights = _copy_weights(trainer.network)  # including the fitted classifier
            try:
                student.epoch_seconds = measure_epoch_duration(trainer)
            except DivergedError:
                student.epoch_seconds = math.inf
                trial.status = TrialStatus.ERROR
                trial.result = TrialResult(trial.status, "error: the loss became NaN while its first steps were timed")
        return TrialCost(student.epoch_seconds or math.inf, student.evaluation_seconds)

    def train_and_evaluate(self, trial: Trial, epochs: int) -> TrialResult:
        pool = self.pool
        target_accuracy = pool.objective.target_accuracy
        task = f"Quantization-aware training of {trial}" if trial.result.qat_epochs else f"Training {trial}"
        trainer = self._create_trainer(trial, epochs)
        overrun_seconds = pool.config.max_training_overrun_fraction * self.budget.total_seconds
        seconds = self.budget.remaining_seconds + overrun_seconds - self._students[trial].evaluation_seconds
        try:
            if train_with_early_stopping(trainer, target_accuracy, pool.config, task, pool.progress, seconds=seconds):
                result = self._export_and_evaluate(trial, trainer)
            else:
                accuracy = get_best_validation_accuracy(trainer)
                description = f"stopped early at validation {accuracy:.1%} (target {target_accuracy:.1%})"
                result = TrialResult(TrialStatus.STOPPED_EARLY, description)
        except (DivergedError, ExportError) as error:
            result = TrialResult(TrialStatus.ERROR, f"error: {error}")
        result = replace(result, epochs=len(trainer.history))
        pool.progress(LogMessage(f"{trial}, {trial.latency_ms:.3g} ms, {result.epochs} epoch(s): {result.description}"))
        return result

    def _create_trainer(self, trial: Trial, epochs: int) -> Trainer:
        student = self._students[trial]
        recipe = replace(student.record.recipe, epochs=epochs)
        lr_multiplier = RETRAIN_LR_MULTIPLIER if student.weight_epochs else 1
        if trial.result.qat_epochs:
            recipe = replace(recipe, simulate_int8=True, frozen_norm=True)
            lr_multiplier = QAT_LR_MULTIPLIER
        recipe = replace(recipe, lr=recipe.lr * lr_multiplier, adam_lr=recipe.adam_lr * lr_multiplier)
        return self.distiller.create_trainer(replace(student.record, recipe=recipe), student.weights, student.crops)

    def _export_and_evaluate(self, trial: Trial, trainer: Trainer) -> TrialResult:
        """All sizes of a pretrained network receive the new weights, and are evaluated with them."""
        total_epochs = self._students[trial].weight_epochs + len(trainer.history)
        sharing_trials = [t for t in self._students if t is trial or (trial.pretrained and t.network == trial.network)]
        if not trial.result.qat_epochs:
            weights = _copy_weights(trainer.network)
            for other in sharing_trials:
                self._students[other].weights = weights
                self._students[other].weight_epochs = total_epochs
        start_time = time.monotonic()
        network = self._export_network(trial.name, trainer, total_epochs)
        candidates = self._add_candidates(trial, network, network.models)
        result = self._create_result(trial, candidates)
        by_size = sorted(sharing_trials, key=lambda other: other.pixel_count)
        index = by_size.index(trial)
        for larger in by_size[index + 1 :]:
            if shared_result := self._evaluate_shared_weights(larger, network):
                larger.record_shared_result(shared_result)
        can_shrink = result.is_accepted and not self.pool.options.max_latency
        for smaller in reversed(by_size[:index] if can_shrink else []):
            shared_result = self._evaluate_shared_weights(smaller, network)
            if not (shared_result and shared_result.is_accepted):
                break  # its status is unchanged, because training at a smaller size recovers much of the drop
            smaller.record_shared_result(shared_result)
        for other in sharing_trials:
            self._students[other].evaluation_seconds = time.monotonic() - start_time
        return result

    def _evaluate_shared_weights(self, trial: Trial, network: ExportedNetwork) -> TrialResult | None:
        """Evaluate `network` in the fastest precision of `trial`. None if that cannot beat the best candidate."""
        if trial.latency_ms * self.pool.config.min_speedup >= self.get_best_latency_ms():
            return None
        precision = self._students[trial].untrained.model.precision
        candidates = self._add_candidates(trial, network, [m for m in network.models if m.precision == precision])
        return self._create_result(trial, candidates) if candidates else None

    def _create_result(self, trial: Trial, candidates: list[Candidate]) -> TrialResult:
        if not candidates:
            return TrialResult(TrialStatus.ERROR, "error: none of its exported files ran")
        objective, config = self.pool.objective, self.pool.config
        accepted = [candidate for candidate in candidates if objective.is_met_by(candidate)]
        best = objective.rank_candidates(accepted)[0] if accepted else min(candidates, key=lambda c: c.accuracy_gap)
        scores = f"{best.model.precision} validation {best.accuracy:.1%}, {objective.describe_bound(best)}"
        if not accepted:
            description = f"{scores}, {objective.get_rejection_reason(best)}"
            return TrialResult(TrialStatus.REJECTED, description, best.accuracy_gap)
        if (
            all(candidate.model.precision == "fp32" for candidate in accepted)
            and self._students[trial].untrained.model.precision == "int8"
            and self._normalized_ms[best] > config.qat_min_speedup * trial.latency_ms
        ):
            # Quantization-aware training does not run twice in a row.
            qat_epochs = 0 if trial.result.qat_epochs else max(1, round(config.qat_epoch_fraction * trial.base_epochs))
            return TrialResult(TrialStatus.PASSED_IN_FP32_ONLY, f"{scores}, accepted in fp32 only", 0.0, qat_epochs)
        return TrialResult(TrialStatus.PASSED, f"{scores}, accepted", best.accuracy_gap)

    def _add_candidates(self, trial: Trial, network: ExportedNetwork, models: list[Model]) -> list[Candidate]:
        untrained = self._students[trial].untrained
        added = self.pool.add_candidates(network, models, [trial.size], timing_references=[untrained])
        # `untrained` is the same network in its fastest precision, so a ratio below 1 is timing noise.
        self._normalized_ms |= {c: trial.latency_ms * max(1, c.p50 / untrained.p50) for c in added}
        return added

    def _export_network(self, name: str, trainer: Trainer, epochs: int) -> ExportedNetwork:
        pool = self.pool
        temperature = calibrate_last_layer(trainer)
        weights = serialize_tensors(trainer.network.state_dict())
        record = replace(
            trainer.record,
            weights_sha256=hashlib.sha256(weights).hexdigest(),
            recipe=replace(trainer.recipe, epochs=len(trainer.history)),
            seconds=trainer.seconds,
            temperature=temperature,
        )
        module = build_network(record.network)
        module.load_state_dict(trainer.network.state_dict())
        seen = pool.baseline.network.seen.merge_training_images(self.distiller.splits)
        output_directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        model = export_fp32(module, record, output_directory / "model.fp32.onnx")
        network = ExportedNetwork(name, [model], seen, record, weights, tuple(trainer.history), epochs)
        add_lower_precisions(network, pool.target.images.splits, record.main_size, pool.options, output_directory)
        return network


def _copy_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().cpu().clone() for name, value in network.state_dict().items()}
