"""Estimates the covariance of a tensor's channels from a stream of batches."""

import numpy as np

POSITIONS_PER_IMAGE = 48  # pixels or tokens that are sampled
MAX_BLOCK_SIZE = 512  # a wider tensor's covariance is block-diagonal, so time and memory are linear in its width


class CovarianceEstimator:
    """`origin`, of shape [channels], is subtracted from each sample, so that float32 sums of products do not cancel."""

    def __init__(self, origin: np.ndarray) -> None:
        block_size = max(size for size in range(1, MAX_BLOCK_SIZE + 1) if len(origin) % size == 0)
        self._origin = origin
        self._sums = np.zeros((len(origin) // block_size, block_size), np.float32)
        self._products = np.zeros((*self._sums.shape, block_size), np.float32)
        self._sample_count = 0
        self._rng = np.random.default_rng(0)

    def add_batch(self, tensor: np.ndarray) -> None:
        """Sample `tensor`, of shape [images, channels, positions]."""
        image_count, _, position_count = tensor.shape
        sample_count = image_count * min(position_count, POSITIONS_PER_IMAGE)
        indices = self._rng.choice(image_count * position_count, sample_count, replace=False)
        images, positions = np.divmod(np.sort(indices), position_count)
        samples = (tensor[images, :, positions] - self._origin).reshape(-1, *self._sums.shape).swapaxes(0, 1)
        self._products += samples.mT @ samples
        self._sums += samples.sum(axis=1)
        self._sample_count += sample_count

    def compute_covariance(self) -> np.ndarray:
        """Return the diagonal blocks, of shape [blocks, block size, block size].

        Few samples per channel produce spurious correlations, so the off-diagonal entries are shrunk accordingly.
        """
        means = self._sums / self._sample_count
        covariance = self._products / self._sample_count - means[:, :, None] * means[:, None, :]
        block_size = means.shape[1]
        shrinkage = self._sample_count / (self._sample_count + block_size)
        return np.where(np.eye(block_size, dtype=bool), covariance, shrinkage * covariance)
