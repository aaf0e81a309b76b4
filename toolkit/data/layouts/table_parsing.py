"""Parsing a table of images into a header and rows: delimited text, JSON Lines, `path label`, or sheets."""

import csv
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

from toolkit.data.dataset import SPLIT_DISPLAY_NAMES, TRAIN, UNUSED
from toolkit.data.directories import is_image_name
from toolkit.data.layouts.binary_tables import BINARY_TABLE_SUFFIXES, Rows, is_binary_table, read_sheets
from toolkit.data.layouts.columns import find_known_column, find_path_column, normalize_header
from toolkit.data.layouts.image_locator import ImageLocator, resolve_relative_path
from toolkit.data.layouts.name_tokens import parse_split_name
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.data_sources import ColumnNames

TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, *BINARY_TABLE_SUFFIXES)
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 100
PATH_AND_LABEL = (re.compile(r"(.+?\.[A-Za-z]\w{1,3})\s+(.+)"), re.compile(r"(\S+)\s+(.+)"))


class NotATableError(ToolkitError):
    """The file is not a table of images."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: Rows
    path_column: int  # index of the column with the image names


def parse_table(path: Path, columns: ColumnNames, locator: ImageLocator) -> Table:
    if (table := (_parse_sheets if is_binary_table(path) else _parse_text)(path, columns, locator)) is None:
        remedy = "Name its columns path and label," if is_binary_table(path) else "Start it with the line path,label"
        raise NotATableError(
            f"{path} has no column {columns.path}."
            if columns.path
            else f"{path} has no path and label columns. {remedy} or give --path-column."
        )
    return table


def _parse_text(path: Path, columns: ColumnNames, locator: ImageLocator) -> Table | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    if "\0" in text:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    if path.suffix.lower() == ".jsonl":
        return _match_header(path, _parse_json_lines(path, text), columns, locator)
    return _parse_delimited(path, text, columns, locator) or _parse_space_separated(path, text, locator)


def _match_header(path: Path, rows: Rows, columns: ColumnNames, locator: ImageLocator) -> Table | None:
    return _match_known_header(path, rows, columns) or _match_unknown_header(path, rows, columns, locator)


def _parse_sheets(path: Path, columns: ColumnNames, locator: ImageLocator) -> Table | None:
    """Return the one sheet that lists images, or the sheets that are named after splits, joined by a split column."""
    tables = {
        name: table
        for name, rows in read_sheets(path).items()
        if (table := _match_header(path, rows, columns, locator))
    }
    # A sheet such as a legend of `id` and `name` has a header that matches, and no images.
    tables = {name: table for name, table in tables.items() if _lists_images(table, locator)} or tables
    if len(tables) < 2:
        return next(iter(tables.values()), None)
    first_table = next(iter(tables.values()))
    if any(
        parse_split_name(name) in (None, UNUSED) or table.header != first_table.header for name, table in tables.items()
    ):
        raise ToolkitError(
            f"The sheets {format_truncated_list(list(tables))} of {path} all list images. "
            "Keep one, or give them the same columns and name them train, val and test."
        )
    rows = [
        (line_number, [SPLIT_DISPLAY_NAMES[parse_split_name(name) or TRAIN], *cells])
        for name, table in tables.items()
        for line_number, cells in table.rows
    ]
    return Table(path, ["sheet", *first_table.header], rows, first_table.path_column + 1)


def _lists_images(table: Table, locator: ImageLocator) -> bool:
    cells = (row[table.path_column] for _, row in table.rows[:20])
    return any(is_image_name(cell) or locator.has_image(cell) for cell in cells)


def _parse_json_lines(path: Path, text: str) -> Rows:
    records = {}
    for line_number, content in enumerate(text.split("\n"), 1):
        if content.strip():
            try:
                records[line_number] = {**json.loads(content)}
            except (ValueError, TypeError, RecursionError) as error:
                raise ToolkitError(f"{path}, line {line_number} is not a JSON object. Correct or delete it.") from error
    header = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = [(0, header)]
    for line_number, record in records.items():
        rows.append((line_number, [_format_json_cell(record.get(name)) for name in header]))
    return rows


def _format_json_cell(value: object) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _parse_delimited(path: Path, text: str, columns: ColumnNames, locator: ImageLocator) -> Table | None:
    # Only a quote that is never closed carries a row into the extra line at the end.
    lines = [f"{line}\n" for line in (*text.split("\n"), "")]
    parse_rows = cache(partial(_parse_csv_rows, lines))
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in text]
    matchers: list[Callable[..., Table | None]] = [_match_known_header, partial(_match_unknown_header, locator=locator)]
    for match_header, delimiter in product(matchers, delimiters):
        if table := match_header(path, parse_rows(delimiter)[0], columns):
            delimiters = [delimiter]
            break
    else:
        table = None
    for rows, unclosed_quote_line in map(parse_rows, delimiters):
        if unclosed_quote_line:
            raise ToolkitError(
                f"{path}, line {unclosed_quote_line} opens a quote that is never closed. Close it or remove it."
            )
        if table:
            _check_quotes(path, lines, delimiters[0], rows, table.path_column)
    return table


def _parse_csv_rows(lines: list[str], delimiter: str) -> tuple[Rows, int | None]:
    """Return the non-blank rows with their first line numbers, and the line number of an unclosed quote, if any."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = Rows()
    line_number = 1
    try:
        for row in reader:
            if line_number < reader.line_num == len(lines):
                return rows, line_number
            if "".join(row).strip():
                rows.append((line_number, [cell.strip() for cell in row]))
            line_number = reader.line_num + 1
    except csv.Error:  # the open quote made a cell longer than the reader allows
        return rows, line_number
    return rows, None


def _find_first_image_row(rows: Rows) -> int | None:
    return next((row_index for row_index, (_, row) in enumerate(rows) if any(map(is_image_name, row))), None)


def _match_known_header(path: Path, rows: Rows, columns: ColumnNames) -> Table | None:
    """Return the table whose header has a known path column name, or None. Title rows may precede the header."""
    first_image_index = _find_first_image_row(rows)
    matches = [
        (row_index, row, column)
        for row_index, (_, row) in enumerate(rows[:first_image_index][:MAX_TITLE_ROWS])
        if len(row) > 1 and (column := find_path_column(row, columns)) is not None
    ]
    if not matches:
        return None
    row_index, header, path_column = max(
        matches, key=lambda match: (find_known_column(match[1], "label") is not None, _get_row_width(match[1]))
    )
    if first_image_index is not None and not columns.path:
        cells = rows[first_image_index][1]
        if not is_image_name("".join(cells[path_column : path_column + 1])):  # prefer a file name to an ID
            path_column = _find_image_column(cells[: len(header)], path_column)
    return _create_table(path, header, rows[row_index + 1 :], path_column)


def _match_unknown_header(path: Path, rows: Rows, columns: ColumnNames, locator: ImageLocator) -> Table | None:
    """Return the table with an unknown or no header, or None. The path column is identified by its cells."""
    if columns.path:
        return None
    first_image_index = _find_first_image_row(rows)
    if first_image_index is None:
        return _match_stem_column(path, rows, locator)
    cells = rows[first_image_index][1]
    if _get_row_width(cells) < 2:
        return None
    if first_image_index and _get_row_width(rows[first_image_index - 1][1]) >= max(2, _get_row_width(cells) - 1):
        return _create_table(path, rows[first_image_index - 1][1], rows[first_image_index:], _find_image_column(cells))
    return _create_headerless_table(path, rows[first_image_index:], _find_image_column(cells))


def _match_stem_column(path: Path, rows: Rows, locator: ImageLocator) -> Table | None:
    """Return the table that has a column of file names without extensions, or None."""
    header, body = (rows[0][1], rows[1:]) if rows else ([], [])
    for column in range(len(header) if len(header) > 1 else 0):
        cells = ["".join(row[column : column + 1]) for _, row in body[:20]]
        if cells and all(map(locator.has_image, cells)) and not all(map(str.isdigit, cells)):  # may be row numbers
            if locator.has_image(header[column]):
                return _create_headerless_table(path, rows, column)
            return _create_table(path, header, body, column)
    return None


def _create_headerless_table(path: Path, rows: Rows, path_column: int) -> Table:
    """Create a table of path, label and an optional bounding box, as in Tiny-ImageNet. Other columns are numbered."""
    cells = rows[0][1][: _get_row_width(rows[0][1])]
    header = [str(column + 1) for column in range(len(cells))]
    if len(cells) == 2 or (
        path_column == 0 and all(map(str.isdigit, cells[2:])) and not cells[1].lstrip("-").isdigit()
    ):
        header[1 - path_column] = "label"
    return Table(path, header, rows, path_column)


def _create_table(path: Path, header: list[str], rows: Rows, path_column: int) -> Table:
    name = normalize_header(header[path_column])
    if name and [normalize_header(cell) for cell in header].count(name) > 1:
        raise ToolkitError(f"{path} has two columns named {name}. Keep one.")
    return Table(path, header, [numbered_row for numbered_row in rows if numbered_row[1] != header], path_column)


def _get_row_width(row: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(row) if cell), default=0)


def _find_image_column(row: list[str], default: int = 0) -> int:
    return next((column for column, cell in enumerate(row) if is_image_name(cell)), default)


def _parse_space_separated(path: Path, text: str, locator: ImageLocator) -> Table | None:
    rows = Rows()
    for line_number, content in enumerate(map(str.strip, text.split("\n")), 1):
        if content and not content.startswith("#"):
            match = next(filter(None, (pattern.fullmatch(content) for pattern in PATH_AND_LABEL)), None)
            name, label = match.groups() if match and not is_image_name(content) else (content, "")
            rows.append((line_number, [name, *(label.split() if re.fullmatch(r"[-\d.\s]+", label) else [label])]))
    if not rows:
        return None
    first_row = rows[0][1]
    if find_path_column(first_row, ColumnNames()) == 0:
        return _create_table(path, first_row, rows[1:], 0)
    name = first_row[0]
    if first_row[-1] and (is_image_name(name) or (not name.isdigit() and locator.has_image(name))):
        return _create_headerless_table(path, rows, 0)
    return None


def _check_quotes(path: Path, lines: list[str], delimiter: str, rows: Rows, path_column: int) -> None:
    """Raise ToolkitError if a quoted cell spans lines that list images, which are rows between two stray quotes."""

    def lists_image(cells: list[str]) -> bool:
        name = cells[path_column].strip('" \n') if path_column < len(cells) else ""
        # With a space in it, a name may be a comment that mentions an image.
        if is_image_name(name) and " " not in name:
            return True
        return bool(name) and os.path.isfile(resolve_relative_path(path.parent, name))

    end_line_numbers = [*(line_number for line_number, _ in rows[1:]), len(lines)]
    for (line_number, row), end_line_number in zip(rows, end_line_numbers, strict=True):
        spanned_rows = [text.split(delimiter) for text in lines[line_number - 1 : end_line_number - 1]]
        if len(spanned_rows) > 1 and sum(map(lists_image, spanned_rows)) > lists_image(row):
            raise ToolkitError(f"{path}, line {line_number} opens a quote that spans later rows. Close or remove it.")
