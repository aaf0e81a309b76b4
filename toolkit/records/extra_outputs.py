"""The outputs that `export` can add to a file, and the stored results of fitting them and a required recall."""

from dataclasses import dataclass

from toolkit.records.sizes import Size

EMBEDDING, OOD_SCORE, HEATMAP = "embedding", "ood_score", "heatmap"
EXTRA_OUTPUTS = (EMBEDDING, OOD_SCORE, HEATMAP)  # in the order of a file's outputs
OOD_THRESHOLD = 0.0  # an image is unknown if its ood_score is higher; the fitted offset is part of the graph


@dataclass(frozen=True)
class OodCalibration:
    """The data that a file's `ood_score` was fitted on."""

    size: Size  # the threshold holds at this input size only
    training_images: int
    validation_images: int
    false_rejection_rate: float  # the target for new images of the known classes


@dataclass(frozen=True)
class RequiredRecall:
    label: str
    recall: float


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class on one split."""

    images: int  # of that class
    recall: float | None  # None if `images` is 0
    precision: float | None  # None if the class was never predicted
    accuracy: float  # over all classes


@dataclass(frozen=True)
class RecallShift:
    """A constant that is added to one class's logit, and the scores without and with it."""

    size: Size  # the recall holds at this input size only
    shift: float
    recall_bound: float  # the one-sided 95% lower confidence bound of the recall, from the validation images
    validation: tuple[ClassScores, ClassScores]
    test: tuple[ClassScores, ClassScores] | None  # None without test images
