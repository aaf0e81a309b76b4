"""Measures activation statistics and ranges. Batches are streamed, and only summaries of each are kept."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx_ir import Value

from toolkit.exporting.int8.covariance import CovarianceEstimator
from toolkit.exporting.int8.placement import Topology, get_activation_floor
from toolkit.runtime.session import open_session

CalibrationBatches = Callable[[], Iterable[np.ndarray]]  # each call iterates over the same input batches
BIN_COUNT = 2048
SAMPLES_PER_BATCH = 1 << 17  # values of a tensor that one batch adds to its histogram
# Rounding errors are independent and partly cancel in the next layer. Clipping errors all reduce the strongest
# activations, so the same squared error changes the logits much more.
CLIPPING_WEIGHT = 16
# Unseen images exceed the calibrated range, most often in the class-specific channels of the last layers. The range
# search therefore adds this fraction of hypothetical images, whose values are multiplied by the tensor's headroom.
UNSEEN_IMAGE_FRACTION = 0.02
MAX_HEADROOM = 2
TYPICAL_QUANTILE = 0.85  # the headroom is the largest of the images' maxima, divided by this quantile of them


@dataclass
class ChannelStatistics:
    """A tensor's statistics. `low`, `high` and `mean` have shape [channels]."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    image_magnitudes: np.ndarray  # the largest absolute values, of shape [images, channels]
    covariance: np.ndarray | None  # from `CovarianceEstimator`; None unless the tensor is a dense layer's input

    @property
    def magnitude(self) -> np.ndarray:
        """The largest absolute value of each channel."""
        return np.maximum(self.high, -self.low)


@dataclass(frozen=True)
class QuantizationParameters:
    """A byte stands for (byte - zero_point) * scale. It is signed in the symmetric scheme, and otherwise unsigned."""

    scale: float
    zero_point: int


def _iterate_activations(
    topology: Topology, values: Collection[Value], batches: CalibrationBatches
) -> Iterator[tuple[Value, np.ndarray]]:
    """Yield each of `values` with its contents for each batch, of shape [images, channels, positions]."""
    graph_input = topology.graph.inputs[0]
    output_names = [value.name for value in values if value is not graph_input]
    model = onnx.ModelProto()
    model.CopyFrom(topology.model)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    session = open_session(model.SerializeToString(), spin=False) if output_names else None
    linear_inputs = {layer.input for layer in topology.layers.values() if not layer.is_convolution}
    floors = {value: get_activation_floor(value) for value in values}  # no range needs to extend below these
    for batch in batches():
        tensors = {graph_input.name: batch}
        if session:
            tensors.update(zip(output_names, session.run(output_names, tensors), strict=True))
        for value, floor in floors.items():
            tensor = tensors.pop(value.name)  # frees this batch's tensors before the next batch runs
            tensor = tensor if floor is None else np.maximum(tensor, floor)
            if value in linear_inputs:  # channels are last, and the first axis need not be the batch
                image_count = math.gcd(len(batch), tensor.size // tensor.shape[-1])
                yield value, tensor.reshape(image_count, -1, tensor.shape[-1]).mT
            else:
                yield value, tensor.reshape(*tensor.shape[:2], -1)


def measure_channels(
    topology: Topology, values: Collection[Value], batches: CalibrationBatches
) -> dict[Value, ChannelStatistics]:
    dense_inputs = {layer.input for layer in topology.layers.values() if layer.groups == 1}
    estimators: dict[Value, CovarianceEstimator] = {}
    batch_statistics = defaultdict(list)
    for value, tensor in _iterate_activations(topology, values, batches):
        lows = tensor.min(axis=2)
        highs = tensor.max(axis=2)
        mean = tensor.mean(axis=(0, 2))
        batch_statistics[value].append((lows.min(axis=0), highs.max(axis=0), mean, np.maximum(highs, -lows)))
        if value in dense_inputs:
            if value not in estimators:
                estimators[value] = CovarianceEstimator(mean)
            estimators[value].add_batch(tensor)
    statistics = {}
    for value, rows in batch_statistics.items():
        batch_lows, batch_highs, means, magnitudes = zip(*rows, strict=True)
        statistics[value] = ChannelStatistics(
            low=np.min(batch_lows, axis=0),
            high=np.max(batch_highs, axis=0),
            mean=np.average(means, axis=0, weights=list(map(len, magnitudes))),
            image_magnitudes=np.concatenate(magnitudes),
            covariance=estimators.pop(value).compute_covariance() if value in estimators else None,
        )
    return statistics


def calibrate_activations(
    topology: Topology,
    statistics: dict[Value, ChannelStatistics],
    factors: dict[Value, np.ndarray],
    batches: CalibrationBatches,
    *,
    symmetric: bool = False,
) -> dict[Value, QuantizationParameters]:
    """Return the parameters with the least weighted error for each tensor in `statistics`, times its `factors`."""
    ranges = {}
    for value, channels in statistics.items():
        factor = factors.get(value, 1)
        ranges[value] = min(0.0, float((channels.low * factor).min())), max(1e-8, float((channels.high * factor).max()))
    histograms = defaultdict[Value, np.ndarray](lambda: np.zeros(BIN_COUNT))
    for value, tensor in _iterate_activations(topology, statistics, batches):
        low, high = ranges[value]
        stride = max(1, min(tensor.size // SAMPLES_PER_BATCH, tensor.shape[2] // 8)) | 1
        samples = tensor[:, :, ::stride] * np.reshape(factors.get(value, np.float32(1)), (-1, 1))
        bins = ((samples - low) * ((BIN_COUNT - 1) / (high - low)) + 0.5).clip(0, BIN_COUNT - 1).astype(np.intp)
        histograms[value] += np.bincount(bins.ravel(), minlength=BIN_COUNT) * (len(tensor) / bins.size)
    parameters = {}
    for value, channels in statistics.items():
        headroom = _estimate_headroom((channels.image_magnitudes * factors.get(value, 1)).max(axis=1))
        parameters[value] = _select_range(histograms[value], *ranges[value], headroom, symmetric=symmetric)
    return parameters


def _estimate_headroom(image_maxima: np.ndarray) -> float:
    """Return the factor by which unseen images may exceed a tensor's range. It is 1 if all images reach one bound."""
    typical_maximum = max(np.quantile(image_maxima, TYPICAL_QUANTILE), 1e-12)
    return float(np.clip(image_maxima.max() / typical_maximum, 1, MAX_HEADROOM))


def _select_range(
    histogram: np.ndarray, low: float, high: float, headroom: float, *, symmetric: bool
) -> QuantizationParameters:
    """Search the subranges of `headroom` times `low` to `high` for the least sum of clipping and rounding error."""
    centers = np.outer([1, headroom], np.linspace(low, high, BIN_COUNT)[histogram > 0]).ravel()
    counts = np.outer([1, UNSEEN_IMAGE_FRACTION], histogram[histogram > 0]).ravel()
    fractions = np.geomspace(headroom, 1 / 4, 20)
    if symmetric:
        step_count = 254  # from -127 to 127
        highs = max(high, -low) * fractions
        lows = -highs
    else:
        step_count = 255
        lows, highs = (grid.ravel() for grid in np.meshgrid(low * fractions if low else [0.0], high * fractions))
    clipping_errors = np.square(centers - centers.clip(lows[:, None], highs[:, None])) @ counts
    # Exact zeros, as after a ReLU, have no rounding error.
    nonzero_count = counts[np.abs(centers) > (high - low) / BIN_COUNT].sum()
    rounding_errors = np.square((highs - lows) / step_count) / 12 * nonzero_count
    best = np.argmin(CLIPPING_WEIGHT * clipping_errors + rounding_errors)
    scale = (highs[best] - lows[best]) / step_count
    return QuantizationParameters(float(scale), 0 if symmetric else round(-lows[best] / scale))
