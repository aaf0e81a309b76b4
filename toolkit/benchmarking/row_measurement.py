"""Measuring one row of a benchmark: loading, latency and accuracy."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from toolkit.benchmarking.cost import profile_operators
from toolkit.benchmarking.options import BenchOptions
from toolkit.benchmarking.serving import measure_serving_latency
from toolkit.benchmarking.settings import compute_outputs, create_timing_task, needs_session_per_caller, verify_settings
from toolkit.benchmarking.target import BenchTarget, TopKPredictions
from toolkit.errors import ToolkitError
from toolkit.evaluation.calibration import compute_calibration_error, compute_reliability_bins, evaluate_thresholds
from toolkit.evaluation.metrics import compute_balanced_accuracy, compute_class_metrics, compute_wilson_interval
from toolkit.evaluation.timing import MIN_SAMPLES_BY_PERCENTILE, TimingTask, summarize_latency
from toolkit.records.bench_results import BenchRow
from toolkit.records.machine import require_memory
from toolkit.records.settings import SessionMode, SessionSettings
from toolkit.records.sizes import Shape, Size, get_height_width, get_longer_side
from toolkit.runtime.runner import Runner
from toolkit.runtime.session import format_runtime_error
from toolkit.runtime.subprocess_check import SubprocessCheckResult

BYTES_PER_PIXEL = 400  # about three 32-channel float32 feature maps at full resolution
GPU_MODES: dict[str, SessionMode] = {"binding_p50_ms": "binding", "cuda_graph_p50_ms": "graph"}
MAX_CLASSES_WITHOUT_TOP5 = 10  # top-5 accuracy is reported only with more classes than this
SECONDARY_TIME_FRACTION = 0.2  # of `BenchOptions.seconds`, for each measurement other than the main latency


@dataclass(eq=False)
class RowMeasurement:
    row: BenchRow
    target: BenchTarget
    runner: Runner
    tensors: list[np.ndarray] = field(default_factory=list)
    tasks: dict[str, TimingTask] = field(default_factory=dict)  # by the name of the `Row` field that receives the p50

    def update(self, **values: Any) -> None:
        self.row = replace(self.row, **values)

    def add_note(self, note: str) -> None:
        self.update(notes=(*self.row.notes, note))

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Record any exception as this row's error, so that the other rows continue."""
        try:
            yield
        except Exception as error:
            self.update(error=_format_error(error))

    def prepare(
        self, options: BenchOptions, probe_runner: Callable[[Runner, int, Shape], SubprocessCheckResult]
    ) -> None:
        """`probe_runner` is `Runner.check_in_subprocess`, cached for the rows that differ only in concurrency."""
        row = self.row
        target = self.target
        runner = self.runner
        seconds = options.seconds
        shape = target.get_input_shape(row.size)
        main_size = target.model.resolve_size(target.default_size)
        self.update(height=shape[0], width=shape[1], main_size=main_size)
        card = target.model.card
        # A file that resizes its input is fed the image's own shape, and its network runs at another.
        network_shape = card.preparation.get_input_shape(shape, row.size) if card else shape
        self._record_size_flags(row.size, network_shape)
        callers = f" for each of {row.concurrency} callers" if row.concurrency > 1 else ""
        require_memory(
            BYTES_PER_PIXEL * row.concurrency * row.batch_size * math.prod(network_shape),
            f"A batch of {row.batch_size} at {network_shape[0]}x{network_shape[1]}{callers}",
        )
        probe = probe_runner(runner, row.batch_size, shape)
        self.update(
            load_ms=probe.load_ms,
            host_memory_mb=probe.host_memory_mb,
            device_memory_mb=probe.device_memory_mb,
            on_cpu=probe.on_cpu,
            computed_in=probe.computed_in,
        )
        if warning := runner.backend.get_timing_warning():
            self.add_note(warning)
        if row.concurrency > 1 and needs_session_per_caller(runner.backend):
            self.add_note("Each caller has its own session. Callers that share one are served one at a time.")
        self.tensors = target.load_timing_batches(row.size, row.batch_size)
        main_task = self.tasks["p50_ms"] = create_timing_task(runner, self.tensors, shape, seconds, row.concurrency)
        main_task.min_sample_count = MIN_SAMPLES_BY_PERCENTILE[90] if options.bound_p90 else 0
        start_time = time.perf_counter()
        main_task.call(self.tensors[0])
        self.update(first_call_ms=(time.perf_counter() - start_time) * 1e3)
        if options.end_to_end:
            decode_batch = target.create_batch_decoder(row.size, row.batch_size)
            calls = [lambda _, call=call: call(decode_batch()) for call in main_task.calls]
            self.tasks["end_to_end_p50_ms"] = TimingTask(
                calls[0],
                concurrent_calls=calls[1:],
                seconds=seconds * SECONDARY_TIME_FRACTION,
                has_spinning_threads=main_task.has_spinning_threads,
            )
        if runner.backend.on_device and row.concurrency == 1:  # these modes serialize their callers
            self._add_gpu_modes(shape, seconds * SECONDARY_TIME_FRACTION)

    def _record_size_flags(self, size: Size, shape: Shape) -> None:
        card = self.target.model.card
        if card and card.trained_sizes:
            trained_sides = [max(get_height_width(trained_size)) for trained_size in card.trained_sizes]
            self.update(outside_trained_sizes=not min(trained_sides) <= max(shape) <= max(trained_sides))
        if self.target.has_labels:
            self.update(enlarged=size != "native" and get_longer_side(shape) > self.target.dataset.median_longer_side)

    def _add_gpu_modes(self, shape: Shape, seconds: float) -> None:
        expected = compute_outputs(self.runner, self.tensors, shape)
        for name, mode in GPU_MODES.items():
            if mode in self.runner.backend.modes:
                result, runner = verify_settings(self.runner, SessionSettings(mode), self.tensors, shape, expected)
                if runner:
                    self.tasks[name] = create_timing_task(runner, self.tensors, shape, seconds)
                else:
                    self.add_note(f"Mode {mode} was not timed: {result.error}")

    def add_alternating_task(self, other: "RowMeasurement") -> None:
        """Add a task that times this size when each call follows a call at the size of `other`."""
        main_task = self.tasks["p50_ms"]
        other_task = other.tasks["p50_ms"]

        def prepare_call() -> np.ndarray:
            other_task.call(other_task.setup())
            return main_task.setup()

        self.tasks["alternating_p50_ms"] = TimingTask(
            main_task.call,
            prepare_call,
            main_task.seconds * SECONDARY_TIME_FRACTION / 2,
            main_task.has_spinning_threads,
        )

    def record_latency(self) -> None:
        for field_name, task in self.tasks.items():
            if task.error:
                self.update(error=_format_error(task.error))
            elif task.rounds and field_name != "p50_ms":
                self.update(**{field_name: summarize_latency(task.rounds).p50})
            elif task.rounds:
                rounds = tuple(tuple(round(sample, 5) for sample in samples) for samples in task.rounds)
                latency = summarize_latency(rounds)
                self.update(
                    p50_ms=latency.p50,
                    p50_interval_ms=latency.interval,
                    p90_ms=latency.p90,
                    p99_ms=latency.p99,
                    samples=latency.samples,
                    images_per_s=1e3 * self.row.batch_size * latency.samples / task.elapsed_ms,
                    noisy=latency.noisy,
                    rounds_ms=rounds,
                    reference_rounds_ms=tuple(round(sample, 5) for sample in task.reference_rounds) or None,
                )

    def record_serving_latency(self, seconds: float) -> None:
        with self.capture_error():
            self.update(serving=measure_serving_latency(self.runner, self.target.images, self.row.size, seconds))

    def record_profile(self) -> None:
        try:
            self.update(profile=profile_operators(self.runner, self.tensors[0]))
        except ToolkitError as error:
            self.add_note(f"It was not profiled: {error}.")

    def record_accuracy(self, top_k: TopKPredictions) -> None:
        labels = self.target.images.labels
        predictions = top_k.predictions
        classes = self.target.classes
        is_correct = predictions == labels
        is_in_top5 = (top_k.class_indices == labels[:, None]).any(axis=1)
        per_class = compute_class_metrics(predictions, labels, classes)
        bins = compute_reliability_bins(top_k.confidence, is_correct)
        present_scores = [[item.precision or 0, item.recall or 0, item.f1] for item in per_class if item.images]
        precision, recall, f1 = np.mean(present_scores, axis=0).tolist()
        correct_count = int(is_correct.sum())
        image_count = len(labels)
        self.update(
            correct=correct_count,
            total=image_count,
            top1=correct_count / image_count,
            top1_interval=compute_wilson_interval(correct_count, image_count),
            balanced_accuracy=compute_balanced_accuracy(predictions, labels)
            if self.target.images.is_unbalanced
            else None,
            predictions=tuple(predictions.tolist()),
            top5=float(is_in_top5.mean()) if len(classes) > MAX_CLASSES_WITHOUT_TOP5 else None,
            macro_precision=precision,
            macro_recall=recall,
            macro_f1=f1,
            per_class=per_class,
            calibration_error=compute_calibration_error(bins),
            reliability=bins,
            thresholds=evaluate_thresholds(top_k.confidence, is_correct),
        )


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, ToolkitError) else format_runtime_error(error)
