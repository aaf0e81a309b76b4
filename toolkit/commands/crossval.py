"""`toolkit crossval`."""

from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.training import CrossValidateArguments
from toolkit.commands.options import add_options, json_option

if TYPE_CHECKING:
    from toolkit.records.crossval_results import CrossvalResult


@click.command("crossval")
@add_options(CrossValidateArguments)
@json_option
def command(resume: str | bool | None, json_path: str | None, **keywords: Any) -> None:
    """Stratified k-fold cross-validation over all of a data set."""
    from toolkit.api.training import cross_validate
    from toolkit.commands.output import check_output_paths, format_command, print_line, print_table, write_output
    from toolkit.files import to_json

    writes_to_stdout = check_output_paths(json_path)

    def print_result(result: "CrossvalResult") -> None:
        from toolkit.reporting.studies import build_crossval_table
        from toolkit.training.folds import RESULT_FILE_NAME, find_study

        if json_path:
            write_output(json_path, to_json(result))
        if not writes_to_stdout:
            print_table(build_crossval_table(result))
            directory = find_study(resume if isinstance(resume, str) else result.name)
            print_line(f"Next: {format_command('report', directory / RESULT_FILE_NAME, '-o', 'report.html')}")

    cross_validate(resume=resume or False, progress=True, on_finish=print_result, **keywords)
