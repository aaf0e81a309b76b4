"""The table column whose values must each stay in one split, such as `patient_id` or `video`."""

import re
from collections.abc import Sequence

from toolkit.data.layouts.columns import find_column, find_known_column, normalize_header
from toolkit.data.layouts.labels import MISSING_VALUES, get_column_values, normalize_cells
from toolkit.data.layouts.name_tokens import PERSON_WORDS, SOURCE_WORDS, tokenize_name
from toolkit.data.layouts.table_parsing import Table
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.data_sources import NO_COLUMN

ID_SUFFIX = "(?:instance)?(?:u?u?id|identifier)"
SUBJECT_WORDS = (*PERSON_WORDS, "subj", "pid", *SOURCE_WORDS)  # the broadest first
SUBJECT_NAME = re.compile(
    f"({'|'.join(SUBJECT_WORDS)})({ID_SUFFIX}|no|nr|num|number|name|code|key|idx|index|file|filename|path|url)?"
)
NON_SUBJECT_PREFIXES = frozenset({"is", "has", "n", "num", "per", "in", "use"})
ID_VALUE = re.compile(r"[^\W\d_]+[ _-]?\d+")
UNKNOWN_VALUES = frozenset(
    {*(value.lower() for value in MISSING_VALUES), "na", "null", "none", "unknown", "-", "?", "-1"}
)
MAX_CATEGORY_COUNT = 5  # a column such as `scene` or `lesion` with so few words in it may be an attribute
MAX_DISTINCT_FRACTION = 0.9  # a column with more distinct values than this fraction of the images identifies images


def parse_subject_name(name: str) -> re.Match[str] | None:
    """Match the end of a header such as `Subject ID` or `source_video` to a subject word and an optional suffix."""
    tokens = tokenize_name(name)
    if not tokens or tokens[0] in NON_SUBJECT_PREFIXES:
        return None
    return next(filter(None, (SUBJECT_NAME.fullmatch("".join(tokens[start:])) for start in range(len(tokens)))), None)


def is_subject_id_name(name: str) -> bool:
    return bool((match := parse_subject_name(name)) and re.fullmatch(ID_SUFFIX, match[2] or ""))


def read_group_values(table: Table, column: int) -> list[str]:
    """Return each row's group in one spelling, or an empty string where it is unknown."""
    values = get_column_values(table, column)
    normalized = iter(normalize_cells([value for value in values if value.lower() not in UNKNOWN_VALUES]))
    return ["" if value.lower() in UNKNOWN_VALUES else next(normalized) for value in values]


def find_group_column(table: Table, column_name: str | None, excluded: set[int], labels: Sequence[str]) -> int | None:
    """Return the column `column_name`, or else the one outside `excluded` that names each row's subject.

    `labels` has each row's label. Raises ToolkitError where the header and the values are ambiguous.
    """
    if column_name:
        return None if column_name.lower() == NO_COLUMN else find_column(table.header, [column_name])
    if (column := find_known_column(table.header, "group")) is not None and column not in excluded:
        return column
    subject_ranks = {}
    ambiguous_columns = []
    for column, name in enumerate(table.header):
        distinct_values = set(get_column_values(table, column)) - set(MISSING_VALUES)
        if column in excluded or not distinct_values or get_column_values(table, column) == list(labels):
            continue
        if not (match := parse_subject_name(name)):
            if _may_identify_subjects(table, column, distinct_values, labels):
                ambiguous_columns.append(column)
        elif match[2] or not _is_categorical(distinct_values):
            subject_ranks[column] = SUBJECT_WORDS.index(match[1])
        elif len(distinct_values) > 1 and not _is_label_alias(get_column_values(table, column), labels):
            ambiguous_columns.append(column)
    groups_by_column = {
        column: read_group_values(table, column) for column in sorted(subject_ranks, key=subject_ranks.__getitem__)
    }
    for column, outer in groups_by_column.items():
        if all(_is_nested(inner, outer) for inner in groups_by_column.values()):
            return column
    if candidates := [table.header[column] for column in subject_ranks or ambiguous_columns]:
        raise ToolkitError(
            f"In {table.path}, images that share a value of "
            f"{format_truncated_list(candidates, 8)} may show one subject, and must then "
            f"stay in one split. Name the column with --group-column, or give --group-column {NO_COLUMN}."
        )
    return None


def _is_categorical(distinct_values: set[str]) -> bool:
    is_numbered = any(re.search(r"\d", value) for value in distinct_values) and not distinct_values <= {"0", "1"}
    return len(distinct_values) <= MAX_CATEGORY_COUNT and not is_numbered


def _is_nested(inner: Sequence[str], outer: Sequence[str]) -> bool:
    """Return whether all the rows that share a value of `inner` also share their value of `outer`."""
    pairs = {pair for pair in zip(inner, outer, strict=True) if all(pair)}
    return len(pairs) == len({value for value, _ in pairs})


def _is_label_alias(values: Sequence[str], labels: Sequence[str]) -> bool:
    return _is_nested(labels, values)


def _may_identify_subjects(table: Table, column: int, distinct_values: set[str], labels: Sequence[str]) -> bool:
    """Return whether a column with an unknown name repeats, and is named as an ID or holds codes of one label each."""
    values = get_column_values(table, column)
    image_names = get_column_values(table, table.path_column)
    image_count = len({name for name, value in zip(image_names, values, strict=True) if value})
    if not 1 < len(distinct_values) <= MAX_DISTINCT_FRACTION * image_count or _is_label_alias(values, labels):
        return False
    header_name = table.header[column]
    if re.fullmatch(ID_SUFFIX, "".join(tokenize_name(header_name)[-1:])) or normalize_header(header_name) == "groups":
        return True
    return all(map(ID_VALUE.fullmatch, distinct_values)) and _is_nested(values, labels)
