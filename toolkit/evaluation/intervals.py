"""Confidence intervals for a proportion, a mean, a median and a 90th percentile."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special


def compute_mean_interval(values: Sequence[float] | np.ndarray, inflation: float = 0.0) -> tuple[float, float]:
    """Return the 95% t interval of the mean. For correlated `values`, `inflation` is added to the factor 1/n."""
    mean = float(np.mean(values))
    standard_error = math.sqrt(np.var(values, ddof=1) * (1 / len(values) + inflation))
    half_width = float(special.stdtrit(len(values) - 1, 0.975)) * standard_error
    return mean - half_width, mean + half_width


def compute_clopper_pearson(successes: np.ndarray | float, trials: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of the exact 95% interval of each proportion. Counts may be fractional."""
    failures = trials - successes
    return (
        np.where(successes > 0, special.betaincinv(successes, failures + 1, 0.025), 0),
        np.where(failures > 0, special.betaincinv(successes + 1, failures, 0.975), 1),
    )


def compute_binomial_tail(successes: int, trials: int) -> float:
    """Return P(X >= `successes`) for X ~ Binomial(`trials`, 0.5)."""
    return float(special.bdtrc(successes - 1, trials, 0.5))


def compute_median_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Return a distribution-free 95% interval of the median. With fewer than six `values`, it is their range."""
    rank = 0
    while compute_binomial_tail(len(values) - rank - 1, len(values)) <= 0.025:
        rank += 1
    sorted_values = np.sort(values)
    return float(sorted_values[rank]), float(sorted_values[-1 - rank])


def compute_p90_bound(values: np.ndarray) -> float | None:
    """Return the 95% upper confidence bound of the 90th percentile, or None if there are too few `values`."""
    count = len(values)
    ranks = np.flatnonzero(special.bdtr(np.arange(count), count, 0.9) >= 0.95)
    return float(np.sort(values)[ranks[0]]) if len(ranks) else None
