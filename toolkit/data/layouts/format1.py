"""The directory layout rules of format 1 runs, which must list exactly the same images again."""

from dataclasses import replace

from toolkit.data.dataset import SPLIT_NAMES, TRAIN, ImageEntry
from toolkit.data.layouts.listing import LayoutContext, Listing
from toolkit.data.layouts.name_tokens import get_base_name
from toolkit.records.data_sources import FORMAT1_LAYOUT


def read_format1_layout(context: LayoutContext) -> Listing:
    """Treat every subdirectory as a class, unless it has exactly a split's name and contains directories."""
    tree = context.tree
    directories = tree.list_subdirectories(context.directory)
    splits = {
        directory: SPLIT_NAMES[name]
        for directory in directories
        if (name := get_base_name(directory).lower()) in SPLIT_NAMES
    }
    if not any(map(tree.list_subdirectories, splits)):
        if len(directories) == 1 and any(
            get_base_name(subdirectory).lower() in SPLIT_NAMES
            for subdirectory in tree.list_subdirectories(directories[0])
        ):
            return read_format1_layout(replace(context, directory=directories[0]))
        splits = {context.directory: TRAIN}
    entries = [
        ImageEntry(path, get_base_name(directory), splits[split_directory])
        for split_directory in sorted(splits, key=splits.__getitem__)
        for directory in tree.list_subdirectories(split_directory)
        for path in tree.list_images(directory)
    ]
    return Listing(FORMAT1_LAYOUT, entries)
