"""Atomic file writes, and JSON and CSV serialization."""

import csv
import hashlib
import io
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import msgspec

from toolkit.errors import ToolkitError

PARTIAL_NAME_PATTERN = re.compile(r"\..{1,40}\.[0-9a-f]{8}\.partial")


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream to a temporary file, which atomically replaces `path` once it is complete and synced to disk."""
    partial_path = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    except OSError as error:
        raise create_write_error(path, error) from error


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or a link such as /dev/stdout, which a rename would destroy."""
    return path.is_char_device() or path.is_fifo() or (path.is_relative_to("/dev") and path.is_symlink())


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that `open_atomic_writer` left in `directory` when its process was killed."""
    for path in directory.glob(".*.partial"):
        if PARTIAL_NAME_PATTERN.fullmatch(path.name):
            with suppress(OSError):
                path.unlink()


@contextmanager
def create_native_output_directory() -> Iterator[Path]:
    """A temporary directory for a native library that reports a failed write as another error, or truncates the file.

    After an exception, appending to each file reveals a full disk, whose `OSError` is then raised instead.
    """
    with tempfile.TemporaryDirectory() as directory:
        try:
            yield Path(directory)
        except Exception:
            for path in list(Path(directory).iterdir()) or [Path(directory, "probe")]:
                try:
                    with path.open("ab") as stream:
                        stream.write(bytes(1 << 20))
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(path)) from error
            raise


def create_write_error(path: Path, error: OSError) -> ToolkitError:
    return ToolkitError(f"Cannot write {path}: {error.strerror or error}. Free some space or use a writable directory.")


def check_writable(path: Path) -> None:
    """Raise ToolkitError if `path` is not writable. Call it before long-running work."""
    if path.is_dir():
        raise ToolkitError(f"{path} is a directory. Name a file.")
    if _is_stream(path):
        return
    try:
        tempfile.TemporaryFile(dir=next(parent for parent in path.absolute().parents if parent.exists())).close()
    except OSError as error:
        raise create_write_error(path, error) from error


def require_not_input(output: Path, inputs: Iterable[object]) -> None:
    """Raise ToolkitError if `output` is the same file as one of `inputs`. Items that are not paths are ignored."""
    if not output.is_file():
        return
    for path in inputs:
        if isinstance(path, str | os.PathLike) and os.path.isfile(path) and output.samefile(path):
            raise ToolkitError(f"Writing {output} would overwrite an input. Name another output file.")


def write_bytes(path: Path, data: bytes) -> None:
    with open_atomic_writer(path) as stream:
        stream.write(data)


def read_bytes(path: Path | str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ToolkitError(f"Cannot read {path}: {error.strerror}.") from error


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def escape_file_name(name: str) -> str:
    """Decode the file name `name` as UTF-8 in any locale, with backslash escapes for invalid bytes."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def get_utc_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def to_json(record: object, indent: int = 2) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=indent) + b"\n"


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Serialize `rows` as CSV. A cell that a spreadsheet would evaluate as a formula is prefixed with a quote."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(f"'{cell}" if _is_formula(cell) else cell for cell in row)
    return stream.getvalue()


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
