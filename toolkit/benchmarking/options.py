"""Options for `bench`, and resolving them to model files and a data set."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from toolkit.benchmarking.shared_images import create_shared_targets, find_updated_run
from toolkit.benchmarking.target import BenchTarget, create_timing_target, is_recorded_dataset
from toolkit.data.dataset import Dataset
from toolkit.data.provenance import find_dataset, open_dataset_for_model
from toolkit.errors import ToolkitError
from toolkit.evaluation.timing import DEFAULT_BUDGET_SECONDS
from toolkit.files import escape_file_name
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.bench_results import BenchRow
from toolkit.records.data_sources import DataSourceLike, SplitName
from toolkit.records.datasets import DataRecord
from toolkit.records.runs import Run
from toolkit.records.sizes import Size
from toolkit.runtime.backends import (
    Backend,
    choose_backend,
    configure_backends,
    get_file_precision,
    list_default_backends,
    report_cuda_fallback,
)
from toolkit.runtime.classifier import get_model_warning
from toolkit.runtime.locate import locate_model, read_export, require_overrides_used
from toolkit.runtime.model import NO_OVERRIDES, Model, ModelMetadataOverrides, read_model

MAX_THREADS = 1024
ModelName = str | os.PathLike[str] | Run
FileKey = tuple[str, str]  # a model's name and a precision


@dataclass(frozen=True)
class BenchOptions:
    """An empty tuple means the default."""

    sizes: tuple[Size, ...] = ()
    batch_sizes: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()
    concurrency: tuple[int, ...] = ()
    providers: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    dataset: DataSourceLike | None = None
    ood_directory: Path | None = None  # images of no known class
    split: SplitName = "test"
    limit: int | None = None
    overrides: ModelMetadataOverrides = NO_OVERRIDES
    seconds: float = DEFAULT_BUDGET_SECONDS
    detail: bool = False  # also verify and time each back end's session settings
    profile: bool = False
    end_to_end: bool = False
    bound_p90: bool = False  # time enough calls for a p90 confidence bound, even if that exceeds `seconds`

    def __post_init__(self) -> None:
        for flag, counts in {"--threads": self.threads, "--concurrency": self.concurrency}.items():
            if max(counts, default=1) > MAX_THREADS:
                raise ToolkitError(f"{flag} is limited to {MAX_THREADS}.")


@dataclass(frozen=True)
class BenchFile:
    """One model file and its back ends. `target` is an error message if the file or its data cannot be opened."""

    name: str
    precision: str
    backends: Sequence[Backend]
    target: BenchTarget | str


def resolve_bench_files(
    models: Sequence[ModelName], options: BenchOptions, progress: ProgressCallback
) -> list[BenchFile]:
    """A `BenchFile` for each model and precision. Raises if no file can be opened."""
    backends = tuple(dict.fromkeys(map(choose_backend, options.providers)))
    if not backends:
        report_cuda_fallback(progress)
    precisions = tuple(precision.lower() for precision in options.precisions)
    for precision in precisions:
        get_file_precision(precision)  # rejects an unknown precision before any file is read
    requested_backends = {
        precision: configure_backends(backends or list_default_backends(precision), precision)
        for precision in precisions
    }
    locations = _locate_by_name(models)
    opened = {
        name: _open_precisions(location, name, precisions, backends, options.overrides)
        for name, location in locations.items()
    }
    models_or_errors = [model for files in opened.values() for model in files.values()]
    valid_models = [model for model in models_or_errors if isinstance(model, Model)]
    if not valid_models:
        raise ToolkitError(models_or_errors[0])
    require_overrides_used(options.overrides, valid_models)
    targets = _create_targets(opened, locations, options, progress)
    bench_files = []
    for name, files in opened.items():
        for precision in files:
            file_backends = requested_backends.get(precision) or _select_backends(backends, precision)
            bench_files.append(BenchFile(name, precision, file_backends, targets[name, precision]))
        for warning in filter(None, {get_model_warning(model) for model in files.values() if isinstance(model, Model)}):
            progress(LogMessage(warning))
    return bench_files


def _create_targets(
    opened: dict[str, dict[str, Model | str]],
    locations: dict[str, Run | Path],
    options: BenchOptions,
    progress: ProgressCallback,
) -> dict[FileKey, BenchTarget | str]:
    """A target or an error message for each of the `opened` files. Models on the same data share their images."""
    open_requested_dataset = cache(lambda data: open_dataset_for_model(options.dataset or "", data, None, progress))
    open_recorded_dataset = cache(lambda data, max_side: find_dataset(data, max_side, progress))
    runs = [location for location in locations.values() if isinstance(location, Run)]

    def open_run_dataset(location: Run | Path, model: Model) -> Dataset | None:
        """The data of the newest update of `model` among `runs`, or else that of its own run."""
        run = find_updated_run(location if isinstance(location, Run) else model, runs) or location
        if isinstance(run, Run) and run.record.data.source:
            return open_recorded_dataset(run.record.data, run.record.preparation.cap)
        return None

    targets: dict[FileKey, BenchTarget | str] = {}
    groups: dict[object, list[tuple[FileKey, Model, Dataset]]] = defaultdict(list)
    for name, files in opened.items():
        for precision, model in files.items():
            key = name, precision
            if isinstance(model, str):
                targets[key] = model
                continue
            # An error in --dataset fails the whole call and not one row.
            dataset = open_requested_dataset(_get_data_record(locations[name], model)) if options.dataset else None
            try:
                if dataset := dataset or open_run_dataset(locations[name], model):
                    groups[dataset.fingerprint, dataset.classes].append((key, model, dataset))
                else:
                    targets[key] = create_timing_target(model)
            except ToolkitError as error:
                targets[key] = str(error)
    for group in groups.values():
        # Runs that each recorded a split of this data keep it.
        are_all_recorded = all(is_recorded_dataset(model, dataset) for _, model, dataset in group)
        for members in [[member] for member in group] if are_all_recorded else [group]:
            keys, models, datasets = zip(*members, strict=True)
            for key, target in zip(
                keys, create_shared_targets(models, datasets, options.limit, options.split), strict=True
            ):
                targets[key] = str(target) if isinstance(target, ToolkitError) else target
    return targets


def _get_data_record(location: Run | Path, model: Model) -> DataRecord | None:
    return location.record.data if isinstance(location, Run) else model.card.data if model.card else None


def open_row_model(models: Sequence[ModelName], row: BenchRow, overrides: ModelMetadataOverrides) -> Model:
    """The file that `row` measured, in a benchmark of `models`. A result stores no paths."""
    location = _locate_by_name(models)[row.model]
    return (
        read_model(location, row.model, overrides)
        if isinstance(location, Path)
        else read_export(location, row.precision)
    )


def _locate_by_name(models: Sequence[ModelName]) -> dict[str, Run | Path]:
    """The distinct runs and files by row name: the base name, with a number appended to a duplicate."""
    by_path = {
        (item.directory if isinstance(item, Run) else item).resolve(): item for item in map(locate_model, models)
    }
    name_counts = Counter[str]()
    by_name = {}
    for location in by_path.values():
        name = escape_file_name(location.name)
        name_counts[name] += 1
        by_name[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = location
    return by_name


def _select_backends(requested: Sequence[Backend], precision: str) -> Sequence[Backend]:
    """The back ends for a file without --precision: those of `requested` that support it, else all, else defaults."""
    compatible = [backend for backend in requested if precision in backend.precisions]
    return compatible or requested or list_default_backends(precision)


def _open_precisions(
    location: Run | Path,
    name: str,
    precisions: Sequence[str],
    backends: Sequence[Backend],
    overrides: ModelMetadataOverrides,
) -> dict[str, Model | str]:
    """The model for each precision, or the error message from opening it."""
    if isinstance(location, Path):
        try:
            model = read_model(location, name, overrides)
        except ToolkitError as error:
            return {"unknown": str(error)}
        mismatch_error = f"{name} is {model.precision}. Name the other file, or drop --precision."
        return {
            precision: model if get_file_precision(precision) == model.precision else mismatch_error
            for precision in precisions or [model.precision]
        }
    supported_precisions = {
        precision for backend in backends or list_default_backends() for precision in backend.precisions
    }
    files: dict[str, Model | str] = {}
    supported_exports = [
        precision for precision in location.list_exported_precisions() if precision in supported_precisions
    ]
    for precision in precisions or supported_exports or location.list_exported_precisions() or ["fp32"]:
        try:
            files[precision] = replace(read_export(location, precision), name=name)
        except ToolkitError as error:
            files[precision] = str(error)
    return files
