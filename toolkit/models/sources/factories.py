"""`package.module:factory`: the user's own code, which is imported and run."""

import copy
import importlib
import os
import sys

from torch import Tensor, nn

from toolkit.errors import ToolkitError, summarize_error
from toolkit.records.networks import PretrainedInfo


def get_pretrained_info(name: str) -> PretrainedInfo:
    return PretrainedInfo()


def create_module(name: str, output_count: int | None, pretrained: bool) -> nn.Module:
    """Import and call the factory `name`. `output_count` and `pretrained` are ignored."""
    module_name, _, attribute = name.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        factory = getattr(importlib.import_module(module_name.removesuffix(".py")), attribute)
        module = copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise ToolkitError(f"Cannot build {name}: {type(error).__name__}: {summarize_error(error)}") from error
    if not isinstance(module, nn.Module):
        raise ToolkitError(f"{name} returned a {type(module).__name__}, not a torch.nn.Module.")
    return module


def count_outputs(name: str, state: dict[str, Tensor]) -> int | None:
    return None
