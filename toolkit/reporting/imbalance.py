"""The note that accompanies scores on unbalanced data."""

from collections.abc import Iterable


def list_imbalance_notes(scores: Iterable[tuple[float | None, float | None]]) -> list[str]:
    """The note for (top-1, balanced accuracy) pairs, if any has a balanced accuracy. It compares the printed digits."""
    is_higher = [round(top1 or 0, 3) > round(balanced, 3) for top1, balanced in scores if balanced is not None]
    if not is_higher:
        return []
    consequence = ", so top-1 is inflated" if all(is_higher) else ""
    return [f"The classes are unbalanced{consequence}: use balanced accuracy."]
