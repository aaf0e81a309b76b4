"""A network's classifier heads: the layers that have one output for each class."""

from torch import Tensor, nn

from toolkit.errors import ToolkitError

Head = nn.Linear | nn.Conv2d


def list_configured_heads(module: nn.Module) -> list[str]:
    """The head names in a timm model's own configuration. Empty for any other module."""
    names = getattr(module, "pretrained_cfg", {}).get("classifier") or []
    return [names] if isinstance(names, str) else list(names)


def find_heads(network: nn.Module, last_layer: str) -> dict[str, Head]:
    """Return, by name, `last_layer` and the other heads of the timm model that contains it, if any."""
    layers = dict(network.named_modules())
    names = [
        f"{parent_name}.{head}"
        for parent_name, module in layers.items()
        if last_layer.startswith(f"{parent_name}.")
        for head in list_configured_heads(module)
    ]
    heads = {name: layer for name in (*names, last_layer) if isinstance(layer := layers.get(name), Head)}
    if last_layer not in heads:
        raise ToolkitError(
            f"The network has no last layer named {last_layer}. Is it the one that the run was trained with?"
        )
    return heads


def resize_heads(network: nn.Module, last_layer: str, output_count: int) -> None:
    """Replace each head by a new layer with `output_count` outputs, unless it has that many."""
    for name, head in find_heads(network, last_layer).items():
        if len(head.weight) == output_count:
            continue
        if isinstance(head, nn.Linear):
            network.set_submodule(name, nn.Linear(head.in_features, output_count))
        else:
            resized_head = nn.Conv2d(head.in_channels, output_count, head.kernel_size, head.stride, head.padding)  # type: ignore[arg-type]
            network.set_submodule(name, resized_head)


def get_backbone_state(network: nn.Module, last_layer: str) -> dict[str, Tensor]:
    """The state dict without the parameters of the heads."""
    heads = find_heads(network, last_layer)
    return {name: value for name, value in network.state_dict().items() if name.rpartition(".")[0] not in heads}
