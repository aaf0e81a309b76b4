"""Compare two benchmark results row by row. Each pair is a regression, within the limits, or inconclusive."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from toolkit.benchmarking.drift import RelativeSlowdown, estimate_relative_slowdown
from toolkit.benchmarking.verdict import format_row_name
from toolkit.errors import ToolkitError
from toolkit.evaluation.acceptance import check_acceptance
from toolkit.records.bench_results import BenchResult, BenchRow, ClassMetrics, Environment, EvaluationData
from toolkit.records.representation import SequenceRecord, format_record
from toolkit.records.sizes import format_size, get_height_width

TOO_NOISY = "too noisy"
PAIRED_FIELDS = ("model", "precision", "provider", "batch_size", "threads", "concurrency")


@dataclass(frozen=True)
class Limits:
    max_slowdown: float = 0.10
    max_accuracy_drop: float = 0.005
    only: Literal["accuracy", "latency"] | None = None


@dataclass(frozen=True)
class ScoredImages:
    """The images on which two rows' accuracies were compared."""

    count: int
    old_accuracy: float  # balanced on unbalanced data
    new_accuracy: float
    descriptions: tuple[str, str]  # of the old and the new row's evaluated images
    is_restricted: bool  # they are the images and classes that two models have in common
    new_classes: tuple[ClassMetrics, ...]  # those that only the new model knows; not among these images
    removed_classes: tuple[str, ...]  # those that only the old model knows; not among them either


@dataclass(frozen=True)
class Change:
    name: str
    old: BenchRow | None
    new: BenchRow | None
    slowdown: float | None = None  # 0.1 is 10% slower; relative to the reference workload if `machine_slowdown` is set
    accuracy: float | None = None  # new minus old
    regressions: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    inconclusive: tuple[str, ...] = ()  # why a regression is neither shown nor excluded
    slowdown_interval: tuple[float, float] | None = None  # only with the reference workload
    machine_slowdown: float | None = None  # of the reference workload
    accuracy_interval: tuple[float, float] | None = None
    scored_images: ScoredImages | None = None

    def __repr__(self) -> str:
        return format_record(self, "name slowdown accuracy regressions inconclusive remarks")


@dataclass(frozen=True)
class Comparison(SequenceRecord[Change]):
    changes: tuple[Change, ...]

    __repr__ = format_record

    @property
    def regressed(self) -> int:
        """The number of rows that have a regression."""
        return sum(bool(change.regressions) for change in self.changes)

    @property
    def inconclusive(self) -> int:
        """The number of rows that have no regression, but for which one is not excluded."""
        return sum(bool(change.inconclusive and not change.regressions) for change in self.changes)

    def _get_items(self) -> tuple[Change, ...]:
        return self.changes


def _get_pairing_key(row: BenchRow, ignored_fields: Collection[str]) -> tuple[object, ...]:
    """The values that must be equal for two rows to be paired. The field "shape" is the measured height and width."""
    values = tuple(getattr(row, field) for field in PAIRED_FIELDS if field not in ignored_fields)
    if "size" in ignored_fields:
        return values
    if "shape" in ignored_fields or row.size == "native":
        return (*values, row.size)
    return (*values, get_height_width(row.size), row.height, row.width)


def _has_multiple_models(*results: BenchResult) -> bool:
    return any(len({row.model for row in result.rows}) > 1 for result in results)


def compare_across(old: BenchResult, new: BenchResult, across: str, limits: Limits) -> Comparison:
    """Compare each row of `new` with the first row of `old` that differs only in `across`. fp32 rows sort first."""
    ignored_fields = {across} if _has_multiple_models(old, new) else {across, "model"}
    if across == "model":
        # Two models can resolve the same size to different shapes, and can have different main sizes.
        is_at_main_sizes = all(row.size == row.main_size for row in old.rows + new.rows if not row.error)
        ignored_fields.add("size" if is_at_main_sizes else "shape")
    baselines: dict[object, BenchRow] = {}
    for row in sorted((row for row in old.rows if not row.error), key=lambda row: row.precision != "fp32"):
        baselines.setdefault(_get_pairing_key(row, ignored_fields), row)
    changes = []
    for new_row in new.rows:
        old_row = baselines.get(_get_pairing_key(new_row, ignored_fields))
        if old_row and (getattr(old_row, across) != getattr(new_row, across) or (across == "model" and old is not new)):
            name = f"{format_row_name(new_row, (*new.rows, old_row))} against {getattr(old_row, across)}"
            if old_row.size != new_row.size and "size" in ignored_fields:
                name += f" at {format_size(old_row.size)}"
            changes.append(_compare_rows(name, (old, old_row), (new, new_row), limits))
    if not changes:
        raise ToolkitError(
            f"No two rows differ in {across} only. Run bench with several, and otherwise the same options."
        )
    return Comparison(tuple(changes))


def compare_results(old: BenchResult, new: BenchResult, limits: Limits) -> Comparison:
    pairs_by_model = _has_multiple_models(old, new)
    ignored_fields = () if pairs_by_model else ("model",)
    old_rows = {_get_pairing_key(row, ignored_fields): row for row in old.rows}
    new_rows = {_get_pairing_key(row, ignored_fields): row for row in new.rows}
    if not any(key in new_rows and not row.error for key, row in old_rows.items()):
        raise ToolkitError("The two results have no measured row in common. Run bench with the same options for both.")
    all_rows = old.rows + new.rows if pairs_by_model else old.rows
    changes = [
        _compare_rows(format_row_name(row, all_rows), (old, old_rows.get(key)), (new, new_rows.get(key)), limits)
        for key, row in (new_rows | old_rows).items()
    ]
    return Comparison(tuple(changes))


def _compare_rows(
    name: str,
    old_pair: tuple[BenchResult, BenchRow | None],
    new_pair: tuple[BenchResult, BenchRow | None],
    limits: Limits,
) -> Change:
    old, old_row = old_pair
    new, new_row = new_pair
    only = limits.only
    if new_row is None or new_row.error:
        return Change(
            name, old_row, new_row, regressions=("vanished" if new_row is None else f"failed: {new_row.error}",)
        )
    if old_row is None or old_row.error:
        return Change(name, old_row, new_row, remarks=("new",))
    if only == "accuracy" and not (old.get_evaluation_data(old_row.model) and old_row.predictions):
        raise ToolkitError("The old result has no accuracy. Run bench with --dataset.")
    latency = (
        _compare_latency(old, new, old_row, new_row, limits.max_slowdown) if only != "accuracy" else MetricChange()
    )
    accuracy = (
        _compare_accuracy(old, new, old_row, new_row, limits.max_accuracy_drop) if only != "latency" else MetricChange()
    )
    return Change(
        name,
        old_row,
        new_row,
        slowdown=latency.change,
        slowdown_interval=latency.interval,
        machine_slowdown=latency.machine_slowdown,
        accuracy=accuracy.change,
        accuracy_interval=accuracy.interval,
        scored_images=accuracy.scored_images,
        regressions=latency.regressions + accuracy.regressions,
        inconclusive=latency.inconclusive + accuracy.inconclusive,
        remarks=latency.remarks + accuracy.remarks,
    )


@dataclass(frozen=True)
class MetricChange:
    """The part of a `Change` that concerns latency, or accuracy."""

    change: float | None = None
    interval: tuple[float, float] | None = None
    machine_slowdown: float | None = None
    regressions: tuple[str, ...] = ()
    inconclusive: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    scored_images: ScoredImages | None = None


def _format_hardware(environment: Environment, uses_gpu: bool) -> str:
    gpu = environment.gpu if uses_gpu else None
    return " ".join(filter(None, [environment.processor, *environment.instruction_sets, gpu]))


def _compare_latency(
    old: BenchResult, new: BenchResult, old_row: BenchRow, new_row: BenchRow, max_slowdown: float
) -> MetricChange:
    uses_gpu = old_row.provider == new_row.provider != "cpu"
    old_hardware = _format_hardware(old.environment, uses_gpu)
    new_hardware = _format_hardware(new.environment, uses_gpu)
    if old_hardware != new_hardware:
        raise ToolkitError(
            f"Latency from different processors cannot be compared ({old_hardware}; {new_hardware}).\n"
            "Use --only accuracy."
        )
    if not (old_row.p50_ms and new_row.p50_ms and old_row.p50_interval_ms and new_row.p50_interval_ms):
        return MetricChange(regressions=("latency is missing",) if old_row.p50_ms else ())
    # Rows of one call of bench were timed in the same rounds, so there is no drift between them.
    can_drift = old.created != new.created
    has_references = old_row.reference_rounds_ms and new_row.reference_rounds_ms
    if can_drift and has_references and old.reference_workload == new.reference_workload:
        return _classify_relative_slowdown(estimate_relative_slowdown(old_row, new_row), max_slowdown)
    change = new_row.p50_ms / old_row.p50_ms - 1
    # The interval half-widths that face each other are independent errors, so they add in quadrature.
    slower, faster = (new_row, old_row) if change > 0 else (old_row, new_row)
    assert slower.p50_ms and faster.p50_ms and slower.p50_interval_ms and faster.p50_interval_ms
    noise = np.hypot(
        max(0, slower.p50_ms - slower.p50_interval_ms[0]), max(0, faster.p50_interval_ms[1] - faster.p50_ms)
    )
    if slower.p50_ms / faster.p50_ms - 1 <= max_slowdown:
        return MetricChange(change)
    if slower.p50_ms - faster.p50_ms <= noise:
        return MetricChange(change, inconclusive=(TOO_NOISY,))
    return MetricChange(change, regressions=("slower",)) if change > 0 else MetricChange(change, remarks=("faster",))


def _classify_relative_slowdown(estimate: RelativeSlowdown, max_slowdown: float) -> MetricChange:
    metric_change = MetricChange(estimate.slowdown, estimate.interval, estimate.machine_slowdown)
    lower, upper = estimate.interval
    if estimate.drift_range[0] > max_slowdown and lower > 0:
        return replace(metric_change, regressions=("slower",))
    if upper > max_slowdown:
        reason = "the machine changed too much" if estimate.load_change > max_slowdown else TOO_NOISY
        return replace(metric_change, inconclusive=(reason,))
    max_speedup = 1 / (1 + max_slowdown) - 1
    if estimate.drift_range[1] < max_speedup and upper < 0:
        return replace(metric_change, remarks=("faster",))
    return replace(metric_change, remarks=("no slower",)) if lower < max_speedup else metric_change


def _compare_accuracy(
    old: BenchResult, new: BenchResult, old_row: BenchRow, new_row: BenchRow, max_drop: float
) -> MetricChange:
    old_data = old.get_evaluation_data(old_row.model)
    new_data = new.get_evaluation_data(new_row.model)
    if not (old_data and old_row.predictions):
        return MetricChange()
    if not (new_data and new_row.predictions):
        return MetricChange(regressions=("accuracy is missing",))
    for data, predictions in ((old_data, old_row.predictions), (new_data, new_row.predictions)):
        if len(predictions) != len(data.labels) or len(data.image_ids) not in (0, len(data.labels)):
            raise ToolkitError("A result is damaged: it does not hold one prediction for each image. Run bench again.")
    old_indices, new_indices = _pair_images(old_data, new_data)
    labels = np.array(old_data.labels)[old_indices]
    # The two models may index their classes differently, so map each new prediction to its old label if correct, or -1.
    new_predictions = np.where(np.equal(new_row.predictions, new_data.labels)[new_indices], labels, -1)
    result = check_acceptance(
        np.array(old_row.predictions)[old_indices],
        new_predictions,
        labels,
        margin=max_drop,
        balanced=old_data.unbalanced,
    )
    is_restricted = old_data.fingerprint != new_data.fingerprint or new_data.shared_with
    added_classes = [item for item in new_row.per_class or () if item.images and item.label not in old_data.classes]
    scored_images = ScoredImages(
        count=len(labels),
        old_accuracy=result.reference_accuracy,
        new_accuracy=result.candidate_accuracy,
        descriptions=(old_data.description, new_data.description),
        is_restricted=bool(is_restricted),
        new_classes=(
            *(added_classes if is_restricted else ()),
            *(item for item in new_row.new_classes if item.label not in old_data.classes),
        ),
        removed_classes=tuple(name for name in old_data.classes if is_restricted and name not in new_data.classes),
    )
    if old_row.model_sha256 and _get_identity(old, old_row) == _get_identity(new, new_row):
        # A model's difference from itself has no sampling error.
        return MetricChange(0.0, (0.0, 0.0), scored_images=scored_images)
    metric_change = MetricChange(result.difference, result.interval, scored_images=scored_images)
    counts = f"({result.lost_count} lost, {result.gained_count} gained)"
    lower, upper = result.interval
    if result.verdict == "failed":
        reasons = tuple(f"recall of {old_data.classes[label]} fell" for label in result.regressed_classes)
        return replace(
            metric_change, regressions=(f"less accurate {counts}", *reasons) if upper < -max_drop else reasons
        )
    if result.verdict == "inconclusive":
        return replace(metric_change, inconclusive=("too few images",))
    if upper <= max_drop:
        return metric_change
    return replace(metric_change, remarks=(f"{'more' if lower > 0 else 'no less'} accurate {counts}",))


def _pair_images(old: EvaluationData, new: EvaluationData) -> tuple[np.ndarray, np.ndarray]:
    """The indices in `old` and in `new` of the images that both scored, under the same class name."""
    if old.fingerprint == new.fingerprint:
        if len(old.labels) != len(new.labels):
            raise ToolkitError("A result is damaged: its labels do not match its fingerprint. Run bench again.")
        return np.arange(len(old.labels)), np.arange(len(new.labels))
    _, old_indices, new_indices = np.intersect1d(old.image_ids, new.image_ids, return_indices=True)
    if not len(old_indices):
        reason = "they have no image in common" if old.image_ids and new.image_ids else "one does not list its images"
        raise ToolkitError(
            f"Accuracy on different data cannot be compared ({old.dataset}, {len(old.labels):,} images; "
            f"{new.dataset}, {len(new.labels):,}): {reason}.\n"
            "Run bench on both models in one call and compare --across model, or use --only latency."
        )
    return old_indices, new_indices


def _get_identity(result: BenchResult, row: BenchRow) -> tuple[object, ...]:
    """A key that is equal for two rows of the same file, with the same configuration and predictions."""
    preprocessing = (result.preprocessing or {}).get(row.model)
    return row.model_sha256, row.precision, row.provider, row.height, row.width, preprocessing, row.predictions
