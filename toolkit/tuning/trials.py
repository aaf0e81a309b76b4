"""The state of the search: one `Trial` for each student, which is a network at one input size."""

import math
from dataclasses import dataclass
from enum import Enum

from toolkit.records.networks import NetworkSpec
from toolkit.records.sizes import Size, compute_area, format_size
from toolkit.tuning.search_space import get_network_name


class TrialStatus(Enum):
    """Each value is the status as shown to the user."""

    PENDING = "pending"
    RUNNING = "interrupted"  # a result shows it only after Ctrl-C

    PASSED = "accepted"
    PASSED_WITH_SHARED_WEIGHTS = "accepted with the weights trained at another size"
    PASSED_IN_FP32_ONLY = "accepted in fp32 only"
    REJECTED = "rejected"
    REJECTED_WITH_SHARED_WEIGHTS = "rejected with the weights trained at another size"
    STOPPED_EARLY = "stopped early"
    ERROR = "error"

    OVER_LATENCY_LIMIT = "over the latency limit"
    OVER_TRIAL_LIMIT = "slower students are within the latency limit"
    PRUNED_BY_PROBE = "low linear probe accuracy"
    PRUNED_BY_LATENCY = "no faster than an accepted candidate"
    PRUNED_BY_FAILURE = "a slower student was rejected"
    OUT_OF_TIME = "no time left"


SKIPPED_STATUSES = (
    TrialStatus.OVER_LATENCY_LIMIT,
    TrialStatus.OVER_TRIAL_LIMIT,
    TrialStatus.PRUNED_BY_PROBE,
    TrialStatus.PRUNED_BY_LATENCY,
    TrialStatus.PRUNED_BY_FAILURE,
    TrialStatus.OUT_OF_TIME,
)


@dataclass(frozen=True)
class TrialResult:
    """The result of one round of training and evaluation."""

    status: TrialStatus
    description: str = ""
    accuracy_gap: float | None = None  # additional accuracy needed to pass; None if no candidate was evaluated
    qat_epochs: int = 0  # quantization-aware epochs to run next; nonzero only with PASSED_IN_FP32_ONLY
    epochs: int = 0  # that were trained, which can be fewer than were requested

    @property
    def is_accepted(self) -> bool:
        return self.status in (TrialStatus.PASSED, TrialStatus.PASSED_IN_FP32_ONLY)


@dataclass(eq=False)
class Trial:
    network: NetworkSpec | str
    size: Size
    latency_ms: float  # measured before training, in the fastest precision on the fastest back end
    base_epochs: int  # of its first round of training, if the budget allows
    pretrained: bool  # all sizes of a pretrained network share one set of weights
    status: TrialStatus = TrialStatus.PENDING
    probe_accuracy: float | None = None
    trained_epochs: int = 0  # at this size, over all rounds
    result: TrialResult = TrialResult(TrialStatus.PENDING)
    gain_per_doubling: float = math.inf  # of accuracy for each doubling of the epochs; unbounded until measured

    @property
    def pixel_count(self) -> float:
        return compute_area(self.size)

    @property
    def name(self) -> str:
        return get_network_name(self.network)

    @property
    def skip_reason(self) -> str | None:
        return self.status.value if self.status in SKIPPED_STATUSES else None

    def record_shared_result(self, result: TrialResult) -> None:
        """Record the evaluation of weights that were trained at another size.

        A rejected trial is no longer pending: training at its own size gains less than a different network may.
        """
        if result.is_accepted:
            self.status = TrialStatus.PASSED_WITH_SHARED_WEIGHTS
        elif self.status in (TrialStatus.PENDING, TrialStatus.REJECTED_WITH_SHARED_WEIGHTS):
            self.status = TrialStatus.REJECTED_WITH_SHARED_WEIGHTS
            self.result = TrialResult(self.status, accuracy_gap=result.accuracy_gap)

    def __str__(self) -> str:
        return f"{self.name} at {format_size(self.size)}"

    def describe(self) -> str:
        """The status, with the measurements that decided it."""
        if self.skip_reason:
            probe = f" ({self.probe_accuracy:.1%})" if self.status is TrialStatus.PRUNED_BY_PROBE else ""
            return f"not trained: {self.skip_reason}{probe}"
        if self.result.status is not self.status or not self.result.description:
            return self.status.value
        epochs = f"after {self.trained_epochs} epoch(s): " if self.trained_epochs else ""
        return epochs + self.result.description
