"""Directory traversal: image file suffixes, ignored names, and symbolic links."""

import heapq
import os
import unicodedata
from functools import cached_property
from pathlib import Path

from toolkit.errors import ToolkitError, format_truncated_list
from toolkit.files import escape_file_name
from toolkit.progress import LogMessage, ProgressCallback

# Includes formats that cannot be opened, so that they are reported as unreadable and not skipped.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .dib .tif .tiff .gif .avif .ppm .pgm .pbm .pnm .mpo .apng "  # noqa: SIM905
    ".heic .heif .hif .jxl .jp2 .j2k .psd .tga .exr .hdr .ico .svg .eps .dcm .qoi .pcx "
    ".raw .dng .cr2 .cr3 .nef .arw .orf .rw2 .raf".split()
)
IGNORED_NAMES = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"})
DirectoryEntries = tuple[list[os.DirEntry[str]], list[os.DirEntry[str]]]


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def normalize_name(name: str) -> str:
    """Return `name` as printable NFC text, so that it is equal on every operating system."""
    return unicodedata.normalize("NFC", escape_file_name(name))


def reject_broken_links(paths: list[str]) -> None:
    """Raise ToolkitError if any of `paths` is a broken symbolic link, since its target's data would be missing."""
    links = filter(os.path.islink, paths)
    if broken_links := [f"{link} -> {os.readlink(link)}" for link in links if not os.path.exists(link)]:
        raise ToolkitError(
            f"Broken link(s): {format_truncated_list(broken_links, 3)}. Restore each target, or remove the link."
        )


def _scan_directory(directory: str) -> DirectoryEntries:
    """Return the subdirectories and the files of `directory`, each in a platform-independent order."""
    with os.scandir(directory) as entries:
        visible_entries = [
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in IGNORED_NAMES
        ]
    visible_entries.sort(key=lambda entry: normalize_name(entry.name))
    reject_broken_links([entry.path for entry in visible_entries if entry.is_symlink()])
    subdirectories = [entry for entry in visible_entries if entry.is_dir()]
    return subdirectories, [entry for entry in visible_entries if not entry.is_dir()]


class DirectoryTree:
    """The directories and files under `root`, scanned on first use."""

    def __init__(self, root: str, progress: ProgressCallback) -> None:
        self.root = root
        self._progress = progress
        self._partitioned_files: dict[str, tuple[list[str], list[str]]] = {}

    @cached_property
    def _entries_by_directory(self) -> dict[str, DirectoryEntries]:
        """The entries of each directory under `root`.

        Each real directory is scanned once, by the path with the fewest symbolic links. Other paths to it are empty.
        """
        entries_by_directory: dict[str, DirectoryEntries] = {}
        visited: set[Path] = set()
        skipped_links = []
        queue: list[tuple[int, int, str, tuple[Path, ...]]] = [(0, 0, self.root, ())]
        while queue:
            link_count, depth, directory, ancestors = heapq.heappop(queue)
            real_path = Path(os.path.realpath(directory))
            if real_path in visited or any(real_path in ancestor.parents for ancestor in ancestors):
                entries_by_directory[directory] = [], []
                skipped_links.append(directory)
                continue
            visited.add(real_path)
            entries_by_directory[directory] = _scan_directory(directory)
            for child in entries_by_directory[directory][0]:
                heapq.heappush(queue, (link_count + child.is_symlink(), depth + 1, child.path, (*ancestors, real_path)))
        if skipped_links:
            self._progress(
                LogMessage(
                    f"Skipped {len(skipped_links):,} link(s) to a parent or an already scanned directory: "
                    f"{format_truncated_list(skipped_links, 3)}"
                )
            )
        return entries_by_directory

    def list_subdirectories(self, directory: str) -> list[str]:
        return [child.path for child in self._entries_by_directory[directory][0]]

    def list_image_subdirectories(self, directory: str) -> list[str]:
        return [child for child in self.list_subdirectories(directory) if self.list_images(child)]

    def list_files(self, directory: str) -> list[str]:
        return [file.path for file in self._entries_by_directory[directory][1]]

    def list_images(self, directory: str) -> list[str]:
        """Return the image files at any depth under `directory`."""
        return self._partition_files(directory)[0]

    def list_other_files(self, directory: str) -> list[str]:
        return self._partition_files(directory)[1]

    def _partition_files(self, directory: str) -> tuple[list[str], list[str]]:
        if directory not in self._partitioned_files:
            image_paths, other_paths = list[str](), list[str]()
            for file in self._entries_by_directory[directory][1]:
                (image_paths if is_image_name(file.name) else other_paths).append(file.path)
            for child in self.list_subdirectories(directory):
                image_paths += self.list_images(child)
                other_paths += self.list_other_files(child)
            self._partitioned_files[directory] = image_paths, other_paths
        return self._partitioned_files[directory]


def find_images(directory: str, progress: ProgressCallback) -> list[str]:
    """Return the image files at any depth under `directory`, and report the other files to `progress`."""
    tree = DirectoryTree(directory, progress)
    report_skipped_files(tree.list_other_files(directory), progress)
    return tree.list_images(directory)


def report_skipped_files(skipped_paths: list[str], progress: ProgressCallback) -> None:
    if skipped_paths:
        progress(
            LogMessage(
                f"Skipped {len(skipped_paths):,} file(s) without an image extension: "
                f"{format_truncated_list(skipped_paths, 3)}"
            )
        )
