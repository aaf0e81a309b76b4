"""`toolkit bench`."""

# ruff: noqa: RUF009 - the calls in dataclass defaults create descriptors

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.benchmarking import BenchmarkArguments
from toolkit.api.validation import Fraction, ModelName, PositiveNumber
from toolkit.commands.options import add_options, all_runs_option, csv_option, json_option, select_default_runs

if TYPE_CHECKING:
    from toolkit.records.bench_results import BenchResult, BenchRow


@dataclass
class BenchLimits:
    """The options that decide the exit status. `toolkit.benchmark` does not take them."""

    max_latency: PositiveNumber[float | None] = PositiveNumber("Fail if any row's p90 is over this.", metavar="MS")
    min_accuracy: Fraction[float | None] = Fraction("Fail if any row's accuracy is under this.")


@click.command("bench")
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@all_runs_option
@add_options(BenchLimits)
@add_options(BenchmarkArguments)
@json_option
@csv_option
def command(
    names: tuple[str, ...],
    all_runs: bool,
    *,
    max_latency: float | None,
    min_accuracy: float | None,
    json_path: str | None,
    csv_path: str | None,
    **keywords: Any,
) -> int:
    """Measure accuracy and latency at each size.

    MODEL is a run or any .onnx file.
    """
    limits = BenchLimits(max_latency, min_accuracy)
    arguments = BenchmarkArguments(names, **keywords)

    from toolkit.api.benchmarking import Interrupted, benchmark
    from toolkit.benchmarking.verdict import format_recommendation, list_limit_violations
    from toolkit.commands.output import check_output_paths, print_line, print_table, write_csv_output, write_output
    from toolkit.errors import format_truncated_list
    from toolkit.files import to_json
    from toolkit.reporting import bench_tables
    from toolkit.reporting.terminal import print_stderr

    writes_to_stdout = check_output_paths(json_path, csv_path)
    models = select_default_runs(names, all_runs) or names
    try:
        result = benchmark(models, bound_p90=limits.max_latency is not None, progress=True, **keywords).result
    except Interrupted as interruption:
        result = interruption.rows.result
    if json_path:
        write_output(json_path, to_json(result, 0))
    if csv_path:
        write_csv_output(csv_path, bench_tables.format_rows_csv(result))
    if writes_to_stdout:
        for warning in _format_warnings(result):
            print_stderr(warning)
    else:
        print_line(bench_tables.format_environment(result.environment))
        details = (
            (*bench_tables.build_score_tables(result), *bench_tables.build_detail_tables(result))
            if arguments.detail
            else ()
        )
        for table in (*bench_tables.build_main_tables(result), *details, *bench_tables.build_profile_tables(result)):
            print_table(table)
        for lines in _format_deployments(result, models, arguments):
            print_line("\n  ".join(lines))
    violations = list_limit_violations(result, limits.max_latency, limits.min_accuracy)
    if limits == BenchLimits():
        conclusion = format_recommendation(result)
    elif violations:
        conclusion = f"FAIL: {format_truncated_list(violations, 3)}."
    else:
        conclusion = "PASS: every row is within the limits on this machine."
    (print_stderr if writes_to_stdout else print_line)(conclusion)
    if result.interrupted:
        raise KeyboardInterrupt
    return int(bool(violations))


def _format_warnings(result: "BenchResult") -> Iterator[str]:
    """The errors and notes that the tables would have shown."""
    from toolkit.reporting.bench_tables import iterate_data_notes

    yield from dict.fromkeys(f"A row failed: {row.error}" for row in result.rows if row.error)
    yield from dict.fromkeys(f"{row.model}: {note}" for row in result.rows for note in row.notes)
    yield from (f"{data.model}: {note}" for data in result.data for note in iterate_data_notes(data))


def _format_deployments(
    result: "BenchResult", models: Sequence[ModelName], arguments: BenchmarkArguments
) -> Iterator[list[str]]:
    """A heading and Python source for each model's fastest settings, at its first size, batch size and thread count."""
    from toolkit.benchmarking.options import open_row_model
    from toolkit.benchmarking.verdict import format_row_name, group_settings_rows, select_fastest_settings
    from toolkit.runtime.backends import choose_backend
    from toolkit.runtime.deployment import format_deployment
    from toolkit.runtime.runner import Runner

    first_groups: dict[str, list[BenchRow]] = {}
    for rows in group_settings_rows(result):
        first_groups.setdefault(rows[0].model, rows)
    for row, fastest in filter(None, map(select_fastest_settings, first_groups.values())):
        assert row.height and row.width
        model = open_row_model(models, row, arguments.create_overrides(row.size, arguments.output))
        runner = Runner(model, choose_backend(row.provider, row.precision), row.threads).with_settings(fastest.settings)
        source = format_deployment(runner, row.size, (row.height, row.width), row.batch_size, row.precision)
        yield [f"Deploy {format_row_name(row, result.rows)}:", *source]
