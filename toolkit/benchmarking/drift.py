"""The change in a row's latency between two processes, with the machine's drift cancelled by the reference workload."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from toolkit.evaluation.intervals import compute_median_interval
from toolkit.records.bench_results import BenchRow

# A model and the reference workload do not respond equally to load, so part of the drift remains in their ratio. The
# residual fraction is this plus the log of the drift: 35% of a drift of 10%, and nearly all of a doubling.
MIN_RESIDUAL_FRACTION = 0.25


@dataclass(frozen=True)
class RelativeSlowdown:
    """Each value is a fraction: 0.1 is 10% slower."""

    slowdown: float  # of the row's latency divided by the reference workload's
    drift_range: tuple[float, float]  # `slowdown` minus and plus the drift that may remain in it
    interval: tuple[float, float]  # `drift_range`, widened by the 95% interval of the rounds' noise
    machine_slowdown: float  # of the reference workload
    load_change: float  # the magnitude of that drift, or of the change in preemption if that is larger


def estimate_relative_slowdown(old: BenchRow, new: BenchRow) -> RelativeSlowdown:
    """Both rows must have `reference_rounds_ms`."""
    old_ratio, old_low, old_high = _estimate_log_ratio(old)
    new_ratio, new_low, new_high = _estimate_log_ratio(new)
    drift = math.log(
        statistics.median(new.reference_rounds_ms or ()) / statistics.median(old.reference_rounds_ms or ())
    )
    change = new_ratio - old_ratio
    load_change = max(abs(drift), abs(_estimate_preemption(new) - _estimate_preemption(old)))
    residual = (MIN_RESIDUAL_FRACTION + load_change) * load_change
    lower = change - residual - math.hypot(new_ratio - new_low, old_high - old_ratio)
    upper = change + residual + math.hypot(new_high - new_ratio, old_ratio - old_low)
    return RelativeSlowdown(
        slowdown=math.expm1(change),
        drift_range=(math.expm1(change - residual), math.expm1(change + residual)),
        interval=(math.expm1(lower), math.expm1(upper)),
        machine_slowdown=math.expm1(drift),
        load_change=math.expm1(load_change),
    )


def _estimate_log_ratio(row: BenchRow) -> tuple[float, float, float]:
    """The median over the rounds of log(latency / reference latency), and the ends of its 95% interval."""
    rounds = zip(row.rounds_ms or (), row.reference_rounds_ms or (), strict=False)  # Ctrl-C can split the last pair
    log_ratios = np.log([statistics.median(samples) / reference_ms for samples, reference_ms in rounds])
    return float(np.median(log_ratios)), *compute_median_interval(log_ratios)


def _estimate_preemption(row: BenchRow) -> float:
    """log(mean / median) of the calls in a typical round: near 0 on an idle machine, whatever the model's speed.

    Preemption barely moves the medians of short calls, but it evicts a model's weights from the caches, and so slows
    a large model more than the reference workload.
    """
    return math.log(
        statistics.median(statistics.fmean(samples) / statistics.median(samples) for samples in row.rounds_ms or ())
    )
