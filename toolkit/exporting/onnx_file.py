"""Converts a standalone fp32 ONNX file from any exporter to int8 or fp16, without torch."""

from dataclasses import replace

import numpy as np
import onnx

from toolkit import files
from toolkit.data.dataset import TRAIN, VALIDATION, Dataset
from toolkit.data.leakage import SeenImages, create_selection_splits, load_seen_images_for_file
from toolkit.data.provenance import open_dataset_for_model
from toolkit.data.splits import Splits, split_dataset
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.preprocessing_presets import find_better_preset
from toolkit.exporting.pipeline import ExportJob, ExportReport, SourceGraph, raise_missing_dataset, write_exports
from toolkit.exporting.pixel_input.conversion import require_expressible
from toolkit.progress import LogMessage
from toolkit.records.cards import ModelCard, TensorInterface
from toolkit.records.sizes import Size
from toolkit.runtime.classifier import get_model_warning
from toolkit.runtime.graph import count_parameters
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner, get_default_size, resolve_class_count


def export_file(model: Model, job: ExportJob, size: Size | None = None) -> ExportReport:
    """Convert `model`, calibrating at `size`. The new files have its input and outputs, unless `job` changes them."""
    _validate_job(model, job)
    if warning := get_model_warning(model):
        job.progress(LogMessage(warning))
    if model.path != model.original_path:
        job.progress(LogMessage(f"The new file's output {model.output} is a tensor of scores, and no longer a ZipMap."))
    dataset = None
    if job.dataset is not None:
        data_record = model.card.data if model.card else None
        dataset = open_dataset_for_model(job.dataset, data_record, model.preparation.cap, job.progress)
        model = resolve_class_count(model, dataset)
    card = create_file_card(model, model.resolve_size(size or get_default_size(model, dataset)))
    if job.with_preprocessing:
        require_expressible(model.preparation, card.main_size)
    if model.precision == "int8":
        job = replace(job, int8_scheme=card.get_int8_scheme() or job.int8_scheme)
    original = SourceGraph(onnx.load(model.path), card, model=model)
    if dataset is None:
        return write_exports(original, job, raise_missing_dataset)
    splits = create_calibration_splits(
        dataset, card, model.class_count or 0, load_seen_images_for_file(model.card, model.path)
    )
    _require_correct_preprocessing(model, splits, card.main_size)
    return write_exports(original, job, lambda: splits)


def _validate_job(model: Model, job: ExportJob) -> None:
    new_precisions = set(job.paths) - ({model.precision} if job.with_preprocessing or job.outputs else set())
    if new_precisions and (model.precision != "fp32" or "fp32" in new_precisions):
        raise ToolkitError(
            f"From an ONNX file, export converts fp32 to int8 or fp16, and {model.name} is {model.precision}."
        )
    if any(path.exists() and path.samefile(model.original_path) for path in job.paths.values()):
        raise ToolkitError(f"The export would overwrite {model.original_path}. Pass another path to -o.")
    if new_precisions and job.dataset is None:
        raise ToolkitError(f"{model.name} needs images for calibration and the accuracy check. Pass --dataset.")


def create_file_card(model: Model, size: Size) -> ModelCard:
    """Return the card of `model` with `size` as its main size. It records how a third-party file is run."""
    if model.card and model.has_recorded_preprocessing:
        return replace(model.card, precision=model.precision, main_size=size)
    card = model.card or ModelCard(
        model.precision,
        model.classes,
        model.preparation,
        "unknown",
        size,
        (),
        files.compute_file_sha256(model.original_path),
        count_parameters(model.path),
    )
    overrides = model.overrides
    interface = TensorInterface(
        None if model.layout == "nhw" else model.layout,
        overrides.max_pixel_value,
        overrides.normalization,
        overrides.bgr,
        model.output,
    )
    return replace(
        card,
        precision=model.precision,
        classes=model.classes,
        preparation=model.preparation,
        main_size=size,
        interface=interface,
    )


def create_calibration_splits(dataset: Dataset, card: ModelCard, class_count: int, seen: SeenImages) -> Splits:
    """Split `dataset` for the accuracy check. If its classes are not the model's, there is no validation split."""
    try:
        labels = dataset.map_labels_to_outputs(card.classes, class_count)
    except ToolkitError:
        splits = split_dataset(dataset)
        return replace(splits, assignment=np.where(splits.assignment == VALIDATION, np.uint8(TRAIN), splits.assignment))
    return create_selection_splits(dataset, card.data, labels, seen)


def _require_correct_preprocessing(model: Model, splits: Splits, size: Size) -> None:
    """Raise ToolkitError if a common preprocessing is significantly more accurate than the default.

    A file calibrated on incorrectly preprocessed images would agree with fp32 on those, and fail on correct ones.
    """
    overrides = model.overrides
    has_overrides = overrides.normalization or overrides.max_pixel_value or overrides.bgr
    if model.has_recorded_preprocessing or has_overrides or VALIDATION not in splits.assignment:
        return
    images = ImageSet(splits, np.flatnonzero(np.isin(splits.assignment, (TRAIN, VALIDATION))))
    if better_options := find_better_preset(Runner(model), images, size):
        raise ToolkitError(
            f"{model.name} is clearly more accurate with {better_options}, so it probably needs that preprocessing.\n"
            "Pass those options, or --normalize none to keep the default."
        )
