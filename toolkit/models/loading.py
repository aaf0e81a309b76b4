"""Building an external network with pretrained weights, a checkpoint's weights, or random weights."""

from pathlib import Path
from typing import Literal

import torch
from torch import nn

from toolkit.errors import ToolkitError, summarize_error
from toolkit.models.checkpoints import Checkpoint, read_checkpoint
from toolkit.models.fusion import fuse_module
from toolkit.models.sources import resolve_library
from toolkit.progress import LogMessage, ProgressCallback, ignore_progress
from toolkit.records.networks import HubSource, PretrainedInfo, get_short_name, parse_architecture_name

WeightsSource = Path | Literal["published", "random"]


def build_module(
    arch: str,
    weights: WeightsSource,
    output_count: int | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    for_training: bool = False,
) -> nn.Module:
    """Build the network `arch` with `weights`. `output_count` applies only to random weights.

    A checkpoint that was saved after fusion gives the fused network, or raises ToolkitError if `for_training`.
    """
    library, name = resolve_library(arch)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if weights == "published":
            return _load_pretrained_module(arch, progress)
        if weights == "random":
            return library.create_module(name, output_count, False)
        checkpoint = read_checkpoint(Path(weights))
        module = library.create_module(name, library.count_outputs(name, checkpoint.state), False)
        if (fused := _build_fused_module(arch, module, checkpoint)) is not None:
            if for_training:
                raise ToolkitError(
                    f"{weights} holds {arch} after fusion for inference, which removed its training branches. "
                    "Train from the unfused checkpoint, or export this one with: toolkit export --module"
                )
            module = fused
    checkpoint.load_into(module, arch, progress)
    return module


def _build_fused_module(arch: str, unfused: nn.Module, checkpoint: Checkpoint) -> nn.Module | None:
    """Return the fused network `arch` if it fits `checkpoint` better than `unfused` does, or else None."""
    missing_count = checkpoint.count_missing_keys(unfused)
    if not missing_count or fuse_module(unfused) is None:
        return None
    # Fusion may rename the head, so the library cannot read the number of outputs from the checkpoint.
    library, name = resolve_library(arch)
    template = fuse_module(library.create_module(name, None, False))
    if template is None or checkpoint.count_missing_keys(template) >= missing_count:
        return None
    return fuse_module(library.create_module(name, checkpoint.count_outputs(template), False))


def build_trainable_module(
    arch: str, weights: WeightsSource, output_count: int, progress: ProgressCallback = ignore_progress
) -> nn.Module:
    """As `build_module`, but weights that have no head get a random one with `output_count` outputs."""
    library, name = resolve_library(arch)
    module = build_module(arch, weights, output_count, progress, for_training=True)
    if parse_architecture_name(arch)[0] == "timm" and library.count_outputs(name, module.state_dict()) == 0:
        backbone_state = module.state_dict()
        module = build_module(arch, "random", output_count)
        module.load_state_dict(module.state_dict() | backbone_state)
    return module


def get_pretrained_info(arch: str) -> PretrainedInfo:
    library, name = resolve_library(arch)
    return library.get_pretrained_info(name)


def get_hub_source(arch: str, weights: WeightsSource) -> HubSource | None:
    """Return the commit that `arch` took its configuration or its `weights` from. Call it after building `arch`."""
    hub = get_pretrained_info(arch).hub
    return hub if hub and (hub.config or weights == "published") else None


def _load_pretrained_module(arch: str, progress: ProgressCallback) -> nn.Module:
    library, name = resolve_library(arch)
    pretrained_info = library.get_pretrained_info(name)
    if pretrained_info.origin is None:
        raise ToolkitError(f"{arch} has no published weights. Give --weights FILE or --random-weights.")
    license_text = f"; licence {pretrained_info.licence}" if pretrained_info.licence else ""
    action = "Using the cached" if pretrained_info.cached else "Downloading the"
    progress(LogMessage(f"{action} weights of {get_short_name(arch)} from {pretrained_info.origin}{license_text}."))
    try:
        return library.create_module(name, None, True)
    except Exception as error:  # several libraries take part in a download, and each raises its own exceptions
        from toolkit.models.sources.hub import describe_denied_access

        repository = pretrained_info.hub_repository
        if repository and (message := describe_denied_access(error, repository)):
            raise ToolkitError(message) from error
        raise ToolkitError(
            f"Could not download the weights of {arch} ({summarize_error(error, 100)}).\n"
            f"Fetch them from {pretrained_info.origin} and give --weights FILE, or use --random-weights."
        ) from error
