"""Inference with each batch norm folded into the convolution before it, for any network and without changing it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class FoldedBatchNorm(TorchFunctionMode):
    """Serves one network in eval mode, whose parameters do not change meanwhile, on inputs of any shape."""

    def __init__(self) -> None:
        super().__init__()
        self._folds_by_shape: dict[tuple[int, ...], tuple[dict[Tensor, tuple[Tensor, Tensor]], set[Tensor]]] = {}
        self._folded_parameters: dict[Tensor, tuple[Tensor, Tensor]] = {}  # weight and bias, by the original weight
        self._skipped_norms: set[Tensor] = set()  # their running means

    def run(self, network: nn.Module, images: Tensor) -> Tensor:
        """`network(images)`. For each new shape, one image first runs unfolded to show which layers can be folded."""
        if (shape := tuple(images.shape[1:])) not in self._folds_by_shape:
            with _PairFinder() as finder:
                network(images[:1])
            self._folds_by_shape[shape] = finder.fold_pairs()
        self._folded_parameters, self._skipped_norms = self._folds_by_shape[shape]
        with self:
            return network(images)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 2 and args[1] in self._folded_parameters:
            return func(args[0], *self._folded_parameters[args[1]], *args[3:], **kwargs or {})
        if func is nn.functional.batch_norm and args[1] in self._skipped_norms:
            return args[0]
        return func(*args, **kwargs or {})


class _PairFinder(TorchFunctionMode):
    """Finds the convolutions that run once, and whose output is read only by a batch norm that runs once."""

    def __init__(self) -> None:
        super().__init__()
        self._convolutions: WeakIdKeyDictionary = WeakIdKeyDictionary()  # weight and bias, by output
        self._use_counts = Counter[Tensor]()  # by weight, its calls and its output's reads; by running mean, its calls
        self._pairs: list[tuple[Tensor, Tensor | None, Tensor, Tensor, dict[str, Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, int | torch.Size):  # reading a shape is no use of the values
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, Tensor) and argument in self._convolutions:
                    self._use_counts[self._convolutions[argument][0]] += 1
        if func is torch.conv2d and len(args) > 2 and isinstance(args[1], nn.Parameter):
            self._use_counts[args[1]] += 1
            self._convolutions[result] = args[1:3]
        elif func is nn.functional.batch_norm and not kwargs["training"]:
            self._use_counts[args[1]] += 1
            if args[0] in self._convolutions:
                self._pairs.append((*self._convolutions[args[0]], args[1], args[2], kwargs))
        return result

    def fold_pairs(self) -> tuple[dict[Tensor, tuple[Tensor, Tensor]], set[Tensor]]:
        """The folded weight and bias by original weight, and the running means of the batch norms that they replace."""
        folded_parameters: dict[Tensor, tuple[Tensor, Tensor]] = {}
        folded_norms = set()
        for weight, bias, mean, variance, norm in self._pairs:
            if self._use_counts[weight] == 2 and self._use_counts[mean] == 1:
                folded_parameters[weight] = nn.utils.fuse_conv_bn_weights(
                    weight, bias, mean, variance, norm["eps"], norm["weight"], norm["bias"]
                )
                folded_norms.add(mean)
        return folded_parameters, folded_norms
