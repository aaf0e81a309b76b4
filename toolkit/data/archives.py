"""Zip and tar archives, and the archives inside them."""

import errno
import shutil
import tarfile
import zipfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from toolkit.data.extraction import ExtractionBudget, extract_once
from toolkit.errors import ToolkitError, summarize_error
from toolkit.progress import ProgressCallback

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
ZIP_DIRECTORY_SIGNATURE = b"PK\x01\x02"
ZIP_ENCRYPTED_FLAG = 1
SUPPORTED_ZIP_METHODS = frozenset({0, 8, 12, 14, 93})  # stored, Deflate, bzip2, LZMA and Zstandard
UNSUPPORTED_ZIP_METHODS = {1: "Shrink", 6: "Implode", 9: "Deflate64", 95: "XZ", 96: "JPEG", 98: "PPMd"}


def get_archive_stem(path: Path) -> str | None:
    """Return the file name of `path` without its archive suffix, or None if it has none of ARCHIVE_SUFFIXES."""
    return next((path.name[: -len(suffix)] for suffix in ARCHIVE_SUFFIXES if path.name.lower().endswith(suffix)), None)


def extract_archive(archive: Path, progress: ProgressCallback) -> Path:
    """Return the cache directory with the files of `archive`."""
    extract = partial(_extract_members, archive, str(archive), ExtractionBudget(archive))
    return extract_once(archive, [archive], extract, progress)


def extract_nested_archives(
    tree: Path, paths: Sequence[Path], budget: ExtractionBudget, progress: ProgressCallback
) -> Path:
    """Return a copy of the files `paths` of the extracted `tree`, with each archive `NAME.zip` replaced by `NAME/`."""
    return extract_once(tree, paths, partial(_copy_and_extract, tree, paths, replace(budget)), progress)


def _copy_and_extract(tree: Path, paths: Sequence[Path], budget: ExtractionBudget, directory: Path) -> Generator[float]:
    # Other files come first, so that every name that an archive's directory must avoid exists.
    for path_index, path in enumerate(sorted(paths, key=lambda path: bool(get_archive_stem(path)))):
        output_path = directory / path.relative_to(tree)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        if not (stem := get_archive_stem(path)):
            budget.reserve_space(directory, path.stat().st_size)
            shutil.copyfile(path, output_path)
            continue
        name = f"{path.relative_to(tree)} in {budget.source}"
        if (output_directory := output_path.with_name(stem)).exists():
            raise ToolkitError(f"Cannot unpack {name}, because {stem} exists beside it. Unpack it yourself.")
        output_directory.mkdir()
        for fraction in _extract_members(path, name, budget, output_directory):
            yield (path_index + fraction) / len(paths)


def _extract_members(archive: Path, name: str, budget: ExtractionBudget, directory: Path) -> Generator[float]:
    """Extract `archive`, which errors call `name`, into `directory`. Yields the completed fraction."""
    extract = _extract_zip if archive.name.lower().endswith(".zip") else _extract_tar
    try:
        yield from extract(archive, budget, directory)
    except (ToolkitError, MemoryError):
        raise
    except tarfile.FilterError as error:
        raise ToolkitError(f"{name} is not safe to unpack: {summarize_error(error)}") from error
    except NotImplementedError as error:
        raise ToolkitError(
            f"Cannot unpack {name}: {error} is not supported. Unpack it yourself, and pass the directory as --dataset."
        ) from error
    except Exception as error:  # the decompressors' exceptions share no base class
        # gzip and bzip2 raise OSError without errno, and a damaged offset in a zip file causes EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise ToolkitError(
            f"Cannot unpack {name}, which is damaged or unsupported: {summarize_error(error).rstrip('.')}. "
            "Download it again, or unpack it yourself."
        ) from error


def _open_zip(archive: Path) -> zipfile.ZipFile:
    """Open `archive`. Names that declare no encoding are UTF-8 from macOS and Linux, and code page 437 from Windows."""
    try:
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)


def _extract_zip(archive: Path, budget: ExtractionBudget, directory: Path) -> Iterator[float]:
    with _open_zip(archive) as source:
        members = source.infolist()
        # With a damaged comment length, zipfile reads the remaining directory entries as a comment.
        if any(ZIP_DIRECTORY_SIGNATURE in member.comment for member in members):
            raise zipfile.BadZipFile("invalid comment length in the central directory")
        if any(member.flag_bits & ZIP_ENCRYPTED_FLAG for member in members):
            raise NotImplementedError("password protection")
        for method in {member.compress_type for member in members} - SUPPORTED_ZIP_METHODS:
            raise NotImplementedError(f"the compression method {UNSUPPORTED_ZIP_METHODS.get(method, method)}")
        budget.reserve_space(directory, sum(member.file_size for member in members), len(members))
        for member_index, member in enumerate(members):
            member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
            source.extract(member, directory)  # confines paths to `directory`, and creates no links
            yield member_index / len(members)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a missing, truncated or invalid header, which `tarfile` treats as the end of the archive."""

    @classmethod
    def fromtarfile(cls, source: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(source)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {source.offset:,}") from error


def _extract_tar(archive: Path, budget: ExtractionBudget, directory: Path) -> Iterator[float]:
    archive_size = archive.stat().st_size
    with archive.open("rb") as stream, tarfile.open(fileobj=stream, tarinfo=_StrictTarInfo) as source:
        for member in source:
            budget.reserve_space(directory, member.size)
            source.extract(member, directory, set_attrs=False, filter="data")
            yield stream.tell() / archive_size
        _verify_tar_padding(source)


def _verify_tar_padding(source: tarfile.TarFile) -> None:
    """Require that only padding follows the first zero block. Reading it also verifies the compression's checksum."""
    end_offset = source.offset + tarfile.BLOCKSIZE
    while block := source.fileobj.read(1 << 20):
        end_offset += len(block)
        if block.strip(b"\0"):
            raise tarfile.ReadError(f"data follows the end-of-archive marker at byte {source.offset:,}")
    # Writers pad to a whole record, of the default size or a power of two. More zeros are an unfinished download.
    record_size = max(tarfile.RECORDSIZE, end_offset & -end_offset)
    if end_offset - source.offset > record_size + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"it holds only zeros from byte {source.offset:,} to byte {end_offset:,}")
