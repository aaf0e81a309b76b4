"""Session settings for running one file on one back end, and their measurements."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

# plain: one session for every shape. pinned: a session for each shape, with constant-folded shape operators.
# binding: fixed buffers on the device. graph: pinned and bound, replayed as one captured graph.
SessionMode = Literal["plain", "pinned", "binding", "graph"]
PINNED_MODES = ("pinned", "graph")
BOUND_MODES = ("binding", "graph")


@dataclass(frozen=True)
class SessionSettings:
    """The field names are keywords of `Classifier`."""

    mode: SessionMode = "plain"
    provider_options: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join([self.mode, *(f"{name}={value}" for name, value in self.provider_options.items())])


PLAIN_SETTINGS = SessionSettings()


@dataclass(frozen=True)
class SettingsResult:
    """One file with one `SessionSettings`. Only a result whose `status` is "verified" has a latency."""

    precision: str
    settings: SessionSettings
    status: Literal["verified", "mismatch", "failed"]
    p50_ms: float | None = None
    relative_error: float | None = None  # max(abs(outputs - plain outputs)) / max(abs(plain outputs))
    error: str | None = None  # why `status` is not "verified"


def select_fastest(results: Iterable[SettingsResult]) -> SettingsResult | None:
    """The verified result with the lowest median latency, or None if none was verified."""
    verified = (result for result in results if result.status == "verified")
    return min(verified, key=lambda result: result.p50_ms or math.inf, default=None)
