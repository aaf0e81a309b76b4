"""Runs the PyTorch module that an export is verified against, and caches its logits for each input shape."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.errors import ExportError, summarize_error
from toolkit.records.sizes import Shape

Case = tuple[int, int, int]  # batch, height, width


def format_case(case: Case) -> str:
    return f"{case[1]}x{case[2]} (batch {case[0]})"


@dataclass(frozen=True)
class ReferenceModel:
    module: nn.Module
    channels: int
    _logits_cache: dict[Case, np.ndarray | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    def generate_images(self, case: Case) -> Tensor:
        """Return deterministic NCHW images in 0..1, with low-frequency content that varies the outputs."""
        batch, height, width = case
        generator = torch.Generator().manual_seed(hash(case) % 2**31)
        coarse = torch.rand(batch, self.channels, 5, 5, generator=generator)
        smooth = nn.functional.interpolate(coarse, (height, width), mode="bilinear")
        noise = torch.rand(batch, self.channels, height, width, generator=generator) - 0.5
        gain, noise_scale = torch.rand(2, batch, 1, 1, 1, generator=generator)
        return (smooth * (0.4 + gain) + noise * (0.1 + noise_scale)).clamp(0, 1)

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> np.ndarray:
        logits = self.module(images.clone())
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(images):
            actual = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"it returned {actual}, not a [batch, classes] tensor")
        return logits.numpy()

    def get_logits(self, case: Case) -> np.ndarray | None:
        """Return the logits for the images of `case`, or None if the module fails or they are not finite."""
        if case not in self._logits_cache:
            try:
                logits = self.compute_logits(self.generate_images(case))
                self._logits_cache[case] = logits if np.isfinite(logits).all() else None
            except Exception:  # user code may reject a shape with any exception
                self._logits_cache[case] = None
        return self._logits_cache[case]

    def accepts(self, case: Case) -> bool:
        """Whether the module runs at `case`, with the same output count as at the first accepted shape."""
        logits = self.get_logits(case)
        output_counts = (cached.shape[1] for cached in self._logits_cache.values() if cached is not None)
        return logits is not None and logits.shape[1] == next(output_counts)

    def require_shape(self, shape: Shape) -> None:
        """Raise ExportError, with PyTorch's error, unless the module accepts one image of `shape`."""
        try:
            logits = self.compute_logits(self.generate_images((1, *shape)))
        except Exception as error:
            raise ExportError(
                f"In PyTorch the model fails on a {self.channels}-channel "
                f"{shape[0]}x{shape[1]} image: {summarize_error(error)}\n"
                "Check the input size and the channels."
            ) from error
        if not np.isfinite(logits).all():
            raise ExportError("In PyTorch the model's outputs are not finite. Check its weights.")
        self._logits_cache[1, *shape] = logits
