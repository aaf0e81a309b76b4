"""The plots. Each `plot_` function returns a figure, or None if its records have no data to plot."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, replace
from itertools import compress, cycle, product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from toolkit.benchmarking.verdict import find_varying_fields, format_row_name
from toolkit.evaluation.frontier import compute_pareto_mask
from toolkit.evaluation.metrics import (
    compute_balanced_interval,
    compute_confusion_matrix,
    compute_recalls,
    compute_wilson_interval,
    count_confused_pairs,
)
from toolkit.records.bench_results import BenchRow, EvaluationData
from toolkit.records.crossval_results import CrossvalResult
from toolkit.records.runs import EpochRecord
from toolkit.records.sizes import format_size
from toolkit.records.tune_results import TuneResult
from toolkit.reporting.table import sanitize_text

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # colorblind-safe
MARKERS = {"-": "o", "--": "s", ":": "^", "-.": "D"}  # by line style
MAX_PLOTTED_CLASSES = 20
MAX_BOX_COUNT = 40
CURVE_LABELS = ("training loss", "training accuracy", "held-out accuracy")
ACCURACY_SERIES_FIELDS = ("model", "precision", "provider")
LATENCY_SERIES_FIELDS = (*ACCURACY_SERIES_FIELDS, "batch_size", "threads", "concurrency")


def apply_style() -> AbstractContextManager[None]:
    """A context with the report's rcParams. Text is not parsed as math, and SVG output keeps it as text."""
    return matplotlib.rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "svg.fonttype": "none",
            "svg.hashsalt": "toolkit",
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "grid.alpha": 0.25,
        }
    )


def render_figure(figure: Figure, file_format: str) -> bytes:
    stream = io.BytesIO()
    with apply_style(), warnings.catch_warnings(action="ignore"):  # a font may lack the glyphs of a class name
        figure.savefig(
            stream,
            format=file_format,
            dpi=130,
            metadata={"Date": None, "Creator": None} if file_format == "svg" else None,
        )
    return stream.getvalue()


def _truncate_label(text: str, max_length: int = 44) -> str:
    text = sanitize_text(text).replace("\n", " ")
    return text if len(text) <= max_length else f"{text[: max_length // 2 - 1]}\u2026{text[-max_length // 2 :]}"


def _create_figure(x_label: str, y_label: str, height: float = 3.8) -> tuple[Figure, Axes]:
    figure = Figure((6.4, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _cycle_series_styles() -> Iterable[dict[str, Any]]:
    return cycle({"color": color, "linestyle": line_style} for line_style, color in product(MARKERS, COLORS))


def _add_legend(figure: Figure, handles: Mapping[str, Any], column_count: int = 2) -> None:
    # The leading space stops matplotlib from hiding a label that starts with an underscore.
    labels = [f" {_truncate_label(name)}" for name in handles]
    figure.set_figheight(figure.get_figheight() + 0.19 * (len(labels) // column_count))
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=column_count, frameon=False)


def _format_log_axis(axis: matplotlib.axis.Axis) -> None:
    """Put decimal tick labels at 1, 2, 3 and 5 times each power of ten on a logarithmic `axis`."""
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 3, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _group_series(rows: Sequence[BenchRow], field_names: Sequence[str]) -> dict[str, list[BenchRow]]:
    """Group `rows` by precision and by those of `field_names` that vary. Each series is sorted by size."""
    varying_fields = find_varying_fields(rows, field_names) | {"precision"}
    label_fields = [name for name in field_names if name in varying_fields]
    templates = {"batch_size": "batch {}", "threads": "{} thr.", "concurrency": "{} caller(s)"}
    series: dict[str, dict[object, BenchRow]] = defaultdict(dict)
    for row in rows:
        label = " ".join(templates.get(name, "{}").format(getattr(row, name)) for name in label_fields)
        series[label][row.size] = row
    return {name: sorted(series_rows.values(), key=_compute_mean_side) for name, series_rows in series.items()}


def _compute_mean_side(row: BenchRow) -> float:
    return float(np.sqrt((row.height or 1) * (row.width or 1)))


def _plot_by_size(
    rows: Sequence[BenchRow],
    field_names: Sequence[str],
    y_label: str,
    get_estimate: Callable[[BenchRow], tuple[float | None, tuple[float, float] | None]],
) -> tuple[Figure, Axes]:
    figure, axes = _create_figure("input size", y_label)
    handles = {}
    for (name, series_rows), series_style in zip(
        _group_series(rows, field_names).items(), _cycle_series_styles(), strict=False
    ):
        estimates = [get_estimate(row) for row in series_rows]
        centers = np.array([value for value, _ in estimates], float)
        intervals = np.array([interval or (value, value) for value, interval in estimates], float)
        error_lengths = np.abs(intervals.T - centers)
        handles[name] = axes.errorbar(
            [*map(_compute_mean_side, series_rows)],
            centers,
            error_lengths,
            marker="o",
            markersize=4,
            capsize=2,
            **series_style,
        )
    ticks = {_compute_mean_side(row): format_size(row.size) for row in rows}
    axes.set_xticks(list(ticks), list(ticks.values()))
    _add_legend(figure, handles)
    return figure, axes


def _get_score_label(rows: Sequence[BenchRow]) -> str:
    return (
        "top-1" if all(row.balanced_accuracy is None for row in rows) else "accuracy (balanced where the data is not)"
    )


def plot_accuracy_by_size(rows: Sequence[BenchRow], held_out: Sequence[EvaluationData] = ()) -> Figure | None:
    """`held_out` supplies the labels for computing the interval of a balanced accuracy."""
    if not (rows := [row for row in rows if row.top1 is not None]):
        return None
    labels = {data.model: np.array(data.labels) for data in held_out}

    def get_estimate(row: BenchRow) -> tuple[float | None, tuple[float, float] | None]:
        if row.balanced_accuracy is None:
            return row.top1, row.top1_interval
        return row.balanced_accuracy, compute_balanced_interval(np.array(row.predictions), labels[row.model])

    figure, axes = _plot_by_size(rows, ACCURACY_SERIES_FIELDS, _get_score_label(rows), get_estimate)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_latency_by_size(rows: Sequence[BenchRow]) -> Figure | None:
    if not (rows := [row for row in rows if row.p50_ms]):
        return None
    figure, axes = _plot_by_size(
        rows, LATENCY_SERIES_FIELDS, "median latency (ms)", lambda row: (row.p50_ms, row.p50_interval_ms)
    )
    axes.set_yscale("log")
    _format_log_axis(axes.yaxis)
    return figure


def _plot_frontier_points(series: Mapping[str, Sequence[tuple[float, float, str]]], y_label: str) -> Figure:
    """Plot each series' (latency in ms, accuracy, label) points, and the Pareto frontier of all of them."""
    figure, axes = _create_figure("median latency for an image (ms)", y_label)
    handles: dict[str, object] = {}
    for (name, points), series_style in zip(series.items(), _cycle_series_styles(), strict=False):
        latencies, scores, _ = zip(*points, strict=True)
        marker = MARKERS[series_style["linestyle"]]
        handles[name] = axes.scatter(latencies, scores, 22, series_style["color"], marker=marker, zorder=3)
    all_points = sorted(point for points in series.values() for point in points)
    frontier_points = list(compress(all_points, compute_pareto_mask([point[:2] for point in all_points])))
    latencies, scores, _ = zip(*frontier_points, strict=True)
    axes.step(latencies, scores, where="post", color="#999999", linewidth=1)
    for latency, score, label in frontier_points if len(all_points) > 16 else all_points:
        axes.annotate(label, (latency, score), (4, 4), textcoords="offset points", fontsize=8)
    axes.set_xscale("log")
    axes.margins(0.08)
    _format_log_axis(axes.xaxis)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure, handles)
    return figure


def plot_frontier(rows: Sequence[BenchRow]) -> Figure | None:
    if not (rows := [row for row in rows if row.p50_ms and row.top1 is not None]):
        return None
    points = {
        name: [((row.p50_ms or 0) / row.batch_size, row.score or 0, format_size(row.size)) for row in series_rows]
        for name, series_rows in _group_series(rows, LATENCY_SERIES_FIELDS).items()
    }
    return _plot_frontier_points(points, _get_score_label(rows))


def plot_throughput(rows: Sequence[BenchRow]) -> Figure | None:
    """Plot tail latency against throughput, with a line through the concurrency levels of each configuration."""
    rows = [row for row in rows if row.images_per_s and row.p90_ms]
    if all(row.concurrency == 1 for row in rows):
        return None
    percentile = "p99" if all(row.p99_ms for row in rows) else "p90"
    figure, axes = _create_figure("images per second", f"{percentile} latency (ms)")
    single_caller_rows = tuple(replace(row, concurrency=1) for row in rows)
    series = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.concurrency):
        name = format_row_name(replace(row, concurrency=1), single_caller_rows)
        series[name].append((row.images_per_s or 0, getattr(row, f"{percentile}_ms"), row.concurrency))
    handles = {}
    for (name, points), series_style in zip(series.items(), _cycle_series_styles(), strict=False):
        throughputs, latencies, _ = zip(*points, strict=True)
        (handles[name],) = axes.plot(throughputs, latencies, marker="o", markersize=4, **series_style)
        for throughput, latency, concurrency in points:
            axes.annotate(str(concurrency), (throughput, latency), (4, 4), textcoords="offset points", fontsize=8)
    axes.set_yscale("log")
    axes.margins(0.08)
    axes.set_xlim(left=0)
    _format_log_axis(axes.yaxis)
    _add_legend(figure, handles)
    return figure


def plot_tuning_frontier(result: TuneResult) -> Figure | None:
    points = defaultdict(list)
    for candidate in result.candidates:
        if candidate.validation is not None:
            points[f"{candidate.network} {candidate.precision}"].append(
                (candidate.p50_ms, candidate.validation, format_size(candidate.size))
            )
    return _plot_frontier_points(points, "validation accuracy") if points else None


def plot_latency_distributions(rows: Sequence[BenchRow]) -> Figure | None:
    series = _group_series([row for row in rows if row.rounds_ms], LATENCY_SERIES_FIELDS)
    boxes = [
        (f"{name} at {format_size(row.size)}", row, series_style)
        for (name, series_rows), series_style in zip(series.items(), _cycle_series_styles(), strict=False)
        for row in series_rows
    ]
    if not (boxes := boxes[:MAX_BOX_COUNT]):
        return None
    figure, axes = _create_figure(
        "latency (ms): median, quartiles, 1st and 99th percentile", "", 1.2 + 0.24 * len(boxes)
    )
    for index, (_, row, series_style) in enumerate(boxes):
        p1, p25, p50, p75, p99 = np.percentile(np.concatenate(row.rounds_ms or ()), (1, 25, 50, 75, 99))
        axes.plot([p1, p99], [index, index], color=series_style["color"], linewidth=1, marker="|")
        axes.plot([p25, p75], [index, index], color=series_style["color"], linewidth=8, solid_capstyle="butt")
        axes.plot(p50, index, marker="|", markersize=11, color="black")
    axes.set_yticks(range(len(boxes)), [_truncate_label(name) for name, _, _ in boxes])
    axes.set(xscale="log", ylim=(len(boxes) - 0.4, -0.6))
    _format_log_axis(axes.xaxis)
    return figure


def _get_curve_values(epoch: EpochRecord) -> tuple[float | None, ...]:
    """In the order of `CURVE_LABELS`."""
    return epoch.train_loss, epoch.train_accuracy, epoch.held_out_accuracy


def plot_training_curves(histories: Mapping[str, Sequence[Sequence[EpochRecord]]]) -> Figure | None:
    """Overlay the curves of each name. Several histories under one name are plotted as their mean and range."""
    if not (histories := {name: runs for name, runs in histories.items() if all(runs)}):
        return None
    figure = Figure((12.8, 3.8), layout="constrained")
    handles = {}
    for index, (axes, label) in enumerate(zip(figure.subplots(1, len(CURVE_LABELS)), CURVE_LABELS, strict=True)):
        for (name, runs), series_style in zip(histories.items(), _cycle_series_styles(), strict=False):
            values = np.array([[_get_curve_values(epoch)[index] for epoch in history] for history in runs], float)
            epochs = np.arange(1, values.shape[1] + 1)
            (handles[name],) = axes.plot(
                epochs, values.mean(axis=0), marker="o" if len(epochs) < 30 else "", markersize=3, **series_style
            )
            axes.fill_between(
                epochs, values.min(axis=0), values.max(axis=0), color=series_style["color"], alpha=0.15, linewidth=0
            )
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if label.endswith("accuracy"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure, handles, 5)
    return figure


def plot_fold_curves(result: CrossvalResult) -> Figure | None:
    return plot_training_curves({model.arch: [fold.history for fold in model.folds] for model in result.models})


def plot_class_recall(data: EvaluationData, row: BenchRow) -> Figure:
    """The recall of the `MAX_PLOTTED_CLASSES` worst classes, in class order."""
    recall = compute_recalls(np.array(row.predictions), np.array(data.labels), len(data.classes))
    class_indices = np.sort(np.argsort(recall, kind="stable")[:MAX_PLOTTED_CLASSES])
    figure, axes = _create_figure("recall", "", 1.4 + 0.24 * len(class_indices))
    bars = axes.barh(range(len(class_indices)), np.nan_to_num(recall[class_indices]), color=COLORS[0])
    axes.bar_label(
        bars,
        ["no images" if np.isnan(value) else f"{value:.1%}" for value in recall[class_indices]],
        padding=3,
        fontsize=8,
    )
    axes.set_yticks(range(len(class_indices)), [_truncate_label(data.classes[index], 28) for index in class_indices])
    axes.set(xlim=(0, 1.12), xticks=np.linspace(0, 1, 6), ylim=(len(class_indices) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False, axis="y")
    return figure


def plot_confusion_matrix(data: EvaluationData, row: BenchRow) -> Figure:
    """With over `MAX_PLOTTED_CLASSES` classes, the matrix has those of the most frequent confusions."""
    confused_classes = [
        label for pair in count_confused_pairs(np.array(row.predictions), np.array(data.labels)) for label in pair
    ]
    class_indices = np.sort(list(dict.fromkeys([*confused_classes, *range(len(data.classes))]))[:MAX_PLOTTED_CLASSES])
    counts = compute_confusion_matrix(np.array(row.predictions), np.array(data.labels), class_indices)
    fractions = counts / np.maximum(1, np.bincount(data.labels, minlength=len(data.classes))[class_indices, None])
    figure, axes = _create_figure("predicted", "true", min(6.4, 2.6 + 0.25 * len(class_indices)))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    names = [_truncate_label(data.classes[index], 20) for index in class_indices]
    axes.set_xticks(range(len(class_indices)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(class_indices)), names)
    axes.grid(False)
    for true_index, predicted_index in zip(*np.nonzero(counts), strict=True):
        color = "white" if fractions[true_index, predicted_index] > 0.55 else "black"
        axes.text(
            predicted_index,
            true_index,
            counts[true_index, predicted_index],
            ha="center",
            va="center",
            fontsize=8 if len(class_indices) < 16 else 7,
            color=color,
        )
    return figure


def plot_confusion_overview(data: EvaluationData, row: BenchRow) -> Figure | None:
    """A scatter plot of every confused pair, or None if the confusion matrix shows all classes."""
    pairs = count_confused_pairs(np.array(row.predictions), np.array(data.labels))
    if len(data.classes) <= MAX_PLOTTED_CLASSES or not pairs:
        return None
    figure, axes = _create_figure("predicted class index", "true class index", 5.6)
    true_indices, predicted_indices = np.transpose(list(pairs))
    counts = np.array(list(pairs.values()))
    axes.scatter(
        predicted_indices,
        true_indices,
        3 + 60 * (counts - 1) / max(4, counts.max()),
        COLORS[1],
        alpha=0.6,
        linewidths=0,
        rasterized=True,
    )
    axes.set(xlim=(-1, len(data.classes)), ylim=(len(data.classes), -1), aspect="equal")
    return figure


def plot_reliability_diagram(row: BenchRow) -> Figure | None:
    if not row.reliability:
        return None
    figure, axes = _create_figure("predicted probability", "accuracy")
    image_counts, probability, accuracy = np.transpose(
        [astuple(probability_bin) for probability_bin in row.reliability]
    )
    bounds = np.transpose(
        [
            compute_wilson_interval(fraction * count, count)
            for fraction, count in zip(accuracy, image_counts, strict=True)
        ]
    )
    (diagonal,) = axes.plot([0, 1], [0, 1], color="#999999", linewidth=1)
    axes.vlines(probability, *bounds, color=COLORS[0], alpha=0.4, linewidth=1)
    points = axes.scatter(probability, accuracy, 10 + 140 * image_counts / image_counts.max(), COLORS[0], zorder=3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure, {"calibrated": diagonal, "predictions; area by count": points})
    return figure
