"""Spatial pyramid pooling (He et al., arXiv 1406.4729)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from toolkit.models.architectures import DEFAULT_PYRAMID_LEVELS, validate_levels


class SpatialPyramidPool(nn.Module):
    """Max-pools an NCHW map of any size into n x n bins at each level n.

    Bin i along a side of length L covers floor(i*L/n) up to ceil((i+1)*L/n). The result has
    `channels * sum(n * n)` values per image, ordered by level, then channel, row and column.
    """

    def __init__(self, levels: Iterable[int] = DEFAULT_PYRAMID_LEVELS) -> None:
        super().__init__()
        self.levels = validate_levels(tuple(levels))

    def forward(self, features: Tensor) -> Tensor:
        pooled: dict[int, Tensor] = {}
        for level in sorted(set(self.levels), reverse=True):
            # A level's bins are unions of the bins of any multiple of that level, so pool from that smaller tensor.
            finer_levels = [other for other in pooled if other % level == 0]
            source = pooled[min(finer_levels)] if finer_levels else features
            pooled[level] = nn.functional.adaptive_max_pool2d(source, level)
        return torch.cat([pooled[level].flatten(1) for level in self.levels], dim=1)

    def extra_repr(self) -> str:
        return f"levels={self.levels}"


class GridOrFlatten(SpatialPyramidPool):
    """A one-level pyramid that skips pooling when the feature map already has the level's size."""

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[2] == self.levels[0] and features.shape[3] == self.levels[0]:
            return features.flatten(1)
        return super().forward(features)
