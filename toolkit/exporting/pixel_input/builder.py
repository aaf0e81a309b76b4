"""Builds a sequence of ONNX nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT, DOUBLE, INT64, UINT8 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64, ir.DataType.UINT8


class NodeBuilder:
    """Records nodes in `nodes`. A Python float becomes a float64 constant, and an int an int64 constant."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def add(self, operator: str, *inputs: object, **attributes: Any) -> ir.Value:
        """Append a node and return its output. An input is a value, a constant, or None if it is omitted."""
        values = [
            item
            if item is None or isinstance(item, ir.Value)
            else self.add("Constant", value=ir.tensor(np.array(item)))
            for item in inputs
        ]
        node = ir.node(operator, values, attributes, name=f"pixel_input_{len(self.nodes)}_{operator}")
        node.outputs[0].name = f"{node.name}_output"
        self.nodes.append(node)
        return node.outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.add("Cast", value, to=dtype)
