"""Write docs/commands.md from the commands' help texts."""

from pathlib import Path

import click

from toolkit.commands import cli

PAGE_PATH = Path(__file__).parents[1] / "docs/commands.md"
INTRODUCTION = """# Commands

RUN is a run's name or directory. Left out, it means the runs of the latest `train` call. MODEL is a RUN or any `.onnx`
file. Lists are comma-separated. A percentage is `99%`; a bare `0.99` or `99` is accepted where it is unambiguous.

Results go to standard output; progress, warnings and errors to standard error.

| exit status | meaning |
| --- | --- |
| 0 | Done. |
| 1 | Done, but a row failed, a precision that you named was not written, a limit or target was missed, `compare` found a regression (or, with `--fail-on-inconclusive`, could not exclude one), or `doctor` found something broken. |
| 2 | Nothing could be done. The message names the cause and the remedy. |
| 130 | Interrupted. |

| variable | meaning |
| --- | --- |
| `TOOLKIT_RUNS` | Where runs go, instead of `trained/`. |
| `TOOLKIT_CACHE` | Where downloads and decoded images go, instead of your cache directory. |
| `TOOLKIT_CACHE_LIMIT` | The most gigabytes of decoded images to cache. The default is 20. |
"""  # noqa: E501


def render_page() -> str:
    parent = click.Context(cli, info_name="toolkit", terminal_width=110, max_content_width=110, **cli.context_settings)
    help_texts = {name: click.Context(command, parent, name).get_help() for name, command in cli.commands.items()}
    return INTRODUCTION + "".join(f"\n## {name}\n\n```\n{text}\n```\n" for name, text in help_texts.items())


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8", newline="\n")
