"""`toolkit compare`."""

from pathlib import Path
from typing import Any

import click

from toolkit.api.arguments.benchmarking import CompareArguments
from toolkit.commands.options import add_options

RESULT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("compare")
@click.argument("old", metavar="OLD.json", type=RESULT_FILE)
@click.argument("new", metavar="[NEW.json]", type=RESULT_FILE, required=False)
@add_options(CompareArguments)
@click.option("--fail-on-inconclusive", is_flag=True, help="Also exit 1 if a regression cannot be excluded.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
def command(*, markdown: bool, fail_on_inconclusive: bool, **keywords: Any) -> int:
    """Compare two bench results; exit 1 on a regression."""
    from toolkit.api.benchmarking import compare, create_limits
    from toolkit.commands.output import print_line, print_table
    from toolkit.reporting.comparisons import build_comparison_tables, format_conclusion

    comparison = compare(**keywords)
    limits = create_limits(CompareArguments(**keywords))
    for table in build_comparison_tables(comparison, limits):
        if markdown:
            print_line(table.to_markdown() + "\n")
        else:
            print_table(table)
    print_line(format_conclusion(comparison, limits))
    return int(comparison.regressed > 0 or (fail_on_inconclusive and comparison.inconclusive > 0))
