"""The opset of the nodes that export adds to an existing graph."""

import onnx

from toolkit.errors import ExportError, summarize_error

MIN_OPSET = 18  # the first in which Resize antialiases, and every Reduce operator takes its axes as an input
IR_VERSION = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", MIN_OPSET)])


def upgrade_opset(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` with an opset of at least MIN_OPSET. Raises ExportError if it cannot be converted."""
    opset = max(entry.version for entry in graph.opset_import if entry.domain in ("", "ai.onnx"))
    if opset >= MIN_OPSET:
        return graph
    try:
        upgraded = onnx.version_converter.convert_version(graph, MIN_OPSET)
    except Exception as error:  # the converter's errors share no base class
        raise ExportError(
            f"The added nodes need opset {MIN_OPSET}, and the graph cannot be converted from opset {opset}: "
            f"{summarize_error(error)}"
        ) from error
    upgraded.ir_version = max(upgraded.ir_version, IR_VERSION)
    return upgraded
