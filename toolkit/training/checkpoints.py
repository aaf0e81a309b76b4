"""Checkpoints: one dictionary of tensors in a safetensors file, with a checksum."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from toolkit import files
from toolkit.errors import ToolkitError
from toolkit.models.weights import read_tensors, serialize_tensors
from toolkit.records.runs import EpochRecord, Run

INITIAL_PREFIX = "start."  # before the first step, a checkpoint holds only the initial weights, under this prefix
CHECKSUM_KEY = "checksum"  # the entry with the SHA-256 of the other entries, serialized
HEADER_LENGTH_BYTES = 8
CHECKPOINT_SECONDS = 120  # the longest interval between two checkpoints


class CheckpointWriter:
    """Writes a run's checkpoint and history in a background thread while training continues."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._executor:
            self._wait_for_write()

    def save(self, state: Mapping[str, Tensor], history: Sequence[EpochRecord]) -> None:
        """Returns as soon as `state` is copied. Raises the previous write's error, if it failed."""
        content = serialize_tensors(state)
        self._wait_for_write()
        self._pending_write = self._executor.submit(self._write, content, tuple(history))

    def _write(self, content: bytes, history: Sequence[EpochRecord]) -> None:
        _write_with_checksum(self.run.checkpoint_path, content)
        self.run.write_history(history)

    def _wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()


def write_checkpoint(path: Path, state: Mapping[str, Tensor]) -> None:
    _write_with_checksum(path, serialize_tensors(state))


def write_initial_checkpoint(path: Path, weights: Mapping[str, Tensor]) -> None:
    if weights:
        write_checkpoint(path, add_prefix(INITIAL_PREFIX, weights))


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    if not path.exists():
        return {}
    state = read_tensors(path)
    checksum = state.pop(CHECKSUM_KEY, torch.empty(0))
    if checksum.tolist() != list(hashlib.sha256(serialize_tensors(state)).digest()):
        raise ToolkitError(f"{path} is damaged. Restore it from a copy, or train again.")
    return state


def _write_with_checksum(path: Path, content: bytes) -> None:
    """Append the checksum entry to safetensors `content`, which is a header's length, that JSON header, and data."""
    data_start = HEADER_LENGTH_BYTES + int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
    data = memoryview(content)[data_start:]
    digest = hashlib.sha256(content).digest()
    entries = json.loads(content[HEADER_LENGTH_BYTES:data_start])
    entries[CHECKSUM_KEY] = {
        "dtype": "U8",
        "shape": [len(digest)],
        "data_offsets": [len(data), len(data) + len(digest)],
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # keeps the data aligned
    with files.open_atomic_writer(path) as stream:
        stream.writelines([len(header).to_bytes(HEADER_LENGTH_BYTES, "little"), header, data, digest])


def add_prefix(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: value for name, value in state.items()}


def select_prefixed(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
