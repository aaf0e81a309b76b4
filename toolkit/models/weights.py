"""Weights and checkpoints on disk, as safetensors."""

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from toolkit import files
from toolkit.errors import ToolkitError, summarize_error
from toolkit.models.sources import build_network
from toolkit.records.networks import NetworkSpec
from toolkit.records.runs import Run, find_run


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    contiguous_tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    return safetensors.torch.save(contiguous_tensors)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(files.read_bytes(path))
    except SafetensorError as error:
        raise ToolkitError(f"{path} is damaged ({summarize_error(error)}). Restore it from a copy.") from error


def load_model(run: str | os.PathLike[str] | Run, module: str | None = None) -> nn.Module:
    """A finished run's network on the CPU, in eval mode: NCHW images in 0..1 in, logits out.

    `run` is a run, its name or its directory. If the run was trained from your own `package.module:factory`, name that
    again as `module`: code that only run.json names is never imported. Raises ToolkitError if the run is missing,
    unfinished or damaged. Nothing is downloaded.

        network = toolkit.load_model("residual25-sample")
    """
    finished_run = (run if isinstance(run, Run) else find_run(run)).require_finished()
    finished_run.require_intact_weights()
    source = finished_run.record.network
    # The meta device keeps run.json from sizing an allocation. External networks need real non-persistent buffers.
    with torch.device("meta" if isinstance(source, NetworkSpec) else "cpu"), torch.random.fork_rng([]):
        network = build_network(source, [module] if module else [])
    try:
        network.load_state_dict(read_tensors(finished_run.weights_path), assign=True)
    except RuntimeError as error:
        raise ToolkitError(
            f"{finished_run.weights_path} does not fit {module or 'the network in run.json'}. Restore the run."
        ) from error
    return network.eval()
