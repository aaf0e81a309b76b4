"""The initial weights of the built-in networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toolkit.models.networks import Block
from toolkit.records.recipes import Recipe
from toolkit.training.optimizers import list_muon_filters

MIN_RELATIVE_VARIANCE = 2e-4  # of the largest, for a direction to be whitened
PATCHES_PER_IMAGE = 1024


@torch.no_grad()
def initialize_weights(network: nn.Module, recipe: Recipe, images: Sequence[Tensor]) -> None:
    """Set the recipe's starting weights. `images` are batches of training images in 0..1."""
    layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    for layer in layers:
        assert layer.bias is not None
        layer.bias.zero_()
        if recipe.init == "glorot":
            nn.init.xavier_uniform_(layer.weight)
        elif recipe.init == "lecun":
            nn.init.normal_(layer.weight, std=1 / math.sqrt(layer.weight[0].numel()))
    for weight in map(network.get_parameter, recipe.zero_sum):
        weight.sub_(weight.mean(dim=1, keepdim=True))
    if recipe.init != "fast":
        return
    for block in network.modules():
        if isinstance(block, Block) and block.shortcut is not None:
            block.second.get_parameter("norm.weight").fill_(recipe.residual_scale)
    # Muon keeps this norm, at which its updates have the size that the rate says.
    for bank in list_muon_filters(network, recipe):
        bank.mul_(math.sqrt(len(bank)) / bank.norm())
    assert isinstance(layers[0], nn.Conv2d)
    _initialize_whitening_stem(layers[0], images)


def _initialize_whitening_stem(stem: nn.Conv2d, images: Sequence[Tensor]) -> None:
    """Start the stem as the data's principal patches, with both signs so that the ReLU loses nothing.

    This also does the work of input normalization, so the network needs no layer for that. Directions in which the
    data barely varies, such as color in gray images stored as RGB, get no filter: it would have huge weights that
    cancel in fp32, and no longer do once they are rounded to int8.
    """
    assert stem.bias is not None
    patches = torch.cat([_extract_patches(batch) for batch in images])
    variances, directions = torch.linalg.eigh(torch.cov(patches.T).double())
    epsilon = 1e-3 * variances[-1] + 1e-6
    filters = (directions / (variances.clamp_min(0) + epsilon).sqrt()).T[
        variances > MIN_RELATIVE_VARIANCE * variances[-1]
    ]
    filters = filters.flip(0)[: stem.out_channels // 2].float()
    weight = stem.weight.view(stem.out_channels, -1)
    weight /= (patches @ weight.T).std(dim=0)[:, None] + 1e-3
    weight[: 2 * len(filters)] = torch.cat([filters, -filters])
    stem.bias.copy_(-weight @ patches.mean(dim=0))


def _extract_patches(images: Tensor) -> Tensor:
    """Evenly spaced 3x3 patches, one a row."""
    stride = math.ceil(math.sqrt(images[0, 0].numel() / PATCHES_PER_IMAGE))
    return nn.functional.unfold(images, 3, stride=stride).transpose(1, 2).flatten(0, 1)
