"""`toolkit predict`."""

# ruff: noqa: RUF009 - the calls in dataclass defaults create descriptors

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from toolkit.api.arguments.common import InferenceArguments
from toolkit.api.validation import AnyPath, Flag, Fraction, InputSize, Integer, Text
from toolkit.commands.options import add_options, csv_option, json_option, select_single_model

if TYPE_CHECKING:
    from toolkit.runtime.classifier import Prediction


@dataclass(kw_only=True)
class PredictArguments(InferenceArguments):
    """For the command only. In Python, `Classifier` does this job."""

    model: Text = Text("A run or any .onnx file.  [default: the latest run]", metavar="MODEL")
    precision: Text = Text(
        "Which of a run's exports; on openvino also bf16 or int8+bf16.  [default: fp32]", metavar="P"
    )
    input_size: InputSize = InputSize("[default: the main size]")
    top: Integer = Integer("List the K most probable classes.  [default: 1]", metavar="K")
    min_probability: Fraction[float] = Fraction('Answer "unsure" below this, as in 0.8.', metavar="P", default=0)
    reject_unknown: Flag = Flag('Answer "unknown" for an image of no known class. Needs the ood_score output.')
    heatmaps: AnyPath = AnyPath(
        "Write each image with the evidence for its class highlighted. Needs the heatmap output.", metavar="DIRECTORY"
    )
    provider: Text = Text("cpu, openvino, cuda, tensorrt or webgpu.  [default: cuda if it works, or cpu]")
    threads: Integer = Integer("[default: the usable cores]", maximum=1024)


@click.command("predict")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True))
@add_options(PredictArguments)
@json_option
@csv_option
def command(paths: tuple[str, ...], json_path: str | None, csv_path: str | None, **keywords: Any) -> None:
    """Classify image files or directories."""
    arguments = PredictArguments(**keywords)

    from toolkit import files
    from toolkit.commands.heatmap_files import require_heatmap_directory, write_heatmaps
    from toolkit.commands.output import check_output_paths, print_line, write_csv_output, write_output
    from toolkit.records.extra_outputs import OOD_SCORE
    from toolkit.records.sizes import format_size
    from toolkit.reporting.terminal import open_progress_display, print_stderr
    from toolkit.runtime.classifier import Classifier
    from toolkit.runtime.locate import open_model

    writes_to_stdout = check_output_paths(json_path, csv_path)
    overrides = arguments.create_overrides(arguments.input_size, arguments.output)
    model = open_model(select_single_model(arguments.model, "--model"), arguments.precision, overrides)
    if arguments.heatmaps:
        require_heatmap_directory(arguments.heatmaps, model)
    with open_progress_display() as progress:
        classifier = Classifier(
            model,
            precision=arguments.precision,
            input_size=arguments.input_size,
            provider=arguments.provider,
            threads=arguments.threads,
            progress=progress,
        )
        print_stderr(
            f"{model.name}: {classifier.precision} at size "
            f"{format_size(classifier.input_size)} on {classifier.provider}"
        )
        predictions = classifier.predict(
            paths, arguments.top or 1, None, arguments.min_probability, reject_unknown=arguments.reject_unknown
        )
        if arguments.heatmaps:
            write_heatmaps(classifier, [str(item.path) for item in predictions], arguments.heatmaps, progress)
            print_stderr(f"Wrote {len(predictions):,} heat map(s) to {arguments.heatmaps}")
    predictions = [replace(prediction, path=files.escape_file_name(str(prediction.path))) for prediction in predictions]
    if json_path:
        write_output(json_path, files.to_json({"format": 1, "model": model.name, "predictions": predictions}))
    if csv_path:
        header = [
            "path",
            "label",
            "probability",
            "rank",
            *([OOD_SCORE] if OOD_SCORE in classifier.extra_outputs else []),
        ]
        rows = [
            (
                prediction.path,
                prediction.label if rank == 1 else entry.label,
                entry.probability,
                rank,
                prediction.ood_score,
            )
            for prediction in predictions
            for rank, entry in enumerate(prediction.top, 1)
        ]
        write_csv_output(csv_path, files.to_csv(header, (row[: len(header)] for row in rows)))
    if not writes_to_stdout:
        print_line("\n".join(map(_format_prediction, predictions)))


def _format_prediction(prediction: "Prediction") -> str:
    entries = [f"{entry.label} {entry.probability:.1%}" for entry in prediction.top]
    columns = [f"{prediction.label} ({', '.join(entries)})"] if prediction.unsure or prediction.unknown else entries
    return "  ".join([str(prediction.path), *columns]).replace("\n", "\\n")
