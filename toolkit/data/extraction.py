"""Extracting a source into the cache once, within limits on its size."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from toolkit import files
from toolkit.data import cache_entries
from toolkit.errors import ToolkitError
from toolkit.progress import ProgressCallback, ProgressUpdate
from toolkit.records.machine import get_cache_directory

MAX_EXTRACTED_BYTES = 50 * 10**9
MAX_EXTRACTED_FILES = 2_000_000
Extractor = Callable[[Path], Generator[float]]  # writes files into a directory, and yields the completed fraction


@dataclass
class ExtractionBudget:
    """The totals extracted from `source`, over every level of nesting."""

    source: Path
    byte_count: int = 0
    file_count: int = 0

    def add_files(self, paths: Sequence[Path]) -> "ExtractionBudget":
        """Return a copy that also counts the extracted files `paths`."""
        byte_count = sum(path.stat().st_size for path in paths)
        return ExtractionBudget(self.source, self.byte_count + byte_count, self.file_count + len(paths))

    def reserve_space(self, directory: Path, byte_count: int, file_count: int = 1) -> None:
        """Add files that are about to be written to `directory`. Raises ToolkitError if they exceed a limit."""
        self.byte_count += byte_count
        self.file_count += file_count
        if self.byte_count > MAX_EXTRACTED_BYTES or self.file_count > MAX_EXTRACTED_FILES:
            raise ToolkitError(
                f"{self.source} exceeds the limit of {MAX_EXTRACTED_BYTES / 1e9:g} GB or {MAX_EXTRACTED_FILES:,} "
                "files. Unpack it yourself, and pass the directory of images as --dataset."
            )
        if byte_count > (free_bytes := shutil.disk_usage(directory).free):
            raise ToolkitError(
                f"{self.source} unpacks to at least {self.byte_count / 1e9:.1f} GB, and {get_cache_directory()} has "
                f"{free_bytes / 1e9:.1f} GB free. Free disk space, or set TOOLKIT_CACHE to a larger disk."
            )


def extract_once(source: Path, input_paths: Sequence[Path], extract: Extractor, progress: ProgressCallback) -> Path:
    """Return the cache directory that `extract` fills from `input_paths`, which are the files of `source`.

    It is filled again if an input changed, or if one of its own files was removed, changed or added.
    """
    entry = get_cache_directory() / "unpacked" / cache_entries.compute_source_key(source)
    version = hashlib.sha256(b"\n".join(_describe_file(path, source) for path in input_paths)).hexdigest()[:16]
    if (tree := _find_intact_tree(entry, version)) is None:
        try:
            with cache_entries.lock_entry(entry, source):
                if (tree := _find_intact_tree(entry, version)) is None:  # another process may have unpacked it
                    cache_entries.clear_entry(entry)
                    cache_entries.remove_abandoned_entries(entry.parent)
                    tree = _extract_into_entry(extract, entry, version, progress)
        except OSError as error:
            raise files.create_write_error(entry, error) from error
    cache_entries.record_use(entry)
    return tree


def _describe_file(path: Path, source: Path) -> bytes:
    stat = path.stat()
    name = b"" if path == source else os.fsencode(os.path.relpath(path, source))
    return b"%s%d %d %d" % (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _find_intact_tree(entry: Path, version: str) -> Path | None:
    for manifest_path in entry.glob(f"{version}-*.json"):
        tree = manifest_path.with_suffix("")
        try:
            if tree.is_dir() and cache_entries.build_manifest(tree) == cache_entries.read_manifest(manifest_path):
                return tree
        except FileNotFoundError:  # another process is deleting it
            continue
    return None


def _extract_into_entry(extract: Extractor, entry: Path, version: str, progress: ProgressCallback) -> Path:
    # An earlier tree remains if it holds files that the cache did not write.
    trees = (entry / f"{version}-{index}" for index in itertools.count())
    tree = next(path for path in trees if not os.path.lexists(path))
    (partial_directory := entry / f"{version}.partial").mkdir()
    try:
        with closing(extract(partial_directory)) as fractions:
            for member_index, fraction in enumerate(fractions):
                if member_index % 64 == 0:
                    progress(ProgressUpdate("Unpacking", min(fraction, 0.999), 1))
        progress(ProgressUpdate("Unpacking", 1, 1))
        cache_entries.write_manifest(tree.with_suffix(".json"), cache_entries.build_manifest(partial_directory))
        return partial_directory.rename(tree)
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)
