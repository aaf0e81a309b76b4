"""Reading spreadsheets and Parquet files as rows of text, which then follow the rules of a CSV."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.data.arrow_files import PARQUET_SUFFIXES, open_arrow_file
from toolkit.data.read_errors import translate_read_errors

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
BINARY_TABLE_SUFFIXES = (*SPREADSHEET_SUFFIXES, *PARQUET_SUFFIXES)
Rows = list[tuple[int, list[str]]]  # (first line number, cells)


def is_binary_table(path: Path) -> bool:
    return path.suffix.lower() in BINARY_TABLE_SUFFIXES


def format_cell(value: object) -> str:
    """Return `value` as a spreadsheet program would write it to a CSV."""
    if value is None or isinstance(value, bytes | dict):
        return ""
    if isinstance(value, float):
        return "NaN" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, list):
        return "|".join(map(format_cell, value))
    return str(value).strip()


def read_sheets(path: Path, max_row_count: int | None = None) -> dict[str, Rows]:
    """Return the non-blank rows of each visible sheet of `path`, by its name. A Parquet file has one sheet."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        with open_arrow_file(path) as file:
            records = list(islice(file.iterate_records(), max_row_count))
        return {"": _format_rows([*records[:1], *(record.values() for record in records)], first_line_number=0)}
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with translate_read_errors(path, "a spreadsheet"), path.open("rb") as stream:
        workbook = CalamineWorkbook.from_filelike(stream)  # detects the format from the contents
        return {
            sheet.name: _read_sheet(workbook, sheet.name, max_row_count, has_merged_cells=path.suffix.lower() != ".ods")
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        }


def _read_sheet(workbook: Any, name: str, max_row_count: int | None, *, has_merged_cells: bool) -> Rows:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)  # calamine cannot load those of ODS
    rows = sheet.to_python(skip_empty_area=False, nrows=max_row_count)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():  # only `top` has the value
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return _format_rows(rows, first_line_number=1)


def _format_rows(rows: Iterable[Iterable[object]], first_line_number: int) -> Rows:
    numbered_rows = enumerate((list(map(format_cell, row)) for row in rows), first_line_number)
    return [(line_number, cells) for line_number, cells in numbered_rows if any(cells)]
