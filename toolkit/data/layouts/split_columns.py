"""The table columns that give each row's split: words such as `train` and `test`, or flags such as `is_valid`."""

from functools import lru_cache

from toolkit.data.dataset import TEST, TRAIN, UNUSED, VALIDATION
from toolkit.data.layouts.columns import find_column, find_known_column, normalize_header
from toolkit.data.layouts.labels import MISSING_VALUES, get_column_values, normalize_cells
from toolkit.data.layouts.name_tokens import get_content_tokens, parse_split_name, tokenize_name
from toolkit.data.layouts.table_parsing import Table
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.data_sources import NO_COLUMN

SPLIT_HEADERS = frozenset({"set", "partition", "usage", "datasplit", "splitname", "splitid", "traintest", "trainval"})
FLAG_PREFIXES = frozenset({"is", "in", "for", "use"})
FLAG_VALUES = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}
SPLIT_QUALIFIERS = frozenset({"public", "private"})  # as in PublicTest
MAX_SPLIT_VALUE_COUNT = 3
MAX_HELD_OUT_FRACTION = 2 / 3  # an `is_valid` that is true more often may mark usable images instead


def find_split_columns(table: Table, column_name: str | None, excluded: set[int]) -> list[int]:
    """Return the column `column_name`, or else the split column or the flag columns outside `excluded`.

    Raises ToolkitError where the header and the values are ambiguous.
    """
    if column_name:
        column = None if column_name.lower() == NO_COLUMN else find_column(table.header, [column_name])
        return [] if column is None else [column]
    if (column := find_known_column(table.header, "split")) is not None and column not in excluded:
        return [column]
    name_columns: list[int] = []
    flag_columns: list[int] = []
    ambiguous_columns: list[int] = []
    for column, name in enumerate(table.header):
        distinct_values = set(get_column_values(table, column)) - set(MISSING_VALUES)
        if column in excluded or len(distinct_values) < 2:
            continue
        is_split_header = normalize_header(name) in SPLIT_HEADERS
        if (any if is_split_header else all)(_parse_split(value) is not None for value in distinct_values):
            if is_split_header or len(set(map(_parse_split, distinct_values))) > 1:
                name_columns.append(column)
        elif _parse_flag_name(name) is not None and set(flags := _read_flags(table, column)) >= {True, False}:
            is_mostly_valid = "valid" in tokenize_name(name) and flags.count(True) > MAX_HELD_OUT_FRACTION * len(flags)
            (flag_columns if is_flag_name(name) and not is_mostly_valid else ambiguous_columns).append(column)
        elif is_split_header and len(distinct_values) <= MAX_SPLIT_VALUE_COUNT:
            ambiguous_columns.append(column)
    if len({tuple(read_splits(table, [column])) for column in name_columns}) == 1:
        return name_columns[:1]
    if candidates := [table.header[column] for column in name_columns or ([] if flag_columns else ambiguous_columns)]:
        raise ToolkitError(
            f"In {table.path}, the split may be in column {format_truncated_list(candidates, 8)}. "
            "Name it with --split-column, or give "
            f"--split-column {NO_COLUMN}."
        )
    return flag_columns


def is_flag_name(name: str) -> bool:
    """Return whether a header such as `is_valid` or `in_test_set` can only be a split flag."""
    return _parse_flag_name(name) is not None and tokenize_name(name)[0] in FLAG_PREFIXES


def has_only_split_names(table: Table, column: int) -> bool:
    return all(_parse_split(value) is not None for value in set(get_column_values(table, column)))


def read_splits(table: Table, columns: list[int]) -> list[int]:
    """Return each row's split, from one column of words or from flag columns."""
    flag_splits = [_parse_flag_name(table.header[column]) for column in columns]
    if flag_splits[0] is None or has_only_split_names(table, columns[0]):
        return [
            _require_split(table, line_number, value)
            for (line_number, _), value in zip(table.rows, get_column_values(table, columns[0]), strict=True)
        ]
    default_split = next((split for split in (TRAIN, TEST, VALIDATION) if split not in flag_splits), UNUSED)
    splits = []
    for (line_number, _), *flags in zip(table.rows, *(_read_flags(table, column) for column in columns), strict=True):
        flagged_splits = [
            split for split, is_set in zip(flag_splits, flags, strict=True) if is_set and split is not None
        ]
        splits.append(flagged_splits[0] if flagged_splits else default_split)
        if None in flags or len(flagged_splits) > 1 or splits[-1] == UNUSED:
            names = format_truncated_list([table.header[column] for column in columns])
            raise ToolkitError(
                f"{table.path}, line {line_number} does not give one split in {names}. "
                f"Use true or false, or give --split-column {NO_COLUMN}."
            )
    return splits


def _require_split(table: Table, line_number: int, value: str) -> int:
    if value in MISSING_VALUES:
        raise ToolkitError(f"{table.path}, line {line_number} has no split. Fill it in or delete the row.")
    if (split := _parse_split(value)) is None:
        raise ToolkitError(
            f"{table.path}, line {line_number} has the split {value!r}. Use train, val or test, or give "
            f"--split-column {NO_COLUMN}."
        )
    return split


@lru_cache
def _parse_split(value: str) -> int | None:
    split = parse_split_name(value)
    is_path = any(character in value for character in "./\\")
    is_plain = SPLIT_QUALIFIERS.issuperset(get_content_tokens(value)) and not is_path
    return split if is_plain and split != UNUSED else None


def _parse_flag_name(name: str) -> int | None:
    split = parse_split_name(name)
    return split if FLAG_PREFIXES.issuperset(get_content_tokens(name)) and split != UNUSED else None


def _read_flags(table: Table, column: int) -> list[bool | None]:
    return [FLAG_VALUES.get(value.lower()) for value in normalize_cells(get_column_values(table, column))]
