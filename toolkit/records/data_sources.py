"""The location of a data set and the options for reading it."""

import os
from dataclasses import astuple, dataclass
from typing import Literal

from toolkit.errors import ToolkitError

FORMAT1_LAYOUT = "class folders, as in format 1"
# Versions of the rules that read and group a data set. A run records its version, and reads its data by it.
# LEGACY_RULES know only the columns `split` and `group`, and group only unmirrored near-duplicates.
# TEXT_TABLE_RULES skip spreadsheets, packed formats and nested archives, and can prefer file names to a table.
LEGACY_RULES, TEXT_TABLE_RULES, CURRENT_RULES = 1, 2, 3
NO_COLUMN = "none"  # as a group or split column: the table has no such column


@dataclass(frozen=True)
class ColumnNames:
    """The column names of a label table whose header is ambiguous. None means detect the column."""

    label: str | None = None
    path: str | None = None
    group: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class DataSource:
    location: str | os.PathLike[str]  # the string `sample` or another known name; otherwise a path
    columns: ColumnNames = ColumnNames()
    format1: bool = False  # read a directory as format 1 runs did
    rules: int = CURRENT_RULES


DataSourceLike = DataSource | str | os.PathLike[str]
SplitName = Literal["train", "validation", "test", "all"]


def to_data_source(source: DataSourceLike) -> DataSource:
    return source if isinstance(source, DataSource) else DataSource(source)


def create_data_source(
    dataset: DataSourceLike | None,
    label_column: str | None = None,
    path_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
) -> DataSource | None:
    """Combine the data set options into one record. Returns None if `dataset` is None."""
    columns = ColumnNames(label_column, path_column, group_column, split_column)
    if dataset is None and any(astuple(columns)):
        raise ToolkitError("--label-column, --path-column, --group-column and --split-column go with --dataset.")
    if dataset is None or isinstance(dataset, DataSource):
        return dataset
    if not isinstance(dataset, str | os.PathLike):
        raise ToolkitError(f"dataset is a {type(dataset).__name__}. Give a path, or a name such as sample.")
    return DataSource(dataset, columns)
