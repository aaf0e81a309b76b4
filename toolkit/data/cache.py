"""A memory-mapped cache of decoded image files, invalidated when any file changes.

A cache file contains the pixels of as many leading images as fit, the index and the fingerprints of all images, the
size limit that it was written under, and a CRC-32 of all those.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from toolkit import files
from toolkit.data import cache_entries
from toolkit.data.bit_depth import HIGH_BIT_DEPTHS
from toolkit.data.cache_space import LIMIT_VARIABLE, CacheSpace, get_cache_limit
from toolkit.data.decode import (
    BitDepthError,
    UnreadableError,
    create_unreadable_error,
    decode_and_measure,
    map_in_parallel,
)
from toolkit.data.duplicates import FINGERPRINT_DTYPE
from toolkit.data.store import INDEX_DTYPE, ImageStore, compute_short_hash
from toolkit.errors import ToolkitError
from toolkit.progress import LogMessage, ProgressCallback, ProgressUpdate
from toolkit.records.machine import get_cache_directory
from toolkit.records.preprocessing import PixelRange

DECODER_VERSION = 4  # of the decoded pixels, the fingerprints and the file format
LIMIT_BYTES = 8
CRC_BYTES = 4
SMALL_FILE_BYTES = 8192
CHUNK_BYTES = 1 << 22


class UnreadableFilesError(ToolkitError):
    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(create_unreadable_error([f"{path}: {reason}" for path, reason in reasons.items()]))
        self.reasons = reasons


def load_cached_images(
    source: Path,
    paths: Sequence[str],
    max_decode_side: int,
    progress: ProgressCallback,
    pixel_range: PixelRange | None = None,
) -> ImageStore:
    """Return the images at `paths`, which belong to the data set at `source`. Decode them on a cache miss."""
    key_parts = (cache_entries.compute_source_key(source), max_decode_side, *(pixel_range or ()))
    entry = get_cache_directory() / "decoded" / "-".join(map(str, key_parts))
    signature, stored_bytes = _compute_signature_and_size(paths)
    file = _CacheFile(entry / f"{signature}.bin", paths, max_decode_side, pixel_range, get_cache_limit())
    if (store := file.read_store()) is None:
        try:
            with cache_entries.lock_entry(entry, source):
                if (store := file.read_store()) is None:  # another process may have written it
                    _remove_stale_files(file.path)
                    file.write_images(progress, threaded=stored_bytes > SMALL_FILE_BYTES * len(paths))
                    store, _ = file.parse_contents(np.memmap(file.path, np.uint8, mode="r"))
        except OSError as error:
            raise files.create_write_error(entry, error) from error
    cache_entries.record_use(entry)
    if not store.is_complete:
        progress(LogMessage(_describe_partial_store(store, file.limit_bytes)))
    return store


def _describe_partial_store(store: ImageStore, limit_bytes: int) -> str:
    return (
        f"{len(store.index) - store.stored_count:,} of {len(store.index):,} images are read from their files at each "
        f"use: decoded, all need {store.decoded_bytes / 1e9:,.3g} GB, and the cache is limited to "
        f"{limit_bytes / 1e9:,.3g} GB and half the free disk space. Results are the same; for speed, raise "
        f"{LIMIT_VARIABLE}."
    )


def _remove_stale_files(current_path: Path) -> None:
    """Remove the data set's files for other contents or another `max_decode_side`, and all abandoned entries."""
    entry = current_path.parent
    for path in cache_entries.iterate_decoded_files(entry.parent):
        is_other_range = path.parent != entry and path.parent.name.split("-")[:2] == entry.name.split("-")[:2]
        if cache_entries.have_same_source(path.parent, entry) and not (
            is_other_range and path.name == current_path.name
        ):
            with suppress(OSError):
                path.unlink()
    files.remove_partial_files(entry)
    cache_entries.remove_abandoned_entries(entry.parent)


def _compute_signature_and_size(paths: Sequence[str]) -> tuple[str, int]:
    """Return a hash of the path, size and timestamps of each file, and the total size in bytes."""
    digest = hashlib.sha256(f"{DECODER_VERSION} {INDEX_DTYPE} {FINGERPRINT_DTYPE}".encode())
    total_bytes = 0
    for path in paths:
        digest.update(os.fsencode(path))
        with suppress(OSError):  # decoding reports it, along with every other unreadable file
            stat = os.stat(path)
            digest.update(b" %d %d %d\n" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            total_bytes += stat.st_size
    return digest.hexdigest()[:32], total_bytes


def _has_valid_checksum(stream: BinaryIO) -> bool:
    crc = 0
    remaining_bytes = os.fstat(stream.fileno()).st_size - CRC_BYTES
    while remaining_bytes > 0 and (block := stream.read(min(remaining_bytes, 1 << 20))):
        crc = zlib.crc32(block, crc)
        remaining_bytes -= len(block)
    return crc != 0 and stream.read() == crc.to_bytes(CRC_BYTES, "little")


@dataclass(frozen=True)
class _CacheFile:
    path: Path
    image_paths: Sequence[str]
    max_decode_side: int
    pixel_range: PixelRange | None
    limit_bytes: int

    @property
    def _trailer_bytes(self) -> int:
        return len(self.image_paths) * (INDEX_DTYPE.itemsize + FINGERPRINT_DTYPE.itemsize) + LIMIT_BYTES + CRC_BYTES

    def read_store(self) -> ImageStore | None:
        """Return None if the file is missing or damaged, or if `limit_bytes` has changed so that it would differ."""
        try:
            with self.path.open("rb") as stream:  # stays readable if another process evicts it
                if not _has_valid_checksum(stream):
                    return None
                contents = np.memmap(stream, np.uint8, mode="r")
        except OSError:
            return None
        store, written_limit_bytes = self.parse_contents(contents)
        is_too_large = store.stored_count and len(contents) > self.limit_bytes
        can_grow = not store.is_complete and self.limit_bytes > written_limit_bytes
        return None if is_too_large or can_grow else store

    def parse_contents(self, contents: np.ndarray) -> tuple[ImageStore, int]:
        """Return the images in the file's `contents`, and the limit that it was written under."""
        image_count = len(self.image_paths)
        pixels = np.asarray(contents[: -self._trailer_bytes])
        trailer = contents[-self._trailer_bytes : -CRC_BYTES].tobytes()
        index = np.frombuffer(trailer, INDEX_DTYPE, image_count)
        fingerprints = np.frombuffer(trailer, FINGERPRINT_DTYPE, image_count, index.nbytes)
        store = ImageStore(pixels, index, self.max_decode_side, self.image_paths, self.pixel_range, fingerprints)
        return store, int.from_bytes(trailer[-LIMIT_BYTES:], "little")

    def write_images(self, progress: ProgressCallback, *, threaded: bool) -> None:
        space = CacheSpace(self.path.parent, self.limit_bytes)
        indexes, fingerprints = [], []
        required_bytes = self._trailer_bytes
        crc = 0
        with files.open_atomic_writer(self.path) as stream:
            space.evict_for(required_bytes)
            for chunk in self._decode_chunks(progress, threaded=threaded):
                indexes.append(chunk.index)
                fingerprints.append(chunk.fingerprints)
                # 12- and 16-bit images may be decoded again with a pixel range, which needs the other half.
                may_select_range = not self.pixel_range and indexes[0]["levels"]["depth"][0] in HIGH_BIT_DEPTHS
                capacity_bytes = space.capacity_bytes // 2 if may_select_range else space.capacity_bytes
                if len(pixels := chunk.get_leading_pixels(capacity_bytes - required_bytes)):
                    space.evict_for(required_bytes + len(pixels))
                    stream.write(pixels.data)
                    crc = zlib.crc32(pixels.data, crc)
                required_bytes += chunk.decoded_bytes
            for part in (*indexes, *fingerprints):
                stream.write(content := part.tobytes())
                crc = zlib.crc32(content, crc)
            limit = self.limit_bytes.to_bytes(LIMIT_BYTES, "little")
            stream.write(limit + zlib.crc32(limit, crc).to_bytes(CRC_BYTES, "little"))

    def _decode_chunks(self, progress: ProgressCallback, *, threaded: bool) -> Iterator[ImageStore]:
        """Yield all images in order, about CHUNK_BYTES at a time. Raises UnreadableFilesError at the end."""
        paths = self.image_paths
        failure_reasons = {}
        images: list[np.ndarray] = []
        index_rows = []
        chunk_bytes = 0
        # Decoding small files is dominated by Python code, where threads contend for the GIL.
        results = map_in_parallel(self._decode_file, paths) if threaded else map(self._decode_file, paths)
        for image_count, (path, result) in enumerate(zip(paths, results, strict=True), 1):
            if image_count % 64 == 1 or image_count == len(paths):
                progress(ProgressUpdate("Decoding images", image_count, len(paths)))
            if isinstance(result, str):
                failure_reasons[path] = result
            elif not failure_reasons:
                images.append(result[0].ravel())
                index_rows.append(result[1])
                chunk_bytes += result[0].size
                if chunk_bytes >= CHUNK_BYTES or image_count == len(paths):
                    yield ImageStore(np.concatenate(images), np.array(index_rows, INDEX_DTYPE))
                    images, index_rows, chunk_bytes = [], [], 0
        if failure_reasons:
            raise UnreadableFilesError(failure_reasons)

    def _decode_file(self, image_path: str) -> tuple[np.ndarray, tuple[object, ...]] | str:
        """Return the image's pixels and its row of the index, or the reason why it is unreadable."""
        try:
            with open(image_path, "rb") as file:
                content = file.read()
            pixels, original_shape, levels = decode_and_measure(content, self.max_decode_side, self.pixel_range)
        except BitDepthError as error:  # usually true of every file, so only the first is named
            raise ToolkitError(f"Cannot read {files.escape_file_name(image_path)}: {error}.") from error
        except (OSError, UnreadableError) as error:
            return str(getattr(error, "strerror", None) or error)
        return pixels, (pixels.shape, original_shape, compute_short_hash(content), levels)
