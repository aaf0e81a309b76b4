"""The scheduler: which trial to train next, and for how many epochs.

Accuracy mostly rises with latency, so the search bisects the trials in order of latency. A small network on a large
input often beats a slower one on a small input, so a rejection never prunes a trial with more input pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from toolkit.tuning.budget import TimeBudget
from toolkit.tuning.config import SearchConfig
from toolkit.tuning.trials import Trial, TrialResult, TrialStatus

# An ERROR is no evidence about the accuracy of other trials.
PRUNING_STATUSES = (TrialStatus.REJECTED, TrialStatus.STOPPED_EARLY, TrialStatus.PASSED_IN_FP32_ONLY)


class TrialCost(NamedTuple):
    epoch_seconds: float
    evaluation_seconds: float  # to export, evaluate and time the trained network


class TrialExecutor(Protocol):
    def get_best_latency_ms(self) -> float:
        """The latency of the fastest accepted candidate so far."""

    def run_linear_probe(self, trial: Trial) -> float | None:
        """The validation accuracy of a linear classifier on frozen features. None without pretrained weights."""

    def measure_cost(self, trial: Trial) -> TrialCost:
        """The first call for `trial` times a few training steps. If they diverge, its status becomes ERROR.

        `epoch_seconds` is infinite if `trial` cannot be trained.
        """

    def train_and_evaluate(self, trial: Trial, epochs: int) -> TrialResult:
        """Training continues from the latest weights of `trial`. Updates the status of trials that share them."""


@dataclass
class StudentSearch:
    """Updates `trials` in place, so their state is valid after an interruption too."""

    trials: Sequence[Trial]
    executor: TrialExecutor
    budget: TimeBudget
    config: SearchConfig

    def find_fastest(self) -> None:
        """Train until no trial can become the fastest accepted candidate, or the budget is spent."""
        self._prune_by_linear_probe()
        while (
            self._retrain_first([trial for trial in self._list_retrainable() if self._can_reach_target(trial)])
            or self._train_next_pending()
            or self._retrain_first(self._list_retrainable())
        ):
            pass

    def find_most_accurate(self, max_latency_ms: float) -> None:
        """Train the slowest trials within `max_latency_ms`, which are likely to be the most accurate."""
        ordered = sorted(self.trials, key=lambda trial: -trial.latency_ms)
        within_limit = [trial for trial in ordered if trial.latency_ms <= max_latency_ms]
        for trial in ordered:
            if trial not in within_limit[: self.config.latency_trial_count]:
                trial.status = TrialStatus.OVER_TRIAL_LIMIT if trial in within_limit else TrialStatus.OVER_LATENCY_LIMIT
        for trial in within_limit[: self.config.latency_trial_count]:
            is_trained = self._train_within(trial, self.budget.remaining_seconds, 2 * trial.base_epochs)
            if not is_trained and trial.status is TrialStatus.PENDING:
                trial.status = TrialStatus.OUT_OF_TIME

    def skip_pending(self) -> None:
        """End the search: give each pending trial the reason why it was not trained."""
        for trial in self.trials:
            if trial.status is TrialStatus.PENDING:
                trial.status = self._get_pruning_status(trial) or TrialStatus.OUT_OF_TIME

    def _is_faster_than_best(self, trial: Trial) -> bool:
        return trial.latency_ms * self.config.min_speedup < self.executor.get_best_latency_ms()

    def _get_pruning_status(self, trial: Trial) -> TrialStatus | None:
        """Not stored until the search ends, because a rejected trial can still pass after retraining."""
        if not self._is_faster_than_best(trial):
            return TrialStatus.PRUNED_BY_LATENCY
        for other in self.trials:
            is_larger = other.latency_ms >= trial.latency_ms and other.pixel_count >= trial.pixel_count
            if other.result.status in PRUNING_STATUSES and is_larger and self._is_faster_than_best(other):
                return TrialStatus.PRUNED_BY_FAILURE
        return None

    def _list_ready(self) -> list[Trial]:
        """Pending trials by latency, except pruned ones and those for which a faster one has more input pixels."""
        pending = [t for t in self.trials if t.status is TrialStatus.PENDING and not self._get_pruning_status(t)]
        ready = [
            trial
            for trial in pending
            if not any(t.latency_ms < trial.latency_ms and t.pixel_count > trial.pixel_count for t in pending)
        ]
        return sorted(ready, key=lambda trial: trial.latency_ms)

    def _list_retrainable(self) -> list[Trial]:
        """Trials that missed the accuracy target narrowly and can still be the fastest, by increasing gap."""
        retrainable = [
            trial
            for trial in self.trials
            if trial.result.status is not TrialStatus.PASSED
            and trial.result.accuracy_gap is not None
            and trial.result.accuracy_gap < self.config.max_retrain_accuracy_gap
            and (
                trial.result.qat_epochs
                or trial.trained_epochs < self.config.max_total_epoch_multiplier * trial.base_epochs
            )
            and self._is_faster_than_best(trial)
        ]
        return sorted(retrainable, key=lambda trial: trial.result.accuracy_gap or 0)

    def _can_reach_target(self, trial: Trial) -> bool:
        """Extrapolate the learning curve of a trial without pretrained weights over the remaining budget."""
        if trial.result.qat_epochs or trial.pretrained:
            return bool(trial.result.qat_epochs)
        affordable_epochs = max(0, self.budget.remaining_seconds / self.executor.measure_cost(trial).epoch_seconds)
        extra_epochs = min(affordable_epochs, self.config.max_total_epoch_multiplier * trial.base_epochs)
        gain = min(self.config.max_gain_per_doubling, trial.gain_per_doubling)
        return (trial.result.accuracy_gap or 0) < gain * math.log2(1 + extra_epochs / trial.trained_epochs)

    def _prune_by_linear_probe(self) -> None:
        """Prune trials whose probe accuracy is below that of a faster trial, or far below the best."""
        deadline = self.budget.elapsed_seconds + self.config.probe_fraction * self.budget.remaining_seconds
        best_accuracy = 0.0
        for trial in self._list_ready():
            if self.budget.elapsed_seconds >= deadline:
                break
            trial.probe_accuracy = self.executor.run_linear_probe(trial)
            if trial.probe_accuracy is not None:
                if trial.probe_accuracy < best_accuracy - self.config.max_probe_gap_to_faster:
                    trial.status = TrialStatus.PRUNED_BY_PROBE
                best_accuracy = max(best_accuracy, trial.probe_accuracy)
        min_accuracy = best_accuracy - self.config.max_probe_gap_to_best
        for trial in self.trials:
            if trial.probe_accuracy is not None and trial.probe_accuracy < min_accuracy:
                trial.status = TrialStatus.PRUNED_BY_PROBE

    def _count_affordable_rounds(self, trial: Trial) -> float:
        cost = self.executor.measure_cost(trial)
        return self.budget.remaining_seconds / (trial.base_epochs * cost.epoch_seconds + cost.evaluation_seconds)

    def _train_next_pending(self) -> bool:
        """Run one step of the bisection. Returns whether a trial was trained or has diverged."""
        ready = self._list_ready()
        if not ready:
            return False
        index = (len(ready) - 1) // 2
        round_count: float = self._count_affordable_rounds(ready[index])
        if ready[index].status is TrialStatus.ERROR:
            return True
        is_last_round = round_count < 2
        if is_last_round:  # prefer a likely pass
            index = 2 * len(ready) // 3
        if is_last_round and any(trial.result.status in PRUNING_STATUSES for trial in self.trials):
            index = len(ready) - 1
        elif probed := [trial for trial in ready[: index + 1] if trial.probe_accuracy is not None]:
            # The network with the best probe, at its median size: its weights are also evaluated at larger sizes.
            network = max(probed, key=lambda trial: trial.probe_accuracy or 0).network
            indices = [i for i, trial in enumerate(ready) if trial.network == network]
            index = min(index, indices[(len(indices) - 1) // 2])
        for trial in reversed(ready[: index + 1]):  # a faster trial also trains faster
            round_count = max(1, min(int(self._count_affordable_rounds(trial)), len(ready).bit_length()))
            if self._train_within(trial, self.budget.remaining_seconds / round_count, trial.base_epochs):
                return True
            if trial.status is TrialStatus.ERROR:
                return True
        return False

    def _retrain_first(self, trials: list[Trial]) -> bool:
        """Retrain the first of `trials` that the budget allows. Returns whether there was one."""
        for trial in trials:
            max_epochs = trial.result.qat_epochs or max(trial.trained_epochs, trial.base_epochs)
            if self._train_within(trial, self.budget.remaining_seconds, max_epochs):
                return True
        return False

    def _train_within(self, trial: Trial, seconds: float, max_epochs: int) -> bool:
        """Train for up to `max_epochs`. Returns False, without training, if `seconds` allow too few epochs."""
        cost = self.executor.measure_cost(trial)
        epochs = min(max_epochs, int((seconds - cost.evaluation_seconds) / cost.epoch_seconds))
        if epochs < max(1, min(max_epochs, trial.base_epochs / 8)):
            return False
        if not trial.trained_epochs:
            trial.status = TrialStatus.RUNNING
        result = self.executor.train_and_evaluate(trial, epochs)
        if trial.trained_epochs and trial.result.accuracy_gap is not None and result.accuracy_gap is not None:
            doublings = math.log2(1 + result.epochs / trial.trained_epochs)
            trial.gain_per_doubling = (trial.result.accuracy_gap - result.accuracy_gap) / doublings
        trial.result = result
        trial.status = result.status
        trial.trained_epochs += result.epochs
        return True
