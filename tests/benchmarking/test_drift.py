"""Latency verdicts between processes, on a simulated machine with a fake clock."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import toolkit
from toolkit.benchmarking.row_measurement import RowMeasurement
from toolkit.evaluation.timing import TimingTask, time_tasks
from toolkit.records.bench_results import BenchResult, BenchRow, Environment

TIME_SLICE_SECONDS = 0.004
process_ids = count()


def simulate_bench(model_ms, slowdown=lambda now: 1.0, reference_slowdown=None, *, is_preempted=False):
    """The result of a process whose calls take `slowdown(now)` times as long as on an idle machine, with 2% noise.

    With `is_preempted`, the process waits for one time slice after each that it uses.
    """
    rng = np.random.default_rng(0)
    now = 0.0
    cpu_seconds = 0.0

    def advance_clock(milliseconds, factor):
        nonlocal now, cpu_seconds
        seconds = milliseconds / 1e3 * factor(now) * rng.lognormal(0, 0.02)
        slice_count = (cpu_seconds + seconds) // TIME_SLICE_SECONDS - cpu_seconds // TIME_SLICE_SECONDS
        cpu_seconds += seconds
        now += seconds + (slice_count * TIME_SLICE_SECONDS if is_preempted else 0)

    task = TimingTask(
        lambda _: advance_clock(model_ms, slowdown),
        reference=lambda: advance_clock(0.3, reference_slowdown or slowdown),
    )
    time_tasks([task], clock=lambda: now)
    measurement = RowMeasurement(BenchRow("model", "fp32", "cpu", 28, 28, 28, 1, 1), None, None, tasks={"p50_ms": task})
    measurement.record_latency()
    environment = Environment("processor", (), 1, None, "system", {})
    return BenchResult(str(next(process_ids)), environment, (measurement.row,), reference_workload="simulated")


def get_verdict(old, new):
    (change,) = toolkit.compare(old, new)
    return "; ".join((*change.regressions, *change.inconclusive, *change.remarks)) or "same"


@pytest.mark.parametrize(
    ("model_ms", "machine_factor", "expected"),
    [
        (1.0, 1.0, "same"),
        (1.0, 1.15, "same"),
        (1.0, 1 / 1.15, "same"),
        (1.2, 1.0, "slower"),
        (1.2, 1 / 1.2, "slower"),
        (0.8, 1.2, "faster"),
        (0.93, 1.15, "no slower"),
        (1.0, 2.0, "the machine changed too much"),
        (1.2, 0.5, "the machine changed too much"),
        (5.0, 2.0, "slower"),
    ],
)
def test_verdict_uses_the_latency_ratio_to_the_reference(model_ms, machine_factor, expected):
    old, new = simulate_bench(1.0), simulate_bench(model_ms, lambda now: machine_factor)
    assert get_verdict(old, new) == expected
    (change,) = toolkit.compare(old, new)
    assert (change.slowdown, change.machine_slowdown) == pytest.approx((model_ms - 1, machine_factor - 1), abs=0.02)


@pytest.mark.parametrize(("model_ms", "expected"), [(1.0, "same"), (1.2, "slower")])
def test_a_load_that_switches_during_a_process_cancels(model_ms, expected):
    new = simulate_bench(model_ms, lambda now: 1.6 if now % 1 < 0.4 else 1.0)
    assert get_verdict(simulate_bench(1.0), new) == expected


@pytest.mark.parametrize(("model_factor", "reference_factor"), [(1.3, 1.18), (1.18, 1.3), (1.2, 3.0), (3.0, 2.0)])
def test_unequal_sensitivity_to_load_is_not_a_regression(model_factor, reference_factor):
    idle, loaded = simulate_bench(1.0), simulate_bench(1.0, lambda now: model_factor, lambda now: reference_factor)
    assert toolkit.compare(idle, loaded).regressed == toolkit.compare(loaded, idle).regressed == 0


@pytest.mark.parametrize("model_ms", [0.05, 1, 8, 200])
def test_preemption_slows_the_reference_as_it_slows_the_model(model_ms):
    (change,) = toolkit.compare(simulate_bench(model_ms), simulate_bench(model_ms, is_preempted=True))
    assert abs(change.slowdown) < 0.1
    assert not change.regressions


def test_cache_eviction_by_preemption_is_not_a_regression():
    preempted = simulate_bench(1.0, lambda now: 1.4, lambda now: 1.1, is_preempted=True)
    assert get_verdict(simulate_bench(1.0), preempted) == "the machine changed too much"


def test_verdict_uses_raw_latencies_without_comparable_references():
    old, new = simulate_bench(1.0), simulate_bench(1.0, lambda now: 1.15)
    assert get_verdict(replace(old, rows=(replace(old.rows[0], reference_rounds_ms=None),)), new) == "slower"
    assert get_verdict(replace(old, reference_workload="another runtime"), new) == "slower"
