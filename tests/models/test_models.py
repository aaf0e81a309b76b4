import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from toolkit import SpatialPyramidPool, ToolkitError
from toolkit.models.architectures import REGISTRY, get_architecture, resolve_architectures
from toolkit.models.networks import BuiltInNetwork, count_parameters

EXPECTED_PARAMETER_COUNTS = {
    "thin": 225_494,
    "plain13": 364_246,
    "residual13": 366_358,
    "plain25": 642_454,
    "residual25": 644_566,
    "spp": 354_506,
    "maxpool": 600_266,
}


@pytest.mark.parametrize("name", REGISTRY)
def test_parameter_count_matches_the_published_network(name):
    assert count_parameters(BuiltInNetwork(REGISTRY[name])) == EXPECTED_PARAMETER_COUNTS[name]


@pytest.mark.parametrize("name", [name for name, spec in REGISTRY.items() if spec.head == "grid"])
def test_grid_head_equals_flatten_at_the_published_size(name):
    network = BuiltInNetwork(REGISTRY[name]).eval()
    side = 28 if name == "maxpool" else 32
    images = torch.rand(2, network.spec.channels, side, side)
    assert torch.equal(network(images), network.head(network.stages(network.stem(images)).flatten(1)))


@pytest.mark.parametrize("name", REGISTRY)
def test_smallest_side_is_the_minimum_supported_side(name):
    spec = REGISTRY[name]
    network = BuiltInNetwork(spec).eval()
    assert network(torch.rand(1, spec.channels, spec.smallest_side, 61)).shape == (1, 10)
    with pytest.raises(RuntimeError):
        network(torch.rand(1, spec.channels, spec.smallest_side - 1, 61))


@given(st.integers(1, 20), st.integers(1, 20), st.lists(st.integers(1, 8), min_size=1, max_size=4))
def test_pyramid_pooling_matches_reference_bins_and_order(height, width, levels):
    features = torch.randn(2, height, width)

    def get_bin_slice(index, level, length):
        return slice(index * length // level, math.ceil((index + 1) * length / level))

    expected = [
        channel[get_bin_slice(row, level, height), get_bin_slice(column, level, width)].max()
        for level in levels
        for channel in features
        for row in range(level)
        for column in range(level)
    ]
    assert torch.equal(SpatialPyramidPool(levels)(features[None])[0], torch.stack(expected))


def test_architecture_lookup_applies_aliases_depths_and_heads():
    assert get_architecture("residual") == get_architecture("residual13")
    assert [stage.blocks for stage in get_architecture("plain49").stages] == [12, 12]
    thin, maxpool = resolve_architectures(["thin", "maxpool"], "spp", [1, 3])
    assert (thin.pooled_length, maxpool.pooled_length, get_architecture("spp").pooled_length) == (320, 1152, 672)


@pytest.mark.parametrize("levels", [(), (0,), (65,), (1.5,), range(1, 18)])
def test_invalid_pyramid_levels_are_rejected(levels):
    with pytest.raises(ToolkitError, match="pyramid levels"):
        SpatialPyramidPool(levels)
