"""A frozen network's features of a data set's images, each computed once, for resuming and for the folds of a study."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toolkit.evaluation.images import ImageSet
from toolkit.progress import ProgressCallback, ProgressUpdate
from toolkit.records.sizes import Size, format_size
from toolkit.training.checkpoints import CHECKPOINT_SECONDS, read_checkpoint, write_checkpoint
from toolkit.training.options import ExecutionContext

# Images per process between two progress updates.
CPU_CHUNK_LENGTH = 64
GPU_CHUNK_LENGTH = 1024


class FeatureCache:
    """Serves one network and one data set. With `path`, it starts from that file, which rank 0 keeps up to date."""

    def __init__(self, context: ExecutionContext, progress: ProgressCallback, path: Path | None = None) -> None:
        self.processes = context.processes
        self.progress = progress
        self.path = path
        self._chunk_length = self.processes.size * (
            GPU_CHUNK_LENGTH if context.device.type == "cuda" else CPU_CHUNK_LENGTH
        )
        self._rows: dict[str, dict[int, np.ndarray]] = {}  # by size, then by data set index
        state = self.processes.run_on_rank_zero(lambda: read_checkpoint(path)) if path else {}
        for key in {name.partition(".")[0] for name in state}:
            self._rows[key] = dict(zip(state[f"{key}.indices"].tolist(), state[f"{key}.features"].numpy(), strict=True))

    def get_features(
        self, images: ImageSet, size: Size, extract_features: Callable[[ImageSet, Size], np.ndarray]
    ) -> Tensor:
        """[images, features]. `extract_features` is called for the images that are not cached at `size`."""
        rows = self._rows.setdefault(format_size(size), {})
        missing_images = images[~np.isin(images.indices, list(rows))]
        task = f"Computing the features of {len(images):,} images at size {format_size(size)}"
        last_save_time = time.monotonic()
        for start in range(0, len(missing_images), self._chunk_length):
            chunk = missing_images[start : start + self._chunk_length]
            rows.update(zip(chunk.indices.tolist(), extract_features(chunk, size), strict=True))
            remaining_count = len(missing_images) - start - len(chunk)
            if not remaining_count or time.monotonic() - last_save_time > CHECKPOINT_SECONDS:
                self._save()
                last_save_time = time.monotonic()
            self.progress(ProgressUpdate(task, len(images) - remaining_count, len(images)))
        return torch.from_numpy(np.stack([rows[index] for index in images.indices.tolist()]))

    def _save(self) -> None:
        if not self.path or not self.processes.is_rank_zero:
            return
        state = {}
        for key, rows in self._rows.items():
            state[f"{key}.indices"] = torch.tensor(list(rows))
            state[f"{key}.features"] = torch.from_numpy(np.stack(list(rows.values())))
        write_checkpoint(self.path, state)
