"""Stratified k-fold cross-validation. Each fold is a run of its own, trained from the same initial weights."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from toolkit import files
from toolkit.data.dataset import TEST, TRAIN, UNUSED, Dataset
from toolkit.data.provenance import create_data_record
from toolkit.data.splits import Splits, assign_folds, sample_stratified
from toolkit.errors import ToolkitError
from toolkit.evaluation.intervals import compute_mean_interval
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.crossval_results import AccuracyDifference, CrossvalModel, CrossvalResult, FoldResult
from toolkit.records.migrations import from_json
from toolkit.records.networks import get_short_name
from toolkit.records.runs import Run, RunRecord, create_unique_directory, get_runs_directory, read_run, slugify
from toolkit.training.checkpoints import write_initial_checkpoint
from toolkit.training.distributed import SINGLE_PROCESS_GROUP
from toolkit.training.options import ExecutionContext, TrainOptions
from toolkit.training.plan import TrainingPlan
from toolkit.training.run_lifecycle import FEATURES_FILE_NAME, train_run

PLAN_FILE_NAME = "plan.json"
RESULT_FILE_NAME = "result.json"


@dataclass(frozen=True)
class Study:
    """The contents of plan.json: each network's first fold, from which the others follow."""

    folds: int
    limit: int | None
    records: tuple[RunRecord, ...]
    format: int = 4

    def get_settings(self) -> object:
        """What must match for one study to be the continuation of another."""
        return (
            self.folds,
            self.limit,
            [
                (record.network, record.recipe, record.sizes, record.seed, record.data.fingerprint)
                for record in self.records
            ],
        )


def create_fold_splits(dataset: Dataset, folds: int, limit: int | None) -> list[Splits]:
    parts = [
        sample_stratified(np.flatnonzero(dataset.source_splits == split), dataset.labels, limit)
        for split in np.unique(dataset.source_splits)
    ]
    used_indices = np.sort(np.concatenate(parts))
    fold_indices = assign_folds(dataset, used_indices, folds)
    splits = []
    for fold in range(folds):
        assignment = np.full(len(dataset.labels), UNUSED, np.uint8)
        assignment[used_indices] = np.where(fold_indices == fold, TEST, TRAIN)
        splits.append(Splits(dataset, assignment, dataset.labels))
    return splits


def read_study(directory: Path) -> Study:
    return from_json(files.read_bytes(directory / PLAN_FILE_NAME), Study, directory / PLAN_FILE_NAME)


def _list_unfinished_studies() -> list[Path]:
    plan_paths = sorted(
        (get_runs_directory() / "crossval").glob(f"*/{PLAN_FILE_NAME}"), key=lambda path: -path.stat().st_mtime
    )
    return [path.parent for path in plan_paths if not path.with_name(RESULT_FILE_NAME).exists()]


def find_study(name: str) -> Path:
    """The named study's directory or, for an empty name, the newest unfinished one's."""
    for directory in [get_runs_directory() / "crossval" / name, Path(name)] if name else _list_unfinished_studies():
        if (directory / PLAN_FILE_NAME).is_file():
            return directory
    raise ToolkitError(
        f"No cross-validation {f'named {name}' if name else 'is unfinished'} in {get_runs_directory() / 'crossval'}."
    )


def open_study_directory(plans: list[TrainingPlan], folds: int, options: TrainOptions) -> Path:
    """The directory of the same study, if that was interrupted, and otherwise a new one."""
    name = options.name
    study = Study(folds, options.limit, tuple(replace(plan.record, origin="crossval") for plan in plans))
    for directory in _list_unfinished_studies():
        try:
            if name in (None, directory.name) and read_study(directory).get_settings() == study.get_settings():
                return directory
        except ToolkitError:
            continue  # a damaged study is not this one
    archs = slugify("-".join(get_short_name(record.network.arch) for record in study.records))
    directory_name = name or f"{archs}-{slugify(study.records[0].data.name)}"
    directory = create_unique_directory(get_runs_directory() / "crossval", directory_name, exact=name is not None)
    for plan in plans:
        write_initial_checkpoint(_get_initial_weights_path(directory, plan.record), plan.initial_weights)
    files.write_bytes(directory / PLAN_FILE_NAME, files.to_json(study))
    return directory


def _get_initial_weights_path(directory: Path, record: RunRecord) -> Path:
    return directory / f"{slugify(record.network.arch)}.safetensors"


def _get_features_path(directory: Path, record: RunRecord) -> Path:
    return directory / f"{slugify(record.network.arch)}.{FEATURES_FILE_NAME}"


def _get_fold_directory(directory: Path, record: RunRecord, fold: int) -> Path:
    return directory / f"{slugify(record.network.arch)}-fold{fold + 1}"


def train_folds(
    directory: Path, study: Study, splits: list[Splits], context: ExecutionContext, progress: ProgressCallback
) -> None:
    """Train this process's share of the folds that are not finished, and wait for the other processes."""
    processes = context.processes
    single_process_context = replace(context, processes=SINGLE_PROCESS_GROUP)
    jobs = [(record, fold) for record in study.records for fold in range(study.folds)]
    for record, fold in jobs[processes.rank :: processes.size]:
        fold_directory = _get_fold_directory(directory, record, fold)
        if not (fold_directory / "run.json").exists():
            if (weights_path := _get_initial_weights_path(directory, record)).exists():
                files.write_bytes(Run(fold_directory, record).checkpoint_path, files.read_bytes(weights_path))
            Run(fold_directory, record).save_record(
                replace(record, data=create_data_record(splits[fold]), seed=record.seed + fold)
            )
        features_path = _get_features_path(directory, record)
        run = train_run(read_run(fold_directory), splits[fold], single_process_context, progress, features_path)
        score = run.record.results[0]
        progress(LogMessage(f"{record.network.arch}, fold {fold + 1} of {study.folds}: {score.top1:.2%} held out"))
    processes.all_gather(None)


def write_study_result(directory: Path, study: Study) -> CrossvalResult:
    models = [
        _summarize_folds(
            record, [read_run(_get_fold_directory(directory, record, fold)) for fold in range(study.folds)]
        )
        for record in study.records
    ]
    scores = [
        np.array([fold.top1 if fold.balanced_accuracy is None else fold.balanced_accuracy for fold in model.folds])
        for model in models
    ]
    differences = [
        # Folds share most of their training images, so the plain interval is too narrow (Nadeau and Bengio).
        AccuracyDifference(
            first.arch,
            second.arch,
            float(np.mean(first_scores - second_scores)),
            compute_mean_interval(first_scores - second_scores, 1 / (study.folds - 1)),
        )
        for index, (first, first_scores) in enumerate(zip(models, scores, strict=True))
        for second, second_scores in zip(models[index + 1 :], scores[index + 1 :], strict=True)
    ]
    record = study.records[0]
    image_count = sum(fold.total for fold in models[0].folds)
    result = CrossvalResult(
        record.created,
        directory.name,
        record.data.name,
        image_count,
        record.seed,
        record.device,
        tuple(models),
        tuple(differences),
    )
    files.write_bytes(directory / RESULT_FILE_NAME, files.to_json(result, 0))
    for record in study.records:
        _get_initial_weights_path(directory, record).unlink(missing_ok=True)
        _get_features_path(directory, record).unlink(missing_ok=True)
    return result


def _summarize_folds(record: RunRecord, runs: list[Run]) -> CrossvalModel:
    folds = []
    for run in runs:
        score = run.require_finished().record.results[0]
        folds.append(FoldResult(score.correct, score.total, score.top1, score.balanced, tuple(run.read_history())))
    top1 = [fold.top1 for fold in folds]
    balanced = [fold.balanced_accuracy for fold in folds if fold.balanced_accuracy is not None]
    mean_balanced = float(np.mean(balanced)) if balanced else None
    mean = float(np.mean(top1))
    deviation = float(np.std(top1, ddof=1))
    return CrossvalModel(
        record.network.arch, record.recipe, record.main_size, mean, deviation, mean_balanced, tuple(folds)
    )
