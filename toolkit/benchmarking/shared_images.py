"""Scoring several models on the same images: those that none was trained on, in the classes that all of them know."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from toolkit.benchmarking.target import MIN_SHARED_CLASSES, BenchTarget, create_labelled_target, is_recorded_dataset
from toolkit.data.dataset import Dataset
from toolkit.data.leakage import load_seen_images
from toolkit.data.splits import sample_stratified
from toolkit.errors import ToolkitError
from toolkit.records.data_sources import SplitName
from toolkit.records.runs import Run, find_run_by_weights
from toolkit.runtime.model import Model


def find_updated_run(model: Run | Model, candidates: Sequence[Run]) -> Run | None:
    """Return the newest of `candidates` that descends from `model`, and has other data with classes of `model`.

    Descent is read from the training images that a run inherits, so renamed or deleted runs do not hide it.
    """
    if not candidates:
        return None
    run = (
        model
        if isinstance(model, Run)
        else model.card and find_run_by_weights(model.card.weights_sha256, model.path.parent)
    )
    if not run:
        return None
    record = run.record
    descendants = [
        other
        for other in candidates
        if other.record.parent
        and other.record.created > record.created
        and other.record.data.source
        and other.record.data.fingerprint != record.data.fingerprint
        and len(set(other.record.classes) & set(record.classes)) >= MIN_SHARED_CLASSES
        and load_seen_images(other).includes_sketch(record.data.sketch)
    ]
    return max(descendants, key=lambda other: other.record.created, default=None)


def create_shared_targets(
    models: Sequence[Model], datasets: Sequence[Dataset], limit: int | None, split: SplitName
) -> list[BenchTarget | ToolkitError]:
    """Return a target or an error for each of `models`. The targets have the same images, up to `limit` of `split`.

    `datasets` are one data set, as opened for each model. The models that recorded a split of it select the images.
    """
    is_recorded = list(map(is_recorded_dataset, models, datasets))
    all_classes = {name for model in models for name in model.classes or ()}
    targets: dict[int, BenchTarget] = {}
    errors: dict[int, ToolkitError] = {}
    reference = None
    for index in sorted(range(len(models)), key=lambda index: not is_recorded[index]):
        try:
            targets[index] = create_labelled_target(
                models[index], datasets[index], split=split, reference=reference, other_classes=all_classes
            )
        except ToolkitError as error:
            errors[index] = error
        else:
            reference = reference or (targets[index] if is_recorded[index] else None)
    if targets:
        has_borrowed_split = reference is not None and not all(is_recorded[index] for index in targets)
        try:
            targets = dict(
                zip(targets, _intersect_targets([*targets.values()], limit, has_borrowed_split), strict=True)
            )
        except ToolkitError as error:
            errors |= dict.fromkeys(targets, error)
    return [errors[index] if index in errors else targets[index] for index in range(len(models))]


def _intersect_targets(
    targets: Sequence[BenchTarget], limit: int | None, has_borrowed_split: bool
) -> list[BenchTarget]:
    """Restrict `targets` to their common images, and set aside those of the classes that another model lacks."""
    dataset = targets[0].dataset
    names = list(dict.fromkeys(target.model.name for target in targets))
    common_indices = reduce(np.intersect1d, (target.images.indices for target in targets))
    if not len(common_indices):
        raise ToolkitError(
            f"{' and '.join(names)} hold out no image of {dataset.name} in common. Give new images with --dataset."
        )
    is_restricted = has_borrowed_split or any(len(target.images) > len(common_indices) for target in targets)
    unshared_labels = [dataset.classes.index(name) for target in targets for name in target.unknown_classes]
    shared_targets = []
    for target in targets:
        images = target.images
        new_class_indices = images.indices[np.isin(dataset.labels[images.indices], unshared_labels)]
        shared_targets.append(
            replace(
                target,
                images=replace(images, indices=sample_stratified(common_indices, dataset.labels, limit)),
                new_class_indices=sample_stratified(new_class_indices, dataset.labels, limit),
                shared_with=tuple(name for name in names if is_restricted and name != target.model.name),
            )
        )
    return shared_targets
