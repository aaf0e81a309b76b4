"""`torchvision:NAME`: one of torchvision's classifiers, with its default weights."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models

from toolkit.errors import ToolkitError
from toolkit.records.networks import PretrainedInfo
from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import Interpolation, PreprocessingConfig

# Their published weights expect `transform_input`, which a state dict does not record.
INCEPTION_NAMES = ("googlenet", "inception_v3")
INTERPOLATIONS: dict[str, Interpolation] = {"bilinear": "bilinear-antialias", "bicubic": "bicubic-antialias"}


def _get_default_weights(name: str) -> models.WeightsEnum:
    if name not in models.list_models(models):
        raise ToolkitError(f"torchvision has no classifier named {name!r}. Try resnet18, alexnet or efficientnet_b0.")
    return models.get_model_weights(name).DEFAULT


def get_pretrained_info(name: str) -> PretrainedInfo:
    weights = _get_default_weights(name)
    transform = weights.transforms()
    return PretrainedInfo(
        normalization=Normalization(tuple(transform.mean), tuple(transform.std)),
        shape=(transform.crop_size[0],) * 2,
        training_shape=(transform.crop_size[0],) * 2,
        preparation=PreprocessingConfig(
            3,
            crop=transform.crop_size[0] / transform.resize_size[0],
            crop_mode="torchvision",
            resize=INTERPOLATIONS[transform.interpolation.value],
        ),
        classes=tuple(weights.meta["categories"]),
        origin=weights.url,
        cached=Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name).is_file(),
    )


def create_module(name: str, output_count: int | None, pretrained: bool) -> nn.Module:
    weights = _get_default_weights(name)
    options = {"num_classes": output_count} if output_count else {}
    if name not in INCEPTION_NAMES:
        return models.get_model(name, weights=weights if pretrained else None, **options)
    network = models.get_model(name, aux_logits=False, transform_input=True, init_weights=False, **options)
    if pretrained:
        network.load_state_dict(weights.get_state_dict(check_hash=True), strict=False)  # skips the auxiliary heads
    return network


def count_outputs(name: str, state: dict[str, Tensor]) -> int | None:
    if name in INCEPTION_NAMES:
        raise ToolkitError(
            f"{name} may rescale its input in a way that its weights do not record. "
            "Build it as you trained it in a function, and name that as package.module:factory."
        )
    with torch.device("meta"):
        reference_state = create_module(name, None, False).state_dict()
    last_weight_key = [key for key, value in reference_state.items() if value.ndim > 1][-1]
    return next((len(value) for key, value in state.items() if key.endswith(last_weight_key)), None)
