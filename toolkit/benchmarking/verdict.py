"""A benchmark's conclusion: its violations of the latency and accuracy limits, or its best row."""

import math
from collections.abc import Sequence

import numpy as np

from toolkit.evaluation.intervals import compute_p90_bound
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY
from toolkit.records.bench_results import BenchResult, BenchRow
from toolkit.records.settings import SettingsResult, select_fastest
from toolkit.records.sizes import format_size


def format_row_name(row: BenchRow, rows: tuple[BenchRow, ...]) -> str:
    """The precision and size of `row`, and each of its other settings that varies among `rows`."""
    varying_fields = find_varying_fields(rows, ("model", "provider", "batch_size", "threads", "concurrency"))
    name = f"{row.precision} at {format_size(row.size)}"
    if "model" in varying_fields:
        name = f"{row.model} {name}"
    if "provider" in varying_fields:
        name += f" on {row.provider}"
    if "batch_size" in varying_fields:
        name += f", batch {row.batch_size}"
    if "threads" in varying_fields:
        name += f", {row.threads} thread(s)"
    if "concurrency" in varying_fields or row.concurrency > 1:
        name += f", {row.concurrency} caller(s)"
    return name


def find_varying_fields(rows: Sequence[BenchRow], field_names: Sequence[str]) -> set[str]:
    return {name for name in field_names if len({getattr(row, name) for row in rows}) > 1}


def list_limit_violations(result: BenchResult, max_latency: float | None, min_accuracy: float | None) -> list[str]:
    """A message for each violation of `max_latency` (p90, in ms) or `min_accuracy`. A missing value is a violation."""
    violations = []
    for row in result.rows:
        name = format_row_name(row, result.rows)
        if row.error:
            violations.append(f"{name} failed")
            continue
        if max_latency is not None:
            bound = compute_p90_bound(np.concatenate(row.rounds_ms or [[]]))
            if bound is None:
                violations.append(f"{name} has too few timed calls to bound its p90")
            elif bound > max_latency:
                violations.append(f"{name} has a p90 of up to {bound:.3g} ms, over {max_latency:g}")
        if min_accuracy is not None:
            if row.score is None:
                violations.append(f"{name} has no accuracy")
            elif row.score < min_accuracy:
                violations.append(f"{name} has {row.score:.2%}, under {min_accuracy:.2%}")
    return violations


def _filter_accurate(rows: Sequence[BenchRow]) -> list[BenchRow]:
    """The rows that keep DEFAULT_KEEP of the best accuracy among `rows`."""
    best_score = max((row.score or 0 for row in rows), default=0)
    return [row for row in rows if (row.score or 0) >= DEFAULT_KEEP_ACCURACY * best_score]


def group_settings_rows(result: BenchResult) -> list[list[BenchRow]]:
    """The rows that have settings results, grouped by model, size, batch size and thread count."""
    groups: dict[object, list[BenchRow]] = {}
    for row in result.rows:
        if row.settings_results:
            groups.setdefault((row.model, row.size, row.batch_size, row.threads), []).append(row)
    return list(groups.values())


def select_fastest_settings(rows: Sequence[BenchRow]) -> tuple[BenchRow, SettingsResult] | None:
    """The fastest verified settings of those `rows` that keep the accuracy, with their row."""
    pairs = [(row, result) for row in _filter_accurate(rows) if (result := select_fastest(row.settings_results or ()))]
    return min(pairs, key=lambda pair: pair[1].p50_ms or math.inf, default=None)


def select_highest_throughput(rows: Sequence[BenchRow]) -> BenchRow:
    return max(rows, key=lambda row: row.images_per_s or 0)


def format_throughput(row: BenchRow) -> str:
    """The images per second of `row`, with the highest latency percentile that was measured."""
    name, latency_ms = ("p99", row.p99_ms) if row.p99_ms else ("p90", row.p90_ms) if row.p90_ms else ("p50", row.p50_ms)
    return f"{row.images_per_s:,.0f} images/s, {name} {latency_ms:.3g} ms"


def format_recommendation(result: BenchResult) -> str:
    rows = [row for row in result.rows if row.p50_ms and not row.error]
    if len({data.fingerprint for data in result.data}) > 1:
        return "These models were scored on different data, so they are not ranked."
    rows = _filter_accurate(rows)
    best_row = min(rows, key=lambda row: (row.concurrency, (row.p50_ms or 0) / row.batch_size))
    throughput_line = ""
    if any(row.concurrency > 1 for row in rows):
        throughput_row = select_highest_throughput(rows)
        name = format_row_name(throughput_row, result.rows)
        throughput_line = f"Highest throughput: {name} ({format_throughput(throughput_row)}).\n"
    if best_row.score is None:
        return (
            f"{throughput_line}Fastest: {format_row_name(best_row, result.rows)}, {best_row.p50_ms:.3g} ms. "
            "For accuracy, add --dataset."
        )
    metric = "accuracy" if best_row.balanced_accuracy is None else "balanced accuracy"
    return (
        f"{throughput_line}In this table, the fastest within {1 - DEFAULT_KEEP_ACCURACY:.0%} of the best {metric} is "
        f"{format_row_name(best_row, result.rows)} ({best_row.score:.1%}, {best_row.p50_ms:.3g} ms).\n"
        "Selecting by these scores biases them upward. To select on validation images: toolkit tune"
    )
