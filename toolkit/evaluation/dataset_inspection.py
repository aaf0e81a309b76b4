"""Data set inspection: class counts, splits, shapes, near-duplicates and unreadable files."""

import os
from collections import Counter
from dataclasses import replace

import numpy as np

from toolkit.data.cache import UnreadableFilesError
from toolkit.data.dataset import TEST, TRAIN, UNUSED, VALIDATION, Dataset
from toolkit.data.sources import find_data, fit_pixel_range
from toolkit.data.splits import count_groups, describe_split_error, get_source_splits, split_dataset
from toolkit.evaluation.metrics import is_unbalanced
from toolkit.files import escape_file_name
from toolkit.progress import ProgressCallback
from toolkit.records.data_sources import DataSource
from toolkit.records.dataset_summary import ClassCount, DatasetSummary, ShapeCount, UnreadableFile

SPLITS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
MAX_LISTED_SHAPES = 10


def summarize_dataset(source: DataSource, progress: ProgressCallback) -> DatasetSummary:
    dataset, read_errors = _load_readable_images(source, progress)
    dataset = fit_pixel_range(dataset, progress)
    splits = split_dataset(dataset)
    source_splits = get_source_splits(dataset)
    source_split_names = tuple(name for name, split in SPLITS.items() if split in source_splits)
    class_count = len(dataset.classes)
    class_counts = np.bincount(dataset.labels, minlength=class_count)
    split_counts = [
        np.bincount(dataset.labels[splits.assignment == split], minlength=class_count).tolist()
        for split in SPLITS.values()
    ]
    shapes = Counter(map(tuple, dataset.images.index["original"].tolist()))
    return DatasetSummary(
        name=dataset.name,
        layout=dataset.layout,
        images=len(dataset.labels),
        classes=tuple(map(ClassCount, dataset.classes, class_counts.tolist(), *split_counts)),
        given_splits=source_split_names if source_splits.any() else (),
        imbalance=int(class_counts.max()) / max(1, int(class_counts.min())),
        unbalanced=is_unbalanced(dataset.labels),
        grey=int(np.count_nonzero(dataset.images.index["shape"][:, 0] == 1)),
        median_longer_side=dataset.median_longer_side,
        distinct_shapes=len(shapes),
        shapes=tuple(
            ShapeCount(height, width, count) for (height, width), count in shapes.most_common(MAX_LISTED_SHAPES)
        ),
        copies=_list_duplicate_groups(dataset),
        copies_left_out=int(np.count_nonzero(splits.assignment == UNUSED)),
        conflicts=tuple(dataset.describe_label_conflicts()),
        unlabelled=len(dataset.unlabelled_paths),
        unlabelled_folders=tuple(
            dict.fromkeys(escape_file_name(os.path.dirname(path)) for path in dataset.unlabelled_paths)
        ),
        unreadable=tuple(UnreadableFile(escape_file_name(path), reason) for path, reason in read_errors.items()),
        groups=count_groups(dataset),
        split_error=describe_split_error(splits),
        pixel_range=dataset.images.pixel_range,
    )


def _load_readable_images(source: DataSource, progress: ProgressCallback) -> tuple[Dataset, dict[str, str]]:
    """Return the data set without its unreadable files, and the error message for each of those by path."""
    if isinstance(located := find_data(source, progress), Dataset):
        return located, {}
    try:
        return located.decode_images(None, progress), {}
    except UnreadableFilesError as error:
        if not (entries := [entry for entry in located.listing.entries if entry.path not in error.reasons]):
            raise
        readable_source = replace(located, listing=replace(located.listing, entries=entries))
        return readable_source.decode_images(None, progress), error.reasons


def _list_duplicate_groups(dataset: Dataset) -> tuple[tuple[str, ...], ...]:
    groups: dict[int, list[str]] = {}
    for index in np.flatnonzero(np.bincount(dataset.duplicate_groups)[dataset.duplicate_groups] > 1).tolist():
        groups.setdefault(dataset.duplicate_groups[index], []).append(dataset.get_image_name(index))
    return tuple(map(tuple, groups.values()))
