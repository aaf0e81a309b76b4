"""A labelled image data set, independent of its source and layout."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

import numpy as np

from toolkit.data.duplicates import PixelMatches, match_pixels, merge_groups
from toolkit.data.store import ImageStore
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.files import escape_file_name
from toolkit.records.data_sources import CURRENT_RULES, ColumnNames

TRAIN, VALIDATION, TEST, UNUSED = 0, 1, 2, 3
MAX_SMALL_IMAGE_SIDE = 128  # in pixels; data whose median longer side is over this counts as photos
SIMILAR_FRAMES = "similar frames"
SPLIT_DISPLAY_NAMES = ("training", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclass(frozen=True)
class ImageEntry:
    """An image file with the label, split and group that its directory or table row assigns."""

    path: str
    label: str
    split: int = TRAIN
    group: str = ""


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    source: str  # a data set's name or an absolute path
    classes: tuple[str, ...]
    images: ImageStore
    labels: np.ndarray
    source_splits: np.ndarray  # the split that the source puts each image in; all TRAIN if it has none
    groups: np.ndarray | None = None  # images with the same group index stay in one split
    has_numeric_labels: bool = False  # the source gives output indices, not class names
    layout: str = "IDX files"
    columns: ColumnNames = field(default_factory=ColumnNames)  # the user's column options
    unlabelled_paths: tuple[str, ...] = ()  # paths of the image files that have no label
    group_column: str | None = None  # the table column that `groups` came from
    name_groups: np.ndarray | None = None  # like `groups`, from file and directory names
    rules: int = CURRENT_RULES

    @property
    def channels(self) -> Literal[1, 3]:
        return 3 if self.images.index["shape"][:, 0].max() == 3 else 1

    @cached_property
    def median_longer_side(self) -> int:
        """The median of the images' longer sides in pixels, before any downscaling."""
        return int(np.median(self.images.index["original"].max(axis=1)))

    @property
    def is_photos(self) -> bool:
        return self.median_longer_side > MAX_SMALL_IMAGE_SIDE

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the image contents, labels and source splits. Independent of the files' location."""
        digest = hashlib.sha256()
        for values in (self.images.index["content"], self.labels, self.source_splits):
            digest.update(values.astype("<u8").tobytes())
        return digest.hexdigest()

    @cached_property
    def _pixel_matches(self) -> PixelMatches:
        return match_pixels(self.images.fingerprints)

    @property
    def duplicate_groups(self) -> np.ndarray:
        """For each image, a group index shared with its near-duplicates in any format, size, quality or orientation."""
        return self._pixel_matches.duplicate_groups

    @cached_property
    def groupings(self) -> dict[str, np.ndarray]:
        """Each image's group index, by the evidence that it comes from.

        A group column that the user names replaces the groups that are inferred from names and scenes.
        """
        groupings = {"near-duplicate pixels": self.duplicate_groups}
        if self.groups is not None:
            groupings[f"the column {self.group_column or 'group'}"] = self.groups
        if not (self.columns.group and self.group_column):
            if self.name_groups is not None:
                groupings["file and directory names"] = self.name_groups
            groupings[SIMILAR_FRAMES] = self._pixel_matches.find_scenes(self.labels)
        return groupings

    @cached_property
    def merged_groups(self) -> np.ndarray:
        """An index for each image, shared by all the images that any chain of `groupings` links it to."""
        return merge_groups(*self.groupings.values())

    def describe_label_conflicts(self) -> list[str]:
        """Return a description of each near-duplicate group that has more than one label."""
        group_label_pairs, example_indices = np.unique(
            np.column_stack([self.duplicate_groups, self.labels]), axis=0, return_index=True
        )
        is_conflicting = np.bincount(group_label_pairs[:, 0])[group_label_pairs[:, 0]] > 1
        return [
            " and ".join(f"{self.get_image_name(index)} ({self.classes[self.labels[index]]})" for index in group)
            for _, group in groupby(example_indices[is_conflicting].tolist(), self.duplicate_groups.__getitem__)
        ]

    def get_image_name(self, index: int) -> str:
        """Return the path of image `index` or, if it has no file, its split and its index within that split."""
        if self.images.paths:
            return escape_file_name(self.images.paths[index])
        split = self.source_splits[index]
        return f"{SPLIT_DISPLAY_NAMES[split]} image {np.searchsorted(self._indices_by_split[split], index)}"

    @cached_property
    def _indices_by_split(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.source_splits == split) for split in (TRAIN, VALIDATION, TEST)]

    def map_labels_to_outputs(self, classes: tuple[str, ...] | None, output_count: int) -> np.ndarray:
        """Return each image's label as an output index of a model with `output_count` outputs.

        `classes` names the model's outputs, or is None if they are unnamed.
        """
        if classes is not None and set(self.classes) <= set(classes):
            # If a name repeats, its first index is used.
            index_by_name = {name: index for index, name in reversed(list(enumerate(classes)))}
            output_indices = [index_by_name[name] for name in self.classes]
        elif self.has_numeric_labels and max(map(int, self.classes)) < output_count:
            output_indices = [classes.index(classes[int(name)]) if classes else int(name) for name in self.classes]
        elif classes is not None:
            unknown_classes = [name for name in self.classes if name not in classes]
            raise ToolkitError(
                f"{self.name} has classes that the model lacks: {format_truncated_list(unknown_classes)}. "
                f"The model knows {format_truncated_list(classes)}."
            )
        elif len(self.classes) != output_count:
            raise ToolkitError(
                f"{self.name} has {len(self.classes)} classes and the model has {output_count} unnamed outputs. "
                "Name the outputs in order with --classes."
            )
        elif all(name.isdecimal() for name in self.classes) and list(self.classes) != sorted(self.classes, key=int):
            raise ToolkitError(
                f"The classes {format_truncated_list(self.classes)} sort "
                "differently as text and as numbers, and the model does not "
                "name its outputs. Give their order with --classes."
            )
        else:
            output_indices = list(range(output_count))
        return np.array(output_indices)[self.labels]
