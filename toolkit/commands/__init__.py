"""The command line: one thin module per command. Each imports its heavy dependencies only when it runs."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

import click

from toolkit import __version__
from toolkit.api.options import OptionError
from toolkit.commands import (
    bench,
    compare,
    crossval,
    data,
    doctor,
    export,
    mistakes,
    predict,
    report,
    runs,
    train,
    tune,
)
from toolkit.errors import ToolkitError

COMMANDS = (data, train, export, bench, mistakes, predict, tune, compare, report, crossval, runs, doctor)
EXIT_FAILURE = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


class OrderedGroup(click.Group):
    """Lists its commands in the order of `COMMANDS`, not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "toolkit",
    cls=OrderedGroup,
    commands=[module.command for module in COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="toolkit")
def cli() -> None:
    """Train image classifiers, export each to one ONNX file that is right at every image size, and measure
    accuracy and latency per size.

    \b
      toolkit train --arch residual25
      toolkit export
      toolkit bench --input-size 28,40,56
    """


def run_command(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        with cli.make_context("toolkit", list(arguments) or ["--help"]) as context:
            status = cli.invoke(context) or 0
        sys.stdout.flush()
        return status
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit raises again
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        return _report_failure("Interrupted.", EXIT_INTERRUPTED)
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "toolkit"
        return _report_failure(f"Error: {error.format_message()}\nSee {command_path} --help.")
    except OptionError as error:
        return _report_failure(f"Error: {error.flag}: {error.reason}")
    except (ToolkitError, OSError) as error:
        return _report_failure(f"Error: {error}")
    except MemoryError:
        return _report_failure("Error: Out of memory. Lower --batch-size or --input-size.")


def _report_failure(message: str, status: int = EXIT_FAILURE) -> int:
    from toolkit.reporting.terminal import print_stderr

    print_stderr(message)
    return status


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Importing torch allocates a million long-lived objects, which the garbage collector would traverse repeatedly.
    gc.set_threshold(100_000)
    sys.exit(run_command(sys.argv[1:]))
