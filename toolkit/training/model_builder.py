"""The network that training starts from: built, initialized as its recipe says, and on its device."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN
from toolkit.data.resize import scale_to_unit_range
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError
from toolkit.models.sources import build_network
from toolkit.records.runs import RunRecord
from toolkit.training.initialization import initialize_weights
from toolkit.training.linear_probe import fit_heads
from toolkit.training.options import ExecutionContext

WHITENING_IMAGE_COUNT = 256


def load_network(record: RunRecord, context: ExecutionContext, weights: Mapping[str, Tensor]) -> nn.Module:
    """The network on the context's device, with `weights`. Those that `weights` lacks are as its source makes them."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(record.seed)
        return _load_weights(build_network(record.network, context.modules), weights, context.device)


def build_initial_network(
    splits: Splits, record: RunRecord, context: ExecutionContext, weights: Mapping[str, Tensor]
) -> nn.Module:
    """`weights` replace the initial ones, and may lack the last layer's."""
    if record.recipe.init in ("glorot", "lecun", "fast"):
        train_indices = splits.get_indices(TRAIN)
        indices = train_indices[:: math.ceil(len(train_indices) / WHITENING_IMAGE_COUNT)]
        batches = splits.dataset.images.iterate_batches(indices, record.preparation, record.main_size)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(record.seed)
            network = build_network(record.network)
            initialize_weights(
                network, record.recipe, [torch.from_numpy(scale_to_unit_range(batch)) for _, batch in batches]
            )
        return _load_weights(network, weights, context.device)
    network = load_network(record, context, weights)
    if record.recipe.init == "linear probe" and not has_classifier_weights(record, weights):
        fit_heads(network, splits, record, context)
    return network


def has_classifier_weights(record: RunRecord, weights: Mapping[str, Tensor]) -> bool:
    return f"{record.network.last_layer}.weight" in weights


def _load_weights(network: nn.Module, weights: Mapping[str, Tensor], device: torch.device) -> nn.Module:
    try:
        result = network.load_state_dict(weights, strict=False)
        if result.unexpected_keys:
            raise RuntimeError(result)
    except RuntimeError as error:
        raise ToolkitError(
            "The run's weights do not fit the network. Is --module the code that it started with?"
        ) from error
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
