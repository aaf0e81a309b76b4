"""Parses the class names and input size that Ultralytics writes into ONNX metadata as Python literals."""

import ast
from collections.abc import Mapping
from typing import Any

from toolkit.records.sizes import Size, get_height_width, parse_size
from toolkit.runtime.declarations.base import Declaration, Resizing


def read_ultralytics_metadata(metadata: Mapping[str, str]) -> Declaration:
    size = _parse_input_size(metadata)
    # Ultralytics resizes the shorter side to `size`, and crops the center.
    return Declaration("its Ultralytics metadata", _parse_class_names(metadata), Resizing(size, 1.0) if size else None)


def _parse_class_names(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    names = _parse_entry(metadata, "names")
    if isinstance(names, dict):
        names_by_index = {str(index): name for index, name in names.items()}
        names = [names_by_index.get(str(index)) for index in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, list) and names and None not in names else None


def _parse_input_size(metadata: Mapping[str, str]) -> Size | None:
    if not isinstance(size := _parse_entry(metadata, "imgsz"), int | list | tuple):
        return None
    height, width = get_height_width(parse_size(size))
    return height if height == width else (height, width)


def _parse_entry(metadata: Mapping[str, str], key: str) -> Any:
    """Return the value at `key`, or None if the task is not classification or the text is not a literal."""
    try:
        return ast.literal_eval(metadata.get(key, "")) if metadata.get("task", "classify") == "classify" else None
    except (ValueError, SyntaxError, TypeError):
        return None
