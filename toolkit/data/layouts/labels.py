"""Reading a table's labels: from a named column, from the only candidate column, or from one-hot columns."""

import re
import unicodedata
from functools import lru_cache

from toolkit.data.dataset import ImageEntry
from toolkit.data.directories import normalize_name
from toolkit.data.layouts.columns import KNOWN_HEADERS, find_column, normalize_header
from toolkit.data.layouts.table_parsing import Table
from toolkit.errors import ToolkitError, format_truncated_list

MISSING_VALUES = ("", "NaN", "#N/A", "N/A", "n/a")
ONE_HOT_VALUE = re.compile(r"[01]([.,]0+(e\+00)?)?|true|false", re.IGNORECASE)
MULTI_LABEL = re.compile(r"[^|]\|+[^|]")
MAX_ROWS_WITH_UNIQUE_LABELS = 3  # in a longer table, a label column must repeat a value


def get_column_values(table: Table, column: int) -> list[str]:
    return [row[column] if column < len(row) else "" for _, row in table.rows]


def select_label_columns(
    table: Table, column_name: str | None, excluded: set[int | None], *, infer: bool = True
) -> list[int]:
    """Return one label column, several one-hot columns, or an empty list.

    If `infer` is false, only header names are matched. Columns in `excluded` are never inferred to be labels.
    """
    header = table.header
    reserved_columns = {table.path_column, *excluded}
    other_columns = [
        column
        for column, name in enumerate(header)
        if column not in reserved_columns and not re.fullmatch(r"(unnamed\d*)?", normalize_header(name))
    ]
    if not column_name and table.path.name.lower() == "_classes.csv":  # Roboflow: a class may be named "target"
        return other_columns
    if (column := find_column(header, [column_name] if column_name else KNOWN_HEADERS["label"])) is not None:
        if [normalize_header(name) for name in header].count(normalize_header(header[column])) > 1:
            raise ToolkitError(f"{table.path} has two columns named {normalize_header(header[column])}. Keep one.")
        return [column]
    if column_name or not infer:
        return []
    values = {column: get_column_values(table, column) for column in other_columns}
    max_distinct_count = max(len(table.rows) - 1, MAX_ROWS_WITH_UNIQUE_LABELS)
    candidates = [column for column in other_columns if len(set(values[column])) <= max_distinct_count]
    candidates = [column for column in candidates if len(set(values[column])) > 1] or candidates
    one_hot_columns = [column for column in other_columns if _is_mostly_one_hot(values[column])]
    if len(one_hot_columns) > 1 and set(candidates) <= set(one_hot_columns):
        return one_hot_columns
    if len(candidates) > 1:
        raise ToolkitError(
            f"The labels in {table.path} could be in column "
            f"{format_truncated_list([header[column] for column in candidates], 8)}. "
            "Name it with --label-column."
        )
    return candidates


def read_labels(table: Table, columns: list[int]) -> list[str]:
    if len(columns) > 1:
        return [_read_one_hot_label(table, columns, line_number, row) for line_number, row in table.rows]
    labels = [normalize_name(cell) for cell in _normalize_integers(get_column_values(table, columns[0]))]
    spellings: dict[object, tuple[int, str]] = {}
    for (line_number, _), label in zip(table.rows, labels, strict=True):
        location = f"{table.path}, line {line_number}"
        if label in MISSING_VALUES:
            raise ToolkitError(f"{location} has no label. Fill it in or delete the row.")
        if re.fullmatch(r"\[.*,.*\]|\{.*\}", label):
            raise ToolkitError(f"{location} has several labels, {label[:60]}. An image can have only one.")
        first_line_number, spelling = spellings.setdefault(_normalize_label(label), (line_number, label))
        if spelling != label:
            raise ToolkitError(
                f"{location} has the label {label!r} and line {first_line_number} has {spelling!r}. Use one spelling."
            )
    return labels


def require_single_labels(table: Table, labels: list[str]) -> None:
    """Refuse a cell that lists several labels: with `|`, or with another separator between labels of other rows."""
    distinct_labels = dict.fromkeys(labels)
    for label in distinct_labels:
        split_labels = ([part.strip() for part in label.split(separator)] for separator in (";", ",", " "))
        lists_other_labels = any(len(parts) > 1 and distinct_labels.keys() >= set(parts) for parts in split_labels)
        if MULTI_LABEL.search(label) or lists_other_labels:
            line_number = table.rows[labels.index(label)][0]
            raise ToolkitError(
                f"{table.path}, line {line_number} has several labels, {label[:60]}. An image can have only one."
            )


def require_distinct_classes(entries: list[ImageEntry]) -> None:
    """Refuse classes from any directories or tables that differ only in spelling, or that list several labels."""
    spellings: dict[object, tuple[str, str]] = {}
    for label, path in {entry.label: entry.path for entry in entries}.items():
        if MULTI_LABEL.search(label):
            raise ToolkitError(f"{path} has several labels, {label[:60]}. An image can have only one.")
        other_label, other_path = spellings.setdefault(_normalize_label(label), (label, path))
        if other_label != label:
            raise ToolkitError(
                f"{path} has the label {label!r} and {other_path} has {other_label!r}. Use one spelling."
            )


def normalize_cells(values: list[str]) -> list[str]:
    """Return `values` with one spelling for the values that differ only in case, spacing or number format."""
    values = _normalize_integers(values)
    spellings = {cell: str(_normalize_label(cell)) for cell in set(values)}
    return [spellings[cell] for cell in values]


@lru_cache
def _parse_one_hot_value(cell: str) -> bool | None:
    return cell[0] in "1tT" if ONE_HOT_VALUE.fullmatch(cell) else None


def _is_mostly_one_hot(values: list[str]) -> bool:
    return 2 * sum(_parse_one_hot_value(value) is not None for value in values) > len(values)


def _read_one_hot_label(table: Table, columns: list[int], line_number: int, row: list[str]) -> str:
    flags = {
        normalize_name(table.header[column]): _parse_one_hot_value("".join(row[column : column + 1]))
        for column in columns
    }
    if None in flags.values():
        raise ToolkitError(f"{table.path}, line {line_number} needs a 0 or a 1 under every class.")
    if len(classes := [name for name, is_set in flags.items() if is_set]) != 1:
        description = f"several classes ({format_truncated_list(classes)})" if classes else "no class"
        raise ToolkitError(
            f"{table.path}, line {line_number} marks {description}, and an image has one. "
            "Correct or delete the row or, if one column alone is the label, name it with --label-column."
        )
    return classes[0]


def _normalize_integers(values: list[str]) -> list[str]:
    """Undo a spreadsheet's formatting if all `values` are integers: 12.0 and 1.2E+01 become 12."""
    distinct_values = set(values)
    if all(re.fullmatch(r"[0-9]{1,15}([.,][0-9]+([eE]\+0?[0-9])?)?", cell) for cell in distinct_values):
        numbers = {cell: float(cell.replace(",", ".")) for cell in distinct_values if not cell.isdigit()}
        if all(number.is_integer() for number in numbers.values()):
            return [str(int(numbers[cell])) if cell in numbers else cell for cell in values]
    return values


def _normalize_label(label: str) -> object:
    """Return a key that ignores case, spacing and number format. Single characters keep their case."""
    label = unicodedata.normalize("NFKC", label)
    if re.fullmatch(r"[0-9]{1,15}([.,]0+)?", label):
        return int(re.split("[.,]", label)[0])
    return label if len(label) == 1 else " ".join(label.casefold().rstrip(".").split())
