"""Rewrites calls that cannot be traced, mostly because PyTorch requires a Python number, or that would run slowly."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from toolkit.exporting.tracing.graph import iterate_leaves
from toolkit.exporting.tracing.symbols import SYMBOLIC_TYPES


class RewriteMode(TorchFunctionMode):
    """Applies `REWRITES`. Like any function mode, it disables attention's fast path, which has no ONNX form."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rewrite = REWRITES.get(getattr(func, "__name__", "").lstrip("_"))
        result = rewrite(*args, **kwargs) if rewrite else None
        return func(*args, **kwargs) if result is None else result


def _is_symbolic(value: Any) -> bool:
    return any(isinstance(leaf, SYMBOLIC_TYPES) for leaf in iterate_leaves(value))


def _rewrite_adaptive_max_pool(input: Tensor, output_size: Any, **_: Any) -> Tensor | None:
    """Adaptive max pooling to (n, None) or (None, n)."""
    if not (isinstance(output_size, Sequence) and None in output_size):
        return None
    for axis, length in zip((-2, -1), output_size, strict=True):
        if length is not None:  # as a batch of one-row images, in which the other side counts as channels
            rows = input.movedim(axis, -1)
            pooled = F.adaptive_max_pool2d(rows.flatten(0, -3)[:, :, None], (1, length))[:, :, 0]
            input = pooled.unflatten(0, rows.shape[:-2]).movedim(-1, axis)
    return input


def _rewrite_global_pool(
    adaptive: Any, input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any
) -> Any:
    """Global pooling, written as a kernel of `x.shape[2:]`."""
    kernel = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * 2
    has_default_options = options.pop("dilation", 1) == 1 and not any([*rest, *options.values()])
    return adaptive(input, 1) if _is_symbolic(kernel) and has_default_options and kernel == input.shape[-2:] else None


def _rewrite_gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    """ONNX Runtime fuses GELU into one kernel with this order of the products, and not with ONNX Script's."""
    return input * (torch.erf(input / math.sqrt(2)) + 1) * 0.5 if approximate == "none" else None


def _rewrite_linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **_: Any) -> Tensor | None:
    if not _is_symbolic((start, end, steps)):
        return None
    return (torch.arange(steps) * ((end - start) / torch.sym_max(steps - 1, 1)) + start).to(dtype or torch.float32)


def _rewrite_tensor(data: Any, dtype: Any = None, **_: Any) -> Tensor | None:
    """`torch.tensor` of symbolic sizes."""
    if not _is_symbolic(data):
        return None
    is_integer = all(isinstance(leaf, int | torch.SymInt) for leaf in iterate_leaves(data))
    dtype = dtype or (torch.int64 if is_integer else torch.float32)

    def build(part: Any) -> Tensor:
        if isinstance(part, Sequence):
            return torch.stack([build(item) for item in part])
        return torch.ops.aten.scalar_tensor(part, dtype=dtype)

    return build(data)


def _rewrite_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor | None:
    """Attention on 3-D inputs. ONNX Script's translation requires a head axis."""
    if query.ndim != 3:
        return None
    return F.scaled_dot_product_attention(query[None], key[None], value[None], *rest, **options)[0]


def _rewrite_dropout(input: Tensor, p: float = 0.5, training: bool = True, *_: Any, **__: Any) -> Tensor | None:
    """Dropout in eval mode is the identity, but some torch releases trace it as a copy or an in-place write."""
    return None if training else input


# Keyed by function name. Each returns None for a call that needs no rewriting.
REWRITES: dict[str, Callable[..., Tensor | None]] = {
    "adaptive_max_pool2d": _rewrite_adaptive_max_pool,
    "avg_pool2d": partial(_rewrite_global_pool, F.adaptive_avg_pool2d),
    "max_pool2d": partial(_rewrite_global_pool, F.adaptive_max_pool2d),
    "dropout": _rewrite_dropout,
    "gelu": _rewrite_gelu,
    "linspace": _rewrite_linspace,
    "scaled_dot_product_attention": _rewrite_attention,
    "tensor": _rewrite_tensor,
}
