"""The results of `crossval` and `tune` as tables."""

import math
from collections import Counter
from collections.abc import Iterator

from toolkit.records.crossval_results import CrossvalResult
from toolkit.records.settings import PLAIN_SETTINGS, SessionSettings
from toolkit.records.sizes import format_size
from toolkit.records.tune_results import Candidate, TuneResult
from toolkit.reporting.settings import build_settings_table
from toolkit.reporting.table import MISSING_VALUE, Table, format_number, format_percent


def build_crossval_table(result: CrossvalResult) -> Table:
    rows = [
        [
            model.arch,
            str(model.recipe.epochs),
            format_percent(model.mean_top1, 2),
            f"{100 * model.std_top1:.2f}",
            *(format_percent(aggregate(fold.top1 for fold in model.folds), 2) for aggregate in (min, max)),
            format_percent(model.mean_balanced_accuracy, 2),
        ]
        for model in result.models
    ]
    notes = []
    for difference in result.differences:
        low, high = difference.interval
        better_arch = difference.arch if low > 0 else difference.against
        verdict = "inconclusive" if low <= 0 <= high else f"{better_arch} is better"
        estimate = f"{100 * difference.mean:+.2f} points (95% CI {100 * low:+.2f} to {100 * high:+.2f})"
        notes.append(f"{difference.arch} minus {difference.against}: {estimate}: {verdict}.")
    title = f"Held-out accuracy over {len(result.models[0].folds)} folds of {result.dataset} ({result.images:,} images)"
    return Table(
        title, ["network", "epochs", "mean", "deviation", "lowest", "highest", "balanced"], rows, notes
    ).drop_empty_columns()


def format_interval(interval: tuple[float, float]) -> str:
    """An interval of an accuracy difference, in points."""
    return f"{100 * interval[0]:+.2f} to {100 * interval[1]:+.2f}"


def _format_candidate(candidate: Candidate) -> str:
    return f"{candidate.network}, {candidate.precision} at {format_size(candidate.size)}"


def format_candidate_settings(candidate: Candidate) -> str:
    """Empty for plain settings."""
    settings = candidate.settings or (SessionSettings("pinned") if candidate.pinned else PLAIN_SETTINGS)
    return "" if settings == PLAIN_SETTINGS else str(settings)


def build_tuning_tables(result: TuneResult) -> Iterator[Table]:
    """The students that were tried, the chosen candidate's session settings, and all candidates."""
    if tried_students := [student for student in result.students if not student.skip_reason]:
        tried_students.sort(key=lambda student: student.p50_ms or math.inf)
        rows = [
            [
                student.network,
                format_size(student.size) if student.size else MISSING_VALUE,
                format_number(student.p50_ms),
                student.fate,
            ]
            for student in tried_students
        ]
        yield Table("Students tried, with their latency before training", ["network", "size", "p50 ms", "result"], rows)
    if results := [(result.chosen.provider, item) for item in result.chosen.settings_results]:
        yield build_settings_table(f"Session settings of {_format_candidate(result.chosen)}", results)
    yield _build_candidate_table(result)


def _build_candidate_table(result: TuneResult) -> Table:
    has_several_providers = len({candidate.provider for candidate in result.candidates}) > 1
    header = ["", "epochs", "on", "threads", "p50 ms", "p90 bound", "speed", "valid.", "drop bound", "result"]
    rows = [
        [
            _format_candidate(candidate),
            str(candidate.epochs or ""),
            candidate.provider if has_several_providers else "",
            f"{candidate.threads} {format_candidate_settings(candidate)}".strip(),
            format_number(candidate.p50_ms),
            format_number(candidate.p90_bound_ms),
            f"{result.baseline.p50_ms / candidate.p50_ms:.1f}x",
            format_percent(candidate.validation),
            MISSING_VALUE if candidate.drop_bound is None else f"{100 * candidate.drop_bound:.2f}",
            candidate.fate or ("chosen" if candidate == result.chosen else "accepted" if candidate.acceptable else ""),
        ]
        for candidate in sorted(result.candidates, key=lambda candidate: candidate.p50_ms)
    ]
    provider = "" if has_several_providers else f" on {result.chosen.provider}"
    title = f"{result.source}: the candidates at batch 1{provider}, measured on this machine"
    notes = [*_explain_bounds(result), *_summarize_skipped_students(result), *list_tuning_findings(result)]
    return Table(title, header, rows, notes).drop_empty_columns()


def _explain_bounds(result: TuneResult) -> Iterator[str]:
    if any(candidate.p90_bound_ms for candidate in result.candidates):
        yield f"p90 bound: the 95% upper bound of the p90 latency, in ms. The limit is {result.max_latency_ms:g}."
    bounds = [
        (candidate.drop_bound, candidate.acceptable)
        for candidate in result.candidates
        if candidate.drop_bound is not None
    ]
    if bounds and result.keep_accuracy:
        limit = (1 - result.keep_accuracy) * (result.baseline.validation or 0)
        yield f"drop bound: the 80% upper bound of the accuracy drop, in points. The limit is {100 * limit:.2f}."
        yield "Unlike valid., the bound counts close decisions as partly right."
        if any(is_accepted and bound > limit for bound, is_accepted in bounds):
            yield "Over the limit, only the original in a precision that passed export's accuracy check is accepted."


def _summarize_skipped_students(result: TuneResult) -> Iterator[str]:
    if counts := Counter(student.skip_reason for student in result.students if student.skip_reason):
        reasons = ", ".join(f"{reason} ({count})" for reason, count in counts.most_common())
        yield f"{counts.total()} of {len(result.students)} students were not trained: {reasons}."


def list_tuning_findings(result: TuneResult) -> list[str]:
    chosen = result.chosen
    baseline = result.baseline
    test = result.test
    if chosen == baseline:
        lines = ["No accepted candidate improves on the original."]
    else:
        speedup = baseline.p50_ms / chosen.p50_ms
        lines = [f"Chosen: {_format_candidate(chosen)} on {chosen.provider}, {speedup:.1f}x the original's speed."]
    if settings := format_candidate_settings(chosen):
        lines.append(f"Session settings: {settings}.")
    if chosen.serving:
        lines.append(chosen.serving.describe())
    if baseline.serving and chosen != baseline:
        lines.append(f"The original takes {baseline.serving.image_to_class_ms:.2f} ms from an image to its class.")
    if chosen.loss_ruled_out is not None:
        lines.append(
            f"The 95% upper bound of its validation accuracy drop is {100 * chosen.loss_ruled_out:.1f} points."
        )
    if test:
        retained = f", {test.candidate / test.reference:.1%} of it" if test.reference else ""
        lines.append(
            f"Test {test.measure}: {test.candidate:.2%} against the original's {test.reference:.2%}{retained}."
        )
    if test and test.interval and result.keep_accuracy and chosen.loss_ruled_out is not None:
        lines.append(
            f"The change on {test.total:,} test images is {format_interval(test.interval)} points (95% interval); "
            f"the limit is {100 * (test.keep - 1) * test.reference:+.2f}: {test.verdict}."
        )
    return lines + list_missed_objective_notes(result)


def list_missed_objective_notes(result: TuneResult) -> list[str]:
    """The lines that report a missed objective. Empty if it was met."""
    if result.met_target:
        return []
    if result.max_latency_ms:
        return [f"MISSED: nothing ran within {result.max_latency_ms:g} ms on this machine. This is the fastest."]
    return [
        f"MISSED: on the test split it keeps less than {100 * (result.keep_accuracy or 0):g}% of the accuracy.",
        "The original is unchanged. More validation images or a higher --keep-accuracy make such a loss less likely.",
    ]
