"""Fake quantization for quantization-aware training: convolution inputs and weights are rounded to int8 steps.

The export equalizes channels and corrects biases, so this does too. Without both, a mobile network's logits move
three times as far as in its int8 file, and training against that much noise costs accuracy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from toolkit.exporting.int8.equalization import compute_equalization_factors
from toolkit.exporting.int8.weights import MAX_QUANTIZED_WEIGHT

INPUT_STEP_COUNT = 255


class FakeQuantizeMode(TorchFunctionMode):
    """Each filter has its own scale, so a frozen batch norm that is folded into it later changes nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or len(args) < 3:
            return func(*args, **kwargs or {})
        images, weight, bias, *rest = args
        values = images.detach().float()
        float_weight = weight.detach().float()
        low = values.amin(dim=(0, 2, 3)).clamp_max(0)
        high = values.amax(dim=(0, 2, 3)).clamp_min(0)
        factors = compute_equalization_factors(torch.maximum(high, -low), depthwise=weight.shape[1] == 1)
        input_steps = ((high * factors).max() - (low * factors).min()) / INPUT_STEP_COUNT / factors
        weight_factors = _broadcast_to_weight(factors, weight)
        weight_steps = (
            (float_weight / weight_factors).abs().amax(dim=(1, 2, 3), keepdim=True)
            / MAX_QUANTIZED_WEIGHT
            * weight_factors
        )
        weight_error = _compute_rounding_error(float_weight, weight_steps)
        mean_error = (weight_error * _broadcast_to_weight(values.mean(dim=(0, 2, 3)), weight)).sum(dim=(1, 2, 3))
        # Straight-through estimator: the errors are added as constants, so they do not affect the gradient.
        images = images + _compute_rounding_error(values, input_steps.view(-1, 1, 1)).to(images.dtype)
        return func(images, weight + weight_error, (0 if bias is None else bias) - mean_error, *rest, **kwargs or {})


def _broadcast_to_weight(values: Tensor, weight: Tensor) -> Tensor:
    """`values`, `[input channels]`, reshaped to broadcast against the grouped convolution's `weight`."""
    groups = values.view(-1, weight.shape[1], 1, 1)
    return groups.repeat_interleave(len(weight) // len(groups), dim=0)


def _compute_rounding_error(values: Tensor, steps: Tensor) -> Tensor:
    steps = steps.clamp_min(1e-12)
    return (values / steps).round() * steps - values
