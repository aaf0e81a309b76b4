"""Checks that an int8 or fp16 model retains the fp32 model's accuracy.

The acceptance test needs thousands of labelled held-out images. If it is inconclusive, the distance between the two
models' logits decides. That needs no labels, so it can use every image outside the test split. Its limit is the
distance at which the predicted accuracy drop reaches what is allowed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.splits import MAX_VALIDATION_IMAGES, Splits, sample_stratified
from toolkit.errors import DataUnavailableError
from toolkit.evaluation.acceptance import Verdict
from toolkit.evaluation.images import ImageSet, wrap_with_shifted_views
from toolkit.evaluation.retention import PairedPredictions
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY, AccuracyCheckResult
from toolkit.records.sizes import Size, format_size, select_representative_sizes
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner, create_evaluation_runner
from toolkit.runtime.scores import convert_to_logits

ONE_STANDARD_ERROR = 0.68  # as a two-sided confidence
CALIBRATION_IMAGE_COUNT = 160
SENSITIVITY_IMAGE_COUNT = 24
# The sample size of each stage, including shifted copies. The first decides clear cases; by the last, the distance
# has converged.
STAGE_SAMPLE_SIZES = (400, 2000)

BASE_DISTANCE = 0.12  # the default distance limit at DEFAULT_KEEP_ACCURACY on unlimited images
MAX_DISTANCE = 0.4  # for any `keep`: the distance saturates at 1, where the two models are uncorrelated
AMPLIFIED_DISTANCE = 0.35  # an error of this distance causes a drop that a few hundred images can measure
# The share of the allowed drop that the prediction may reach. The drop grows slightly slower than the squared distance.
PREDICTED_DROP_SHARE = 0.8
# The largest multiple of the default limit. Amplification underestimates the drop from rare, large errors.
MAX_LIMIT_RATIO = 1.75
RETRY_RATIO = 1.25  # a distance above this multiple of the limit skips the later stages
EvaluationStage = tuple[ImageSet, int]  # the images, and the sample size to reach with their shifted copies


@dataclass(frozen=True)
class ValidationEvidence:
    """The validation images' predictions, each paired with those of fp32."""

    actual: PairedPredictions
    amplified: PairedPredictions  # with the logit error scaled to `AMPLIFIED_DISTANCE`, in both directions

    @classmethod
    def from_logits(
        cls,
        reference: np.ndarray,
        candidate: np.ndarray,
        labels: np.ndarray,
        predict_classes: Callable[[np.ndarray], np.ndarray],
        *,
        balanced: bool,
    ) -> "ValidationEvidence":
        """`reference` and `candidate` have shape [images, shifted copies, classes]."""
        scale, distance = _fit_margins(reference, candidate)
        error = (candidate - scale * reference) * (AMPLIFIED_DISTANCE / distance if distance else 0)
        amplified_classes = np.concatenate([predict_classes(scale * reference + sign * error).T for sign in (1, -1)])
        actual = PairedPredictions(predict_classes(reference).T, predict_classes(candidate).T, labels, balanced)
        return cls(actual, replace(actual, candidate=amplified_classes))


def compute_default_limit(image_count: float, keep: float) -> float:
    """Return the logit distance at which a task with many close classes loses about half of what `keep` allows.

    The drop grows with the square of the distance. A small `image_count` underestimates the distance.
    """
    limit = min(MAX_DISTANCE, BASE_DISTANCE * math.sqrt((1 - keep) / (1 - DEFAULT_KEEP_ACCURACY)))
    return limit / (1 + 6 / math.sqrt(image_count))


def compute_distance_limit(amplified: PairedPredictions, image_count: int, keep: float) -> float:
    """Return the distance at which the predicted drop reaches what `keep` allows.

    The drop at `AMPLIFIED_DISTANCE` is scaled by the squared ratio of the distances. Its interval of one standard error
    gives an interval of limits, and the result is the one nearest to the default limit.
    """
    result = amplified.check_retention(keep, ONE_STANDARD_ERROR)
    lowest, highest = (
        AMPLIFIED_DISTANCE * math.sqrt(PREDICTED_DROP_SHARE * result.margin / -change) if change < 0 else math.inf
        for change in result.interval
    )
    default = compute_default_limit(image_count, keep)
    return min(max(default, lowest), highest, MAX_LIMIT_RATIO * default, MAX_DISTANCE)


def is_final(result: AccuracyCheckResult) -> bool:
    """Whether more images would not change the verdict of `result`."""
    limit = max(compute_default_limit(math.inf, result.keep), result.distance_limit or 0)
    return result.verdict == "passed" or (result.distance or 0) > RETRY_RATIO * limit


def evaluate_precision(
    validation: ValidationEvidence, size: Size, keep: float, distance: float, image_count: int
) -> AccuracyCheckResult:
    """Run the acceptance test on `validation`. If it is inconclusive, `distance` on `image_count` images decides."""
    result = replace(validation.actual.create_check_result(size, keep), distance=distance, images=image_count)
    if result.verdict != "inconclusive":
        return result
    if validation.actual.check_retention(keep, ONE_STANDARD_ERROR).verdict == "failed":
        return replace(result, verdict="failed")
    return _apply_distance_limit(result, distance, compute_distance_limit(validation.amplified, image_count, keep))


def _apply_distance_limit(result: AccuracyCheckResult, distance: float, limit: float) -> AccuracyCheckResult:
    verdict: Verdict = "passed" if distance <= limit else "failed"
    return replace(result, verdict=verdict, distance=distance, distance_limit=limit)


def compute_margins(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each row's score for its entry of `classes`, minus its highest other score."""
    is_selected = np.arange(scores.shape[-1]) == classes[..., None]
    return scores[is_selected].reshape(classes.shape) - np.where(is_selected, -np.inf, scores).max(axis=-1)


def compute_logit_distance(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Return the RMS change in the margin of the `reference` prediction, relative to the RMS margin, from 0 to 1.

    Both arrays have shape [..., classes]. Uniform scaling changes no prediction, so it is factored out.
    """
    return _fit_margins(reference, candidate)[1]


def _fit_margins(reference: np.ndarray, candidate: np.ndarray) -> tuple[float, float]:
    """Return the least-squares scale from the margins of `reference` to those of `candidate`, and the distance."""
    predictions = reference.argmax(axis=-1)
    expected = compute_margins(reference.astype(np.float64), predictions).ravel()
    actual = compute_margins(candidate.astype(np.float64), predictions).ravel()
    scale = float(max(0.0, expected @ actual) / (expected @ expected or 1.0))
    residual_norm = float(np.linalg.norm(actual - scale * expected))
    margin_norm = float(np.linalg.norm(scale * expected))
    if residual_norm < margin_norm:
        return scale, residual_norm / margin_norm
    return scale, float(not np.array_equal(expected, actual))


class AccuracyCheck:
    """Provides calibration images for a lower precision of `original`, and checks the result. It uses no test images.

    `keep` is the fraction of the original's accuracy that the lower precision must retain.
    """

    def __init__(
        self, original: Model, splits: Splits, sizes: tuple[Size, ...], keep: float = DEFAULT_KEEP_ACCURACY
    ) -> None:
        self.original = original
        self.sizes = sizes
        self.keep = keep
        labels = splits.labels
        train_indices = splits.get_indices(TRAIN)
        validation_indices = sample_stratified(splits.get_indices(VALIDATION), labels, MAX_VALIDATION_IMAGES)
        if not len(train_indices):
            raise DataUnavailableError(
                f"{splits.dataset.name} has no training images, and test images are not used for calibration."
            )
        # A quarter of the images are excluded from calibration, to test its ranges on unseen images.
        image_count = len(train_indices) + len(validation_indices)
        calibration_count = min(CALIBRATION_IMAGE_COUNT, max(1, 3 * image_count // 4))
        self.calibration_images = ImageSet(splits, sample_stratified(train_indices, labels, calibration_count))
        self._validation_slice = slice(len(validation_indices))  # each stage's images start with the validation images
        self._stages: list[EvaluationStage] = []
        for sample_size in (
            STAGE_SAMPLE_SIZES if len(validation_indices) < STAGE_SAMPLE_SIZES[-1] else STAGE_SAMPLE_SIZES[-1:]
        ):
            extra_indices = sample_stratified(train_indices, labels, max(0, sample_size - len(validation_indices)))
            self._stages.append((ImageSet(splits, np.concatenate([validation_indices, extra_indices])), sample_size))
        self._runner = create_evaluation_runner(original)
        self._expected_logits: dict[tuple[EvaluationStage, Size], np.ndarray] = {}

    def iterate_calibration_batches(self) -> Iterator[np.ndarray]:
        """Yield input tensors for the original file, at every size."""
        model = self.original
        images = self.calibration_images
        for size in self.sizes:
            for _, batch in images.store.iterate_batches(images.indices, model.preparation, size):
                fixed_batch_size = self._runner.find_fixed_batch(batch.shape[2:])
                if not fixed_batch_size:
                    yield model.create_input_tensor(batch)
                    continue
                batch_count = math.ceil(len(batch) / fixed_batch_size)
                yield from map(
                    model.create_input_tensor, np.resize(batch, (batch_count, fixed_batch_size, *batch.shape[1:]))
                )

    def evaluate(self, runner: Runner) -> tuple[AccuracyCheckResult, ...]:
        """Check `runner` at the smallest, middle and largest size, stopping at the first failure."""
        results = []
        for size in select_representative_sizes(self.sizes):
            for stage in self._stages:
                result = self._evaluate_stage(runner, stage, size)
                if is_final(result):
                    break
            results.append(result)
            if results[-1].verdict == "failed":
                break
        return tuple(results)

    def estimate_distance(self, runner: Runner) -> float:
        """Return the logit distance on a small sample at one size, which is enough to rank layers by sensitivity."""
        batches, expected_logits = self._sensitivity_sample
        return compute_logit_distance(expected_logits, self._compute_batch_logits(runner, batches))

    @cached_property
    def _sensitivity_sample(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The batches for `estimate_distance`, and the original's logits on them."""
        images = self.calibration_images
        indices = sample_stratified(images.indices, images.splits.labels, SENSITIVITY_IMAGE_COUNT)
        batches = [
            batch for _, batch in images.store.iterate_batches(indices, self.original.preparation, self.sizes[0])
        ]
        return batches, self._compute_batch_logits(self._runner, batches)

    def _compute_batch_logits(self, runner: Runner, batches: list[np.ndarray]) -> np.ndarray:
        return convert_to_logits(
            np.concatenate([runner.compute_scores(batch) for batch in batches]), self.original.score_type
        )

    def _compute_stage_logits(self, runner: Runner, stage: EvaluationStage, size: Size) -> np.ndarray:
        """Return logits of shape [images, shifted copies, classes]."""
        images, sample_size = stage
        score_shifted_copies = wrap_with_shifted_views(runner.compute_scores, len(images), sample_size)
        scores = images.evaluate(score_shifted_copies, self.original.preparation, size, runner.worker_count)
        return convert_to_logits(scores, self.original.score_type)

    def _evaluate_stage(self, runner: Runner, stage: EvaluationStage, size: Size) -> AccuracyCheckResult:
        if (stage, size) not in self._expected_logits:
            self._expected_logits[stage, size] = self._compute_stage_logits(self._runner, stage, size)
        images, _ = stage
        expected_logits = self._expected_logits[stage, size]
        actual_logits = self._compute_stage_logits(runner, stage, size)
        reference_classes = self.original.get_predicted_classes(expected_logits).T
        candidate_classes = self.original.get_predicted_classes(actual_logits).T
        # The distance is lower on training and calibration images, so the other subsets are also measured separately.
        is_uncalibrated = ~np.isin(images.indices, self.calibration_images.indices)
        distance = max(
            compute_logit_distance(expected_logits[subset], actual_logits[subset])
            for subset in (slice(None), is_uncalibrated, self._validation_slice)
            if expected_logits[subset].size
        )
        validation = images[self._validation_slice]
        if len(validation):
            evidence = ValidationEvidence.from_logits(
                expected_logits[self._validation_slice],
                actual_logits[self._validation_slice],
                validation.labels,
                self.original.get_predicted_classes,
                balanced=validation.is_unbalanced,
            )
            result = evaluate_precision(evidence, size, self.keep, distance, len(images))
        else:
            pairs = PairedPredictions(reference_classes[0], candidate_classes[0], labels=reference_classes[0])
            result = pairs.create_check_result(size, self.keep)
            result = replace(result, measure="agreement", interval=None, images=len(images))
            result = _apply_distance_limit(result, distance, compute_default_limit(len(images), self.keep))
        return replace(result, agreement=float(np.mean(reference_classes == candidate_classes)))

    def describe_failure(self, result: AccuracyCheckResult) -> str:
        """Describe why `result` failed, as a clause that ends a sentence."""
        location = f"at size {format_size(result.size)}"
        classes = self.original.classes
        if result.fallen_classes:
            class_index = result.fallen_classes[0]
            class_name = classes[class_index] if classes else class_index
            return f"{location} the recall of class {class_name} dropped significantly."
        target = f"{100 * self.keep:g}% of fp32's"
        if result.distance_limit is not None:
            return (
                f"{location} it is not shown to keep {target} accuracy: it agrees with fp32 on "
                f"{result.agreement:.1%} of the images, and its logits change by {result.distance:.1%} of their "
                f"margin (limit {result.distance_limit:.1%})."
            )
        return (
            f"{location} it keeps less than {target} {result.measure} on {result.total:,} validation images and any "
            f"shifted copies ({result.candidate:.1%} against {result.reference:.1%} on the images alone)."
        )
