"""Progress and messages on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.text import Text

from toolkit.progress import LogMessage, ProgressCallback, ProgressUpdate
from toolkit.reporting.table import sanitize_text

LOG_INTERVAL_SECONDS = 30


def print_stderr(text: str) -> None:
    with suppress(BrokenPipeError):  # a closed stderr must not abort the command
        print(sanitize_text(text), file=sys.stderr, flush=True)  # noqa: T201


@contextmanager
def open_progress_display() -> Iterator[ProgressCallback]:
    """Yield a callback that shows progress bars if stderr is a terminal, and otherwise logs periodic lines."""
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    from rich import progress as rich_progress

    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
    )
    display = rich_progress.Progress(
        *columns,
        rich_progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    )
    task_ids: dict[str, rich_progress.TaskID] = {}
    last_refresh_time = 0.0

    def handle_event(event: LogMessage | ProgressUpdate) -> None:
        nonlocal last_refresh_time
        if isinstance(event, LogMessage):
            display.console.print(Text(sanitize_text(event.text)), soft_wrap=True)
        elif event.done >= event.total:
            if event.task in task_ids:
                display.remove_task(task_ids.pop(event.task))
            if not task_ids:
                display.stop()
        else:
            if event.task not in task_ids:
                task_ids[event.task] = display.add_task(
                    sanitize_text(event.task), total=event.total, completed=int(event.done)
                )
                display.start()
            display.update(task_ids[event.task], completed=event.done)
            if time.monotonic() - last_refresh_time > 0.1:  # a refresh thread would disturb latency measurements
                display.refresh()
                last_refresh_time = time.monotonic()

    try:
        yield handle_event
    finally:
        display.stop()


class _ProgressLogger:
    def __init__(self) -> None:
        self.first_updates: dict[str, tuple[float, float]] = {}  # by task: (time, completed count)
        self.last_log_time = time.monotonic()

    def __call__(self, event: LogMessage | ProgressUpdate) -> None:
        now = time.monotonic()
        if isinstance(event, LogMessage):
            print_stderr(event.text)
            self.last_log_time = now
            return
        start_time, initial_count = self.first_updates.setdefault(event.task, (now, event.done))
        if event.done >= event.total:
            del self.first_updates[event.task]
        elif event.done > initial_count and now - self.last_log_time > LOG_INTERVAL_SECONDS:
            remaining_seconds = (now - start_time) * (event.total - event.done) / (event.done - initial_count)
            self(LogMessage(f"{event.task}: {event.done / event.total:.0%}, about {remaining_seconds:,.0f} s left"))
