"""Streaming the rows of Parquet and Arrow files, with the class names that Hugging Face stores in their metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.data.read_errors import translate_read_errors

PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (*PARQUET_SUFFIXES, ".arrow")
BATCH_ROW_COUNT = 16
READ_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads each column of a row group whole


@dataclass(frozen=True)
class ArrowFile:
    image_columns: list[str]  # those of binary values, or of Hugging Face's {bytes, path}
    class_names: dict[str, list[str]]  # by column
    row_count: int | None  # an Arrow stream does not store it
    batches: Iterator[Any]

    def iterate_records(self) -> Iterator[dict[str, Any]]:
        """Yield each row, with class indices replaced by their names, and by None for the index -1."""
        for batch in self.batches:
            for start in range(0, len(batch), BATCH_ROW_COUNT):
                for record in batch.slice(start, BATCH_ROW_COUNT).to_pylist():
                    yield record | {column: self._get_class_name(column, record[column]) for column in self.class_names}

    def _get_class_name(self, column: str, value: object) -> object:
        names = self.class_names[column]
        if not isinstance(value, int):
            return value
        if value >= len(names):
            raise ValueError(f"the column {column} has the label {value}, but only {len(names)} class names")
        return names[value] if value >= 0 else None


@contextmanager
def open_arrow_file(path: Path) -> Iterator[ArrowFile]:
    import pyarrow.parquet

    is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
    with translate_read_errors(path, "Parquet" if is_parquet else "an Arrow stream"), path.open("rb") as stream:
        if is_parquet:
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            schema = file.schema_arrow
            row_count = file.metadata.num_rows
            batches = file.iter_batches(BATCH_ROW_COUNT, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(stream)
            schema = batches.schema
            row_count = None
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        class_names = {
            name: feature["names"]
            for name in schema.names
            if isinstance(feature := features.get(name), dict) and feature.get("names")
        }
        yield ArrowFile([field.name for field in schema if _is_image_type(field.type)], class_names, row_count, batches)


def _is_image_type(data_type: Any) -> bool:
    from pyarrow import types

    if types.is_struct(data_type):
        return any(field.name == "bytes" for field in data_type)
    return bool(types.is_binary(data_type) or types.is_large_binary(data_type) or types.is_binary_view(data_type))
