"""User-facing errors. Each message states a cause and a fix in one or two lines."""

from collections.abc import Sequence


class ToolkitError(Exception):
    """Base class of all user-facing errors."""


class DataUnavailableError(ToolkitError):
    """A run's data set is missing, or has changed since training."""


class ExportError(ToolkitError):
    """A model could not be exported, or the exported outputs differ from PyTorch's."""


class AccuracyError(ExportError):
    """A lower-precision model did not pass the accuracy check."""


def summarize_error(error: BaseException, max_length: int = 240) -> str:
    """Return the first non-empty line of `error`, truncated to `max_length` characters."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return line if len(line) <= max_length else line[: max_length - 3] + "..."


def format_truncated_list(items: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas, and append the number omitted."""
    text = ", ".join(str(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"
