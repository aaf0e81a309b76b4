"""The recorded graph, and the merging of two control-flow paths.

Two paths mostly apply the same operators to slightly different inputs. Only the differences go into an `If`, so a model
that pads at some sizes has one copy of its layers, in the main graph, where they can be quantized and optimized.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from toolkit.exporting.tracing.formulas import Formula, FormulaFactory

# Nodes that are not PyTorch operators, with their arguments.
IMAGE = "image"
CONSTANT = "constant"  # a tensor
ITEM = "item"  # a node with several results, and an index
CONDITIONAL = "choice"  # a condition, the results of both branches, and the nodes that they read from outside

next_sequence_number = count().__next__


@dataclass(frozen=True, eq=False)
class Node:
    operator: Any
    arguments: tuple[Any, ...] = ()  # nodes, formulas, plain values, and tuples of those
    keywords: tuple[tuple[str, Any], ...] = ()
    dtype: torch.dtype | None = None  # None if there are several results
    shape: tuple[int | None, ...] = ()  # None for a size that varies
    number: int = field(default_factory=next_sequence_number)  # higher than those of its arguments

    def iterate_dependencies(self) -> Iterator["Node"]:
        """Yield the nodes that must be computed first on every path."""
        arguments = self.arguments[3] if self.operator == CONDITIONAL else (self.arguments, self.keywords)
        return (leaf for leaf in iterate_leaves(arguments) if isinstance(leaf, Node))


Pair = tuple[Node, Node]  # from the first path and the second


def iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from iterate_leaves(item)
    else:
        yield value


def find_ancestors(nodes: Iterable[Node], excluded: Any = ()) -> set[Node]:
    """Return `nodes` and their transitive dependencies, stopping at those in `excluded`."""
    ancestors = set()
    stack = list(nodes)
    while stack:
        if (node := stack.pop()) not in ancestors and node not in excluded:
            ancestors.add(node)
            stack += node.iterate_dependencies()
    return ancestors


class PathMerger:
    """Merges two paths. Nodes numbered below `start` were recorded before the paths diverged."""

    def __init__(self, formulas: FormulaFactory, condition: Formula, start: int) -> None:
        self.formulas = formulas
        self.condition = condition
        self.start = start

    def merge_numbers(self, first: Any, second: Any) -> Any:
        """Return the formula or number that is `first` where the condition holds, and `second` elsewhere."""
        operands = [side if isinstance(side, Formula) else self.formulas.constant(side) for side in (first, second)]
        selected = self.formulas.apply("sym_ite", self.condition, *operands)
        return selected if selected.constant is None else selected.constant

    def merge_nodes(self, first: Sequence[Node], second: Sequence[Node]) -> list[Node]:
        """Return nodes that compute `first` where the condition holds, and `second` elsewhere."""
        common = find_ancestors(first) & find_ancestors(second)
        results = list(zip(first, second, strict=True))
        mergeable, divergent = self._partition_pairs(results, common)
        if len(divergent) == 1:  # the paths may differ at both ends of the same layers, as a pad and a crop do
            a, b = (_find_last_layer(node, common) for node in divergent[0])
            if (a, b) != divergent[0] and self._is_same_operation(a, b):
                (layer,) = self.merge_nodes([a], [b])
                return self.merge_nodes(_replace_node(first, a, layer), _replace_node(second, b, layer))
        merged: dict[Pair, Node] = {}
        if divergent:
            branches = tuple(zip(*divergent, strict=True))
            conditional = Node(
                CONDITIONAL, (self.condition, *branches, self._find_branch_inputs([*branches[0], *branches[1]], common))
            )
            merged = {
                pair: _create_merged_node(pair, ITEM, (conditional, index), ()) for index, pair in enumerate(divergent)
            }
        for a, b in sorted(mergeable, key=lambda pair: pair[0].number):
            arguments, keywords = self._merge_arguments((a.arguments, a.keywords), (b.arguments, b.keywords), merged)
            merged[a, b] = _create_merged_node((a, b), a.operator, arguments, keywords)
        return [merged.get(pair, pair[0]) for pair in results]

    def _partition_pairs(self, results: list[Pair], common: set[Node]) -> tuple[list[Pair], list[Pair]]:
        """Traverse both paths backward. Return the pairs that can merge into one node, and those that cannot."""
        mergeable: list[Pair] = []
        divergent: list[Pair] = []
        seen: set[Pair] = set()
        branch_nodes: set[Node] = set()  # inside the If; merging one would compute it twice
        queue: list[tuple[int, int, Node, Node]] = []
        pending = results
        while True:
            for a, b in pending:
                if a is not b and (a, b) not in seen:
                    seen.add((a, b))
                    heapq.heappush(queue, (-a.number, -b.number, a, b))
            if not queue:
                return mergeable, divergent
            *_, a, b = heapq.heappop(queue)
            if not {a, b} & branch_nodes and self._is_same_operation(a, b):
                mergeable.append((a, b))
                pending = list(zip(a.iterate_dependencies(), b.iterate_dependencies(), strict=True))
            else:
                divergent.append((a, b))
                branch_nodes |= find_ancestors((a, b), common)
                pending = []

    def _find_branch_inputs(self, results: list[Node], common: set[Node]) -> tuple[Node, ...]:
        """Return the outer nodes that an If with these `results` reads."""
        branch_nodes = {node for node in find_ancestors(results, common) if node.number >= self.start}
        inputs = {
            *results,
            *(dependency for node in branch_nodes for dependency in node.iterate_dependencies()),
        } - branch_nodes
        return tuple(sorted(inputs, key=lambda node: node.number))

    def _is_same_operation(self, a: Node, b: Node) -> bool:
        if a.operator != b.operator or a.operator in (CONSTANT, CONDITIONAL) or min(a.number, b.number) < self.start:
            return False
        if a.operator == ITEM and not self._is_same_operation(a.arguments[0], b.arguments[0]):
            return False
        return _can_merge_arguments((a.arguments, a.keywords), (b.arguments, b.keywords))

    def _merge_arguments(self, a: Any, b: Any, merged: dict[Pair, Node]) -> Any:
        if isinstance(a, tuple):
            return tuple(self._merge_arguments(*pair, merged) for pair in zip(a, b, strict=True))
        if isinstance(a, Node):
            return merged.get((a, b), a)
        return a if a == b else self.merge_numbers(a, b)


def _find_last_layer(node: Node, common: set[Node]) -> Node:
    """Return the node nearest to the path's last weights that all earlier data flows through, or else `node`."""
    dominator = node
    frontier = {node}
    while frontier:
        last = max(frontier, key=lambda node: node.number)
        dominator = last if len(frontier) == 1 else dominator
        if any(dependency.operator == CONSTANT for dependency in last.iterate_dependencies()):
            return dominator
        frontier = (frontier - {last}) | (set(last.iterate_dependencies()) - common)
    return node


def _replace_node(results: Sequence[Node], old: Node, new: Node) -> list[Node]:
    """Return `results`, computed from `new` instead of `old`."""
    later_nodes = set()
    stack = list(results)
    while stack:
        if (node := stack.pop()) not in later_nodes and node.number > old.number:
            later_nodes.add(node)
            stack += (leaf for leaf in iterate_leaves((node.arguments, node.keywords)) if isinstance(leaf, Node))
    copies = {old: new}

    def substitute(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(substitute, value))
        return copies.get(value, value) if isinstance(value, Node) else value

    for node in sorted(later_nodes, key=lambda node: node.number):
        if any(isinstance(leaf, Node) and leaf in copies for leaf in iterate_leaves((node.arguments, node.keywords))):
            copies[node] = Node(
                node.operator, substitute(node.arguments), substitute(node.keywords), node.dtype, node.shape
            )
    return list(map(substitute, results))


def _can_merge_arguments(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_can_merge_arguments, a, b))
    if isinstance(a, Node) and isinstance(b, Node):
        return (a.dtype, len(a.shape)) == (b.dtype, len(b.shape))
    # Two plain numbers may be a kernel size or an axis, which must be static in ONNX.
    return a == b or (Formula in (type(a), type(b)) and {type(a), type(b)} <= {Formula, int})


def _create_merged_node(pair: Pair, operator: Any, arguments: Any, keywords: Any) -> Node:
    shape = tuple(a if a == b else None for a, b in zip(pair[0].shape, pair[1].shape, strict=True))
    return Node(operator, arguments, keywords, pair[0].dtype, shape)
