"""`toolkit report`."""

from typing import Any

import click

from toolkit.api.arguments.reporting import ReportArguments
from toolkit.commands.options import add_options, all_runs_option, select_default_runs


@click.command("report")
@click.argument("names", metavar="[RUN|FILE.json]...", nargs=-1)
@all_runs_option
@add_options(ReportArguments)
def command(names: tuple[str, ...], all_runs: bool, **keywords: Any) -> None:
    """Write runs and results as one offline HTML page."""
    from toolkit.api.reporting import report
    from toolkit.commands.output import print_line

    result = report(*select_default_runs(names, all_runs), *names, progress=True, **keywords)
    for path in (result.path, *result.plots):
        print_line(f"Wrote {path}")
