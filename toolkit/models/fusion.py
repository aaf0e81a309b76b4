"""Fusion of re-parameterizable networks, such as MobileOne, whose parallel training branches equal one convolution."""

import torch
from torch import nn

FUSION_METHODS = ("fuse", "reparameterize", "switch_to_deploy")  # those that timm's `reparameterize_model` calls


def fuse_module(module: nn.Module) -> nn.Module | None:
    """Return a fused copy of `module` in eval mode, or None if it has no layers that can be fused.

    A user's module may have a method of the same name for another purpose, so the caller must verify the copy.
    """
    if not any(hasattr(layer, name) for layer in module.modules() for name in FUSION_METHODS):
        return None
    from timm.utils import reparameterize_model  # slow to import

    try:
        with torch.random.fork_rng([]):
            fused = reparameterize_model(module).eval()
    except Exception:  # the layers are already fused, or the method has another purpose
        return None
    return fused if fused.state_dict().keys() != module.state_dict().keys() else None
