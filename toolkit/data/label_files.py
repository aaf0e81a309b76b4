"""Reads a model's class names from a label file: one name a line, numbered lines, CSV, JSON or a Python literal."""

import ast
import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from toolkit.data.idx import read_class_names
from toolkit.errors import ToolkitError

NUMBERED_LINE = re.compile(r"(?P<index>[0-9]{1,9})(?P<separator>\s*[:,;=\t]\s*|\s+-\s+|[.)]?\s+)(?P<name>\S.*)")
TABLE_INDEX = re.compile(r"[0-9]{1,9}(\.0)?")
NAME_HEADER = re.compile(r"((class|label|display)[ _]?)?name|label|class", re.IGNORECASE)
WRAPPER_KEYS = ("id2label", "label_names", "class_names", "classes", "labels", "names", "label2id", "class_indices")


def read_label_file(path: Path) -> tuple[str, ...]:
    """Return the class names in the file at `path`, in output order."""
    lines = read_class_names(path)
    literal = _parse_literal("\n".join(lines))
    if literal is None and path.suffix.lower() == ".json":
        raise ToolkitError(f"{path} is not a JSON list or object.")
    if literal is not None:
        names = tuple(name.strip() for name in _extract_names(path, literal))
    else:
        is_table = path.suffix.lower() in (".csv", ".tsv")
        names = (_parse_table(path, lines) if is_table else None) or _parse_lines(path, lines)
    if not names:
        raise ToolkitError(f"{path} has no class names.")
    return names


def _parse_literal(text: str) -> list[object] | dict[object, object] | None:
    """Return the list or dictionary that `text` is, as JSON or as Python prints it, or else None."""
    if text.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if isinstance(value := parse(text), list | dict):
                    return value
    return None


def _extract_names(path: Path, value: object) -> tuple[str, ...]:
    if isinstance(value, list) and all(isinstance(name, str | int) for name in value):
        return tuple(map(str, value))
    if isinstance(value, dict):
        for key in WRAPPER_KEYS:
            if isinstance(value.get(key), list | dict):
                return _extract_names(path, value[key])
        if all(isinstance(index, int) for index in value.values()):  # Keras's class_indices, PyTorch's class_to_idx
            return _sort_by_index(path, [(index, str(name)) for name, index in value.items()])
        if all(str(index).isdecimal() for index in value):
            # ImageNet's class index gives each class its WordNet ID, then its name.
            names = [name[-1] if isinstance(name, list) and name else name for name in value.values()]
            if all(isinstance(name, str) for name in names):
                return _sort_by_index(path, list(zip(map(int, value), names, strict=True)))
    raise ToolkitError(f"{path} must hold a list of class names, or an object from index to name or name to index.")


def _parse_table(path: Path, lines: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the names in a table with an index column, or None if it has none. Rows above the data are skipped."""
    delimiter = max(",;\t", key="".join(lines).count)
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter) if "".join(row).strip()]
    last_row = rows[-1] if rows else []
    index_column = next((column for column, cell in enumerate(last_row) if TABLE_INDEX.fullmatch(cell)), None)
    if index_column is None or len(last_row) < 2:
        return None
    data = list(
        takewhile(lambda row: len(row) == len(last_row) and TABLE_INDEX.fullmatch(row[index_column]), reversed(rows))
    )
    header = rows[-len(data) - 1] if len(rows) > len(data) else []
    columns = [column for column in range(len(last_row)) if column != index_column and all(row[column] for row in data)]
    if len(columns) > 1:
        columns = [column for column, cell in enumerate(header) if column in columns and NAME_HEADER.fullmatch(cell)]
    if len(columns) != 1:
        raise ToolkitError(
            f"{path} needs an index column and one complete column of class names, with the header name."
        )
    return _sort_by_index(path, [(int(float(row[index_column])), row[columns[0]]) for row in data])


def _parse_lines(path: Path, lines: tuple[str, ...]) -> tuple[str, ...]:
    """Remove the indices from numbered `lines`. A number that may be part of a name, as in `1 star`, is kept."""
    has_header = len(lines) > 2 and not NUMBERED_LINE.fullmatch(lines[0])
    rows = lines[1:] if has_header else lines
    matches = [match for row in rows if (match := NUMBERED_LINE.fullmatch(row))]
    if len(matches) < max(2, len(rows)):
        return lines
    entries = [(int(match["index"]), _remove_quotes(match["name"])) for match in matches]
    if all(name.isdecimal() for _, name in entries):  # 0,5 or 16:9
        return lines
    if any(not match["separator"].strip(" ") for match in matches):
        is_indexed = sorted(index for index, _ in entries) == list(range(len(entries)))
        has_unit_suffix = len({name.removesuffix("s") for _, name in entries}) == 1  # 0 stars, 1 star, 2 stars
        if not is_indexed or has_unit_suffix:
            return lines
    return _sort_by_index(path, entries)


def _remove_quotes(name: str) -> str:
    match = re.fullmatch(r"""(["'])(.+)\1,?""", name)
    return match[2] if match else name


def _sort_by_index(path: Path, entries: Sequence[tuple[int, str]]) -> tuple[str, ...]:
    """Return the names of `entries` in index order. The indices must be consecutive from 0 or from 1."""
    indices = sorted(index for index, _ in entries)
    for expected, index in enumerate(indices, int(indices[:1] == [1])):
        if index != expected:
            problem = f"repeats the index {index}" if index < expected else f"has no class with the index {expected}"
            raise ToolkitError(f"{path} {problem}. Give each output one name.")
    return tuple(name for _, name in sorted(entries))
