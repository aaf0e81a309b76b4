import gc

import pytest

from toolkit.evaluation.timing import TimingTask, summarize_latency, time_tasks


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def create_call(self, get_duration):
        def call(_=None):
            self.now += get_duration()

        return call


def test_warm_up_setup_and_garbage_collection_are_not_timed():
    clock = FakeClock()
    call_indices = iter(range(10**6))

    def get_duration():
        assert not gc.isenabled()
        return 0.001 + 0.05 * 0.5 ** next(call_indices)

    task = TimingTask(clock.create_call(get_duration), setup=clock.create_call(lambda: 0.002))
    time_tasks([task], clock=clock)
    assert max(map(max, task.rounds)) == pytest.approx(1, rel=0.01)
    assert gc.isenabled()


def test_drift_affects_all_tasks_equally():
    clock = FakeClock()
    tasks = [TimingTask(clock.create_call(lambda base=base: base * (1 + clock.now / 4))) for base in (0.001, 0.002)]
    time_tasks(tasks, clock=clock)
    first, second = (summarize_latency(task.rounds) for task in tasks)
    assert second.p50 / first.p50 == pytest.approx(2, rel=0.03)
    assert first.noisy


@pytest.mark.parametrize(
    ("seconds", "has_p90", "has_p99"), [(0.001, True, True), (0.05, True, False), (1.0, False, False)]
)
def test_percentile_requires_a_minimum_sample_count(seconds, has_p90, has_p99):
    clock = FakeClock()
    task = TimingTask(clock.create_call(lambda: seconds))
    time_tasks([task], clock=clock)
    latency = summarize_latency(task.rounds)
    assert (latency.p90 is not None, latency.p99 is not None, latency.noisy) == (has_p90, has_p99, False)


def test_interval_depends_on_round_medians_and_not_on_sample_count():
    lower, upper = summarize_latency([[1 + index / 10] * 1000 for index in range(10)]).interval
    assert (lower, upper) == pytest.approx((1.1, 1.8))


def test_failing_task_does_not_stop_other_tasks():
    clock = FakeClock()
    tasks = [TimingTask(lambda _: 1 / 0), TimingTask(clock.create_call(lambda: 0.01))]
    time_tasks(tasks, clock=clock)
    assert isinstance(tasks[0].error, ZeroDivisionError)
    assert tasks[1].rounds
