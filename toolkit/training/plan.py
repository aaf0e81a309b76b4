"""From the training options and the data set to each run's record and initial weights."""

import platform
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from toolkit import __version__, files
from toolkit.data.dataset import TEST, TRAIN, Dataset
from toolkit.data.leakage import SeenImages, create_unseen_splits, load_inherited_images
from toolkit.data.named_datasets import NAMED_DATASETS
from toolkit.data.provenance import create_data_record
from toolkit.data.sources import fit_pixel_range, open_dataset
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.models.architectures import (
    ACCURATE_BACKBONE,
    DEFAULT_PHOTO_ARCH,
    DEFAULT_SMALL_IMAGE_ARCH,
    get_architecture,
)
from toolkit.models.loading import get_pretrained_info
from toolkit.progress import LogMessage, ProgressCallback, ignore_progress
from toolkit.records.machine import require_memory
from toolkit.records.networks import ModelSource, NetworkSpec
from toolkit.records.preprocessing import DEFAULT_MAX_DECODE_SIDE, SQUARE_ASPECT_RATIOS, PreprocessingConfig
from toolkit.records.recipes import Recipe
from toolkit.records.runs import Run, RunRecord
from toolkit.records.sizes import compute_area, format_size
from toolkit.training.configuration import configure_built_in_network, configure_external_network
from toolkit.training.devices import describe_device
from toolkit.training.distributed import ProcessGroup
from toolkit.training.options import ExecutionContext, TrainOptions


@dataclass(frozen=True)
class TrainingPlan:
    """All that a run needs before its first step."""

    record: RunRecord
    initial_weights: dict[str, Tensor]  # by state dict key; the recipe initializes the others


def get_max_decode_side(options: TrainOptions) -> int:
    """The longer side to decode images to: enough for every size that will be trained at."""
    preparation = PreprocessingConfig(
        3, cap=DEFAULT_MAX_DECODE_SIDE, aspects=SQUARE_ASPECT_RATIOS
    )  # the aspect ratio that needs the most pixels
    max_sides = [DEFAULT_MAX_DECODE_SIDE, options.init.record.preparation.cap or 0 if options.init else 0]
    for network in options.networks or [None]:
        training_shape = get_pretrained_info(network).training_shape if isinstance(network, str) else None
        max_sides += [
            preparation.get_max_decode_side(size) or 0 for size in options.sizes or filter(None, [training_shape])
        ]
    return max(max_sides)


def open_training_dataset(options: TrainOptions, progress: ProgressCallback) -> Dataset:
    """Open the data with the parent run's pixel range if that suits it, and otherwise with its own."""
    dataset = open_dataset(options.dataset, get_max_decode_side(options), progress, pixel_range=None)
    parent_range = options.init.record.preparation.pixel_range if options.init else None
    dataset = fit_pixel_range(dataset, progress, parent_range)
    if options.init and dataset.images.pixel_range != parent_range:
        progress(LogMessage(f"The pixel range of {options.init.name} does not suit {dataset.name}, and is replaced."))
    return dataset


def create_training_splits(
    options: TrainOptions, dataset: Dataset, progress: ProgressCallback
) -> tuple[Splits, SeenImages]:
    """The splits to train with, and every image that the runs will then have trained on or held out."""
    parent = options.init
    is_classic = options.recipe == "classic"
    seen = load_inherited_images(parent, dataset, progress) if parent else SeenImages()
    uses_published_split = is_classic and dataset.source in ("sample", *NAMED_DATASETS)
    splits = create_unseen_splits(
        dataset,
        parent.record.data if parent else None,
        seen,
        progress,
        validate=not is_classic,
        keep_duplicates=uses_published_split,
    )
    splits = replace(splits, limit=options.limit)
    return splits, seen.merge_training_images(splits).merge_held_out_images(splits)


def create_training_plans(
    options: TrainOptions, splits: Splits, context: ExecutionContext, progress: ProgressCallback = ignore_progress
) -> list[TrainingPlan]:
    """A plan for each network. Published weights are fetched now, so that training never needs the network."""
    _validate_splits(splits, options.init is not None)
    dataset = splits.dataset
    data = create_data_record(splits)
    created = files.get_utc_timestamp()
    plans = []
    for network in options.networks or [_choose_default_network(options, dataset, progress)]:
        if options.init:
            _require_parent_network(network, options.init)
        if isinstance(network, NetworkSpec):
            configuration = configure_built_in_network(network, options, splits)
        else:
            configuration = configure_external_network(network, options, splits, context, progress)
        recipe = _apply_options(configuration.recipe, options)
        if not recipe.epochs and (options.batch_size or options.lr or options.flip):
            progress(
                LogMessage("--batch-size, --lr and --flip apply only to fine-tuning. To fine-tune, give --epochs.")
            )
        # Without training steps, no activations are kept for a backward pass.
        batch_size = min(recipe.batch_size, data.train) if recipe.epochs else 1
        largest_size = configuration.sizes[-1]
        activation_count = (
            batch_size * compute_area(largest_size) * configuration.values_per_pixel
            if context.device.type == "cpu"
            else 0
        )
        description = (
            f"Training {configuration.network.arch} on {batch_size} images of size {format_size(largest_size)}"
        )
        require_memory(int(4 * (activation_count + 5 * configuration.parameter_count)), description)
        record = RunRecord(
            state="training",
            origin="train",
            created=created,
            network=configuration.network,
            classes=dataset.classes,
            data=data,
            recipe=recipe,
            preparation=replace(configuration.preparation, pixel_range=data.pixel_range),
            sizes=configuration.sizes,
            main_size=configuration.main_size,
            seed=options.seed,
            device=describe_device(context.device, recipe.mixed_precision),
            versions=get_library_versions(),
            threads=torch.get_num_threads(),
            processes=context.processes.size,
            parent=options.init.name if options.init else None,
        )
        plans.append(TrainingPlan(record, configuration.initial_weights))
    return plans


def require_same_data(dataset: Dataset, processes: ProcessGroup) -> None:
    """Every rank reads its own copy of the data, and they must agree on each image, label and class name."""
    identities = processes.all_gather((dataset.fingerprint, dataset.classes))
    if differing_ranks := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise ToolkitError(
            f"The data of rank {format_truncated_list(differing_ranks)} "
            "differs from rank 0's in its images, labels or class names. "
            f"Give every process the same copy of {dataset.name}."
        )


def _choose_default_network(options: TrainOptions, dataset: Dataset, progress: ProgressCallback) -> ModelSource | str:
    if options.init:
        return options.init.record.network
    if options.preset == "accurate":
        progress(LogMessage(f"No --arch was given, so the network is {ACCURATE_BACKBONE}, the accurate preset's."))
        return ACCURATE_BACKBONE
    if options.weights or options.normalization or (dataset.is_photos and options.recipe != "classic"):
        progress(LogMessage(f"No --arch was given, so the network is {DEFAULT_PHOTO_ARCH}, the default for photos."))
        return DEFAULT_PHOTO_ARCH
    progress(
        LogMessage(
            f"No --arch was given, so the network is the built-in {DEFAULT_SMALL_IMAGE_ARCH}. It needs no download."
        )
    )
    return get_architecture(DEFAULT_SMALL_IMAGE_ARCH)


def _require_parent_network(network: ModelSource | str, parent: Run) -> None:
    parent_network = parent.record.network
    if isinstance(network, NetworkSpec):
        network = msgspec.structs.replace(network, channels=parent_network.channels, outputs=parent_network.outputs)
    if network not in (parent_network, parent_network.arch):
        raise ToolkitError(f"{parent.name} is another network ({parent_network.arch}). With --init, leave --arch out.")


def get_library_versions() -> dict[str, str]:
    libraries = {"toolkit": __version__, "torch": str(torch.__version__), "numpy": np.__version__}
    return libraries | {"python": platform.python_version()}


def _validate_splits(splits: Splits, has_parent: bool) -> None:
    dataset, train_indices = splits.dataset, splits.get_indices(TRAIN)
    if not len(train_indices):
        raise ToolkitError(f"{dataset.name} has no training images. Add a train split.")
    if len(np.unique(splits.labels[train_indices])) < 2:
        remedy = "Raise --limit." if splits.limit == 1 else "Add another class."
        raise ToolkitError(f"{dataset.name} has training images of one class only. {remedy}")
    untrained_labels = np.setdiff1d(dataset.labels, dataset.labels[dataset.source_splits == TRAIN])
    if untrained_classes := [dataset.classes[label] for label in untrained_labels]:
        raise ToolkitError(
            f"{dataset.name} has classes with no training images: {format_truncated_list(untrained_classes)}. "
            "Spell each class alike in every split, or add or remove those images."
        )
    if not len(splits.get_indices(TEST)):
        kind = "images that the parent run has not trained on" if has_parent else "distinct images or groups"
        raise ToolkitError(f"{dataset.name} has too few {kind} to hold any out for testing. Add more.")


def _apply_options(recipe: Recipe, options: TrainOptions) -> Recipe:
    lr = options.lr or recipe.lr
    return replace(
        recipe,
        epochs=options.epochs or recipe.epochs,
        batch_size=options.batch_size or recipe.batch_size,
        lr=lr,
        adam_lr=recipe.adam_lr * lr / recipe.lr,
    )
