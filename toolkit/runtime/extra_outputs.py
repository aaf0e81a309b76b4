"""Which extra outputs a file has, and the messages for one that it lacks or that was fitted at another size."""

import shlex
from collections.abc import Iterator

from toolkit.errors import ToolkitError
from toolkit.records.extra_outputs import EXTRA_OUTPUTS, OOD_SCORE
from toolkit.records.runs import find_run_by_weights
from toolkit.records.sizes import Size, format_size
from toolkit.runtime.model import Model


def list_extra_outputs(model: Model) -> tuple[str, ...]:
    """Return the outputs that the card lists and the graph still has. Another exporter's names mean nothing here."""
    return tuple(name for name in model.card.extra_outputs if name in model.output_names) if model.card else ()


def require_extra_output(model: Model, name: str) -> None:
    """Raise ToolkitError, with the command that adds it, unless `model` has the output `name`."""
    if name not in list_extra_outputs(model):
        raise ToolkitError(f"{model.name} has no {name} output. To add it, run: {format_export_command(model, name)}")


def format_export_command(model: Model, name: str) -> str:
    """Return the command that exports `model` with the extra output `name`, and with those that it has."""
    names = ",".join(item for item in EXTRA_OUTPUTS if item in (name, *list_extra_outputs(model)))
    card = model.card
    run = find_run_by_weights(card.weights_sha256, model.path.parent) if card else None
    if run and run.get_export_path(model.precision).resolve() == model.path.resolve():
        precisions = " --precision fp32,int8,fp16" if model.precision == "fp16" else ""
        return f"toolkit export {run.cli_argument} --extra-outputs {names}{precisions}"
    if model.takes_pixels:  # export does not read such a file
        source = run.cli_argument if run else "MODEL"
        return f"toolkit export {source} --with-preprocessing --extra-outputs {names} -o FILE"
    dataset = " --dataset DATA" if OOD_SCORE in names or (card and card.recall_shift) else ""
    return f"toolkit export {shlex.quote(str(model.original_path))} --extra-outputs {names}{dataset} -o FILE"


def iterate_size_warnings(model: Model, size: Size, *, rejects_unknown: bool) -> Iterator[str]:
    """Yield a warning for each threshold in use that was fitted at another input size than `size`."""
    if not model.card:
        return
    records = {
        "required recall": model.card.recall_shift,
        "threshold for unknown images": model.card.ood_calibration if rejects_unknown else None,
    }
    for subject, record in records.items():
        if record and record.size != size:
            yield (
                f"{model.name}'s {subject} was fitted at size {format_size(record.size)}, "
                f"and may not hold at {format_size(size)}."
            )
