"""The model libraries, and construction of a module from a `ModelSource` record.

Each library is a module in this package that implements `Library`. Loading a run calls `create_module` with a name from
the library's own registry, so it downloads nothing and imports no code that the run names.
"""

import warnings
from collections.abc import Collection
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor, nn

from toolkit.errors import ToolkitError
from toolkit.models.heads import resize_heads
from toolkit.models.layers import NormalizedModel, drop_hidden_layer
from toolkit.models.networks import BuiltInNetwork
from toolkit.records.networks import (
    HUB_PREFIX,
    ExternalNetwork,
    ModelSource,
    NetworkSpec,
    PretrainedInfo,
    is_factory,
    parse_architecture_name,
)

# In a notebook, importing huggingface_hub warns about missing progress bar widgets.
warnings.filterwarnings("ignore", "IProgress not found")

LIBRARY_MODULES = {"timm": "timm_models", "torchvision": "torchvision_models", "factory": "factories"}


class Library(Protocol):
    def get_pretrained_info(self, name: str) -> PretrainedInfo:
        """Return the library's metadata for the network `name`, without downloading any weights."""

    def create_module(self, name: str, output_count: int | None, pretrained: bool) -> nn.Module:
        """Build the network `name`. If `pretrained`, it has the pretrained weights and their number of outputs."""

    def count_outputs(self, name: str, state: dict[str, Tensor]) -> int | None:
        """Return the number of outputs of the weights in `state`: 0 if they have no head, None if unknown."""


def resolve_library(arch: str) -> tuple[Library, str]:
    """Return the library of `arch` (`timm:NAME`, `torchvision:NAME` or `package.module:factory`) and the name in it."""
    library, name = parse_architecture_name(arch)
    return cast(Library, import_module(f"{__name__}.{LIBRARY_MODULES[library]}")), name


def build_network(source: ModelSource, trusted_factories: Collection[str] = ()) -> nn.Module:
    """Build `source` with random weights. The module maps NCHW images in 0..1 to logits.

    `trusted_factories` are the factories that the user has named. No other factory is imported.
    """
    if isinstance(source, NetworkSpec):
        return BuiltInNetwork(source)
    network = NormalizedModel(_create_module(source, trusted_factories), source.normalization)
    resize_heads(network, source.last_layer, source.outputs)
    for name in source.removed_activations:
        network.set_submodule(name, nn.Identity())
    if not source.hidden_layer:
        drop_hidden_layer(network, source.last_layer)
    return network


def _create_module(source: ExternalNetwork, trusted_factories: Collection[str]) -> nn.Module:
    if source.hub and source.hub.config:
        from toolkit.models.sources.timm_models import create_stored_module

        return create_stored_module(source.hub.config, source.outputs)
    library, name = resolve_library(_get_trusted_arch(source, trusted_factories))
    if name.startswith(HUB_PREFIX):
        raise ToolkitError(f"The run stores no configuration for {source.arch}. Restore its run.json.")
    return library.create_module(name, source.outputs, False)


def _get_trusted_arch(source: ModelSource, trusted_factories: Collection[str]) -> str:
    if not is_factory(source.arch) or source.arch in trusted_factories:
        return source.arch
    if not trusted_factories:
        raise ToolkitError(
            "This run's network is built by code of its own, which is imported only when you name it. "
            f"If you trust that code, add: --module {source.arch}"
        )
    return next(iter(trusted_factories))
