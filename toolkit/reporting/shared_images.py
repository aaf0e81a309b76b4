"""The notes and the table for models that are compared on the images and classes that they have in common."""

from collections.abc import Iterable, Sequence

from toolkit.errors import format_truncated_list
from toolkit.records.bench_results import ClassMetrics, is_held_out
from toolkit.reporting.table import Table, format_percent


def format_shared_images_note(image_count: int, descriptions: Sequence[str], subject: str = "Compared") -> str:
    """`descriptions` has the description of the evaluated images for each model."""
    none, every = ("neither model", "both") if len(descriptions) == 2 else ("none of the models", "all")
    condition = f" that {none} trained on," if all(map(is_held_out, descriptions)) else ""
    return f"{subject} on {image_count:,} images{condition} in the classes that {every} know."


def format_unknown_classes_note(classes: Sequence[str], model: str = "the model") -> str:
    return f"Left out the classes that {model} lacks: {format_truncated_list(classes)}."


def build_new_classes_table(metrics_by_name: Iterable[tuple[str, Sequence[ClassMetrics]]]) -> Table:
    """A row for each name of a model or file, and each of its new classes."""
    rows = [
        [name, item.label, f"{item.images:,}", *map(format_percent, (item.precision, item.recall, item.f1))]
        for name, metrics in metrics_by_name
        for item in metrics
    ]
    return Table("New classes, scored separately", ["", "class", "images", "precision", "recall", "F1"], rows)
