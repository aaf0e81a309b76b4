"""Finding a table's columns by their header names."""

import re
from collections.abc import Sequence

from toolkit.records.data_sources import ColumnNames

# Normalized header names for each column role, in order of precedence.
KNOWN_HEADERS = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "paths", "filename", "file", "imagename", "image", "img"),
        *("filepaths", "filenames", "fname", "imgname", "imagefile", "imageid", "imgid", "fileid", "idcode", "id"),
    ),
    "label": ("label", "labels", "class", "classname", "category", "target", "classid"),
    "split": ("split", "subset"),
    "group": ("group", "groupid"),
}


def normalize_header(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_column(header: Sequence[str], names: Sequence[str]) -> int | None:
    """Return the index in `header` of the first of `names` that occurs, ignoring case and punctuation."""
    normalized_header = [normalize_header(cell) for cell in header]
    return next(
        (
            normalized_header.index(normalize_header(name))
            for name in names
            if normalize_header(name) in normalized_header
        ),
        None,
    )


def find_known_column(header: Sequence[str], role: str) -> int | None:
    return find_column(header, KNOWN_HEADERS[role])


def find_path_column(header: Sequence[str], columns: ColumnNames) -> int | None:
    return find_column(header, [columns.path] if columns.path else KNOWN_HEADERS["path"])
