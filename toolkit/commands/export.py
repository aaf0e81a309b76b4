"""`toolkit export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.exporting import ExportArguments
from toolkit.api.validation import ModelName
from toolkit.commands.options import add_options, all_runs_option, format_dataset_options, select_default_runs
from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.exporting.pipeline import ExportReport


@click.command("export")
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@all_runs_option
@add_options(ExportArguments)
def command(names: tuple[str, ...], all_runs: bool, **keywords: Any) -> int:
    """Write ONNX files, and verify them at every supported size.

    MODEL is a run, or an fp32 .onnx file to make int8 or fp16 from. With --module, --normalize goes into the graph,
    and --classes may be the class count.
    """
    from toolkit.api.exporting import get_module_to_export
    from toolkit.records.runs import find_run
    from toolkit.records.sizes import format_sizes, select_representative_sizes
    from toolkit.reporting.terminal import print_stderr

    arguments = ExportArguments(**keywords)
    if module_name := get_module_to_export(arguments):
        if names or all_runs:
            raise ToolkitError("Give either runs, or --module with its weights.")
        report = _export_and_print(module_name, None, keywords)
        _print_next_command(arguments, report.written[0].path)
        return int(_lacks_requested_precision(report, arguments))
    if any(name.lower().endswith(".onnx") for name in names):
        if len(names) > 1 or all_runs:
            raise ToolkitError("Give one .onnx file at a time.")
        report = _export_and_print(Path(names[0]).name, names[0], keywords)
        _print_next_command(arguments, names[0], *(file.path for file in report.written))
        return int(_lacks_requested_precision(report, arguments))
    runs = select_default_runs(names, all_runs) or [find_run(name).require_finished() for name in names]
    if arguments.output and len(runs) > 1:
        raise ToolkitError("-o names one file, so it takes one run.")
    reports = []
    for run in runs:
        try:
            reports.append(_export_and_print(run.name, run, keywords))
        except ToolkitError as error:
            if len(runs) == 1:
                raise
            print_stderr(f"Error: {run.name}: {error}")
    if not reports:
        return 2
    bench_models = [arguments.output] if arguments.output else ["--all"] if all_runs else names
    sizes = format_sizes(select_representative_sizes(runs[0].record.sizes))
    _print_next_command(arguments, *bench_models, *(() if arguments.with_preprocessing else ("--input-size", sizes)))
    return int(len(reports) < len(runs) or any(_lacks_requested_precision(report, arguments) for report in reports))


def _export_and_print(title: str, model: ModelName | None, keywords: dict[str, Any]) -> "ExportReport":
    from toolkit.api.exporting import export
    from toolkit.commands.export_summary import build_export_tables
    from toolkit.commands.output import print_table

    report = export(model, progress=True, **keywords)
    for table in build_export_tables(title, report):
        print_table(table)
    return report


def _lacks_requested_precision(report: "ExportReport", arguments: ExportArguments) -> bool:
    requested = (*arguments.precision, "int8") if arguments.int8_scheme else arguments.precision
    return any(precision in report.left_out for precision in requested)


def _print_next_command(arguments: ExportArguments, *bench_arguments: object) -> None:
    from toolkit.commands.output import format_command, print_line

    dataset_options = format_dataset_options(arguments.create_source(arguments.dataset))
    print_line(f"Next: {format_command('bench', *bench_arguments, *dataset_options)}")
