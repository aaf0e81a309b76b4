"""Excluding the images that a model was trained on from its held-out scores.

A run stores the fingerprint of every image that it or an ancestor trained on. Where those are unavailable, as for a run
of format 1 or an ONNX file without its run, there is only a sketch: a small sample of file hashes. A sketch can show
that data overlaps the training images, but not which images to exclude.

A run also stores the fingerprints of the images that it or an ancestor held out, which its descendants hold out again.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from toolkit import files
from toolkit.data.dataset import TEST, TRAIN, UNUSED, VALIDATION, Dataset
from toolkit.data.duplicates import FINGERPRINT_DTYPE, find_duplicates, mark_duplicates_of, remap_fingerprints
from toolkit.data.provenance import decode_assignment, find_dataset, matches_record, restore_splits
from toolkit.data.splits import (
    Splits,
    count_groups,
    describe_split_error,
    find_leaking_images,
    get_source_splits,
    split_dataset,
)
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.cards import ModelCard
from toolkit.records.datasets import DataRecord
from toolkit.records.preprocessing import PixelRange
from toolkit.records.runs import Run, RunRecord, find_run_by_weights

HELD_OUT_FILE_NAME = "held_out.bin"
HELD_OUT_DTYPE = np.dtype([("fingerprint", FINGERPRINT_DTYPE), ("split", "u1")])
UNKNOWN_HELD_OUT_MESSAGE = (
    "The parent run does not list its held-out images, and its data has changed, so some of them may be trained on. "
    "To keep them held out, restore its data at the recorded path and put the updated data in another directory."
)


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The images that a model and its ancestors were trained on, and those that they held out."""

    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, FINGERPRINT_DTYPE))
    sketch: tuple[str, ...] = ()  # sampled content hashes of the images without fingerprints
    held_out: np.ndarray | None = None  # of HELD_OUT_DTYPE; None if they are unknown

    def compute_seen_mask(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of the images of `dataset` that are training images or their near-duplicates."""
        if not len(self.fingerprints):
            return np.zeros(len(dataset.labels), bool)
        return mark_duplicates_of(dataset.images.fingerprints, self.fingerprints)

    def compute_inherited_splits(self, dataset: Dataset) -> np.ndarray | None:
        """Return the split in which each image of `dataset` or a near-duplicate was held out, and otherwise TRAIN."""
        if self.held_out is None:
            return None
        image_count = len(dataset.labels)
        groups = find_duplicates(np.concatenate([dataset.images.fingerprints, self.held_out["fingerprint"]]))
        group_splits = np.full(groups.max() + 1, TRAIN, np.uint8)
        np.maximum.at(group_splits, groups[image_count:], self.held_out["split"])  # TEST takes precedence
        return group_splits[groups[:image_count]]

    def includes_sketch(self, sketch: Sequence[str]) -> bool:
        """Return whether every image of `sketch` was trained on, as holds for the sketch of any ancestor."""
        hashes = {f"{value:016x}" for value in self.fingerprints["content"].tolist()}
        return bool(sketch) and hashes.union(self.sketch).issuperset(sketch)

    def may_overlap(self, dataset: Dataset, is_selected: np.ndarray) -> bool:
        """Return whether `sketch` has an image of a source split that the mask `is_selected` draws from."""
        hashes = dataset.images.index["content"][np.isin(dataset.source_splits, dataset.source_splits[is_selected])]
        return bool(self.sketch) and not {f"{value:016x}" for value in hashes.tolist()}.isdisjoint(self.sketch)

    def merge_training_images(self, splits: Splits) -> "SeenImages":
        """Return a copy that also has the training images of `splits`."""
        fingerprints = np.concatenate(
            [self.fingerprints, splits.dataset.images.fingerprints[splits.get_indices(TRAIN)]]
        )
        return replace(self, fingerprints=fingerprints[np.unique(fingerprints["content"], return_index=True)[1]])

    def merge_held_out_images(self, splits: Splits) -> "SeenImages":
        """Return a copy that also has the validation and test images of `splits`, whatever its `limit`."""
        is_held_out = np.isin(splits.assignment, (VALIDATION, TEST))
        held_out = np.zeros(np.count_nonzero(is_held_out), HELD_OUT_DTYPE)
        held_out["fingerprint"] = splits.dataset.images.fingerprints[is_held_out]
        held_out["split"] = splits.assignment[is_held_out]
        if self.held_out is not None:
            held_out = np.concatenate([held_out, self.held_out])
        return replace(self, held_out=held_out[np.unique(held_out["fingerprint"]["content"], return_index=True)[1]])

    def remap_pixel_range(self, old_range: PixelRange | None, new_range: PixelRange | None) -> "SeenImages":
        """Return a copy whose fingerprints are converted from `old_range` to `new_range`, if both are set."""
        if not (old_range and new_range and old_range != new_range):
            return self
        held_out = self.held_out
        if held_out is not None:
            held_out = held_out.copy()
            held_out["fingerprint"] = remap_fingerprints(held_out["fingerprint"], old_range, new_range)
        return replace(
            self, fingerprints=remap_fingerprints(self.fingerprints, old_range, new_range), held_out=held_out
        )

    def save_fingerprints(self, run: Run) -> RunRecord:
        """Write the fingerprints into the directory of `run`. Return its updated record, which the caller must save."""
        held_out_sha256 = (
            None if self.held_out is None else _write_array(run.directory / HELD_OUT_FILE_NAME, self.held_out)
        )
        data_record = replace(run.record.data, ancestors_sketch=self.sketch, held_out_sha256=held_out_sha256)
        return replace(
            run.record, data=data_record, fingerprints_sha256=_write_array(run.fingerprints_path, self.fingerprints)
        )


def _write_array(path: Path, array: np.ndarray) -> str:
    """Write the bytes of `array` to `path`, and return their SHA-256."""
    data = array.tobytes()
    files.write_bytes(path, data)
    return hashlib.sha256(data).hexdigest()


def _read_array(path: Path, dtype: np.dtype, sha256: str, description: str) -> np.ndarray:
    if not path.is_file() or files.compute_file_sha256(path) != sha256:
        raise ToolkitError(f"{path} is missing or damaged. It lists the run's {description}. Restore it.")
    return np.fromfile(path, dtype)


def _restore_from_sketch(record: DataRecord) -> SeenImages:
    return SeenImages(sketch=record.sketch + record.ancestors_sketch)


def load_seen_images(run: Run) -> SeenImages:
    if run.record.fingerprints_sha256 is None:
        return _restore_from_sketch(run.record.data)
    fingerprints = _read_array(
        run.fingerprints_path, FINGERPRINT_DTYPE, run.record.fingerprints_sha256, "training images"
    )
    return SeenImages(fingerprints, run.record.data.ancestors_sketch)


def load_inherited_images(parent: Run, dataset: Dataset, progress: ProgressCallback) -> SeenImages:
    """Return the images that a run initialized from `parent` inherits, in the pixel range of `dataset`.

    The fingerprints that `parent` did not store are computed from its data where that is available.
    """
    record = parent.record.data
    new_range = dataset.images.pixel_range
    has_fingerprints = parent.record.fingerprints_sha256 is not None
    seen = load_seen_images(parent)
    if has_fingerprints and record.held_out_sha256:
        path = parent.directory / HELD_OUT_FILE_NAME
        held_out = _read_array(path, HELD_OUT_DTYPE, record.held_out_sha256, "held-out images")
        return replace(seen, held_out=held_out).remap_pixel_range(record.pixel_range, new_range)
    seen = seen.remap_pixel_range(record.pixel_range, new_range)
    try:
        if not matches_record(dataset, record):
            dataset = find_dataset(record, parent.record.preparation.cap, progress)
        splits = restore_splits(dataset, record)
    except ToolkitError:
        return seen
    computed = SeenImages(sketch=record.ancestors_sketch).merge_training_images(splits).merge_held_out_images(splits)
    computed = computed.remap_pixel_range(dataset.images.pixel_range, new_range)
    return replace(seen, held_out=computed.held_out) if has_fingerprints else computed


def load_seen_images_for_file(card: ModelCard | None, path: Path) -> SeenImages:
    """Return the training images of the ONNX file at `path`: from its run if available, otherwise from `card`."""
    if not (card and card.data and card.trained_sizes):  # trained elsewhere
        return SeenImages()
    run = find_run_by_weights(card.weights_sha256, path.parent)
    return load_seen_images(run) if run else _restore_from_sketch(card.data)


def create_selection_splits(
    dataset: Dataset, record: DataRecord | None, labels: np.ndarray, seen: SeenImages
) -> Splits:
    """Return calibration and model selection splits: those of `record`, or new ones validating on unseen images."""
    if record and matches_record(dataset, record):
        return restore_splits(dataset, record, labels)
    splits = replace(split_dataset(dataset, seen=seen.compute_seen_mask(dataset)), labels=labels)
    if seen.may_overlap(dataset, is_validation := splits.assignment == VALIDATION):
        splits.assignment[is_validation] = TRAIN
    return splits


def create_unseen_splits(
    dataset: Dataset, record: DataRecord | None, seen: SeenImages, progress: ProgressCallback, **options: bool
) -> Splits:
    """Return splits that hold out only unseen images, including those that the parent run held out.

    `record` is the parent's. On its data, the splits extend its recorded assignment.
    """
    initial_assignment = decode_assignment(dataset, record) if record and matches_record(dataset, record) else None
    is_seen = seen.compute_seen_mask(dataset)
    inherited = seen.compute_inherited_splits(dataset) if initial_assignment is None else None
    is_inherited = np.zeros_like(is_seen) if inherited is None else (inherited != TRAIN) & ~is_seen
    splits = split_dataset(dataset, initial_assignment=initial_assignment, seen=is_seen, inherited=inherited, **options)
    if error := describe_split_error(splits, is_seen | is_inherited):
        raise ToolkitError(error)
    if initial_assignment is not None:
        return splits
    _reject_overlap(seen, splits)
    if inherited is None and is_seen.any():
        progress(LogMessage(UNKNOWN_HELD_OUT_MESSAGE))
    if count := np.count_nonzero(is_inherited & np.isin(splits.assignment, (VALIDATION, TEST))):
        progress(LogMessage(f"{count:,} image(s) that the parent run or an ancestor held out stay held out."))
    if count := np.count_nonzero(is_inherited & (splits.assignment == TRAIN)):
        progress(
            LogMessage(f"{count:,} image(s) that were held out before are trained on, as the data's own split says.")
        )
    return splits


def create_evaluation_splits(dataset: Dataset, seen: SeenImages, is_selected: np.ndarray | None = None) -> Splits:
    """Return splits whose test split is the images to evaluate in external data, excluding the `seen` ones.

    The mask `is_selected` defaults to the source's test split or, if the source has no splits, all images.
    """
    if is_selected is None:
        is_selected = (
            get_source_splits(dataset) == TEST if dataset.source_splits.any() else np.ones(len(dataset.labels), bool)
        )
        assignment = np.where(is_selected, np.uint8(TEST), get_source_splits(dataset))
    else:
        assignment = np.where(is_selected, np.uint8(TEST), np.uint8(TRAIN))
    splits = Splits(dataset, assignment, dataset.labels)
    _reject_overlap(seen, splits)
    if (is_seen := seen.compute_seen_mask(dataset)).any():
        assignment[np.isin(dataset.merged_groups, dataset.merged_groups[is_seen]) & (assignment == TEST)] = UNUSED
    if UNUSED in assignment and TEST not in assignment:
        raise ToolkitError(
            f"The model was trained on all {np.count_nonzero(assignment == UNUSED):,} images that would be scored in "
            f"{dataset.source}, or on their near-duplicates, so the score would be too high. Use new images."
        )
    return splits


def _reject_overlap(seen: SeenImages, splits: Splits) -> None:
    if seen.may_overlap(splits.dataset, splits.assignment == TEST):
        raise ToolkitError(
            f"{splits.dataset.source} is not the data that this model was trained on, but its test images include "
            "training images, so the score would be too high. Use the unchanged data, or only new images."
        )


def describe_leakage(splits: Splits) -> Iterator[str]:
    """Yield messages on the images that `splits` excludes, on remaining leakage, and on groups."""
    dataset = splits.dataset
    is_unused = splits.assignment == UNUSED
    if count := np.count_nonzero(is_unused & (dataset.source_splits == TRAIN)):
        yield f"{count:,} training image(s) duplicate held-out images or share their groups, and were excluded."
    if count := np.count_nonzero(is_unused & np.isin(dataset.source_splits, (VALIDATION, TEST))):
        yield f"{count:,} held-out image(s) were excluded, because an earlier run trained on them or their groups."
    if count := np.count_nonzero(find_leaking_images(dataset, splits.assignment)):
        yield f"{count:,} training image(s) duplicate held-out images, which inflates the score."
    yield from describe_groups(dataset)


def describe_groups(dataset: Dataset) -> Iterator[str]:
    """Yield a message for each grouping of `dataset`, and one for near-duplicates with conflicting labels."""
    yield from (count.describe() for count in count_groups(dataset))
    if conflicts := dataset.describe_label_conflicts():
        yield f"{len(conflicts):,} image(s) have conflicting labels: {format_truncated_list(conflicts, 3)}."
