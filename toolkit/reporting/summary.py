"""The report's summary of each model: a file, its accuracy with count and interval, its latency, and any warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from toolkit.benchmarking.verdict import format_throughput, select_highest_throughput
from toolkit.evaluation.metrics import compute_balanced_interval, compute_wilson_interval
from toolkit.records.bench_results import BenchResult, BenchRow, EvaluationData
from toolkit.records.results import StoredResult
from toolkit.records.runs import Run
from toolkit.records.serving import ServingLatency
from toolkit.records.sizes import format_size
from toolkit.records.tune_results import TuneResult
from toolkit.reporting.bench_tables import MIN_SPEEDUP, filter_main_size, get_footnotes, iterate_data_notes
from toolkit.reporting.imbalance import list_imbalance_notes
from toolkit.reporting.studies import format_candidate_settings, list_missed_objective_notes
from toolkit.reporting.table import format_number, format_percent

# The summary has a warning if a value is beyond one of these.
MAX_INTERVAL_WIDTH = 0.1
MAX_CALIBRATION_ERROR = 0.05
MIN_RECALL = 0.5
MIN_IMAGES_FOR_RECALL = 10  # smaller classes are not checked against MIN_RECALL


@dataclass(frozen=True)
class ModelSummary:
    title: str
    properties: dict[str, str]
    reason: str
    warnings: tuple[str, ...] = ()


def build_summaries(runs: Sequence[Run], results: Sequence[StoredResult]) -> list[ModelSummary]:
    """One summary for each model, from its tuning, else its benchmark, else its run. Test scores select nothing."""
    summaries = {result.source: _summarize_tuning(result) for result in results if isinstance(result, TuneResult)}
    for result in (result for result in results if isinstance(result, BenchResult)):
        for model in dict.fromkeys(row.model for row in result.rows if row.p50_ms and not row.error):
            summaries.setdefault(model, _summarize_benchmark(result, model))
    for run in runs:
        if run.record.state == "finished":
            summaries.setdefault(run.name, _summarize_training(run))
    return list(summaries.values())


def select_summary_row(result: BenchResult, model: str) -> BenchRow:
    """The fastest row at the size nearest the main size. A lower precision must beat fp32 by `MIN_SPEEDUP`."""
    rows = filter_main_size([row for row in result.rows if row.model == model and row.p50_ms and not row.error])
    smallest_batch_row = min(rows, key=lambda row: (row.batch_size, row.concurrency))
    candidates = [
        row
        for row in rows
        if (row.batch_size, row.threads, row.concurrency)
        == (smallest_batch_row.batch_size, smallest_batch_row.threads, smallest_batch_row.concurrency)
    ]
    return min(candidates, key=lambda row: (row.p50_ms or 0) * (1 if row.precision == "fp32" else MIN_SPEEDUP))


def _format_interval(accuracy: float, interval: tuple[float, float]) -> str:
    return f"{format_percent(accuracy)} (95% CI {100 * interval[0]:.1f}-{100 * interval[1]:.1f})"


def _format_top1(top1: float, image_count: int, description: str = "test images") -> str:
    return (
        f"{_format_interval(top1, compute_wilson_interval(top1 * image_count, image_count))} "
        f"on {image_count:,} {description}"
    )


def _format_load(row: BenchRow) -> str:
    callers = f", {row.concurrency} callers" if row.concurrency > 1 else ""
    return f"batch {row.batch_size}, {row.threads} thread(s){callers}"


def _format_serving_properties(serving: ServingLatency | None) -> dict[str, str]:
    if serving is None:
        return {}
    return {
        "image to class": f"{format_number(serving.image_to_class_ms, ' ms')} from {format_size(serving.image_shape)}"
    }


def _list_serving_warnings(serving: ServingLatency | None) -> list[str]:
    return [serving.describe()] if serving and serving.is_decoding_dominant else []


def _summarize_benchmark(result: BenchResult, model: str) -> ModelSummary:
    row = select_summary_row(result, model)
    data = result.get_evaluation_data(model)
    properties = {"size": format_size(row.size)}
    if data and row.top1 is not None:
        properties["top-1"] = _format_top1(row.top1, len(data.labels), data.description)
    if data and row.balanced_accuracy is not None:
        interval = compute_balanced_interval(np.array(row.predictions), np.array(data.labels))
        properties["balanced accuracy"] = _format_interval(row.balanced_accuracy, interval)
    properties["latency"] = f"{format_number(row.p50_ms, ' ms')} on {row.provider}, {_format_load(row)}"
    properties |= _format_serving_properties(row.serving)
    file_rows = [
        other
        for other in result.rows
        if other.images_per_s
        and (other.model, other.precision, other.provider, other.size) == (model, row.precision, row.provider, row.size)
    ]
    if any(other.concurrency > 1 for other in file_rows):
        throughput_row = select_highest_throughput(file_rows)
        properties["throughput"] = f"{format_throughput(throughput_row)}; {_format_load(throughput_row)}"
    if row.file_bytes:
        properties["file"] = format_number(row.file_bytes / 1e6, " MB")
    file_precision = (
        "int8" if row.precision.startswith("int8") else "fp32" if row.precision == "bf16" else row.precision
    )
    file_name = model if model.endswith(".onnx") else f"{model}/model.{file_precision}.onnx"
    size_description = "the size measured that is nearest its main size" if row.main_size else "the first size measured"
    errors = [
        f"{other.precision} at {format_size(other.size)} failed: {other.error}"
        for other in result.rows
        if other.error and other.model == model
    ]
    reason = f"It is the fastest of this model's files at {size_description}. toolkit tune looks for a faster one."
    return ModelSummary(
        file_name, properties, reason, (*_iterate_warnings(row, data), *_list_serving_warnings(row.serving), *errors)
    )


def _iterate_warnings(row: BenchRow, data: EvaluationData | None) -> Iterator[str]:
    yield from (f"At this size: {text}." for text in get_footnotes([row]).values())
    yield from row.notes
    yield from iterate_data_notes(data)
    if data is None or row.top1_interval is None:
        yield "Its accuracy was not measured. Run toolkit bench with --dataset."
        return
    if data.description != "test images":
        yield f"The score is of {data.description}, and not of a test split."
    if row.top1_interval[1] - row.top1_interval[0] > MAX_INTERVAL_WIDTH:
        yield f"{row.total:,} images are too few for a precise accuracy estimate."
    yield from list_imbalance_notes([(row.top1, row.balanced_accuracy)])
    checked_classes = [item for item in row.per_class or () if item.images >= MIN_IMAGES_FOR_RECALL]
    if low_recall := [item for item in checked_classes if (item.recall or 0) < MIN_RECALL]:
        worst = min(low_recall, key=lambda item: item.recall or 0)
        yield (
            f"{len(low_recall):,} class(es) have a recall under {MIN_RECALL:.0%}; "
            f"{worst.label} has {format_percent(worst.recall, 0)}."
        )
    if (row.calibration_error or 0) > MAX_CALIBRATION_ERROR:
        yield f"Its expected calibration error is {100 * (row.calibration_error or 0):.0f} points."


def _summarize_tuning(result: TuneResult) -> ModelSummary:
    chosen = result.chosen
    properties = {"size": format_size(chosen.size)}
    warnings = list_missed_objective_notes(result)
    if test := result.test:
        if interval := result.test_balanced_interval:
            accuracy = f"{_format_interval(test.candidate, interval)} on {test.total:,} test images"
        elif test.measure == "balanced accuracy":  # stored by a release that did not record the interval
            accuracy = f"{format_percent(test.candidate)} on {test.total:,} test images"
            warnings.append("For the interval of its balanced accuracy, run toolkit bench on this file.")
        else:
            accuracy = _format_top1(test.candidate, test.total)
        properties[f"test {test.measure}"] = f"{accuracy}; the original has {format_percent(test.reference)}"
    speedup = result.baseline.p50_ms / chosen.p50_ms
    latency = format_number(chosen.p50_ms, " ms")
    properties["latency"] = f"{latency} on {chosen.provider}, {chosen.threads} thread(s); {speedup:.1f}x as fast"
    properties |= _format_serving_properties(chosen.serving)
    warnings += _list_serving_warnings(chosen.serving)
    if settings := format_candidate_settings(chosen):
        properties["session settings"] = settings
    if result.interrupted:
        warnings.append("Tuning was interrupted, so a faster model may exist.")
    file_name = "/".join(PurePath(chosen.model or "").parts[-2:]) if chosen.model else result.source
    title = file_name if result.met_target else f"{file_name} misses its goal"
    return ModelSummary(title, properties, f"tune chose it for {result.source} on validation images.", tuple(warnings))


def _summarize_training(run: Run) -> ModelSummary:
    properties = {
        f"top-1 at {format_size(score.size)}": _format_top1(score.top1, score.total) for score in run.record.results
    }
    commands = "toolkit bench" if run.list_exported_precisions() else "toolkit export and toolkit bench"
    return ModelSummary(
        run.name, properties, "These are the test scores from training.", (f"It has no bench result. Run {commands}.",)
    )
