"""All candidates of a search, and the measurement of their accuracy and latency."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from toolkit.benchmarking.settings import create_timing_task
from toolkit.benchmarking.target import BenchTarget
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.retention import PairedPredictions
from toolkit.evaluation.timing import MIN_SAMPLES_BY_PERCENTILE, summarize_latency, time_tasks
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.machine import count_usable_cores
from toolkit.records.settings import PLAIN_SETTINGS
from toolkit.records.sizes import Shape, Size, format_size
from toolkit.runtime.model import Model
from toolkit.runtime.session import format_runtime_error
from toolkit.tuning.candidates import Candidate, choose_search_settings
from toolkit.tuning.config import SearchConfig
from toolkit.tuning.evidence import Assessment, predict_classes
from toolkit.tuning.networks import ExportedNetwork
from toolkit.tuning.objective import Objective
from toolkit.tuning.options import TuneOptions

SESSION_START_SECONDS = 1.0  # the part of an evaluation's duration that does not grow with its images


class CandidatePool:
    """Starts with the baseline: the unmodified `original`. `target` holds its model and the validation images."""

    def __init__(
        self,
        original: ExportedNetwork,
        target: BenchTarget,
        unlabelled: ImageSet | None,
        *,
        options: TuneOptions,
        config: SearchConfig,
        progress: ProgressCallback,
    ) -> None:
        self.target = target
        self.unlabelled = unlabelled
        self.options = options
        self.config = config
        self.progress = progress
        self.thread_counts = options.threads or tuple(
            dict.fromkeys((1, min(4, count_usable_cores()), count_usable_cores()))
        )
        self.baseline = Candidate(
            original, target.model, target.default_size, options.backends[0], self.thread_counts[0], PLAIN_SETTINGS
        )
        self.objective = Objective(self.baseline, options.keep, options.max_latency)
        self.candidates = [self.baseline]
        self.measure_latencies([self.baseline])
        start_time = time.monotonic()
        self._assess_accuracy(self.baseline)
        evaluation_seconds = time.monotonic() - start_time - SESSION_START_SECONDS
        self.assessment_image_count = len(target.images) + len(unlabelled or ())
        # The cores may be shared with other processes, which the median latency of one call does not show.
        self._image_seconds = max(
            self.baseline.p50 / 1e3 / count_usable_cores(), evaluation_seconds / self.assessment_image_count
        )

    def compute_area_ratio(self, size: Size) -> float:
        """The original's input pixels at `size`, relative to its main size."""
        return math.prod(self.target.get_input_shape(size)) / math.prod(self.target.get_input_shape(self.baseline.size))

    def estimate_seconds(self, image_count: float, size: Size | None = None) -> float:
        """The time that the fp32 original needs for `image_count` images at `size`, by default its main size."""
        return image_count * self._image_seconds * (self.compute_area_ratio(size) if size else 1)

    def rank_candidates(self) -> list[Candidate]:
        return self.objective.rank_candidates(self.candidates)

    def create_candidates(self, network: ExportedNetwork, models: Sequence[Model], size: Size) -> list[Candidate]:
        """Each of `models` on each back end that supports its precision. The baseline's model always counts."""
        return [
            Candidate(network, model, size, backend, self.thread_counts[0], choose_search_settings(backend))
            for backend in self.options.backends
            for model in models
            if model.precision in backend.precisions or model is self.baseline.model
        ]

    def add_candidates(
        self,
        network: ExportedNetwork,
        models: Sequence[Model],
        sizes: Sequence[Size],
        timing_references: Sequence[Candidate] = (),
        *,
        should_evaluate: Callable[[Candidate], bool] = lambda candidate: True,
    ) -> list[Candidate]:
        """Evaluate `models` on each back end at the descending `sizes`, until a size fails the accuracy target.

        The new candidates are returned, and timed interleaved with `timing_references`.
        """
        added = []
        for largest in self.create_candidates(network, models, sizes[0]):
            model = largest.model
            for size in sizes:
                candidate = replace(largest, size=model.resolve_size(size))
                try:
                    if not should_evaluate(candidate):
                        continue
                    self._assess_accuracy(candidate)
                except ToolkitError as error:
                    self.progress(
                        LogMessage(f"{network.name}, {model.precision} at {format_size(size)}, is skipped. {error}")
                    )
                    continue
                added.append(candidate)
                pairs = candidate.assessment.labelled if candidate.assessment and not self.options.max_latency else None
                if pairs and pairs.check_retention(self.options.keep).verdict == "failed":
                    break
        self.measure_latencies([*added, *timing_references])
        self.candidates += added
        return added

    def is_baseline_variant(self, candidate: Candidate) -> bool:
        """Whether `candidate` differs from the baseline only in session settings or thread count."""
        return candidate.has_same_graph_and_size(self.baseline) and candidate.backend is self.baseline.backend

    def _assess_accuracy(self, candidate: Candidate) -> None:
        """The baseline must be assessed first, since its predictions are the reference."""
        original = self.baseline.assessment
        if not self.target.has_labels or (original and self.is_baseline_variant(candidate)):
            candidate.assessment = original
            return
        images, runner = self.target.images, candidate.create_evaluation_runner()
        labelled, unlabelled = predict_classes(runner, candidate.size, images, self.unlabelled)
        pairs = PairedPredictions(
            original.labelled.reference if original else labelled, labelled, images.labels, images.is_unbalanced
        )
        unlabelled_reference = original.unlabelled_reference if original else unlabelled
        candidate.assessment = Assessment(pairs, unlabelled_reference, unlabelled, self.options.keep)

    def load_timing_inputs(self, candidate: Candidate) -> tuple[list[np.ndarray], Shape]:
        """The input tensors that `candidate` is timed on, and their height and width."""
        target = replace(self.target, model=candidate.model)
        batches = target.load_timing_batches(candidate.size, candidate.model.fixed_batch_size or 1)
        return batches, target.get_input_shape(candidate.size)

    def measure_latencies(self, candidates: Sequence[Candidate], finalists: Collection[Candidate] = ()) -> None:
        """Set the `latency` of `candidates` from interleaved rounds. Those in `finalists` are timed for longer."""
        config = self.config
        tasks = []
        for candidate in candidates:
            seconds = config.finalist_timing_seconds if candidate in finalists else config.candidate_timing_seconds
            task = create_timing_task(candidate.create_runner(), *self.load_timing_inputs(candidate), seconds)
            task.min_sample_count = MIN_SAMPLES_BY_PERCENTILE[90] if self.options.max_latency else 0
            tasks.append(task)
        time_tasks(tasks, self.progress)
        for candidate, task in zip(candidates, tasks, strict=True):
            if task.error:
                raise ToolkitError(
                    f"{candidate.model.name} failed while it was timed: {format_runtime_error(task.error)}"
                )
            candidate.latency = summarize_latency(task.rounds)
