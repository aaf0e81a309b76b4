"""Writing the rows of a packed format as image files and an index of their other columns."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from toolkit.data.dataset import TRAIN
from toolkit.data.decode import FORMATS
from toolkit.data.directories import is_image_name
from toolkit.data.extraction import ExtractionBudget
from toolkit.data.packed.pixels import PixelScale, encode_netpbm, select_pixel_scale
from toolkit.data.packed.rows import PackedFile, PackedFormat

INDEX_NAME = ".index.jsonl"  # hidden, so that `predict` on the directory does not report it
SPLIT_DIRECTORY_NAMES = ("train", "validation", "test", "unlabelled")
PORTABLE_FILE_NAME = re.compile(r'(?!\.|(con|prn|aux|nul|com\d|lpt\d)\.)[^\x00-\x1f<>:"|?*]+', re.IGNORECASE)
MAX_FILE_NAME_BYTES = 200


@dataclass(frozen=True)
class IndexRow:
    relative_path: str
    split: int
    cells: dict[str, str]
    label_column: str | None
    line_number: int | None


def write_images(
    packed_format: PackedFormat, files: Sequence[PackedFile], budget: ExtractionBudget, directory: Path
) -> Generator[float]:
    """Write each image of `files` to `directory`/SPLIT/, under its stored name or else its index in the split."""

    @cache
    def measure_pixel_scale() -> PixelScale:
        images = (row.image for row in packed_format.read_rows(files))
        arrays = (image for image in images if isinstance(image, np.ndarray) and image.dtype != np.uint8)
        return select_pixel_scale(arrays, budget.source)

    image_counts = Counter[int]()
    with (directory / INDEX_NAME).open("w", encoding="utf-8") as index_stream:
        for row in packed_format.read_rows(files):
            split = row.split or TRAIN
            split_directory = directory / SPLIT_DIRECTORY_NAMES[split]
            if not image_counts[split]:
                split_directory.mkdir()
            number = f"{image_counts[split]:07}"
            image_counts[split] += 1
            if isinstance(row.image, np.ndarray):
                is_uint8 = row.image.dtype == np.uint8
                content, suffix = encode_netpbm(
                    row.image if is_uint8 else measure_pixel_scale().convert_pixels(row.image)
                )
                stem = number
            else:
                content = row.image
                stem, suffix = _split_portable_name(row.file_name) or (number, _detect_suffix(content))
            # A stored name is a base name, which can repeat in each class. The infix keeps the order of the names.
            while (path := split_directory / f"{stem}{suffix}").exists():
                stem = f"{stem}.{number}"
            index_line = (
                json.dumps([f"{split_directory.name}/{path.name}", split, row.cells, row.label_column, row.line_number])
                + "\n"
            )
            budget.reserve_space(directory, len(content) + len(index_line))
            path.write_bytes(content)
            index_stream.write(index_line)
            yield row.completed_fraction


def read_index(directory: Path) -> Iterator[IndexRow]:
    with (directory / INDEX_NAME).open(encoding="utf-8") as stream:
        yield from (IndexRow(*json.loads(line)) for line in stream)


def _split_portable_name(stored_path: str) -> tuple[str, str] | None:
    """Return the stem and suffix of `stored_path`, or None unless it names an image validly on every system."""
    name = re.split(r"[/\\]", stored_path)[-1]
    is_portable = PORTABLE_FILE_NAME.fullmatch(name) and len(name.encode()) <= MAX_FILE_NAME_BYTES
    return os.path.splitext(name) if is_portable and is_image_name(name) else None


def _detect_suffix(content: bytes) -> str:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            return f".{image.format}".lower()
    except Exception:  # decoding identifies a file by its contents, and reports a damaged one
        return ".jpg"
