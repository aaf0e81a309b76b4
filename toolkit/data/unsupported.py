"""Naming the kinds of file that hold data but cannot be read."""

import os
import re
from collections.abc import Iterable

from toolkit.data.archives import ARCHIVE_SUFFIXES

SAVE_IMAGES = "Save the images as files, in a directory for each class"
UNPACK = "Unpack it first"
SAVE_TABLE = "Save the labels as a CSV of paths and labels"
# A pattern for the end of a lowercase file name, the kind of file, and the fix. The first match applies.
IMAGE_CONTAINERS = (
    (
        "|".join(map(re.escape, ARCHIVE_SUFFIXES)),
        "an archive inside a directory",
        "Pass it as --dataset, or unpack it first",
    ),
    (r"\.(7z|zip|rar|tar[.\w]*)\.\d+|\.z\d\d", "part of a multi-volume archive", UNPACK),
    (r"\.7z", "a 7-Zip archive", UNPACK),
    (r"\.rar", "a RAR archive", UNPACK),
    (r"\.(parquet|pq)", "a Parquet table with no column of encoded images", SAVE_IMAGES),
    (r"\.(arrow|feather)", "an Arrow table with no column of encoded images", SAVE_IMAGES),
    (r"\.np[yz]", "a NumPy file without an array of all images", "Save one array [count, height, width, channels]"),
    (r"\.(h5|hdf5?)", "an HDF5 file", SAVE_IMAGES),
    (r"\.tfrec(ords?)?(-\d+-of-\d+)?", "a TFRecord file", SAVE_IMAGES),
    (r"\.mat", "a MATLAB file", SAVE_IMAGES),
    (r"\.l?mdb", "an LMDB database", SAVE_IMAGES),
    (r"\.rec", "a RecordIO file", SAVE_IMAGES),
    (r"\.pth?", "a PyTorch file", SAVE_IMAGES),
    (r"\.(pkl|pickle|p)", "a pickle that is not named as a CIFAR batch", SAVE_IMAGES),
    (r"_batch(_\d+)?\.bin", "a batch of CIFAR's binary version", "Use its Python version"),
    (r"\.nii(\.gz)?", "a NIfTI volume", SAVE_IMAGES),
    (r"\.(mp4|mov|avi|mkv|webm)", "a video", "Save its frames as images, in a directory for each class"),
    (r"\.pdf", "a PDF document", SAVE_IMAGES),
    (r"\.(gz|bz2|xz|zst|lz4)", "a compressed file", "Decompress it first"),
)
LABEL_CONTAINERS = (
    (r"\.numbers", "a Numbers spreadsheet", "Export it as .xlsx or CSV"),
    (r"\.json", "a JSON file", SAVE_TABLE),
    (r"\.xml", "an XML file", SAVE_TABLE),
    (r"\.mat", "a MATLAB file", SAVE_TABLE),
)


def describe_unsupported_file(paths: Iterable[str], kinds: Iterable[tuple[str, str, str]]) -> str | None:
    """Return sentences that name the first of `kinds` among `paths` and its fix, or None if there is none."""
    names = [os.path.basename(path) for path in paths]
    for pattern, kind, fix in kinds:
        if name := next(filter(re.compile(f"(?:{pattern})$", re.IGNORECASE).search, names), None):
            return f"{name} is {kind}, which is not read. {fix}."
    return None
