"""The output of `toolkit compare`."""

from collections.abc import Iterator

from toolkit.benchmarking.comparison import Change, Comparison, Limits
from toolkit.records.sizes import format_size
from toolkit.reporting.shared_images import (
    build_new_classes_table,
    format_shared_images_note,
    format_unknown_classes_note,
)
from toolkit.reporting.table import MISSING_VALUE, Table, format_number, format_percent


def build_comparison_tables(comparison: Comparison, limits: Limits) -> Iterator[Table]:
    yield _build_changes_table(comparison, limits)
    new_classes = {
        f"{row.model} {row.precision} {row.provider} {format_size(row.size)}": change.scored_images.new_classes
        for change in comparison
        if (row := change.new) and change.scored_images and change.scored_images.new_classes
    }
    if new_classes:
        yield build_new_classes_table(new_classes.items())


def _build_changes_table(comparison: Comparison, limits: Limits) -> Table:
    shows_throughput = limits.only != "accuracy" and any(
        change.new and change.new.concurrency > 1 for change in comparison
    )
    rows = [
        [
            change.name,
            *(
                format_number(row.p50_ms if row and limits.only != "accuracy" else None)
                for row in (change.old, change.new)
            ),
            _format_change(change.machine_slowdown, None, "%"),
            _format_change(change.slowdown, change.slowdown_interval, "%"),
            _format_throughput_change(change) if shows_throughput else MISSING_VALUE,
            *map(format_percent, _get_accuracies(change) if limits.only != "latency" else (None, None)),
            _format_change(change.accuracy, change.accuracy_interval),
            _format_verdict(change),
        ]
        for change in comparison
    ]
    restricted = [images for change in comparison if (images := change.scored_images) and images.is_restricted]
    notes = list(dict.fromkeys(format_shared_images_note(images.count, images.descriptions) for images in restricted))
    if removed_classes := list(dict.fromkeys(name for images in restricted for name in images.removed_classes)):
        notes.append(format_unknown_classes_note(removed_classes, "the new model"))
    if any(change.machine_slowdown is not None for change in comparison):
        notes.append("machine: the change in the reference workload's latency. change is relative to it.")
    if any(change.slowdown_interval or change.accuracy_interval for change in comparison):
        notes.append("In parentheses: 95% intervals.")
    header = ["row", "old ms", "new ms", "machine", "change", "img/s", "old acc.", "new acc.", "points", "verdict"]
    return Table("", header, rows, notes).drop_empty_columns()


def format_conclusion(comparison: Comparison, limits: Limits) -> str:
    limit_texts = {
        "latency": f"{100 * limits.max_slowdown:g}% slower",
        "accuracy": f"{100 * limits.max_accuracy_drop:g} points less accurate",
    }
    counts = {"regressed": comparison.regressed, "are inconclusive": comparison.inconclusive}
    outcome = "; ".join(f"{count} of {len(comparison)} rows {text}" for text, count in counts.items() if count)
    limit_text = limit_texts[limits.only] if limits.only else " or ".join(limit_texts.values())
    return f"{outcome or 'No regression'} (limit: {limit_text})."


def _get_accuracies(change: Change) -> tuple[float | None, float | None]:
    """The old and the new accuracy: on the compared images, or each row's own if none were compared."""
    if images := change.scored_images:
        return images.old_accuracy, images.new_accuracy
    return change.old.score if change.old else None, change.new.score if change.new else None


def _format_throughput_change(change: Change) -> str:
    old, new = (row.images_per_s if row else None for row in (change.old, change.new))
    return _format_change(new / old - 1 if old and new else None, None, "%")


def _format_change(change: float | None, interval: tuple[float, float] | None, unit: str = "") -> str:
    if change is None:
        return MISSING_VALUE
    text = f"{100 * change:+.1f}{unit}"
    return f"{text} ({100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})" if interval else text


def _format_verdict(change: Change) -> str:
    regressions = (f"REGRESSION: {reason}" for reason in change.regressions)
    inconclusive = [f"inconclusive: {', '.join(change.inconclusive)}"] if change.inconclusive else []
    return "; ".join([*regressions, *inconclusive, *change.remarks]) or "same"
