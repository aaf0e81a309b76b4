from pathlib import Path

import onnx
import pytest
import timm
import torch
from torch import nn

import toolkit
from toolkit import ToolkitError
from toolkit.exporting.random_weights import reinitialize_degenerate_weights
from toolkit.models.loading import build_module, build_trainable_module


def create_network(block):
    return nn.Sequential(block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def count_convolutions(path):
    return sum(node.op_type == "Conv" for node in onnx.load(path).graph.node)


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 1)
        self.second = nn.Conv2d(3, 8, 1)

    def forward(self, images):
        return self.first(images) + self.second(images)


class WrongFusion(TwoBranches):
    def fuse(self):
        return self.first


class UnrelatedMethod(TwoBranches):
    def reparameterize(self, mean, deviation):
        return mean + deviation


def test_parallel_branches_become_one_convolution():
    torch.manual_seed(0)
    network = create_network(timm.models.byobnet.MobileOneBlock(3, 8, num_conv_branches=4))
    keys = list(network.state_dict())
    report = toolkit.export_model(network, "m.onnx", 16, normalize="none")
    assert count_convolutions("m.onnx") == 1
    assert "were fused" in report.notes[0]
    assert toolkit.Classifier("m.onnx").model.card.parameters == 8 * 28 + 3 * 9
    assert list(network.state_dict()) == keys


@pytest.mark.parametrize("block_class", [WrongFusion, UnrelatedMethod])
def test_method_that_is_not_an_equivalent_fusion_is_not_applied(block_class):
    torch.manual_seed(0)
    toolkit.export_model(create_network(block_class()), "m.onnx", 16, normalize="none")
    assert count_convolutions("m.onnx") == 2


@pytest.mark.parametrize("name", ["mobileone_s0", "repvit_m0_9"])  # RepViT's fusion also merges its two heads
def test_fused_checkpoint_loads_for_export_but_not_for_training(name):
    network = timm.create_model(name, num_classes=7)
    reinitialize_degenerate_weights(network, 3, (64, 64))
    state = timm.utils.reparameterize_model(network.eval()).state_dict()
    torch.save({"model": {f"module.{key}": value for key, value in state.items()}}, "fused.pt")
    images = torch.rand(2, 3, 64, 64)
    loaded = build_module(f"timm:{name}", Path("fused.pt")).eval()
    torch.testing.assert_close(loaded(images), network(images), rtol=1e-3, atol=1e-3)
    with pytest.raises(ToolkitError, match="after fusion"):
        build_trainable_module(f"timm:{name}", Path("fused.pt"), 3)
