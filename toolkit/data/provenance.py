"""Recording a model's training data, and restoring that data and its exact split."""

import base64
import os
import zlib
from contextlib import suppress
from dataclasses import astuple, replace

import numpy as np

from toolkit.data.dataset import TEST, TRAIN, VALIDATION, Dataset
from toolkit.data.sources import open_dataset
from toolkit.data.splits import SPLIT_SEED, Splits
from toolkit.errors import DataUnavailableError, ToolkitError
from toolkit.files import escape_file_name
from toolkit.progress import ProgressCallback
from toolkit.records.data_sources import FORMAT1_LAYOUT, ColumnNames, DataSource, DataSourceLike, to_data_source
from toolkit.records.datasets import DataRecord
from toolkit.records.runs import get_runs_directory

SKETCH_LENGTH = 32


def create_data_record(splits: Splits) -> DataRecord:
    dataset = splits.dataset
    train, validation, test = (splits.get_indices(split) for split in (TRAIN, VALIDATION, TEST))
    record = DataRecord(
        name=dataset.name,
        fingerprint=dataset.fingerprint,
        own_side=dataset.median_longer_side,
        split_seed=SPLIT_SEED,
        train=len(train),
        validation=len(validation),
        test=len(test),
        assignment=base64.b64encode(zlib.compress(splits.assignment.tobytes(), 9)).decode(),
        sketch=tuple(f"{value:016x}" for value in np.unique(dataset.images.index["content"][train])[:SKETCH_LENGTH]),
        limit=splits.limit,
        pixel_range=dataset.images.pixel_range,
    )
    return update_data_location(record, dataset)


def update_data_location(record: DataRecord, dataset: Dataset) -> DataRecord:
    """Return `record` with the location, layout, columns and reading rules of `dataset`."""
    relative_source = None
    if os.path.isabs(dataset.source):
        with suppress(ValueError):  # on another drive
            relative_source = escape_file_name(os.path.relpath(dataset.source, get_runs_directory())).replace(
                os.sep, "/"
            )
    columns = dataset.columns
    return replace(
        record,
        source=escape_file_name(dataset.source),
        relative_source=relative_source,
        layout=dataset.layout,
        label_column=columns.label,
        path_column=columns.path,
        group_column=columns.group,
        split_column=columns.split,
        reading_rules=dataset.rules,
    )


def find_dataset(
    record: DataRecord,
    max_decode_side: int | None,
    progress: ProgressCallback,
    new_location: DataSourceLike | None = None,
) -> Dataset:
    """Open the data of `record`, and verify its fingerprint.

    The location is `new_location`, or else the recorded path, or else the recorded path relative to the runs directory.
    """
    location = to_data_source(new_location).location if new_location else _resolve_recorded_location(record)
    source = _apply_recorded_rules(DataSource(location), record)
    dataset = open_dataset(
        source, max_decode_side, progress, download=new_location is not None, pixel_range=record.pixel_range
    )
    if not matches_record(dataset, record):
        raise DataUnavailableError(
            f"The data in {dataset.source} has changed since training: images, labels or splits differ. "
            "Restore it, give the original with --dataset, or train again."
        )
    return dataset


def open_dataset_for_model(
    source: DataSourceLike, record: DataRecord | None, max_decode_side: int | None, progress: ProgressCallback
) -> Dataset:
    """Open `source` by the rules and columns of `record` if it is the recorded data, and otherwise as new data.

    Either way the images are decoded with the pixel range of `record`, as the model is served.
    """
    source = to_data_source(source)
    pixel_range = record.pixel_range if record else None
    if record and (recorded_source := _apply_recorded_rules(source, record)) != source:
        with suppress(ToolkitError):
            if matches_record(
                dataset := open_dataset(recorded_source, max_decode_side, progress, pixel_range=pixel_range), record
            ):
                return dataset
    return open_dataset(source, max_decode_side, progress, pixel_range=pixel_range)


def _apply_recorded_rules(source: DataSource, record: DataRecord) -> DataSource:
    """Return `source` as `record` read it. An exported file records no column names, so those of `source` remain."""
    columns = ColumnNames(record.label_column, record.path_column, record.group_column, record.split_column)
    columns = ColumnNames(
        *(
            recorded_name or source_name
            for recorded_name, source_name in zip(astuple(columns), astuple(source.columns), strict=True)
        )
    )
    return DataSource(source.location, columns, record.layout == FORMAT1_LAYOUT, record.reading_rules)


def _resolve_recorded_location(record: DataRecord) -> str:
    if record.source is None:
        raise DataUnavailableError(f"The data ({record.name}) does not come with this model. Give it with --dataset.")
    source = os.fsdecode(record.source.encode())
    if record.relative_source and not os.path.exists(source):
        source = os.path.abspath(get_runs_directory() / os.fsdecode(record.relative_source.encode()))
        if not os.path.exists(source):
            raise DataUnavailableError(
                f"The run's data has moved from {record.source}. Pass its new path as --dataset."
            )
    return source


def matches_record(dataset: Dataset, record: DataRecord | None) -> bool:
    return record is not None and dataset.fingerprint == record.fingerprint


def decode_assignment(dataset: Dataset, record: DataRecord) -> np.ndarray:
    """Return the split of each image of `dataset`, which must be the data of `record`."""
    try:
        assignment_bytes = zlib.decompressobj().decompress(base64.b64decode(record.assignment), len(dataset.labels) + 1)
    except (ValueError, zlib.error):
        assignment_bytes = b""
    if len(assignment_bytes) != len(dataset.labels):
        raise ToolkitError("The recorded split is damaged. Restore the run from a copy.")
    return np.frombuffer(assignment_bytes, np.uint8)


def restore_splits(dataset: Dataset, record: DataRecord, labels: np.ndarray | None = None) -> Splits:
    """Return the splits of `record`. `labels` replaces `dataset.labels` if the model orders the classes differently."""
    return Splits(
        dataset, decode_assignment(dataset, record), dataset.labels if labels is None else labels, record.limit
    )
