"""One directory for each class: `cat/1.jpg`. Images may be at any depth in their class directory."""

from toolkit.data.dataset import ImageEntry
from toolkit.data.layouts.listing import LayoutContext, Listing
from toolkit.data.layouts.name_tokens import (
    IMAGE_WORDS,
    are_shard_names,
    get_base_name,
    is_generic_directory_name,
    parse_split_name,
)
from toolkit.errors import ToolkitError

ANNOTATION_DIRECTORY_NAMES = frozenset({"annotations", "masks", "labels", "segmentations"})


def read_class_directories(context: LayoutContext) -> Listing | None:
    directories = context.tree.list_image_subdirectories(context.directory)
    names = [get_base_name(directory) for directory in directories]
    if not names or (
        context.classes.isdisjoint(names) and (are_shard_names(names) or all(map(is_generic_directory_name, names)))
    ):
        return None
    lowercase_names = {name.lower() for name in names}
    if lowercase_names & IMAGE_WORDS and lowercase_names & ANNOTATION_DIRECTORY_NAMES:
        raise ToolkitError(
            f"{context.directory} has an image directory and an annotation directory, which are not classes. "
            "Give the image directory or a label table as --dataset."
        )
    entries = [
        ImageEntry(path, name, context.split)
        for directory, name in zip(directories, names, strict=True)
        for path in context.tree.list_images(directory)
    ]
    ambiguous_name = next((name for name in names if parse_split_name(name) is not None), None)
    # The description is stored in runs, so it keeps the word "folders".
    layout = f"class folders ({ambiguous_name} is taken for a class)" if ambiguous_name else "class folders"
    return Listing(layout, entries)
