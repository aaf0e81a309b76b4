"""`bench --ood-dataset`: how well a file's `ood_score` separates images of no known class from the scored ones."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit.benchmarking.target import BenchTarget
from toolkit.data.cache import load_cached_images
from toolkit.data.directories import find_images
from toolkit.data.store import ImageStore
from toolkit.errors import ToolkitError
from toolkit.evaluation.extra_outputs import compute_extra_outputs
from toolkit.evaluation.ood import compute_auroc
from toolkit.progress import ProgressCallback
from toolkit.records.extra_outputs import OOD_SCORE, OOD_THRESHOLD
from toolkit.records.preprocessing import DEFAULT_MAX_DECODE_SIDE
from toolkit.records.sizes import Size
from toolkit.runtime.extra_outputs import require_extra_output
from toolkit.runtime.runner import Runner


def load_unknown_images(directory: Path, target: BenchTarget, progress: ProgressCallback) -> ImageStore:
    """Decode the images in `directory` for the model of `target`. Raises ToolkitError if it cannot be scored."""
    if not os.path.isdir(directory) or not (paths := find_images(str(directory), progress)):
        raise ToolkitError(f"--ood-dataset {directory} is not a directory, or contains no images.")
    require_extra_output(target.model, OOD_SCORE)
    if not target.has_labels:
        raise ToolkitError(f"--ood-dataset needs images of {target.model.name}'s classes too. Pass --dataset.")
    preparation = target.model.preparation
    max_decode_side = preparation.cap or DEFAULT_MAX_DECODE_SIDE
    return load_cached_images(directory, paths, max_decode_side, progress, preparation.pixel_range)


def score_unknown_images(target: BenchTarget, store: ImageStore, runner: Runner, size: Size) -> dict[str, float]:
    """Return the values of the `BenchRow` fields for unknown images, by name."""
    splits = replace(target.images.splits, dataset=replace(target.dataset, images=store))  # its labels are not read
    unknown_images = replace(target.images, splits=splits, indices=np.arange(len(store.index)))
    (known,), (unknown,) = (
        compute_extra_outputs(runner, images, [OOD_SCORE], size) for images in (target.images, unknown_images)
    )
    return {
        "ood_images": len(unknown),
        "ood_rejected": float(np.mean(unknown > OOD_THRESHOLD)),
        "ood_auroc": compute_auroc(known, unknown),
        "known_rejected": float(np.mean(known > OOD_THRESHOLD)),
    }
