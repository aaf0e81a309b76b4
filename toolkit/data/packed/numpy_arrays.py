"""Arrays of images and of labels in `.npz` or `.npy` files, paired by the split in their names."""

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from toolkit.data.dataset import TRAIN
from toolkit.data.decode import MAX_PIXELS
from toolkit.data.layouts.binary_tables import format_cell
from toolkit.data.layouts.name_tokens import IMAGE_WORDS, parse_split_name, tokenize_name
from toolkit.data.packed.pixels import MIN_FLAT_PIXEL_COUNT, reshape_image
from toolkit.data.packed.rows import PackedFile, PackedFormat, PackedRow
from toolkit.data.read_errors import translate_read_errors
from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.records.machine import require_memory

IMAGE_ARRAY_WORDS = IMAGE_WORDS | {"x", "data", "inputs", "pixels"}
LABEL_ARRAY_WORDS = frozenset({"y", "label", "labels", "lbl", "lbls", "target", "targets"})
CLASS_NAME_WORDS = frozenset({"classes", "names", "classnames", "categories"})
MAX_FILE_COUNT = 16  # more files than this hold one image each
JOINED_AXIS_NAME = re.compile(r"^[xy](?=train|val|test)|(train|val|valid|test)(?=[xy]$)", re.IGNORECASE)  # xtrain


@dataclass(frozen=True)
class StoredArray:
    """The header of an array. Its values are streamed."""

    file: PackedFile
    member: str | None  # its name in a `.npz` file
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype

    @property
    def name(self) -> str:
        """The array's key, or the name of its file if it was saved without one."""
        key = (self.member or "").removesuffix(".npy")
        is_unnamed = not key or (key == "arr_0" and self.file.relative_path.name)
        return JOINED_AXIS_NAME.sub(r"\g<0> ", self.file.path.stem if is_unnamed else key)

    @property
    def location(self) -> str:
        return f"{self.member.removesuffix('.npy')} in {self.file.path}" if self.member else str(self.file.path)

    @property
    def split(self) -> int:
        split = parse_split_name(self.name)
        return (self.file.split or TRAIN) if split is None else split

    def has_any_word(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(tokenize_name(self.name))

    def iterate_items(self) -> Iterator[np.ndarray]:
        """Yield the subarrays along the first axis."""
        if self.dtype.hasobject:
            raise ToolkitError(
                f"{self.location} is an array of Python objects, and loading it could run code. "
                "Save it with a numeric or string dtype."
            )
        item_size = math.prod(self.shape[1:])
        with _open_array(self.file, self.member) as stream:
            if item_size > 4 * MAX_PIXELS:
                raise ValueError(f"an item of shape {list(self.shape[1:])} is over the limit of {MAX_PIXELS:,} pixels")
            if self.is_fortran_order:  # no item is contiguous
                byte_count = self.shape[0] * item_size * self.dtype.itemsize
                require_memory(byte_count, f"Reading {self.location}", "Save it with numpy.ascontiguousarray.")
                yield from np.lib.format.read_array(stream, allow_pickle=False)
                return
            _read_header(stream)
            for _ in range(self.shape[0]):
                if len(content := stream.read(item_size * self.dtype.itemsize)) < item_size * self.dtype.itemsize:
                    raise EOFError(f"it is too short for the shape {list(self.shape)}")
                yield np.frombuffer(content, self.dtype).reshape(self.shape[1:])


@contextmanager
def _open_array(file: PackedFile, member: str | None) -> Iterator[IO[bytes]]:
    with translate_read_errors(file.path, "a NumPy file"):
        if member is None:
            with file.path.open("rb") as stream:
                yield stream
        else:
            with zipfile.ZipFile(file.path) as archive, archive.open(member) as member_stream:
                yield member_stream


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(stream)


def _list_arrays(files: Sequence[PackedFile]) -> list[StoredArray]:
    arrays = []
    for file in files:
        members: list[str | None] = [None]
        if file.path.suffix.lower() == ".npz":
            with translate_read_errors(file.path, "a NumPy file"), zipfile.ZipFile(file.path) as archive:
                members = [name for name in archive.namelist() if name.endswith(".npy")]
        for member in members:
            with _open_array(file, member) as stream:
                arrays.append(StoredArray(file, member, *_read_header(stream)))
    return [array for array in arrays if array.shape and min(array.shape) > 0]


def _may_hold_images(array: StoredArray) -> bool:
    if len(array.shape) > 2:
        return array.dtype.kind in "buif"
    is_flattened = array.dtype.kind in "buif" and math.prod(array.shape[1:]) >= MIN_FLAT_PIXEL_COUNT
    is_image_array = array.has_any_word(IMAGE_ARRAY_WORDS) and not array.has_any_word(LABEL_ARRAY_WORDS)
    return is_image_array and (is_flattened or array.dtype.hasobject)


def select_files(files: Sequence[PackedFile]) -> list[PackedFile]:
    files = [file for file in files if file.path.suffix.lower() in (".npz", ".npy")]
    return files if len(files) <= MAX_FILE_COUNT and any(map(_may_hold_images, _list_arrays(files))) else []


def _select_array(candidates: list[StoredArray], words: frozenset[str], role: str) -> StoredArray | None:
    """Return the only one of `candidates` that has one of `words` in its name, or else the only candidate."""
    candidates = [array for array in candidates if array.has_any_word(words)] or candidates
    if len(candidates) > 1:
        raise ToolkitError(
            f"The {role} could be {format_truncated_list([array.location for array in candidates], 3)}. "
            "Give one file as --dataset, with arrays named like train_images and train_labels."
        )
    return next(iter(candidates), None)


def read_rows(files: Sequence[PackedFile]) -> Iterator[PackedRow]:
    arrays = _list_arrays(files)
    image_arrays = [array for array in arrays if _may_hold_images(array)]
    image_count = sum(array.shape[0] for array in image_arrays)
    class_names = _read_class_names(arrays, {array.shape[0] for array in image_arrays})
    completed_count = 0
    for split in sorted({array.split for array in image_arrays}):
        images = _select_array([array for array in image_arrays if array.split == split], IMAGE_ARRAY_WORDS, "images")
        assert images
        label_candidates = [
            array
            for array in arrays
            if array.split == split and array not in image_arrays and _may_hold_labels(array, images.shape[0])
        ]
        labels = _select_array(label_candidates, LABEL_ARRAY_WORDS, "labels")
        if labels and labels.shape[0] != images.shape[0]:
            raise ToolkitError(
                f"{images.location} has {images.shape[0]:,} images, but {labels.location} has {labels.shape[0]:,} "
                "labels. The first axis of both must be the image."
            )
        label_texts = _iterate_labels(labels, class_names) if labels else None
        location = images.location
        for pixels in images.iterate_items():
            cells = {"label": next(label_texts)} if label_texts else {}
            completed_count += 1
            yield PackedRow(reshape_image(pixels, location), cells, split, completed_count / image_count, "", "label")


def _may_hold_labels(array: StoredArray, image_count: int) -> bool:
    is_named = array.has_any_word(LABEL_ARRAY_WORDS) and not array.has_any_word(CLASS_NAME_WORDS)
    return is_named or array.shape[0] == image_count


def _read_class_names(arrays: list[StoredArray], image_counts: set[int]) -> list[str]:
    for array in arrays:
        is_name_list = array.dtype.kind in "SU" and len(array.shape) == 1 and array.shape[0] not in image_counts
        if is_name_list and array.has_any_word(CLASS_NAME_WORDS):
            return [_format_value(name) for name in array.iterate_items()]
    return []


def _format_value(value: np.ndarray) -> str:
    item = value.item()
    return format_cell(item.decode(errors="backslashreplace") if isinstance(item, bytes) else item)


def _iterate_labels(labels: StoredArray, class_names: list[str]) -> Iterator[str]:
    """Yield the labels of an array of indices, names or one-hot rows."""
    for row_index, value in enumerate(labels.iterate_items()):
        if value.size > 1 and not (value.dtype.kind in "buif" and np.count_nonzero(value) == 1 == value.sum()):
            raise ToolkitError(
                f"{labels.location}, row {row_index + 1} is not one-hot: it marks several classes or none. "
                "An image has one label."
            )
        label = str(value.argmax()) if value.size > 1 else _format_value(value)
        if class_names and label.isdecimal():
            if int(label) >= len(class_names):
                raise ToolkitError(f"{labels.location} has the label {label}, but only {len(class_names)} class names.")
            label = class_names[int(label)]
        yield label


FORMAT = PackedFormat("NumPy arrays", select_files, read_rows)
