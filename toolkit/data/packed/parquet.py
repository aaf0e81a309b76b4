"""Parquet and Arrow files with a column of encoded images, as Hugging Face publishes and saves data sets."""

from collections.abc import Iterator, Sequence

from toolkit.data.arrow_files import ARROW_SUFFIXES, ArrowFile, open_arrow_file
from toolkit.data.dataset import TRAIN
from toolkit.data.layouts.binary_tables import format_cell
from toolkit.data.layouts.columns import find_known_column
from toolkit.data.packed.rows import PackedFile, PackedFormat, PackedRow
from toolkit.errors import ToolkitError, format_truncated_list


def select_files(files: Sequence[PackedFile]) -> list[PackedFile]:
    files = [file for file in files if file.path.suffix.lower() in ARROW_SUFFIXES and _has_images(file)]
    has_training_split = any(file.split == TRAIN for file in files)  # then a file such as extra-0 is another split
    return [file for file in files if file.split is not None or not has_training_split]


def _has_images(file: PackedFile) -> bool:
    with open_arrow_file(file.path) as table:
        return bool(table.image_columns)


def read_rows(files: Sequence[PackedFile]) -> Iterator[PackedRow]:
    for file_index, file in enumerate(files):
        split = file.split
        with open_arrow_file(file.path) as table:
            image_column = _select_image_column(file, table)
            label_column = next(iter(table.class_names)) if len(table.class_names) == 1 else None
            for row_index, record in enumerate(table.iterate_records()):
                image = record[image_column]
                image = image if isinstance(image, dict) else {"bytes": image}
                if not image["bytes"]:
                    raise ToolkitError(
                        f"{file.path}, row {row_index + 1} has no image bytes in the column {image_column}. "
                        "Save the table with its images embedded, or give a table of paths and labels."
                    )
                cells = {name: format_cell(value) for name, value in record.items() if name not in table.image_columns}
                fraction = (file_index + (row_index / table.row_count if table.row_count else 0)) / len(files)
                yield PackedRow(image["bytes"], cells, split, fraction, image.get("path") or "", label_column)


def _select_image_column(file: PackedFile, table: ArrowFile) -> str:
    columns = table.image_columns
    if (column_index := 0 if len(columns) == 1 else find_known_column(columns, "path")) is None:
        raise ToolkitError(
            f"The images in {file.path} could be in column {format_truncated_list(columns)}. Rename one to image."
        )
    return columns[column_index]


FORMAT = PackedFormat("images in a Parquet or Arrow table", select_files, read_rows)
