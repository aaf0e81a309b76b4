"""A CSV with one image in each row: a column for each pixel, or a column `pixels` of space-separated values."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import isqrt
from pathlib import Path

import numpy as np

from toolkit.data.directories import is_image_name
from toolkit.data.layouts.columns import find_column
from toolkit.data.layouts.table_parsing import DELIMITERS, MAX_TITLE_ROWS
from toolkit.data.packed.pixels import MIN_FLAT_PIXEL_COUNT, reshape_image
from toolkit.data.packed.rows import PackedFile, PackedFormat, PackedRow
from toolkit.data.read_errors import translate_read_errors
from toolkit.errors import ToolkitError

PIXEL_HEADER = re.compile(r"(pixel|pix|px)[ _.-]?\d+([_x]\d+)?|\d+x\d+", re.IGNORECASE)
NUMBERED_HEADER = re.compile(r"[a-z]?_?\d+", re.IGNORECASE)
NUMBER = re.compile(r"-?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
MAX_LINE_LENGTH = 1 << 24


@dataclass(frozen=True)
class PixelColumns:
    delimiter: str
    skipped_line_count: int  # the title rows and the header
    header: list[str]
    pixel_indices: list[int]


def _find_pixel_columns(path: Path) -> PixelColumns | None:
    """Return the columns of the table at `path`, or None if it does not hold pixels."""
    with translate_read_errors(path, "a CSV"), path.open(encoding="utf-8-sig", errors="replace") as stream:
        lines = enumerate(islice(iter(lambda: stream.readline(MAX_LINE_LENGTH), ""), MAX_TITLE_ROWS))
        previous_line = None
        for line_index, line in lines:
            if line.strip(DELIMITERS + " \n"):
                if previous_line and (columns := _match_columns(*previous_line, line)):
                    return columns
                previous_line = line_index, line
    return None


def _match_columns(line_index: int, line: str, next_line: str) -> PixelColumns | None:
    """Return the columns if `line` is the header or the first row of a table of pixels."""
    delimiter = max(reversed(DELIMITERS), key=line.count)
    header, cells = (
        [cell.strip('" \n') for cell in text.rstrip(delimiter + "\n").split(delimiter)] for text in (line, next_line)
    )
    if (index := find_column(header, ["pixels"])) is not None and next_line.count(" ") >= MIN_FLAT_PIXEL_COUNT - 1:
        return PixelColumns(delimiter, line_index + 1, header, [index])
    if len(header) < MIN_FLAT_PIXEL_COUNT:
        return None
    if all(map(NUMBER.fullmatch, header)):  # no header, or only column numbers; any label comes first
        label_count = int(isqrt(len(header)) ** 2 != len(header))
        is_header = header == list(map(str, range(len(header))))
        names = ["label"] * label_count + [""] * (len(header) - label_count)
        return PixelColumns(delimiter, line_index + is_header, names, list(range(label_count, len(header))))
    # A label table's one-hot columns can be numbered too.
    is_label_table = any(map(is_image_name, cells)) or len(set(cells[1:])) == 2 >= cells.count("1") > 0
    for pattern in (PIXEL_HEADER,) if is_label_table else (PIXEL_HEADER, NUMBERED_HEADER):
        if len(indices := [index for index, name in enumerate(header) if pattern.fullmatch(name)]) >= (
            MIN_FLAT_PIXEL_COUNT
        ):
            indices.sort(key=lambda index: list(map(int, re.findall(r"\d+", header[index]))))  # pixel2 before pixel10
            return PixelColumns(delimiter, line_index + 1, header, indices)
    return None


def select_files(files: Sequence[PackedFile]) -> list[PackedFile]:
    return [file for file in files if file.path.suffix.lower() in (".csv", ".tsv") and _find_pixel_columns(file.path)]


def read_rows(files: Sequence[PackedFile]) -> Iterator[PackedRow]:
    paths_by_split: dict[int | None, Path] = {}
    for file in files:
        if (other_path := paths_by_split.setdefault(file.split, file.path)) != file.path:
            raise ToolkitError(f"Both {other_path} and {file.path} hold the images of a split. Give one as --dataset.")
    for file_index, file in enumerate(files):
        for row in _read_file_rows(file.path, file.split):
            yield replace(row, completed_fraction=(file_index + row.completed_fraction) / len(files))


def _read_file_rows(path: Path, split: int | None) -> Iterator[PackedRow]:
    columns = _find_pixel_columns(path)
    assert columns
    header = columns.header
    other_indices = sorted(set(range(len(header))) - set(columns.pixel_indices))
    file_size = path.stat().st_size
    with translate_read_errors(path, "a UTF-8 CSV"), path.open(encoding="utf-8-sig") as stream:
        lines = islice(stream, columns.skipped_line_count, None)
        reader = csv.reader(lines, delimiter=columns.delimiter, skipinitialspace=True)
        for row in reader:
            if not any(map(str.strip, row)) or row[: len(header)] == header:
                continue
            line_number = reader.line_num + columns.skipped_line_count
            location = f"{path}, line {line_number}"
            if len(row) < len(header) or any(row[len(header) :]):
                raise ToolkitError(
                    f"{location} has {len(row):,} cells, expected {len(header):,}. Correct or delete it."
                )
            values = [row[index] for index in columns.pixel_indices]
            pixels = _parse_pixels(values if len(values) > 1 else values[0].split(), location)
            cells = {header[index]: row[index].strip() for index in other_indices}
            fraction = os.lseek(stream.fileno(), 0, os.SEEK_CUR) / file_size
            yield PackedRow(reshape_image(pixels, location), cells, split, fraction, line_number=line_number)


def _parse_pixels(values: list[str], location: str) -> np.ndarray:
    try:
        return np.array(values, np.float32)
    except ValueError as error:
        raise ToolkitError(f"{location} has a pixel that is not a number: {error}. Correct or delete it.") from error


FORMAT = PackedFormat("a CSV of pixels", select_files, read_rows)
