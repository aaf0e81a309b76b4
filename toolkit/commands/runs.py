"""`toolkit runs`."""

import click


@click.command("runs")
def command() -> None:
    """List runs with their state, test accuracy and exports."""
    from toolkit.commands.output import print_line, print_table
    from toolkit.records.runs import TRAIN_HINT, get_runs_directory, list_runs
    from toolkit.reporting.runs import build_runs_table
    from toolkit.reporting.terminal import print_stderr

    reference_runs, reference_errors = list_runs(reference=True)
    user_runs, user_errors = list_runs()
    errors = reference_errors | user_errors
    if reference_runs or user_runs:
        print_table(build_runs_table(reference_runs + user_runs))
    elif not errors:
        print_stderr(f"No runs in {get_runs_directory()} yet. {TRAIN_HINT}")
    for directory, error in errors.items():
        print_line(f"{directory.name}: {error}")
