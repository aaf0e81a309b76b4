"""The tables of `toolkit mistakes`."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields

from toolkit.files import to_csv
from toolkit.records.mistakes import Confusion, Mistake, Mistakes, Neighbor
from toolkit.records.sizes import format_size
from toolkit.reporting.shared_images import (
    build_new_classes_table,
    format_shared_images_note,
    format_unknown_classes_note,
)
from toolkit.reporting.table import Table, format_percent

MAX_CONFUSED_PAIRS = 10


def format_mistakes_heading(result: Mistakes) -> str:
    verb = f"differs from {result.against} on" if result.against else "misclassifies"
    return (
        f"{result.model} {result.precision} at {format_size(result.size)} {verb} {len(result):,} of "
        f"{result.images:,} {result.description} of {result.dataset}"
    )


def iterate_exclusion_notes(result: Mistakes) -> Iterator[str]:
    model = "one model" if result.against else "the model"
    if result.is_restricted:
        yield format_shared_images_note(result.images, [result.description] * 2)
    if result.unknown_classes:
        yield format_unknown_classes_note(result.unknown_classes, model)
    if result.left_out:
        yield f"Left out {result.left_out:,} image(s) that {model} was trained on."


def build_mistake_tables(result: Mistakes, max_row_count: int) -> Iterator[Table]:
    rows = [
        [
            mistake.path,
            mistake.truth,
            mistake.label,
            format_percent(mistake.probability),
            mistake.other_label or "",
            format_percent(mistake.other_probability),
        ]
        for mistake in result.mistakes[:max_row_count]
    ]
    notes = []
    if len(result) > max_row_count:
        notes.append(
            f"These are the {max_row_count} most confident. --top shows more; --json and --csv have all of them."
        )
    notes += iterate_exclusion_notes(result)
    header = ["image", "true class", "prediction", "probability", "other prediction", "probability"]
    if rows:
        yield Table(format_mistakes_heading(result), header, rows, notes).drop_empty_columns()
    if neighbor_rows := [row for mistake in result.mistakes[:max_row_count] for row in _format_neighbors(mistake)]:
        header = ["image", "its label", "training image", "its label", "similarity"]
        notes = ["If its neighbors all have another label, check the image's own."]
        yield Table("Nearest training images", header, neighbor_rows, notes)
    if result.new_classes:
        yield build_new_classes_table(result.new_classes.items())
    if result.confusions and not result.against:
        yield build_confusion_table("Most confused", result.confusions)


def _format_neighbors(mistake: Mistake) -> Iterator[list[str]]:
    for rank, neighbor in enumerate(mistake.neighbors):
        subject = ["", ""] if rank else [mistake.path, mistake.truth]
        yield [*subject, neighbor.path, neighbor.label, f"{neighbor.similarity:.2f}"]


def build_confusion_table(title: str, confusions: Sequence[Confusion]) -> Table:
    rows = [[pair.truth, pair.label, f"{pair.images:,}"] for pair in confusions[:MAX_CONFUSED_PAIRS]]
    return Table(title, ["true class", "prediction", "images"], rows)


def format_mistakes_csv(result: Mistakes) -> str:
    excluded_prefixes = ("neighbors",) if result.against else ("neighbors", "other")
    names = [field.name for field in fields(Mistake) if not field.name.startswith(excluded_prefixes)]
    ranks = range(1, 1 + max((len(mistake.neighbors) for mistake in result), default=0))
    neighbor_names = [f"neighbor{rank}_{field.name}" for rank in ranks for field in fields(Neighbor)]
    rows = (
        [*astuple(mistake)[: len(names)], *(value for item in mistake.neighbors for value in astuple(item))]
        for mistake in result
    )
    return to_csv([*names, *neighbor_names], rows)
