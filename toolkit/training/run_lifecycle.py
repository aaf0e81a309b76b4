"""Runs from start to finish: directories, checkpoints, resuming and test results."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from toolkit import files
from toolkit.data.dataset import TEST, VALIDATION
from toolkit.data.leakage import SeenImages
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError, summarize_error
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.metrics import compute_accuracy, compute_balanced_accuracy
from toolkit.models.weights import serialize_tensors
from toolkit.progress import LogMessage, ProgressCallback, ProgressUpdate
from toolkit.records.networks import get_short_name
from toolkit.records.runs import (
    AccuracyResult,
    EpochRecord,
    Run,
    RunRecord,
    create_unique_directory,
    get_runs_directory,
    lock_directory,
    read_run,
    slugify,
)
from toolkit.records.sizes import Size, compute_area, format_sizes, select_representative_sizes
from toolkit.training.accurate import FrozenFit, fit_accurate_network
from toolkit.training.calibration import calibrate_last_layer
from toolkit.training.checkpoints import (
    CHECKPOINT_SECONDS,
    INITIAL_PREFIX,
    CheckpointWriter,
    read_checkpoint,
    select_prefixed,
    write_initial_checkpoint,
)
from toolkit.training.devices import describe_device
from toolkit.training.evaluator import Evaluator
from toolkit.training.feature_cache import FeatureCache
from toolkit.training.model_builder import build_initial_network, has_classifier_weights
from toolkit.training.options import ExecutionContext
from toolkit.training.plan import TrainingPlan
from toolkit.training.trainer import DIVERGENCE_CHECK_INTERVAL, DivergedError, Trainer

FEATURES_FILE_NAME = "features.safetensors"


def format_run_header(run: Run, context: ExecutionContext) -> str:
    record, data = run.record, run.record.data
    processes_text = f", {context.processes.size} processes" if context.processes.size > 1 else ""
    length_text = f"{record.recipe.epochs} epochs" if record.recipe.epochs else "a linear probe on frozen features"
    return (
        f"Training {run.name} on {data.name}: {data.train:,} images, {len(record.classes):,} classes "
        f"({data.validation:,} for validation, {data.test:,} for testing)\n"
        f"Recipe {record.recipe.name}, {length_text} at size {format_sizes(record.sizes)}; "
        f"device {describe_device(context.device, record.recipe.mixed_precision)}{processes_text}"
    )


def create_runs(plans: list[TrainingPlan], name: str | None, seen: SeenImages) -> list[Run]:
    """A directory for each plan. With several, `name` is a prefix. Either all are made or none."""
    records = [plan.record for plan in plans]
    directories: list[Path] = []
    try:
        for record in records:
            arch = slugify(get_short_name(record.network.arch))
            directory_name = f"{arch}-{slugify(record.data.name)}"
            if name is not None:
                directory_name = f"{name}-{arch}" if len(records) > 1 else name
            directories.append(create_unique_directory(get_runs_directory(), directory_name, exact=name is not None))
    except ToolkitError:
        for directory in directories:
            directory.rmdir()
        raise
    runs = [Run(directory, record) for directory, record in zip(directories, records, strict=True)]
    for run, plan in zip(runs, plans, strict=True):
        write_initial_checkpoint(run.checkpoint_path, plan.initial_weights)
    return [run.save_record(seen.save_fingerprints(run)) for run in runs]


def train_run(
    run: Run, splits: Splits, context: ExecutionContext, progress: ProgressCallback, features_path: Path | None = None
) -> Run:
    """Train `run` from its checkpoint, or from the beginning, to the end. Only rank 0 writes.

    `features_path` caches the features of the initial weights, for runs that share those and their data set. By default
    the run has a file of its own until it ends.
    """
    device, processes = context.device, context.processes
    with ExitStack() as stack, _translate_memory_errors():
        if processes.is_rank_zero:
            stack.enter_context(lock_directory(run.directory))
            if (run := read_run(run.directory)).record.state != "training":
                return run.require_finished()
            files.remove_partial_files(run.directory)
        checkpoint = processes.run_on_rank_zero(lambda: read_checkpoint(run.checkpoint_path))
        recipe = run.record.recipe
        if (run.record.parent or recipe.init in ("linear probe", "tuned linear probe")) and not checkpoint:
            raise ToolkitError(f"{run.checkpoint_path} is missing, and held the weights to start from. Train again.")
        if device.type == "cpu" and "cpu" in run.record.device and run.record.threads <= (os.cpu_count() or 1):
            torch.set_num_threads(run.record.threads)  # the order of sums, and so the weights, depend on it
        has_steps = "step" in checkpoint
        weights = select_prefixed("network." if has_steps else INITIAL_PREFIX, checkpoint)
        network = build_initial_network(splits, run.record, context, weights)
        inherits_classifier = has_classifier_weights(run.record, weights)
        del weights
        if not has_steps:
            checkpoint.clear()
        test_images = ImageSet.from_split(splits, TEST)
        predict = partial(Evaluator(network, run.record.preparation, context).predict, test_images)
        if recipe.init == "tuned linear probe" and not has_steps:
            start_time = time.perf_counter()
            cache = FeatureCache(context, progress, features_path or run.directory / FEATURES_FILE_NAME)
            fit = fit_accurate_network(
                network, splits, run.record, context, progress, cache=cache, inherits_classifier=inherits_classifier
            )
            progress(LogMessage(_format_fit(fit, ImageSet.from_split(splits, VALIDATION))))
            run = _record_fit(run, fit, time.perf_counter() - start_time, context)
            if features_path and not recipe.epochs:  # the other runs need the test images' features too
                predict = partial(_predict_from_features, fit, cache, test_images)
        if recipe.epochs:
            run = _train_epochs(run, Trainer(network, splits, run.record, context), checkpoint, progress)
        results = compute_test_scores(run.record, test_images, predict)
        return _finish_run(run, network, results, context)


def _format_fit(fit: FrozenFit, validation_images: ImageSet) -> str:
    text = f"Linear probe: L2 penalty {fit.l2_penalty:g}, chosen on {fit.held_out_count:,} held-out predictions"
    if not len(validation_images):
        return text
    predictions = fit.validation_logits.argmax(axis=1)
    accuracy = compute_accuracy(predictions, validation_images.labels, balanced=validation_images.is_unbalanced)
    return f"{text}; validation {accuracy:.1%}"


def _record_fit(run: Run, fit: FrozenFit, seconds: float, context: ExecutionContext) -> Run:
    """Store what the probe chose now, since a run that resumes in a later epoch does not fit it again."""
    record = replace(
        run.record,
        recipe=replace(run.record.recipe, l2_penalty=fit.l2_penalty),
        temperature=fit.temperature if fit.held_out_count else None,
        seconds=seconds,
    )
    if context.processes.is_rank_zero:
        run.write_history(())
        run.save_record(record)
    return replace(run, record=record)


def _predict_from_features(fit: FrozenFit, cache: FeatureCache, images: ImageSet, size: Size) -> np.ndarray:
    features = cache.get_features(images, size, fit.probed_network.extract_features)
    return fit.classifier.compute_logits(features).argmax(dim=1).numpy()


def _train_epochs(run: Run, trainer: Trainer, checkpoint: dict[str, Tensor], progress: ProgressCallback) -> Run:
    """Leave the chosen, calibrated weights in the network. `checkpoint` is resumed, if it has entries, and emptied."""
    record = run.record
    if checkpoint:
        trainer.load_state_dict(checkpoint)
        checkpoint.clear()
        progress(LogMessage(f"Resuming at step {trainer.step:,} of {trainer.sampler.step_count:,}"))
    try:
        _train_with_checkpoints(run, trainer, progress)
    except DivergedError as error:
        if trainer.processes.is_rank_zero:
            run.save_record(replace(record, state="failed", error=str(error)))
            _delete_intermediate_files(run)
        raise
    chosen_epoch = trainer.restore_best_weights()
    if chosen_epoch is not None:
        progress(
            LogMessage(f"Validation chose the weights of {f'epoch {chosen_epoch}' if chosen_epoch else 'the start'}.")
        )
    if trainer.processes.is_rank_zero:
        run.write_history(trainer.history)
    # A tuned linear probe is already calibrated, on more images than the validation split has.
    is_calibrated = chosen_epoch == 0 and record.recipe.init == "tuned linear probe"
    temperature = record.temperature if is_calibrated else calibrate_last_layer(trainer)
    seconds = (record.seconds or 0.0) + trainer.seconds
    return replace(run, record=replace(record, seconds=seconds, chosen_epoch=chosen_epoch, temperature=temperature))


def _train_with_checkpoints(run: Run, trainer: Trainer, progress: ProgressCallback) -> None:
    processes = trainer.processes
    task = f"Training {run.name}"
    last_save_time = time.monotonic()
    progress(ProgressUpdate(task, trainer.step, trainer.sampler.step_count))
    if trainer.step == 0 and trainer.recipe.keep_best and (initial_accuracy := trainer.run_validation()) is not None:
        progress(LogMessage(f"before the first epoch: validation {initial_accuracy:.1%}"))
    with CheckpointWriter(run) as writer, closing(trainer.iterate_steps()) as steps:
        for epoch in steps:
            is_overdue = time.monotonic() - last_save_time > CHECKPOINT_SECONDS
            if processes.size > 1:  # all ranks must agree, which takes a round trip
                is_overdue = trainer.step % DIVERGENCE_CHECK_INTERVAL == 0 and processes.all_gather(is_overdue)[0]
            if epoch or is_overdue:
                state = trainer.state_dict()
                last_save_time = time.monotonic()
                if processes.is_rank_zero:
                    writer.save(state, trainer.history)
            progress(ProgressUpdate(task, trainer.step, trainer.sampler.step_count))
            if epoch:
                progress(LogMessage(format_epoch(epoch, run.record.recipe.epochs)))


def compute_test_scores(
    record: RunRecord, test_images: ImageSet, predict: Callable[[Size], np.ndarray]
) -> tuple[AccuracyResult, ...]:
    """Test accuracy at the smallest, middle, largest and main sizes. A fold has only the last."""
    labels = test_images.labels
    scores = []
    other_sizes = () if record.origin == "crossval" else select_representative_sizes(record.sizes)
    for size in sorted({record.main_size, *other_sizes}, key=compute_area):
        predictions = predict(size)
        balanced = compute_balanced_accuracy(predictions, labels) if test_images.is_unbalanced else None
        scores.append(AccuracyResult(size, int((predictions == labels).sum()), len(labels), balanced))
    return tuple(scores)


def _finish_run(run: Run, network: nn.Module, results: tuple[AccuracyResult, ...], context: ExecutionContext) -> Run:
    weights = serialize_tensors(network.state_dict())
    record = replace(
        run.record,
        state="finished",
        finished=files.get_utc_timestamp(),
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        results=results,
    )
    if context.processes.is_rank_zero:
        if record.origin != "crossval":
            files.write_bytes(run.weights_path, weights)
        run.save_record(record)
        _delete_intermediate_files(run)
    return replace(run, record=record)


def _delete_intermediate_files(run: Run) -> None:
    run.checkpoint_path.unlink(missing_ok=True)
    (run.directory / FEATURES_FILE_NAME).unlink(missing_ok=True)


def format_epoch(epoch: EpochRecord, epochs: int) -> str:
    accuracies = {"validation": epoch.validation_accuracy, "test": epoch.test_accuracy}
    scores = "".join(f"  {name} {value:.1%}" for name, value in accuracies.items() if value is not None)
    number = f"{epoch.epoch:>{len(str(epochs))}}/{epochs}"
    return (
        f"epoch {number}  loss {epoch.train_loss:.3f}  train {epoch.train_accuracy:.1%}{scores}  {epoch.seconds:.0f} s"
    )


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ToolkitError(
            f"The GPU ran out of memory ({summarize_error(error, 60)}) Lower --batch-size or --input-size."
        ) from error
