"""An exported file supports every size that its module accepts, and declares no other."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import QUICK_TIMING_OPTIONS, get_cli_error, run_cli, write_class_directories
from torch import nn
from torch.nn import functional as F
from torchvision.models.shufflenetv2 import InvertedResidual
from torchvision.models.swin_transformer import SwinTransformer

import toolkit
from toolkit.exporting.tracing import paths
from toolkit.records.preprocessing import PreprocessingConfig

SHAPES = [(1, 32, 32), (3, 33, 47), (2, 64, 40), (1, 8, 8), (2, 9, 70), (1, 101, 16)]


class Net(nn.Module):
    """`before`, a convolution, `after`, and a head that is sensitive to position in the feature map."""

    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.after, self.conv, self.head = before, after, nn.Conv2d(3, 4, 3, padding=1), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(F.adaptive_avg_pool2d(self.after(self.conv(self.before(x))).relu(), 2).flatten(1))


class Transformer(nn.Module):
    """Splits the image into 8x8 patches, and interpolates the position embedding unless the grid is 4x4."""

    def __init__(self, **interpolation):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.positions = nn.Linear(192, 8), nn.Parameter(torch.randn(1, 8, 4, 4))
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.layer, self.interpolation = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), interpolation

    def forward(self, x):
        batch, _, height, width = x.shape
        grid = height // 8, width // 8
        patches = x.reshape(batch, 3, grid[0], 8, grid[1], 8).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        positions = self.positions if grid == (4, 4) else F.interpolate(self.positions, grid, **self.interpolation)
        tokens = self.embed(patches) + positions.flatten(2).transpose(1, 2)
        return self.layer(torch.cat([self.token.expand(batch, -1, -1), tokens], 1))[:, 0]


def export_and_compare(module, shapes, size=32):
    """Export, compare with PyTorch at `shapes`, and return the limits."""
    report = toolkit.export_model(module, "m.onnx", size, normalize="none")
    session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    for batch, height, width in shapes:
        images = torch.rand(batch, 3, height, width)
        expected = module.eval()(images).detach().numpy()
        assert np.abs(session.run(None, {"image": images.numpy()})[0] - expected).max() <= 1e-4 * np.abs(expected).max()
    return report.limits


def list_operators():
    return [node.op_type for node in onnx.load("m.onnx").graph.node]


def pad_if_needed(x):
    height, width = x.shape[2:]
    if height % 8 or width % 8:
        x = F.pad(x, (0, -width % 8, 0, -height % 8))
    return F.pixel_shuffle(F.pixel_unshuffle(x, 8), 8)


def pad_each_side(x):
    if x.shape[2] % 8:
        x = F.pad(x, (0, 0, 0, 8 - x.shape[2] % 8), mode="replicate")
    if x.shape[3] % 8:
        x = F.pad(x, (0, 8 - x.shape[3] % 8), value=0.5)
    return x


def pad_same(x):
    rows, columns = (max((math.ceil(side / 2) - 1) * 2 + 5 - side, 0) for side in x.shape[2:])
    return F.avg_pool2d(F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)), 5, 2)


def resize_if_needed(x):
    return x if x.shape[2:] == (32, 32) else F.interpolate(x, (32, 32), mode="bilinear")


def write_in_place(x):
    x = x.clone()
    if x.shape[3] > 40:
        x[:, 1, 2:-3] *= 3
    x[..., :20] = 0.5
    return x


@pytest.mark.parametrize("before", [pad_if_needed, pad_each_side, pad_same, resize_if_needed, write_in_place])
def test_conditional_padding_and_resizing_do_not_duplicate_layers(before):
    limits = export_and_compare(Net(before), SHAPES)
    assert (limits.smallest, limits.step, limits.free) == ((1, 1), (1, 1), (True, True, True))
    assert list_operators().count("Conv") == 1


def test_layers_between_a_pad_and_a_crop_are_not_copied():
    class PadAndCrop(Net):
        def forward(self, x):
            height, width = x.shape[2:]
            is_odd = height % 2 or width % 2
            y = self.conv(F.pad(x, (0, width % 2, 0, height % 2), value=1.0) if is_odd else x)
            return (y[:, :, :height, :width] if is_odd else y).mean((2, 3))

    export_and_compare(PadAndCrop(), SHAPES)
    assert list_operators().count("Conv") == 1


@pytest.mark.parametrize(
    ("condition", "shape"),
    [
        (lambda b, h, w: h > 700, (1, 701, 9)),
        (lambda b, h, w: w == 1234, (2, 5, 1234)),
        (lambda b, h, w: h == 77 and w == 91, (1, 77, 91)),
        (lambda b, h, w: h % 37 == 0, (1, 111, 20)),
        (lambda b, h, w: b > 40, (41, 8, 8)),
        (lambda b, h, w: b == 1 and h == 200, (1, 200, 32)),
    ],
)
def test_both_paths_of_a_rare_branch_are_exported(condition, shape):
    module = Net(after=lambda x: x * 2 if condition(x.shape[0], *x.shape[2:]) else x)
    export_and_compare(module, [shape, *SHAPES])


@pytest.mark.parametrize(
    "after",
    [
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: F.max_pool2d(x, kernel_size=(x.size(2), x.size(3))),
        lambda x: (y := x[:, :, :20, -12:]).reshape(-1, 4, y.shape[3], y.shape[2]),
        lambda x: (y := F.max_pool2d(x, 2, 3, ceil_mode=True)) / y.shape[2],
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        lambda x: F.interpolate(x, (x.shape[2] // 2 + 1, 7)),
        lambda x: x * torch.linspace(0, 1, x.shape[3]) + torch.arange(x.shape[2]).unsqueeze(1) / x.shape[2] ** 0.5,
        lambda x: x * torch.tensor([x.shape[2], 1, 2, x.shape[3]]).view(4, 1, 1) / float(x.shape[2]),
        lambda x: F.adaptive_avg_pool2d(x, int(math.sqrt(x.shape[2] * x.shape[3]))),
        lambda x: x.roll(x.shape[2] // 2, 2).view(len(x), 4, x.shape[3], -1),
        lambda x: (torch.fft.rfft2(F.adaptive_avg_pool2d(x, 8)) * 0.5).abs(),
        InvertedResidual(4, 4, 1),
    ],
)
def test_size_arithmetic_matches_pytorch_at_every_size(after):
    export_and_compare(Net(after=after), SHAPES)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "bilinear"},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
    ],
)
def test_interpolation_rounds_as_pytorch_does(options):
    def resize(x):
        return F.interpolate(F.interpolate(x, scale_factor=(0.7, 1.1), **options), (23, 14), **options)

    export_and_compare(Net(resize), [(1, side, side + 3) for side in range(2, 130)])


def test_plain_network_has_no_branch_or_scatter_operators():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    export_and_compare(nn.Sequential(*layers, nn.Dropout(inplace=True), nn.Linear(4, 3)), SHAPES)
    assert list_operators() == ["Conv", "Relu", "GlobalAveragePool", "Reshape", "Gemm"]


def test_patched_builtins_are_restored():
    previous_globals = dict(globals())
    export_and_compare(Net(after=lambda x: x / int(x.shape[2])), SHAPES)
    assert globals() == previous_globals


def test_swin_matches_pytorch_with_and_without_window_shift():
    torch.manual_seed(0)
    module = SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=3)
    assert export_and_compare(module, [*SHAPES, (1, 16, 17), (2, 33, 32)]).step == (1, 1)


@pytest.mark.parametrize("interpolation", [{"mode": "bicubic"}, {"mode": "bicubic", "antialias": True}, {}])
def test_transformer_accepts_multiples_of_its_patch_size(interpolation):
    limits = export_and_compare(Transformer(**interpolation), [(1, 32, 32), (2, 8, 16), (3, 16, 64), (1, 72, 24)])
    # PyTorch's antialiasing is incorrect for a single column, so that width is excluded.
    assert (limits.smallest, limits.step) == ((8, 16 if "antialias" in interpolation else 8), (8, 8))


def test_bench_and_predict_respect_the_size_step(tmp_path):
    toolkit.export_model(Transformer(), "m.onnx", 32, normalize="none")
    rows = run_cli("bench", "m.onnx", "--input-size", "40,44", *QUICK_TIMING_OPTIONS, "--json", "-", status=1).json[
        "rows"
    ]
    assert [row["error"] and "multiples of 8" in row["error"] for row in rows] == [None, True]
    Image.new("RGB", (90, 60), "red").save(tmp_path / "wide.png")  # resized to 21x32 if the step is ignored
    run_cli("predict", "wide.png", "--model", "m.onnx")
    assert "multiples of 8" in get_cli_error("predict", "wide.png", "--model", "m.onnx", "--input-size", "native")


def create_shape_assertion(condition):
    def assert_shape(x):
        assert condition(*x.shape[2:])
        return x

    return assert_shape


@pytest.mark.parametrize(
    ("condition", "expected_description"),
    [
        (lambda h, w: h % 16 == 0 and w % 4 == 0, "any size from 16x4 whose sides are multiples of 16x4"),
        (lambda h, w: h % 5 == 2 and w % 5 == 2, "any size from 2x2 in steps of 5"),
        (lambda h, w: h == w and h >= 10, "any square size from 10x10"),
        (lambda h, w: h <= 50 and w <= 50, "any size from 1x1 to 50x50"),
        (lambda h, w: h <= 300 and w <= 300, "any size from 1x1 to 300x300"),
        (lambda h, w: h % 16 != 13 and w % 16 != 13, "any size from 2x2 whose sides are multiples of 2"),
    ],
)
def test_module_shape_limits_are_recorded(condition, expected_description):
    export_and_compare(Net(create_shape_assertion(condition)), [(2, 32, 32)])
    preparation = toolkit.Classifier("m.onnx").model.preparation
    assert preparation.describe_supported_sizes() == expected_description
    for image in ((100, 100), (30, 100), (100, 71), (7, 300)):
        assert condition(*preparation.get_input_shape(image, 32))


def test_position_embedding_length_sets_the_largest_size():
    table = torch.randn(100 * 100, generator=torch.Generator().manual_seed(0))
    module = Net(after=lambda x: (x.flatten(2) + table[: x.shape[2] * x.shape[3]]).view(x.shape))
    assert export_and_compare(module, [(1, 100, 100), *SHAPES]).largest == (100, 100)


def test_unsupported_size_error_names_the_nearest_size():
    with pytest.raises(toolkit.ToolkitError, match=r"so not 100\. The nearest is 96x96"):
        PreprocessingConfig(3, (16, 16), step=(16, 16)).validate_size(100)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_graph_with_branches_converts_to_lower_precision(tmp_path, precision):
    write_class_directories(tmp_path / "d", {"red": 9, "green": 9, "blue": 9}, shapes=((40, 60),))
    toolkit.export_model(Net(pad_if_needed), "m.onnx", 32, normalize="none", precision=precision, dataset="d")
    assert "If" in list_operators()
    assert toolkit.Classifier("m.onnx").model.precision == precision


def test_tracing_timeout_works_in_any_thread_without_signal_handlers(monkeypatch):
    monkeypatch.setattr(paths, "MAX_SECONDS", 0)
    handlers = [signal.getsignal(number) for number in signal.Signals]
    with ThreadPoolExecutor() as pool, pytest.raises(toolkit.ToolkitError, match="stopped after 0 s"):
        pool.submit(toolkit.export_model, Net(), "m.onnx", 32).result()
    assert [signal.getsignal(number) for number in signal.Signals] == handlers
    assert os.listdir() == []


def test_nondeterministic_module_fails_verification():
    with pytest.raises(toolkit.ToolkitError, match="is off by"):
        toolkit.export_model(Net(after=lambda x: x + torch.rand(1, 4, 1, 1)), "m.onnx", 32)
