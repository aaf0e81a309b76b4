"""The input and the output of a packed format's reader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.data.layouts.name_tokens import parse_split_name


@dataclass(frozen=True)
class PackedFile:
    path: Path
    relative_path: Path  # from the data set's directory; empty if the file itself is the data set

    @property
    def split(self) -> int | None:
        """The split in the file's name, or else in that of its nearest directory."""
        splits = map(parse_split_name, reversed(self.relative_path.parts))
        return next((split for split in splits if split is not None), None)


@dataclass(frozen=True)
class PackedRow:
    image: bytes | np.ndarray  # an image file's contents, or [height, width, channels] of any numeric type
    cells: dict[str, str]  # the other columns; a missing label is an empty string
    split: int | None
    completed_fraction: float  # of all the files
    file_name: str = ""  # the image's original name, if it is stored
    label_column: str | None = None  # the key of `cells` that the format declares to be the label
    line_number: int | None = None  # in a text file; errors otherwise count the rows of all files


@dataclass(frozen=True)
class PackedFormat:
    description: str  # completes "Reading NAME as ..."
    select_files: Callable[[Sequence[PackedFile]], list[PackedFile]]  # returns [] if they have another format
    read_rows: Callable[[Sequence[PackedFile]], Iterator[PackedRow]]
