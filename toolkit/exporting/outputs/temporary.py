"""A temporary copy of a file with an extra output that needs no fitting, for `mistakes` and `report`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx

from toolkit import files
from toolkit.errors import ToolkitError
from toolkit.exporting.onnx_file import create_file_card
from toolkit.exporting.outputs.plan import OutputOptions, OutputPlan
from toolkit.exporting.outputs.steps import apply_output_steps
from toolkit.exporting.pipeline import raise_missing_dataset
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.sizes import Size
from toolkit.runtime.extra_outputs import list_extra_outputs
from toolkit.runtime.model import Model


@contextmanager
def open_with_output(model: Model, name: str, size: Size, progress: ProgressCallback) -> Iterator[Model | None]:
    """Yield `model`, or a copy of it, with the output `name`. If it cannot have one, log why and yield None."""
    if name in list_extra_outputs(model):
        yield model
        return
    size = model.get_main_size() if size == "native" else size
    try:
        plan = OutputPlan(model, OutputOptions((name,)), size, raise_missing_dataset)
        graph, card = apply_output_steps(onnx.load(model.path), create_file_card(model, size), plan)
    except ToolkitError as error:
        progress(LogMessage(f"{model.name}: {str(error).splitlines()[0]}"))
        yield None
        return
    with tempfile.TemporaryDirectory() as directory:
        files.write_bytes(path := Path(directory, model.path.name), graph.SerializeToString())
        yield replace(model, path=path, card=card, output_names=(*model.output_names, name))
