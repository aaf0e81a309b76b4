"""Decoding of stored records, with migration from earlier formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from toolkit.errors import ToolkitError, summarize_error

Document = dict[str, Any]  # a record as decoded JSON


def _migrate_recipe_1_to_2(recipe: Document) -> None:
    """Format 2 renames three fields, and stores two values that were constants of the training loop."""
    size_weights = recipe.get("size_weights", [1.0])
    recipe["mixed_phase"] = recipe.pop("settle", 0.0)
    recipe["mixed_weights"] = [1.0] * len(size_weights) if recipe.pop("settle_evenly", True) else size_weights
    recipe["zero_sum"] = ["head.hidden.weight"] if recipe.pop("centre_hidden", False) else []
    recipe["muon_layers"] = "stages"
    recipe["joint_norm"] = True


def _migrate_run_1_to_2(run: Document) -> None:
    run["network"]["source"] = "built-in"
    _migrate_recipe_1_to_2(run["recipe"])


def _migrate_study_runs(study: Document) -> None:
    """A study has the format of its runs."""
    for run in study["records"]:
        _migrate(run, "RunRecord", study["format"] + 1)


def _migrate_crossval_result_1_to_2(result: Document) -> None:
    for model in result["models"]:
        _migrate_recipe_1_to_2(model["recipe"])


def _keep_fields(document: Document) -> None:
    """The next format adds fields. Their defaults keep this format's behavior; its readers would ignore them."""


def _rename_undecided_verdict(accuracy_check: Document) -> None:
    if accuracy_check["verdict"] == "undecided":
        accuracy_check["verdict"] = "inconclusive"


def _migrate_card_1_to_2(card: Document) -> None:
    """Format 2 renames a verdict, and adds fields whose defaults are the behavior of format 1."""
    for accuracy_check in card.get("gates", ()):
        _rename_undecided_verdict(accuracy_check)


def _migrate_tune_result_1_to_2(result: Document) -> None:
    if result["test"]:
        _rename_undecided_verdict(result["test"])


# (record type, format) -> the function that rewrites such a document, in place, into the next format.
MIGRATIONS: dict[tuple[str, int], Callable[[Document], None]] = {
    ("RunRecord", 1): _migrate_run_1_to_2,
    ("RunRecord", 2): _keep_fields,
    ("RunRecord", 3): _keep_fields,
    ("Study", 1): _migrate_study_runs,
    ("Study", 2): _migrate_study_runs,
    ("Study", 3): _migrate_study_runs,
    ("ModelCard", 1): _migrate_card_1_to_2,
    ("ModelCard", 2): _keep_fields,
    ("BenchResult", 1): _keep_fields,
    ("TuneResult", 1): _migrate_tune_result_1_to_2,
    ("CrossvalResult", 1): _migrate_crossval_result_1_to_2,
}


def _migrate(document: Document, type_name: str, target_format: int) -> Document:
    for version in range(document["format"], target_format):
        MIGRATIONS[type_name, version](document)
        document["format"] = version + 1
    return document


@dataclass(frozen=True)
class _FormatHeader:
    format: int


def from_json[Record](data: bytes | str, record_type: type[Record], origin: object) -> Record:
    """Decode and validate `data` as `record_type`, migrating it from an earlier format if necessary.

    `record_type.format` is the latest supported format. `origin` identifies the data in error messages.
    """
    latest_format = getattr(record_type, "format", None)
    try:
        text = data.decode("utf-8-sig") if isinstance(data, bytes) else data
        version = msgspec.json.decode(text, type=_FormatHeader).format
        if latest_format and version > latest_format:
            raise ToolkitError(
                f"{origin} has format {version}, and this toolkit reads up to {latest_format}. Upgrade toolkit."
            )
        if latest_format and version < latest_format:
            return msgspec.convert(
                _migrate(msgspec.json.decode(text), record_type.__name__, latest_format), record_type
            )
        return msgspec.json.decode(text, type=record_type)
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError, AttributeError, KeyError) as error:
        raise ToolkitError(
            f"{origin} is damaged or is another kind of file ({summarize_error(error)}). Restore it or make it again."
        ) from error
