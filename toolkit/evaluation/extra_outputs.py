"""Computes a file's extra outputs over an image set."""

from collections.abc import Sequence

import numpy as np

from toolkit.evaluation.images import ImageSet
from toolkit.records.sizes import Size
from toolkit.runtime.runner import Runner


def compute_extra_outputs(runner: Runner, images: ImageSet, names: Sequence[str], size: Size) -> list[np.ndarray]:
    """Return each of the outputs `names` with one row for each image. Their shapes must not depend on the image's."""

    def compute_records(batch: np.ndarray) -> np.ndarray:
        outputs = runner.compute_outputs(batch)
        dtype = [(name, outputs[name].dtype, outputs[name].shape[1:]) for name in names]
        return np.rec.fromarrays([outputs[name] for name in names], dtype)

    records = images.evaluate(compute_records, runner.model.preparation, size, runner.worker_count)
    return [np.ascontiguousarray(records[name]) for name in names]
