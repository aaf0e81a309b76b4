"""Faster CPU kernels for the two kinds of convolution in mobile networks, with the same results.

PyTorch has fast kernels for every depthwise forward pass, but falls back to a slow general one for the input's gradient
at a stride, and for the gradient of filters over 3 wide. Both can be written with the fast kernels alone. A 1x1
convolution of channels-last images is a matrix product, which saves reordering the weights on every call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TILE_SIDE = 3  # the widest depthwise filter whose gradient has a fast kernel

Pair = tuple[int, int]


class FastCpuConvolutions(TorchFunctionMode):
    """Within it, depthwise and pointwise convolutions use these kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or len(args) != 7 or args[0].ndim != 4:
            return func(*args, **kwargs or {})
        images, weight, bias, stride, padding, dilation, groups = args
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        is_pointwise = weight.shape[2:] == (1, 1) and (stride, padding, groups) == ((1, 1), (0, 0), 1)
        if is_pointwise and dtype == torch.float32:
            return _PointwiseConvolution.apply(images, weight, bias)
        is_depthwise = 1 < groups == len(weight) == images.shape[1] and dilation == (1, 1)
        if is_depthwise and torch.is_grad_enabled() and isinstance(padding, tuple) and isinstance(stride, tuple):
            output = _DepthwiseConvolution.apply(images.to(dtype), weight.to(dtype), stride, padding)
            return output if bias is None else output + bias.to(dtype)[:, None, None]
        return func(*args)


class _PointwiseConvolution(torch.autograd.Function):
    """A function of its own, since autograd is slow at in-place operations on a view of a matrix product."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(images, weight)
        return _multiply_pixels(images, weight.flatten(1).T, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight = context.saved_tensors
        needs_images, needs_weight, needs_bias = context.needs_input_grad
        return (
            _multiply_pixels(gradient, weight.flatten(1), None) if needs_images else None,
            (_flatten_pixels(gradient).T @ _flatten_pixels(images)).view_as(weight) if needs_weight else None,
            _flatten_pixels(gradient).sum(dim=0) if needs_bias else None,
        )


def _flatten_pixels(images: Tensor) -> Tensor:
    """[pixels, channels], which is a view of channels-last `images`."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _multiply_pixels(images: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Channels-last images in which each pixel is that of `images` times `matrix` [channels in, channels out]."""
    shape = len(images), matrix.shape[1], *images.shape[2:]
    output = torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last)
    if bias is None:
        torch.mm(_flatten_pixels(images), matrix, out=_flatten_pixels(output))
    else:
        torch.addmm(bias, _flatten_pixels(images), matrix, out=_flatten_pixels(output))
    return output


class _DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        context.save_for_backward(images, weight)
        context.geometry = stride, padding
        return torch.conv2d(images, weight, None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments: Any = (
            gradient.contiguous(memory_format=torch.channels_last),
            *context.saved_tensors,
            *context.geometry,
        )
        needs_images, needs_weight, *_ = context.needs_input_grad
        return (
            _compute_input_gradient(*arguments) if needs_images else None,
            _compute_weight_gradient(*arguments) if needs_weight else None,
            None,
            None,
        )


def _compute_input_gradient(gradient: Tensor, images: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """That of the same convolution at stride 1, with zero gradient for the outputs that the stride skips."""
    if stride != (1, 1):
        sides = (
            side + 2 * pad - kernel + 1
            for side, pad, kernel in zip(images.shape[2:], padding, weight.shape[2:], strict=True)
        )
        dilated = gradient.new_zeros(len(gradient), *sides, len(weight)).permute(0, 3, 1, 2)
        dilated[:, :, :: stride[0], :: stride[1]] = gradient
        gradient = dilated
    return _call_native_backward(gradient, images, weight, ((1, 1), padding), 0)


def _compute_weight_gradient(gradient: Tensor, images: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """A large filter's gradient is those of its 3x3 tiles, each over the part of the input that the tile reads."""
    if max(weight.shape[2:]) <= TILE_SIDE:
        return _call_native_backward(gradient, images, weight, (stride, padding), 1)
    padded = nn.functional.pad(images, (padding[1], padding[1] + TILE_SIDE, padding[0], padding[0] + TILE_SIDE))
    height, width = ((side - 1) * step + TILE_SIDE for side, step in zip(gradient.shape[2:], stride, strict=True))
    tile = weight.new_empty(len(weight), 1, TILE_SIDE, TILE_SIDE)

    def compute_tile(top: int, left: int) -> Tensor:
        window = padded[:, :, top : top + height, left : left + width].contiguous(memory_format=torch.channels_last)
        return _call_native_backward(gradient, window, tile, (stride, (0, 0)), 1)

    tops, lefts = (range(0, side, TILE_SIDE) for side in weight.shape[2:])
    tiles = torch.cat([torch.cat([compute_tile(top, left) for left in lefts], dim=3) for top in tops], dim=2)
    return tiles[:, :, : weight.shape[2], : weight.shape[3]]


def _call_native_backward(
    gradient: Tensor, images: Tensor, weight: Tensor, geometry: tuple[Pair, Pair], input_index: int
) -> Tensor:
    """PyTorch's gradient of the images (`input_index` 0) or of the weight (1). `geometry` is stride and padding."""
    mask = [input_index == 0, input_index == 1, False]
    return torch.ops.aten.convolution_backward(
        gradient, images, weight, None, *geometry, (1, 1), False, (0, 0), len(weight), mask
    )[input_index]
