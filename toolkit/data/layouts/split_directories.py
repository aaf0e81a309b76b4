"""Distinguishing split directories (`train`, `seg_test`) from class directories (`bullet_train`, `test_tube`)."""

from collections import defaultdict

from toolkit.data.directories import DirectoryTree
from toolkit.data.layouts.name_tokens import (
    get_base_name,
    get_content_tokens,
    is_generic_directory_name,
    parse_split_name,
)
from toolkit.errors import ToolkitError, format_truncated_list


def find_split_directories(tree: DirectoryTree, root: str) -> list[tuple[str, int]]:
    """Return (directory, split) for the subdirectories of `root`, training first, or [] if they are not splits."""
    directories = tree.list_image_subdirectories(root)
    splits = {
        directory: split
        for directory in directories
        if (split := parse_split_name(get_base_name(directory))) is not None
    }
    other_names = [get_base_name(directory) for directory in directories if directory not in splits]
    generic_directories = [directory for directory in splits if is_generic_directory_name(get_base_name(directory))]
    if not other_names:
        are_splits = len(set(splits.values())) > 1 or len(generic_directories) == len(splits)
        return sorted(splits.items(), key=lambda pair: pair[1]) if are_splits else []
    splits_by_content = defaultdict(set)
    for directory, split in splits.items():
        splits_by_content[get_content_tokens(get_base_name(directory))].add(split)
    has_split_pair = any(len(content_splits) > 1 for content_splits in splits_by_content.values())
    if has_split_pair or any(map(tree.list_image_subdirectories, generic_directories)):
        split_names = [get_base_name(directory) for directory in splits]
        raise ToolkitError(
            f"{root} has both split directories ({format_truncated_list(split_names)}) and other image directories "
            f"({format_truncated_list(other_names)}). "
            "Move the others into a split or out of the data set or, if all are classes, "
            "rename those that look like splits. A label table can also be passed as --dataset."
        )
    return []  # "train" may be a class, like "bus" and "car"
