"""`toolkit train`."""

from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.training import TrainArguments
from toolkit.commands.options import add_options

if TYPE_CHECKING:
    from toolkit.records.runs import Run

ACCURATE_PRESET_NOTE = "If accuracy matters more than speed, try --preset accurate: a larger, slower network."


@click.command("train")
@add_options(TrainArguments)
def command(**keywords: Any) -> None:
    """Train one or more networks."""
    from toolkit.api.training import format_module_option, train
    from toolkit.commands.output import format_command, print_line, print_table
    from toolkit.models.architectures import DEFAULT_PHOTO_ARCH
    from toolkit.reporting.runs import build_test_score_table

    arguments = TrainArguments(**keywords)
    finished_runs: list[Run] = []

    def print_scores(run: "Run") -> None:
        print_table(build_test_score_table(run))
        finished_runs.append(run)

    train(progress=True, on_finish=print_scores, **keywords)
    if finished_runs:  # empty except on rank 0
        run_names = [run.cli_argument for run in finished_runs] if arguments.resume else []
        print_line(f"Next: {format_command('export', *run_names, *format_module_option(arguments))}")
        record = finished_runs[0].record
        if not arguments.arch and (record.network.arch, record.recipe.name) == (DEFAULT_PHOTO_ARCH, "pretrained"):
            print_line(ACCURATE_PRESET_NOTE)
