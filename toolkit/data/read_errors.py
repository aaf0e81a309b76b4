"""Reporting a library's failure to parse a data file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.errors import ToolkitError, summarize_error

GIT_LFS_SIGNATURE = b"version https://git-lfs"


@contextmanager
def translate_read_errors(path: Path, kind: str) -> Iterator[None]:
    """Raise ToolkitError for any failure of a library to parse `path` as `kind`."""
    try:
        yield
    except (ToolkitError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # each library has its own exceptions, and a panic in Rust is no Exception
        if isinstance(error, OSError) and error.filename:
            raise ToolkitError(f"Cannot read {path}: {error.strerror}.") from error
        with path.open("rb") as stream:
            if stream.read(len(GIT_LFS_SIGNATURE)) == GIT_LFS_SIGNATURE:
                raise ToolkitError(f"{path} is a Git LFS pointer. Download its contents with git lfs pull.") from error
        raise ToolkitError(f"Cannot read {path} as {kind}: {summarize_error(error).rstrip('.')}.") from error
