"""A linear probe: the classifier heads fitted, by logistic regression, to the features of a frozen network.

It takes seconds, and is often most of the accuracy. Fine-tuning then starts from a working classifier, so its first
gradients do not damage the features, as those of a random layer would.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN
from toolkit.data.splits import Splits, sample_stratified
from toolkit.evaluation.images import ImageSet
from toolkit.models.heads import Head, find_heads
from toolkit.records.runs import RunRecord
from toolkit.records.sizes import Size
from toolkit.training.devices import get_compute_dtype
from toolkit.training.evaluator import Evaluator
from toolkit.training.logistic_regression import DEFAULT_L2_PENALTY, LinearClassifier, LogisticRegression
from toolkit.training.options import ExecutionContext

MAX_IMAGES = 4000
IMAGES_PER_CLASS = 10
MIN_HEAD_GAIN = 1e-3  # below this, a measured gain is mostly rounding error


class ProbedNetwork:
    """A network as a frozen feature extractor and one linear classifier, however many heads it has.

    The first of `images` is used to find how each head enters the logits.
    """

    def __init__(self, network: nn.Module, record: RunRecord, context: ExecutionContext, images: ImageSet) -> None:
        self.evaluator = Evaluator(network, record.preparation, context)
        self.dtype = get_compute_dtype(context.device, record.recipe.mixed_precision)
        self.all_heads = list(find_heads(network, record.network.last_layer).values())
        self.gains = measure_head_gains(self.evaluator, self.all_heads, images, record.main_size)
        self.heads = _select_linear_heads(self.evaluator, list(self.gains), images, record.main_size)

    def extract_features(self, images: ImageSet, size: Size) -> np.ndarray:
        """[images, features]: the inputs of the heads, each averaged over any spatial positions, concatenated."""

        def pool_features(_: Tensor) -> Tensor:
            return torch.cat([head_inputs.pop(head).float().mean(dim=1) for head in self.heads], dim=1)

        with _record_inputs(self.heads) as head_inputs:
            return self.evaluator.compute_outputs(images, size, pool_features, self.dtype)

    @torch.no_grad()
    def get_classifier(self) -> LinearClassifier:
        """The heads as one classifier on the CPU. The inverse of `set_classifier`."""
        weights = [self.gains[head] * head.weight.reshape(*head.weight.shape[:2], -1).sum(dim=2) for head in self.heads]
        weight = torch.cat(weights, dim=1)
        biases = (gain * head.bias for head, gain in self.gains.items() if head.bias is not None)
        return LinearClassifier(weight.cpu(), sum(biases, weight.new_zeros(len(weight))).cpu())

    @torch.no_grad()
    def set_classifier(self, classifier: LinearClassifier) -> None:
        """Give each head its part of the weight, and zero the heads that a probe cannot fit."""
        for head in self.all_heads:
            for parameter in head.parameters():
                parameter.zero_()
        parts = classifier.weight.split([head.weight.shape[1] for head in self.heads], dim=1)
        for head, part in zip(self.heads, parts, strict=True):
            kernel_area = head.weight[0, 0].numel()  # a convolution shares the weight among its kernel's positions
            kernel = part.reshape(*part.shape, *[1] * (head.weight.ndim - 2))
            head.weight.copy_(kernel / (kernel_area * self.gains[head]))
        add_logit_offset(self.gains, classifier.bias)


@contextmanager
def _record_inputs(heads: Sequence[Head]) -> Iterator[dict[nn.Module, Tensor]]:
    """A dictionary that holds each head's latest input as [batch, positions, features]."""
    head_inputs: dict[nn.Module, Tensor] = {}

    def record_input(head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].movedim(1, -1) if isinstance(head, nn.Conv2d) else inputs[0]
        head_inputs[head] = features.reshape(len(features), -1, features.shape[-1])

    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_pre_hook(record_input))
        yield head_inputs


def measure_head_gains(evaluator: Evaluator, heads: Sequence[Head], images: ImageSet, size: Size) -> dict[Head, float]:
    """The factor of each head's output in the logits, such as 1/2 where two are averaged. Unused heads are omitted."""
    if len(heads) == 1:
        return {heads[0]: 1.0}
    logits = evaluator.compute_logits(images[:1], size)
    gains = {}
    for head in heads:
        with head.register_forward_hook(lambda _module, _inputs, output: output + 1):
            gains[head] = float((evaluator.compute_logits(images[:1], size) - logits).mean())
    return {head: gain for head, gain in gains.items() if abs(gain) > MIN_HEAD_GAIN}


def add_logit_offset(gains: Mapping[Head, float], offset: Tensor) -> bool:
    """Add `offset` [classes] to the logits through the heads' biases. Returns False if no head has a bias."""
    biases = [(head.bias, gain) for head, gain in gains.items() if head.bias is not None]
    total_gain = sum(gain for _, gain in biases)
    for bias, _ in biases:
        bias.add_(offset.to(bias) / total_gain)
    return bool(biases)


def fit_logistic_regression(
    features: Tensor, labels: Tensor, class_count: int, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The weight [class_count, features] and bias for `features` [images, features], at the default penalty."""
    regression = LogisticRegression(features[None], labels, class_count, label_smoothing=label_smoothing)
    classifier = regression.fit(DEFAULT_L2_PENALTY)
    return classifier.weight, classifier.bias


def select_probe_images(splits: Splits, class_count: int) -> ImageSet:
    """A stratified sample of the training images, as large as a probe gains from."""
    count = max(MAX_IMAGES, IMAGES_PER_CLASS * class_count)
    return ImageSet(splits, sample_stratified(splits.get_indices(TRAIN), splits.labels, count))


def fit_heads(network: nn.Module, splits: Splits, record: RunRecord, context: ExecutionContext) -> None:
    """Fit the heads, with the default penalty, to a sample's features at the smallest and the main size."""
    images = select_probe_images(splits, len(record.classes))
    probed_network = ProbedNetwork(network, record, context, images)
    sizes = dict.fromkeys((record.sizes[0], record.main_size))
    features = torch.from_numpy(np.concatenate([probed_network.extract_features(images, size) for size in sizes]))
    labels = torch.from_numpy(images.labels.astype(np.int64)).repeat(len(sizes))
    weight, bias = fit_logistic_regression(features, labels, len(record.classes), record.recipe.label_smoothing)
    probed_network.set_classifier(LinearClassifier(weight, bias))


def _select_linear_heads(evaluator: Evaluator, heads: list[Head], images: ImageSet, size: Size) -> list[Head]:
    """The heads that read pooled features, or all if none does.

    A second head that scores each token, as VOLO's, enters the logits by its maximum, which a probe cannot fit.
    """
    if len(heads) == 1:
        return heads

    def count_positions(_: Tensor) -> Tensor:
        return torch.tensor([[head_inputs[head].shape[1] for head in heads]])

    with _record_inputs(heads) as head_inputs:
        (position_counts,) = evaluator.compute_outputs(images[:1], size, count_positions, torch.float32)
    return [head for head, count in zip(heads, position_counts, strict=True) if count == 1] or heads
