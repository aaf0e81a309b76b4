"""Model sources: a network's origin and the parameters needed to rebuild it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from toolkit.errors import ToolkitError
from toolkit.records.normalization import NAMED_NORMALIZATIONS, Normalization
from toolkit.records.preprocessing import PositiveInt, PreprocessingConfig
from toolkit.records.sizes import Shape

HUB_PREFIX = "hf-hub:"
MAX_BLOCKS = 250
MAX_PYRAMID_LEVEL = 64
MAX_LEVEL_COUNT = 16
Width = Annotated[int, Meta(ge=1, le=4096)]
PyramidLevel = Annotated[int, Meta(ge=1, le=MAX_PYRAMID_LEVEL)]


@dataclass(frozen=True)
class Stage:
    blocks: Annotated[int, Meta(ge=1, le=MAX_BLOCKS)]
    width: Width
    convolutions: Literal[1, 2] = 2  # per block


class NetworkSpec(Struct, frozen=True, tag_field="source", tag="built-in"):
    """A built-in network. `arch` is only its label."""

    arch: str
    family: Literal["plain", "residual", "spp"]
    channels: Literal[1, 3]
    outputs: PositiveInt
    stem: Width
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=8)]
    head: Literal["grid", "spp", "flatten"]  # flatten: a grid that skips pooling if the feature map has its size
    # A grid head has one level.
    levels: Annotated[tuple[PyramidLevel, ...], Meta(min_length=1, max_length=MAX_LEVEL_COUNT)]
    hidden: Width
    stride: Literal[1, 2] = 1  # 2 replaces the stem's pooling with a strided convolution

    last_layer: ClassVar[str] = "head.output"
    licence: ClassVar[None] = None

    @property
    def pooled_length(self) -> int:
        return self.stages[-1].width * sum(level * level for level in self.levels)

    @property
    def smallest_side(self) -> int:
        return 7 if self.family == "spp" else 2 ** (len(self.stages) + 1)


class TimmConfig(Struct, frozen=True):
    """The fields of a timm repository's config.json that build its network and preprocess its input."""

    architecture: str  # a name in timm's registry
    model_args: dict[str, Any] = {}  # keywords of that architecture
    tag: str | None = None
    num_classes: Annotated[int, Meta(ge=0, le=1_000_000)] = 1000
    input_size: tuple[Literal[1, 3], Width, Width] = (3, 224, 224)
    fixed_input_size: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    crop_pct: Annotated[float, Meta(ge=0.1, le=2)] = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"
    mean: tuple[float, ...] = NAMED_NORMALIZATIONS["imagenet"].mean
    std: tuple[float, ...] = NAMED_NORMALIZATIONS["imagenet"].std
    first_conv: str | tuple[str, ...] | None = None
    classifier: str | tuple[str, ...] | None = None
    license: str | None = None


class HubSource(Struct, frozen=True):
    """The commit on the Hugging Face hub that a network's weights or configuration came from."""

    repository: str
    revision: str
    config: TimmConfig | None = None  # for timm:hf-hub:OWNER/NAME, so that the network is built without the hub


class ExternalNetwork(Struct, frozen=True, tag_field="source", tag="external"):
    """A network from timm, torchvision or the user's own code."""

    arch: str  # timm:NAME, timm:hf-hub:OWNER/NAME, torchvision:NAME or package.module:factory
    channels: Literal[1, 3]  # of the input images
    outputs: Annotated[int, Meta(ge=1, le=1_000_000)]
    normalization: Normalization
    last_layer: str  # the name of the layer that outputs the logits
    weights: Literal["published", "file", "random"]  # the initial weights of training
    licence: str | None = None  # of the pretrained weights
    hidden_layer: bool = True  # False connects a MobileNet's pooled features directly to `last_layer`
    removed_activations: tuple[str, ...] = ()  # layers after `last_layer`, such as SqueezeNet's ReLU, that are skipped
    hub: HubSource | None = None


ModelSource = NetworkSpec | ExternalNetwork


@dataclass(frozen=True)
class PretrainedInfo:
    """A library's metadata for one network and its pretrained weights."""

    normalization: Normalization | None = None
    shape: Shape | None = None  # the input shape of pretraining
    preparation: PreprocessingConfig | None = None  # the resize and crop of the library's evaluation transform
    training_shape: Shape | None = None  # the default for training: `shape`, or a cheaper one
    has_classifier: bool = True  # False if the weights end in features, or in a projection to an embedding
    classes: tuple[str, ...] | None = None
    licence: str | None = None
    origin: str | None = None  # the download location; None if there are no pretrained weights
    cached: bool = False
    hub_repository: str | None = None  # the same, if it is on the Hugging Face hub
    hub: HubSource | None = None  # None until the weights or the configuration have been downloaded


def parse_architecture_name(arch: str) -> tuple[str, str]:
    """Split the external network name `arch` into its library and its name in that library."""
    prefix, _, name = arch.partition(":")
    if not (prefix and name):
        raise ToolkitError(f"{arch} should read timm:NAME, torchvision:NAME or package.module:factory.")
    return (prefix, name) if prefix in ("timm", "torchvision") else ("factory", arch)


def is_factory(arch: str) -> bool:
    return ":" in arch and parse_architecture_name(arch)[0] == "factory"


def get_short_name(arch: str) -> str:
    """Return `arch` without its library prefix, repository owner, pretrained-weights tag and revision."""
    library, name = parse_architecture_name(arch) if ":" in arch else ("built-in", arch)
    return name.rpartition(":")[2] if library == "factory" else re.split("[.@]", name.split("/", 1)[-1])[0]
