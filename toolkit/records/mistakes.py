"""The result of `toolkit mistakes`."""

from dataclasses import dataclass, field
from typing import Literal

from toolkit.records.bench_results import ClassMetrics
from toolkit.records.representation import SequenceRecord, format_record
from toolkit.records.sizes import Size


@dataclass(frozen=True)
class Neighbor:
    """A training image that resembles a misclassified one."""

    path: str
    label: str  # in the data set
    similarity: float  # the cosine similarity of the two embeddings


@dataclass(frozen=True)
class Mistake:
    path: str  # for an image without a file, its split and its index in that split
    truth: str
    label: str  # the predicted class
    probability: float
    other_label: str | None = None  # the class predicted by the `against` model
    other_probability: float | None = None
    neighbors: tuple[Neighbor, ...] = ()  # nearest first; only if the training split is searched

    __repr__ = format_record


@dataclass(frozen=True)
class Confusion:
    truth: str
    label: str
    images: int


@dataclass(frozen=True)
class Mistakes(SequenceRecord[Mistake]):
    """Misclassified images, most confident first. With `against`, the images on which the two models disagree."""

    model: str
    precision: str
    size: Size
    against: str | None
    dataset: str
    description: str  # of the evaluated images
    images: int
    left_out: int  # images excluded because the model was trained on them
    mistakes: tuple[Mistake, ...]
    confusions: tuple[Confusion, ...]  # most frequent first
    kind: Literal["mistakes"] = "mistakes"
    format: int = 1
    unknown_classes: tuple[str, ...] = ()  # classes of the data that a model lacks; their images are not in `images`
    is_restricted: bool = False  # `images` were selected by the training images and classes of both models
    new_classes: dict[str, tuple[ClassMetrics, ...]] = field(default_factory=dict)  # by the one model that knows them

    __repr__ = format_record

    def _get_items(self) -> tuple[Mistake, ...]:
        return self.mistakes
