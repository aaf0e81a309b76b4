"""The CNN family and the SPP network: a stem, stages and a head."""

from collections import OrderedDict

from torch import Tensor, nn

from toolkit.models.pyramid import GridOrFlatten, SpatialPyramidPool
from toolkit.records.networks import NetworkSpec, Stage

BATCH_NORM_EPSILON = 1e-3


def _create_conv_norm(in_channels: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(in_channels, width, 3, stride, padding=1), norm=nn.BatchNorm2d(width, BATCH_NORM_EPSILON)
        )
    )


class Block(nn.Module):
    """Two convolutions; a residual block adds its input before the last ReLU."""

    def __init__(self, in_channels: int, width: int, residual: bool) -> None:
        super().__init__()
        self.first = _create_conv_norm(in_channels, width)
        self.second = _create_conv_norm(width, width)
        self.shortcut: nn.Module | None = None
        if residual:
            self.shortcut = nn.Identity() if in_channels == width else nn.Conv2d(in_channels, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        output = self.second(self.first(features).relu_())
        return (output if self.shortcut is None else output.add_(self.shortcut(features))).relu_()


class BuiltInNetwork(nn.Module):
    """A built-in network. Maps NCHW images in 0..1, with sides of at least `spec.smallest_side`, to logits."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        create_modules = _create_spp_modules if spec.family == "spp" else _create_cnn_modules
        self.stem, self.stages, self.head = create_modules(spec)
        self.pool = (GridOrFlatten if spec.head == "flatten" else SpatialPyramidPool)(spec.levels)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.pool(self.stages(self.stem(image))))


def _create_cnn_modules(spec: NetworkSpec) -> tuple[nn.Sequential, nn.Sequential, nn.Sequential]:
    downsampling = nn.MaxPool2d(2) if spec.stride == 1 else nn.Identity()
    stem = nn.Sequential(
        _create_conv_norm(spec.channels, spec.stem, spec.stride), nn.ReLU(inplace=True), downsampling, nn.Dropout(0.2)
    )
    stages = nn.Sequential()
    in_channels = spec.stem
    for stage in spec.stages:
        input_widths = [in_channels] + [stage.width] * (stage.blocks - 1)
        blocks = nn.Sequential(*(_create_block(spec, stage, width) for width in input_widths))
        stages.append(nn.Sequential(OrderedDict(blocks=blocks, pool=nn.MaxPool2d(2), dropout=nn.Dropout(0.2))))
        in_channels = stage.width
    hidden, output = _create_head_layers(spec)
    head = nn.Sequential(OrderedDict(dropout=nn.Dropout(0.4), hidden=hidden, relu=nn.ReLU(), output=output))
    return stem, stages, head


def _create_block(spec: NetworkSpec, stage: Stage, in_channels: int) -> nn.Module:
    if stage.convolutions == 1:
        return nn.Sequential(_create_conv_norm(in_channels, stage.width), nn.ReLU(inplace=True))
    return Block(in_channels, stage.width, spec.family == "residual")


def _create_spp_modules(spec: NetworkSpec) -> tuple[nn.Sequential, nn.Sequential, nn.Sequential]:
    stem = nn.Sequential(nn.Conv2d(spec.channels, spec.stem, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2, ceil_mode=True))
    stages = nn.Sequential(nn.Conv2d(spec.stem, spec.stages[0].width, 3), nn.ReLU())
    if spec.head == "grid":
        stages.append(nn.MaxPool2d(2, ceil_mode=True))
    hidden, output = _create_head_layers(spec)
    head = nn.Sequential(OrderedDict(hidden=hidden, relu=nn.ReLU(), dropout=nn.Dropout(0.5), output=output))
    return stem, stages, head


def _create_head_layers(spec: NetworkSpec) -> tuple[nn.Linear, nn.Linear]:
    return nn.Linear(spec.pooled_length, spec.hidden), nn.Linear(spec.hidden, spec.outputs)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
