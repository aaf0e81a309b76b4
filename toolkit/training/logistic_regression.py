"""Class-balanced logistic regression on fixed features, and the choice of its L2 penalty on held-out images."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.evaluation.calibration import fit_temperature

# Penalties apply to centered features whose mean squared length is 1, and are relative to the summed loss.
DEFAULT_L2_PENALTY = 0.05
L2_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # in the order of the search
MAX_PENALTIES_WITHOUT_IMPROVEMENT = 2
MAX_ITERATIONS = 60
TYPICAL_LOGIT_MARGIN = 4.0  # between the two largest logits of a calibrated classifier


@dataclass(frozen=True)
class LinearClassifier:
    weight: Tensor  # [classes, features]
    bias: Tensor  # [classes]

    def compute_logits(self, features: Tensor) -> Tensor:
        """From `features` [..., features] to logits [..., classes]."""
        return features @ self.weight.T + self.bias

    def divide_logits(self, temperature: float) -> "LinearClassifier":
        return LinearClassifier(self.weight / temperature, self.bias / temperature)


class LogisticRegression:
    """A problem in which every class counts equally. Each `fit` starts from the solution of the previous one.

    features: [views, images, features], where the views of an image share its label.
    labels: int64 [images].
    prior: the classifier toward which the penalty shrinks the solution; by default all zeros.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        class_count: int,
        *,
        label_smoothing: float = 0.0,
        prior: LinearClassifier | None = None,
    ) -> None:
        self.labels = labels.repeat(len(features))
        self.label_smoothing = label_smoothing
        features = features.flatten(0, 1)
        self._weight = features.new_zeros(class_count, features.shape[1], requires_grad=True)
        self._bias = features.new_zeros(class_count, requires_grad=True)
        self._prior = prior or LinearClassifier(torch.zeros_like(self._weight), torch.zeros_like(self._bias))
        self._prior_logits = prior.compute_logits(features) if prior else 0.0
        self._mean = features.mean(dim=0)
        self._scale = (features - self._mean).square().sum(dim=1).mean().sqrt().clamp_min(1e-12)
        self._features = (features - self._mean) / self._scale
        self._sample_weights = 1 / torch.bincount(self.labels)[self.labels]

    def fit(self, l2_penalty: float) -> LinearClassifier:
        optimizer = torch.optim.LBFGS(
            [self._weight, self._bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            logits = self._features @ self._weight.T + self._bias + self._prior_logits
            losses = nn.functional.cross_entropy(
                logits, self.labels, reduction="none", label_smoothing=self.label_smoothing
            )
            mean_loss = losses @ self._sample_weights / self._sample_weights.sum()
            loss = mean_loss + l2_penalty / len(self.labels) * self._weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        weight = self._weight.detach()
        bias = self._bias.detach() - weight @ self._mean / self._scale
        return LinearClassifier(self._prior.weight + weight / self._scale, self._prior.bias + bias)


@dataclass(frozen=True)
class HeldOutProblem:
    """A regression, and images that it is not fitted to."""

    regression: LogisticRegression
    features: Tensor  # [images, features]
    labels: Tensor
    # The regression's share of all training images. Scaling the penalty by it keeps the logits' scale that of all.
    training_fraction: float = 1.0

    def compute_logits(self, l2_penalty: float) -> Tensor:
        return self.regression.fit(l2_penalty * self.training_fraction).compute_logits(self.features)


@dataclass(frozen=True)
class PenaltyChoice:
    l2_penalty: float = DEFAULT_L2_PENALTY
    temperature: float = 1.0
    held_out_count: int = 0  # the images that both were chosen on


def choose_l2_penalty(problems: list[HeldOutProblem]) -> PenaltyChoice:
    """The penalty whose calibrated logits have the lowest class-balanced log loss on all held-out images together.

    An image of a class that its regression has no image of is ignored. With no image left, it returns the defaults.
    """
    masks = [torch.isin(problem.labels, problem.regression.labels) for problem in problems]
    if not any(mask.any() for mask in masks):
        return PenaltyChoice()
    mask = torch.cat(masks)
    labels = torch.cat([problem.labels for problem in problems])[mask]
    sample_weights = 1 / torch.bincount(labels)[labels]
    best_loss = math.inf
    best_index = 0
    best_choice = PenaltyChoice()
    for index, l2_penalty in enumerate(L2_PENALTIES):
        logits = torch.cat([problem.compute_logits(l2_penalty) for problem in problems])[mask]
        temperature = _fit_temperature_at_any_scale(logits.numpy(), labels.numpy())
        loss = float(nn.functional.cross_entropy(logits / temperature, labels, reduction="none") @ sample_weights)
        if loss < best_loss:
            best_loss = loss
            best_index = index
            best_choice = PenaltyChoice(l2_penalty, temperature, len(labels))
        elif index - best_index == MAX_PENALTIES_WITHOUT_IMPROVEMENT:
            break
    return best_choice


def _fit_temperature_at_any_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """A large penalty shrinks the logits beyond the range of temperatures that `fit_temperature` searches."""
    second_largest, largest = np.sort(logits, axis=1)[:, -2:].T
    scale = float(np.mean(largest - second_largest)) / TYPICAL_LOGIT_MARGIN or 1.0
    return scale * fit_temperature(logits / scale, labels)
