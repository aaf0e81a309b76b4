"""What the public functions share: the default model, the progress callback, and the caller's global state."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.api.validation import ModelName
from toolkit.errors import ToolkitError
from toolkit.progress import ProgressCallback, ignore_progress
from toolkit.records.runs import Run, find_latest_runs
from toolkit.records.tune_results import TuneResult


def resolve_model(model: object) -> ModelName:
    """Resolve None to the latest run, and a `TuneResult` to its run, if it has one, because a run records its data."""
    if model is None:
        runs = find_latest_runs()
        if len(runs) > 1:
            raise ToolkitError(f"The latest training made {len(runs)} runs. Name one, such as {runs[0].name}.")
        return runs[0]
    if not isinstance(model, str | os.PathLike | Run):
        raise ToolkitError(f"Expected a run, its name or an .onnx file, not a {type(model).__name__}.")
    return Path(model).parent if isinstance(model, TuneResult) and model.get_served()[1] else model


@contextmanager
def open_progress_reporter(progress: ProgressCallback | bool) -> Iterator[ProgressCallback]:
    """Yield a callback: a no-op for False, the terminal display for True, and otherwise `progress` itself."""
    if progress is True:
        with preserve_python_random_state():
            from toolkit.reporting.terminal import open_progress_display

        with open_progress_display() as display:
            yield display
    else:
        yield progress or ignore_progress


@contextmanager
def preserve_python_random_state() -> Iterator[None]:
    """Restore the state of `random` on exit. Some libraries, such as rich, draw from it when they are imported."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Enable gradients; on exit, restore torch's gradient mode and thread count, and every global random state."""
    with preserve_python_random_state():
        import numpy as np
        import torch

    thread_count = torch.get_num_threads()
    numpy_state = np.random.get_state()
    cuda_devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with preserve_python_random_state(), torch.random.fork_rng(cuda_devices), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(thread_count)
        np.random.set_state(numpy_state)
