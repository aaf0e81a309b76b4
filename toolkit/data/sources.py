"""Resolving `--dataset`: `sample`, the name of a downloadable data set, or a path."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from toolkit.data.archives import extract_archive, extract_nested_archives, get_archive_stem
from toolkit.data.cache import load_cached_images
from toolkit.data.dataset import TRAIN, Dataset
from toolkit.data.directories import DirectoryTree, normalize_name
from toolkit.data.extraction import ExtractionBudget
from toolkit.data.idx import find_idx_directory, read_idx_directory
from toolkit.data.layouts import list_images, list_table_images
from toolkit.data.layouts.listing import Listing
from toolkit.data.layouts.name_groups import find_name_groups
from toolkit.data.layouts.table_parsing import TABLE_SUFFIXES
from toolkit.data.named_datasets import FASHION_MNIST_CLASSES, NAMED_DATASETS, read_named_dataset
from toolkit.data.packed import list_packed_images
from toolkit.data.pixel_range import select_pixel_range
from toolkit.data.unsupported import IMAGE_CONTAINERS, LABEL_CONTAINERS, describe_unsupported_file
from toolkit.errors import DataUnavailableError, ToolkitError, format_truncated_list
from toolkit.progress import ProgressCallback, ignore_progress
from toolkit.records.data_sources import TEXT_TABLE_RULES, ColumnNames, DataSource, DataSourceLike, to_data_source
from toolkit.records.preprocessing import DEFAULT_MAX_DECODE_SIDE, PixelRange, describe_pixel_range

SAMPLE_DIRECTORY = Path(__file__).parent / "sample"
MAX_ILLUSTRATION_COUNT = 8  # with more image files than this, those are the data, and not a packed file or an archive
MAX_NESTING_DEPTH = 3  # of archives, the outermost included
FASHION_FINGERPRINT = "b5c543f61a73fe58c327ac6b5228748f7ff50e0bd2b0ce0bc1df089cb0c1f0e3"


def open_dataset(
    source: DataSourceLike,
    max_decode_side: int | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    download: bool = True,
    pixel_range: PixelRange | Literal["select"] | None = "select",
) -> Dataset:
    """Open a data set, decoding image files to a longer side of at most `max_decode_side` unless they are cached.

    `pixel_range` is that of the model that will read the images, or "select" to select one from the images.
    """
    data = find_data(to_data_source(source), progress, download=download)
    initial_range = None if pixel_range == "select" else pixel_range
    if isinstance(data, Dataset):
        dataset = apply_pixel_range(data, initial_range, progress)
    else:
        dataset = data.decode_images(max_decode_side, progress, initial_range)
    dataset = replace(dataset, rules=to_data_source(source).rules)
    return fit_pixel_range(dataset, progress) if pixel_range == "select" else dataset


def fit_pixel_range(dataset: Dataset, progress: ProgressCallback, preferred_range: PixelRange | None = None) -> Dataset:
    """Return `dataset`, which was decoded with no pixel range, with the one that `select_pixel_range` gives."""
    images = dataset.images
    selected_range = select_pixel_range(
        images.index["levels"], dataset.source_splits == TRAIN, images.paths, preferred_range
    )
    return apply_pixel_range(dataset, selected_range, progress)


def apply_pixel_range(
    dataset: Dataset, pixel_range: PixelRange | None, progress: ProgressCallback = ignore_progress
) -> Dataset:
    """Return `dataset` with its images decoded with `pixel_range`."""
    images = dataset.images
    if pixel_range == images.pixel_range:
        return dataset
    if not images.paths:
        raise ToolkitError(f"{dataset.name} has 8-bit images, and the model takes 16-bit images. Give other data.")
    store = load_cached_images(
        Path(dataset.source), images.paths, images.max_decode_side or DEFAULT_MAX_DECODE_SIDE, progress, pixel_range
    )
    return replace(dataset, images=store)


@dataclass(frozen=True)
class ImageFiles:
    """A data set whose files have been listed but not yet read."""

    name: str
    path: Path
    columns: ColumnNames
    listing: Listing
    unlabelled_paths: list[str]

    def decode_images(
        self, max_decode_side: int | None, progress: ProgressCallback, pixel_range: PixelRange | None = None
    ) -> Dataset:
        entries = self.listing.entries
        split_column = self.listing.split_column
        classes = tuple(sorted({entry.label for entry in entries}))
        class_indices = {label: index for index, label in enumerate(classes)}
        paths = [entry.path for entry in entries]
        groups = None
        if any(entry.group for entry in entries):
            groups = np.unique([entry.group or entry.path for entry in entries], return_inverse=True)[1]
        return Dataset(
            self.name,
            str(self.path),
            classes,
            load_cached_images(self.path, paths, max_decode_side or DEFAULT_MAX_DECODE_SIDE, progress, pixel_range),
            np.array([class_indices[entry.label] for entry in entries]),
            np.array([entry.split for entry in entries], np.uint8),
            groups,
            has_numeric_labels=self.listing.has_numeric_labels,
            layout=self.listing.layout + (f", split by the column {split_column}" if split_column else ""),
            columns=self.columns,
            unlabelled_paths=tuple(self.unlabelled_paths),
            group_column=self.listing.group_column,
            name_groups=find_name_groups(paths, [entry.label for entry in entries], [entry.split for entry in entries]),
        )


def find_data(source: DataSource, progress: ProgressCallback, *, download: bool = True) -> Dataset | ImageFiles:
    """Resolve `source` to a loaded data set (IDX files or a named data set), or to a listing of image files."""
    location = source.location
    if location == "sample":
        return read_idx_directory(SAMPLE_DIRECTORY, "sample", "sample")
    if isinstance(location, str) and location in NAMED_DATASETS:
        return read_named_dataset(location, progress, download=download)
    path = Path(os.path.abspath(Path(location).expanduser()))
    if not location or not path.exists():
        raise DataUnavailableError(
            f"No data set at {location!s}. Give sample, {', '.join(NAMED_DATASETS)}, a directory or a data file."
        )
    archive_stem = get_archive_stem(path) if path.is_file() else None
    name = normalize_name(path.name if path.is_dir() else archive_stem or path.stem)
    budget = ExtractionBudget(path)
    if path.is_dir() or archive_stem is not None:
        directory = path if path.is_dir() else extract_archive(path, progress)
        data = _read_directory(directory, name, source, budget, progress)
    else:
        data = _read_file(path, source, budget, progress)
    return data if isinstance(data, Dataset) else ImageFiles(name, path, source.columns, *data)


def _read_file(
    path: Path, source: DataSource, budget: ExtractionBudget, progress: ProgressCallback
) -> tuple[Listing, list[str]]:
    if source.rules > TEXT_TABLE_RULES and (
        packed_images := list_packed_images(path, [path], source.columns, budget, progress)
    ):
        return packed_images
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ToolkitError(
            describe_unsupported_file([path.name], IMAGE_CONTAINERS + LABEL_CONTAINERS)
            or f"{source.location!s} is not a directory, a table, an array file, or a zip or tar archive."
        )
    if not (listing := list_table_images(path, source, progress)).entries:
        raise ToolkitError(f"{source.location!s} holds no images. Add a row of path and label for each.")
    return listing, []


def _read_directory(
    directory: Path, name: str, source: DataSource, budget: ExtractionBudget, progress: ProgressCallback
) -> Dataset | tuple[Listing, list[str]]:
    """Read `directory`, which is `budget.source` or was extracted from it."""
    for nesting_depth in itertools.count(1):
        if idx_directory := find_idx_directory(directory):
            dataset = read_idx_directory(idx_directory, name, str(budget.source))
            if dataset.has_numeric_labels and dataset.fingerprint == FASHION_FINGERPRINT:  # IDX has no class names
                return replace(dataset, classes=FASHION_MNIST_CLASSES, has_numeric_labels=False)
            return dataset
        tree = DirectoryTree(str(directory), progress)
        if source.rules <= TEXT_TABLE_RULES or len(tree.list_images(tree.root)) > MAX_ILLUSTRATION_COUNT:
            break
        paths = [Path(path) for path in tree.list_other_files(tree.root) + tree.list_images(tree.root)]
        is_extracted = directory != budget.source
        if is_extracted:
            budget = budget.add_files(paths)
        if packed_images := list_packed_images(directory, paths, source.columns, budget, progress):
            return packed_images
        if not is_extracted or not any(map(get_archive_stem, paths)):
            break
        if nesting_depth == MAX_NESTING_DEPTH:
            raise ToolkitError(
                f"{budget.source} nests over {MAX_NESTING_DEPTH} levels of archives. Unpack it yourself."
            )
        directory = extract_nested_archives(directory, paths, budget, progress)
    listing, unlabelled_paths = list_images(tree, source, progress)
    if not listing.entries:
        remedy = describe_unsupported_file(tree.list_other_files(tree.root), IMAGE_CONTAINERS) or (
            "Give class directories, a table of paths and labels, or Parquet, NumPy or IDX files."
        )
        raise ToolkitError(f"{source.location!s} holds no images. {remedy}")
    return listing, unlabelled_paths


def describe_layout(dataset: Dataset) -> Iterator[str]:
    """Yield messages on the detected layout, pixel range and unlabelled images of `dataset`."""
    if dataset.images.paths:
        yield f"Reading {dataset.name} as {dataset.layout}."
    if dataset.images.pixel_range:
        yield f"Pixel range: {describe_pixel_range(dataset.images.pixel_range)}."
    if dataset.unlabelled_paths:
        directories = format_truncated_list(list(dict.fromkeys(map(os.path.dirname, dataset.unlabelled_paths))), 3)
        yield (
            f"{len(dataset.unlabelled_paths):,} image(s) have no label, "
            f"and are left for toolkit predict: in {directories}"
        )
