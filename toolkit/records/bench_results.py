"""The stored result of `bench`. A value that was not measured is None."""

from dataclasses import dataclass
from typing import Literal

from toolkit.records.representation import format_record
from toolkit.records.serving import ServingLatency
from toolkit.records.settings import SettingsResult
from toolkit.records.sizes import Size

SPLIT_DESCRIPTIONS = {"train": "training images", "validation": "validation images", "all": "images of every split"}


def is_held_out(description: str) -> bool:
    """Whether the evaluated images that have this `description` exclude the model's training images."""
    return description not in (SPLIT_DESCRIPTIONS["train"], SPLIT_DESCRIPTIONS["all"])


@dataclass(frozen=True)
class Environment:
    processor: str
    instruction_sets: tuple[str, ...]
    cores: int
    gpu: str | None
    system: str
    versions: dict[str, str]


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    calls: int  # per inference
    ms: float
    share: float


@dataclass(frozen=True)
class ClassMetrics:
    label: str
    images: int
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if the class has no images
    f1: float


@dataclass(frozen=True)
class ReliabilityBin:
    """The predictions in one confidence bin of a reliability diagram."""

    images: int
    probability: float  # mean confidence
    accuracy: float


@dataclass(frozen=True)
class ThresholdResult:
    """The coverage and accuracy of `predict --min-probability`."""

    min_probability: float
    answered: float  # coverage: the fraction of the images at or above `min_probability`
    accuracy: float | None  # on those images


@dataclass(frozen=True)
class BenchRow:
    """The measurements for one model, precision, provider, size, batch size, thread count and concurrency."""

    model: str
    precision: str
    provider: str
    size: Size
    height: int | None  # the most frequent input shape at `size`; latency is measured at it
    width: int | None
    batch_size: int
    threads: int
    error: str | None = None

    correct: int | None = None
    total: int | None = None
    top1: float | None = None
    top1_interval: tuple[float, float] | None = None
    balanced_accuracy: float | None = None  # only on unbalanced data

    p50_ms: float | None = None
    p50_interval_ms: tuple[float, float] | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    samples: int | None = None
    images_per_s: float | None = None
    speed_against_fp32: float | None = None
    noisy: bool | None = None
    alternating_p50_ms: float | None = None
    end_to_end_p50_ms: float | None = None
    binding_p50_ms: float | None = None
    cuda_graph_p50_ms: float | None = None
    load_ms: float | None = None
    first_call_ms: float | None = None
    host_memory_mb: float | None = None
    device_memory_mb: float | None = None

    model_sha256: str | None = None
    file_bytes: int | None = None
    parameters: int | None = None
    multiply_adds: int | None = None  # per image
    outside_trained_sizes: bool | None = None
    enlarged: bool | None = None
    on_cpu: tuple[str, ...] = ()  # convolutions and matrix multiplications that fell back to the CPU
    notes: tuple[str, ...] = ()
    profile: tuple[OperatorTime, ...] | None = None
    rounds_ms: tuple[tuple[float, ...], ...] | None = None
    predictions: tuple[int, ...] | None = None
    computed_in: str | None = None  # the precisions that the layers ran in, if the runtime reports them

    top5: float | None = None  # only with over 10 classes
    macro_precision: float | None = None
    macro_recall: float | None = None
    macro_f1: float | None = None
    calibration_error: float | None = None
    per_class: tuple[ClassMetrics, ...] | None = None
    reliability: tuple[ReliabilityBin, ...] | None = None
    thresholds: tuple[ThresholdResult, ...] | None = None
    settings_results: tuple[SettingsResult, ...] | None = None  # only with --detail
    main_size: Size | None = None  # the size at which the file is served by default; None in older results
    reference_rounds_ms: tuple[float, ...] | None = None  # the reference workload's latency in each of `rounds_ms`
    concurrency: int = 1  # the number of simultaneous callers; `images_per_s` is their total
    new_classes: tuple[ClassMetrics, ...] = ()  # those that a model of `shared_with` lacks; in no other score
    ood_images: int | None = None  # the number of images in --ood-dataset
    ood_rejected: float | None = None  # the fraction of those that `predict --reject-unknown` rejects
    ood_auroc: float | None = None  # of ood_score, for those against the `total` scored images
    known_rejected: float | None = None  # the fraction of the scored images that it rejects
    serving: ServingLatency | None = None  # only with data, for one image and one caller; see docs/benchmarking.md

    def __repr__(self) -> str:
        return format_record(
            self, "model precision provider size batch_size threads concurrency error top1 balanced_accuracy p50_ms"
        )

    @property
    def score(self) -> float | None:
        """The accuracy used for selection: balanced accuracy on unbalanced data, otherwise top-1."""
        return self.top1 if self.balanced_accuracy is None else self.balanced_accuracy


@dataclass(frozen=True)
class EvaluationData:
    """The images that one model's rows were evaluated on."""

    model: str
    dataset: str
    fingerprint: str
    classes: tuple[str, ...]
    labels: tuple[int, ...]
    unbalanced: bool
    largest_class_share: float
    description: str = "test images"
    left_out: int = 0  # images excluded because the model was trained on them
    leaked: int = 0  # images evaluated although they duplicate, or share a group with, training images
    unknown_classes: tuple[str, ...] = ()  # classes of the data that the model lacks; their images were excluded
    shared_with: tuple[str, ...] = ()  # the other models whose training images and classes restricted the images
    image_ids: tuple[str, ...] = ()  # for each of `labels`, a hash of the image and its class name; none in format 1


@dataclass(frozen=True)
class BenchResult:
    created: str
    environment: Environment
    rows: tuple[BenchRow, ...]
    data: tuple[EvaluationData, ...] = ()
    preprocessing: dict[str, str] | None = None  # by model
    interrupted: bool = False
    kind: Literal["bench"] = "bench"
    format: int = 2
    reference_workload: str | None = None  # the ID of the workload in the rows' `reference_rounds_ms`

    def get_evaluation_data(self, model: str) -> EvaluationData | None:
        return next((data for data in self.data if data.model == model), None)


class BenchRows(list[BenchRow]):
    """A benchmark's rows. `result` is the complete record, which `compare` and `report` need."""

    def __init__(self, result: BenchResult) -> None:
        super().__init__(result.rows)
        self.result = result
