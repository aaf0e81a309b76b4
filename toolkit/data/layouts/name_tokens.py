"""Tokenizing the names of directories, tables and columns, and classifying the tokens."""

import os
import re

from toolkit.data.dataset import SPLIT_NAMES, TEST, UNUSED
from toolkit.data.directories import normalize_name

SPLIT_WORDS = {
    **SPLIT_NAMES,
    **dict.fromkeys(("eval", "evaluation", "holdout"), TEST),
    **dict.fromkeys(("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"), UNUSED),
}
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "jpg", "jpeg", "png", "photos", "pics"})
FILLER_WORDS = IMAGE_WORDS | {"set", "data", "dataset", "split", "dir", "folder", "files", "part", "batch", "v"}
# Entities that several images can share, the broadest first.
PERSON_WORDS = ("patient", "subject", "participant", "person", "individual", "donor")
SOURCE_WORDS = (
    *("case", "study", "exam", "session", "lesion", "specimen", "slide", "series", "recording", "video", "vid"),
    *("movie", "scene", "clip", "sequence", "seq", "burst"),
)
COMPOUND_SPLIT_NAME = re.compile(rf"\b({'|'.join(SPLIT_WORDS)})({'|'.join(FILLER_WORDS)})\b")  # as in trainset


def get_base_name(path: str) -> str:
    return normalize_name(os.path.basename(path))


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of `name`: `seg_test`, `SegTest` and `seg-test2` all give ["seg", "test"]."""
    tokens = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return COMPOUND_SPLIT_NAME.sub(r"\1 \2", " ".join(tokens)).split()


def parse_split_name(name: str) -> int | None:
    """Return the split that `name` mentions, or None for zero or several. Prediction inputs give UNUSED."""
    splits = {SPLIT_WORDS[word] for word in tokenize_name(name) if word in SPLIT_WORDS}
    if UNUSED in splits:
        return UNUSED
    return splits.pop() if len(splits) == 1 else None


def get_content_tokens(name: str) -> tuple[str, ...]:
    """Return the tokens of `name` without split and filler words: () for `train_images`, ("seg",) for `seg_test`."""
    return tuple(word for word in tokenize_name(name) if word not in SPLIT_WORDS and word not in FILLER_WORDS)


def is_generic_directory_name(name: str) -> bool:
    """Return whether the directory `name`, such as `images` or `train`, cannot be a class name."""
    return bool(tokenize_name(name)) and get_content_tokens(name) in ((), ("unknown",))


def are_shard_names(names: list[str]) -> bool:
    """Return whether `names` are numbered shards of one image set, such as `images_001` and `images_002`."""
    return len({tuple(tokenize_name(name)) for name in names}) == 1 and not FILLER_WORDS.isdisjoint(
        tokenize_name(names[0])
    )
