"""The stored result of comparing a faster model's accuracy with its reference's."""

from dataclasses import dataclass
from typing import Literal

from toolkit.records.sizes import Size

DEFAULT_KEEP_ACCURACY = 0.99  # the fraction of the fp32 accuracy that a faster model must retain


@dataclass(frozen=True)
class AccuracyCheckResult:
    """The result of a paired comparison of a candidate's accuracy with a reference's, at one input size."""

    size: Size
    verdict: Literal["passed", "failed", "inconclusive"]
    measure: Literal["accuracy", "balanced accuracy", "agreement"]
    reference: float
    candidate: float
    lost: int
    gained: int
    total: int
    fallen_classes: tuple[int, ...] = ()
    # For a lower precision, over `images` images outside the test split and their shifted copies:
    agreement: float | None = None
    distance: float | None = None  # the change in the logits, as a fraction of the top-2 margin
    images: int | None = None
    distance_limit: float | None = None  # set only if `distance` decided the verdict
    keep: float = DEFAULT_KEEP_ACCURACY  # the fraction of `reference` that was required
    interval: tuple[float, float] | None = None  # 95% interval of `candidate - reference`, shifted copies included
    embedding_similarity: float | None = None  # the mean cosine similarity to the fp32 embedding, if the file has one
