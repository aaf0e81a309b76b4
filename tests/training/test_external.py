"""Runs of networks from timm, torchvision and user-defined factories."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import (
    QUICK_TIMING_OPTIONS,
    get_cli_error,
    interrupt_at_step,
    run_cli,
    write_class_directories,
    write_timm_weights,
)

import toolkit
from toolkit.records.runs import find_run
from toolkit.runtime.locate import open_model

CPU_OPTIONS = ("--device", "cpu")
BENCH_OPTIONS = ("--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-")
FACTORY_SOURCE = """
from pathlib import Path
from torch.nn import *

Path("imported").touch()
flat = lambda: Sequential(Conv2d(3, 16, 3), ReLU(), MaxPool2d(2), Flatten(), Linear(16 * 9 * 9, 7))
soft = lambda: Sequential(flat(), Softmax(1))
"""


@pytest.fixture
def color_dataset(tmp_path):
    return write_class_directories(
        tmp_path / "d", {"red": 14, "green": 14, "blue": 14}, ((140, 200), (160, 150)), (".jpg",)
    )


@pytest.fixture
def factory_module(tmp_path):
    (tmp_path / "own_nets.py").write_text(FACTORY_SOURCE, encoding="utf-8")
    yield
    sys.modules.pop("own_nets", None)


def run_fine_tuning(*arguments, status=0):
    weights = write_timm_weights("test_efficientnet")
    options = "--arch", "timm:test_efficientnet", "--weights", weights, "--dataset", "d", "--input-size", "32,48"
    return run_cli(*arguments, *options, "--epochs", 3, *CPU_OPTIONS, status=status)


def test_a_timm_network_trains_exports_benches_predicts_and_reports(color_dataset):
    assert "Recipe pretrained" in run_fine_tuning("train").err
    Path("weights.safetensors").unlink()
    record = find_run("test_efficientnet-d").record
    assert record.chosen_epoch in range(4)
    run_cli("export", "--precision", "fp32")
    rows = run_cli("bench", "--input-size", "32,48", *BENCH_OPTIONS).json["rows"]
    assert [row["correct"] for row in rows] == [score.correct for score in record.results] == [6, 6]
    assert toolkit.Classifier("test_efficientnet-d").predict(color_dataset / "blue/0.jpg")[0].label == "blue"
    assert open_model("test_efficientnet-d").card.mean == record.network.normalization.mean != (0,)
    run_cli("report")
    assert "timm:test_efficientnet" in Path("report.html").read_text(encoding="utf-8")


def test_batch_norm_stays_frozen_and_validation_can_select_epoch_zero(color_dataset):
    run_fine_tuning("train", "--lr", 3, "--name", "diverged")
    run = find_run("diverged")
    trained_weights = toolkit.load_model("diverged").model.state_dict()
    initial_weights = toolkit.models.weights.read_tensors(Path("weights.safetensors"))
    assert (run.record.chosen_epoch, run.record.results[-1].top1) == (0, 1)
    assert all(
        torch.equal(value, trained_weights[name]) for name, value in initial_weights.items() if "classifier" not in name
    )


@pytest.mark.parametrize("step", [0, 5])
def test_resume_without_weights_file_matches_uninterrupted_run(color_dataset, step):
    run_fine_tuning("train", "--name", "uninterrupted")
    with interrupt_at_step(step):
        run_fine_tuning("train", "--name", "resumed", status=130)
    Path("weights.safetensors").unlink()
    run_cli("train", "--resume", *CPU_OPTIONS)
    assert find_run("resumed").weights_path.read_bytes() == find_run("uninterrupted").weights_path.read_bytes()
    assert find_run("resumed").read_history()[-1].train_loss == find_run("uninterrupted").read_history()[-1].train_loss


def test_timm_network_supports_init_and_crossval(color_dataset, tmp_path):
    run_fine_tuning("train", "--name", "parent")
    write_class_directories(tmp_path / "two", {"red": 8, "blue": 8}, seed=100)
    run_cli("train", "--init", "parent", "--dataset", "two", "--epochs", 1, "--name", "child", *CPU_OPTIONS)
    child = find_run("child").record
    assert (child.network.outputs, child.sizes, child.results[-1].top1) == (2, (32, 48), 1)
    assert run_fine_tuning("crossval", "--folds", 2, "--json", "-").json["models"][0]["mean_top1"] > 0.9
    assert not list(tmp_path.glob("trained/crossval/**/*.safetensors"))


def test_random_weights_learn_from_100_grayscale_images():
    rng = np.random.default_rng(0)
    for index in range(100):
        image = Image.fromarray(rng.integers(0, 90, (32, 32), np.uint8))
        x, y = rng.integers(10, 22, 2).tolist()
        ImageDraw.Draw(image).line((x - 9, y, x + 9, y) if index % 2 else (x, y - 9, x, y + 9), 255, 3)
        Path(f"d/{index % 2}").mkdir(parents=True, exist_ok=True)
        image.save(f"d/{index % 2}/{index}.png")
    run_cli(
        "train", "--arch", "torchvision:resnet18", "--random-weights", "--dataset", "d", "--epochs", 12, *CPU_OPTIONS
    )
    record = find_run("resnet18-d").record
    assert (record.recipe.name, record.preparation.channels) == ("scratch", 1)
    assert record.results[0].top1 > 0.9
    assert toolkit.load_model("resnet18-d")(torch.rand(1, 1, 40, 40)).shape == (1, 2)


def test_fixed_size_factory_is_imported_only_with_module_option(color_dataset, factory_module):
    output = run_cli(
        "train", "--arch", "own_nets:flat", "--random-weights", "--dataset", "d", "--epochs", 12, *CPU_OPTIONS
    ).out
    assert output.endswith("toolkit export --module own_nets:flat\n")
    assert (find_run("flat-d").record.sizes, find_run("flat-d").record.results[0].top1) == ((20,), 1)
    del sys.modules["own_nets"]
    Path("imported").unlink()
    for arguments in (["export"], ["tune"], ["train", "--init", "flat-d", "--dataset", "d"]):
        assert "--module own_nets:flat" in get_cli_error(*arguments)
    with pytest.raises(toolkit.ToolkitError, match="--module"):
        toolkit.load_model("flat-d")
    assert not Path("imported").exists()
    run_cli("export", "--module", "own_nets:flat", "--precision", "fp32")
    assert run_cli("bench", *BENCH_OPTIONS).json["rows"][0]["top1"] == 1
    assert toolkit.load_model("flat-d", module="own_nets:flat").model[-1].out_features == 3


def test_softmax_output_and_unsupported_size_are_rejected(color_dataset, factory_module):
    arguments = "train", "--random-weights", "--dataset", "d", "--arch"
    assert "softmax" in get_cli_error(*arguments, "own_nets:soft")
    assert "It takes 224" in get_cli_error(*arguments, "timm:deit_tiny_patch16_224", "--input-size", 96)
    assert not Path("trained").exists()


def test_stored_arch_outside_timm_registry_is_rejected(color_dataset):
    run_fine_tuning("train", "--name", "run")
    path = Path("trained/run/run.json")
    record = json.loads(path.read_bytes())
    record["network"]["arch"] = "timm:local-dir:d"
    path.write_text(json.dumps(record), encoding="utf-8")
    assert "no network named" in get_cli_error("export")


def test_default_network_depends_on_data_and_failed_download_suggests_weights_option(color_dataset):
    assert "built-in residual25" in run_cli("train", "--limit", 20, "--epochs", 1, *CPU_OPTIONS).err.splitlines()[0]
    _, network_line, download_line, *error_lines = run_cli("train", "--dataset", "d", status=2).err.splitlines()
    assert "timm:mobilenetv4_conv_small" in network_line
    assert download_line.startswith("Downloading the weights")
    assert "--weights FILE" in error_lines[-1]
