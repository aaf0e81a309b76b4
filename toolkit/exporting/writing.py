"""Serializes models with their card and checksum, and renames stale files from earlier exports."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from toolkit import __version__, files
from toolkit.errors import ToolkitError
from toolkit.records.cards import PRECISIONS, ModelCard
from toolkit.runtime.checksum import CARD_KEY, CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, embed_checksum
from toolkit.runtime.graph import PROBABILITIES, Graph
from toolkit.runtime.locate import validate_precision
from toolkit.runtime.model import read_model

MIN_IR_VERSION = 4  # the first in which an initializer need not be a graph input


def get_precision_paths(path: Path, precisions: Iterable[str]) -> dict[str, Path]:
    """Map the first of `precisions` to `path`, and the others to siblings such as model.int8.onnx."""
    first_precision, *others = dict.fromkeys(map(validate_precision, precisions))
    stem = path.stem.removesuffix(f".{first_precision}")
    return {first_precision: path} | {
        precision: path.with_name(f"{stem}.{precision}{path.suffix}") for precision in others
    }


def require_replaceable(paths: Iterable[Path]) -> None:
    """Raise ToolkitError if one of the generated `paths` is an existing file that export did not write."""
    for path in paths:
        if path.exists() and read_card(path) is None:
            raise ToolkitError(f"{path} exists, and has no toolkit metadata. Move it, or pass another path to -o.")


def serialize_with_card(model: onnx.ModelProto, card: ModelCard, *, verified: bool = True) -> bytes:
    """Serialize `model` with `card`. Only a `verified` graph gets the checksum, which certifies the card's sizes."""
    if card.data:
        card = replace(card, data=card.data.copy_without_paths())
    score_type = PROBABILITIES if card.takes_pixels else Graph(model).infer_score_type(model.graph.output[0].name)
    card = replace(card, score_type=score_type)
    annotated = onnx.ModelProto()
    annotated.CopyFrom(model)
    annotated.ir_version = _find_lowest_ir_version(model)
    annotated.producer_name = "toolkit"
    annotated.producer_version = __version__
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key != CHECKSUM_KEY}
    metadata[CARD_KEY] = files.to_json(card, 0).decode().strip()
    onnx.helper.set_model_props(annotated, metadata | ({CHECKSUM_KEY: CHECKSUM_PLACEHOLDER} if verified else {}))
    return embed_checksum(annotated.SerializeToString()) if verified else annotated.SerializeToString()


def _find_lowest_ir_version(model: onnx.ModelProto) -> int:
    """Return the lowest IR version that can represent `model`. A runtime refuses any version newer than its own."""
    opset_ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    # Local functions depend on the IR version, and not on the opset.
    return max(opset_ir_version, model.ir_version if model.functions else MIN_IR_VERSION)


def rename_stale_files(
    paths: Mapping[str, Path],
    card: ModelCard,
    written_paths: set[Path],
    inaccurate_precisions: set[str],
    source_paths: set[Path],
) -> list[str]:
    """Rename sibling files that could be mistaken for other precisions of this export. Returns a note for each.

    Another model's file is stale if there are `written_paths`. This model's file is stale if its precision is one of
    `inaccurate_precisions`. `source_paths` are never renamed.
    """
    first_precision = next(iter(paths))
    notes = []
    for precision, path in get_precision_paths(paths[first_precision], (first_precision, *PRECISIONS)).items():
        if path in written_paths | source_paths or not path.is_file():
            continue
        if (existing_card := read_card(path)) is None:
            if written_paths:
                notes.append(f"{path} was not made by this export, and is left as it is.")
            continue
        is_stale = precision in inaccurate_precisions if is_same_model(existing_card, card) else bool(written_paths)
        if is_stale:
            stale_paths = (path.with_name(f"{path.name}.stale{number or ''}") for number in itertools.count())
            new_path = path.rename(next(candidate for candidate in stale_paths if not candidate.exists()))
            notes.append(f"{path} was from an earlier export, and is now {new_path.name}.")
    return notes


def read_card(path: Path) -> ModelCard | None:
    """Return the card of the file at `path`, or None if the file is missing, unreadable or has no card."""
    try:
        return read_model(path).card
    except ToolkitError:
        return None


def is_same_model(first: ModelCard, second: ModelCard) -> bool:
    return _get_model_identity(first) == _get_model_identity(second)


def _get_model_identity(card: ModelCard) -> object:
    """Return the fields of `card` that are the same in every precision of one model."""
    resize = card.preparation.crop, card.preparation.crop_mode, card.preparation.resize
    decision = card.classes, card.min_recall
    return card.weights_sha256, decision, card.mean, card.std, card.main_size, resize, card.takes_pixels
