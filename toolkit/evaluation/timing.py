"""Latency measurement: warm up to a steady state, then interleave rounds so that drift affects all tasks equally."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from toolkit.evaluation.concurrency import time_concurrent_calls
from toolkit.evaluation.intervals import compute_median_interval, compute_p90_bound
from toolkit.progress import ProgressCallback, ProgressUpdate, ignore_progress

Clock = Callable[[], float]

MAX_ROUND_COUNT = 40
MIN_ROUND_COUNT = 6  # the minimum for a 95% interval of a median
MIN_SAMPLES_BY_PERCENTILE = {90: 64, 99: 662}  # percentile -> minimum sample count, by MLPerf's early-stopping rule
MAX_SAMPLE_COUNT = 10_000
MAX_BUDGET_MULTIPLIER = 4  # a task may exceed its time budget by this factor to reach a percentile's sample count
WARM_UP_TOLERANCE = 0.03  # relative difference of consecutive blocks at which warm-up ends
MAX_RELATIVE_HALF_WIDTH = 0.05  # of the median's interval; a latency above it is marked noisy
DEFAULT_BUDGET_SECONDS = 1.5  # the default time budget of a task
REFERENCE_TIME_FRACTION = 0.25  # time spent on a task's reference workload, as a fraction of the task's own
MIN_REFERENCE_MS = 10.0  # in each round, unless the round is shorter
MAX_REFERENCE_BLOCK_MS = 50.0  # several scheduler time slices


@dataclass(eq=False)
class TimingTask:
    """A function to time. `setup` runs untimed before each `call`, and returns its argument."""

    call: Callable[[Any], Any]
    setup: Callable[[], Any] = lambda: None
    seconds: float = DEFAULT_BUDGET_SECONDS
    has_spinning_threads: bool = False  # it leaves threads spin-waiting, which must stop before another task is timed
    min_sample_count: int = 0  # minimum number of timed calls, regardless of `seconds`
    rounds: list[list[float]] = field(default_factory=list)  # milliseconds
    error: Exception | None = None
    reference: Callable[[], object] | None = None  # a fixed workload, timed directly after each round
    reference_rounds: list[float] = field(default_factory=list)  # milliseconds for one call of it, in each round
    concurrent_calls: Sequence[Callable[[Any], Any]] = ()  # one for each further caller, on threads beside `call`
    elapsed_ms: float = 0.0  # the wall time of `rounds`; less than their sum if calls overlap

    @property
    def calls(self) -> list[Callable[[Any], Any]]:
        return [self.call, *self.concurrent_calls]


@dataclass(frozen=True)
class Latency:
    """Latency statistics in milliseconds. `interval` is the 95% confidence interval of `p50`."""

    p50: float
    interval: tuple[float, float]
    p90: float | None
    p90_bound: float | None  # the 95% upper confidence bound of p90
    p99: float | None
    mean: float
    samples: int
    noisy: bool


def summarize_latency(rounds: Sequence[Sequence[float]]) -> Latency:
    """Summarize the samples in `rounds`. Samples of one round are correlated, so the interval uses round medians."""
    samples = np.concatenate(rounds)
    p50 = float(np.median(samples))
    lower, upper = compute_median_interval([statistics.median(round_samples) for round_samples in rounds])
    lower, upper = min(lower, p50), max(upper, p50)
    p90, p99 = (
        float(np.percentile(samples, percentile)) if len(samples) >= min_count else None
        for percentile, min_count in MIN_SAMPLES_BY_PERCENTILE.items()
    )
    is_noisy = len(rounds) < MIN_ROUND_COUNT or upper - lower > 2 * MAX_RELATIVE_HALF_WIDTH * p50
    return Latency(
        p50, (lower, upper), p90, compute_p90_bound(samples), p99, float(samples.mean()), len(samples), is_noisy
    )


def time_tasks(
    tasks: Sequence[TimingTask], progress: ProgressCallback = ignore_progress, clock: Clock = time.perf_counter
) -> None:
    """Time `tasks`, and set each one's `rounds` or `error`. Completed rounds are kept after an interrupt."""
    plans = {}
    max_caller_count = max((len(task.calls) for task in tasks), default=1)
    # The threads outlive the rounds, as a server's do: a back end may allocate on each thread's first call.
    with _disable_garbage_collection(), ThreadPoolExecutor(max_caller_count) as executor:
        for task in tasks:
            with _capture_error(task):
                plans[task] = _plan_rounds(task, _warm_up(task, executor, clock))
        for index in range(MAX_ROUND_COUNT):
            progress(ProgressUpdate("Timing", index, MAX_ROUND_COUNT))
            # Shuffle each round, so that no task always has the same predecessor.
            for task in np.random.default_rng(index).permutation(np.array(list(plans), object)):
                round_count, call_count, warm_up_count = plans[task]
                is_scheduled = (index + 1) * round_count // MAX_ROUND_COUNT > index * round_count // MAX_ROUND_COUNT
                if task.error or not is_scheduled:
                    continue
                with _capture_error(task):
                    samples, elapsed_ms = _time_round(task, call_count, executor, clock, warm_up_count)
                    task.rounds.append(samples)
                    task.elapsed_ms += elapsed_ms
                if task.reference and not task.error:
                    with _capture_error(task):
                        task.reference_rounds.append(_time_reference(task.reference, task.rounds[-1], clock))
    progress(ProgressUpdate("Timing", 1, 1))


def _time_round(
    task: TimingTask, call_count: int, executor: Executor, clock: Clock, warm_up_count: int = 0
) -> tuple[list[float], float]:
    """Return the latencies of at least `call_count` calls and their wall time, in milliseconds.

    Each caller first makes `warm_up_count` untimed calls, on average.
    """
    if not task.concurrent_calls:
        samples = _time_calls(task, warm_up_count + call_count, clock)[warm_up_count:]
        return samples, sum(samples)
    return time_concurrent_calls(
        task.calls, task.setup, executor, clock, call_count=call_count, warm_up_count=warm_up_count
    )


def _time_calls(task: TimingTask, call_count: int, clock: Clock) -> list[float]:
    """Return the duration in milliseconds of each of `call_count` calls."""
    samples = []
    call = task.call  # keeps the attribute lookup out of the timed region
    for _ in range(call_count):
        argument = task.setup()
        start = clock()
        call(argument)
        samples.append((clock() - start) * 1e3)
    return samples


def _time_reference(reference: Callable[[], object], task_samples: Sequence[float], clock: Clock) -> float:
    """Milliseconds for one call of `reference`: the median over blocks that each last as long as a call of the task.

    On a busy machine a long call is always preempted and a short one seldom is, so only equal durations slow equally.
    """
    call_ms = statistics.median(task_samples)
    block_ms = min(call_ms, MAX_REFERENCE_BLOCK_MS)
    round_ms = call_ms * len(task_samples)
    budget_ms = max(REFERENCE_TIME_FRACTION * round_ms, min(round_ms, MIN_REFERENCE_MS))
    # The count is fixed beforehand: with a deadline, one preempted block could be the only sample.
    warm_up_ms = _time_block(reference, 0, clock)
    block_count = math.ceil(budget_ms / max(block_ms, warm_up_ms))
    return statistics.median(_time_block(reference, block_ms, clock) for _ in range(block_count))


def _time_block(call: Callable[[], object], min_duration_ms: float, clock: Clock) -> float:
    """Repeat `call` until `min_duration_ms` has passed, at least once. Returns its mean time in milliseconds."""
    call_count = 0
    elapsed_ms = 0.0
    start = clock()
    while not call_count or elapsed_ms < min_duration_ms:
        call()
        call_count += 1
        elapsed_ms = (clock() - start) * 1e3
    return elapsed_ms / call_count


def _warm_up(task: TimingTask, executor: Executor, clock: Clock) -> float:
    """Run `task` until two consecutive blocks of calls agree, or for half its budget. Returns wall seconds per call."""

    def time_block(call_count: int) -> float:
        samples, elapsed_ms = _time_round(task, call_count, executor, clock)
        return elapsed_ms / len(samples) if task.concurrent_calls else statistics.median(samples)

    time_block(2)
    deadline = clock() + task.seconds / 2
    call_ms = time_block(1)
    while clock() < deadline:
        previous_ms = call_ms
        call_count = max(1, min(50, int(10 / max(call_ms, 1e-3))))  # a block of about 10 ms
        call_ms = time_block(call_count)
        if abs(call_ms - previous_ms) <= WARM_UP_TOLERANCE * call_ms:
            break
    return max(call_ms / 1e3, 1e-7)


def _plan_rounds(task: TimingTask, call_seconds: float) -> tuple[int, int, int]:
    """Return the number of rounds, and of timed and warm-up calls per round.

    The warm-up calls refill the CPU caches after the other tasks have run.
    """
    budget_call_count = task.seconds / call_seconds
    percentile_counts = [
        count for count in MIN_SAMPLES_BY_PERCENTILE.values() if count <= MAX_BUDGET_MULTIPLIER * budget_call_count
    ]
    sample_count = max([task.min_sample_count, min(budget_call_count, MAX_SAMPLE_COUNT), *percentile_counts])
    # More callers get fewer, longer rounds, in which the scheduler's time slices average out.
    round_count = max(MIN_ROUND_COUNT, min(MAX_ROUND_COUNT, int(sample_count / 4 / len(task.calls) ** 2)))
    warm_up_count = 3 if call_seconds < 0.005 else int(call_seconds < 0.2)
    return round_count, math.ceil(sample_count / round_count), warm_up_count


@contextmanager
def _capture_error(task: TimingTask) -> Iterator[None]:
    """Store an exception in `task.error`, and then wait for the task's spinning threads to stop."""
    try:
        yield
    except Exception as error:
        task.error = error
    if task.has_spinning_threads:
        _wait_until_idle()


def _wait_until_idle(max_poll_count: int = 100, poll_seconds: float = 0.004) -> None:
    for _ in range(max_poll_count):
        cpu_seconds = time.process_time()
        time.sleep(poll_seconds)
        if time.process_time() - cpu_seconds < poll_seconds / 4:
            return


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
