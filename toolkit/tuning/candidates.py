"""A candidate: one ONNX file at one input size, with its back end, thread count and session settings."""

import math
from dataclasses import dataclass

from toolkit.evaluation.timing import Latency
from toolkit.records.settings import PLAIN_SETTINGS, SessionSettings, SettingsResult
from toolkit.records.sizes import Size
from toolkit.runtime.backends.base import Backend
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner, create_evaluation_runner
from toolkit.tuning.evidence import Assessment
from toolkit.tuning.networks import ExportedNetwork


@dataclass(eq=False)
class Candidate:
    network: ExportedNetwork
    model: Model
    size: Size
    backend: Backend
    threads: int
    settings: SessionSettings
    assessment: Assessment | None = None  # None without labelled data
    latency: Latency | None = None
    settings_results: tuple[SettingsResult, ...] = ()

    @property
    def p50(self) -> float:
        return self.latency.p50 if self.latency else math.inf

    @property
    def p90_bound(self) -> float:
        """The 95% upper confidence bound of the p90 latency. Unbounded if too few calls were timed."""
        return (self.latency.p90_bound if self.latency else None) or math.inf

    @property
    def accuracy(self) -> float:
        return self.assessment.accuracy.candidate_accuracy if self.assessment else 0.0

    @property
    def accuracy_gap(self) -> float:
        return self.assessment.accuracy_gap if self.assessment else 0.0

    def has_same_graph_and_size(self, other: "Candidate") -> bool:
        return self.model is other.model and self.size == other.size

    def create_runner(self) -> Runner:
        return Runner(self.model, self.backend, self.threads).with_settings(self.settings)

    def create_evaluation_runner(self) -> Runner:
        return create_evaluation_runner(self.model, self.backend, self.size)


def choose_search_settings(backend: Backend) -> SessionSettings:
    """The settings with which a candidate is timed until it is a finalist. A pinned shape is usually fastest."""
    return PLAIN_SETTINGS if backend.compiles_each_shape else SessionSettings("pinned")
