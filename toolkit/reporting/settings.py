"""Session settings as tables."""

from collections.abc import Iterator, Sequence

from toolkit.benchmarking.verdict import group_settings_rows, select_fastest_settings
from toolkit.records.bench_results import BenchResult
from toolkit.records.settings import PLAIN_SETTINGS, SettingsResult
from toolkit.records.sizes import format_size
from toolkit.reporting.table import MISSING_VALUE, Table, format_number


def build_settings_table(title: str, results: Sequence[tuple[str, SettingsResult]], notes: Sequence[str] = ()) -> Table:
    """A row for each provider name and result. Speed is relative to the first plain result."""
    plain_ms = next((result.p50_ms for _, result in results if result.settings == PLAIN_SETTINGS), None)
    rows = [
        [
            result.precision,
            provider,
            str(result.settings),
            result.status,
            MISSING_VALUE if result.relative_error is None else f"{result.relative_error:.2%}",
            format_number(result.p50_ms),
            f"{plain_ms / result.p50_ms:.2f}x" if plain_ms and result.p50_ms else MISSING_VALUE,
        ]
        for provider, result in results
    ]
    errors = [f"{format_settings(provider, result)}: {result.error}" for provider, result in results if result.error]
    return Table(title, ["", "on", "settings", "status", "error", "p50 ms", "speed"], rows, [*errors, *notes])


def format_settings(provider: str, result: SettingsResult) -> str:
    return f"{result.precision} on {provider}, {result.settings}"


def build_bench_settings_tables(result: BenchResult) -> Iterator[Table]:
    """A table for each model, size, batch size and thread count, with its fastest verified settings."""
    for rows in group_settings_rows(result):
        first = rows[0]
        title = f"{first.model}: session settings at {format_size(first.size)}, batch {first.batch_size}"
        notes = []
        if selected := select_fastest_settings(rows):
            row, fastest = selected
            notes.append(
                f"Fastest settings: {format_settings(row.provider, fastest)}, {format_number(fastest.p50_ms, ' ms')}."
            )
        results = [(row.provider, item) for row in rows for item in row.settings_results or ()]
        yield build_settings_table(f"{title}, {first.threads} thread(s)", results, notes)
