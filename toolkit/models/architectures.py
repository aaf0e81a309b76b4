"""The registry of built-in architectures: from a name to a `NetworkSpec`."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from toolkit.errors import ToolkitError
from toolkit.records.networks import (
    MAX_BLOCKS,
    MAX_LEVEL_COUNT,
    MAX_PYRAMID_LEVEL,
    NetworkSpec,
    Stage,
    parse_architecture_name,
)

DEFAULT_PYRAMID_LEVELS = (1, 2, 4)
DEFAULT_SMALL_IMAGE_ARCH = "residual25"
DEFAULT_PHOTO_ARCH = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
ACCURATE_BACKBONE = "timm:vit_small_patch14_dinov2.lvd142m"
ALIASES = {"plain": "plain13", "residual": "residual13"}


def _create_two_stage_spec(arch: str, residual: bool, block_count: int) -> NetworkSpec:
    stages = (Stage(block_count, 32), Stage(block_count, 64))
    return NetworkSpec(arch, "residual" if residual else "plain", 3, 10, 32, stages, "grid", (4,), 100)


REGISTRY = {
    spec.arch: spec
    for spec in (
        NetworkSpec("thin", "plain", 3, 10, 32, (Stage(1, 32),), "grid", (8,), 100),
        _create_two_stage_spec("plain13", False, 3),
        _create_two_stage_spec("residual13", True, 3),
        _create_two_stage_spec("plain25", False, 6),
        _create_two_stage_spec("residual25", True, 6),
        NetworkSpec("spp", "spp", 1, 10, 16, (Stage(1, 32),), "spp", DEFAULT_PYRAMID_LEVELS, 512),
        NetworkSpec("maxpool", "spp", 1, 10, 16, (Stage(1, 32),), "grid", (6,), 512),
    )
}


def validate_levels(levels: Sequence[int]) -> tuple[int, ...]:
    is_in_range = all(type(level) is int and 1 <= level <= MAX_PYRAMID_LEVEL for level in levels)
    if not (is_in_range and 1 <= len(levels) <= MAX_LEVEL_COUNT):
        raise ToolkitError(
            f"{list(levels)} are not pyramid levels. "
            f"Give 1 to {MAX_LEVEL_COUNT} integers, each from 1 to {MAX_PYRAMID_LEVEL}."
        )
    return tuple(levels)


def get_architecture(name: str) -> NetworkSpec:
    """Return the specification of the built-in network `name`. Training replaces its `channels` and `outputs`."""
    name = ALIASES.get(name.lower(), name.lower())
    if name in REGISTRY:
        return REGISTRY[name]
    match = re.fullmatch(r"(plain|residual)([1-9][0-9]{0,11})", name)
    if not match:
        raise ToolkitError(
            f"Unknown architecture {name!r}. Choose from {', '.join(REGISTRY)}, another depth such as residual9, "
            "timm:NAME, torchvision:NAME or package.module:factory."
        )
    block_count, remainder = divmod(int(match[2]) - 1, 4)
    if remainder or not 1 <= block_count <= MAX_BLOCKS:
        raise ToolkitError(
            f"There is no {name}. A depth is 1 + 4 x blocks: 5, 9, 13 and so on to {1 + 4 * MAX_BLOCKS}."
        )
    return _create_two_stage_spec(name, match[1] == "residual", block_count)


def resolve_architectures(
    names: Sequence[str], head: str | None, levels: Sequence[int] | None
) -> list[NetworkSpec | str]:
    """Return the specifications of the built-in `names`, then the external ones, which their libraries validate."""
    external_names = [name for name in names if ":" in name and parse_architecture_name(name)]
    built_in_names = [name for name in names if name not in external_names]
    return [*_get_built_in_specs(built_in_names, head, levels), *external_names]


def _get_built_in_specs(names: Sequence[str], head: str | None, levels: Sequence[int] | None) -> list[NetworkSpec]:
    """Look up `names`. `head` applies to the plain and residual families, and `levels` to every pyramid head."""
    specs = list(dict.fromkeys(map(get_architecture, names)))
    if head == "spp":
        specs = [
            spec if spec.family == "spp" else replace(spec, head="spp", levels=DEFAULT_PYRAMID_LEVELS) for spec in specs
        ]
    if head and all(spec.head != head for spec in specs):
        raise ToolkitError("--head applies to thin, plain and residual. Choose between --arch spp and --arch maxpool.")
    if levels is None:
        return specs
    if all(spec.head != "spp" for spec in specs):
        raise ToolkitError("--levels sets a pyramid, and this network has none. Add --head spp or use --arch spp.")
    return [replace(spec, levels=validate_levels(levels)) if spec.head == "spp" else spec for spec in specs]
