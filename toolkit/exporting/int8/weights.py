"""Per-channel weight quantization, with error-compensating rounding and bias correction."""

from dataclasses import dataclass

import numpy as np

from toolkit.exporting.int8.placement import Layer

# Seven bits: with eight, the sum of two products overflows in the int8 kernels of processors without VNNI.
MAX_QUANTIZED_WEIGHT = 64
MAX_BIAS = 2**30
DAMPING = 0.01  # the fraction of the mean variance that is added to a covariance's diagonal
CHUNK_SIZE = 32  # input channels that one matrix product corrects at once


@dataclass(frozen=True)
class QuantizedWeights:
    weight: np.ndarray  # int8
    scales: np.ndarray  # for each output channel
    bias: np.ndarray | None  # int32, in units of the input scale times `scales`


def quantize_weights(
    layer: Layer, input_scale: float, input_mean: np.ndarray, input_covariance: np.ndarray | None
) -> QuantizedWeights:
    """Quantize `layer`, correcting its bias to preserve the mean output.

    Args:
        layer: The layer, after equalization.
        input_scale: The quantization scale of its input.
        input_mean: The mean of each input channel.
        input_covariance: The diagonal blocks of the input channels' covariance. None for a grouped convolution.
    """
    weight = layer.weight
    channel_shape = (-1, *[1] * (layer.weight.ndim - 1))
    scales = np.maximum(np.abs(weight).reshape(len(weight), -1).max(axis=1) / MAX_QUANTIZED_WEIGHT, 1e-12)
    if layer.bias is not None:  # a dead channel's tiny scale must not make its bias overflow
        scales = np.maximum(scales, np.abs(layer.bias) / input_scale / MAX_BIAS)
    scales = scales.astype(np.float32)
    steps = weight / scales.reshape(channel_shape)
    if input_covariance is None or layer.is_stem:
        # Adjacent pixels and color channels are correlated, so their rounding errors add up unless they cancel.
        group_size = steps[0].size if weight.shape[1] <= 4 else steps[0, 0].size
        rounded = _round_preserving_sums(steps.reshape(-1, group_size))
    else:
        rounded = _round_with_compensation(steps.reshape(*weight.shape[:2], -1), input_covariance)
    rounded = rounded.reshape(weight.shape)
    if layer.bias is None:
        return QuantizedWeights(rounded.astype(np.int8), scales, None)
    mean_error = ((steps - rounded) * layer.broadcast_input_channels(input_mean)).reshape(len(weight), -1).sum(axis=1)
    bias = np.rint((layer.bias / scales + mean_error) / input_scale).astype(np.int32)
    return QuantizedWeights(rounded.astype(np.int8), scales, bias)


def _round_with_compensation(steps: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round `steps`, of shape [outputs, inputs, kernel positions], for the least variance of the output error.

    Input channels are rounded one at a time, and each cancels the error that correlated channels have left. This is
    the GPTQ algorithm (Frantar et al., 2022), computed from the LDL decomposition of each block of `covariance`.
    """
    output_count, _, kernel_size = steps.shape
    block_count, block_size, _ = covariance.shape
    damping = DAMPING * covariance.diagonal(axis1=1, axis2=2).mean() + 1e-12
    cholesky = np.linalg.cholesky(covariance + damping * np.eye(block_size), upper=True)
    feedback = (cholesky / cholesky.diagonal(axis1=1, axis2=2)[:, :, None]).astype(np.float32)
    targets = np.ascontiguousarray(steps.swapaxes(0, 1), np.float32).reshape(block_count, block_size, -1)
    errors = np.zeros_like(targets)
    for start in reversed(range(0, block_size, CHUNK_SIZE)):
        end = min(start + CHUNK_SIZE, block_size)
        chunk = targets[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for channel in reversed(range(start, end)):
            correction = feedback[:, None, channel, channel + 1 : end] @ errors[:, channel + 1 : end]
            rounded = _round_preserving_sums((chunk[:, channel - start] + correction[:, 0]).reshape(-1, kernel_size))
            errors[:, channel] = targets[:, channel] - rounded.reshape(block_count, -1)
    return np.rint(targets - errors).reshape(-1, output_count, kernel_size).swapaxes(0, 1)


def _round_preserving_sums(rows: np.ndarray) -> np.ndarray:
    """Round `rows` so that each keeps its rounded sum. The values with the largest fractional parts round up."""
    if rows.shape[1] == 1:
        rounded = np.rint(rows)
    else:
        floors = np.floor(rows)
        ranks = np.argsort(np.argsort(floors - rows, axis=1), axis=1)
        rounded = floors + (ranks < np.rint((rows - floors).sum(axis=1, keepdims=True)))
    return rounded.clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT)
