"""Validates the requested extra outputs and required recall, and selects their images, before any file is written."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from toolkit.data.dataset import TEST, TRAIN, VALIDATION
from toolkit.data.splits import MAX_VALIDATION_IMAGES, Splits, sample_stratified
from toolkit.errors import DataUnavailableError, ExportError, format_truncated_list
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.ood import MIN_VALIDATION_IMAGES
from toolkit.evaluation.required_recall import compute_min_image_count
from toolkit.exporting.outputs.editor import GraphEditor
from toolkit.exporting.outputs.head import find_head
from toolkit.exporting.outputs.recall import remove_logit_bias
from toolkit.exporting.outputs.verification import generate_input, list_shapes
from toolkit.records.cards import ModelCard
from toolkit.records.extra_outputs import EXTRA_OUTPUTS, HEATMAP, OOD_SCORE, RequiredRecall
from toolkit.records.sizes import Size
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner

MAX_TRAINING_IMAGES = 4000  # for the class means and the covariance
MIN_TRAINING_IMAGES_PER_CLASS = 10  # raises MAX_TRAINING_IMAGES for many classes
EXAMPLE_BATCH_SIZE = 4


@dataclass(frozen=True)
class OutputOptions:
    extra_outputs: tuple[str, ...] = ()  # in the order of EXTRA_OUTPUTS
    min_recall: RequiredRecall | None = None

    def __bool__(self) -> bool:
        return bool(self.extra_outputs or self.min_recall)

    def merge_with_card(self, card: ModelCard) -> "OutputOptions":
        """Add the options that the file of `card` was exported with. A new `min_recall` replaces that file's."""
        names = tuple(name for name in EXTRA_OUTPUTS if name in (*self.extra_outputs, *card.extra_outputs))
        return OutputOptions(names, self.min_recall or card.min_recall)


NO_OUTPUT_OPTIONS = OutputOptions()


def remove_output_steps(graph: onnx.ModelProto, card: ModelCard, model: Model) -> tuple[onnx.ModelProto, ModelCard]:
    """Return `graph` and its `card` as they were before `apply_output_steps`."""
    editor = GraphEditor(graph, model)
    editor.graph.outputs[:] = [value for value in editor.graph.outputs if value.name not in card.extra_outputs]
    remove_logit_bias(editor)
    return editor.build_model(), replace(
        card, extra_outputs=(), ood_calibration=None, min_recall=None, recall_shift=None
    )


class OutputPlan:
    """What the steps need in every precision. Raises ToolkitError if `options` cannot be applied to `model`."""

    def __init__(self, model: Model, options: OutputOptions, size: Size, find_splits: Callable[[], Splits]) -> None:
        self.model = model
        self.options = options
        self._find_splits = find_splits
        if size == "native":
            raise ExportError("--extra-outputs and --min-recall need one input size, so it cannot be native.")
        if options.min_recall:
            self._validate_recall(options.min_recall)
        if OOD_SCORE in options.extra_outputs:
            self._validate_ood_images()
        main_shape, *shapes = list_shapes(model, model.preparation.get_typical_shape(size))
        fixed_batch_size = Runner(model, spin=False).find_fixed_batch(main_shape)
        self.inputs = [  # the input tensors for verification; the first has the main size
            generate_input(model, fixed_batch_size or EXAMPLE_BATCH_SIZE, main_shape),
            *(generate_input(model, fixed_batch_size or 1 + index % 2, shape) for index, shape in enumerate(shapes)),
        ]
        editor = GraphEditor(onnx.load(model.path), model)
        if options.min_recall or {OOD_SCORE, HEATMAP} & set(options.extra_outputs):
            logits = editor.find_logits()
            if editor.compute_tensors([logits], self.inputs[0])[logits].size == len(self.inputs[0]):
                raise ExportError("The network has one logit. ood_score, heatmap and --min-recall need one per class.")
        if HEATMAP in options.extra_outputs:
            find_head(editor, self.inputs[0])

    @cached_property
    def _splits(self) -> Splits:
        try:
            return self._find_splits()
        except DataUnavailableError as error:
            option = "--min-recall" if self.options.min_recall else OOD_SCORE
            raise DataUnavailableError(f"{option} is fitted on labelled images. {error}") from error

    @cached_property
    def training_images(self) -> ImageSet:
        count = max(MAX_TRAINING_IMAGES, MIN_TRAINING_IMAGES_PER_CLASS * len(self._splits.dataset.classes))
        return self._sample_split(TRAIN, count)

    @cached_property
    def validation_images(self) -> ImageSet:
        """All of them for a required recall, whose class may be rare."""
        return self._sample_split(VALIDATION, None if self.options.min_recall else MAX_VALIDATION_IMAGES)

    @cached_property
    def test_images(self) -> ImageSet:
        return self._sample_split(TEST, None)

    def _sample_split(self, split: int, count: int | None) -> ImageSet:
        splits = self._splits
        return ImageSet(splits, sample_stratified(splits.get_indices(split), splits.labels, count))

    def get_class_index(self, label: str) -> int:
        """Return the output index of the class `label`, by the model's names or else by the data set's."""
        splits = None if self.model.classes else self._splits
        classes = splits.dataset.classes if splits else self.model.classes or ()
        if label not in classes:
            raise ExportError(
                f"--min-recall names {label!r}, but the classes are {format_truncated_list(classes, 20)}."
            )
        index = classes.index(label)
        return int(splits.labels[np.argmax(splits.dataset.labels == index)]) if splits else index

    def _validate_recall(self, requirement: RequiredRecall) -> None:
        class_index = self.get_class_index(requirement.label)
        image_count = np.count_nonzero(self.validation_images.labels == class_index)
        if image_count < (min_count := compute_min_image_count(requirement.recall)):
            raise ExportError(
                f"Too few validation images of {requirement.label}: a recall of {requirement.recall:g} needs at least "
                f"{min_count:,}, even if none is missed, and there are {image_count:,}.\n"
                "Add validation images of that class, or require a lower recall."
            )

    def _validate_ood_images(self) -> None:
        if not len(self.training_images) or len(self.validation_images) < MIN_VALIDATION_IMAGES:
            raise ExportError(
                f"{OOD_SCORE} needs training images and at least {MIN_VALIDATION_IMAGES} validation images, but "
                f"{self._splits.dataset.name} has {len(self.training_images):,} and {len(self.validation_images)}.\n"
                "Pass --dataset with more images of the model's classes, including some that it was not trained on."
            )
