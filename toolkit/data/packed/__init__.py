"""Packed data sets, whose files each hold many images. They are extracted into the cache as image files, once.

Each format is a module in this package with a `PackedFormat`. Its other columns follow the rules of a label table.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from toolkit.data.dataset import TEST, VALIDATION
from toolkit.data.directories import DirectoryTree
from toolkit.data.extraction import ExtractionBudget, extract_once
from toolkit.data.layouts import tables
from toolkit.data.layouts.image_locator import ImageLocator
from toolkit.data.layouts.labels import get_column_values
from toolkit.data.layouts.listing import LayoutContext, Listing
from toolkit.data.layouts.name_tokens import parse_split_name
from toolkit.data.layouts.table_parsing import Table
from toolkit.data.packed import cifar, numpy_arrays, parquet, pixel_csv
from toolkit.data.packed.extraction import IndexRow, read_index, write_images
from toolkit.data.packed.rows import PackedFile
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.files import escape_file_name
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.data_sources import ColumnNames

PACKED_FORMATS = (parquet.FORMAT, numpy_arrays.FORMAT, cifar.FORMAT, pixel_csv.FORMAT)


class _ExtractedImageLocator(ImageLocator):
    """Resolves the index's paths, which are exact and relative to the extracted directory."""

    def create_resolver(self, table_path: Path, cells: Sequence[str]) -> Callable[[str, int], str]:
        return lambda cell, _: self.get_path(cell)

    def get_path(self, relative_path: str) -> str:
        return os.path.join(self.directory, *relative_path.split("/"))


def list_packed_images(
    source: Path, paths: Sequence[Path], columns: ColumnNames, budget: ExtractionBudget, progress: ProgressCallback
) -> tuple[Listing, list[str]] | None:
    """Return the labelled images and the unlabelled image paths that `paths`, the files of `source`, hold.

    Returns None if none of `paths` has a packed format.
    """
    candidates = [PackedFile(path, path.relative_to(source)) for path in paths]
    for packed_format in PACKED_FORMATS:
        if files := packed_format.select_files(candidates):
            break
    else:
        return None
    if columns.path:
        raise ToolkitError(f"{budget.source} holds its images, not their paths. Remove --path-column.")
    _require_one_dataset(budget.source, files)
    selected_paths = [file.path for file in files]
    if skipped_paths := sorted(set(paths).difference(selected_paths)):
        names = format_truncated_list([escape_file_name(str(path.relative_to(source))) for path in skipped_paths], 3)
        progress(LogMessage(f"Skipped {len(skipped_paths):,} other file(s): {names}"))
    directory = str(extract_once(source, selected_paths, partial(write_images, packed_format, files, budget), progress))
    context = LayoutContext(DirectoryTree(directory, progress), directory, columns)
    locator = _ExtractedImageLocator(context.tree, directory)
    rows = list(read_index(Path(directory)))
    listing = _list_labelled_rows(budget.source, rows, context, locator)
    labelled_paths = {entry.path for entry in listing.entries}
    image_paths = (locator.get_path(row.relative_path) for row in rows)
    listing = replace(
        listing,
        layout=f"{packed_format.description}, with {listing.layout}",
        has_numeric_labels=all(entry.label.isdecimal() for entry in listing.entries),
    )
    return listing, [path for path in image_paths if path not in labelled_paths]


def _require_one_dataset(source: Path, files: Sequence[PackedFile]) -> None:
    """Refuse files in several directories other than splits, such as the configurations of a Hugging Face data set."""
    directories = {
        "/".join(name for name in file.relative_path.parent.parts if parse_split_name(name) is None) or "."
        for file in files
        if file.relative_path.name
    }
    if len(directories) > 1:
        raise ToolkitError(
            f"{source} holds several data sets, in {format_truncated_list(sorted(directories))}. "
            "Give one directory as --dataset."
        )


def _list_labelled_rows(source: Path, rows: list[IndexRow], context: LayoutContext, locator: ImageLocator) -> Listing:
    """List `rows` as one table, without the held-out rows that have no label."""
    if not (names := list(dict.fromkeys(name for row in rows for name in row.cells))):
        raise ToolkitError(f"{source} has no labelled images. Add a column or an array named label.")
    context = replace(context, columns=replace(context.columns, label=context.columns.label or rows[0].label_column))
    rows_by_split = defaultdict(list)
    for row_number, row in enumerate(rows, 1):
        cells = [row.relative_path, *(row.cells.get(name, "") for name in names)]
        rows_by_split[row.split].append((row.line_number or row_number, cells))
    table = Table(source, ["", *names], rows_by_split.pop(min(rows_by_split)), 0)
    label_columns = tables.require_label_columns(table, context)
    placeholders = {"", "-1"} - set(get_column_values(table, label_columns[0]))
    held_out_rows = [
        (row_number, cells)
        for split in (VALIDATION, TEST)
        for row_number, cells in rows_by_split[split]
        if cells[label_columns[0]] not in placeholders
    ]
    return tables.list_table(replace(table, rows=table.rows + held_out_rows), label_columns, context, locator, None)
