"""Resolving the image names in a table to file paths."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from toolkit.data.dataset import TRAIN
from toolkit.data.directories import DirectoryTree, is_image_name, normalize_name
from toolkit.data.layouts.name_tokens import get_base_name, parse_split_name
from toolkit.errors import ToolkitError, format_truncated_list


def resolve_relative_path(directory: Path, cell: str) -> str:
    """Resolve `cell` against `directory`, with either path separator and either Unicode normalization form."""
    posix_path = cell.replace("\\", "/")
    forms = (posix_path, unicodedata.normalize("NFC", posix_path), unicodedata.normalize("NFD", posix_path), cell)
    paths = [os.path.normpath(os.path.join(directory, os.fsdecode(form.encode()))) for form in dict.fromkeys(forms)]
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


class ImageLocator:
    """Finds images under `directory` by file name, with or without the extension and the parent directories."""

    def __init__(self, tree: DirectoryTree, directory: str) -> None:
        self.tree = tree
        self.directory = directory

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        paths_by_name = defaultdict(list)
        for path in self.tree.list_images(self.directory):
            name = get_base_name(path)
            paths_by_name[name].append(path)
            paths_by_name[os.path.splitext(name)[0]].append(path)
        return dict(paths_by_name)

    def has_image(self, cell: str) -> bool:
        return _split_path(cell)[-1] in self._paths_by_name

    def get_directory_split(self, path: str) -> int | None:
        """Return the split that the top-level directory of `path` names, or None."""
        top_directory, separator, _ = path.removeprefix(self.directory + os.sep).partition(os.sep)
        return parse_split_name(top_directory) if separator else None

    def create_resolver(self, table_path: Path, cells: Sequence[str]) -> Callable[[str, int], str]:
        """Return a function from (cell, row's split) to a path. It searches unless the first `cells` are paths."""
        if any(os.path.isfile(resolve_relative_path(table_path.parent, cell)) for cell in cells[:20]):
            return lambda cell, _: resolve_relative_path(table_path.parent, cell)
        return lambda cell, split: self._search_by_name(table_path, cell, split)

    def _search_by_name(self, table_path: Path, cell: str, split: int) -> str:
        parts = _split_path(cell)
        paths = self._paths_by_name.get(parts[-1], [])
        if len(paths) < 2:  # decoding reports missing files
            return paths[0] if paths else resolve_relative_path(table_path.parent, cell)

        def score_path(path: str) -> tuple[int, bool, bool]:
            common_parents = takewhile(bool, map(str.__eq__, reversed(_split_path(path)[:-1]), reversed(parts[:-1])))
            directory_split = self.get_directory_split(path)
            return sum(common_parents), directory_split == split, directory_split in (None, TRAIN)

        best_score = max(map(score_path, paths))
        if len(paths := [path for path in paths if score_path(path) == best_score]) > 1:
            extension = "" if is_image_name(cell) else " and extension"
            raise ToolkitError(
                f"{cell} in {table_path} could be {format_truncated_list(paths, 3)}. "
                f"Write its directory{extension} in the table."
            )
        return paths[0]


def _split_path(cell: str) -> list[str]:
    return normalize_name(cell).replace("\\", "/").split("/")
