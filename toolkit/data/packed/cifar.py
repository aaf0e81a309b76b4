"""The pickled batches of CIFAR-10 and CIFAR-100, loaded without calling anything that they name."""

import math
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.data.dataset import TRAIN
from toolkit.data.packed.rows import PackedFile, PackedFormat, PackedRow
from toolkit.data.read_errors import translate_read_errors
from toolkit.errors import ToolkitError

BATCH_NAME = re.compile(r"((train_)?data_batch(_\d+)?|(train|val|test)(_batch(_\d+)?|_data)?)(\.(pkl|pickle|p))?")
META_NAMES = ("batches.meta", "meta")
LABEL_COLUMNS = ("label", "fine_label", "coarse_label")  # the first that a batch has is the default
KIND = "a CIFAR batch"


class _RecordedCall:
    """Replaces a callable that a pickle names, and only stores its arguments and its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocols 0 to 2
            return lambda text, _: text.encode("latin-1")
        if module.partition(".")[0] == "numpy" and name in (
            "ndarray",
            "dtype",
            "_reconstruct",
            "_frombuffer",
            "scalar",
        ):
            return _RecordedCall
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading that could run code")


def _decode_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _build_array(call: _RecordedCall) -> np.ndarray:
    """Return the array or scalar that NumPy pickled as `call`."""
    if call.state:
        _, shape, dtype, is_fortran_order, content = call.state
    elif len(call.arguments) == 2:
        (dtype, content), shape, is_fortran_order = call.arguments, (), False
    else:
        content, dtype, shape, order = call.arguments[:4]
        is_fortran_order = order == "F"
    values = np.frombuffer(content, np.dtype(_decode_text(dtype.state[1]) + _decode_text(dtype.arguments[0])))
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def _load_dictionary(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        values = _DataUnpickler(stream, encoding="bytes").load()
    if not isinstance(values, dict):
        raise ValueError("it is not a dictionary")
    return {_decode_text(key): value for key, value in values.items()}


def select_files(files: Sequence[PackedFile]) -> list[PackedFile]:
    batches = [file for file in files if BATCH_NAME.fullmatch(file.path.name)]
    meta_paths = {file.path.with_name(name) for file in batches for name in META_NAMES}
    return batches + [PackedFile(path, Path()) for path in sorted(meta_paths) if path.is_file()]


def read_rows(files: Sequence[PackedFile]) -> Iterator[PackedRow]:
    class_names: dict[str, list[str]] = {}
    for path in (file.path for file in files if file.path.name in META_NAMES):
        with translate_read_errors(path, KIND):
            meta = _load_dictionary(path)
            class_names |= {
                column: list(map(_decode_text, meta.get(f"{column}_names", ()))) for column in LABEL_COLUMNS
            }
    for file_index, file in enumerate(files):
        if file.path.name not in META_NAMES:
            images, labels = _read_batch(file.path, class_names)
            split = file.split or TRAIN
            for row_index, pixels in enumerate(images):
                cells = {column: values[row_index] for column, values in labels.items()}
                fraction = (file_index + row_index / len(images)) / len(files)
                yield PackedRow(pixels, cells, split, fraction, label_column=next(iter(labels), None))


def _read_batch(path: Path, class_names: dict[str, list[str]]) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Return [count, height, width, 3] images, and the labels by column."""
    with translate_read_errors(path, KIND):
        batch = _load_dictionary(path)
        if not isinstance(batch.get("data"), _RecordedCall):
            raise ValueError("it has no array named data")
        rows = _build_array(batch["data"])
        if rows.ndim != 2 or rows.dtype.kind not in "uif" or 3 * math.isqrt(rows.shape[1] // 3) ** 2 != rows.shape[1]:
            raise ValueError(f"its data is {rows.dtype} {list(rows.shape)}, not rows of three square color planes")
        side = math.isqrt(rows.shape[1] // 3)
        labels = {}
        for column in LABEL_COLUMNS:
            if (values := batch.get(f"{column}s")) is None:
                continue
            values = _build_array(values).ravel() if isinstance(values, _RecordedCall) else values
            indices = [int(_build_array(value) if isinstance(value, _RecordedCall) else value) for value in values]
            names = class_names.get(column)
            if len(indices) != len(rows):
                raise ToolkitError(f"{path} has {len(rows):,} images, but {len(indices):,} labels.")
            if names and not all(0 <= index < len(names) for index in indices):
                raise ToolkitError(f"{path} has a label outside 0..{len(names) - 1}, the range of its class names.")
            labels[column] = [names[index] if names else str(index) for index in indices]
        return rows.reshape(len(rows), 3, side, side).transpose(0, 2, 3, 1), labels


FORMAT = PackedFormat("CIFAR batches", select_files, read_rows)
