"""One self-contained HTML page of plots and tables."""

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import jinja2
import numpy as np
from matplotlib.figure import Figure

from toolkit import __version__
from toolkit.evaluation.metrics import count_confused_pairs
from toolkit.records.bench_results import BenchResult, BenchRow, EvaluationData
from toolkit.records.crossval_results import CrossvalResult
from toolkit.records.mistakes import Confusion, Mistake, Mistakes
from toolkit.records.results import StoredResult
from toolkit.records.runs import Run, slugify
from toolkit.records.sizes import format_size
from toolkit.records.tune_results import TuneResult
from toolkit.reporting import bench_tables, plots
from toolkit.reporting.mistakes import build_confusion_table, format_mistakes_heading
from toolkit.reporting.runs import build_runs_table
from toolkit.reporting.studies import build_crossval_table, build_tuning_tables
from toolkit.reporting.summary import ModelSummary, build_summaries, select_summary_row
from toolkit.reporting.table import MISSING_VALUE, Table, sanitize_text

MAX_TABLE_CLASSES = 1000
PlotEntry = tuple[str, str, Figure | None]  # name, caption, figure


@dataclass(frozen=True)
class Plot:
    name: str  # the stem of its file name
    caption: str
    figure: Figure

    @property
    def is_wide(self) -> bool:
        return self.figure.get_figwidth() > 10

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(plots.render_figure(self.figure, "svg")).decode()


@dataclass(frozen=True)
class Gallery:
    """The most confident mistakes, with a JPEG thumbnail of each. The page does not contain their paths."""

    mistakes: Mistakes
    thumbnails: list[bytes]
    heatmaps: list[bytes]  # each thumbnail with its heat map; empty if the network has none

    @property
    def title(self) -> str:
        return format_mistakes_heading(self.mistakes)

    def iterate_thumbnails(self) -> Iterator[tuple[Mistake, str, str | None]]:
        """Yield each mistake with the data URIs of its thumbnail and its heat map."""
        for index, (mistake, jpeg) in enumerate(zip(self.mistakes, self.thumbnails, strict=False)):
            yield mistake, _encode_jpeg_uri(jpeg), _encode_jpeg_uri(self.heatmaps[index]) if self.heatmaps else None


def _encode_jpeg_uri(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


@dataclass(frozen=True)
class Section:
    title: str
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    collapsed_tables: list[Table] = field(default_factory=list)
    summaries: list[ModelSummary] = field(default_factory=list)
    galleries: Sequence[Gallery] = ()


def build_sections(
    runs: Sequence[Run], results: Sequence[StoredResult], galleries: Sequence[Gallery] = ()
) -> list[Section]:
    """The non-empty sections of the page, in order."""
    name_counts = Counter[str]()

    def collect_plots(*entries: PlotEntry) -> list[Plot]:
        """Drop the entries that have no figure, and append a number to each duplicate name."""
        collected = []
        for name, caption, figure in entries:
            if figure:
                name_counts[name] += 1
                collected.append(
                    Plot(name if name_counts[name] == 1 else f"{name}-{name_counts[name]}", caption, figure)
                )
        return collected

    bench_results = _number_duplicate_models([result for result in results if isinstance(result, BenchResult)])
    rows = [row for result in bench_results for row in result.rows if not row.error]
    held_out = [data for result in bench_results for data in result.data]
    with plots.apply_style():
        bench_plots = collect_plots(
            (
                "accuracy-by-size",
                "Accuracy against size, with 95% intervals",
                plots.plot_accuracy_by_size(rows, held_out),
            ),
            ("latency-by-size", "Latency against size, with 95% intervals", plots.plot_latency_by_size(rows)),
            ("frontier", "The accuracy-latency frontier, labelled by size", plots.plot_frontier(rows)),
            ("throughput", "Tail latency against throughput, labelled by callers", plots.plot_throughput(rows)),
            ("latency-distributions", "Latency distributions", plots.plot_latency_distributions(rows)),
        )
        bench_section = Section("Accuracy and latency", bench_plots)
        class_section = Section("Classes")
        for result in bench_results:
            bench_section.tables.extend(bench_tables.build_main_tables(result))
            bench_section.collapsed_tables.extend(
                [*bench_tables.build_detail_tables(result), *bench_tables.build_profile_tables(result)]
            )
            class_section.collapsed_tables.extend(bench_tables.build_score_tables(result, MAX_TABLE_CLASSES))
            for data in result.data:
                has_rows = any(row.model == data.model for row in rows)
                if has_rows and (row := select_summary_row(result, data.model)).predictions:
                    class_section.plots.extend(collect_plots(*_build_class_plots(data, row)))
                    class_section.tables.extend(_build_confusion_tables(data, row))
        if not class_section.collapsed_tables:  # older results have no per-class scores
            class_section.collapsed_tables.extend(
                bench_tables.build_recall_table(result, data, MAX_TABLE_CLASSES)
                for result in bench_results
                for data in result.data
            )
        curves = plots.plot_training_curves({run.name: [run.read_history()] for run in runs})
        training_plots = collect_plots(("training-curves", "Training curves", curves))
        sections = [
            Section("Summary", summaries=build_summaries(runs, results)),
            bench_section,
            class_section,
            Section("Most confident mistakes", galleries=galleries),
            Section("Training", training_plots, [build_runs_table(runs)] if runs else []),
        ]
        for study in results:
            if isinstance(study, TuneResult):
                entry = "tuning", "Every candidate, labelled by size", plots.plot_tuning_frontier(study)
                sections.append(
                    Section(f"Tuning {study.source}", collect_plots(entry), list(build_tuning_tables(study)))
                )
            elif isinstance(study, CrossvalResult):
                entry = "cross-validation", "Mean and range over the folds", plots.plot_fold_curves(study)
                sections.append(
                    Section(f"Cross-validation {study.name}", collect_plots(entry), [build_crossval_table(study)])
                )
    sections.append(Section("Environment", tables=list(_build_environment_tables(runs, results))))
    return [
        section for section in sections if section.plots or section.tables or section.summaries or section.galleries
    ]


def _number_duplicate_models(results: list[BenchResult]) -> list[BenchResult]:
    """Append the result's 1-based index to the name of each model that occurs in several `results`."""
    counts = Counter(model for result in results for model in {row.model for row in result.rows})

    def format_name(model: str, number: int) -> str:
        return model if counts[model] == 1 else f"{model} #{number}"

    return [
        replace(
            result,
            rows=tuple(replace(row, model=format_name(row.model, number)) for row in result.rows),
            data=tuple(replace(data, model=format_name(data.model, number)) for data in result.data),
        )
        for number, result in enumerate(results, 1)
    ]


def _build_class_plots(data: EvaluationData, row: BenchRow) -> Iterator[PlotEntry]:
    name = slugify(data.model)
    subject = f"{data.model}, {row.precision} at {format_size(row.size)}"
    recall_caption = f"Accuracy per class: {subject}"
    matrix_caption = f"Confusion matrix: {subject}"
    if len(data.classes) > plots.MAX_PLOTTED_CLASSES:
        recall_caption += f", the {plots.MAX_PLOTTED_CLASSES} worst classes"
        matrix_caption += f", the {plots.MAX_PLOTTED_CLASSES} most confused classes"
    yield f"per-class-{name}", recall_caption, plots.plot_class_recall(data, row)
    yield f"confusion-{name}", matrix_caption, plots.plot_confusion_matrix(data, row)
    overview_caption = f"Every confusion, with area by count: {subject}"
    yield f"confusions-{name}", overview_caption, plots.plot_confusion_overview(data, row)
    reliability_caption = f"Reliability: {subject}, calibration error {row.calibration_error or 0:.3f}"
    yield f"reliability-{name}", reliability_caption, plots.plot_reliability_diagram(row)


def _build_confusion_tables(data: EvaluationData, row: BenchRow) -> Iterator[Table]:
    if pairs := count_confused_pairs(np.array(row.predictions), np.array(data.labels)):
        confusions = [
            Confusion(data.classes[true_index], data.classes[predicted_index], count)
            for (true_index, predicted_index), count in pairs.items()
        ]
        yield build_confusion_table(f"{data.model}: most confused", confusions)


def _build_environment_tables(runs: Sequence[Run], results: Sequence[StoredResult]) -> Iterator[Table]:
    def format_versions(versions: dict[str, str]) -> str:
        return ", ".join(f"{name} {version}" for name, version in versions.items())

    rows = []
    for result in results:
        if not isinstance(result, CrossvalResult):
            environment = result.environment
            hardware = [
                environment.processor,
                " ".join(environment.instruction_sets),
                str(environment.cores),
                environment.gpu or MISSING_VALUE,
                environment.system,
            ]
            rows.append(
                [result.kind, result.created[:16].replace("T", " "), *hardware, format_versions(environment.versions)]
            )
    if rows:
        header = ["result", "UTC", "processor", "instruction sets", "cores", "GPU", "system", "versions"]
        yield Table("Measured on", header, list(dict.fromkeys(map(tuple, rows)))).drop_empty_columns()
    files = {
        (row.model, row.precision, row.model_sha256)
        for result in results
        if isinstance(result, BenchResult)
        for row in result.rows
        if row.model_sha256
    }
    if files:
        yield Table("Files", ["model", "precision", "SHA-256"], sorted(files))
    if runs:
        run_rows = []
        for run in runs:
            record = run.record
            network = [record.network.arch, record.network.licence or MISSING_VALUE]
            training = [record.data.name, record.recipe.name, str(record.recipe.epochs), str(record.seed)]
            run_rows.append([run.name, *network, *training, record.device, format_versions(record.versions)])
        header = ["run", "network", "weights' licence", "data", "recipe", "epochs", "seed", "device", "versions"]
        yield Table("Trained with", header, run_rows).drop_empty_columns()


def render_html(sections: Sequence[Section]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolkit.reporting"), autoescape=True, trim_blocks=True
    )
    environment.filters["sanitize_text"] = sanitize_text
    return environment.get_template("report.html").render(sections=sections, version=__version__).encode()
