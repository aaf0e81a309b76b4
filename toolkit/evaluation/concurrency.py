"""Timing under closed-loop load: each of several threads makes its next call as soon as its last one returns."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any


def time_concurrent_calls(
    calls: Sequence[Callable[[Any], Any]],
    setup: Callable[[], Any],
    executor: Executor,
    clock: Callable[[], float],
    *,
    call_count: int,
    warm_up_count: int,
) -> tuple[list[float], float]:
    """Return the latency of at least `call_count` calls, and the wall time that they occupied, in milliseconds.

    Each of `calls` loops on its own thread of `executor`, with the result of `setup` as its argument. The timed calls
    run under the full load: `1 + warm_up_count` untimed calls per caller precede them, and one follows. Calls are
    selected by their start, because selecting by completion would omit the slowest.
    """
    caller_count = len(calls)
    first_index = caller_count * (1 + warm_up_count)
    end_index = first_index + caller_count * math.ceil(call_count / caller_count)
    total_count = end_index + caller_count
    indices = itertools.count()
    barrier = threading.Barrier(caller_count)

    def run_caller(call: Callable[[Any], Any]) -> list[tuple[float, float]]:
        spans = []
        barrier.wait()
        while next(indices) < total_count:
            argument = setup()
            start = clock()
            call(argument)
            spans.append((start, clock()))
        return spans

    try:
        futures = [executor.submit(run_caller, call) for call in calls]
        spans = sorted(span for future in futures for span in future.result())
    finally:  # after an error or Ctrl-C, no thread may keep waiting or calling
        total_count = 0
        barrier.abort()
    samples = [(end - start) * 1e3 for start, end in spans[first_index:end_index]]
    return samples, (spans[end_index][0] - spans[first_index][0]) * 1e3
