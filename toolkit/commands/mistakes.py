"""`toolkit mistakes`."""

from typing import Any

import click

from toolkit.api.arguments.inspecting import MistakesArguments
from toolkit.commands.options import add_options, csv_option, json_option, select_single_model


@click.command("mistakes")
@click.argument("name", metavar="[MODEL]", required=False)
@click.option(
    "--top", type=click.IntRange(1), default=20, show_default=True, metavar="N", help="Print the N most confident."
)
@add_options(MistakesArguments)
@json_option
@csv_option
def command(name: str | None, top: int, json_path: str | None, csv_path: str | None, **keywords: Any) -> None:
    """List misclassified held-out images, most confident first.

    MODEL is a run or any .onnx file.
    """
    from toolkit.api.inspecting import mistakes
    from toolkit.commands.output import check_output_paths, print_line, print_table, write_csv_output, write_output
    from toolkit.files import to_json
    from toolkit.reporting.mistakes import (
        build_mistake_tables,
        format_mistakes_csv,
        format_mistakes_heading,
        iterate_exclusion_notes,
    )
    from toolkit.reporting.terminal import print_stderr

    writes_to_stdout = check_output_paths(json_path, csv_path)
    result = mistakes(select_single_model(name, "toolkit mistakes"), progress=True, **keywords)
    if json_path:
        write_output(json_path, to_json(result))
    if csv_path:
        write_csv_output(csv_path, format_mistakes_csv(result))
    if writes_to_stdout:
        for note in iterate_exclusion_notes(result):
            print_stderr(note)
        return
    if not result:
        print_line("\n".join([f"{format_mistakes_heading(result)}.", *iterate_exclusion_notes(result)]))
    for table in build_mistake_tables(result, top):
        print_table(table)
