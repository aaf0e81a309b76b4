"""The forward pass of a batch that holds groups of images of several shapes.

Normalizing each group by its own statistics would hide from the network whatever differs between shapes, although the
exported file has one set of statistics for all. So the network's forward pass is rewritten once, as straight-line
code in which each batch norm takes the pixels of all the groups at once.
"""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx, nn

POINTWISE_MODULES = (nn.BatchNorm2d, nn.ReLU, nn.Identity)
POINTWISE_METHODS = ("relu_", "add_")


def build_group_forward(network: nn.Module, group_count: int, *, joint_norm: bool) -> Callable[..., Tensor]:
    """A function from `group_count` image tensors to their concatenated logits, with `network`'s own parameters."""
    if group_count == 1:
        return network
    if not joint_norm:
        return lambda *groups: torch.cat([network(group) for group in groups])
    return fx.GraphModule(network, _GraphRewriter(network, group_count).rewrite())


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Only modules that contain a batch norm are traced into."""
        return not any(isinstance(part, nn.BatchNorm2d) for part in module.modules() if part is not module)


class _GraphRewriter:
    """Holds each feature map as one node per group, or packed into one node, and converts where a layer needs it.

    A batch norm packs its input. The pointwise layers after it run once, on the packed tensor.
    """

    def __init__(self, network: nn.Module, group_count: int) -> None:
        self.network = network
        self.group_count = group_count
        self.graph = fx.Graph()
        self.grouped: dict[fx.Node, list[fx.Node]] = {}
        self.packed: dict[fx.Node, fx.Node] = {}
        self.templates: dict[fx.Node, list[fx.Node]] = {}  # for a packed map, groups of the same shapes

    def rewrite(self) -> fx.Graph:
        for node in _Tracer().trace(self.network).nodes:
            if node.op == "placeholder":
                self.grouped[node] = [self.graph.placeholder(f"group{index}") for index in range(self.group_count)]
            elif node.op == "output":
                self.graph.output(self.graph.call_function(torch.cat, (self._get_groups(node.all_input_nodes[0]),)))
            elif self._runs_packed(node):
                self.packed[node] = self.graph.node_copy(node, self._get_packed)
                self.templates[node] = self.templates[node.all_input_nodes[0]]
            else:
                self.grouped[node] = [self._copy_for_group(node, index) for index in range(self.group_count)]
        return self.graph

    def _runs_packed(self, node: fx.Node) -> bool:
        has_packed_input = node.all_input_nodes[0] in self.packed
        if node.op != "call_module":
            return has_packed_input and node.target in POINTWISE_METHODS
        module = self.network.get_submodule(str(node.target))
        return isinstance(module, nn.BatchNorm2d) or (has_packed_input and isinstance(module, POINTWISE_MODULES))

    def _copy_for_group(self, node: fx.Node, index: int) -> fx.Node:
        return self.graph.node_copy(node, lambda argument: self._get_groups(argument)[index])

    def _get_packed(self, node: fx.Node) -> fx.Node:
        if node not in self.packed:
            self.templates[node] = self.grouped[node]
            self.packed[node] = self.graph.call_function(pack_pixels, (self.grouped[node],))
        return self.packed[node]

    def _get_groups(self, node: fx.Node) -> list[fx.Node]:
        if node not in self.grouped:
            groups = self.graph.call_function(unpack_pixels, (self.packed[node], self.templates[node]))
            self.grouped[node] = [
                self.graph.call_function(operator.getitem, (groups, index)) for index in range(self.group_count)
            ]
        return self.grouped[node]


def pack_pixels(groups: Sequence[Tensor]) -> Tensor:
    """From maps [count, channels, height, width] to all their pixels as channels-last [1, channels, 1, pixels]."""
    pixels = [group.permute(0, 2, 3, 1).flatten(0, 2) for group in groups]
    return torch.cat(pixels)[None, None].permute(0, 3, 1, 2)


def unpack_pixels(packed: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `pack_pixels`: views of `packed` with the shapes of `templates`."""
    shapes = [(count, height, width, channels) for count, channels, height, width in (t.shape for t in templates)]
    parts = (
        packed.permute(0, 2, 3, 1).flatten(0, 2).split([count * height * width for count, height, width, _ in shapes])
    )
    return [part.view(shape).permute(0, 3, 1, 2) for part, shape in zip(parts, shapes, strict=True)]
