"""A run on disk: its record, its files, and lookup by name."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Literal

import msgspec

from toolkit import files
from toolkit.errors import ToolkitError, format_truncated_list, summarize_error
from toolkit.records.cards import PRECISIONS
from toolkit.records.datasets import DataRecord
from toolkit.records.migrations import from_json
from toolkit.records.networks import ModelSource
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.recipes import Recipe
from toolkit.records.sizes import Size, format_size

RESERVED_NAMES = ("reference", "crossval")
TRAIN_HINT = "Train one: toolkit train --arch residual25"


@dataclass(frozen=True)
class AccuracyResult:
    size: Size
    correct: int
    total: int
    balanced: float | None = None  # mean recall; only on unbalanced data

    @property
    def top1(self) -> float:
        return self.correct / self.total


@dataclass(frozen=True)
class EpochRecord:
    """A row of history.csv. The validation and test accuracies are measured at the main size."""

    epoch: int
    train_loss: float
    train_accuracy: float
    validation_accuracy: float | None
    test_accuracy: float | None
    lr: float
    seconds: float

    @property
    def held_out_accuracy(self) -> float | None:
        return self.test_accuracy if self.validation_accuracy is None else self.validation_accuracy


def _parse_epoch(row: dict[str, str]) -> EpochRecord:
    return msgspec.convert({column: value or None for column, value in row.items()}, EpochRecord, strict=False)


@dataclass(frozen=True)
class RunRecord:
    """The contents of run.json."""

    state: Literal["training", "finished", "failed"]
    origin: Literal["train", "tune", "crossval"]
    created: str  # identical for all runs of one `train` invocation
    network: ModelSource
    classes: tuple[str, ...]
    data: DataRecord
    recipe: Recipe
    preparation: PreprocessingConfig
    sizes: tuple[Size, ...]
    main_size: Size
    seed: int
    device: str
    versions: dict[str, str]
    threads: int = 1
    processes: int = 1
    parent: str | None = None
    finished: str | None = None
    seconds: float | None = None
    weights_sha256: str | None = None
    results: tuple[AccuracyResult, ...] = ()  # on the test split
    error: str | None = None
    chosen_epoch: int | None = None  # with `keep_best`, the epoch whose weights were kept; 0 is the initial weights
    temperature: float | None = None  # fitted on validation images, and already folded into the last layer
    fingerprints_sha256: str | None = None  # None if the run stores no fingerprints
    format: int = 4


@dataclass(frozen=True)
class Run:
    directory: Path
    record: RunRecord

    def __repr__(self) -> str:
        record = self.record
        scores = ", ".join(f"{score.top1:.1%} at {format_size(score.size)}" for score in record.results)
        status = f"test top-1 {scores}" if scores else record.state
        return f"<Run {self.name}: {record.network.arch} on {record.data.name}, {status}>"

    @property
    def name(self) -> str:
        directory = self.directory.resolve()
        return f"reference/{directory.name}" if directory.parent.name == "reference" else directory.name

    @property
    def cli_argument(self) -> str:
        """The command-line argument that identifies this run: its name if that resolves to it, else its directory."""
        return (
            self.name
            if (get_runs_directory() / self.name).resolve() == self.directory.resolve()
            else str(self.directory)
        )

    @property
    def weights_path(self) -> Path:
        return self.directory / "weights.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "checkpoint.safetensors"

    @property
    def fingerprints_path(self) -> Path:
        return self.directory / "fingerprints.bin"

    def get_export_path(self, precision: str) -> Path:
        return self.directory / f"model.{precision}.onnx"

    def list_exported_precisions(self) -> list[str]:
        """Return the precisions that have an exported file."""
        return [precision for precision in PRECISIONS if self.get_export_path(precision).is_file()]

    def save_record(self, record: RunRecord) -> "Run":
        """Write `record` to run.json, and return a copy of this run that holds it."""
        files.write_bytes(self.directory / "run.json", files.to_json(record))
        return replace(self, record=record)

    def write_history(self, epochs: Sequence[EpochRecord]) -> None:
        text = files.to_csv([field.name for field in fields(EpochRecord)], map(astuple, epochs))
        files.write_bytes(self.directory / "history.csv", text.encode())

    def read_history(self) -> list[EpochRecord]:
        path = self.directory / "history.csv"
        if not path.exists():
            return []
        try:
            rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
            return [_parse_epoch(row) for row in rows]
        except (msgspec.ValidationError, UnicodeDecodeError, csv.Error) as error:
            raise ToolkitError(f"{path} is damaged ({summarize_error(error)}). Restore or delete it.") from error

    def require_finished(self) -> "Run":
        if self.record.state == "failed":
            raise ToolkitError(f"Run {self.name} failed. {self.record.error}")
        if self.record.state != "finished":
            raise ToolkitError(
                f"Run {self.name} is not finished. Continue it: toolkit train --resume {self.cli_argument}"
            )
        return self

    def require_intact_weights(self) -> None:
        if (
            not self.weights_path.is_file()
            or files.compute_file_sha256(self.weights_path) != self.record.weights_sha256
        ):
            raise ToolkitError(
                f"{self.weights_path} is missing, damaged or not what this run trained. Restore it or train again."
            )


def get_runs_directory() -> Path:
    return Path(os.environ.get("TOOLKIT_RUNS") or "trained")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if the process dies."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise ToolkitError(f"Another process is training {directory}. Wait for it or stop it.") from None
    with lock:
        yield


def validate_run_name(name: str) -> None:
    if (
        re.search(r"[/\\:\x00-\x1f\x7f]|^[.\- ]|[. ]$|\.(onnx|json)$", name)
        or not 0 < len(os.fsencode(name)) <= 200
        or name.lower() in RESERVED_NAMES
    ):
        raise ToolkitError(
            f"{name!r} cannot name a run. Use a plain directory name without / \\ or :, "
            "not starting with . or -, and not reference or crossval."
        )


def slugify(text: str) -> str:
    """Convert `text` to a string that is safe in a directory name."""
    return re.sub(r"[^\w-]+", "-", text)[:40].strip("-") or "data"


def create_unique_directory(parent: Path, name: str, *, exact: bool) -> Path:
    """Create the directory `name` in `parent`. If it exists, raise if `exact`, else try `name-2`, `name-3`..."""
    validate_run_name(name)
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise files.create_write_error(parent, error) from error
    for suffix in itertools.count(1):
        directory = parent / (name if suffix == 1 else f"{name}-{suffix}")
        try:
            directory.mkdir()
            break
        except FileExistsError:
            if exact:
                raise ToolkitError(
                    f"{directory} exists, and runs are never overwritten. Choose another --name."
                ) from None
        except OSError as error:
            raise files.create_write_error(directory, error) from error
    return directory


def read_run(directory: Path) -> Run:
    path = directory / "run.json"
    return Run(directory, from_json(files.read_bytes(path), RunRecord, path))


def find_run(name: str | os.PathLike[str]) -> Run:
    """Return the run whose name or directory is `name`."""
    for directory in (get_runs_directory() / name, Path(name)):
        if (directory / "run.json").is_file():
            return read_run(directory)
    run_names = [run.name for run in (*reversed(list_runs()[0]), *list_runs(reference=True)[0])]
    run_names.sort(key=lambda run_name: os.fspath(name) not in run_name)  # names that contain `name` first
    remedy = f"There are: {format_truncated_list(run_names)}." if run_names else TRAIN_HINT
    raise ToolkitError(f"No run named {name} in {get_runs_directory()}. {remedy}")


def find_run_by_weights(sha256: str, directory: Path) -> Run | None:
    """Return the run whose weights hash to `sha256`. Searches `directory`, then the runs directory."""
    runs = list_runs()[0]
    with suppress(ToolkitError):
        runs.insert(0, read_run(directory))
    return next((run for run in runs if run.record.weights_sha256 == sha256), None)


def list_runs(*, reference: bool = False) -> tuple[list[Run], dict[Path, str]]:
    """Return the readable runs, oldest first, and the error message for each unreadable run directory."""
    runs = []
    errors = {}
    root = get_runs_directory() / "reference" if reference else get_runs_directory()
    for path in sorted(root.glob("*/run.json")):
        try:
            runs.append(read_run(path.parent))
        except ToolkitError as error:
            errors[path.parent] = str(error)
    return sorted(runs, key=lambda run: run.record.created), errors


def find_latest_runs(*, unfinished: bool = False) -> list[Run]:
    """Return the runs of the latest `train` invocation. With `unfinished`, consider only unfinished runs."""
    runs, errors = list_runs()
    runs = [run for run in runs if run.record.origin == "train" and (not unfinished or run.record.state == "training")]
    # A newer damaged record may be the intended run, so do not fall back to an older one.
    latest_mtime = (runs[-1].directory / "run.json").stat().st_mtime if runs else 0.0
    for directory, error_message in errors.items():
        if (directory / "run.json").stat().st_mtime >= latest_mtime:
            raise ToolkitError(f"{error_message} Or name the run that you mean.")
    if not runs:
        raise (
            ToolkitError(f"No unfinished run in {get_runs_directory()}.")
            if unfinished
            else _create_no_runs_error("run")
        )
    return [run for run in runs if run.record.created == runs[-1].record.created]


def list_finished_runs() -> list[Run]:
    runs = [run for run in list_runs()[0] if run.record.state == "finished"]
    if not runs:
        raise _create_no_runs_error("finished run")
    return runs


def _create_no_runs_error(description: str) -> ToolkitError:
    reference_runs = list_runs(reference=True)[0]
    alternative = f"\nOr name a shipped model, such as {reference_runs[0].name}." if reference_runs else ""
    return ToolkitError(f"No {description} in {get_runs_directory()} yet. {TRAIN_HINT}{alternative}")
