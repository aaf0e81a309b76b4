"""`toolkit tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.tuning import TuneArguments
from toolkit.commands.options import add_options, json_option, select_single_model

if TYPE_CHECKING:
    from toolkit.records.tune_results import Candidate


@click.command("tune")
@click.argument("name", metavar="[MODEL]", required=False)
@add_options(TuneArguments)
@json_option
def command(name: str | None, json_path: str | None, **keywords: Any) -> int:
    """Find the fastest model and settings that keep the accuracy.

    MODEL is a run, or an .onnx file with --dataset.
    """
    from toolkit.api.tuning import tune
    from toolkit.commands.output import check_output_paths, print_line, print_table, write_output
    from toolkit.files import to_json
    from toolkit.reporting.studies import build_tuning_tables, list_tuning_findings
    from toolkit.reporting.terminal import print_stderr

    writes_to_stdout = check_output_paths(json_path)
    result = tune(select_single_model(name, "toolkit tune"), progress=True, **keywords)
    if json_path:
        write_output(json_path, to_json(result))
    if writes_to_stdout:
        print_stderr("\n".join(list_tuning_findings(result)))
    else:
        for table in build_tuning_tables(result):
            print_table(table)
        heading = f"Deploy (new run {result.run}):" if result.run else "Deploy:"
        if not result.met_target:
            print_line(f"The model that missed is {result.run or result.chosen.model}.")
            heading = "Deploy the original:"
        print_line("\n  ".join([heading, *_format_deployment_code(result.get_served()[0], keywords)]))
    if result.interrupted:
        raise KeyboardInterrupt
    return int(not result.met_target)


def _format_deployment_code(candidate: "Candidate", keywords: dict[str, Any]) -> list[str]:
    from toolkit.records.settings import PLAIN_SETTINGS
    from toolkit.runtime.backends import choose_backend
    from toolkit.runtime.deployment import format_deployment
    from toolkit.runtime.model import read_model
    from toolkit.runtime.runner import Runner

    overrides = TuneArguments(**keywords).create_overrides(output_name=keywords["output"])
    model = read_model(Path(str(candidate.model)), overrides=overrides)
    backend = choose_backend(candidate.provider, candidate.precision)
    runner = Runner(model, backend, candidate.threads).with_settings(candidate.settings or PLAIN_SETTINGS)
    return format_deployment(runner, candidate.size, (candidate.height, candidate.width))
