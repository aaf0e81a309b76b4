"""The objective: which candidates are accepted, and how they rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.tuning.candidates import Candidate
from toolkit.tuning.networks import is_checked_for


@dataclass(frozen=True)
class Objective:
    """Minimize latency while retaining the fraction `keep` of the accuracy of `baseline`.

    With `max_latency_ms`, maximize accuracy instead, while the p90 latency is within that limit.
    """

    baseline: Candidate
    keep: float
    max_latency_ms: float | None = None

    @property
    def target_accuracy(self) -> float:
        return 0.0 if self.max_latency_ms else self.keep * self.baseline.accuracy

    def is_met_by(self, candidate: Candidate) -> bool:
        return self.get_rejection_reason(candidate) is None

    def get_rejection_reason(self, candidate: Candidate) -> str | None:
        """None if `candidate` is accepted."""
        if self.max_latency_ms:
            return None if candidate.p90_bound <= self.max_latency_ms else "rejected: p90 may exceed the limit"
        if candidate.assessment is None or candidate.has_same_graph_and_size(self.baseline):
            return None
        # Export's accuracy check of the baseline in a lower precision uses more images than validation has.
        is_checked = (
            candidate.network is self.baseline.network
            and candidate.size == self.baseline.size
            and is_checked_for(candidate.model, self.keep)
        )
        if is_checked and candidate.assessment.verdict == "inconclusive":
            return None
        return candidate.assessment.describe_rejection()

    def describe_bound(self, candidate: Candidate) -> str:
        """The confidence bound that decides whether the evaluated `candidate` is accepted, and its limit."""
        if self.max_latency_ms:
            return f"p90 bound {candidate.p90_bound:.3g} ms (limit {self.max_latency_ms:g})"
        assert candidate.assessment is not None
        margin = candidate.assessment.accuracy.margin
        return f"drop bound {100 * candidate.assessment.drop_bound:.2f} points (limit {100 * margin:.2f})"

    def rank_candidates(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """The accepted `candidates`, best first. If none is accepted, all of them by latency."""
        accepted = [candidate for candidate in candidates if self.is_met_by(candidate)]
        if accepted and self.max_latency_ms:
            return sorted(accepted, key=lambda candidate: (-candidate.accuracy, candidate.p50))
        return sorted(accepted or candidates, key=lambda candidate: candidate.p50)
