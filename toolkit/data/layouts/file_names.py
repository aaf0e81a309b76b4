"""Class names in file names: `cat.0.jpg`, `Abyssinian_12.jpg`, `rain (3).jpg`, `4_117.jpg` or `0042_dog.jpg`."""

import os
import re

from toolkit.data.dataset import ImageEntry
from toolkit.data.layouts.listing import LayoutContext, Listing
from toolkit.data.layouts.name_tokens import get_base_name, parse_split_name, tokenize_name
from toolkit.data.layouts.tables import is_listed_by_outer_table
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.data_sources import TEXT_TABLE_RULES

LETTER = r"[^\W\d_]"
LABEL_PATTERNS = (
    re.compile(rf"(.*{LETTER})[ ._-]*\(?\d+\)?"),
    re.compile(rf"(\d{{1,3}}|.*{LETTER}[ ._-]?\d+)[ ._-]+\(?\d+\)?"),
    re.compile(rf"\d+[ ._-]+({LETTER}\D*)"),
)
# Prefixes that cameras and programs number their files with. They name an image's origin, not its class.
NON_CLASS_PREFIXES = frozenset(
    "img image images pic picture photo dsc dscf dscn dcim pxl gopr dji mvimg p pa pb pc screenshot scan frame "  # noqa: SIM905
    "download file untitled patient subject".split()
)
MIN_MEAN_CLASS_SIZE = 3  # below this, the names identify images, not classes
MAX_UNMATCHED_FRACTION = 0.1


def read_file_names(context: LayoutContext) -> Listing | None:
    paths = context.tree.list_images(context.directory)
    stems = [os.path.splitext(get_base_name(path))[0] for path in paths]
    labels = min((_match_labels(pattern, stems) for pattern in LABEL_PATTERNS), key=lambda labels: labels.count(None))
    classes = {label for label in labels if label}
    if labels.count(None) > MAX_UNMATCHED_FRACTION * len(paths) or not _are_class_names(classes, len(paths), context):
        return None
    if context.rules > TEXT_TABLE_RULES and is_listed_by_outer_table(context):  # a table's labels take precedence
        return None
    if unmatched_paths := [path for path, label in zip(paths, labels, strict=True) if label is None]:
        raise ToolkitError(
            f"The file names in {context.directory} give the classes "
            f"{format_truncated_list(sorted(classes), 3)}, but not those of "
            f"{format_truncated_list(unmatched_paths, 3)}. Rename or move those files."
        )
    spellings: dict[str, str] = {}
    for label in sorted(classes):
        if len(label) > 1 and (other_spelling := spellings.setdefault(label.casefold(), label)) != label:
            raise ToolkitError(
                f"The file names in {context.directory} have both {other_spelling} and {label}. Use one spelling."
            )
    entries = [ImageEntry(path, label, context.split) for path, label in zip(paths, labels, strict=True) if label]
    return Listing("classes in the file names", sorted(entries, key=lambda entry: entry.label))


def _match_labels(pattern: re.Pattern[str], stems: list[str]) -> list[str | None]:
    return [match[1] if (match := pattern.fullmatch(stem)) else None for stem in stems]


def _are_class_names(classes: set[str], image_count: int, context: LayoutContext) -> bool:
    if context.classes:
        return not context.classes.isdisjoint(classes)
    if all(
        parse_split_name(name) is not None or NON_CLASS_PREFIXES.intersection(tokenize_name(name)[:1])
        for name in classes
    ):
        return False
    return 2 <= len(classes) <= image_count / MIN_MEAN_CLASS_SIZE
