"""Handles a ZipMap output, a list of dictionaries from class name to score, which most back ends cannot return."""

import atexit
import hashlib
import tempfile
from functools import cache
from pathlib import Path

import onnx

from toolkit import files
from toolkit.runtime.declarations.base import Declaration
from toolkit.runtime.graph import Graph

ML_DOMAIN = "ai.onnx.ml"


def read_zip_map_labels(graph: Graph, output_name: str) -> Declaration:
    """Return the labels of the ZipMap that produces or reads the output `output_name`. 0, 1, 2 are no class names."""
    for node in _list_zip_maps(graph.graph):
        if output_name in (*node.input, *node.output):
            labels = _get_labels(node)
            return Declaration("its ZipMap", None if labels == tuple(map(str, range(len(labels)))) else labels)
    return Declaration("its ZipMap")


def has_scores_only_in_zip_map(graph: Graph) -> bool:
    output_names = {output.name for output in graph.graph.output}
    return any(node.input[0] not in output_names for node in _list_zip_maps(graph.graph))


def write_copy_without_zip_map(path: Path) -> Path:
    """Write a copy of the file at `path` that lasts until the process exits, and return its path.

    In the copy each ZipMap output is a float tensor [batch, classes] of the same name, and there is no string output.
    """
    model = onnx.load(path, format="protobuf")
    graph = model.graph
    outputs = {output.name: output for output in graph.output}
    for node in _list_zip_maps(graph):
        name = node.output[0]
        if name in outputs:
            shape = [None, len(_get_labels(node))]
            outputs[name].CopyFrom(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, [name], node.name))
    consumed_names = {name for node in graph.node for name in node.input}
    for name, output in outputs.items():
        if output.type.tensor_type.elem_type == onnx.TensorProto.STRING and name not in consumed_names:
            graph.output.remove(output)
            for node in [node for node in graph.node if list(node.output) == [name]]:
                graph.node.remove(node)
    for value in [value for value in graph.value_info if value.name in outputs]:
        graph.value_info.remove(value)
    if all(node.domain != ML_DOMAIN for node in graph.node):
        for opset in [opset for opset in model.opset_import if opset.domain == ML_DOMAIN]:
            model.opset_import.remove(opset)
    content = model.SerializeToString()
    copy_path = Path(_get_temporary_directory().name, hashlib.sha256(content).hexdigest(), path.name)
    copy_path.parent.mkdir(parents=True, exist_ok=True)
    files.write_bytes(copy_path, content)
    return copy_path


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory(prefix="toolkit-")
    atexit.register(directory.cleanup)
    return directory


def _list_zip_maps(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type == "ZipMap"]


def _get_labels(node: onnx.NodeProto) -> tuple[str, ...]:
    names = [label.decode(errors="replace") for attribute in node.attribute for label in attribute.strings]
    return tuple(names or (str(label) for attribute in node.attribute for label in attribute.ints))
