"""Compact `repr` for records, and the sequence interface that lets pandas read one as a data frame."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

MAX_REPR_ITEMS = 4


def format_record(record: Any, field_names: str = "") -> str:
    """Return a `repr` of the non-empty fields among the space-separated `field_names` (default: all)."""
    names = field_names.split() or [field.name for field in fields(record)]
    values = {name: getattr(record, name) for name in names}
    parts = (f"{name}={_format_value(value)}" for name, value in values.items() if value not in (None, (), {}, ""))
    return f"{type(record).__name__}({', '.join(parts)})"


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, tuple):
        parts = [_format_value(item) for item in value[:MAX_REPR_ITEMS]]
        if len(value) > MAX_REPR_ITEMS:
            parts.append(f"... {len(value) - MAX_REPR_ITEMS:,} more")
        return f"({', '.join(parts)})"
    return repr(value)


class SequenceRecord[Item]:
    """Mixin that exposes the tuple returned by `_get_items` as a sequence."""

    def _get_items(self) -> tuple[Item, ...]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Item]:
        return iter(self._get_items())

    def __len__(self) -> int:
        return len(self._get_items())

    def __getitem__(self, index: int) -> Item:
        return self._get_items()[index]
