"""Layout detection: first wrapper and split directories, then the source of the labels in each split.

Each layout is a module in this package with a `Reader` function.
"""

import os
from dataclasses import replace
from pathlib import Path

from toolkit.data.dataset import TRAIN, UNUSED
from toolkit.data.directories import DirectoryTree, is_image_name, report_skipped_files
from toolkit.data.layouts import class_directories, file_names, tables
from toolkit.data.layouts.format1 import read_format1_layout
from toolkit.data.layouts.labels import require_distinct_classes
from toolkit.data.layouts.listing import LayoutContext, Listing, Reader, concatenate_listings
from toolkit.data.layouts.name_tokens import get_base_name, is_generic_directory_name
from toolkit.data.layouts.split_directories import find_split_directories
from toolkit.data.unsupported import LABEL_CONTAINERS, describe_unsupported_file
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.data_sources import LEGACY_RULES, NO_COLUMN, DataSource

READERS: tuple[Reader, ...] = (class_directories.read_class_directories, tables.read_tables, file_names.read_file_names)


def list_table_images(path: Path, source: DataSource, progress: ProgressCallback) -> Listing:
    """Return the images of the table at `path`, read with the options of `source`."""
    tree = DirectoryTree(str(path.parent), progress)
    return tables.read_table_file(path, LayoutContext(tree, tree.root, source.columns, rules=source.rules))


def list_images(tree: DirectoryTree, source: DataSource, progress: ProgressCallback) -> tuple[Listing, list[str]]:
    """Return the labelled images of `tree`, read with the options of `source`, and its unlabelled image paths."""
    root = tree.root
    columns = source.columns
    context = LayoutContext(tree, root, columns, rules=source.rules)
    if source.format1:
        return read_format1_layout(context), []
    listing = _read_dataset_directory(context) if tree.list_images(root) else Listing("", [])
    if listing is None:
        remedy = describe_unsupported_file(tree.list_other_files(root), LABEL_CONTAINERS) or (
            "Put each class's images in a directory named after it, or give a CSV of paths and labels."
        )
        raise ToolkitError(
            f"Found no labels in {root}: it has no class directories, no label table and no classes in its file names. "
            f"{remedy}"
        )
    has_label_table = bool(listing.table_paths)
    if listing.entries and source.rules != LEGACY_RULES:
        require_distinct_classes(listing.entries)
        listing = tables.add_metadata(listing, context)
    for column_name, is_found in (
        (columns.label, has_label_table),
        (columns.path, listing.table_paths),
        (columns.group, listing.group_column or (columns.group or "").lower() == NO_COLUMN),
        (columns.split, listing.split_column or (columns.split or "").lower() == NO_COLUMN),
    ):
        if column_name and not is_found:
            raise ToolkitError(f"{root} has no table with the column {column_name}. Pass the table as --dataset.")
    if listing.entries:
        skipped_paths = [file for file in tree.list_other_files(root) if file not in listing.table_paths]
        report_skipped_files(skipped_paths, progress)
        for directory in _find_empty_class_directories(tree, listing):
            progress(LogMessage(f"Skipped {directory}: it contains no images."))
    labelled_paths = {entry.path for entry in listing.entries}
    return listing, [image for image in tree.list_images(root) if image not in labelled_paths]


def _read_dataset_directory(context: LayoutContext) -> Listing | None:
    if directory_splits := find_split_directories(context.tree, context.directory):
        return _read_split_directories(context, directory_splits)
    if inner_context := _find_wrapped_directory(context):
        return _reconcile_with_table(_read_dataset_directory(inner_context), context)
    return _read_single_split(context)


def _read_split_directories(context: LayoutContext, directory_splits: list[tuple[str, int]]) -> Listing | None:
    listings: dict[str, Listing] = {}
    classes = frozenset[str]()
    for directory, split in directory_splits:
        split_context = replace(context, directory=directory, split=split, classes=classes)
        if split != UNUSED and (listing := _read_single_split(split_context)):
            listings[get_base_name(directory)] = listing
            classes |= {entry.label for entry in listing.entries if split == TRAIN}
        elif split == TRAIN:  # only a table next to the split directories can still give the labels
            return tables.read_tables(context)
    if not listings:
        return tables.read_tables(context)
    layouts = " and ".join(dict.fromkeys(listing.layout for listing in listings.values()))
    merged = concatenate_listings(f"{layouts}, in {format_truncated_list(list(listings))}", list(listings.values()))
    return _reconcile_with_table(merged, context)


def _read_single_split(context: LayoutContext) -> Listing | None:
    """Read one split, or a data set without split directories."""
    if inner_context := _find_wrapped_directory(context):
        return _reconcile_with_table(_read_single_split(inner_context), context)
    for reader in READERS:
        if listing := reader(context):
            return listing if listing.table_paths else _reconcile_with_table(listing, context)
    return None


def _find_wrapped_directory(context: LayoutContext) -> LayoutContext | None:
    """Return the context of the only subdirectory if it contains the labelled data, and is not itself a class."""
    tree = context.tree
    directories = tree.list_image_subdirectories(context.directory)
    if len(directories) != 1 or get_base_name(directories[0]) in context.classes:
        return None
    inner_context = replace(context, directory=directories[0])
    direct_image_count = sum(map(is_image_name, tree.list_files(context.directory)))
    inner_name = get_base_name(directories[0])
    has_same_name = inner_name.lower() == get_base_name(context.directory).lower()
    is_wrapper = (
        is_generic_directory_name(inner_name) or has_same_name or tree.list_image_subdirectories(directories[0])
    )
    has_labels = is_wrapper or tables.read_tables(inner_context) or file_names.read_file_names(inner_context)
    return inner_context if has_labels and direct_image_count < len(tree.list_images(inner_context.directory)) else None


def _reconcile_with_table(listing: Listing | None, context: LayoutContext) -> Listing | None:
    """Return `listing`, whose labels come from directory or file names, unless a table adds images or splits.

    Raises ToolkitError if the labels of the table in `context.directory` conflict with those of `listing`.
    """
    if listing is None or len({entry.label for entry in listing.entries}) < 2:
        return tables.read_tables(context) or listing
    if listing.table_paths or context.columns.label:
        return listing if listing.table_paths else tables.read_tables(context) or listing
    try:
        table_listing = tables.read_tables(context, infer=False)
    except ToolkitError:  # the labels are known without it, and it is reported as skipped
        table_listing = None
    if table_listing is None:
        return listing
    labels = {entry.path: entry.label for entry in listing.entries}
    label_pairs = {(labels[entry.path], entry.label) for entry in table_listing.entries if entry.path in labels}
    name_labels = {label for label, _ in label_pairs}
    table_labels = {label for _, label in label_pairs}
    if not len(label_pairs) == len(name_labels) == len(table_labels):  # not one-to-one
        raise ToolkitError(
            f"{context.directory} has {listing.layout} and also {table_listing.layout}, and they disagree. "
            "To use the table, pass it as --dataset or name its column with --label-column; "
            "otherwise remove it from the directory."
        )
    adds_splits = {entry.split for entry in table_listing.entries} > {entry.split for entry in listing.entries}
    unlabelled_paths = set(context.tree.list_images(context.directory)) - labels.keys()
    adds_images = any(entry.path in unlabelled_paths for entry in table_listing.entries)
    return table_listing if adds_splits or adds_images else listing


def _find_empty_class_directories(tree: DirectoryTree, listing: Listing) -> list[str]:
    """Return the siblings of the class directories that contain no images."""
    example_paths = {(entry.split, entry.label): entry.path for entry in listing.entries}
    label_directories = ((label, os.path.dirname(path)) for (_, label), path in example_paths.items())
    parents = {
        os.path.dirname(directory) for label, directory in label_directories if get_base_name(directory) == label
    }
    parents_in_tree = (parent for parent in sorted(parents) if Path(parent).is_relative_to(tree.root))
    return [
        directory
        for parent in parents_in_tree
        for directory in tree.list_subdirectories(parent)
        if not tree.list_images(directory)
    ]
