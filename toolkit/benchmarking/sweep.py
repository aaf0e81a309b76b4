"""Accuracy and latency for every combination of model, provider, size, batch size, thread count and concurrency."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

from toolkit import files
from toolkit.benchmarking.cost import count_multiply_adds
from toolkit.benchmarking.environment import detect_environment
from toolkit.benchmarking.options import BenchFile, BenchOptions, ModelName, resolve_bench_files
from toolkit.benchmarking.preprocessing_diagnostics import diagnose_chance_accuracy
from toolkit.benchmarking.reference_workload import WORKLOAD_ID, create_reference_workload
from toolkit.benchmarking.row_measurement import SECONDARY_TIME_FRACTION, RowMeasurement
from toolkit.benchmarking.settings import compare_settings
from toolkit.benchmarking.target import BenchTarget
from toolkit.benchmarking.unknown_images import load_unknown_images, score_unknown_images
from toolkit.data.store import ImageStore
from toolkit.errors import ToolkitError
from toolkit.evaluation.timing import time_tasks
from toolkit.progress import ProgressCallback, ProgressUpdate
from toolkit.records.bench_results import BenchResult, BenchRow
from toolkit.records.settings import SettingsResult
from toolkit.records.sizes import Shape, Size, get_height_width
from toolkit.runtime.graph import count_parameters
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner, create_evaluation_runner
from toolkit.runtime.session import format_runtime_error

# The directory part of an absolute path. It is redacted from errors, because results get shared.
DIRECTORY_PATTERN = re.compile(r"(?<!\S)(?:[A-Za-z]:)?[/\\](?:[^/\\\n:]+[/\\])+")
INTERRUPTED_ERROR = "Interrupted before it was measured."
SERVING_TIME_FRACTION = 0.1  # of `BenchOptions.seconds`, for each of the three parts of the image-to-class time


def run_sweep(models: Sequence[ModelName], options: BenchOptions, progress: ProgressCallback) -> BenchResult:
    """Measure every row. After Ctrl-C the result has the rows measured so far, and `interrupted` is True."""
    created = files.get_utc_timestamp()
    bench_files = resolve_bench_files(models, options, progress)
    unknown_images = {
        file.target: load_unknown_images(options.ood_directory, file.target, progress)
        for file in bench_files
        if options.ood_directory and isinstance(file.target, BenchTarget)
    }
    planned_rows = [item for file in bench_files for item in _plan_rows(file, options)]
    measurements = [item for item in planned_rows if isinstance(item, RowMeasurement)]
    interrupted = False
    try:
        _prepare_measurements(measurements, options, progress)
        _measure_latency(_exclude_failed(measurements), progress)
        _measure_serving(_exclude_failed(measurements), options.seconds * SERVING_TIME_FRACTION)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(detect_environment)  # fills its cache; mostly idle, and the timing has finished
            _measure_accuracy(_exclude_failed(measurements), unknown_images, progress)
        _add_model_costs(_exclude_failed(measurements), options)
        if options.detail:  # last, because a failing setting can leave the device unusable
            _add_settings_results(_exclude_failed(measurements), options.seconds * SECONDARY_TIME_FRACTION, progress)
    except KeyboardInterrupt:
        interrupted = True
        for measurement in _exclude_failed(measurements):
            if measurement.row.p50_ms is None:
                measurement.update(error=INTERRUPTED_ERROR)
    rows = [item.row if isinstance(item, RowMeasurement) else item for item in planned_rows]
    if all(row.error for row in rows):
        raise KeyboardInterrupt if interrupted else ToolkitError(rows[0].error)
    rows = [_redact_error(row) for row in rows]
    targets = {file.name: file.target for file in bench_files if isinstance(file.target, BenchTarget)}
    return BenchResult(
        created=created,
        environment=detect_environment(backend for file in bench_files for backend in file.backends),
        rows=tuple(_add_fp32_speedups(rows)),
        data=tuple(filter(None, (target.create_record() for target in targets.values()))),
        preprocessing={name: target.model.describe_preprocessing() for name, target in targets.items()},
        interrupted=interrupted,
        reference_workload=WORKLOAD_ID,
    )


def _plan_rows(file: BenchFile, options: BenchOptions) -> Iterator[RowMeasurement | BenchRow]:
    """A measurement for each row of `file`, or failed rows if its model or data could not be opened."""
    target = file.target
    sizes = options.sizes or ("native",)
    batch_sizes = options.batch_sizes or (1,)
    if isinstance(target, BenchTarget):
        model = target.model
        sizes = tuple(dict.fromkeys(map(model.resolve_size, options.sizes or (target.default_size,))))
        batch_sizes = options.batch_sizes or (model.fixed_batch_size or 1,)
        expected_inputs = list(product(batch_sizes, _iterate_valid_shapes(target, sizes)))
    for backend, thread_count in product(file.backends, options.threads or (1,)):
        rows = []
        for batch_size, size in product(batch_sizes, sizes):
            height, width = (None, None) if size == "native" else get_height_width(size)
            row = BenchRow(file.name, file.precision, backend.name, size, height, width, batch_size, thread_count)
            rows += [replace(row, concurrency=caller_count) for caller_count in options.concurrency or (1,)]
        if isinstance(target, BenchTarget):
            runner = Runner(model, backend, thread_count, expected_batches=expected_inputs)
            yield from (RowMeasurement(row, target, runner) for row in rows)
        else:
            yield from (replace(row, error=target) for row in rows)


def _iterate_valid_shapes(target: BenchTarget, sizes: Iterable[Size]) -> Iterator[Shape]:
    for size in sizes:
        with suppress(ToolkitError):  # the rows of an invalid size report the error
            yield target.get_input_shape(size)


def _exclude_failed(measurements: list[RowMeasurement]) -> list[RowMeasurement]:
    return [measurement for measurement in measurements if not measurement.row.error]


def _prepare_measurements(
    measurements: list[RowMeasurement], options: BenchOptions, progress: ProgressCallback
) -> None:
    probe_runner = cache(Runner.check_in_subprocess)
    for index, measurement in enumerate(measurements):
        progress(ProgressUpdate("Loading", index, len(measurements)))
        with measurement.capture_error():
            measurement.prepare(options, probe_runner)
    progress(ProgressUpdate("Loading", 1, 1))
    groups = defaultdict(list)
    for measurement in _exclude_failed(measurements):
        if measurement.row.concurrency == 1:
            groups[measurement.runner, measurement.row.batch_size].append(measurement)
    for group in groups.values():
        for index, measurement in enumerate(group if len(group) > 1 else []):
            measurement.add_alternating_task(group[index - 1])


def _measure_latency(measurements: list[RowMeasurement], progress: ProgressCallback) -> None:
    get_reference = cache(create_reference_workload)
    for measurement in measurements:
        if not measurement.runner.backend.on_device:  # the CPU's drift says little about a device's
            with measurement.capture_error():
                measurement.tasks["p50_ms"].reference = get_reference(measurement.row.threads)
    try:
        time_tasks([task for measurement in measurements for task in measurement.tasks.values()], progress)
    finally:
        for measurement in measurements:
            measurement.record_latency()


def _measure_serving(measurements: list[RowMeasurement], seconds: float) -> None:
    """Time from image to class in the rows of one image and one caller: at the main size, or else at every size."""
    candidates = [
        item for item in measurements if item.target.has_labels and item.row.batch_size == item.row.concurrency == 1
    ]
    targets_at_main_size = {item.target for item in candidates if item.row.size == item.row.main_size}
    for measurement in candidates:
        if measurement.row.size == measurement.row.main_size or measurement.target not in targets_at_main_size:
            measurement.record_serving_latency(seconds)


def _measure_accuracy(
    measurements: list[RowMeasurement], unknown_images: Mapping[BenchTarget, ImageStore], progress: ProgressCallback
) -> None:
    """Accuracy does not depend on batch size, threads or concurrency, so rows share one evaluation."""
    groups = defaultdict(list)
    for measurement in measurements:
        if measurement.target.has_labels:
            groups[measurement.target, measurement.runner.backend, measurement.row.size].append(measurement)
    for index, ((target, backend, size), group) in enumerate(groups.items()):
        progress(ProgressUpdate("Scoring", index, len(groups)))
        runner = create_evaluation_runner(target.model, backend, size)
        get_top_k = cache(lambda: target.predict_top_k(runner, size))  # noqa: B023
        get_notes = cache(lambda: diagnose_chance_accuracy(target, backend, size, get_top_k().predictions))  # noqa: B023
        get_new_classes = cache(lambda: target.score_new_classes(runner, size, get_top_k().predictions))  # noqa: B023
        get_ood_scores = cache(partial(score_unknown_images, target, runner=runner, size=size))
        for measurement in group:
            with measurement.capture_error():
                measurement.record_accuracy(get_top_k())
                measurement.update(notes=measurement.row.notes + get_notes(), new_classes=get_new_classes())
                if target in unknown_images:
                    measurement.update(**get_ood_scores(unknown_images[target]))
    progress(ProgressUpdate("Scoring", 1, 1))


def _add_model_costs(measurements: list[RowMeasurement], options: BenchOptions) -> None:
    get_file_properties = cache(
        lambda target: (files.compute_file_sha256(target.model.original_path), _get_parameter_count(target.model))
    )
    multiply_adds: dict[object, int] = {}
    for measurement in measurements:
        model = measurement.target.model
        key = measurement.target, measurement.row.height, measurement.row.width
        with measurement.capture_error():
            digest, parameter_count = get_file_properties(measurement.target)
            if key not in multiply_adds:
                with suppress(ValueError, KeyError):  # an unreadable trace leaves the count as None
                    multiply_adds[key] = count_multiply_adds(
                        model, measurement.tensors[0][: model.fixed_batch_size or 1]
                    )
            measurement.update(
                model_sha256=digest,
                file_bytes=model.original_path.stat().st_size,
                parameters=parameter_count,
                multiply_adds=multiply_adds.get(key),
            )
            if options.profile and measurement.row.concurrency == min(options.concurrency, default=1):
                measurement.record_profile()


def _add_settings_results(measurements: list[RowMeasurement], seconds: float, progress: ProgressCallback) -> None:
    """Rows that differ only in precision are timed side by side. Each group's sessions are released before the next.

    Settings are timed with one caller, and recorded in the rows of the lowest concurrency.
    """
    min_concurrency = min((measurement.row.concurrency for measurement in measurements), default=1)
    groups = defaultdict(list)
    for measurement in measurements:
        if (row := measurement.row).concurrency == min_concurrency:
            groups[row.model, measurement.runner.backend, row.size, row.batch_size, row.threads].append(measurement)
    for group in groups.values():
        first = group[0]
        runners = [measurement.runner for measurement in group]
        try:
            results = compare_settings(
                runners, first.tensors, first.target.get_input_shape(first.row.size), seconds, progress
            )
        except Exception as error:  # the runtimes' exceptions share no base class
            first.add_note(f"Its session settings were not timed: {format_runtime_error(error)}")
            continue
        for measurement in group:
            row_results = (
                replace(result, precision=measurement.row.precision)
                for result in results
                if result.precision == measurement.runner.model.precision
            )
            measurement.update(settings_results=tuple(map(_redact_error, row_results)))


def _redact_error[Record: (BenchRow, SettingsResult)](record: Record) -> Record:
    return replace(record, error=DIRECTORY_PATTERN.sub(".../", record.error)) if record.error else record


def _get_parameter_count(model: Model) -> int:
    return model.card.parameters if model.card else count_parameters(model.path)


def _add_fp32_speedups(rows: list[BenchRow]) -> Iterable[BenchRow]:
    def get_key(row: BenchRow) -> object:
        return row.model, row.provider, row.size, row.batch_size, row.threads, row.concurrency

    fp32_latencies = {get_key(row): row.p50_ms for row in rows if row.precision == "fp32"}
    for row in rows:
        fp32_ms = fp32_latencies.get(get_key(row))
        yield replace(row, speed_against_fp32=fp32_ms / row.p50_ms) if fp32_ms and row.p50_ms else row
