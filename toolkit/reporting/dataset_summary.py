"""The table and findings of `toolkit data`."""

from collections.abc import Iterator

from toolkit.errors import format_truncated_list
from toolkit.records.dataset_summary import DatasetSummary
from toolkit.records.preprocessing import describe_pixel_range
from toolkit.reporting.table import Table

MAX_CLASS_ROWS = 40
MAX_LISTED_ITEMS = 10


def build_survey_table(survey: DatasetSummary) -> Table:
    classes = list(survey.classes)
    fields = ("images", "train", "validation", "test")
    total_row = ["all", *(f"{sum(getattr(row, field) for row in classes):,}" for field in fields)]
    if len(classes) > MAX_CLASS_ROWS:
        classes.sort(key=lambda row: -row.images)
        classes = classes[: MAX_CLASS_ROWS // 2] + classes[-MAX_CLASS_ROWS // 2 :]
    rows = [[row.name, *(f"{getattr(row, field):,}" for field in fields)] for row in classes]
    if omitted_count := len(survey.classes) - len(classes):
        rows.insert(MAX_CLASS_ROWS // 2, [f"({omitted_count:,} more; see --json)", *[""] * len(fields)])
    title = f"{survey.name}: {survey.images:,} images in {len(survey.classes):,} classes"
    return Table(title, ["class", *fields], [*rows, total_row], list(_iterate_findings(survey)))


def _iterate_findings(survey: DatasetSummary) -> Iterator[str]:
    yield f"Layout: {survey.layout}."
    sampled_splits = " and ".join(name for name in ("validation", "test") if name not in survey.given_splits)
    if sampled_splits:
        source = "its training images" if survey.given_splits else "all its images"
        yield f"Splits: {sampled_splits} sampled from {source}."
    else:
        yield "Splits: as given."
    balance = "unbalanced, so training samples each equally often" if survey.unbalanced else "balanced"
    yield f"Classes: {balance}. The largest is {survey.imbalance:.1f}x the smallest."
    if survey.split_error:
        yield f"Training will reject this split. {survey.split_error}"
    elif empty_classes := [row.name for row in survey.classes if not row.train]:
        yield (
            "Training will reject these classes, which have no training images: "
            f"{format_truncated_list(empty_classes)}."
        )
    shapes = ", ".join(f"{shape.height}x{shape.width} ({shape.images:,})" for shape in survey.shapes[:3])
    remainder = f" and {survey.distinct_shapes - 3:,} more" if survey.distinct_shapes > 3 else ""
    yield (
        f"Shapes: {shapes}{remainder}. "
        f"The median longer side is {survey.median_longer_side}; {survey.grey:,} are grayscale."
    )
    if survey.pixel_range:
        yield f"Pixel range: {describe_pixel_range(survey.pixel_range)}."
    if survey.copies:
        example = " and ".join(survey.copies[0][:2])
        yield f"Near-duplicates: {len(survey.copies):,} image(s) occur more than once, such as {example}."
    else:
        yield "Near-duplicates: none."
    yield from (count.describe() for count in survey.groups)
    if survey.copies_left_out:
        yield f"{survey.copies_left_out:,} training image(s) share a group with held-out images, and are excluded."
    yield from _format_item_list("Conflicting labels", list(survey.conflicts))
    if survey.unlabelled:
        directories = format_truncated_list(survey.unlabelled_folders, 3)
        yield f"No label: {survey.unlabelled:,} image(s), left for toolkit predict, in {directories}"
    yield from _format_item_list("Unreadable", [f"{file.path}: {file.reason}" for file in survey.unreadable])


def _format_item_list(heading: str, items: list[str]) -> Iterator[str]:
    yield f"{heading}: {len(items):,}." if items else f"{heading}: none."
    yield from (f"  {item}" for item in items[:MAX_LISTED_ITEMS])
    if len(items) > MAX_LISTED_ITEMS:
        yield "  --json has the rest."
