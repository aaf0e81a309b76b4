"""Runs as tables."""

from collections.abc import Sequence

from toolkit.records.runs import Run
from toolkit.records.sizes import format_size
from toolkit.reporting.imbalance import list_imbalance_notes
from toolkit.reporting.table import MISSING_VALUE, Table, format_percent


def build_test_score_table(run: Run) -> Table:
    scores = run.record.results
    rows = [
        [
            format_size(score.size),
            format_percent(score.top1),
            f"{score.correct:,}/{score.total:,}",
            format_percent(score.balanced),
        ]
        for score in scores
    ]
    notes = list_imbalance_notes((score.top1, score.balanced) for score in scores)
    title = f"{run.name}: test accuracy (saved in {run.directory})"
    return Table(title, ["size", "top-1", "correct", "balanced"], rows, notes).drop_empty_columns()


def build_runs_table(runs: Sequence[Run]) -> Table:
    rows = []
    for run in runs:
        record = run.record
        score = next((score for score in record.results if score.size == record.main_size), None)
        rows.append(
            [
                run.name,
                "unfinished" if record.state == "training" else record.state,
                record.created[:10],
                format_size(record.main_size),
                format_percent(score.top1 if score else None),
                format_percent(score.balanced if score else None),
                ",".join(run.list_exported_precisions()) or MISSING_VALUE,
            ]
        )
    return Table("", ["run", "state", "started", "size", "top-1", "balanced", "exports"], rows).drop_empty_columns()
