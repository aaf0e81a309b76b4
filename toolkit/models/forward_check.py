"""Forward passes that find an external network's supported input sizes and its last layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError, summarize_error
from toolkit.models.layers import record_layer_calls
from toolkit.records.sizes import Shape, Size, format_size, get_height_width

MAX_SEARCH_SIDE = 512
# After the last layer, each of these leaves a class with little or no gradient once its logit is negative.
SATURATING_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh)


@dataclass(frozen=True)
class ForwardCheckResult:
    """The properties of a network that one forward pass shows."""

    last_layer: str
    values_per_pixel: float  # output elements of all layers, per input pixel
    output_activations: tuple[str, ...]  # the activation layers that run after `last_layer`, and nowhere else


@torch.no_grad()
def run_forward_check(network: nn.Module, channels: int, shape: Shape) -> ForwardCheckResult:
    """Run `network` on two random images of `shape`. Propagates the network's exception for an unsupported shape."""
    with record_layer_calls(network) as calls:
        output = network.eval()(torch.rand(2, channels, *shape, generator=torch.Generator().manual_seed(0)))
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
        raise ValueError("it does not return a [batch, classes] tensor")
    if output.shape[1] > 1 and output.min() >= 0 and torch.allclose(output.sum(dim=1), torch.ones(2)):
        raise ToolkitError("The network returns probabilities, and training needs logits. Remove its final softmax.")
    names = [name for name, _ in calls]
    weight_layer_indices = [
        index for index, name in enumerate(names) if isinstance(network.get_submodule(name), nn.Linear | nn.Conv2d)
    ]
    if not weight_layer_indices:
        raise ToolkitError("The network has no linear or convolutional layer that could be its last.")
    activations = tuple(
        name
        for name in names[weight_layer_indices[-1] :]
        if isinstance(network.get_submodule(name), SATURATING_ACTIVATIONS) and names.count(name) == 1
    )
    values_per_pixel = sum(element_count for _, element_count in calls) / (2 * shape[0] * shape[1])
    return ForwardCheckResult(names[weight_layer_indices[-1]], values_per_pixel, activations)


def supports_size(network: nn.Module, channels: int, size: Size) -> bool:
    try:
        run_forward_check(network, channels, get_height_width(size))
    except ToolkitError:
        raise
    except Exception:  # third-party code can raise any exception for an unsupported shape
        return False
    return True


def find_supported_shape(network: nn.Module, channels: int, preferred_shapes: list[Shape]) -> Shape:
    """Return the first of `preferred_shapes` that `network` supports, or else the first supported square shape."""
    sides = sorted(range(1, MAX_SEARCH_SIDE + 1), key=lambda side: side % 4 > 0)  # multiples of 4 first
    for shape in preferred_shapes + [(side, side) for side in sides]:
        if supports_size(network, channels, shape):
            return shape
    try:
        run_forward_check(network, channels, preferred_shapes[0])
    except Exception as error:
        raise ToolkitError(
            f"The network fails on {channels}-channel images at {format_size(preferred_shapes[0])} "
            f"and at every square size: {summarize_error(error)}\nGive the size that it takes with --input-size."
        ) from error
    return preferred_shapes[0]
