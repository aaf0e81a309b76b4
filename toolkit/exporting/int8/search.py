"""Selects the layers to keep in fp32 when a fully quantized network loses too much accuracy."""

from collections.abc import Callable, Iterator

import onnx

Distance = Callable[[onnx.ModelProto], float]  # between a model's logits and the fp32 model's, on a few images


def generate_layer_subsets[T](layers: list[T], measure_error: Callable[[list[T]], float]) -> Iterator[list[T]]:
    """Yield the layers to run in int8: first all `layers`, then subsets without more and more of the most sensitive.

    A layer's sensitivity is `measure_error` of that layer alone.
    """
    if not layers:
        return
    yield layers
    ranked = sorted(layers, key=lambda layer: -measure_error([layer]))
    total = len(layers)
    for fp32_count in sorted({1, 2, 4, total // 6, total // 3, total // 2, 3 * total // 4}):
        if 0 < fp32_count < total:
            yield ranked[fp32_count:]
