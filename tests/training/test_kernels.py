"""The custom forward and backward passes match PyTorch's."""

import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from toolkit.models.architectures import REGISTRY
from toolkit.models.networks import BuiltInNetwork
from toolkit.training.batch_norm_folding import FoldedBatchNorm
from toolkit.training.cpu_convolutions import FastCpuConvolutions
from toolkit.training.multi_resolution import build_group_forward


def assert_same_outputs_and_gradients(actual, expected, actual_inputs, expected_inputs):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    gradients = [
        torch.autograd.grad(outputs.square().sum(), list(inputs))
        for outputs, inputs in ((actual, actual_inputs), (expected, expected_inputs))
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@given(st.integers(1, 7), st.integers(1, 3), st.integers(0, 3), st.integers(7, 14), st.integers(7, 14))
def test_depthwise_convolution_matches_pytorch(kernel_size, stride, padding, height, width):
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 4, (kernel_size, max(1, kernel_size - 1)), stride, padding, groups=4)
    images = torch.randn(2, 4, height, width, requires_grad=True)
    with FastCpuConvolutions():
        actual = layer(images)
    assert "Depthwise" in type(actual.grad_fn.next_functions[0][0]).__name__
    inputs = images, *layer.parameters()
    assert_same_outputs_and_gradients(actual, layer(images), inputs, inputs)


@given(st.tuples(*[st.integers(1, 5)] * 4), st.integers(1, 5), st.booleans(), st.booleans())
def test_pointwise_convolution_matches_pytorch(shape, output_channels, bias, channels_last):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], output_channels, 1, bias=bias)
    images = torch.randn(shape).to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    inputs = images.requires_grad_(), *layer.parameters()
    with FastCpuConvolutions():
        actual = layer(images)
    assert "Pointwise" in type(actual.grad_fn).__name__
    assert_same_outputs_and_gradients(actual.relu_(), layer(images).relu(), inputs, inputs)


@pytest.mark.parametrize("name", REGISTRY)
def test_groups_are_normalized_as_one_batch(name):
    torch.manual_seed(0)
    network = BuiltInNetwork(REGISTRY[name]).double()
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    reference = copy.deepcopy(network)
    images = torch.rand(6, network.spec.channels, 16, 16).double() * torch.arange(6).view(-1, 1, 1, 1)
    actual = build_group_forward(network, 3, joint_norm=True)(*images.split([2, 1, 3]))
    assert_same_outputs_and_gradients(actual, reference(images), network.parameters(), reference.parameters())
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


class BatchNormCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is nn.functional.batch_norm
        return function(*args, **kwargs or {})


class UnfoldableNetwork(nn.Module):
    """One convolution's output is read twice, another runs twice, and two share a batch norm."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, x):
        y = self.convolutions[0](x)
        x = torch.cat([self.norms[0](y), y])
        x = self.convolutions[1](self.norms[1](self.convolutions[1](x)))
        return self.norms[2](self.convolutions[2](x)) + self.norms[2](self.convolutions[3](x))


@pytest.mark.parametrize(
    ("create_network", "remaining_norm_count"),
    [
        (lambda: BuiltInNetwork(REGISTRY["residual13"]), 0),
        (lambda: timm.create_model("test_efficientnet"), 0),
        (lambda: timm.create_model("tf_mobilenetv3_small_minimal_100"), 0),
        (UnfoldableNetwork, 4),
    ],
)
@torch.no_grad()
def test_batch_norm_is_folded_only_where_the_result_is_the_same(create_network, remaining_norm_count):
    torch.manual_seed(0)
    network = create_network()
    images = torch.rand(4, 3, 64, 64)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean, module.running_var):
                values.uniform_(0.5, 1.5)
    folding = FoldedBatchNorm()
    folding.run(network.eval(), images[:1])
    with BatchNormCounter() as counter:
        actual = folding.run(network, images)
    assert counter.count == remaining_norm_count
    torch.testing.assert_close(actual, network(images), atol=1e-4, rtol=1e-4)
