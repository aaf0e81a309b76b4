"""Groups from file and directory names: `clip7/frame_0012.jpg`, `patient3_left.png`, `cat_jpg.rf.HASH.jpg`."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from toolkit.data.layouts.name_tokens import FILLER_WORDS, PERSON_WORDS, SOURCE_WORDS, SPLIT_WORDS, tokenize_name

DEVICE_WORDS = frozenset({"cam", "camera", "station", "line", "webcam"})
GENERIC_WORDS = frozenset({*FILLER_WORDS, *SPLIT_WORDS, "frames", "slices", "video", "videos", "extracted", "raw"})
ID_TEMPLATE = r"(?<![a-z])({})[ _-]?(?:id[ _-]?)?([a-z]?\d+)"
PERSON_ID = re.compile(ID_TEMPLATE.format("|".join((*PERSON_WORDS, "subj", "sub(?=-)"))))
SOURCE_ID = re.compile(ID_TEMPLATE.format("|".join(SOURCE_WORDS)))
FRAME_NAME = re.compile(r"(.*?)(?:(?:frame|frm|slice)[ ._-]?|(?<=_mp4|_mov|_avi|_mkv)[_-])\d+.*")
ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+")
# A cheap test that a file name can match one of the patterns above.
FILE_NAME_HINTS = (*PERSON_WORDS, *SOURCE_WORDS, "sub", "frame", "frm", "slice", "_mp4", "_mov", "_avi", "_mkv", ".rf.")
# `P017`, `0042` or a hexadecimal ID, but not a year. These name a source only where a class has many of them.
CODE_DIRECTORY = re.compile(r"(?!(19|20)\d\d$)([a-z]{0,2}[ _-]?\d+|(?=.*\d)[0-9a-f-]{8,})")
MIN_CODE_DIRECTORY_COUNT = 5
GroupKey = tuple[str, ...]


def find_name_groups(paths: Sequence[str], labels: Sequence[str], splits: Sequence[int]) -> np.ndarray:
    """Return, for each image, an index that it shares with the images whose paths name the same source."""
    directories, file_names = zip(*(path.rpartition(os.sep)[::2] for path in paths), strict=True)
    drives = {os.path.splitdrive(directory)[0] for directory in set(directories)}
    root = os.path.commonpath(set(directories)) if len(drives) == 1 else ""
    subdirectories = {
        (directory, label): tuple(
            part for part in directory[len(root) :].lower().split(os.sep) if part and not _is_generic(part, label)
        )
        for directory, label in dict.fromkeys(zip(directories, labels, strict=True))
    }
    all_names = "/".join(file_names).lower()
    has_hint = any(hint in all_names for hint in FILE_NAME_HINTS)
    if not has_hint and not any(subdirectories.values()):
        return np.arange(len(paths))
    code_directories = {
        (label, parts[0]) for (_, label), parts in subdirectories.items() if _starts_with_code_directory(parts)
    }
    code_counts = Counter(label for label, _ in code_directories)
    keys, relative_paths = [], []
    for directory, file_name, label in zip(directories, file_names, labels, strict=True):
        parts = subdirectories[directory, label]
        stem = file_name.rpartition(".")[0].lower()
        key = _parse_group_key(parts, stem if has_hint else "", label)
        if key is None and _starts_with_code_directory(parts) and code_counts[label] >= MIN_CODE_DIRECTORY_COUNT:
            key = ("directory", label, parts[0])
        keys.append(key)
        relative_paths.append((*parts, stem))
    if len(set(keys)) == 1:  # a key shared by the whole data set is not a group
        return np.arange(len(paths))
    # The same name in two classes or splits, such as clip1/frame_0, shows that the numbering restarts in each.
    # A person keeps one number in every class.
    scopes = [
        (split, "" if key and key[0] == "person" else label)
        for key, label, split in zip(keys, labels, splits, strict=True)
    ]
    first_scopes = dict(zip(relative_paths, scopes, strict=True))
    restarted_keys = {
        key for key, path, scope in zip(keys, relative_paths, scopes, strict=True) if first_scopes[path] != scope
    }
    group_indices: dict[object, int] = {}
    return np.array(
        [
            index if key is None else group_indices.setdefault((key, scope if key in restarted_keys else None), index)
            for index, (key, scope) in enumerate(zip(keys, scopes, strict=True))
        ]
    )


def _starts_with_code_directory(subdirectories: GroupKey) -> bool:
    return bool(subdirectories and CODE_DIRECTORY.fullmatch(subdirectories[0]))


@lru_cache(1024)
def _is_generic(name: str, label: str) -> bool:
    """Return whether `name` consists only of the class, split, camera and generic words."""
    remainder = re.sub(rf"(?<![^\W_]){re.escape(label.lower())}(?![^\W_])", "", name, count=1)
    if remainder != name and label.isdigit():
        remainder = name if remainder.strip(" ._-") else ""  # `clip_1` is not the class `1`
    tokens = set(tokenize_name(remainder))
    if not tokens <= GENERIC_WORDS | DEVICE_WORDS:
        return False
    return not re.search(r"\d", remainder) or bool(tokens - {"video", "img", "image", "v"})


def _parse_group_key(subdirectories: GroupKey, stem: str, label: str) -> GroupKey | None:
    """Return the source that a lowercase file `stem` or its `subdirectories` name, the broadest kind first."""
    roboflow_match = ROBOFLOW_NAME.fullmatch(stem)
    stem = roboflow_match[1] if roboflow_match else stem
    if key := _find_identifier(PERSON_ID, subdirectories, stem, label):
        return ("person", *key[-2:])
    if key := _find_identifier(SOURCE_ID, subdirectories, stem, label):
        return ("source", *key)
    if frame_match := FRAME_NAME.fullmatch(stem):
        prefix = frame_match[1].strip(" ._-")
        if key := (*subdirectories, *([] if _is_generic(prefix, label) else [prefix])):
            return ("frames", *key)
    return ("roboflow", label, *subdirectories, stem) if roboflow_match else None


def _find_identifier(pattern: re.Pattern[str], subdirectories: GroupKey, stem: str, label: str) -> GroupKey | None:
    """Return the outermost match of `pattern` as its parent directories, its word and its number."""
    for depth, name in enumerate((*subdirectories, stem)):
        match = pattern.search(name)
        # A stem such as `case_12` only numbers the image, and `subject01` may be the class.
        if match and match[0] != label.lower() and (depth < len(subdirectories) or match[0] != name):
            return (*subdirectories[:depth], match[1], match[2].lstrip("0"))
    return None
