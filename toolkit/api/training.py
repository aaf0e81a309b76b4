"""`toolkit.train` and `toolkit.cross_validate`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from toolkit.api.arguments.common import ColumnArguments
from toolkit.api.arguments.training import CrossValidateArguments, TrainArguments, TrainingArguments
from toolkit.api.context import open_progress_reporter, preserve_torch_state, resolve_model
from toolkit.api.options import accept_fields_of, get_options
from toolkit.api.validation import ModelName
from toolkit.errors import ToolkitError
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.crossval_results import CrossvalResult
from toolkit.records.data_sources import DataSourceLike
from toolkit.records.networks import is_factory
from toolkit.records.runs import Run, find_latest_runs, find_run, lock_directory

if TYPE_CHECKING:
    from toolkit.data.splits import Splits
    from toolkit.training.options import ExecutionContext, TrainOptions

DEMO_DATA_NOTE = """This is demo data: a tenth of Fashion-MNIST. To train on a full data set:
  toolkit train --arch residual25 --dataset cifar10
  toolkit train --arch spp --dataset mnist
  toolkit train --arch residual25 --dataset cifar10 --recipe classic"""
DEFAULT_FOLD_COUNT = 10
OPTIONS_ALLOWED_ON_RESUME = {"resume", "dataset", *get_options(ColumnArguments), "module", "device", "compile"}


@accept_fields_of(TrainArguments)
def train(arguments: TrainArguments) -> Run | list[Run]:
    """Train a network and return its `Run`, or a list of runs if there are several networks.

    The keywords are the options of `toolkit train`, and None leaves a value to the recipe and the data. `resume` is an
    unfinished run, or True for the newest. `on_finish` is called with each run as it ends, on rank 0 only.

        run = toolkit.train(dataset="photos")
    """
    source = arguments.create_source(arguments.dataset)
    if arguments.resume:
        _reject_changed_settings(arguments)
        options = None
        runs = _find_unfinished_runs(arguments.resume)
    else:
        options = _create_train_options(arguments, arguments.init)

    from toolkit.data.leakage import describe_leakage
    from toolkit.training.run_lifecycle import format_run_header, train_run

    finished_runs = []
    with _open_execution_context(arguments) as (context, progress):
        if options:
            runs, splits = _create_runs(options, context, progress)
        else:
            splits = _load_recorded_splits(runs[0], source, progress)
        for text in describe_leakage(splits):
            progress(LogMessage(text))
        for run in runs:
            progress(LogMessage(format_run_header(run, context)))
            if splits.dataset.source == "sample" and run is runs[0]:
                progress(LogMessage(DEMO_DATA_NOTE))
            try:
                finished_runs.append(train_run(run, splits, context, progress))
            except KeyboardInterrupt:
                resume_command = shlex.join(["toolkit", "train", "--resume", *format_module_option(arguments)])
                progress(LogMessage(f"To continue from the last checkpoint: {resume_command}"))
                raise
            if arguments.on_finish and context.processes.is_rank_zero:
                arguments.on_finish(finished_runs[-1])
    return finished_runs[0] if len(finished_runs) == 1 else finished_runs


@accept_fields_of(CrossValidateArguments)
def cross_validate(arguments: CrossValidateArguments) -> CrossvalResult:
    """Run stratified k-fold cross-validation of one or more networks, over all the images of a data set.

    The keywords are the options of `toolkit crossval`. The result has each network's `mean_top1`, `std_top1` and
    `folds` in `models`, and the paired `differences`. Repeating an interrupted call continues it, as does `resume`: its
    name, or True for the newest. `on_finish` is called with the result, on rank 0 only.

        result = toolkit.cross_validate(["spp", "maxpool"], "photos", folds=5)
    """
    source = arguments.create_source(arguments.dataset)
    if arguments.resume:
        _reject_changed_settings(arguments)
    options = None if arguments.resume else _create_train_options(arguments)

    from toolkit.data.leakage import describe_groups
    from toolkit.data.provenance import find_dataset
    from toolkit.training import folds
    from toolkit.training.distributed import SINGLE_PROCESS_GROUP
    from toolkit.training.plan import create_training_plans, open_training_dataset, require_same_data

    with _open_execution_context(arguments) as (context, progress):
        processes = context.processes
        if options:
            fold_count = arguments.folds or DEFAULT_FOLD_COUNT
            splits = folds.create_fold_splits(open_training_dataset(options, progress), fold_count, options.limit)
            require_same_data(splits[0].dataset, processes)
            fold_context = replace(context, processes=SINGLE_PROCESS_GROUP)  # each fold trains in one process
            plans = create_training_plans(options, splits[0], fold_context, progress)
            directory = processes.run_on_rank_zero(lambda: folds.open_study_directory(plans, fold_count, options))
        else:
            directory = folds.find_study("" if arguments.resume is True else str(arguments.resume))
        study = folds.read_study(directory)
        record = study.records[0]
        if not options or record.data.reading_rules != splits[0].dataset.rules:
            dataset = find_dataset(record.data, record.preparation.cap, progress, source)
            splits = folds.create_fold_splits(dataset, study.folds, study.limit)
        description = f"{record.data.name} ({record.data.train + record.data.test:,} images)"
        progress(
            LogMessage(f"{study.folds} folds of {description}, recipe {record.recipe.name}, device {record.device}")
        )
        for text in describe_groups(splits[0].dataset):
            progress(LogMessage(text))
        with lock_directory(directory) if processes.is_rank_zero else nullcontext():
            folds.train_folds(directory, study, splits, context, progress)
        result = processes.run_on_rank_zero(lambda: folds.write_study_result(directory, study))
    if arguments.on_finish and processes.is_rank_zero:
        arguments.on_finish(result)
    return result


def format_module_option(arguments: TrainingArguments) -> list[str]:
    """`--module SPEC` for a follow-up command on a run of the user's own network; otherwise empty."""
    modules = _list_importable_modules(arguments)
    return ["--module", modules[0]] if modules else []


def _list_importable_modules(arguments: TrainingArguments) -> tuple[str, ...]:
    """Every factory that the user has named, and that may therefore be imported."""
    return tuple(filter(None, [arguments.module, *filter(is_factory, arguments.arch)]))


def _create_train_options(arguments: TrainingArguments, init: ModelName | None = None) -> "TrainOptions":
    from toolkit.models.architectures import resolve_architectures
    from toolkit.training.options import TrainOptions

    if not arguments.arch and (arguments.head or arguments.levels):
        raise ToolkitError(
            "--head and --levels change a built-in network. Name it with --arch, as in --arch residual25."
        )
    for name in filter(is_factory, arguments.arch):
        if not (arguments.weights or arguments.random_weights or init):
            raise ToolkitError(f"--arch {name} needs either --weights FILE or --random-weights.")
    return TrainOptions(
        networks=tuple(resolve_architectures(arguments.arch, arguments.head, arguments.levels or None)),
        dataset=arguments.create_source(arguments.dataset) or "sample",
        recipe=arguments.recipe or "fast",
        preset=arguments.preset,
        epochs=arguments.epochs,
        sizes=arguments.input_size,
        batch_size=arguments.batch_size,
        lr=arguments.lr,
        flip=arguments.flip,
        seed=arguments.seed or 0,
        limit=arguments.limit,
        name=arguments.name,
        init=_read_current_run(init).require_finished() if init else None,
        weights=arguments.weights,
        random_weights=arguments.random_weights,
        normalization=arguments.normalize,
    )


def _reject_changed_settings(arguments: TrainingArguments) -> None:
    """A resumed run keeps its recorded settings, so passing one of them is an error."""
    for name, option in get_options(type(arguments)).items():
        if name not in OPTIONS_ALLOWED_ON_RESUME and getattr(arguments, name) != option.convert(None):
            raise ToolkitError(f"--resume continues with the recorded settings. Leave out {option.flags[-1]}.")


@contextmanager
def _open_execution_context(arguments: TrainingArguments) -> Iterator[tuple["ExecutionContext", ProgressCallback]]:
    """Select the device and join torchrun's process group, if any. Only rank 0 reports progress."""
    from toolkit.training.devices import choose_device, describe_unusable_gpu
    from toolkit.training.distributed import open_process_group
    from toolkit.training.options import ExecutionContext

    with (
        preserve_torch_state(),
        open_process_group(device := choose_device(arguments.device)) as processes,
        open_progress_reporter(processes.is_rank_zero and arguments.progress) as progress,
    ):
        if device.type == "cpu" and arguments.device is None and (reason := describe_unusable_gpu()):
            progress(LogMessage(reason))
        yield ExecutionContext(device, processes, arguments.compile, _list_importable_modules(arguments)), progress


def _create_runs(
    options: "TrainOptions", context: "ExecutionContext", progress: ProgressCallback
) -> tuple[list[Run], "Splits"]:
    from toolkit.data.sources import describe_layout
    from toolkit.training.plan import (
        create_training_plans,
        create_training_splits,
        open_training_dataset,
        require_same_data,
    )
    from toolkit.training.run_lifecycle import create_runs

    dataset = open_training_dataset(options, progress)
    require_same_data(dataset, context.processes)
    for text in describe_layout(dataset):
        progress(LogMessage(text))
    splits, seen_images = create_training_splits(options, dataset, progress)
    plans = create_training_plans(options, splits, context, progress)
    return context.processes.run_on_rank_zero(lambda: create_runs(plans, options.name, seen_images)), splits


def _load_recorded_splits(run: Run, new_location: DataSourceLike | None, progress: ProgressCallback) -> "Splits":
    from toolkit.data.provenance import find_dataset, restore_splits

    record = run.record
    return restore_splits(find_dataset(record.data, record.preparation.cap, progress, new_location), record.data)


def _find_unfinished_runs(resume: ModelName | bool) -> list[Run]:
    runs = find_latest_runs(unfinished=True) if isinstance(resume, bool) else [_read_current_run(resume)]
    if runs[0].record.state != "training":
        raise ToolkitError(f"{runs[0].require_finished().name} is already finished. To train it further, use --init.")
    return runs


def _read_current_run(model: ModelName) -> Run:
    """Read the run from disk even if `model` is a `Run`, whose record may be stale."""
    resolved = resolve_model(model)
    return find_run(resolved.directory.resolve() if isinstance(resolved, Run) else resolved)
