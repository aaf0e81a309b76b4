"""The input and the output of a layout's `Reader`."""

from collections.abc import Callable
from dataclasses import dataclass

from toolkit.data.dataset import TRAIN, ImageEntry
from toolkit.data.directories import DirectoryTree
from toolkit.records.data_sources import CURRENT_RULES, ColumnNames


@dataclass(frozen=True)
class LayoutContext:
    """The directory that a reader lists (the data set's root or one split), and the options for reading it."""

    tree: DirectoryTree
    directory: str
    columns: ColumnNames
    split: int = TRAIN
    classes: frozenset[str] = frozenset()  # of the training split, once that has been read
    rules: int = CURRENT_RULES
    has_other_labels: bool = False  # so a table's only other column is no label if it can be a group or a split


@dataclass(frozen=True)
class Listing:
    layout: str  # a description that completes "Reading NAME as ..."
    entries: list[ImageEntry]
    table_paths: tuple[str, ...] = ()  # the files that the labels, groups and splits came from
    group_column: str | None = None
    split_column: str | None = None
    has_numeric_labels: bool = False  # the labels are output indices, not class names


def concatenate_listings(layout: str, listings: list[Listing]) -> Listing:
    return Listing(
        layout,
        [entry for listing in listings for entry in listing.entries],
        tuple(table for listing in listings for table in listing.table_paths),
        next((listing.group_column for listing in listings if listing.group_column), None),
        next((listing.split_column for listing in listings if listing.split_column), None),
    )


Reader = Callable[[LayoutContext], Listing | None]  # returns None if the directory has another layout
