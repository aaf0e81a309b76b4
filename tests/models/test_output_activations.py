"""An activation after the last layer, such as SqueezeNet's ReLU, is removed for training."""

import json
from pathlib import Path

import pytest
import torch
from support import run_cli, write_class_directories
from torch import nn

import toolkit
from toolkit.models.forward_check import run_forward_check
from toolkit.records.runs import find_run


def train_squeezenet(*options):
    write_class_directories(Path("data"), {"red": 14, "green": 14, "blue": 14})
    network = "--arch", "torchvision:squeezenet1_1", "--random-weights"
    run_cli("train", *network, "--dataset", "data", "--device", "cpu", "--name", "run", *options)
    return find_run("run").record


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_squeezenet_learns_three_colors_from_random_weights(seed):
    record = train_squeezenet("--epochs", 12, "--seed", seed)
    assert record.results[-1].top1 >= 0.9
    assert record.temperature is not None


def test_a_stored_run_keeps_its_output_activation():
    assert train_squeezenet("--epochs", 1).network.removed_activations == ("model.classifier.2",)
    assert isinstance(toolkit.load_model("run").model.classifier[2], nn.Identity)
    path = Path("trained/run/run.json")
    record = json.loads(path.read_bytes())
    del record["network"]["removed_activations"]
    path.write_text(json.dumps(record), encoding="utf-8")
    assert isinstance(toolkit.load_model("run").model.classifier[2], nn.ReLU)


def test_only_activations_that_run_solely_after_the_last_layer_are_removed():
    torch.manual_seed(0)
    shared = nn.ReLU()
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), shared, nn.Conv2d(4, 3, 1), shared, *pooling, nn.Sigmoid())
    assert run_forward_check(network, 3, (8, 8)).output_activations == ("7",)
