"""Exports an untrained network without verification, for latency measurements only."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from toolkit.exporting.limits import find_shape_limits
from toolkit.exporting.precisions import iterate_fp16_attempts, iterate_int8_attempts
from toolkit.exporting.random_weights import reinitialize_degenerate_weights
from toolkit.exporting.reference import ReferenceModel
from toolkit.exporting.trace import trace_module
from toolkit.exporting.writing import serialize_with_card
from toolkit.models.fusion import fuse_module
from toolkit.records.cards import ModelCard
from toolkit.records.sizes import get_height_width
from toolkit.runtime.model import Model, read_model


def export_untrained_network(
    network: nn.Module, card: ModelCard, precisions: tuple[str, ...], output_directory: Path
) -> list[Model]:
    """Write `network` to `output_directory` in fp32 and each of `precisions`, with the fastest conversion."""
    shape = get_height_width(card.main_size)
    channels = card.preparation.channels
    reinitialize_degenerate_weights(network, channels, (min(shape[0], 64), min(shape[1], 64)))
    reference = ReferenceModel(fuse_module(network.eval()) or network, channels)
    reference.require_shape(shape)
    limits = find_shape_limits(reference, shape)
    graphs = {"fp32": trace_module(reference, limits, shape).model}
    images: np.ndarray = reference.generate_images((1, *shape)).numpy()
    for precision in precisions:
        attempts = (
            iterate_int8_attempts(graphs["fp32"], lambda: [images], lambda _: 0)
            if precision == "int8"
            else iterate_fp16_attempts(graphs["fp32"])
        )
        graphs[precision] = next(attempts)[1]
    for precision, graph in graphs.items():
        precision_card = replace(card, precision=precision, preparation=limits.apply_to(card.preparation))
        (output_directory / f"{precision}.onnx").write_bytes(serialize_with_card(graph, precision_card))
    return [read_model(output_directory / f"{precision}.onnx") for precision in graphs]
