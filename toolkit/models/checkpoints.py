"""Loading a state dict from a third-party training checkpoint, without executing code from the file."""

import argparse
import pickle
import types
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError, format_truncated_list, summarize_error
from toolkit.models.weights import read_tensors
from toolkit.progress import LogMessage, ProgressCallback

# In order of precedence, for a checkpoint that has several state dicts.
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "state_dict_ema", "model_ema", "ema")
WRAPPER_ATTRIBUTES = frozenset({"module", "_orig_mod"})  # of DistributedDataParallel and torch.compile
StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: StateDict
    key: str | None = None  # the checkpoint entry that holds `state`
    other_keys: tuple[str, ...] = ()  # the other entries that hold a state dict

    def count_missing_keys(self, module: nn.Module) -> int:
        """Return the number of keys of `module` that `state` does not have under any prefix."""
        return sum(self._find_tensor(key) is None for key in module.state_dict())

    def count_outputs(self, module: nn.Module) -> int | None:
        """Return the length in `state` of the last weight matrix of `module`, or None if `state` lacks it."""
        last_weight_key = [key for key, tensor in module.state_dict().items() if tensor.ndim > 1][-1]
        return None if (tensor := self._find_tensor(last_weight_key)) is None else len(tensor)

    def _find_tensor(self, key: str) -> Tensor | None:
        return self._tensors_by_suffix.get(_strip_wrappers(key))

    @cached_property
    def _tensors_by_suffix(self) -> StateDict:
        """Map each key, without any number of its leading parts, to its tensor. The shortest key takes precedence."""
        split_keys = {key: _strip_wrappers(key).split(".") for key in sorted(self.state, key=len, reverse=True)}
        return {
            ".".join(parts[depth:]): self.state[key] for key, parts in split_keys.items() for depth in range(len(parts))
        }

    def load_into(self, module: nn.Module, arch: str, progress: ProgressCallback) -> None:
        """Load `state` into `module`. Raises ToolkitError for a missing or unexpected key, or a shape mismatch."""
        error_prefix = f"{self.path} does not fit {arch}"
        module_keys = {_strip_wrappers(key): key for key in module.state_dict()}
        state = {_strip_wrappers(key): tensor for key, tensor in self.state.items()}
        prefix = _find_key_prefix(state, set(module_keys), error_prefix)
        # A Lightning module also saves its loss and metrics. A matrix outside `prefix` is a layer that affects outputs.
        extra_keys = [key for key, tensor in state.items() if not key.startswith(prefix) and tensor.squeeze().ndim > 1]
        network_state = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        renamed_state = {module_keys.get(key, key): tensor for key, tensor in network_state.items()}
        try:
            result = module.load_state_dict(renamed_state, strict=False)
        except RuntimeError as error:
            raise ToolkitError(f"{error_prefix}: {str(error).splitlines()[-1].strip()}") from error
        mismatches = {"missing": result.missing_keys, "unexpected": result.unexpected_keys + extra_keys}
        if details := "; ".join(
            f"{kind} {format_truncated_list(keys, 3)}" for kind, keys in mismatches.items() if keys
        ):
            raise ToolkitError(f"{error_prefix}: {details}")
        if location := " and ".join(filter(None, (self.key, prefix.rstrip(".")))):
            suffix = f"; it also holds {format_truncated_list(self.other_keys)}" if self.other_keys else ""
            progress(LogMessage(f"Loaded the weights under {location} in {self.path.name}{suffix}."))


def read_checkpoint(path: Path) -> Checkpoint:
    content = read_tensors(path) if path.suffix.lower() == ".safetensors" else _load_pickle(path)
    if _is_state_dict(content):
        return Checkpoint(path, dict(content))
    keys = [key for key, value in content.items() if _is_state_dict(value)] if isinstance(content, Mapping) else []
    key = next((key for key in STATE_DICT_KEYS if key in keys), keys[0] if len(keys) == 1 else None)
    if key is None:
        reason = f"holds weights under {format_truncated_list(keys)}" if keys else "does not hold a state dict"
        raise ToolkitError(f"{path} {reason}. Save model.state_dict() alone.")
    other_keys = tuple(str(other_key) for other_key in keys if other_key != key)
    return Checkpoint(path, dict(content[key]), str(key), other_keys)


def _is_state_dict(value: object) -> bool:
    items = value.items() if isinstance(value, Mapping) else ()
    return bool(items) and all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in items)


def _load_pickle(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_list_safe_globals()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ToolkitError(
            f"{path} is damaged, or holds Python objects that could run code. Save model.state_dict() instead."
        ) from error
    except Exception as error:
        raise ToolkitError(f"Cannot read weights from {path}: {summarize_error(error)}") from error


def _list_safe_globals() -> list[Any]:
    """Return the globals that unpickle training options, paths and NumPy 1 or 2 numbers. None of them runs code."""
    constructors: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    aliases = [
        (constructor, f"numpy.{package}.multiarray.{constructor.__name__}")
        for constructor in constructors
        for package in ("core", "_core")
    ]
    dtype_classes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"}
    # A concrete path of another platform cannot be instantiated. Python 3.13 defines paths in `pathlib._local`.
    aliases += [
        (path_class, f"{module}.{name}")
        for path_class in (PurePosixPath, PureWindowsPath)
        for name in (path_class.__name__, path_class.__name__.removeprefix("Pure"))
        for module in ("pathlib", "pathlib._local")
    ]
    return [argparse.Namespace, types.SimpleNamespace, np.dtype, np.ndarray, *aliases, *dtype_classes]


def _strip_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_ATTRIBUTES)


def _find_key_prefix(state: StateDict, expected_keys: set[str], error_prefix: str) -> str:
    """Return the prefix, such as `model.`, under which `state` has the most of `expected_keys`."""
    match_counts = defaultdict[str, int](int)
    for key in state:
        parts = key.split(".")
        for depth in range(len(parts)):
            prefix = "".join(f"{part}." for part in parts[:depth])
            match_counts[prefix] += key.removeprefix(prefix) in expected_keys
    max_count = max(match_counts.values())
    best_prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    if "" in best_prefixes:
        return ""
    if len(best_prefixes) > 1 and max_count == len(expected_keys):
        raise ToolkitError(
            f"{error_prefix}: it holds the network more than once, "
            f"under {format_truncated_list(best_prefixes)}. Save just one."
        )
    return best_prefixes[0]
