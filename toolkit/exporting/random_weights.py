"""Reinitializes an untrained network so that its export can be verified."""

import torch
from torch import nn

from toolkit.exporting.reference import ReferenceModel
from toolkit.records.sizes import Shape

NEAR_ZERO_THRESHOLD = 1e-3  # no standard initialization leaves all of a layer's weights below this


@torch.no_grad()
def reinitialize_degenerate_weights(module: nn.Module, channels: int, shape: Shape) -> None:
    """Make the outputs of an untrained `module` depend on all its layers, in place.

    Last layers and residual scales are often initialized near zero, and get random weights. Batch norm statistics are
    estimated on random images of `shape`.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if not name.endswith("bias") and weight.numel() and weight.abs().max() < NEAR_ZERO_THRESHOLD:
            weight.normal_(std=0.1, generator=generator)
    batch_norms = [
        submodule for submodule in module.eval().modules() if isinstance(submodule, nn.modules.batchnorm._BatchNorm)
    ]
    for batch_norm in batch_norms:
        batch_norm.train().momentum = 1.0
    ReferenceModel(module, channels).get_logits((8, *shape))
    for batch_norm in batch_norms:
        if batch_norm.running_var is not None:
            batch_norm.running_var += 0.1 * batch_norm.running_var.mean()  # limits the amplification of rounding errors
