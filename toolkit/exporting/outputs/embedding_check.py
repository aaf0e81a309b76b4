"""The accuracy check for a file with an `embedding` output, which must also stay close to the fp32 embedding."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.splits import sample_stratified
from toolkit.evaluation.extra_outputs import compute_extra_outputs
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.neighbors import normalize_rows
from toolkit.exporting.accuracy_check import AccuracyCheck
from toolkit.exporting.outputs.editor import GraphEditor
from toolkit.exporting.outputs.embedding import build_embedding
from toolkit.exporting.outputs.inference import open_probe_runner
from toolkit.records.accuracy_checks import AccuracyCheckResult
from toolkit.records.sizes import Size, format_size
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner

MIN_EMBEDDING_SIMILARITY = 0.95  # the mean over the images
SIMILARITY_IMAGE_COUNT = 64


class EmbeddingAccuracyCheck(AccuracyCheck):
    """A conversion that keeps the accuracy but not the embedding fails, so that a safer one is tried."""

    def evaluate(self, runner: Runner) -> tuple[AccuracyCheckResult, ...]:
        results = super().evaluate(runner)
        if results[-1].verdict != "passed":
            return results
        sizes = [result.size for result in results]
        checked_results = []
        embeddings = zip(
            *(self._compute_embeddings(model, sizes) for model in (self.original, runner.model)), strict=True
        )
        for result, (expected, actual) in zip(results, embeddings, strict=True):
            similarity = compute_mean_similarity(expected, actual)
            checked_results.append(replace(result, embedding_similarity=similarity))
            if similarity < MIN_EMBEDDING_SIMILARITY:
                return (*checked_results[:-1], replace(checked_results[-1], verdict="failed"))
        return tuple(checked_results)

    def describe_failure(self, result: AccuracyCheckResult) -> str:
        if result.embedding_similarity is None:
            return super().describe_failure(result)
        return (
            f"at size {format_size(result.size)} its embedding has a mean cosine similarity of "
            f"{result.embedding_similarity:.3f} to fp32's (minimum {MIN_EMBEDDING_SIMILARITY})."
        )

    @cached_property
    def _similarity_images(self) -> ImageSet:
        """Images outside the test split, which were not used for calibration unless there are no others."""
        splits = self.calibration_images.splits
        indices = np.flatnonzero(np.isin(splits.assignment, (TRAIN, VALIDATION)))
        uncalibrated = np.setdiff1d(indices, self.calibration_images.indices)
        candidates = uncalibrated if len(uncalibrated) else indices
        return ImageSet(splits, sample_stratified(candidates, splits.labels, SIMILARITY_IMAGE_COUNT))

    def _compute_embeddings(self, model: Model, sizes: list[Size]) -> list[np.ndarray]:
        editor = GraphEditor(onnx.load(model.path), model)
        embedding, _ = build_embedding(editor, next(self.iterate_calibration_batches()))
        with open_probe_runner(editor, [embedding]) as runner:
            return [
                compute_extra_outputs(runner, self._similarity_images, runner.extra_outputs, size)[0] for size in sizes
            ]


def compute_mean_similarity(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the mean cosine similarity of the rows of two [images, features] arrays. Two zero rows have 1."""
    is_equal = (expected == actual).all(axis=1)
    return float(np.where(is_equal, 1, np.sum(normalize_rows(expected) * normalize_rows(actual), axis=1)).mean())
