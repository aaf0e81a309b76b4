"""The scheduler, against a fake clock and simulated learning curves."""

import math
from dataclasses import dataclass, replace

import pytest

from toolkit.tuning.budget import TimeBudget
from toolkit.tuning.config import DEFAULT_CONFIG
from toolkit.tuning.search import StudentSearch, TrialCost
from toolkit.tuning.trials import Trial, TrialResult, TrialStatus

BASE_EPOCHS = 8
COST = TrialCost(epoch_seconds=1.0, evaluation_seconds=2.0)


@dataclass(frozen=True)
class FakeStudent:
    latency_ms: float
    accuracy_gap: float | None  # after BASE_EPOCHS; None if training diverges
    probe_accuracy: float | None = None
    size: int = 32
    pretrained: bool = True
    gain_per_doubling: float = 0.01
    network: str = "network"
    qat_epochs: int = 0  # needed after its first round
    diverges_when_timed: bool = False


class FakeExecutor:
    def __init__(self, students, total_seconds, config=DEFAULT_CONFIG):
        self.now = 0.0
        self.best_latency_ms = 100.0
        self.trained_epochs = {}  # by student, in order of first training
        self.students = {Trial(s.network, s.size, s.latency_ms, BASE_EPOCHS, s.pretrained): s for s in students}
        budget = TimeBudget(total_seconds, clock=lambda: self.now)
        self.search = StudentSearch(list(self.students), self, budget, config)

    @property
    def statuses(self):
        return [trial.status for trial in self.students]

    def get_best_latency_ms(self):
        return self.best_latency_ms

    def run_linear_probe(self, trial):
        return self.students[trial].probe_accuracy

    def measure_cost(self, trial):
        if not self.students[trial].diverges_when_timed:
            return COST
        trial.status = TrialStatus.ERROR
        return COST._replace(epoch_seconds=math.inf)

    def train_and_evaluate(self, trial, epochs):
        student = self.students[trial]
        self.now += epochs * COST.epoch_seconds + COST.evaluation_seconds
        total_epochs = self.trained_epochs[student] = self.trained_epochs.get(student, 0) + epochs
        if student.accuracy_gap is None:
            return TrialResult(TrialStatus.ERROR, "diverged", epochs=epochs)
        if student.qat_epochs and total_epochs == epochs:
            return TrialResult(TrialStatus.PASSED_IN_FP32_ONLY, "fp32 only", 0, student.qat_epochs, epochs)
        gap = student.accuracy_gap - student.gain_per_doubling * math.log2(total_epochs / BASE_EPOCHS)
        if gap > 0:
            return TrialResult(TrialStatus.REJECTED, "rejected", gap, epochs=epochs)
        self.best_latency_ms = min(self.best_latency_ms, student.latency_ms)
        return TrialResult(TrialStatus.PASSED, "accepted", gap, epochs=epochs)


class SharedWeightsExecutor(FakeExecutor):
    """Also evaluates the larger sizes of the trained network, which score half a point below their own training."""

    def train_and_evaluate(self, trial, epochs):
        for other, student in self.students.items():
            if other.network == trial.network and other.pixel_count > trial.pixel_count:
                other.record_shared_result(TrialResult(TrialStatus.REJECTED, "", student.accuracy_gap + 0.005))
        return super().train_and_evaluate(trial, epochs)


def run_search(students, total_seconds, config=DEFAULT_CONFIG, executor_class=FakeExecutor):
    executor = executor_class(students, total_seconds, config)
    executor.search.find_fastest()
    executor.search.skip_pending()
    assert executor.now <= total_seconds
    return executor


@pytest.mark.parametrize("first_passing_index", range(15))
def test_bisection_finds_the_fastest_passing_student_in_four_trials(first_passing_index):
    students = [FakeStudent(1.2**index, 0 if index >= first_passing_index else 0.1) for index in range(15)]
    executor = run_search(students, 1000)
    assert executor.best_latency_ms == students[first_passing_index].latency_ms
    assert len(executor.trained_epochs) <= 4
    for student, status in zip(students, executor.statuses, strict=True):
        if student in executor.trained_epochs:
            assert status is (TrialStatus.REJECTED if student.accuracy_gap else TrialStatus.PASSED)
        else:
            assert status is (TrialStatus.PRUNED_BY_FAILURE if student.accuracy_gap else TrialStatus.PRUNED_BY_LATENCY)


@pytest.mark.parametrize(("total_seconds", "expected_ms"), [(22, 5), (32, 3), (1000, 2)])
def test_a_larger_budget_retrains_small_gaps_and_finds_faster_students(total_seconds, expected_ms):
    students = [FakeStudent(ms, gap) for ms, gap in [(1, 0.1), (2, 0.015), (3, 0.008), (4, 0), (5, 0)]]
    assert run_search(students, total_seconds).best_latency_ms == expected_ms


@pytest.mark.parametrize("limit", [{"max_retrain_accuracy_gap": 0.01}, {"max_total_epoch_multiplier": 2}])
def test_config_limits_retraining(limit):
    students = [FakeStudent(2, 0.015), FakeStudent(3, 0)]
    assert run_search(students, 1000).best_latency_ms == 2
    assert run_search(students, 1000, replace(DEFAULT_CONFIG, **limit)).best_latency_ms == 3


@pytest.mark.parametrize(("gap", "pretrained", "expected_ms"), [(0.015, False, 2), (0.015, True, 3), (0.024, False, 3)])
def test_a_from_scratch_student_is_retrained_first_if_its_gap_can_close(gap, pretrained, expected_ms):
    students = [FakeStudent(1, 0.1), FakeStudent(2, gap, pretrained=pretrained), FakeStudent(3, 0)]
    assert run_search(students, 38).best_latency_ms == expected_ms


def test_a_plateaued_student_is_not_retrained_before_a_slower_one():
    students = [
        FakeStudent(1, 0.1),
        FakeStudent(2, 0.005, pretrained=False, gain_per_doubling=0.001),
        FakeStudent(3, 0),
    ]
    assert run_search(students, 38).best_latency_ms == 3


def test_a_budget_for_one_round_trains_a_slower_student():
    assert run_search([FakeStudent(ms, 0) for ms in range(1, 7)], 11).best_latency_ms == 5


def test_the_network_with_the_best_probe_is_trained_first_at_its_median_size():
    best_network = [FakeStudent(ms, 0, 0.9 + ms / 1000, network="best") for ms in range(1, 7)]
    slow_network = [FakeStudent(ms + 0.5, 0, 0.9, network="slow") for ms in range(4, 9)]
    assert run_search(best_network + slow_network, 11).best_latency_ms == 3


def test_the_last_round_after_a_rejection_trains_the_slowest_student():
    weak = [FakeStudent(ms, 0.1, 0.9, network="weak") for ms in range(1, 9)]
    assert run_search([*weak, FakeStudent(9, 0, network="strong")], 22).best_latency_ms == 9


@pytest.mark.parametrize(("total_seconds", "expected_ms"), [(22, 7), (1000, 6)])
def test_another_network_is_trained_before_sizes_that_failed_with_shared_weights(total_seconds, expected_ms):
    weak = [FakeStudent(ms, 0.05 if ms < 6 else 0, size=32 * ms, network="weak") for ms in range(1, 7)]
    strong = FakeStudent(7, 0, size=192, network="strong")
    assert (
        run_search([*weak, strong], total_seconds, executor_class=SharedWeightsExecutor).best_latency_ms == expected_ms
    )


@pytest.mark.parametrize(("total_seconds", "expected_epochs"), [(12, 8), (14, 9), (1000, 9)])
def test_quantization_aware_training_runs_next_if_the_budget_allows(total_seconds, expected_epochs):
    students = [FakeStudent(2, 0, qat_epochs=1)]
    if total_seconds > 100:
        students.append(FakeStudent(3, 0))
    assert run_search(students, total_seconds).trained_epochs == {students[0]: expected_epochs}


def test_search_ends_when_no_student_can_be_fastest():
    assert run_search([FakeStudent(1, 0.2), FakeStudent(2, 0.2), FakeStudent(97, 0)], 10_000).now <= 20


def test_a_diverged_student_prunes_no_other():
    executor = run_search([FakeStudent(1, 0), FakeStudent(2, None), FakeStudent(3, 0)], 1000)
    assert executor.statuses == [TrialStatus.PASSED, TrialStatus.ERROR, TrialStatus.PRUNED_BY_LATENCY]


@pytest.mark.parametrize("diverging_count", [1, 2])
def test_slower_students_are_trained_after_one_diverges_while_it_is_timed(diverging_count):
    students = [FakeStudent(ms, 0, diverges_when_timed=ms <= diverging_count) for ms in (1, 2, 3)]
    statuses = run_search(students, 1000).statuses
    assert statuses[: diverging_count + 1] == [*[TrialStatus.ERROR] * diverging_count, TrialStatus.PASSED]


def test_linear_probe_prunes_students_below_a_faster_one_or_far_below_the_best():
    students = [FakeStudent(1, 0, 0.5), FakeStudent(2, 0.1, 0.9), FakeStudent(3, 0, 0.85), FakeStudent(4, 0, 0.92)]
    pruned = TrialStatus.PRUNED_BY_PROBE
    assert run_search(students, 1000).statuses == [pruned, TrialStatus.REJECTED, pruned, TrialStatus.PASSED]


def test_an_exhausted_budget_is_reported():
    (trial,) = run_search([FakeStudent(1, 0)], 2.5).students
    assert trial.describe() == "not trained: no time left"


def test_reserved_time_is_not_available_to_students():
    clock = iter([100.0, 115.0])
    assert TimeBudget(60, get_reserved_seconds=lambda: 10, clock=clock.__next__).remaining_seconds == 35


def test_a_latency_limit_trains_the_slowest_students_within_it():
    executor = FakeExecutor([FakeStudent(ms, 0) for ms in range(1, 7)], 1000)
    executor.search.find_most_accurate(5.5)
    assert [student.latency_ms for student in executor.trained_epochs] == [5, 4, 3]
    assert executor.statuses[:2] == [TrialStatus.OVER_TRIAL_LIMIT] * 2
    assert executor.statuses[-1] is TrialStatus.OVER_LATENCY_LIMIT


def test_a_rejection_at_a_small_size_does_not_prune_a_faster_student_at_a_large_size():
    small = [FakeStudent(ms, 0.2, size=96) for ms in (1, 3, 4, 5)]
    executor = run_search([*small, FakeStudent(2, 0, size=224)], 10_000)
    assert executor.best_latency_ms == 2
    assert not executor.trained_epochs.keys() & set(small[1:])
