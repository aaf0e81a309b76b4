"""Labels in tables: one for the whole data set, or one for each split."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from toolkit.data.dataset import TRAIN, UNUSED, ImageEntry
from toolkit.data.directories import is_image_name, normalize_name
from toolkit.data.layouts.binary_tables import is_binary_table, read_sheets
from toolkit.data.layouts.columns import KNOWN_HEADERS, find_column, normalize_header
from toolkit.data.layouts.image_locator import ImageLocator
from toolkit.data.layouts.labels import (
    MISSING_VALUES,
    get_column_values,
    read_labels,
    require_single_labels,
    select_label_columns,
)
from toolkit.data.layouts.listing import LayoutContext, Listing, concatenate_listings
from toolkit.data.layouts.metadata import find_metadata_columns, mentions_metadata, read_metadata
from toolkit.data.layouts.name_tokens import get_base_name, is_generic_directory_name, parse_split_name, tokenize_name
from toolkit.data.layouts.table_parsing import TABLE_SUFFIXES, TEXT_TABLE_SUFFIXES, NotATableError, Table, parse_table
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.data_sources import LEGACY_RULES, NO_COLUMN, TEXT_TABLE_RULES

NON_TABLE_WORDS = frozenset({"submission", "submissions", "readme", "license", "licence"})
SNIFF_BYTES = 4096  # the prefix of a file that is checked for image names
SNIFF_ROW_COUNT = 100  # the same for each sheet of a spreadsheet
EXCEL_LOCK_PREFIX = "~$"
MAX_TABLE_COUNT = 200  # more files than this are per-image annotations


def read_table_file(path: Path, context: LayoutContext) -> Listing:
    """Read the table that the user passed as `--dataset`. Only its split column assigns splits."""
    locator = ImageLocator(context.tree, context.directory)
    table = parse_table(path, context.columns, locator)
    listing = list_table(table, require_label_columns(table, context), context, locator, TRAIN)
    return replace(listing, layout=f"{listing.layout} of {path.name}")


def require_label_columns(table: Table, context: LayoutContext) -> list[int]:
    if not (columns := _find_label_columns(table, context)):
        raise _create_missing_labels_error(table, context.columns.label)
    return columns


def list_table(
    table: Table, label_columns: list[int], context: LayoutContext, locator: ImageLocator, split: int | None
) -> Listing:
    """List the only table of a data set, which must have the columns that the options name. See `_list_rows`."""
    for role, name in (("group", context.columns.group), ("split", context.columns.split)):
        if name and name.lower() != NO_COLUMN and find_column(table.header, [name]) is None:
            raise ToolkitError(
                f"{table.path} has no column {name}. Name one of {_format_header(table)} with --{role}-column."
            )
    listing = _list_rows(table, label_columns, context, locator, split)
    return _merge_listings(listing.layout, [listing], context)


def read_tables(context: LayoutContext, *, infer: bool = True) -> Listing | None:
    """Read the label tables in `context.directory`. If `infer` is false, a label column must have a known header."""
    locator = ImageLocator(context.tree, context.directory)
    label_column_name = context.columns.label
    tables = []
    for path in _find_candidate_tables(context, locator):
        with suppress(NotATableError):
            tables.append(parse_table(path, context.columns, locator))
    splits = {table.path: parse_split_name(table.path.stem) for table in tables}
    if TRAIN in splits.values():  # per-split tables make a table of all images redundant
        tables = [table for table in tables if splits[table.path] not in (None, UNUSED)]
    tables_by_split: dict[int, tuple[Table, list[int]]] = {}
    for table in sorted(tables, key=lambda table: splits[table.path] or TRAIN):
        split = context.split or splits[table.path] or TRAIN
        if split != TRAIN and TRAIN in tables_by_split:  # never infer a held-out table's label column
            train_table, train_columns = tables_by_split[TRAIN]
            label_headers = [train_table.header[column] for column in train_columns]
            columns = [column for column, name in enumerate(table.header) if name in label_headers]
            columns = columns or _find_label_columns(table, context, infer=False)
        else:
            columns = _find_label_columns(table, context, infer=infer)
        if not columns or (split != TRAIN and _has_placeholder_labels(table, columns, context)):
            if label_column_name and split == TRAIN and len(tables) == 1:
                raise _create_missing_labels_error(table, label_column_name)
        elif (other_table := tables_by_split.setdefault(split, (table, columns))[0]) is not table:
            raise ToolkitError(
                f"Both {other_table.path} and {table.path.name} label these images. Give one as --dataset."
            )
    if not tables_by_split:
        return None
    # With a single table, the directories train/ and test/ assign the splits.
    table_splits = [splits[table.path] for table, _ in tables_by_split.values()]
    is_unsplit_table = table_splits == [None] and context.split == TRAIN
    listings = [
        _list_rows(table, columns, context, locator, None if is_unsplit_table else split)
        for split, (table, columns) in tables_by_split.items()
    ]
    names = format_truncated_list([table.path.name for table, _ in tables_by_split.values()])
    return _merge_listings(f"{listings[0].layout} of {names}", listings, context)


def is_listed_by_outer_table(context: LayoutContext) -> bool:
    """Return whether a table above `context.directory` labels training images, and images of that directory."""
    directory = context.directory
    while directory != context.tree.root:
        directory = os.path.dirname(directory)
        listing = read_tables(
            replace(context, directory=directory, split=TRAIN, classes=frozenset(), has_other_labels=True)
        )
        if listing and any(entry.split == TRAIN for entry in listing.entries):
            image_paths = set(context.tree.list_images(context.directory))
            if any(entry.path in image_paths for entry in listing.entries):
                return True
    return False


def add_metadata(listing: Listing, context: LayoutContext) -> Listing:
    """Add the groups and splits that `listing` lacks, from tables in `context` other than its label tables."""
    entries = {entry.path: entry for entry in listing.entries}
    labels = {entry.label for entry in listing.entries}
    keeps_splits = any(entry.split != TRAIN for entry in listing.entries) and not context.columns.split
    columns = replace(
        context.columns,
        group=NO_COLUMN if listing.group_column else context.columns.group,
        split=NO_COLUMN if listing.split_column or keeps_splits else context.columns.split,
    )
    for directory in _find_table_directories(context, context.directory, labels):
        directory_context = replace(context, directory=directory, columns=columns)
        locator = ImageLocator(context.tree, directory)
        for path in _find_candidate_tables(directory_context, locator):
            if str(path) in listing.table_paths:
                continue
            if table_listing := _read_metadata_table(path, directory_context, locator, entries):
                entries |= {entry.path: entry for entry in table_listing.entries}
                listing = Listing(
                    listing.layout,
                    list(entries.values()),
                    listing.table_paths + table_listing.table_paths,
                    listing.group_column or table_listing.group_column,
                    listing.split_column or table_listing.split_column,
                )
    return listing


def _find_table_directories(context: LayoutContext, directory: str, labels: set[str]) -> list[str]:
    """Return `directory`, and the wrapper and split directories between it and the classes."""
    children = context.tree.list_image_subdirectories(directory)
    directories = [directory]
    for child in children:
        name = get_base_name(child)
        is_wrapper = len(children) == 1 or is_generic_directory_name(name)
        if name not in labels and (is_wrapper or parse_split_name(name) is not None):
            directories += _find_table_directories(context, child, labels)
    return directories


def _read_metadata_table(
    path: Path, context: LayoutContext, locator: ImageLocator, entries: dict[str, ImageEntry]
) -> Listing | None:
    """Return the `entries` that a table lists, with its groups and splits, or None if it has no such column."""
    try:
        table = parse_table(path, context.columns, locator)
        names = get_column_values(table, table.path_column)
        resolve_path = locator.create_resolver(table.path, names)
        table_split = parse_split_name(path.stem) or TRAIN
        row_entries = [entries.get(resolve_path(name, table_split)) for name in names]
    except ToolkitError:
        if any(mentions_metadata(prefix, context) for prefix in _read_prefixes(path) or ()):
            raise
        return None  # the labels are known without it, and it is reported as skipped
    table = replace(table, rows=[row for row, entry in zip(table.rows, row_entries, strict=True) if entry])
    if not (matched_entries := [entry for entry in row_entries if entry]):
        return None
    label_names = {*KNOWN_HEADERS["label"], normalize_header(context.columns.label or "label")}
    label_indices = [column for column, name in enumerate(table.header) if normalize_header(name) in label_names]
    metadata = read_metadata(table, context, label_indices, [entry.label for entry in matched_entries])
    if not (metadata.group_column or metadata.split_column):
        return None
    updated_entries = [
        ImageEntry(entry.path, entry.label, entry.split if split is None else split, group or entry.group)
        for entry, split, group in zip(matched_entries, metadata.splits, metadata.groups, strict=True)
    ]
    return Listing("", updated_entries, (str(path),), metadata.group_column, metadata.split_column)


def _find_label_columns(table: Table, context: LayoutContext, *, infer: bool = True) -> list[int]:
    return select_label_columns(table, context.columns.label, find_metadata_columns(table, context), infer=infer)


def _find_candidate_tables(context: LayoutContext, locator: ImageLocator) -> list[Path]:
    """Return the tables that mention the images, in `context.directory` or an image-free subdirectory of it."""
    tree, directory = context.tree, context.directory
    nested_paths = [
        path
        for child in tree.list_subdirectories(directory)
        if not tree.list_images(child)
        for path in tree.list_files(child)
    ]
    suffixes = TABLE_SUFFIXES if context.rules > TEXT_TABLE_RULES else TEXT_TABLE_SUFFIXES
    table_paths = (
        Path(path)
        for path in tree.list_files(directory) + nested_paths
        if path.lower().endswith(suffixes)
        and not os.path.basename(path).startswith(EXCEL_LOCK_PREFIX)
        and NON_TABLE_WORDS.isdisjoint(tokenize_name(os.path.basename(path)))
        and not locator.has_image(os.path.splitext(path)[0])
    )
    paths = [path for path in islice(table_paths, MAX_TABLE_COUNT) if _mentions_images(path, locator)]
    # labels.csv beside labels.xlsx is its export.
    text_stems = {path.with_suffix("") for path in paths if not is_binary_table(path)}
    return [path for path in paths if not (is_binary_table(path) and path.with_suffix("") in text_stems)]


def _read_prefixes(path: Path) -> list[str] | None:
    """Return the start of each sheet of `path` as text, or None if it is a binary table that cannot be read."""
    if not is_binary_table(path):
        with path.open("rb") as stream:
            return [stream.read(SNIFF_BYTES).decode(errors="ignore").replace("\0", "")]
    try:
        sheets = read_sheets(path, SNIFF_ROW_COUNT)
    except ToolkitError:
        return None
    return ["\n".join("\t".join(cells) for _, cells in rows) for rows in sheets.values()]


def _mentions_images(path: Path, locator: ImageLocator) -> bool:
    """A damaged table counts too, so that its error is raised where labels are needed."""
    prefixes = _read_prefixes(path)
    return prefixes is None or any(_has_image_names(prefix.splitlines(), locator) for prefix in prefixes)


def _has_image_names(lines: list[str], locator: ImageLocator) -> bool:
    line_fields = (re.split(r'[,;|\t"]', line) + line.split() + re.findall(r"^.+?\.\w{3,4}\b", line) for line in lines)
    matching_count = sum(any(locator.has_image(field.strip()) for field in fields) for fields in line_fields)
    return 4 * matching_count >= max(1, len(lines))


def _has_placeholder_labels(table: Table, columns: list[int], context: LayoutContext) -> bool:
    """Return whether the label `columns` of a held-out `table` are empty or contain a single placeholder value."""
    values = set(zip(*(get_column_values(table, column) for column in columns), strict=True))
    if len(values) != 1:
        return False
    row = values.pop()
    return context.classes.isdisjoint(row) and set(row) <= {*MISSING_VALUES, "0", "-1", "?"}


def _create_missing_labels_error(table: Table, label_column_name: str | None) -> ToolkitError:
    problem = f"has no column {label_column_name}" if label_column_name else "has no column of labels that repeat"
    return ToolkitError(f"{table.path} {problem}. Name one of {_format_header(table)} with --label-column.")


def _format_header(table: Table) -> str:
    return format_truncated_list([name for name in table.header if name], 8)


def _merge_listings(layout: str, listings: list[Listing], context: LayoutContext) -> Listing:
    """Join the results of `_list_rows`, the training table first."""
    entries = [entry for listing in listings for entry in listing.entries]
    # A canonical order, so that sorting the table does not change the data set.
    entries.sort(key=lambda entry: (entry.split, entry.label, normalize_name(entry.path)))
    merged = replace(concatenate_listings(layout, listings), entries=entries)
    is_declared = normalize_header(merged.group_column or "") in KNOWN_HEADERS["group"] and not context.columns.group
    if is_declared:  # the training rows of any other group that crosses the split are excluded instead
        _require_groups_in_one_split(Path(merged.table_paths[0]), entries)
    return merged


def _list_rows(
    table: Table, columns: list[int], context: LayoutContext, locator: ImageLocator, split: int | None
) -> Listing:
    """List the rows of `table`. `split` applies unless there is a split column; None uses each image's directory."""
    for line_number, row in table.rows:
        if any(row[len(table.header) :]):
            raise ToolkitError(
                f"{table.path}, line {line_number} has more cells than the header. Quote any name with the delimiter."
            )
    names = get_column_values(table, table.path_column)
    labels = read_labels(table, columns)
    if context.rules != LEGACY_RULES:
        require_single_labels(table, labels)
    metadata = read_metadata(table, context, columns, labels)
    resolve_path = locator.create_resolver(table.path, names)
    entries: dict[str, tuple[int, ImageEntry]] = {}
    rows = zip(table.rows, names, labels, metadata.splits, metadata.groups, strict=True)
    for (line_number, _), name, label, row_split, group in rows:
        location = f"{table.path}, line {line_number}"
        if name in MISSING_VALUES:
            raise ToolkitError(f"{location} has no path. Fill it in or delete the row.")
        entry_split = split if row_split is None else row_split
        path = resolve_path(name, entry_split or TRAIN)
        if not (is_image_name(path) or os.path.exists(path)):
            raise ToolkitError(f"{location} names {name}, and there is no such image under {locator.directory}.")
        if entry_split is None and (entry_split := locator.get_directory_split(path)) in (None, UNUSED):
            entry_split = TRAIN
        entry = ImageEntry(path, label, entry_split or TRAIN, group)
        first_line_number, first_entry = entries.setdefault(path, (line_number, entry))
        if first_entry != entry:
            raise ToolkitError(
                f"{location} lists {name} again, differently from line {first_line_number}. Keep one of them."
            )
    return Listing(
        "labels in one-hot columns" if len(columns) > 1 else f"labels in the column {table.header[columns[0]]}",
        [entry for _, entry in entries.values()],
        (str(table.path),),
        metadata.group_column,
        metadata.split_column,
    )


def _require_groups_in_one_split(path: Path, entries: list[ImageEntry]) -> None:
    split_by_group: dict[str, int] = {}
    for entry in entries:
        if entry.group and split_by_group.setdefault(entry.group, entry.split) != entry.split:
            raise ToolkitError(f"{path} puts group {entry.group!r} in two splits. Keep it in one, or drop that column.")
