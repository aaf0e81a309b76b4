"""The stored result of `tune`."""

import warnings
from dataclasses import dataclass
from typing import Literal

from toolkit.errors import ToolkitError
from toolkit.records.accuracy_checks import AccuracyCheckResult
from toolkit.records.bench_results import (
    Environment,
)
from toolkit.records.representation import format_record
from toolkit.records.serving import ServingLatency
from toolkit.records.settings import SessionSettings, SettingsResult
from toolkit.records.sizes import Size


@dataclass(frozen=True)
class Candidate:
    """One network, precision, size and session configuration, as `tune` measured it."""

    network: str
    precision: str
    size: Size
    height: int
    width: int
    provider: str
    threads: int
    pinned: dict[str, int]  # the session's free-dimension overrides; empty for none
    p50_ms: float
    p90_ms: float | None
    validation: float | None  # accuracy; balanced on unbalanced data
    agreement: float | None  # with the original, on validation and unlabelled images
    acceptable: bool
    frontier: bool = False
    model: str | None = None  # the ONNX file, if it was kept
    test: float | None = None
    fate: str | None = None  # why it was selected or rejected
    loss_ruled_out: float | None = None  # the 95% upper confidence bound of the accuracy drop
    epochs: int | None = None  # total training epochs of a student's weights, at all sizes
    settings: SessionSettings | None = None  # None in older results
    settings_results: tuple[SettingsResult, ...] = ()  # only for finalists
    drop_bound: float | None = None  # the 80% upper bound of the accuracy drop that --keep-accuracy is tested against
    p90_bound_ms: float | None = None  # the 95% upper bound of p90 that --max-latency is tested against
    serving: ServingLatency | None = None  # only for the baseline and the chosen candidate, and only with data

    def __repr__(self) -> str:
        return format_record(self, "network precision size provider threads p50_ms validation test model")


@dataclass(frozen=True)
class StudentStatus:
    """A network at one size that `tune` considered training."""

    network: str
    size: Size | None
    p50_ms: float | None  # before training
    fate: str
    skip_reason: str | None = None  # set if the search did not train it


@dataclass(frozen=True)
class TuneResult:
    created: str
    environment: Environment
    source: str
    keep_accuracy: float | None
    max_latency_ms: float | None
    minutes: float
    seconds: float
    baseline: Candidate
    chosen: Candidate
    candidates: tuple[Candidate, ...]
    run: str | None  # the new run, if a derived network was selected
    test: AccuracyCheckResult | None
    met_target: bool
    interrupted: bool = False
    students: tuple[StudentStatus, ...] = ()
    baseline_run: str | None = None  # the run that holds `baseline.model`; None for a standalone ONNX file
    test_balanced_interval: tuple[float, float] | None = None  # 95%, of `test.candidate` if it is a balanced accuracy
    kind: Literal["tune"] = "tune"
    format: int = 2

    def __repr__(self) -> str:
        return format_record(self, "source met_target chosen baseline run")

    def get_served(self) -> tuple[Candidate, str | None]:
        """Return the candidate to deploy and its run: `chosen` if `met_target`, otherwise `baseline`."""
        return (self.chosen, self.run) if self.met_target else (self.baseline, self.baseline_run)

    def __fspath__(self) -> str:
        """Return the served candidate's path, so that the result is accepted as a model. Warns unless `met_target`."""
        path = self.get_served()[0].model
        if path is None:  # stored by a release that did not keep an unexported original
            raise ToolkitError(f"tune missed its goal, and {self.source} had no fp32 export. Export it, and name it.")
        if not self.met_target:
            warnings.warn(
                f"tune missed its goal, so its result stands for the original, {path}. "
                f"To use the model that missed, name {self.run or self.chosen.model}.",
                stacklevel=2,
            )
        return path
