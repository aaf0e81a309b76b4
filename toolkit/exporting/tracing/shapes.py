"""Shape inference for common operators, as formulas that hold at every size.

PyTorch's own rules branch, for example on whether a slice is out of bounds or a side is 1, so they hold only near the
example shape. They are also slow. Each rule takes the operator's arguments by name.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, sym_max, sym_min

from toolkit.exporting.tracing.symbols import unwrap_symbolic
from toolkit.exporting.tracing.torch_internals import check_condition

aten = torch.ops.aten
Sizes = list[Any]
Arguments = dict[str, Any]


def broadcast_shapes(shapes: Sequence[Sequence[Any]]) -> Sizes:
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        size, *others = {unwrap_symbolic(size): size for size in sizes if unwrap_symbolic(size) != 1}.values() or [1]
        for other in others:
            check_condition((size == other) | (size == 1) | (other == 1))
            size = torch.sym_ite(size == 1, *_convert_to_symint(other, size))
        result.append(size)
    return result[::-1]


def _convert_to_symint(*sizes: Any) -> Sizes:
    node = next((size.node for size in sizes if isinstance(size, torch.SymInt)), None)
    return [torch.SymInt(node.wrap_int(size)) if node and isinstance(size, int) else size for size in sizes]


def _infer_reshape(arguments: Arguments) -> Sizes:
    element_count = arguments["self"].numel()
    requested = arguments["size" if "size" in arguments else "shape"]
    explicit_product = math.prod(size for size in requested if unwrap_symbolic(size) != -1)
    check_condition(
        element_count % explicit_product == 0
        if -1 in map(unwrap_symbolic, requested)
        else element_count == explicit_product
    )
    return [element_count // explicit_product if unwrap_symbolic(size) == -1 else size for size in requested]


def _infer_slice(arguments: Arguments) -> Sizes:
    sizes = list(arguments["self"].shape)
    axis = arguments["dim"]
    step = arguments["step"]
    length = sizes[axis]

    def clamp_index(index: Any, default: Any) -> Any:
        if index is None:
            return default
        return sym_min(sym_max(torch.sym_ite(index < 0, *_convert_to_symint(index + length, index)), 0), length)

    span = clamp_index(arguments["end"], length) - clamp_index(arguments["start"], 0)
    sizes[axis] = (sym_max(span, 0) + step - 1) // step
    return sizes


def _infer_sliding_window(arguments: Arguments) -> Sizes:
    """Convolution and pooling in two dimensions."""
    *batch, channels, height, width = next(iter(arguments.values())).shape
    kernel = arguments["weight"].shape[2:] if "weight" in arguments else arguments["kernel_size"]
    options = kernel, arguments["stride"] or kernel, arguments["padding"], arguments.get("dilation", [1])
    sides = []
    for axis, length in ((0, height), (-1, width)):
        size, stride, padding, dilation = (option[axis] for option in options)
        last_start = length + (2 * padding - dilation * (size - 1) - 1)
        if arguments.get(
            "ceil_mode"
        ):  # the last window may extend past the input, but must start before the padding at the end
            last_start = sym_min(last_start + stride - 1, length + padding - 1)
        check_condition(last_start >= 0)
        sides.append(last_start // stride + 1)
    return [*batch, arguments["weight"].shape[0] if "weight" in arguments else channels, *sides]


def _infer_linear(arguments: Arguments) -> Sizes:
    check_condition(arguments["input"].shape[-1] == arguments["weight"].shape[-1])
    return [*arguments["input"].shape[:-1], *arguments["weight"].shape[:-1]]


def _infer_matmul(arguments: Arguments) -> Sizes:
    left, right = arguments["self"].shape, arguments["other"].shape
    check_condition(left[-1] == right[-2 if len(right) > 1 else -1])
    return [*broadcast_shapes([left[:-2], right[:-2]]), *left[-2:-1], *right[1:][-1:]]


def _infer_expand(arguments: Arguments) -> Sizes:
    sizes = arguments["self"].shape
    requested = arguments["size"]
    aligned = [1] * (len(requested) - len(sizes)) + list(sizes)
    return [old if unwrap_symbolic(new) == -1 else new for old, new in zip(aligned, requested, strict=True)]


def _infer_attention(arguments: Arguments) -> Sizes:
    return [*arguments["query"].shape[:-1], arguments["value"].shape[-1]]


def _infer_recurrent(arguments: Arguments) -> tuple[Sizes, ...]:
    states = arguments["hx"] if isinstance(arguments["hx"], Sequence) else [arguments["hx"]]
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    return [*arguments["input"].shape[:2], width], *(list(state.shape) for state in states)


def _infer_same_shape(arguments: Arguments) -> Sizes:
    return list(next(value for value in arguments.values() if isinstance(value, Tensor)).shape)


# Each result has the dtype of the first argument.
SHAPE_RULES: dict[Any, Callable[[Arguments], Sizes | tuple[Sizes, ...]]] = {
    **dict.fromkeys((aten.view.default, aten.reshape.default, aten._unsafe_view.default), _infer_reshape),
    **dict.fromkeys((aten.conv2d.default, aten.max_pool2d.default, aten.avg_pool2d.default), _infer_sliding_window),
    **dict.fromkeys((aten.batch_norm.default, aten.layer_norm.default, aten.group_norm.default), _infer_same_shape),
    **dict.fromkeys((aten.roll.default, aten.gelu.default, aten.hardswish.default), _infer_same_shape),
    **dict.fromkeys((aten.gru.input, aten.lstm.input), _infer_recurrent),
    aten.slice.Tensor: _infer_slice,
    aten.expand.default: _infer_expand,
    aten.matmul.default: _infer_matmul,
    aten.linear.default: _infer_linear,
    aten.scaled_dot_product_attention.default: _infer_attention,
}
