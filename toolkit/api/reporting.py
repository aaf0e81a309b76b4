"""`toolkit.report`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.api.arguments.reporting import PlotFormat, ReportArguments
from toolkit.api.context import open_progress_reporter, preserve_python_random_state, resolve_model
from toolkit.api.validation import ModelName, StrPath
from toolkit.errors import ToolkitError
from toolkit.files import check_writable, write_bytes
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.bench_results import BenchResult, BenchRows
from toolkit.records.crossval_results import CrossvalResult
from toolkit.records.extra_outputs import HEATMAP
from toolkit.records.representation import format_record
from toolkit.records.results import StoredResult, read_latest_result, read_result
from toolkit.records.runs import Run, find_latest_runs, find_run, get_runs_directory
from toolkit.records.tune_results import TuneResult

if TYPE_CHECKING:
    from toolkit.reporting.page import Gallery

ReportSource = ModelName | BenchRows | StoredResult
GALLERY_IMAGE_COUNT = 24
DEFAULT_PAGE_PATH = Path("report.html")
PAGE_SIGNATURE = b"<footer>Made by toolkit "


@dataclass(frozen=True)
class Report:
    path: Path
    plots: tuple[Path, ...] = ()

    __repr__ = format_record

    def __fspath__(self) -> str:
        return str(self.path)


@preserve_python_random_state()
def report(  # not `accept_fields_of`, because a dataclass cannot declare `*subjects`
    *subjects: ReportSource | Sequence[ReportSource],
    output: StrPath | None = None,
    images: bool = False,
    plots: StrPath | None = None,
    plot_format: PlotFormat = "png",
    progress: ProgressCallback | bool = False,
) -> Report:
    """Write runs and results as one offline HTML page; by default, the runs of the latest training.

    The keywords are the options of `toolkit report`. The page contains none of your images unless `images` is True.

        toolkit.report(run, output="report.html")
    """
    arguments = ReportArguments(output=output, images=images, plots=plots, plot_format=plot_format)
    page_path = arguments.output or DEFAULT_PAGE_PATH
    if page_path.suffix.lower() not in (".html", ".htm"):
        raise ToolkitError(f"-o {page_path} should end in .html.")
    check_writable(page_path)
    if arguments.plots and arguments.plots.is_file():
        raise ToolkitError(f"--plots {arguments.plots} is a file. Name a directory.")
    if not arguments.output and page_path.is_file() and PAGE_SIGNATURE not in page_path.read_bytes():
        raise ToolkitError(f"{page_path} exists, and is not a toolkit report. To replace it or name another, give -o.")
    with open_progress_reporter(progress) as progress_callback:
        all_subjects = _flatten_subjects(subjects) or [run.require_finished() for run in find_latest_runs()]
        runs, results = _collect_runs_and_results(all_subjects, progress_callback)
        if arguments.images and not runs:
            raise ToolkitError("--images needs a run, which records the location of its images. Name one.")
        galleries = [_create_gallery(run, results, progress_callback) for run in runs] if arguments.images else []

    from toolkit.reporting.page import build_sections, render_html
    from toolkit.reporting.plots import render_figure

    sections = build_sections(runs, results, galleries)
    write_bytes(page_path, render_html(sections))
    if not arguments.plots:
        return Report(page_path)
    plots_by_path = {
        arguments.plots / f"{plot.name}.{arguments.plot_format}": plot for section in sections for plot in section.plots
    }
    for path, plot in plots_by_path.items():
        write_bytes(path, render_figure(plot.figure, arguments.plot_format))
    return Report(page_path, tuple(plots_by_path))


def _flatten_subjects(subjects: Sequence[Any]) -> list[object]:
    """Unpack lists and tuples, but not their subclasses: `BenchRows` is a list, and is one subject."""
    return [subject for item in subjects for subject in (item if type(item) in (list, tuple) else [item])]


def _collect_runs_and_results(
    subjects: Sequence[object], progress: ProgressCallback
) -> tuple[list[Run], list[StoredResult]]:
    """The runs among `subjects`, and the results among them followed by each run's latest results."""
    loaded_subjects = list(map(_load_subject, subjects))
    runs = [subject for subject in loaded_subjects if isinstance(subject, Run)]
    results = [subject for subject in loaded_subjects if not isinstance(subject, Run)]
    for run in runs:
        bench_result = read_latest_result(run, "bench")
        tune_result = read_latest_result(run, "tune")
        if not (bench_result or results):
            progress(
                LogMessage(
                    f"{run.name} has no bench result yet. For accuracy and latency, "
                    f"run: toolkit bench {run.cli_argument}"
                )
            )
        results += [result for result in (bench_result, tune_result) if result and result not in results]
    return runs, [_add_main_sizes(result, runs) if isinstance(result, BenchResult) else result for result in results]


def _add_main_sizes(result: BenchResult, runs: Sequence[Run]) -> BenchResult:
    """`result` with `main_size` taken from `runs` for the rows that do not record it."""
    main_sizes = {run.name: run.record.main_size for run in runs}
    rows = (replace(row, main_size=row.main_size or main_sizes.get(row.model)) for row in result.rows)
    return replace(result, rows=tuple(rows))


def _load_subject(subject: object) -> Run | StoredResult:
    """A name is looked up as a run in the runs directory, a cross-validation, a result file, and then any other run."""
    if isinstance(subject, BenchRows):
        return subject.result
    if isinstance(subject, Run | BenchResult | TuneResult | CrossvalResult):
        return subject
    name = Path(resolve_model(subject))  # type: ignore[arg-type]
    if not (get_runs_directory() / name / "run.json").is_file():
        for directory in (name, get_runs_directory() / name, get_runs_directory() / "crossval" / name):
            if (directory / "result.json").is_file():
                return read_result(directory / "result.json")
    return read_result(name) if name.suffix.lower() == ".json" or name.is_file() else find_run(name)


def _create_gallery(run: Run, results: Sequence[StoredResult], progress: ProgressCallback) -> "Gallery":
    """The most confident mistakes of the run, at the precision and size of its summary row."""
    from toolkit.api.inspecting import create_inference_setup, open_model_dataset
    from toolkit.benchmarking.explanations import create_heatmap_thumbnails
    from toolkit.benchmarking.mistakes import encode_thumbnail, find_mistakes, load_thumbnail
    from toolkit.benchmarking.target import create_labelled_target
    from toolkit.exporting.outputs.temporary import open_with_output
    from toolkit.reporting.page import Gallery
    from toolkit.reporting.summary import select_summary_row
    from toolkit.runtime.locate import open_model

    bench_results = [
        result
        for result in results
        if isinstance(result, BenchResult)
        and any(row.model == run.name and row.p50_ms and not row.error for row in result.rows)
    ]
    row = select_summary_row(bench_results[0], run.name) if bench_results else None
    model = open_model(run, row.precision if row else None)
    target = create_labelled_target(model, open_model_dataset(model, run, None, progress))
    setup = create_inference_setup(target, row.size if row else None)
    mistakes, all_indices = find_mistakes(setup)
    indices = all_indices[:GALLERY_IMAGE_COUNT]
    thumbnails = [encode_thumbnail(load_thumbnail(target, index)) for index in indices.tolist()]
    with open_with_output(model, HEATMAP, setup.size, progress) as heatmap_model:
        heatmaps = create_heatmap_thumbnails(setup, heatmap_model, indices) if heatmap_model else []
    return Gallery(mistakes, thumbnails, heatmaps)
