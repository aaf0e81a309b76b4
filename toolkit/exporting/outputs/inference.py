"""Computes intermediate values of an edited graph on a data set's images."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx_ir import Value

from toolkit.evaluation.extra_outputs import compute_extra_outputs
from toolkit.evaluation.images import ImageSet
from toolkit.exporting.outputs.editor import GraphEditor
from toolkit.records.sizes import Size
from toolkit.runtime.runner import Runner, create_evaluation_runner


@contextmanager
def open_probe_runner(editor: GraphEditor, values: Sequence[Value]) -> Iterator[Runner]:
    """Yield a CPU runner for the graph of `editor`, whose `extra_outputs` are `values`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "probe.onnx")
        path.write_bytes(editor.build_probe_model(values).SerializeToString())
        model = replace(editor.model, path=path)
        yield create_evaluation_runner(model, extra_outputs=tuple(str(value.name) for value in values))


def compute_values(
    editor: GraphEditor, values: Sequence[Value], image_sets: Sequence[ImageSet], size: Size
) -> list[list[np.ndarray]]:
    """Return, for each of `image_sets`, the contents of each of `values`, with one row for each image."""
    with open_probe_runner(editor, values) as runner:
        return [compute_extra_outputs(runner, images, runner.extra_outputs, size) for images in image_sets]
