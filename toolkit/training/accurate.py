"""The accurate recipe's classifier: a calibrated linear probe on all training images, with a tuned L2 penalty.

The penalty and the temperature are chosen on the validation images and, where those are few, also on out-of-fold
predictions of the training images. Fitting a fold takes no forward pass, so that evidence is nearly free.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.splits import Splits, assign_folds
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.progress import ProgressCallback
from toolkit.records.runs import RunRecord
from toolkit.training.feature_cache import FeatureCache
from toolkit.training.linear_probe import ProbedNetwork
from toolkit.training.logistic_regression import (
    HeldOutProblem,
    LinearClassifier,
    LogisticRegression,
    choose_l2_penalty,
)
from toolkit.training.options import ExecutionContext

FOLD_COUNT = 5
MIN_HELD_OUT_IMAGES = 2000  # folds are added to the validation images until there are this many


@dataclass(frozen=True)
class TrainingFeatures:
    images: ImageSet
    values: Tensor  # [sizes, images, features], with the main size last
    class_count: int

    def create_regression(
        self, mask: np.ndarray | slice = slice(None), prior: LinearClassifier | None = None
    ) -> LogisticRegression:
        """The regression on the images that `mask` selects, at every size."""
        return LogisticRegression(self.values[:, mask], _get_labels(self.images[mask]), self.class_count, prior=prior)

    def iterate_folds(self) -> Iterator[tuple[np.ndarray, HeldOutProblem]]:
        """Each fold's mask over the images, and its problem. Raises ToolkitError if groups are too few for folds."""
        fold_indices = assign_folds(self.images.splits.dataset, self.images.indices, FOLD_COUNT)
        for fold in range(FOLD_COUNT):
            mask = fold_indices == fold
            regression = self.create_regression(~mask)
            labels = _get_labels(self.images[mask])
            yield mask, HeldOutProblem(regression, self.values[-1, mask], labels, 1 - float(mask.mean()))


@dataclass(frozen=True)
class FrozenFit:
    """The result of `fit_accurate_network`. The classifier and all logits include `temperature`."""

    classifier: LinearClassifier
    l2_penalty: float
    temperature: float
    held_out_count: int  # the images on which those two were chosen; with none, they are defaults
    validation_logits: np.ndarray  # [validation images, classes], at the main size
    probed_network: ProbedNetwork
    training_features: TrainingFeatures

    @property
    def training_images(self) -> ImageSet:
        return self.training_features.images

    def compute_out_of_fold_logits(self) -> np.ndarray:
        """[training images, classes] at the main size, each from a classifier that was fitted without its fold."""
        logits = torch.empty(len(self.training_images), self.training_features.class_count)
        for mask, problem in self.training_features.iterate_folds():
            logits[mask] = problem.compute_logits(self.l2_penalty) / self.temperature
        return logits.numpy()


def fit_accurate_network(
    network: nn.Module,
    splits: Splits,
    record: RunRecord,
    context: ExecutionContext,
    progress: ProgressCallback,
    *,
    cache: FeatureCache | None = None,
    inherits_classifier: bool = False,
) -> FrozenFit:
    """Fit the heads of `network`, in place, to its features of the training images at each of `record.sizes`.

    With `inherits_classifier`, the penalty shrinks toward the current heads instead of toward zero. They may have been
    trained on the training images, so only the validation images then count as held out.
    """
    cache = cache or FeatureCache(context, progress)
    training_images = ImageSet.from_split(splits, TRAIN)
    validation_images = ImageSet.from_split(splits, VALIDATION)
    probed_network = ProbedNetwork(network, record, context, training_images)
    sizes = [*(size for size in record.sizes if size != record.main_size), record.main_size]
    values = torch.stack([cache.get_features(training_images, size, probed_network.extract_features) for size in sizes])
    if not values.isfinite().all():
        raise ToolkitError(f"{record.network.arch} computes features that are not finite. Check its weights.")
    training_features = TrainingFeatures(training_images, values, len(record.classes))
    prior = probed_network.get_classifier() if inherits_classifier else None
    regression = training_features.create_regression(prior=prior)

    problems = []
    validation_features = values[-1, :0]
    if len(validation_images):
        validation_features = cache.get_features(validation_images, record.main_size, probed_network.extract_features)
        problems.append(HeldOutProblem(regression, validation_features, _get_labels(validation_images)))
    if not inherits_classifier and len(validation_images) < MIN_HELD_OUT_IMAGES:
        problems += _select_folds(training_features, MIN_HELD_OUT_IMAGES - len(validation_images))
    choice = choose_l2_penalty(problems)
    classifier = regression.fit(choice.l2_penalty).divide_logits(choice.temperature)
    probed_network.set_classifier(classifier)
    return FrozenFit(
        classifier,
        choice.l2_penalty,
        choice.temperature,
        choice.held_out_count,
        classifier.compute_logits(validation_features).numpy(),
        probed_network,
        training_features,
    )


def _select_folds(features: TrainingFeatures, min_image_count: int) -> list[HeldOutProblem]:
    """The fewest folds that hold out `min_image_count` images, or all. Empty if the groups allow no folds."""
    problems: list[HeldOutProblem] = []
    with suppress(ToolkitError):
        for _, problem in features.iterate_folds():
            problems.append(problem)
            if sum(len(selected.labels) for selected in problems) >= min_image_count:
                break
    return problems


def _get_labels(images: ImageSet) -> Tensor:
    return torch.from_numpy(images.labels.astype(np.int64))
