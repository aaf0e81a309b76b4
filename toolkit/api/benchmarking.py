"""`toolkit.benchmark` and `toolkit.compare`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.api.arguments.benchmarking import BenchmarkArguments, CompareArguments
from toolkit.api.context import open_progress_reporter, resolve_model
from toolkit.api.options import accept_fields_of
from toolkit.api.validation import StrPath
from toolkit.errors import ToolkitError
from toolkit.progress import ProgressCallback, emit_warning, ignore_progress
from toolkit.records.bench_results import BenchResult, BenchRows
from toolkit.records.results import read_result, try_save_result
from toolkit.records.runs import Run

if TYPE_CHECKING:
    from toolkit.benchmarking.comparison import Comparison, Limits

BenchResultSource = StrPath | BenchRows | BenchResult


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `benchmark`. `rows` holds the rows that were complete."""

    def __init__(self, rows: BenchRows) -> None:
        super().__init__()
        self.rows = rows


@accept_fields_of(BenchmarkArguments)
def benchmark(arguments: BenchmarkArguments) -> BenchRows:
    """Return the rows that `toolkit bench` prints. A failed row has an `error`; if all fail, it raises.

    A run's rows are saved for `report`. `bound_p90` times enough calls to bound the p90, however slow they are.
    `detail` verifies and times each back end's session settings, into each row's `settings_results`.
    `concurrency` adds a row for each number of simultaneous callers, whose total is its `images_per_s`.
    After Ctrl-C it raises `Interrupted`, a KeyboardInterrupt that holds the `rows` so far.

        pandas.DataFrame(toolkit.benchmark(run, input_sizes=[128, 224]))
    """
    from toolkit.benchmarking.options import BenchOptions
    from toolkit.benchmarking.sweep import run_sweep
    from toolkit.evaluation.timing import DEFAULT_BUDGET_SECONDS
    from toolkit.runtime.locate import locate_model

    options = BenchOptions(
        sizes=arguments.input_sizes,
        batch_sizes=arguments.batch_sizes,
        threads=arguments.threads,
        concurrency=arguments.concurrency,
        providers=arguments.providers,
        precisions=arguments.precisions,
        dataset=arguments.create_source(arguments.dataset),
        ood_directory=arguments.ood_dataset,
        split=arguments.split,
        limit=arguments.limit,
        overrides=arguments.create_overrides(next(iter(arguments.input_sizes), None), arguments.output),
        seconds=arguments.seconds or DEFAULT_BUDGET_SECONDS,
        detail=arguments.detail,
        profile=arguments.profile,
        end_to_end=arguments.end_to_end,
        bound_p90=arguments.bound_p90,
    )
    model_names = arguments.model if isinstance(arguments.model, list | tuple) else [arguments.model]
    models = [locate_model(resolve_model(name)) for name in model_names]
    with open_progress_reporter(arguments.progress) as progress:
        rows = BenchRows(run_sweep(models, options, progress))
        _save_run_results(rows.result, models, ignore_progress if progress is emit_warning else progress)
    if rows.result.interrupted:
        raise Interrupted(rows)
    return rows


def _save_run_results(result: BenchResult, models: list[Run | Path], progress: ProgressCallback) -> None:
    """Save each run's rows in its directory, unless all of them failed or another model has the same name."""
    model_names = [model.name for model in models]
    for model in models:
        rows = tuple(row for row in result.rows if row.model == model.name)
        if isinstance(model, Run) and model_names.count(model.name) == 1 and not all(row.error for row in rows):
            data = tuple(entry for entry in result.data if entry.model == model.name)
            try_save_result(model, replace(result, rows=rows, data=data), progress)


@accept_fields_of(CompareArguments)
def compare(arguments: CompareArguments) -> "Comparison":
    """Compare the matching rows of two benchmarks or, with `across`, the rows that differ only in that field.

    `old` and `new` are each what `benchmark` returned, or a JSON file from `toolkit bench`.
    Accuracy is compared on the images that both scored, which each row's `scored_images` describes.
    The result counts its rows that `regressed`, and those that are `inconclusive`.

        toolkit.compare(rows, across="precision")
    """
    from toolkit.benchmarking import comparison

    if arguments.new is None and arguments.across is None:
        raise ToolkitError("compare takes two results, or one with --across precision, provider or model.")
    old_result = _load_bench_result(arguments.old)
    new_result = old_result if arguments.new is None else _load_bench_result(arguments.new)
    if arguments.across:
        return comparison.compare_across(old_result, new_result, arguments.across, create_limits(arguments))
    return comparison.compare_results(old_result, new_result, create_limits(arguments))


def create_limits(arguments: CompareArguments) -> "Limits":
    from toolkit.benchmarking.comparison import Limits

    return Limits(arguments.max_slowdown, arguments.max_accuracy_drop, arguments.only)


def _load_bench_result(source: BenchResultSource) -> BenchResult:
    if isinstance(source, BenchRows):
        return source.result
    if isinstance(source, BenchResult):
        return source
    if not isinstance(source, list) and isinstance(result := read_result(Path(source)), BenchResult):
        return result
    raise ToolkitError("compare takes whole results of bench. Make them with: toolkit bench --json FILE")
