"""Utilities for any network: input normalization, logit extraction, and inspection and replacement of layers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.normalization import Normalization

LOGIT_OUTPUT_NAMES = ("logits", "logit", "class_logits", "scores", "out", "output")
HIDDEN_LAYER_NAMES = ("model.conv_head", "model.norm_head", "model.act2")


class NormalizedModel(nn.Module):
    """Normalizes NCHW images and runs `model`. A three-channel `mean` also broadcasts grayscale to RGB."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, normalization: Normalization) -> None:
        super().__init__()
        self.model = model
        self.is_identity = normalization == Normalization()
        self.register_buffer("mean", torch.tensor(normalization.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(normalization.std).view(-1, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        if not self.is_identity:
            image = (image - self.mean) / self.std
        return extract_logits(self.model(image))


def extract_logits(output: Any) -> Any:
    """Return the logits in a module's `output`: the entry named in `LOGIT_OUTPUT_NAMES`, or the first 2-D tensor."""
    if isinstance(output, Tensor):
        return output
    for name in LOGIT_OUTPUT_NAMES:
        logits = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if logits is not None:
            return logits
    if not isinstance(output, Mapping | tuple | list):
        return output
    values = output.values() if isinstance(output, Mapping) else output
    candidates = [value for value in values if isinstance(value, Tensor) and value.ndim == 2]
    if isinstance(output, Mapping) and len(candidates) > 1:
        raise ToolkitError(
            f"The module returns {format_truncated_list(list(output))}. Return the class scores under the key logits."
        )
    return candidates[0] if candidates else output


def infer_input_channels(module: nn.Module) -> int:
    first_convolution = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return 1 if first_convolution and first_convolution.in_channels == 1 else 3


@contextmanager
def record_layer_calls(network: nn.Module) -> Iterator[list[tuple[str, int]]]:
    """Yield a list that receives (name, output element count) for each call of a leaf or parameter-owning module."""
    calls: list[tuple[str, int]] = []
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if not any(layer.children()) or any(True for _ in layer.parameters(recurse=False)):

                def record_call(_: nn.Module, inputs: object, output: object, name: str = name) -> None:
                    calls.append((name, output.numel() if isinstance(output, Tensor) else 0))

                hooks.enter_context(layer.register_forward_hook(record_call))
        yield calls


def drop_hidden_layer(network: nn.Module, last_layer: str) -> bool:
    """Remove the hidden layer from the head of a timm MobileNetV3 or V4. Returns False for any other network.

    `last_layer` is replaced by a new layer that takes the pooled features. The hidden layer holds up to half of the
    weights, and its latency does not decrease with the input size.
    """
    layers = dict(network.named_modules())
    hidden = layers.get(HIDDEN_LAYER_NAMES[0])
    if not (isinstance(hidden, nn.Conv2d) and layers.keys() >= {*HIDDEN_LAYER_NAMES}):
        return False
    for name in HIDDEN_LAYER_NAMES:
        network.set_submodule(name, nn.Identity())
    network.set_submodule(last_layer, nn.Linear(hidden.in_channels, len(layers[last_layer].get_parameter("weight"))))
    return True


def get_patch_size(network: nn.Module) -> int | None:
    """Return the patch side of a dynamic-size timm transformer in `network`, or None if it has none."""
    transformers = (module for module in network.modules() if getattr(module, "dynamic_img_size", False))
    return next((max(module.patch_embed.patch_size) for module in transformers), None)  # type: ignore[union-attr, arg-type]
