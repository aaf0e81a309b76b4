"""Unlabelled images: most are added to the training split, and the rest measure agreement with the original."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from toolkit.data.cache import load_cached_images
from toolkit.data.dataset import TEST, TRAIN, UNUSED, VALIDATION
from toolkit.data.directories import find_images
from toolkit.data.duplicates import find_duplicates
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.preprocessing import DEFAULT_MAX_DECODE_SIDE

AGREEMENT_FRACTION = 0.2
MAX_AGREEMENT_IMAGES = 1000


@dataclass(frozen=True)
class SemiSupervisedSplits:
    splits: Splits  # the labelled images, followed by the unlabelled ones with placeholder labels
    unlabelled_indices: np.ndarray  # of the unlabelled images in the training split
    agreement_images: ImageSet | None  # unlabelled images that no student trains on


def add_unlabelled_images(splits: Splits, directory: str | None, progress: ProgressCallback) -> SemiSupervisedSplits:
    if directory is None:
        return SemiSupervisedSplits(splits, np.zeros(0, int), None)
    if not os.path.isdir(directory) or not (paths := find_images(directory, progress)):
        raise ToolkitError(f"--unlabelled {directory} is not a directory of images.")
    dataset = splits.dataset
    labelled_count = len(splits.labels)
    images = dataset.images
    store = images.concatenate(
        load_cached_images(
            Path(directory), paths, images.max_decode_side or DEFAULT_MAX_DECODE_SIDE, progress, images.pixel_range
        )
    )
    group_ids = find_duplicates(store.fingerprints)
    labelled_groups, unlabelled_groups = group_ids[:labelled_count], group_ids[labelled_count:]
    is_held_out = np.isin(unlabelled_groups, labelled_groups[np.isin(splits.assignment, (VALIDATION, TEST))])
    new_groups = np.random.RandomState(0).permutation(np.setdiff1d(unlabelled_groups, labelled_groups))
    is_for_agreement = np.isin(
        unlabelled_groups, new_groups[: min(MAX_AGREEMENT_IMAGES, int(AGREEMENT_FRACTION * len(new_groups)))]
    )
    assignment = np.full(len(group_ids), UNUSED, np.uint8)
    for split in (TRAIN, VALIDATION, TEST):
        assignment[splits.get_indices(split)] = split
    train_indices = labelled_count + np.flatnonzero(~is_held_out & ~is_for_agreement)
    assignment[train_indices] = TRAIN
    progress(
        LogMessage(
            f"Unlabelled images: {len(train_indices):,} for training, {is_for_agreement.sum():,} to measure agreement. "
            f"{is_held_out.sum():,} duplicate validation or test images and were excluded."
        )
    )
    labels, source_splits = (np.pad(values, (0, len(paths))) for values in (splits.labels, dataset.source_splits))
    joined = Splits(
        replace(dataset, images=store, labels=labels, source_splits=source_splits, groups=None, name_groups=None),
        assignment,
        labels,
    )
    return SemiSupervisedSplits(
        joined,
        train_indices,
        ImageSet(joined, labelled_count + np.flatnonzero(is_for_agreement)) if is_for_agreement.any() else None,
    )
