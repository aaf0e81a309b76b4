"""The stored result of `crossval`."""

from dataclasses import dataclass
from typing import Literal

from toolkit.records.recipes import Recipe
from toolkit.records.representation import format_record
from toolkit.records.runs import EpochRecord
from toolkit.records.sizes import Size


@dataclass(frozen=True)
class FoldResult:
    correct: int
    total: int
    top1: float
    balanced_accuracy: float | None
    history: tuple[EpochRecord, ...]  # its test_accuracy is the held-out fold's


@dataclass(frozen=True)
class CrossvalModel:
    arch: str
    recipe: Recipe
    size: Size
    mean_top1: float
    std_top1: float
    mean_balanced_accuracy: float | None
    folds: tuple[FoldResult, ...]

    def __repr__(self) -> str:
        return format_record(self, "arch size mean_top1 std_top1 mean_balanced_accuracy")


@dataclass(frozen=True)
class AccuracyDifference:
    """The accuracy of `arch` minus that of `against`, paired by fold. Balanced accuracy on unbalanced data."""

    arch: str
    against: str
    mean: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class CrossvalResult:
    created: str
    name: str
    dataset: str
    images: int
    seed: int
    device: str
    models: tuple[CrossvalModel, ...]
    differences: tuple[AccuracyDifference, ...]
    kind: Literal["crossval"] = "crossval"
    format: int = 2
