"""How often the accuracy check of `export` accepts a harmful file and rejects a harmless one.

Each trial draws images from a synthetic population, on which a candidate's true accuracy drop is known, and gives them
to the toolkit's decision functions. `drop` is in multiples of the allowed drop, so over 1 is harmful. On the same
draws, `fixed limit` is the int8 check with its default distance limit alone. Rates are in percent.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from common import parse_arguments, report_results
from scipy.optimize import brentq

from toolkit.evaluation.metrics import compute_accuracy
from toolkit.exporting.accuracy_check import (
    STAGE_SAMPLE_SIZES,
    ValidationEvidence,
    compute_default_limit,
    compute_logit_distance,
    evaluate_precision,
    is_final,
)
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY, AccuracyCheckResult

VALIDATION_COUNTS = (75, 400, 5000)
POPULATION_SIZE = 200_000
VIEW_COUNT = 5
VIEW_CORRELATION = 0.9  # between the logit noise of an image's shifted copies
TRAINING_RATIO = 70 / 15  # training images per validation image
# The class frequencies and the reference model's accuracy, which is balanced if the frequencies differ.
TASKS = {
    "10 classes, 90%": ((0.1,) * 10, 0.9),
    "2 classes, 98%": ((0.5, 0.5), 0.98),
    "8 classes, 55%": ((0.125,) * 8, 0.55),
    "4 unbalanced classes, 75%": ((0.6, 0.2, 0.12, 0.08), 0.75),
}


@dataclass(frozen=True)
class Population:
    """Logits are `[images, views, classes]`: Gaussian noise, plus `signal` for the true class."""

    labels: np.ndarray
    one_hot: np.ndarray
    noise: np.ndarray
    balanced: bool
    signal: float = 0.0

    def compute_logits(self):
        return self.noise + self.signal * self.one_hot

    def measure_accuracy(self, logits):
        return compute_accuracy(logits[:, 0].argmax(axis=-1), self.labels, balanced=self.balanced)

    def degrade_to(self, target_accuracy, perturb):
        """`perturb(strength, views)` at the strength that gives `target_accuracy` on the population."""

        def compute_residual(strength):
            return self.measure_accuracy(perturb(strength, slice(1))) - target_accuracy

        return perturb(brentq(compute_residual, 0, 16, xtol=1e-4), slice(None))


def draw_noise(rng, class_count):
    shared = rng.standard_normal((POPULATION_SIZE, 1, class_count), np.float32)
    independent = rng.standard_normal((POPULATION_SIZE, VIEW_COUNT, class_count), np.float32)
    return math.sqrt(VIEW_CORRELATION) * shared + math.sqrt(1 - VIEW_CORRELATION) * independent


def create_population(rng, frequencies, target_accuracy):
    labels = rng.choice(len(frequencies), POPULATION_SIZE, p=frequencies)
    one_hot = np.eye(len(frequencies), dtype=np.float32)[labels, None]
    population = Population(labels, one_hot, draw_noise(rng, len(frequencies)), len(set(frequencies)) > 1)
    first_view = replace(population, noise=population.noise[:, :1])

    def compute_residual(signal):
        return population.measure_accuracy(replace(first_view, signal=signal).compute_logits()) - target_accuracy

    return replace(population, signal=brentq(compute_residual, 0, 8))


def create_int8_errors(rng, population):
    """For each kind of quantization error, a function from its strength and a slice of the views to the logits."""
    logits = population.compute_logits()
    noise = rng.standard_normal(logits.shape, np.float32)
    first_class = np.eye(logits.shape[-1], dtype=np.float32)[0]
    ranks = rng.random((POPULATION_SIZE, 1, 1))
    return {
        "noise": lambda strength, views: logits[:, views] + strength * noise[:, views],
        "class bias": lambda strength, views: logits[:, views] + strength * first_class,
        "rare outliers": lambda strength, views: np.where(ranks < strength / 8, noise[:, views], logits[:, views]),
        # The worst case for the distance: every true logit falls by the same small amount.
        "adversarial": lambda strength, views: logits[:, views] - strength * population.one_hot,
    }


def passes_fixed_limit(result: AccuracyCheckResult):
    """The verdict if the distance limit did not follow the predicted drop."""
    if result.distance_limit is None:
        return result.verdict == "passed"
    return result.distance <= compute_default_limit(result.images, result.keep)


def run_int8_trial(rng, population, logits, validation_count, keep):
    """Whether each rule accepts, at one input size. The passes over the images are those of `AccuracyCheck`."""
    available_count = round(validation_count * (1 + TRAINING_RATIO))
    indices = rng.integers(POPULATION_SIZE, size=max(validation_count, min(available_count, STAGE_SAMPLE_SIZES[-1])))
    verdicts = {}
    for sample_count in STAGE_SAMPLE_SIZES if validation_count < STAGE_SAMPLE_SIZES[-1] else STAGE_SAMPLE_SIZES[-1:]:
        subset = indices[: max(validation_count, sample_count)]
        reference, candidate = (scores[subset, : math.ceil(sample_count / len(subset))] for scores in logits)
        distance = max(
            compute_logit_distance(reference[:end], candidate[:end]) for end in {validation_count, len(subset)}
        )
        evidence = ValidationEvidence.from_logits(
            reference[:validation_count],
            candidate[:validation_count],
            population.labels[subset[:validation_count]],
            lambda scores: scores.argmax(axis=-1),
            balanced=population.balanced,
        )
        result = evaluate_precision(evidence, 224, keep, distance, len(subset))
        if is_final(result):
            verdicts.setdefault("accepted", result.verdict == "passed")
        if (passed := passes_fixed_limit(result)) or is_final(replace(result, verdict="failed", distance_limit=None)):
            verdicts.setdefault("fixed limit", passed)
        if len(verdicts) == 2:
            break
    return {rule: verdicts.get(rule, False) for rule in ("accepted", "fixed limit")}


def simulate_cases(population, perturb, keep, drops):
    """Yield the acceptance rates for each true drop and validation size."""
    rng = np.random.default_rng(args.seed)
    reference = population.compute_logits()
    for drop in drops:
        target_accuracy = population.measure_accuracy(reference) * (1 - drop * (1 - keep))
        logits = reference, population.degrade_to(target_accuracy, perturb)
        for validation_count in VALIDATION_COUNTS:
            accepted_counts = Counter()
            for _ in range(args.trials):
                verdicts = run_int8_trial(rng, population, logits, validation_count, keep)
                accepted_counts.update({rule: int(accepted) for rule, accepted in verdicts.items()})
            rates = {rule: 100 * count / args.trials for rule, count in accepted_counts.items()}
            yield {"keep": keep, "drop": drop, "images": validation_count, **rates}


def simulate_int8(rng, population):
    errors = create_int8_errors(rng, population)
    cases = [*((kind, DEFAULT_KEEP_ACCURACY) for kind in errors), ("noise", 0.995), ("noise", 0.95), ("noise", 0.8)]
    for kind, keep in cases:
        for row in simulate_cases(population, errors[kind], keep, (0.2, 0.5, 2)):
            yield {"error": kind, **row}


args = parse_arguments(__doc__, trials=200, seed=0)
rows = []
for task, (frequencies, reference_accuracy) in TASKS.items():
    rng = np.random.default_rng(args.seed)
    population = create_population(rng, frequencies, reference_accuracy)
    rows += [{"task": task, **row} for row in simulate_int8(rng, population)]
report_results(args, "acceptance-int8", rows, trials=args.trials, seed=args.seed)
