"""Reading and saving the results of `bench`, `tune` and `crossval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolkit import files
from toolkit.errors import ToolkitError
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.bench_results import BenchResult
from toolkit.records.crossval_results import CrossvalResult
from toolkit.records.migrations import from_json
from toolkit.records.runs import Run
from toolkit.records.tune_results import TuneResult

StoredResult = BenchResult | TuneResult | CrossvalResult
RESULT_TYPES: dict[str, type[StoredResult]] = {"bench": BenchResult, "tune": TuneResult, "crossval": CrossvalResult}


@dataclass(frozen=True)
class _KindHeader:
    kind: Literal["bench", "tune", "crossval"]


def read_result(path: Path) -> StoredResult:
    data = files.read_bytes(path)
    return from_json(data, RESULT_TYPES[from_json(data, _KindHeader, path).kind], path)


def save_result(run: Run, result: BenchResult | TuneResult) -> Path:
    timestamp = result.created[:23].replace("-", "").replace(":", "")
    path = run.directory / "results" / f"{result.kind}-{timestamp}.json"
    files.write_bytes(path, files.to_json(result, 0))
    return path


def try_save_result(run: Run, result: BenchResult | TuneResult, progress: ProgressCallback) -> None:
    """Save `result` in the directory of `run`. A failure is only logged, so that a read-only run can be measured."""
    try:
        progress(LogMessage(f"Saved {save_result(run, result)}"))
    except ToolkitError as error:
        progress(LogMessage(f"The result was not saved. {error}"))


def read_latest_result(run: Run, kind: str) -> StoredResult | None:
    paths = sorted((run.directory / "results").glob(f"{kind}-*.json"))
    return read_result(paths[-1]) if paths else None
