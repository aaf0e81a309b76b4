"""A benchmark result as tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields

import numpy as np

from toolkit.errors import format_truncated_list
from toolkit.evaluation.metrics import compute_recalls
from toolkit.files import to_csv
from toolkit.records.bench_results import BenchResult, BenchRow, Environment, EvaluationData
from toolkit.records.sizes import Size, compute_area, format_size
from toolkit.reporting.imbalance import list_imbalance_notes
from toolkit.reporting.settings import build_bench_settings_tables
from toolkit.reporting.shared_images import (
    build_new_classes_table,
    format_shared_images_note,
    format_unknown_classes_note,
)
from toolkit.reporting.table import MISSING_VALUE, Table, format_number, format_percent

FOOTNOTES = {
    "*": "outside the trained sizes",
    "+": "above the data's native size: the images are upscaled, which adds no detail",
    "~": "the machine was too noisy for a reliable latency",
}
MAX_LISTED_CLASSES = 20
MIN_SPEEDUP = 1.1  # a lower precision counts as faster than fp32 only from this ratio


def format_environment(environment: Environment) -> str:
    parts = [
        environment.processor,
        f"{environment.cores} cores",
        environment.gpu,
        f"ONNX Runtime {environment.versions.get('onnxruntime')}",
        f"OpenVINO {environment.versions['openvino']}" if "openvino" in environment.versions else None,
    ]
    return ", ".join(filter(None, parts))


def _group_rows(result: BenchResult) -> dict[tuple[str, int, int], list[BenchRow]]:
    groups = defaultdict(list)
    for row in result.rows:
        groups[row.model, row.batch_size, row.threads].append(row)
    return groups


def _format_size(row: BenchRow) -> str:
    return format_size(row.size) + ("*" if row.outside_trained_sizes else "") + ("+" if row.enlarged else "")


def get_footnotes(rows: Sequence[BenchRow]) -> dict[str, str]:
    """The entries of `FOOTNOTES` that apply to any of `rows`."""
    markers = "".join(_format_size(row) + ("~" if row.noisy else "") for row in rows)
    return {marker: text for marker, text in FOOTNOTES.items() if marker in markers}


def _format_label(row: BenchRow) -> str:
    return f"{row.precision} {row.provider} {format_size(row.size)}"


def _format_latency_label(row: BenchRow) -> str:
    return _format_label(row) + (f", {row.concurrency} callers" if row.concurrency > 1 else "")


def build_main_tables(result: BenchResult) -> Iterator[Table]:
    """One table for each model, batch size and thread count, with the errors of failed rows as notes."""
    for (model, batch_size, thread_count), rows in _group_rows(result).items():
        data = result.get_evaluation_data(model)
        data_description = f" on {data.dataset} ({len(data.labels):,} {data.description})" if data else ""
        has_concurrency = any(row.concurrency > 1 for row in rows)
        cells = [
            [
                row.precision,
                row.provider,
                row.computed_in or MISSING_VALUE,
                _format_size(row),
                str(row.concurrency) if has_concurrency else MISSING_VALUE,
                "failed" if row.error and row.top1 is None else format_percent(row.top1),
                "{:.1f}-{:.1f}".format(*np.multiply(row.top1_interval, 100)) if row.top1_interval else MISSING_VALUE,
                format_number(row.p50_ms) + ("~" if row.noisy else ""),
                format_number(row.p90_ms),
                format_number(row.p99_ms),
                format_number(row.images_per_s),
                f"{row.speed_against_fp32:.1f}x" if row.speed_against_fp32 else MISSING_VALUE,
            ]
            for row in rows
        ]
        header = ["", "on", "ran in", "size", "callers", "top-1", "95% CI", "p50 ms", "p90", "p99", "img/s", "vs fp32"]
        title = f"{model}{data_description}, batch {batch_size}, {thread_count} thread{'s' if thread_count > 1 else ''}"
        notes = [*dict.fromkeys(_iterate_row_notes(rows)), *iterate_data_notes(data)]
        yield Table(title, header, cells, notes).drop_empty_columns()
    for data in result.data:
        if data.unbalanced:
            yield build_recall_table(result, data)
        if ood_rows := [row for row in select_scored_rows(result, data.model) if row.ood_images]:
            yield _build_unknown_images_table(ood_rows, data)
    if new_classes := {f"{row.model} {_format_label(row)}": row.new_classes for row in result.rows if row.new_classes}:
        yield build_new_classes_table(new_classes.items())


def _build_unknown_images_table(rows: Sequence[BenchRow], data: EvaluationData) -> Table:
    cells = [
        [
            _format_label(row),
            format_percent(row.ood_rejected),
            format_percent(row.known_rejected),
            f"{row.ood_auroc:.3f}",
        ]
        for row in rows
    ]
    header = ["", "unknown images rejected", f"{data.description} rejected", "AUROC"]
    notes = ["The threshold was fitted at the main size."] if any(row.size != row.main_size for row in rows) else []
    return Table(f"{data.model}: {rows[0].ood_images:,} images of no known class", header, cells, notes)


def iterate_data_notes(data: EvaluationData | None) -> Iterator[str]:
    if data and data.shared_with:
        subject = f"Compared with {format_truncated_list(data.shared_with)}"
        yield format_shared_images_note(len(data.labels), [data.description] * (1 + len(data.shared_with)), subject)
    if data and data.unknown_classes:
        yield format_unknown_classes_note(data.unknown_classes)
    if data and data.left_out:
        yield f"Left out {data.left_out:,} image(s) that the model was trained on, or their near-duplicates."
    if data and data.leaked:
        yield (
            f"{data.leaked:,} of the {len(data.labels):,} test images have near-duplicates or images of the same "
            "group in the training split, so the score may be too high. Train again to get a clean split."
        )


def _iterate_row_notes(rows: list[BenchRow]) -> Iterator[str]:
    yield from (f"{marker} {text}" for marker, text in get_footnotes(rows).items())
    for row in rows:
        label = _format_latency_label(row)
        if row.error:
            yield f"{label} failed: {row.error}"
        if row.on_cpu:
            yield f"{_format_label(row)}: {len(row.on_cpu)} convolution(s) or matrix product(s) fell back to the CPU."
        if row.binding_p50_ms or row.cuda_graph_p50_ms:
            binding_latency = format_number(row.binding_p50_ms, " ms")
            graph_latency = format_number(row.cuda_graph_p50_ms, " ms")
            yield f"{_format_label(row)}: p50 with IO binding {binding_latency}, with a captured graph {graph_latency}."
        if row.end_to_end_p50_ms:
            latency = format_number(row.end_to_end_p50_ms, " ms")
            yield f"{label}: p50 end to end, with decoding and resizing, {latency}."
        yield from (f"{_format_label(row)}: {note}" for note in row.notes)
    speedups = [row.speed_against_fp32 for row in rows if row.precision == "int8" and row.speed_against_fp32]
    if speedups and max(speedups) < MIN_SPEEDUP:
        yield "int8 does not make this network faster here; it only makes the file smaller."
    if any(row.precision == "fp16" and row.provider == "cpu" for row in rows):
        yield "The CPU provider computes fp16 files mostly in fp32."


def select_scored_rows(result: BenchResult, model: str) -> list[BenchRow]:
    """One row for each precision, provider and size that has predictions."""
    return list({_format_label(row): row for row in result.rows if row.model == model and row.predictions}.values())


def filter_main_size(rows: Sequence[BenchRow]) -> list[BenchRow]:
    """Those of one model's `rows` at the size nearest `main_size`, or at the first size if that is unknown."""

    def compute_distance(row: BenchRow) -> int:
        if row.size == row.main_size:
            return -1
        if row.main_size is None or row.main_size == "native":
            return 0
        measured_size: Size = (row.height or 0, row.width or 0) if row.size == "native" else row.size
        return abs(compute_area(measured_size) - compute_area(row.main_size))

    size = min(rows, key=compute_distance).size
    return [row for row in rows if row.size == size]


def build_recall_table(result: BenchResult, data: EvaluationData, max_class_count: int = MAX_LISTED_CLASSES) -> Table:
    rows = select_scored_rows(result, data.model)
    labels = np.array(data.labels)
    counts = np.bincount(labels, minlength=len(data.classes))
    row_recalls = [compute_recalls(np.array(row.predictions), labels, len(counts)) for row in rows]
    recall = np.reshape(row_recalls, (len(rows), len(counts)))
    class_indices = np.flatnonzero(counts)
    baseline_score = 1 / len(class_indices)
    title = f"{data.model}: recall per class"
    if len(class_indices) > max_class_count:
        order = np.argsort(recall[:, class_indices].sum(axis=0), kind="stable")
        class_indices = class_indices[order[:max_class_count]]
        title += f", the {max_class_count} worst"
    cells = []
    for index in class_indices:
        baseline_recall = format_percent(float(index == counts.argmax()), 0)
        cells.append(
            [data.classes[index], f"{counts[index]:,}", baseline_recall, *map(format_percent, recall[:, index])]
        )
    cells.append(
        ["balanced accuracy", "", format_percent(baseline_score), *map(format_percent, np.nanmean(recall, axis=1))]
    )
    cells.append(
        [
            "top-1",
            f"{len(labels):,}",
            format_percent(data.largest_class_share),
            *(format_percent(row.top1) for row in rows),
        ]
    )
    notes = list_imbalance_notes((row.top1, row.balanced_accuracy) for row in rows)
    return Table(title, ["class", "images", "always largest class", *map(_format_label, rows)], cells, notes)


def build_score_tables(result: BenchResult, max_class_count: int = MAX_LISTED_CLASSES) -> Iterator[Table]:
    """For each model: the macro averages of each row, and the per-class scores and thresholds at its main size."""
    for data in result.data:
        if not (rows := [row for row in select_scored_rows(result, data.model) if row.per_class]):
            continue
        header = ["", "top-5", "macro precision", "macro recall", "macro F1", "calibration error"]
        cells = [
            [
                _format_label(row),
                *map(format_percent, (row.top5, row.macro_precision, row.macro_recall, row.macro_f1)),
                f"{row.calibration_error:.3f}",
            ]
            for row in rows
        ]
        yield Table(f"{data.model}: scores", header, cells).drop_empty_columns()
        main_rows = filter_main_size(rows)
        classes = [item for item in main_rows[0].per_class or () if item.images]
        title = f"{data.model} {_format_label(main_rows[0])}: by class"
        if len(classes) > max_class_count:
            classes = sorted(classes, key=lambda item: item.f1)[:max_class_count]
            title += f", the {max_class_count} worst"
        cells = [
            [item.label, f"{item.images:,}", *map(format_percent, (item.precision, item.recall, item.f1))]
            for item in classes
        ]
        yield Table(title, ["class", "images", "precision", "recall", "F1"], cells)
        yield from map(_build_threshold_table, main_rows)


def _build_threshold_table(row: BenchRow) -> Table:
    notes = []
    if row.main_size and row.main_size != row.size:
        size = format_size(row.main_size)
        notes.append(f"predict uses size {size} by default. For its thresholds, run bench with --input-size {size}.")
    return Table(
        f'{row.model} {_format_label(row)}: answering "unsure" below a probability',
        ["--min-probability", "answered", "accuracy of those"],
        [
            [f"{item.min_probability:g}", format_percent(item.answered), format_percent(item.accuracy)]
            for item in row.thresholds or ()
        ],
        notes,
    )


def build_detail_tables(result: BenchResult) -> Iterator[Table]:
    for (model, batch_size, thread_count), rows in _group_rows(result).items():
        header = [
            "",
            "p50 95% CI ms",
            "image to class",
            "sizes alternate",
            "load ms",
            "first call",
            "host MB",
            "GPU MB",
            "file MB",
            "params",
            "MMAC",
        ]
        cells = [
            [
                _format_latency_label(row),
                "-".join(map(format_number, row.p50_interval_ms or [None])),
                format_number(row.serving.image_to_class_ms if row.serving else None),
                *map(
                    format_number,
                    (row.alternating_p50_ms, row.load_ms, row.first_call_ms, row.host_memory_mb, row.device_memory_mb),
                ),
                format_number(row.file_bytes and row.file_bytes / 1e6),
                format_number(row.parameters),
                format_number(row.multiply_adds and row.multiply_adds / 1e6),
            ]
            for row in rows
        ]
        yield Table(
            f"{model} in detail, batch {batch_size}, {thread_count} thread(s)", header, cells
        ).drop_empty_columns()
    yield from build_bench_settings_tables(result)


def build_profile_tables(result: BenchResult) -> Iterator[Table]:
    for row in result.rows:
        if row.profile:
            cells = [
                [item.operator, str(item.calls), format_number(item.ms), format_percent(item.share)]
                for item in row.profile
            ]
            yield Table(
                f"{row.model} {_format_label(row)}, batch {row.batch_size}: time by operator",
                ["operator", "calls", "ms", "share"],
                cells,
            )


def format_rows_csv(result: BenchResult) -> str:
    """The rows as CSV: every scalar field, the interval bounds, the CPU fallback node count and the serving times."""
    sequence_fields = (
        "top1_interval",
        "p50_interval_ms",
        "on_cpu",
        "notes",
        "profile",
        "rounds_ms",
        "reference_rounds_ms",
        "predictions",
        "per_class",
        "new_classes",
        "reliability",
        "thresholds",
        "settings_results",
        "serving",
    )
    field_names = [field.name for field in fields(BenchRow) if field.name not in sequence_fields]
    rows = [
        [
            *(format_size(value) if isinstance(value := getattr(row, name), tuple) else value for name in field_names),
            *(row.top1_interval or (None, None)),
            *(row.p50_interval_ms or (None, None)),
            len(row.on_cpu),
            *((row.serving.image_to_class_ms, row.serving.preprocessing_ms) if row.serving else (None, None)),
        ]
        for row in result.rows
    ]
    bound_names = ["top1_low", "top1_high", "p50_low_ms", "p50_high_ms"]
    return to_csv([*field_names, *bound_names, "nodes_on_cpu", "image_to_class_ms", "preprocessing_ms"], rows)
