"""One source's settings for a model, and the precedence among several sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import CropMode, Interpolation
from toolkit.records.sizes import Size

OPTIONS = "the options"
# The settings that messages name. The others follow from the input's shape or are checked against it.
SETTING_NAMES = {
    "classes": "class names",
    "resizing": "resizing",
    "scaling": "pixel scaling",
    "bgr": "channel order",
}


@dataclass(frozen=True)
class Scaling:
    """The pixel range and the normalization. They are one setting, since the mean and std are in that range's units."""

    max_pixel_value: Literal[1, 255] | None = None
    normalization: Normalization | None = None


@dataclass(frozen=True)
class Resizing:
    """The input size, and the fields of `PreprocessingConfig` that resize an image to it."""

    size: Size
    crop: float
    crop_mode: CropMode | None = None
    interpolation: Interpolation = "bilinear-antialias"


@dataclass(frozen=True)
class Declaration:
    """The settings that `source` gives. None means that it does not give that setting."""

    source: str  # as a message names it
    classes: tuple[str, ...] | None = None
    resizing: Resizing | None = None
    scaling: Scaling | None = None
    bgr: bool | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    channels: int | None = None
    note: str | None = None  # a sentence on what was ignored or approximated


def find_source(declarations: Sequence[Declaration], setting: str) -> Declaration | None:
    """Return the first of `declarations` that gives `setting`."""
    return next((item for item in declarations if getattr(item, setting) is not None), None)


def get_setting(declarations: Sequence[Declaration], setting: str) -> Any:
    return getattr(find_source(declarations, setting), setting, None)


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def describe_sources(declarations: Sequence[Declaration]) -> list[str]:
    """Return sentences that name the source of each setting, and each setting that an option replaced."""
    names_by_source: dict[str, list[str]] = {}
    replaced = []
    for setting, name in SETTING_NAMES.items():
        sources = [item.source for item in declarations if getattr(item, setting) is not None]
        if sources[:1] != [OPTIONS] and sources:
            names_by_source.setdefault(sources[0], []).append(name)
        elif len(sources) > 1:
            replaced.append(f"the {name} from {sources[1]}")
    read = [f"the {_join_names(names)} from {source}" for source, names in names_by_source.items()]
    sentences = [f"Read {'; '.join(read)}."] if read else []
    if replaced:
        sentences.append(f"The options replace {'; '.join(replaced)}.")
    return sentences + [item.note for item in declarations if item.note]
