"""Directories of IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from toolkit.data.dataset import TEST, TRAIN, Dataset
from toolkit.data.directories import reject_broken_links
from toolkit.data.store import ImageStore
from toolkit.errors import ToolkitError, summarize_error
from toolkit.records.machine import require_memory

IDX_FILE_NAME = re.compile(r"(?:[^.].*[-_])?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
UINT8_MAGIC = b"\0\0\x08"
MAX_GZIP_RATIO = 1032


def read_idx(path: Path) -> np.ndarray:
    """Return the uint8 array in the plain or gzipped IDX file at `path`."""
    is_gzipped = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as stream:
            magic = stream.read(4)
            if magic[:3] != UINT8_MAGIC or not 1 <= magic[3] <= 4:
                raise ValueError("its magic number is not that of a uint8 IDX file")
            shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
            value_count = math.prod(shape)
            size_error = ValueError(f"its header declares {value_count:,} values, which does not match its size")
            if not 0 < value_count <= path.stat().st_size * (MAX_GZIP_RATIO if is_gzipped else 1):
                raise size_error
            require_memory(2 * value_count, f"Reading {path}", "Use a smaller data set.")
            data = stream.read(value_count + 1)
            if len(data) != value_count:
                raise size_error
    except (OSError, EOFError, zlib.error, struct.error, ValueError, IndexError) as error:
        raise ToolkitError(f"{path} is damaged: {summarize_error(error)}. Download it again.") from error
    return np.frombuffer(data, np.uint8).reshape(shape)


def write_idx(path: Path, values: np.ndarray) -> None:
    header = UINT8_MAGIC + struct.pack(f">B{values.ndim}I", values.ndim, *values.shape)
    data = header + values.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def _find_idx_files(directory: Path) -> dict[tuple[int, str], Path]:
    """Return the IDX files in `directory`, keyed by (split, "images" or "labels")."""
    idx_paths: dict[tuple[int, str], Path] = {}
    for path in sorted(directory.iterdir()):
        if (match := IDX_FILE_NAME.fullmatch(path.name)) and path.is_file():
            first_path = idx_paths.setdefault((TRAIN if match[1].lower() == "train" else TEST, match[2].lower()), path)
            if (
                first_path.name.replace(".", "-") != path.name.removesuffix(".gz").replace(".", "-")
                and first_path != path
            ):
                raise ToolkitError(
                    f"{directory} contains both {first_path.name} and {path.name}. Keep one data set in each directory."
                )
    return idx_paths


def find_idx_directory(directory: Path) -> Path | None:
    """Return `directory` or its only nested subdirectory, whichever contains IDX files, or None."""
    if _find_idx_files(directory):
        return directory
    children = [path for path in directory.iterdir() if path.name[0] not in "._"]
    return (
        find_idx_directory(children[0])
        if len(children) == 1 and children[0].is_dir() and not children[0].is_symlink()
        else None
    )


def read_idx_directory(directory: Path, name: str, source: str) -> Dataset:
    reject_broken_links(
        [str(path) for path in directory.iterdir() if IDX_FILE_NAME.fullmatch(path.name) or path.name == "classes.txt"]
    )
    idx_paths = _find_idx_files(directory)
    images, labels, source_splits = [], [], []
    for split in sorted({split for split, _ in idx_paths}):
        for kind, other_kind in (("images", "labels"), ("labels", "images")):
            if (split, kind) not in idx_paths:
                raise ToolkitError(
                    f"{idx_paths[split, other_kind]} has no {kind} file in its directory. Add that file."
                )
        pixels, split_labels = read_idx(idx_paths[split, "images"]), read_idx(idx_paths[split, "labels"])
        pixels = pixels[..., None] if pixels.ndim == 3 else pixels
        if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or split_labels.shape != pixels.shape[:1]:
            raise ToolkitError(
                f"{idx_paths[split, 'images']} has shape {pixels.shape} and its labels {split_labels.shape}. "
                "They must be grayscale or RGB images with one label each."
            )
        images.append(pixels.transpose(0, 3, 1, 2))
        labels.append(split_labels)
        source_splits.append(np.full(len(split_labels), split, np.uint8))
    if images[0].shape[1:] != images[-1].shape[1:]:
        raise ToolkitError(f"The training and test images in {directory} differ in size. Are they from one data set?")
    label_values, class_indices = np.unique(np.concatenate(labels), return_inverse=True)
    classes = tuple(map(str, label_values))
    classes_path = directory / "classes.txt"
    if classes_path.is_file():
        class_names = read_class_names(classes_path)
        if label_values[-1] >= len(class_names):
            raise ToolkitError(
                f"{classes_path} names {len(class_names)} classes, but there is a label {label_values[-1]}."
            )
        classes = tuple(class_names[value] for value in label_values)
    store = ImageStore.from_array(np.concatenate(images))
    return Dataset(
        name,
        source,
        classes,
        store,
        class_indices,
        np.concatenate(source_splits),
        has_numeric_labels=not classes_path.is_file(),
    )


def read_class_names(path: Path) -> tuple[str, ...]:
    """Return the class names in the text file at `path`: one for each line, in label order."""
    try:
        return tuple(line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip())
    except UnicodeDecodeError as error:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as UTF-8, one class name a line.") from error
