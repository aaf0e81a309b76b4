"""Results, on standard output or in files."""

import os
import shlex
import sys
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from toolkit import files
from toolkit.errors import ToolkitError
from toolkit.reporting.table import Table, sanitize_text
from toolkit.reporting.terminal import print_stderr

STANDARD_OUTPUT = "-"
MAX_UNWRAPPED_WIDTH = 160  # of a table that is not printed to a terminal


def print_line(text: str = "") -> None:
    print(sanitize_text(text), flush=True)  # noqa: T201


def format_command(*arguments: object) -> str:
    """A `toolkit` command line, quoted for the shell."""
    return shlex.join(["toolkit", *map(str, arguments)])


def print_table(table: Table) -> None:
    console = Console(highlight=False)
    with console.capture() as capture:
        if table.title:
            console.print(Text(sanitize_text(table.title), style="bold"), soft_wrap=True)
        renderable = table.to_rich()
        # A table wider than the terminal overflows it, so that no number is split across lines.
        measurement = console.measure(renderable, options=console.options.update_width(10_000))
        if console.is_terminal or measurement.maximum > MAX_UNWRAPPED_WIDTH:
            console.width = max(console.width, measurement.minimum)
        else:
            console.width = measurement.maximum
        console.print(renderable)
    sys.stdout.write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))
    for note in table.notes:
        print_line(note)
    print_line()


def check_output_paths(*optional_paths: str | Path | None) -> bool:
    """Check, before the work starts, that each path is writable. Return whether one of them is standard output."""
    paths = [path for path in optional_paths if path is not None]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ToolkitError("Two outputs have the same path. Give each its own.")
    for path in paths:
        if path != STANDARD_OUTPUT:
            files.check_writable(Path(path))
            _require_replaceable(Path(path))
    return STANDARD_OUTPUT in paths


def _require_replaceable(path: Path) -> None:
    """Reject a `path` that is an input of this command, or a binary file, as in `predict --json a.jpg b.jpg`."""
    for name, value in click.get_current_context().params.items():
        if name not in ("json_path", "csv_path"):
            files.require_not_input(path, value if isinstance(value, tuple) else [value])
    if path.is_file():
        with path.open("rb") as stream:
            if b"\0" in stream.read(8192):
                raise ToolkitError(f"Writing {path} would overwrite a binary file. Name a JSON or CSV file.")


def write_output(path: str, data: bytes) -> None:
    if path == STANDARD_OUTPUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
    else:
        files.write_bytes(Path(path), data)
        print_stderr(f"Wrote {path}")


def write_csv_output(path: str, text: str) -> None:
    """A file with non-ASCII text starts with a byte-order mark, without which Excel misreads UTF-8."""
    encoding = "utf-8" if path == STANDARD_OUTPUT or text.isascii() else "utf-8-sig"
    write_output(path, text.encode(encoding, "backslashreplace"))
