"""The stages of `tune`, in order.

1. Measure the baseline and evaluate the original's own variants (`original_variants.py`).
2. Plan the students, score the second teacher, and time the untrained students (`planning.py`).
3. Train students in the order that `search.py` chooses (`trial_runner.py`).
4. Select the best candidate on validation data (`selection.py`).
5. Score it once on the test split, and store it (`result_writer.py`).
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit import files
from toolkit.benchmarking.environment import detect_environment
from toolkit.data.dataset import TEST, TRAIN
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.metrics import compute_balanced_interval
from toolkit.evaluation.retention import PairedPredictions
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.runs import Run, get_runs_directory
from toolkit.records.tune_results import StudentStatus, TuneResult
from toolkit.tuning.budget import TimeBudget
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.candidates import Candidate
from toolkit.tuning.config import DEFAULT_CONFIG, SearchConfig
from toolkit.tuning.networks import open_original
from toolkit.tuning.options import TuneOptions
from toolkit.tuning.original_variants import VariantSearch, is_transformer
from toolkit.tuning.planning import resolve_students
from toolkit.tuning.result_writer import create_candidate_records, save_candidate
from toolkit.tuning.search import StudentSearch
from toolkit.tuning.selection import select_best_candidate
from toolkit.tuning.trial_runner import TrialRunner
from toolkit.tuning.unlabelled import add_unlabelled_images

# At confidence 0 the interval is the observed change. A false miss costs only speed: the original is served instead.
TEST_CONFIDENCE = 0.0


def tune(
    source: Run | Path, options: TuneOptions, progress: ProgressCallback, config: SearchConfig = DEFAULT_CONFIG
) -> TuneResult:
    """After Ctrl-C, the result holds the best finished candidate and has `interrupted` set."""
    resolve_students(options.students)  # a wrong name fails before any work
    files.check_writable(get_runs_directory() / "tuned")
    with tempfile.TemporaryDirectory(prefix="toolkit-tune-") as temporary_directory:
        tuner = Tuner(source, options, config, Path(temporary_directory), progress)
        try:
            tuner.search_candidates()
            return tuner.create_result(select_best_candidate(tuner.pool))
        except KeyboardInterrupt:
            progress(LogMessage("Choosing among the finished candidates. Press Ctrl-C again to discard them."))
            return replace(tuner.create_result(select_best_candidate(tuner.pool)), interrupted=True)


class Tuner:
    def __init__(
        self,
        source: Run | Path,
        options: TuneOptions,
        config: SearchConfig,
        temporary_directory: Path,
        progress: ProgressCallback,
    ) -> None:
        self.source = source
        self.options = options
        self.config = config
        self.temporary_directory = temporary_directory
        self.progress = progress
        self.budget = TimeBudget(60 * options.minutes, self._compute_reserved_seconds)
        original, target = open_original(source, options, temporary_directory, progress)
        self.splits = target.images.splits
        self.test_images = ImageSet.from_split(replace(self.splits, limit=None), TEST)
        self.data = add_unlabelled_images(self.splits, options.unlabelled if target.has_labels else None, progress)
        self.pool = CandidatePool(
            original, target, self.data.agreement_images, options=options, config=config, progress=progress
        )
        self.run = source if isinstance(source, Run) else None
        self.variants = VariantSearch(self.pool, self.run, temporary_directory, self._has_time_for_original)
        # The test split is scored with the original, and with the usually much faster choice.
        test_count = len(self.test_images) if target.has_labels else 0
        self.final_seconds = config.reserved_seconds + self.pool.estimate_seconds(1.5 * test_count)
        # A student rarely matches a transformer's accuracy, so a transformer's variants always come first.
        self.is_original_deferred = (
            target.has_labels
            and self.variants.estimate_seconds() >= config.original_first_budget_fraction * self.budget.total_seconds
            and not is_transformer(target.model)
        )
        self.search: StudentSearch | None = None
        self.omitted_students: list[StudentStatus] = []

    def search_candidates(self) -> None:
        if not self._has_time_for_original(0):
            seconds = self.budget.elapsed_seconds + self.final_seconds
            message = f"Scoring the original alone takes about {seconds / 60:.1f} minutes. Raise --minutes."
            self.progress(LogMessage(message))
        if not self.is_original_deferred:
            self.variants.add_candidates()
        if self._should_train_students():
            self._train_students()
        if self._is_original_pending():
            self.variants.add_candidates()

    def _is_original_pending(self) -> bool:
        """Whether the original's variants were deferred, and no much faster student has made them unnecessary."""
        best_ms = self.pool.rank_candidates()[0].p50
        has_much_faster_student = self.config.skip_original_speedup * best_ms < self.pool.baseline.p50
        return self.is_original_deferred and bool(self.options.max_latency or not has_much_faster_student)

    def _has_time_for_original(self, seconds: float) -> bool:
        total_seconds = max(self.budget.total_seconds, self.config.min_original_seconds)
        return self.budget.elapsed_seconds + seconds + self.final_seconds <= total_seconds

    def _compute_reserved_seconds(self) -> float:
        """The time that the stages after the students need."""
        if not self._is_original_pending():
            return self.final_seconds
        max_seconds = self.config.original_reserve_budget_fraction * self.budget.total_seconds
        return self.final_seconds + min(self.variants.estimate_seconds(), max_seconds)

    def _should_train_students(self) -> bool:
        """Reports the reason if a student could have helped but cannot be trained."""
        most_accurate = max(self.pool.candidates, key=lambda candidate: (candidate.accuracy, -candidate.p50))
        if not self.pool.target.has_labels or (
            self.options.max_latency and self.pool.objective.is_met_by(most_accurate)
        ):
            return False
        if len(np.unique(self.splits.labels)) != self.pool.target.model.class_count:
            self.progress(
                LogMessage("No student is tried, because the data has no images of some of the model's classes.")
            )
            return False
        scored_count = min(self.config.min_scored_images, len(self.data.splits.get_indices(TRAIN)))
        if self.budget.remaining_seconds < self.config.min_student_seconds + self.pool.estimate_seconds(scored_count):
            self.progress(LogMessage("No time is left for students. Raise --minutes."))
            return False
        return True

    def create_trial_runner(self) -> TrialRunner:
        return TrialRunner(self.pool, self.data, self.run, self.temporary_directory, self.budget)

    def _train_students(self) -> None:
        runner = self.create_trial_runner()
        self.omitted_students = runner.planner.omitted
        self.search = StudentSearch(runner.create_trials(), runner, self.budget, self.config)
        if self.options.max_latency:
            self.search.find_most_accurate(self.options.max_latency)
        else:
            self.search.find_fastest()

    def create_result(self, chosen: Candidate) -> TuneResult:
        """Score `chosen` on the test split, and store its files."""
        options, source, baseline = self.options, self.source, self.pool.baseline
        records = create_candidate_records(self.pool, chosen)
        pairs = self._predict_test_split(chosen)
        test = pairs.create_check_result(chosen.size, options.keep) if pairs else None
        if options.max_latency:
            met_target = self.pool.objective.is_met_by(chosen)
        else:
            met_target = pairs is None or pairs.check_retention(options.keep, TEST_CONFIDENCE).verdict != "failed"

        test_images = ImageSet.from_split(self.splits, TEST)
        path, run_name = save_candidate(source, chosen, baseline, test_images)
        baseline_path: Path | None = source if isinstance(source, Path) else source.get_export_path("fp32")
        baseline_run = None if isinstance(source, Path) else source.name
        if isinstance(source, Run) and baseline_path != baseline.model.path:  # it has only a temporary export
            baseline_path = baseline_run = None
            if not met_target:  # the result then stands for the original, which needs a file
                saved = (
                    (path, run_name) if chosen is baseline else save_candidate(source, baseline, baseline, test_images)
                )
                baseline_path, baseline_run = saved
        records[baseline] = replace(
            records[baseline],
            model=str(baseline_path) if baseline_path else None,
            test=test.reference if test else None,
        )
        records[chosen] = replace(records[chosen], model=str(path), test=test.candidate if test else None)
        return TuneResult(
            created=files.get_utc_timestamp(),
            environment=detect_environment(options.backends),
            source=source.name,
            keep_accuracy=None if options.max_latency else options.keep,
            max_latency_ms=options.max_latency,
            minutes=options.minutes,
            seconds=self.budget.elapsed_seconds,
            baseline=records[baseline],
            chosen=records[chosen],
            candidates=tuple(records.values()),
            run=run_name,
            test=test,
            met_target=met_target,
            students=self._create_student_records(),
            baseline_run=baseline_run,
            test_balanced_interval=compute_balanced_interval(pairs.candidate, pairs.labels)
            if pairs and pairs.balanced
            else None,
        )

    def _create_student_records(self) -> tuple[StudentStatus, ...]:
        records = []
        if self.search:
            self.search.skip_pending()
            records = [
                StudentStatus(t.name, t.size, t.latency_ms, t.describe(), t.skip_reason) for t in self.search.trials
            ]
        return (*records, *self.omitted_students)

    def _predict_test_split(self, chosen: Candidate) -> PairedPredictions | None:
        images = self.test_images
        if not (self.pool.target.has_labels and len(images)):
            return None

        def predict_classes(candidate: Candidate) -> np.ndarray:
            target = replace(self.pool.target, model=candidate.model, images=images)
            return target.predict_classes(candidate.create_evaluation_runner(), candidate.size)

        reference = predict_classes(self.pool.baseline)
        predictions = reference if self.pool.is_baseline_variant(chosen) else predict_classes(chosen)
        return PairedPredictions(reference, predictions, images.labels, images.is_unbalanced)
