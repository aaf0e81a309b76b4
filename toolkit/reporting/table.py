"""A table of plain text, rendered for a terminal or as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

MISSING_VALUE = "-"
# Control characters, bidirectional overrides, and the surrogates that encode non-UTF-8 bytes of a file name.
UNSAFE_CHARACTER_PATTERN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NUMERIC_CELL_PATTERN = re.compile(r"[-+<]?[\d.,]*\d|-$|failed$|$")


def sanitize_text(text: object) -> str:
    """`text` with each character that a terminal would interpret replaced by its escape sequence."""
    return UNSAFE_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_percent(value: float | None, digits: int = 1) -> str:
    return MISSING_VALUE if value is None else f"{value:.{digits}%}"


def format_number(value: float | None, unit: str = "") -> str:
    """`value` with about three significant digits, in fixed-point notation."""
    if value is None:
        return MISSING_VALUE
    digits = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:,.{digits}f}{unit}"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def detect_numeric_columns(self) -> list[bool]:
        return [all(NUMERIC_CELL_PATTERN.match(row[index]) for row in self.rows) for index in range(len(self.header))]

    def drop_empty_columns(self) -> "Table":
        indices = [
            index
            for index in range(len(self.header))
            if any(row[index] not in ("", MISSING_VALUE) for row in self.rows)
        ]
        rows = [[row[index] for index in indices] for row in self.rows]
        return Table(self.title, [self.header[index] for index in indices], rows, self.notes)

    def to_rich(self) -> RichTable:
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for name, is_numeric in zip(self.header, self.detect_numeric_columns(), strict=True):
            table.add_column(Text(sanitize_text(name)), justify="right" if is_numeric else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(sanitize_text(cell)) for cell in row))
        return table

    def to_markdown(self) -> str:
        alignments = ["---:" if is_numeric else "---" for is_numeric in self.detect_numeric_columns()]
        lines = [
            [*map(_escape_markdown, self.header)],
            alignments,
            *([*map(_escape_markdown, row)] for row in self.rows),
        ]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        heading = [f"**{_escape_markdown(self.title)}**"] if self.title else []
        return "\n\n".join([*heading, body, *map(_escape_markdown, self.notes)])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", sanitize_text(text)).replace("\n", " ")
