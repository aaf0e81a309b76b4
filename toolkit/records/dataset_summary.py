"""The result of `toolkit data`."""

from dataclasses import dataclass

from toolkit.records.preprocessing import PixelRange
from toolkit.records.representation import format_record


@dataclass(frozen=True)
class ClassCount:
    name: str
    images: int
    train: int
    validation: int
    test: int


@dataclass(frozen=True)
class ShapeCount:
    height: int
    width: int
    images: int


@dataclass(frozen=True)
class UnreadableFile:
    path: str
    reason: str


@dataclass(frozen=True)
class GroupCount:
    """The number of groups of two or more images that the criterion `by` keeps in one split."""

    by: str
    groups: int
    images: int

    def describe(self) -> str:
        return f"Grouped by {self.by}: {self.images:,} images in {self.groups:,} group(s)."


@dataclass(frozen=True)
class DatasetSummary:
    """The statistics and problems of a data set. The split counts are those that `train` would use."""

    name: str
    layout: str
    images: int
    classes: tuple[ClassCount, ...]
    given_splits: tuple[str, ...]  # the splits that the source defines; the others are sampled from its training images
    imbalance: float  # largest class size / smallest class size
    unbalanced: bool
    grey: int
    median_longer_side: int
    distinct_shapes: int
    shapes: tuple[ShapeCount, ...]  # the most frequent shapes
    copies: tuple[tuple[str, ...], ...]  # the file names in each group of near-duplicates
    copies_left_out: int  # training images that duplicate, or share a group with, held-out ones
    conflicts: tuple[str, ...]  # near-duplicates with different labels
    unlabelled: int
    unlabelled_folders: tuple[str, ...]
    unreadable: tuple[UnreadableFile, ...]
    groups: tuple[GroupCount, ...] = ()
    split_error: str | None = None  # the error that training would raise when it splits the data
    pixel_range: PixelRange | None = None  # the range that training would record

    __repr__ = format_record
