"""The record of the data set and splits that a model was trained on."""

from dataclasses import dataclass, replace

from toolkit.records.data_sources import FORMAT1_LAYOUT, LEGACY_RULES
from toolkit.records.preprocessing import PixelRange


@dataclass(frozen=True)
class DataRecord:
    """The identity of a model's data set, and its exact split assignment."""

    name: str
    fingerprint: str
    own_side: int  # the median longer side of the source images, in pixels
    split_seed: int
    train: int
    validation: int
    test: int
    assignment: str  # base64 of zlib of one byte per image: 0 train, 1 validation, 2 test, 3 unused
    sketch: tuple[str, ...]  # the lowest hashes of the training images, to detect leakage into other test data
    limit: int | None = None
    source: str | None = None  # a data set's name or an absolute path; never in an exported file
    relative_source: str | None = None  # the same path, relative to the runs directory
    ancestors_sketch: tuple[str, ...] = ()  # the sketches of ancestor runs that stored no fingerprints
    layout: str = FORMAT1_LAYOUT
    label_column: str | None = None  # the column options, so that the source can be read identically again
    path_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    reading_rules: int = LEGACY_RULES
    pixel_range: PixelRange | None = None  # used in decoding; inference reads it from `PreprocessingConfig`
    held_out_sha256: str | None = None  # of the run's held_out.bin; None if it has none, and in an exported file

    def copy_without_paths(self) -> "DataRecord":
        without_columns = replace(self, label_column=None, path_column=None, group_column=None, split_column=None)
        return replace(without_columns, source=None, relative_source=None, layout="", held_out_sha256=None)
