"""Generates Python source that serves a file with given settings, through `Classifier` and the runtime alone."""

from dataclasses import replace

from toolkit.records.sizes import Shape, Size
from toolkit.runtime.backends import BF16_FILES
from toolkit.runtime.model import NO_OVERRIDES
from toolkit.runtime.runner import Runner


def format_deployment(
    runner: Runner, size: Size, shape: Shape, batch_size: int | None = None, precision: str | None = None
) -> list[str]:
    """Return source lines that define `classifier`, and `run` for inputs of `shape`, with the settings of `runner`.

    `classifier` is omitted if the file needs preprocessing overrides for which `Classifier` has no keyword.
    """
    model = runner.model
    runtime_lines = [
        f"# With {runner.backend.runtime} alone:",
        *runner.generate_deployment_code(shape, batch_size),
        f"# Feed run() images of {shape[0]}x{shape[1]}: {model.describe_preprocessing()}.",
    ]
    if model.path != model.original_path:
        runtime_lines = [
            f"# Without the toolkit, feed it {model.describe_preprocessing()}.",
            f"# Its output {model.output} is a ZipMap, which was removed for these measurements.",
        ]
    if replace(model.options, normalization=None, classes=None, output=None, crop_size=None) != NO_OVERRIDES:
        return runtime_lines
    normalization = model.options.normalization
    keywords = {
        "precision": precision if precision in BF16_FILES else None,
        "input_size": size,
        "provider": runner.backend.name,
        "threads": runner.threads,
        "mode": runner.mode,
        "provider_options": runner.config.provider_options,
        "normalize": normalization and (normalization.mean, normalization.std),
        "output": model.options.output,
    }
    arguments = "".join(f", {name}={value!r}" for name, value in keywords.items() if value)
    return [
        "import toolkit",
        f"classifier = toolkit.Classifier({str(model.original_path)!r}{arguments})",
        "",
        *runtime_lines,
    ]
