"""Importance sampling: each epoch draws more of the images that had a high error probability in the previous one.

An image that is already classified correctly has almost no gradient. Images that are drawn more often get a lower
weight in the loss, and the sampling probabilities are bounded, so a wrong label cannot dominate.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from toolkit.training.distributed import ProcessGroup

# The relative sampling probabilities of a correct and of a misclassified image.
MIN_SAMPLING_WEIGHT = 0.05
MAX_SAMPLING_WEIGHT = 0.45
CORRECTION_EXPONENT = 0.7  # of the loss weights: 1 gives uniform sampling's loss, less favors borderline images


class ImportanceSampler:
    """Its tensors have an entry per image of the data set. An error probability is 1 - p(true class)."""

    def __init__(self, image_count: int, label_smoothing: float, device: torch.device, processes: ProcessGroup) -> None:
        self.label_smoothing = label_smoothing
        self.processes = processes
        self.error_probabilities = torch.ones(image_count, device=device)  # as of the start of this epoch
        self.epoch_errors = torch.zeros(image_count, 2, device=device)  # this epoch's sum and count

    def record_errors(self, dataset_indices: Tensor, logits: Tensor, labels: Tensor) -> None:
        errors = 1 - logits.softmax(dim=1).gather(1, labels[:, None])
        self.epoch_errors.index_add_(0, dataset_indices, torch.cat([errors, torch.ones_like(errors)], dim=1))

    def end_epoch(self) -> None:
        sums, counts = self.processes.all_reduce_sum(self.epoch_errors).T
        self.error_probabilities = torch.where(counts > 0, sums / counts, self.error_probabilities)
        self.epoch_errors.zero_()

    def draw_indices(
        self, dataset_indices: np.ndarray, base_probabilities: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """As many sorted indices into `dataset_indices` as it has entries, and their loss weights, whose mean is 1.

        `base_probabilities` are relative, and apply without importance sampling. Systematic sampling repeats no image
        needlessly.
        """
        count = len(dataset_indices)
        errors = self.error_probabilities.cpu().numpy()[dataset_indices]
        sampling_weights = (errors - self.label_smoothing + MIN_SAMPLING_WEIGHT).clip(
            MIN_SAMPLING_WEIGHT, MAX_SAMPLING_WEIGHT
        )
        cumulative = np.cumsum(base_probabilities * sampling_weights, dtype=np.float64)
        drawn_indices = np.searchsorted(cumulative, (np.arange(count) + random.random()) * (cumulative[-1] / count))
        weights = 1 / sampling_weights[drawn_indices]
        return drawn_indices, weights / weights.mean()

    def state_dict(self) -> dict[str, Tensor]:
        return {"misses": self.error_probabilities, "seen": self.processes.all_reduce_sum(self.epoch_errors.clone())}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.error_probabilities.copy_(state["misses"])
        self.epoch_errors.copy_(state["seen"] * self.processes.is_rank_zero)
