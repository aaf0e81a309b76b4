"""`toolkit data`."""

from typing import Any

import click

from toolkit.api.arguments.inspecting import InspectDatasetArguments
from toolkit.commands.options import add_options, format_dataset_options, json_option
from toolkit.records.data_sources import create_data_source


@click.command("data")
@click.argument("dataset", metavar="SOURCE")
@add_options(InspectDatasetArguments)
@json_option
def command(json_path: str | None, **keywords: Any) -> None:
    """Show a data set's contents, before any training.

    SOURCE is anything that --dataset takes.
    """
    from toolkit.api.inspecting import inspect_dataset
    from toolkit.commands.output import check_output_paths, format_command, print_line, print_table, write_output
    from toolkit.files import to_json
    from toolkit.reporting.dataset_summary import build_survey_table

    writes_to_stdout = check_output_paths(json_path)
    survey = inspect_dataset(progress=True, **keywords)
    if json_path:
        write_output(json_path, to_json(survey))
    if not writes_to_stdout:
        print_table(build_survey_table(survey))
        prerequisite = "convert, repair or remove the unreadable files, then " if survey.unreadable else ""
        print_line(
            f"Next: {prerequisite}{format_command('train', *format_dataset_options(create_data_source(**keywords)))}"
        )
