"""Resolves a MODEL argument, a run or an .onnx file, to files that exist and are up to date."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.files import compute_file_sha256
from toolkit.records.cards import PRECISIONS
from toolkit.records.runs import Run, find_run
from toolkit.runtime.backends import get_file_precision
from toolkit.runtime.model import NO_OVERRIDES, Model, ModelMetadataOverrides, read_model


def locate_model(model: str | os.PathLike[str] | Run) -> Run | Path:
    """Return the finished run or the file that `model` names."""
    if isinstance(model, Run):
        return model.require_finished()
    path = Path(model)
    if path.suffix.lower() == ".onnx" or path.is_file():
        if not path.is_file():
            raise ToolkitError(f"There is no file {path}.")
        return path
    return find_run(model).require_finished()


def validate_precision(precision: str) -> str:
    """Return `precision` in lower case. Raises ToolkitError if it is not a file precision."""
    if precision.lower() not in PRECISIONS:
        raise ToolkitError(f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    return precision.lower()


def read_export(run: Run, precision: str) -> Model:
    """Read the `precision` export of `run`. Raises ToolkitError if it is missing, corrupt or stale."""
    precision = get_file_precision(precision)
    path = run.get_export_path(precision)
    fix_hint = f"Run: toolkit export {run.cli_argument}" + (f" --precision {precision}" if precision != "fp32" else "")
    if not path.is_file():
        raise ToolkitError(f"{run.name} has no {precision} export. {fix_hint}")
    try:
        model = read_model(path, run.name)
    except ToolkitError as error:
        raise ToolkitError(f"{path} is damaged. {error}\n{fix_hint}") from error
    if not (model.card and model.is_verified):
        raise ToolkitError(f"{path} is damaged or was changed after it was verified. {fix_hint}")
    if model.card.weights_sha256 != run.record.weights_sha256 or model.precision != precision:
        raise ToolkitError(f"{path} is stale: it was not made from this run's weights. {fix_hint}")
    if run.weights_path.exists() and compute_file_sha256(run.weights_path) != model.card.weights_sha256:
        raise ToolkitError(
            f"{path} is stale: {run.weights_path} is damaged or was changed.\nRestore the weights. {fix_hint}"
        )
    return model


def require_overrides_used(overrides: ModelMetadataOverrides, models: Sequence[Model]) -> None:
    """Raise ToolkitError for an override that all `models` would ignore, because their metadata takes precedence."""
    if overrides.classes and all(model.classes != overrides.classes for model in models):
        raise ToolkitError(f"{models[0].name} records its own class names. Omit --classes.")
    if overrides.output and all(model.output != overrides.output for model in models):
        raise ToolkitError(f"{models[0].name} has one output, {models[0].output}. Omit --output.")
    if replace(overrides, classes=None, output=None) != NO_OVERRIDES and all(
        model.has_recorded_preprocessing for model in models
    ):
        raise ToolkitError(f"{models[0].name} records how to preprocess images. Omit the preprocessing options.")


def open_model(
    model: str | os.PathLike[str] | Run, precision: str | None = None, overrides: ModelMetadataOverrides = NO_OVERRIDES
) -> Model:
    """Read an .onnx file, or a run's export at `precision` (fp32 by default)."""
    location = locate_model(model)
    loaded = (
        read_export(location, precision or "fp32")
        if isinstance(location, Run)
        else read_model(location, overrides=overrides)
    )
    require_overrides_used(overrides, [loaded])
    if precision and get_file_precision(precision) != loaded.precision:
        raise ToolkitError(
            f"{loaded.name} is {loaded.precision}, not {precision}. Name the other file, or drop --precision."
        )
    return loaded
