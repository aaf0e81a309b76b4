"""Stratified, seeded splits and folds that keep near-duplicates and groups together."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from toolkit.data.dataset import SIMILAR_FRAMES, TEST, TRAIN, UNUSED, VALIDATION, Dataset
from toolkit.data.duplicates import find_legacy_duplicates, merge_groups
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.data_sources import LEGACY_RULES
from toolkit.records.dataset_summary import GroupCount

# Not the training seed: runs must share a test split to be compared, or to start from one another.
SPLIT_SEED = 0
MAX_VALIDATION_IMAGES = 5000


@dataclass(frozen=True, eq=False)
class Splits:
    """A data set, the split of each image, and the labels as output indices of one model."""

    dataset: Dataset
    assignment: np.ndarray
    labels: np.ndarray
    limit: int | None = None

    def get_indices(self, split: int) -> np.ndarray:
        """Return the indices of the images in `split`, subsampled to at most `limit`."""
        return sample_stratified(np.flatnonzero(self.assignment == split), self.dataset.labels, self.limit)


def sample_stratified(indices: np.ndarray, labels: np.ndarray, sample_count: int | None) -> np.ndarray:
    """Return a stratified sample of `sample_count` of `indices`, with at least one of each class where possible."""
    if sample_count is None or sample_count >= len(indices):
        return indices
    return np.sort(indices[_shuffle_stratified(labels[indices], np.ones(len(indices), int))[0][:sample_count]])


def _shuffle_stratified(
    labels: np.ndarray, weights: np.ndarray, covered_labels: np.ndarray | tuple[()] = ()
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a permutation whose every prefix is stratified by `labels` and `weights`.

    It starts with one item of each class that is not in `covered_labels`. Also return two masks in that order, which
    mark those first items and the last item of each class.
    """
    # RandomState, unlike Generator, guarantees the same sequence in every NumPy release.
    shuffled = np.random.RandomState(SPLIT_SEED).permutation(len(labels))
    sorted_by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    class_totals = np.bincount(labels, weights)
    item_weights = weights[sorted_by_class]
    item_classes = labels[sorted_by_class]
    cumulative_weights = np.cumsum(item_weights) - (np.cumsum(class_totals) - class_totals)[item_classes]
    is_first = (cumulative_weights == item_weights) & ~np.isin(item_classes, covered_labels)
    is_last = cumulative_weights == class_totals[item_classes]
    quantiles = (cumulative_weights - item_weights / 2) / class_totals[item_classes]
    order = np.argsort(np.where(is_first, 0, quantiles), kind="stable")
    return sorted_by_class[order], is_first[order], is_last[order]


def _get_fold_groups(dataset: Dataset) -> np.ndarray:
    """Return each image's group. A resumed cross-validation recomputes its folds, so the rules' version matters."""
    if dataset.rules != LEGACY_RULES:
        return dataset.merged_groups
    duplicate_groups = find_legacy_duplicates(dataset.images.fingerprints)
    return duplicate_groups if dataset.groups is None else merge_groups(duplicate_groups, dataset.groups)


def _summarize_groups(groups: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each image's group index, and each group's class and size. A mixed group counts as its rarest class."""
    rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
    _, first_indices, group_sizes = np.unique(groups[rarest_first], return_index=True, return_counts=True)
    return np.unique(groups, return_inverse=True)[1], labels[rarest_first[first_indices]], group_sizes


def _hold_out_images(splits: Splits, split: int, image_count: int, groups: np.ndarray, is_eligible: np.ndarray) -> None:
    """Move about `image_count` eligible training images to `split`.

    Every class gets an image there, and keeps one in training.
    """
    is_training = splits.assignment == TRAIN
    candidate_indices = np.flatnonzero(is_training & is_eligible)
    if not len(candidate_indices):
        return
    labels = splits.labels[candidate_indices]
    fixed_labels = splits.labels[is_training & ~is_eligible]
    covered_labels = splits.labels[splits.assignment == split]
    group_indices, group_classes, group_sizes = _summarize_groups(groups[candidate_indices], labels)
    order, is_first, is_last = _shuffle_stratified(group_classes, group_sizes, covered_labels)
    can_hold_out = ~is_last | np.isin(group_classes[order], fixed_labels)
    order, is_first = order[can_hold_out], is_first[can_hold_out]
    is_selected = is_first | (np.cumsum(group_sizes[order]) - group_sizes[order] / 2 < image_count)
    is_held_out = np.zeros(len(group_sizes), bool)
    is_held_out[order[is_selected]] = True
    _cover_classes(is_held_out, group_indices, labels, fixed_labels, covered_labels)
    splits.assignment[candidate_indices[is_held_out[group_indices]]] = split


def _cover_classes(
    is_held_out: np.ndarray,
    group_indices: np.ndarray,
    labels: np.ndarray,
    fixed_labels: np.ndarray,
    covered_labels: np.ndarray,
) -> None:
    """Update the group mask `is_held_out` so that each class is both held out and trained on, where possible.

    Groups are stratified by one class each, which can leave the other classes of mixed groups in a single split.
    `group_indices` and `labels` have one entry for each image. `fixed_labels` are those of the images that stay in
    training, and `covered_labels` those of the images that are already held out.
    """
    group_sizes = np.bincount(group_indices)
    for label in np.setdiff1d(labels, np.concatenate([labels[~is_held_out[group_indices]], fixed_labels])):
        candidate_groups = np.unique(group_indices[labels == label])
        is_held_out[candidate_groups[group_sizes[candidate_groups].argmax()]] = False
    for label in np.setdiff1d(labels, np.concatenate([labels[is_held_out[group_indices]], covered_labels])):
        candidate_groups = np.unique(group_indices[labels == label])
        if is_held_out[candidate_groups].any():
            continue
        for group_index in candidate_groups[np.argsort(group_sizes[candidate_groups], kind="stable")]:
            remaining_labels = np.concatenate(
                [labels[~is_held_out[group_indices] & (group_indices != group_index)], fixed_labels]
            )
            if np.isin(labels[group_indices == group_index], remaining_labels).all():
                is_held_out[group_index] = True
                break


def get_source_splits(dataset: Dataset) -> np.ndarray:
    """Return a copy of the source splits. If there is no test split, the validation split becomes the test split."""
    splits = dataset.source_splits
    return splits.copy() if TEST in splits else np.where(splits == VALIDATION, np.uint8(TEST), splits)


def find_leaking_images(dataset: Dataset, assignment: np.ndarray) -> np.ndarray:
    """Return which training images are near-duplicates of a validation or test image, or share its group."""
    groups = dataset.merged_groups
    return (assignment == TRAIN) & np.isin(groups, groups[np.isin(assignment, (VALIDATION, TEST))])


def count_groups(dataset: Dataset, selection: np.ndarray | slice = slice(None)) -> tuple[GroupCount, ...]:
    """Count the groups of two or more images in `selection`, for each grouping that links more than near-duplicates."""
    counts = []
    duplicate_groups = dataset.duplicate_groups[selection]
    for evidence, grouping in dataset.groupings.items():
        group_sizes = np.bincount(grouping[selection])
        is_redundant = evidence == SIMILAR_FRAMES and np.array_equal(
            merge_groups(duplicate_groups, grouping[selection]), merge_groups(duplicate_groups)
        )
        if len(group_sizes := group_sizes[group_sizes > 1]) and not is_redundant:
            counts.append(GroupCount(evidence, len(group_sizes), int(group_sizes.sum())))
    return tuple(counts)


def describe_split_error(splits: Splits, seen: np.ndarray | None = None) -> str | None:
    """Explain which classes the groups leave without held-out or training images. `seen` images do not count."""
    dataset, assignment = splits.dataset, splits.assignment
    is_new = np.ones(len(assignment), bool) if seen is None else ~seen
    source_splits = get_source_splits(dataset)
    class_sizes = np.bincount(dataset.labels[is_new & (source_splits == TRAIN)], minlength=len(dataset.classes))
    untested_classes = np.setdiff1d(np.flatnonzero(class_sizes > 1), dataset.labels[assignment == TEST])
    if len(untested_classes) and TEST not in source_splits:
        return _describe_grouped_classes(dataset, untested_classes, "no image to hold out for testing")
    untrained_classes = np.setdiff1d(dataset.labels[source_splits == TRAIN], dataset.labels[assignment == TRAIN])
    if len(untrained_classes):
        problem = "no training image: each duplicates a held-out image, or shares a group with one"
        return _describe_grouped_classes(dataset, untrained_classes, problem)
    return None


def _describe_grouped_classes(dataset: Dataset, labels: np.ndarray, problem: str) -> str:
    groups = dataset.merged_groups
    counts = count_groups(dataset, np.isin(groups, groups[np.isin(dataset.labels, labels)]))
    evidence = " and ".join(count.by for count in counts) or "the images of the parent run"
    return (
        f"In {dataset.name}, grouping by {evidence} leaves "
        f"{format_truncated_list([dataset.classes[label] for label in labels])} with "
        f"{problem}. A group stays in one split, so each class needs two or more. Add images from other sources or, "
        "if the groups are wrong, name a table column with --group-column."
    )


def split_dataset(
    dataset: Dataset,
    *,
    validate: bool = True,
    initial_assignment: np.ndarray | None = None,
    seen: np.ndarray | None = None,
    inherited: np.ndarray | None = None,
    keep_duplicates: bool = False,
) -> Splits:
    """Complete the source splits, or `initial_assignment`, so that no held-out image or group is trained on.

    `seen` marks images that the model was already trained on: their groups are never held out. `inherited` is the split
    in which an earlier run held out each image, or TRAIN. Those images return to it unless the source defines that
    split, and only the new images are divided. If `validate` is false, no validation split is created.
    `keep_duplicates` keeps training images that duplicate held-out images.
    """
    assignment = get_source_splits(dataset) if initial_assignment is None else initial_assignment.copy()
    groups = dataset.merged_groups
    seen = np.zeros(len(groups), bool) if seen is None else seen
    is_eligible = ~np.isin(groups, groups[seen])
    assignment[~is_eligible & (assignment != TRAIN)] = UNUSED
    required_splits = (TEST, VALIDATION) if validate else (TEST,)
    missing_splits = [split for split in required_splits if split not in assignment]
    is_source_training = assignment == TRAIN
    if not keep_duplicates:
        assignment[find_leaking_images(dataset, assignment)] = UNUSED
    if inherited is None:
        # The earlier held-out images are unknown, so the unseen images of a seen class must supply all of its share.
        has_seen_class = np.isin(groups, groups[np.isin(dataset.labels, dataset.labels[seen])])
        pools = [has_seen_class, ~has_seen_class]
    else:
        _restore_held_out_images(assignment, np.where(seen, TRAIN, inherited), groups, is_eligible)
        pools = [is_eligible & (assignment == TRAIN)]
    splits = Splits(dataset, assignment, dataset.labels)
    for is_in_pool, split in product(pools, missing_splits):
        pool_size = np.count_nonzero(is_in_pool & is_source_training)
        if TEST in missing_splits:
            target_count = round(0.15 * pool_size)
        else:
            target_count = min(MAX_VALIDATION_IMAGES - int(np.sum(assignment == split)), round(pool_size / 10))
        is_candidate = is_in_pool & is_eligible
        # Where few images are new to the model, the splits share them.
        available_count = np.count_nonzero(is_candidate & (assignment == TRAIN)) / (2 if split == TEST else 1)
        _hold_out_images(splits, split, min(target_count, round(available_count)), groups, is_candidate)
    return splits


def _restore_held_out_images(
    assignment: np.ndarray, inherited: np.ndarray, groups: np.ndarray, is_eligible: np.ndarray
) -> None:
    """Move training images of `assignment` to their `inherited` split, if it is empty, and their groups with them.

    An inherited image whose group is not eligible is neither held out nor trained on.
    """
    for split in [split for split in (TEST, VALIDATION) if split not in assignment]:
        is_inherited = (inherited == split) & (assignment == TRAIN)
        is_group_member = np.isin(groups, groups[is_inherited]) & (assignment == TRAIN) & is_eligible
        assignment[is_inherited] = UNUSED
        assignment[is_group_member] = split


def assign_folds(dataset: Dataset, indices: np.ndarray, fold_count: int) -> np.ndarray:
    """Return the fold of each of `indices`. Without groups, each class's fold sizes differ by at most one."""
    groups = _get_fold_groups(dataset)[indices]
    labels = dataset.labels[indices]
    group_indices, group_classes, group_sizes = _summarize_groups(groups, labels)
    group_counts = np.bincount(np.unique(np.column_stack([labels, groups]), axis=0)[:, 0])
    single_group_classes = np.flatnonzero((group_counts == 1) & (np.bincount(labels) > 1))
    if dataset.rules != LEGACY_RULES and len(single_group_classes):
        raise ToolkitError(_describe_grouped_classes(dataset, single_group_classes, "no image to hold out"))
    if len(group_sizes) < fold_count:
        raise ToolkitError(f"{dataset.name} has only {len(group_sizes)} separable images or groups. Lower --folds.")
    order = _shuffle_stratified(group_classes, group_sizes)[0]
    order = order[np.lexsort((-group_sizes[order], group_classes[order]))]
    group_folds = np.zeros(len(group_sizes), int)
    fold_sizes = [0] * fold_count
    class_fold_sizes: dict[int, list[int]] = {}
    for group_index in order.tolist():
        class_counts = class_fold_sizes.setdefault(group_classes[group_index], [0] * fold_count)
        fold = min(range(fold_count), key=lambda fold: (class_counts[fold], fold_sizes[fold]))
        group_folds[group_index] = fold
        class_counts[fold] += int(group_sizes[group_index])
        fold_sizes[fold] += int(group_sizes[group_index])
    return group_folds[group_indices]
