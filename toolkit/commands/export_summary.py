"""The tables that `export` prints about the files that it wrote."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from toolkit.commands.extra_outputs_summary import build_recall_table, format_similarity, iterate_output_notes
from toolkit.exporting.outputs.embedding_check import MIN_EMBEDDING_SIMILARITY
from toolkit.exporting.pipeline import ExportedFile, ExportReport
from toolkit.exporting.pixel_input.conversion import PixelInputCheck
from toolkit.records.sizes import compute_area, format_size
from toolkit.reporting.studies import format_interval
from toolkit.reporting.table import MISSING_VALUE, Table, format_number, format_percent

if TYPE_CHECKING:
    from toolkit.exporting.limits import ShapeLimits


def build_export_tables(name: str, report: ExportReport) -> Iterator[Table]:
    notes = []
    parity = report.parity
    if parity:
        shapes = [case[1:] for case in parity.cases]
        smallest = format_size(min(shapes, key=compute_area))
        largest = format_size(max(shapes, key=compute_area))
        notes.append(f"Checked against PyTorch at {len(parity.cases)} shapes, from {smallest} to {largest}.")
    pixel_checks = {file.precision: file.pixel_check for file in report.written if file.pixel_check}
    notes += [f"{precision}: {_describe_pixel_check(check)}" for precision, check in pixel_checks.items()]
    notes += dict.fromkeys(note for file in report.written for note in iterate_output_notes(file))
    notes += [f"{file.precision} needed safer settings: {file.settings}." for file in report.written if file.settings]
    if any(file.int8_scheme == "symmetric" for file in report.written):
        notes.append("int8 uses the symmetric scheme, for TensorRT. On a CPU the default scheme is faster.")
    notes += [f"{precision} was not written. {reason}" for precision, reason in report.left_out.items()]
    notes += report.notes
    rows = [
        [
            str(file.path),
            format_number(file.bytes / 1e6),
            "see below" if file.gates else f"{parity.max_error:.1e}" if parity else MISSING_VALUE,
        ]
        for file in report.written
    ]
    title = f"{name}: takes {_describe_supported_sizes(report.limits)}" if report.limits else name
    if pixel_checks:
        size = next(iter(pixel_checks.values())).size
        title = f"{name}: takes uint8 RGB pixels of any size, and resizes them to {format_size(size)}"
    yield Table(title, ["file", "MB", "largest error (relative)"], rows, notes)
    yield from (_build_accuracy_table(file) for file in report.written if file.gates)
    yield from filter(None, map(build_recall_table, report.written))


def _describe_pixel_check(check: PixelInputCheck) -> str:
    text = f"its resized pixels are within {check.max_pixel_error} of 255 of Classifier's at {check.shape_count} shapes"
    if check.agreement is None:
        return f"{text}. To compare their classes on images too, pass --dataset."
    return f"{text}, and its class is Classifier's on {100 * check.agreement:.1f}% of {check.image_count:,} images."


def _describe_supported_sizes(limits: "ShapeLimits") -> str:
    dimensions = zip(("batch", "height", "width"), (1, *limits.smallest), limits.free, strict=True)
    if fixed := [f"{name} {value}" for name, value, is_dynamic in dimensions if not is_dynamic]:
        return f"only {', '.join(fixed)}, as in PyTorch, and the file declares that fixed size"
    return limits.sizes.describe_supported_sizes()


def _build_accuracy_table(file: ExportedFile) -> Table:
    first_check = file.gates[0]
    has_labels = first_check.measure != "agreement"
    rows = [
        [
            format_size(check.size),
            *(format_percent(score if has_labels else None) for score in (check.reference, check.candidate)),
            format_interval(check.interval) if check.interval else MISSING_VALUE,
            format_percent(check.agreement),
            format_percent(None if check.distance_limit is None else check.distance),
            format_percent(check.distance_limit),
            format_similarity(check.embedding_similarity),
            check.verdict,
        ]
        for check in file.gates
    ]
    notes = []
    if has_labels:
        notes.append(f"fp32 and {file.precision}: {first_check.measure} on {first_check.total:,} validation images.")
        notes.append("change: the 95% interval of their difference, in points.")
    image_counts = " or ".join(f"{count:,}" for count in sorted({check.images or 0 for check in file.gates}))
    notes.append(f"agreement: on {image_counts} images outside the test split.")
    if any(check.distance_limit is not None for check in file.gates):
        notes.append("distance: how far their logits move, as a fraction of the margin between the top two.")
        notes.append("It is shown, and decides, only where there are too few labels for a verdict.")
    if first_check.embedding_similarity is not None:
        notes.append(f"embedding: its mean cosine similarity to fp32's, which must reach {MIN_EMBEDDING_SIMILARITY}.")
    header = ["size", "fp32", file.precision, "change", "agreement", "distance", "limit", "embedding", "verdict"]
    title = f"Does {file.precision} keep {100 * first_check.keep:g}% of fp32's accuracy?"
    return Table(title, header, rows, notes).drop_empty_columns()
