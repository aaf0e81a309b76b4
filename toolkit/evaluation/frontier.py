"""The Pareto frontier of latency and accuracy."""

from collections.abc import Sequence


def compute_pareto_mask(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Return, for each (latency, accuracy) in `points`, whether no other point dominates it."""
    return [
        not any(other != point and other[0] <= point[0] and other[1] >= point[1] for other in points)
        for point in points
    ]
