"""The default students: pretrained mobile networks for photos, and small built-in networks for small images."""

from collections.abc import Sequence
from typing import Literal

from toolkit.models.architectures import DEFAULT_PHOTO_ARCH
from toolkit.records.networks import NetworkSpec, Stage, get_short_name
from toolkit.records.sizes import Size, get_height_width, get_longer_side

# In order of planning, so a short budget omits the last ones.
PRETRAINED_STUDENT_ARCHITECTURES = (
    DEFAULT_PHOTO_ARCH,
    "timm:mobilenetv3_small_100.lamb_in1k",
    "timm:mobilenetv3_large_100.ra_in1k",
    "timm:resnet18.a1_in1k",
)
PRETRAINED_STUDENT_SIZES = (96, 112, 136, 160, 192, 224)  # 136, because above 128 the last feature map is 5x5

# The stem's stride and width, then each stage's convolution count and width.
StudentLayout = tuple[Literal[1, 2], int, tuple[tuple[int, int], ...]]
# Kernels process 16 channels at once, so widths are multiples of 16.
SMALL_STUDENT_LAYOUTS: tuple[StudentLayout, ...] = (
    (2, 16, ((1, 16), (1, 32))),
    (2, 16, ((1, 32), (1, 32))),
    (2, 16, ((1, 32), (1, 64))),
    (2, 16, ((1, 32), (1, 96))),
    (1, 16, ((1, 32), (1, 64))),
    (2, 32, ((1, 32), (1, 64), (1, 128))),
    (2, 32, ((1, 32), (2, 64), (1, 128))),
    (2, 32, ((1, 48), (2, 64), (1, 128))),
    (2, 32, ((1, 64), (2, 96), (1, 128))),
    (1, 32, ((2, 32), (2, 96), (1, 128))),
    (1, 32, ((2, 64), (2, 96))),
    (1, 32, ((2, 64), (3, 128))),
)
HIDDEN_WIDTH = 128
MAX_GRID_SIDE = 4
MIN_THIRD_STAGE_SIDE = 32  # the smallest input side at which a third stage leaves a 2x2 feature map


def get_network_name(network: NetworkSpec | str) -> str:
    return get_short_name(network if isinstance(network, str) else network.arch)


def create_small_students(size: Size, layouts: Sequence[StudentLayout] = SMALL_STUDENT_LAYOUTS) -> list[NetworkSpec]:
    """Plain networks for inputs of `size`, at which their last feature map is flattened without pooling."""
    max_stage_count = 3 if min(get_height_width(size)) >= MIN_THIRD_STAGE_SIDE else 2
    specs = []
    for stride, stem_width, all_stages in layouts:
        stages = all_stages[:max_stage_count]
        grid_side = min(MAX_GRID_SIDE, max(1, get_longer_side(size) // 2 ** (len(stages) + 1)))
        stem_name = f"{stem_width}s" if stride > 1 else str(stem_width)
        name = "-".join(["small", stem_name, *(f"{count}x{width}" for count, width in stages)])
        blocks = tuple(Stage(count, width, convolutions=1) for count, width in stages)
        specs.append(
            NetworkSpec(name, "plain", 3, 10, stem_width, blocks, "flatten", (grid_side,), HIDDEN_WIDTH, stride)
        )
    return list(dict.fromkeys(specs))
