"""What `export` prints about a file's extra outputs and required recall."""

from collections.abc import Iterator

from toolkit.evaluation.metrics import compute_wilson_interval
from toolkit.exporting.pipeline import ExportedFile
from toolkit.records.extra_outputs import ClassScores
from toolkit.records.sizes import format_size
from toolkit.reporting.table import MISSING_VALUE, Table, format_percent


def format_similarity(similarity: float | None) -> str:
    return MISSING_VALUE if similarity is None else f"{similarity:.3f}"


def iterate_output_notes(file: ExportedFile) -> Iterator[str]:
    if file.extra_outputs:
        yield f"Added and verified the output(s) {', '.join(file.extra_outputs)}."
    if calibration := file.ood_calibration:
        yield (
            f"ood_score was fitted on {calibration.training_images:,} training images at size "
            f"{format_size(calibration.size)}. Its threshold, from {calibration.validation_images:,} validation "
            f"images, rejects about {calibration.false_rejection_rate:.0%} of known images."
        )


def build_recall_table(file: ExportedFile) -> Table | None:
    """Return the scores of the required class without and with its shift, or None if `file` has no such class."""
    requirement = file.min_recall
    shift = file.recall_shift
    if not (requirement and shift):
        return None
    rows = [
        [split, state, *_format_scores(scores)]
        for split, pair in (("validation", shift.validation), ("test", shift.test))
        for state, scores in zip(("before", "after"), pair or (), strict=False)
    ]
    outcome = f"Its logit was raised by {shift.shift:.2f}" if shift.shift else "Its logit is unchanged"
    notes = [f"{outcome}. Validation supports a recall of at least {shift.recall_bound:.1%}, with 95% confidence."]
    if shift.test and (test_recall := shift.test[1].recall) is not None and test_recall < requirement.recall:
        notes.append("The test recall is below the requirement. Check that validation images resemble test images.")
    title = (
        f"{file.precision}: a recall of {100 * requirement.recall:g}% for {requirement.label}, "
        f"at size {format_size(shift.size)}"
    )
    return Table(title, ["split", "", "images", "recall", "95% CI", "precision", "top-1"], rows, notes)


def _format_scores(scores: ClassScores) -> list[str]:
    interval = MISSING_VALUE
    if scores.recall is not None:
        low, high = compute_wilson_interval(scores.recall * scores.images, scores.images)
        interval = f"{100 * low:.1f}-{100 * high:.1f}"
    recall, precision, accuracy = map(format_percent, (scores.recall, scores.precision, scores.accuracy))
    return [f"{scores.images:,}", recall, interval, precision, accuracy]
