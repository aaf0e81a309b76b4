"""Timing with several callers. The clocks are fake: they count calls."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolkit.evaluation.concurrency import time_concurrent_calls
from toolkit.evaluation.timing import TimingTask, time_tasks

TIMEOUT_SECONDS = 60


def test_calls_overlap_and_wall_time_counts_them_once():
    steps = []  # one millisecond passes whenever all three callers are inside their calls
    barrier = threading.Barrier(3, lambda: steps.append(1), TIMEOUT_SECONDS)
    with ThreadPoolExecutor(3) as executor:
        samples, elapsed_ms = time_concurrent_calls(
            [lambda _: barrier.wait()] * 3,
            lambda: None,
            executor,
            lambda: len(steps) / 1e3,
            call_count=29,
            warm_up_count=2,
        )
    assert samples == pytest.approx([1] * 30)
    assert elapsed_ms == pytest.approx(10)
    assert len(steps) == 3 + 10 + 1


def test_a_call_that_outlasts_all_others_is_timed():
    call_indices = itertools.count()
    started = []
    others_finished = threading.Event()

    def call(_):
        index = next(call_indices)
        started.append(index)
        if index == 6:
            assert others_finished.wait(TIMEOUT_SECONDS)
        elif index == 103:
            others_finished.set()

    with ThreadPoolExecutor(2) as executor:
        samples, _ = time_concurrent_calls(
            [call, call], lambda: None, executor, lambda: len(started) / 1e3, call_count=100, warm_up_count=0
        )
    assert max(samples) >= 97


def test_an_error_in_a_caller_fails_only_its_task_and_leaves_no_thread():
    failing = TimingTask(lambda _: 1 / 0, concurrent_calls=[lambda _: 1 / 0])
    other = TimingTask(lambda _: None, concurrent_calls=[lambda _: None], seconds=0.001)
    thread_count = threading.active_count()
    time_tasks([failing, other])
    assert isinstance(failing.error, ZeroDivisionError)
    assert (failing.rounds, other.error) == ([], None)
    assert other.rounds
    assert threading.active_count() <= thread_count
