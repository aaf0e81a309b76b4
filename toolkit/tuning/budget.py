"""The wall-clock budget of a search."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class TimeBudget:
    """`total_seconds` from its creation. `get_reserved_seconds` returns the time that later stages still need."""

    total_seconds: float
    get_reserved_seconds: Callable[[], float] = lambda: 0.0
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.start_time = self.clock()

    @property
    def elapsed_seconds(self) -> float:
        return self.clock() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        """The time available for students. Negative after an overrun."""
        return self.total_seconds - self.get_reserved_seconds() - self.elapsed_seconds
