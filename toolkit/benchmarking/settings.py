"""Verify and time a back end's candidate session settings."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from toolkit.benchmarking.target import create_timing_target
from toolkit.evaluation.timing import TimingTask, summarize_latency, time_tasks
from toolkit.progress import ProgressCallback, ProgressUpdate, ignore_progress
from toolkit.records.settings import SessionSettings, SettingsResult
from toolkit.records.sizes import Shape
from toolkit.runtime.backends.base import Backend
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner
from toolkit.runtime.session import format_runtime_error

MAX_RELATIVE_ERROR = 0.02  # allows for the rounding of fp16 and TF32
SECONDS_PER_SETTING = 0.3


def create_timing_task(
    runner: Runner, tensors: list[np.ndarray], shape: Shape, seconds: float, concurrency: int = 1
) -> TimingTask:
    """A task that times `runner` for `seconds`, cycling through `tensors`. `shape` is their (height, width).

    The `concurrency` callers share the session of `runner`, unless its back end needs one for each.
    """
    settings = SessionSettings(runner.mode, runner.config.provider_options)
    other_runners = [
        runner.with_settings(settings) if needs_session_per_caller(runner.backend) else runner
        for _ in range(concurrency - 1)
    ]
    return TimingTask(
        runner.get_call(len(tensors[0]), shape),
        cycle(tensors).__next__,
        seconds,
        has_spinning_threads=runner.threads != 1,
        concurrent_calls=[other.get_call(len(tensors[0]), shape) for other in other_runners],
    )


def needs_session_per_caller(backend: Backend) -> bool:
    """Whether one session of `backend` runs its calls one at a time, while separate sessions use separate cores."""
    return not (backend.on_device or backend.runs_calls_in_parallel)


def measure_settings(
    models: Sequence[Model],
    backend: Backend,
    shape: Shape,
    *,
    batch_size: int = 1,
    threads: int = 1,
    seconds: float = SECONDS_PER_SETTING,
) -> list[SettingsResult]:
    """Verify and time each of `backend.list_settings()` for each of `models`, on images of the bundled sample.

    `models` are one network in one or more precisions, and `shape` is (height, width). See `compare_settings`.
    """
    tensors = create_timing_target(models[0]).load_timing_batches(shape, batch_size)
    runners = [Runner(model, backend, threads, expected_batches=[(batch_size, shape)]) for model in models]
    return compare_settings(runners, tensors, shape, seconds)


def compare_settings(
    runners: Sequence[Runner],
    tensors: list[np.ndarray],
    shape: Shape,
    seconds: float,
    progress: ProgressCallback = ignore_progress,
) -> list[SettingsResult]:
    """Verify each runner's candidate settings on `tensors`, and time the verified ones interleaved, `seconds` each.

    `runners` have the default settings, and run one network in different precisions. Each supplies the expected outputs
    for its own settings, except that fp16 is compared with fp32 if that is among them. Raises if one of them fails.
    """
    expected = {runner.model.precision: compute_outputs(runner, tensors, shape) for runner in runners}
    if "fp32" in expected:
        expected["fp16"] = expected["fp32"]
    pairs = [(runner, settings) for runner in runners for settings in runner.backend.list_settings()]
    verifications: list[tuple[SettingsResult, TimingTask | None]] = []
    for runner, settings in pairs:
        progress(ProgressUpdate("Verifying settings", len(verifications), len(pairs)))
        result, verified_runner = verify_settings(runner, settings, tensors, shape, expected[runner.model.precision])
        verifications.append(
            (result, create_timing_task(verified_runner, tensors, shape, seconds) if verified_runner else None)
        )
    progress(ProgressUpdate("Verifying settings", 1, 1))
    time_tasks([task for _, task in verifications if task], progress)
    return [_add_latency(result, task) if task else result for result, task in verifications]


def compute_outputs(runner: Runner, tensors: list[np.ndarray], shape: Shape) -> np.ndarray:
    """The outputs for `tensors`, stacked after the last call so that a reused output buffer shows as a mismatch."""
    call = runner.get_call(len(tensors[0]), shape)
    return np.array([call(tensor) for tensor in tensors], np.float64)


def verify_settings(
    runner: Runner, settings: SessionSettings, tensors: list[np.ndarray], shape: Shape, expected: np.ndarray
) -> tuple[SettingsResult, Runner | None]:
    """Compare the outputs under `settings` with `expected`. Also returns the runner with `settings`, if they match."""
    result = SettingsResult(runner.model.precision, settings, "verified")
    try:
        runner = runner.with_settings(settings)
        difference = np.abs(compute_outputs(runner, tensors, shape) - expected).max()
    except Exception as error:  # the runtimes' exceptions share no base class
        return replace(result, status="failed", error=format_runtime_error(error)), None
    if not np.isfinite(difference):
        return replace(result, status="mismatch", error="the outputs are not finite"), None
    relative_error = float(difference / (np.abs(expected).max() or 1))
    result = replace(result, relative_error=relative_error)
    if relative_error > MAX_RELATIVE_ERROR:
        reason = f"the outputs differ from a plain run's by {relative_error:.1%} (limit {MAX_RELATIVE_ERROR:.0%})"
        return replace(result, status="mismatch", error=reason), None
    return result, runner


def _add_latency(result: SettingsResult, task: TimingTask) -> SettingsResult:
    if task.error:
        return replace(result, status="failed", error=format_runtime_error(task.error))
    return replace(result, p50_ms=summarize_latency(task.rounds).p50)
