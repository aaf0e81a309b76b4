"""Progress events. Library code passes them to a callback and never prints."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class LogMessage:
    text: str


@dataclass(frozen=True)
class ProgressUpdate:
    task: str
    done: float
    total: float


ProgressCallback = Callable[[LogMessage | ProgressUpdate], None]


def ignore_progress(event: LogMessage | ProgressUpdate) -> None:
    """Discard `event`."""


def emit_warning(event: LogMessage | ProgressUpdate) -> None:
    """Emit a `LogMessage` as a Python warning, and discard other events."""
    if isinstance(event, LogMessage):
        warnings.warn(event.text, stacklevel=3)
