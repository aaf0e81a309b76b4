"""The limit on the total size of the decoded images in the cache."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from toolkit.data import cache_entries
from toolkit.errors import ToolkitError

LIMIT_VARIABLE = "TOOLKIT_CACHE_LIMIT"
DEFAULT_LIMIT_GB = 20
MAX_FREE_SPACE_FRACTION = 1 / 2


def get_cache_limit() -> int:
    """Return the limit in bytes."""
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if (gigabytes := float(text.upper().removesuffix("GB"))) >= 0:
            return round(min(gigabytes * 1e9, 2**62))
    raise ToolkitError(f"{LIMIT_VARIABLE} is {text!r}. Give a number of gigabytes, such as 50 or 0.5.")


class CacheSpace:
    """The space for one new cache file in `entry`. Other data sets are evicted for it, least recently used first."""

    def __init__(self, entry: Path, limit_bytes: int) -> None:
        self._evictable_files: list[tuple[float, Path, int]] = []  # (last use, path, size), the latest first
        retained_bytes = 0  # of the same data set, which is read with and without a pixel range
        for path in cache_entries.iterate_decoded_files(entry.parent):
            with suppress(OSError):  # another process removed it
                if cache_entries.have_same_source(path.parent, entry):
                    retained_bytes += path.stat().st_size
                else:
                    last_use = (path.parent / cache_entries.SOURCE_FILE).stat().st_mtime
                    self._evictable_files.append((last_use, path, path.stat().st_size))
        self._evictable_files.sort(reverse=True)
        self._evictable_bytes = sum(size for _, _, size in self._evictable_files)
        disk_bytes = int(MAX_FREE_SPACE_FRACTION * (shutil.disk_usage(entry).free + self._evictable_bytes))
        self.capacity_bytes = min(limit_bytes - retained_bytes, disk_bytes)

    def evict_for(self, file_bytes: int) -> None:
        """Delete other data sets' files until the new file fits at the size `file_bytes`, or none is left."""
        while self._evictable_files and file_bytes + self._evictable_bytes > self.capacity_bytes:
            _, path, size = self._evictable_files.pop()
            self._evictable_bytes -= size
            with suppress(OSError):  # Windows cannot delete a file that is in use
                path.unlink()
