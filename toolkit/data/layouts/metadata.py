"""The split and group of each table row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.data.dataset import SPLIT_NAMES
from toolkit.data.layouts.columns import KNOWN_HEADERS, find_column, find_known_column, normalize_header
from toolkit.data.layouts.group_columns import (
    find_group_column,
    is_subject_id_name,
    parse_subject_name,
    read_group_values,
)
from toolkit.data.layouts.labels import get_column_values
from toolkit.data.layouts.listing import LayoutContext
from toolkit.data.layouts.split_columns import (
    SPLIT_HEADERS,
    find_split_columns,
    has_only_split_names,
    is_flag_name,
    read_splits,
)
from toolkit.data.layouts.table_parsing import Table
from toolkit.errors import ToolkitError
from toolkit.records.data_sources import LEGACY_RULES


@dataclass(frozen=True)
class RowMetadata:
    """Each row's split (None if the table gives none) and group (empty if unknown), and their columns' names."""

    splits: Sequence[int | None]
    groups: Sequence[str]
    split_column: str | None
    group_column: str | None


def find_metadata_columns(table: Table, context: LayoutContext) -> set[int | None]:
    """Return the columns that are never inferred to be labels, because they give the split or the group."""
    header = table.header
    columns = {find_known_column(header, "split"), find_known_column(header, "group")}
    if context.rules != LEGACY_RULES:
        columns |= {find_column(header, [name]) for name in (context.columns.group, context.columns.split) if name}
        for column, name in enumerate(header):
            if is_flag_name(name) or (
                (len(header) > 2 or context.has_other_labels)
                and (is_subject_id_name(name) or has_only_split_names(table, column))
            ):
                columns.add(column)
    return columns


def mentions_metadata(text: str, context: LayoutContext) -> bool:
    """Return whether the start of a table has the header of a split or group column."""
    names = {*KNOWN_HEADERS["split"], *KNOWN_HEADERS["group"], *SPLIT_HEADERS}
    names |= {normalize_header(name) for name in (context.columns.group, context.columns.split) if name}
    header = re.split(r'[,;|\t"]', text.partition("\n")[0])
    return any(normalize_header(cell) in names or parse_subject_name(cell) or is_flag_name(cell) for cell in header)


def read_metadata(
    table: Table, context: LayoutContext, label_columns: Sequence[int], labels: Sequence[str]
) -> RowMetadata:
    """Read the split and group columns of `table`, whose rows have `labels`."""
    if context.rules == LEGACY_RULES:
        return _read_legacy_metadata(table)
    excluded = {table.path_column, *label_columns}
    split_columns = find_split_columns(table, context.columns.split, excluded)
    excluded.update(split_columns)
    excluded.update(column for column in range(len(table.header)) if has_only_split_names(table, column))
    group_column = find_group_column(table, context.columns.group, excluded, labels)
    return RowMetadata(
        read_splits(table, split_columns) if split_columns else [None] * len(table.rows),
        [""] * len(table.rows) if group_column is None else read_group_values(table, group_column),
        " and ".join(table.header[column] for column in split_columns) or None,
        None if group_column is None else table.header[group_column],
    )


def _read_legacy_metadata(table: Table) -> RowMetadata:
    """Read only the columns `split` or `subset`, and `group` or `group_id`, as LEGACY_RULES do."""
    split_column, group_column = (find_known_column(table.header, role) for role in ("split", "group"))
    splits: list[int | None] = [None] * len(table.rows)
    if split_column is not None:
        splits = [SPLIT_NAMES.get(value.lower()) for value in get_column_values(table, split_column)]
        if None in splits:
            raise ToolkitError(f"{table.path}, line {table.rows[splits.index(None)][0]} needs train, val or test.")
    if group_column is None:
        return RowMetadata(splits, [""] * len(table.rows), None, None)
    return RowMetadata(splits, get_column_values(table, group_column), None, table.header[group_column])
