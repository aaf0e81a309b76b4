"""The cache's directories, and the only code that deletes from them.

`TOOLKIT_CACHE` may also hold the user's files. A directory is a cache entry only if its name starts with the hash of
the path in its `source` file, which holds for the entries of earlier releases too. Inside an entry, only names that
the cache generates are deleted, and in an unpacked archive only the files that its manifest lists.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from toolkit import files
from toolkit.data.store import compute_short_hash

SOURCE_FILE = "source"  # contains the data's path; its modification time is the entry's last use
LOCK_FILE = "lock"
MAX_UNUSED_SECONDS = 30 * 24 * 3600
ENTRY_NAME = re.compile(r"([0-9a-f]{16})(-\d+|-\d+-\d+-\d+)?")  # source key, max_decode_side and pixel range
DECODED_NAME = re.compile(r"[0-9a-f]{32}\.bin")
MANIFEST_NAME = re.compile(r"[0-9a-f]{16}-\d+\.json")
# An interrupted extraction, or an archive that was unpacked by a release without manifests.
UNLISTED_TREE_NAME = re.compile(r"[0-9a-f]{16}(\.partial)?")

Manifest = dict[str, list[int]]  # relative path -> [size, modification time in nanoseconds]


def compute_source_key(source: Path) -> str:
    return _hash_path(os.fsencode(source.resolve()))


def _hash_path(path: bytes) -> str:
    return f"{compute_short_hash(path):016x}"


@contextmanager
def lock_entry(entry: Path, source: Path) -> Iterator[None]:
    """Create `entry` for the data at `source` if necessary, and exclude other writers."""
    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / LOCK_FILE):
        files.write_bytes(entry / SOURCE_FILE, os.fsencode(source.resolve()))
        yield


def record_use(entry: Path) -> None:
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(entry / SOURCE_FILE)


def iterate_entries(root: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield each directory in `root` that is provably a cache entry, with the path of its data."""
    for entry in sorted(root.iterdir()):
        if (match := ENTRY_NAME.fullmatch(entry.name)) and not entry.is_symlink():
            try:
                source = (entry / SOURCE_FILE).read_bytes()
            except OSError:
                continue
            if _hash_path(source) == match[1]:
                yield entry, source


def iterate_decoded_files(root: Path) -> Iterator[Path]:
    for entry, _ in iterate_entries(root):
        yield from (path for path in entry.glob("*.bin") if DECODED_NAME.fullmatch(path.name))


def have_same_source(entry: Path, other_entry: Path) -> bool:
    return entry.name.partition("-")[0] == other_entry.name.partition("-")[0]


def remove_abandoned_entries(root: Path) -> None:
    """Remove the entries whose data no longer exists, or that were last used over `MAX_UNUSED_SECONDS` ago."""
    for entry, source in iterate_entries(root):
        with suppress(OSError):
            if time.time() - (entry / SOURCE_FILE).stat().st_mtime > MAX_UNUSED_SECONDS or not os.path.exists(source):
                clear_entry(entry)
                (entry / LOCK_FILE).unlink(missing_ok=True)
                (entry / SOURCE_FILE).unlink()
                entry.rmdir()  # fails if it holds a file that the cache did not write


def clear_entry(entry: Path) -> None:
    """Delete the decoded images, unpacked archives and partial files in `entry`."""
    files.remove_partial_files(entry)
    for path in sorted(entry.iterdir()):
        if DECODED_NAME.fullmatch(path.name):
            path.unlink()
        elif MANIFEST_NAME.fullmatch(path.name):
            _remove_listed_files(path.with_suffix(""), read_manifest(path) or {})
            path.unlink()
        elif UNLISTED_TREE_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)


def build_manifest(tree: Path) -> Manifest:
    """List the files and symbolic links under `tree`, without following links."""
    manifest = {}
    for directory, _, file_names in tree.walk():
        prefix = directory.relative_to(tree).as_posix()
        for name in file_names:
            stat = os.lstat(os.path.join(directory, name))
            manifest[f"{prefix}/{name}"] = [stat.st_size, stat.st_mtime_ns]
    return manifest


def write_manifest(path: Path, manifest: Manifest) -> None:
    files.write_bytes(path, json.dumps(manifest).encode())  # msgspec rejects file names that are not UTF-8


def read_manifest(path: Path) -> Manifest | None:
    """Return None if the file at `path` is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _remove_listed_files(tree: Path, manifest: Manifest) -> None:
    if tree.is_symlink():
        return
    for directory, _, file_names in tree.walk(top_down=False):
        prefix = directory.relative_to(tree).as_posix()
        for name in file_names:
            if f"{prefix}/{name}" in manifest:
                (directory / name).unlink()
        with suppress(OSError):  # not empty
            directory.rmdir()
