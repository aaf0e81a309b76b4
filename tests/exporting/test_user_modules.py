import os
import pickle

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import torchvision
from support import QUICK_TIMING_OPTIONS, get_cli_error, run_cli, write_class_directories
from torch import nn
from torch.nn import functional as F

import toolkit
from toolkit.runtime.model import read_model


class Net(nn.Module):
    """A convolution, `middle`, and global pooling."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.middle = nn.Conv2d(3, 4, 3), middle

    def forward(self, x):
        return self.middle(self.conv(x)).mean((2, 3))


def build_pyramid_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), toolkit.SpatialPyramidPool((1, 3))
    return nn.Sequential(*layers, nn.Dropout(), nn.Linear(80, 3))


def assert_matches(path, module, *shapes, preprocess=lambda x: x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape in shapes:
        images = torch.rand(shape)
        expected = module.eval()(preprocess(images)).detach().numpy()
        assert np.abs(session.run(None, {"image": images.numpy()})[0] - expected).max() <= 1e-4 * np.abs(expected).max()


def test_user_module_is_exported_and_not_modified():
    module = build_pyramid_network().train()
    module[1].eval()
    previous_state = {name: value.clone() for name, value in module.state_dict().items()}
    toolkit.export_model(module, "m.onnx", 32, normalize=(0.5, 0.25), classes=["a", "b", "c"])
    assert (module.training, module[1].training, module[5].training) == (True, False, True)
    assert all(torch.equal(value, previous_state[name]) for name, value in module.state_dict().items())
    assert_matches("m.onnx", module, (1, 3, 6, 6), (3, 3, 41, 77), preprocess=lambda x: (x - 0.5) / 0.25)
    assert toolkit.Classifier("m.onnx").model.preparation.smallest == (6, 6)


def test_preprocessing_is_unknown_without_normalize(tmp_path):
    toolkit.export_model(build_pyramid_network(), "m.onnx", 32)
    assert read_model(tmp_path / "m.onnx").card.normalization == "unknown"
    with pytest.warns(UserWarning, match="does not record how images are prepared"):
        toolkit.Classifier("m.onnx")


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: F.max_pool2d(x, (x.shape[2] // 2, x.shape[3] // 2)),
        lambda x: x * 2 if x.shape[2] * x.shape[3] > 10**8 else x,
        lambda x: sum(x[:, :, row : row + 1] for row in range(x.shape[2])),
    ],
)
def test_unverifiable_size_dependence_is_rejected(middle):
    with pytest.raises(toolkit.ToolkitError, match=r"(?s)\d+x\d+ \(batch \d+\).*\.py:\d+"):
        toolkit.export_model(Net(middle), "m.onnx", 32)
    assert os.listdir() == []


@pytest.mark.parametrize("middle", [lambda x: x.clone() if x.shape[2] > 100 else x, lambda x: x / x.shape[2]])
def test_verifiable_size_dependence_is_exported(middle):
    toolkit.export_model(module := Net(middle), "m.onnx", 32)
    assert_matches("m.onnx", module, (1, 3, 9, 9), (2, 3, 150, 40))


@pytest.mark.parametrize(
    ("middle", "expected_message"),
    [
        (lambda x: x * 0 + 1, "constant"),
        (lambda x: x if x.sum() > 0 else -x, "cannot trace"),
        (lambda x: x / 0, "not finite"),
    ],
)
def test_unverifiable_module_is_rejected(middle, expected_message):
    with pytest.raises(toolkit.ToolkitError, match=expected_message):
        toolkit.export_model(Net(middle), "m.onnx", 32)


def test_fixed_size_model_declares_its_size(tmp_path):
    source = (
        "from torch.nn import *\nmake = lambda: Sequential(Conv2d(1, 2, 3), MaxPool2d(2), Flatten(), Linear(338, 4))"
    )
    (tmp_path / "flat_net.py").write_text(source, encoding="utf-8")
    arguments = (
        "export",
        "--module",
        "flat_net:make",
        "--random-weights",
        "--normalize",
        "none",
        "--input-size",
        28,
        "-o",
        "m.onnx",
    )
    assert "only height 28, width 28" in run_cli(*arguments).out
    rows = run_cli(
        "bench", "m.onnx", "--input-size", "28,40", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-", status=1
    ).json["rows"]
    assert [row["error"] for row in rows] == [None, "m.onnx has a fixed height of 28, so it cannot take 40."]


@pytest.mark.parametrize("name", ["alexnet", "squeezenet1_1", "mobilenet_v3_small"])
def test_torchvision_models_run_at_other_sizes(name):
    run_cli(
        "export",
        "--module",
        f"torchvision:{name}",
        "--random-weights",
        "--normalize",
        "imagenet",
        "--input-size",
        96,
        "-o",
        "m.onnx",
    )
    assert toolkit.benchmark("m.onnx", [(70, 131)], seconds=0.02, providers=["cpu"])[0].p50_ms > 0
    if name == "alexnet":
        assert "smallest, 63x63" in get_cli_error("bench", "m.onnx", "--input-size", 28)


def test_fine_tuned_weights_crop_rule_and_int8(tmp_path):
    torch.manual_seed(0)
    module = torchvision.models.resnet18(num_classes=3)
    module.fc.bias.data[0] = 3  # random weights give nearly tied logits, on which int8 fails the accuracy check
    torch.save({"state_dict": {f"module.{name}": value for name, value in module.state_dict().items()}}, "w.pt")
    write_class_directories(tmp_path / "d", {"red": 9, "green": 9, "blue": 9}, shapes=((40, 60),))
    options = "--normalize", "none", "--input-size", 32, "--resize", 40, "--classes", "red,green,blue", "--dataset", "d"
    run_cli("export", "--module", "torchvision:resnet18", "--weights", "w.pt", *options, "-o", "m.onnx")
    assert_matches("m.onnx", module, (2, 3, 75, 50))
    assert read_model(tmp_path / "m.int8.onnx").preparation.crop == 0.8
    (row,) = toolkit.benchmark("m.onnx", dataset="d", seconds=0.02, providers=["cpu"])
    assert (row.height, row.width, row.total) == (32, 32, 4)


class CodeRunningPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_weights_load_strictly_and_run_no_code(tmp_path):
    arguments = "export", "--module", "torchvision:squeezenet1_1", "-o", "m.onnx"
    assert "--random-weights" in get_cli_error(*arguments, "--normalize", "none")
    assert "--normalize" in get_cli_error(*arguments, "--random-weights")
    safetensors.torch.save_file(
        dict(list(torchvision.models.squeezenet1_1().state_dict().items())[1:]), "w.safetensors"
    )
    assert "missing features.0.weight" in get_cli_error(*arguments, "--normalize", "none", "--weights", "w.safetensors")
    (tmp_path / "w.pt").write_bytes(pickle.dumps(CodeRunningPickle(), 2))
    assert "could run code" in get_cli_error(*arguments, "--normalize", "none", "--weights", "w.pt")
    assert sorted(os.listdir()) == ["w.pt", "w.safetensors"]
