"""The thresholds and limits that the search's decisions depend on."""

from dataclasses import dataclass

from toolkit.models.architectures import ACCURATE_BACKBONE
from toolkit.tuning.search_space import SMALL_STUDENT_LAYOUTS, StudentLayout


@dataclass(frozen=True)
class SearchConfig:
    """Accuracies are fractions, so 0.01 is one point. A `budget_fraction` is a fraction of `--minutes`."""

    # Variants of the original
    size_factors: tuple[float, ...] = (7 / 8, 3 / 4, 5 / 8, 9 / 16, 1 / 2, 3 / 8)  # of its main size
    depth_fractions: tuple[float, ...] = (1 / 3, 1 / 2, 2 / 3, 5 / 6)  # of a transformer's blocks, to keep
    max_variant_slowdown: float = 1.5  # over an accepted candidate, above which an fp32 size is not evaluated
    conversion_image_count: int = 1500  # the approximate cost of one lower precision, in fp32 inferences
    truncation_export_seconds: float = 15.0  # to trace and verify a transformer
    original_first_budget_fraction: float = 0.1  # at a higher cost, the variants are evaluated after the students
    original_reserve_budget_fraction: float = 0.2  # the most time that is then reserved for them
    skip_original_speedup: float = 5.0  # of a student, above which deferred variants are not evaluated

    # Time
    reserved_seconds: float = 10.0  # for timing the finalists and writing the result
    min_original_seconds: float = 60.0  # a shorter budget limits only the students
    max_training_overrun_fraction: float = 0.05  # of the budget, beyond which a slow round skips epochs
    scoring_fraction: float = 0.25  # of the students' time, for the original's logits of the training images
    min_scored_images: int = 1000  # training images that are scored, however long that takes
    min_planned_epochs: int = 4  # at its smallest size, that the time must allow before a network is downloaded
    min_student_seconds: float = 10.0  # with less time remaining, no student is planned
    second_teacher_fraction: float = 0.4  # of the students' time, at most
    probe_fraction: float = 0.15  # of the time remaining when linear probing starts, at most

    # Teachers
    second_teacher_arch: str = ACCURATE_BACKBONE

    # Students without pretrained weights
    small_layouts: tuple[StudentLayout, ...] = SMALL_STUDENT_LAYOUTS
    epoch_multiplier: int = 3  # their base epochs, as a multiple of the recipe's epochs
    max_base_images: int = 350_000  # caps the base epochs times the training images
    max_gain_per_doubling: float = 0.01  # the accuracy gain assumed for each doubling of the epochs

    # Pruning and retraining
    min_speedup: float = 1.05  # a smaller speed-up does not justify another network or other settings
    max_probe_gap_to_faster: float = 0.01  # in linear probe accuracy, to the best faster student
    max_probe_gap_to_best: float = 0.15
    max_retrain_accuracy_gap: float = 0.025
    max_total_epoch_multiplier: int = 6  # of the base epochs, from which a student is not retrained
    latency_trial_count: int = 3  # students trained for `--max-latency`

    # Early stopping: after this fraction of the steps, stop if error > ratio * target error + margin
    early_stopping_fraction: float = 0.4
    early_stopping_error_ratio: float = 1.5
    early_stopping_error_margin: float = 0.05

    # Quantization-aware training
    qat_min_speedup: float = 1.2  # of int8 over fp32
    qat_epoch_fraction: float = 0.15  # of the base epochs

    # Latency
    candidate_timing_seconds: float = 0.07
    finalist_timing_seconds: float = 0.6
    settings_timing_seconds: float = 0.15  # for each session setting of each finalist
    serving_timing_seconds: float = 0.1  # for each part of the time from an image to its class
    finalist_count: int = 3
    timing_noise_ratio: float = 1.03  # between two measurements, beyond the confidence interval of one


DEFAULT_CONFIG = SearchConfig()
