"""click options generated from the arguments dataclasses, and the options and run selection that commands share."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.common import ColumnArguments, InferenceArguments
from toolkit.api.options import Option, get_options
from toolkit.api.validation import Flag, OptionalFlag, Resume
from toolkit.errors import ToolkitError
from toolkit.records.data_sources import DataSource

if TYPE_CHECKING:
    from toolkit.records.runs import Run

Decorator = Callable[[Any], Any]
SHARED_OPTIONS = {*get_options(ColumnArguments).values(), *get_options(InferenceArguments).values()}

json_option = click.option("--json", "json_path", metavar="FILE", help="Write JSON; with -, print it and nothing else.")
csv_option = click.option("--csv", "csv_path", metavar="FILE", help="Write CSV; with -, print it and nothing else.")
all_runs_option = click.option("--all", "all_runs", is_flag=True, help="Every finished run outside reference/.")


class OptionParser(click.ParamType):
    """Parses an option's text. The value is validated later, when the arguments dataclass is constructed."""

    def __init__(self, option: Option[Any, Any]) -> None:
        self.option = option
        self.name = option.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.option.parse(value) if isinstance(value, str) else value
        except ToolkitError as error:
            raise self.option.create_error(str(error)) from error


def _create_click_option(option: Option[Any, Any]) -> Decorator:
    settings: dict[str, Any] = {"type": OptionParser(option), "metavar": option.metavar}
    if isinstance(option, Flag | OptionalFlag):
        settings = {"is_flag": True, "default": None}
    elif isinstance(option, Resume):
        settings |= {"is_flag": False, "flag_value": ""}
    return click.option(*option.flags, option.name, help=option.help, **settings)


def add_options(arguments_class: type) -> Decorator:
    """Add each `Option` of `arguments_class` that has help text to a command, with `SHARED_OPTIONS` listed last.

    The command receives them as keywords with the fields' names, and None for an option that was not passed.
    """
    options = [option for option in get_options(arguments_class).values() if option.help]
    options.sort(key=lambda option: option in SHARED_OPTIONS)

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = _create_click_option(option)(command)
        return command

    return decorate


def format_dataset_options(source: DataSource | None) -> list[object]:
    """The command-line options that select `source`, for a suggested command."""
    if source is None:
        return []
    values = {"--dataset": source.location} | {
        f"--{role}-column": column_name for role, column_name in asdict(source.columns).items()
    }
    return [token for flag, value in values.items() if value for token in (flag, value)]


def select_default_runs(names: tuple[str, ...], all_runs: bool = False) -> list["Run"]:
    """If `names` is empty, select and print the runs of the latest training, or every finished run with `all_runs`."""
    from toolkit.records.runs import find_latest_runs, list_finished_runs, list_runs
    from toolkit.reporting.terminal import print_stderr

    if names:
        if all_runs:
            raise ToolkitError("Give either names or --all.")
        return []
    if all_runs:
        for error in list_runs()[1].values():
            print_stderr(f"Skipped: {error}")
    runs = list_finished_runs() if all_runs else [run.require_finished() for run in find_latest_runs()]
    print_stderr(f"Using {', '.join(run.name for run in runs)}" + ("." if all_runs else ", from the latest training."))
    return runs


def select_single_model(name: str | None, usage_prefix: str) -> "str | Run":
    """`name`, or else the only run of the latest training. `usage_prefix` precedes the example name in the error."""
    runs = select_default_runs((name,) if name else ())
    if len(runs) > 1:
        raise ToolkitError(f"The latest training made {len(runs)} runs. Name one, as in: {usage_prefix} {runs[0].name}")
    return name or runs[0]
