"""Selects the input shapes that a trace follows, and those at which it must be verified."""

from dataclasses import dataclass

import numpy as np

from toolkit.errors import ExportError
from toolkit.exporting.limits import ShapeLimits
from toolkit.exporting.reference import Case, format_case
from toolkit.exporting.tracing.paths import PathExplorer, Region
from toolkit.records.sizes import MAX_SIDE, Shape

MAX_TESTABLE_PIXELS = 4_000_000
DENSE_SIDE = 320
EXTREME_LENGTH = 100_000
SAMPLE_COUNT = 1500  # shapes drawn from all the candidates, and again from those within the limits
PREFERRED_EXAMPLE = (3, 1500, 1700)  # no feature map is 1x1 here, and all dimensions differ
MAX_ASSUMPTIONS_TESTED = 12


@dataclass(frozen=True)
class VerificationCase:
    """An input shape at which the graph must be verified."""

    case: Case
    source_location: str | None = None  # the source location of the condition that selects this case


def generate_candidate_shapes(limits: ShapeLimits, main_shape: Shape) -> np.ndarray:
    """Return rows of (batch, height, width): all small shapes, every length of each axis, and a coarse grid."""
    minimums = (1, *limits.smallest)
    all_lengths = [np.append(np.arange(minimum, MAX_SIDE + 1), EXTREME_LENGTH) for minimum in minimums]
    coarse = [np.unique([*np.geomspace(minimum, MAX_SIDE, 40).round(), EXTREME_LENGTH]) for minimum in minimums]
    main_lengths = [np.unique([minimum, side]) for minimum, side in zip(minimums, (2, *main_shape), strict=True)]
    small = [np.arange(minimum, minimum + DENSE_SIDE) for minimum in minimums]
    grids = [
        coarse,
        [main_lengths[0], small[1], small[2]],
        *([*main_lengths[:axis], all_lengths[axis], *main_lengths[axis + 1 :]] for axis in range(3)),
    ]
    parts = [np.stack(np.meshgrid(*grid), axis=-1).reshape(-1, 3) for grid in grids]
    sides = np.arange(max(limits.smallest), MAX_SIDE + 1)
    parts += [np.column_stack([np.full(len(sides), batch), sides, sides]) for batch in main_lengths[0]]
    shapes = np.where(limits.free, np.concatenate(parts), (1, *main_shape)).astype(np.int64)
    return shapes[(shapes[:, 1:] <= (limits.largest or EXTREME_LENGTH)).all(axis=1)]


def sample_shapes(shapes: np.ndarray, limits: ShapeLimits, main_shape: Shape) -> np.ndarray:
    """Return a few thousand of `shapes`: the lines through `main_shape` and the smallest, and a random sample."""
    batch, height, width = shapes.T
    is_near = (batch <= 2) & (np.maximum(height - main_shape[0], width - main_shape[1]) <= DENSE_SIDE)
    lines = shapes[is_near & ((height == main_shape[0]) | (width == main_shape[1]) | (height == width))]
    batches = shapes[(height == main_shape[0]) & (width == main_shape[1]) & (batch <= DENSE_SIDE)]
    rng = np.random.default_rng(0)
    random_samples = [rng.choice(population, SAMPLE_COUNT) for population in (shapes, shapes[limits.contains(shapes)])]
    return np.concatenate([lines, batches, *random_samples, [limits.find_nearest(PREFERRED_EXAMPLE)]])


def sort_shapes(shapes: np.ndarray, limits: ShapeLimits) -> np.ndarray:
    """Return the unique `shapes`, the best examples for tracing first."""
    shapes = np.unique(shapes, axis=0)
    return shapes[np.lexsort([np.abs(np.log(shapes / PREFERRED_EXAMPLE)).sum(axis=1), ~limits.contains(shapes)])]


def is_testable(shapes: np.ndarray, main_shape: Shape) -> np.ndarray:
    return _estimate_cost(shapes, main_shape) <= max(MAX_TESTABLE_PIXELS, 8 * main_shape[0] * main_shape[1])


def _estimate_cost(shapes: np.ndarray, main_shape: Shape) -> np.ndarray:
    """Return the cost of each shape in pixels. A short side counts as longer, since a model may pad it."""
    return np.maximum(shapes, (1, main_shape[0] // 2, main_shape[1] // 2)).prod(axis=1)


def list_cases_by_size(explorer: PathExplorer, region: np.ndarray) -> list[Case]:
    """Return the claimed shapes in `region`, fewest pixels first."""
    shapes = explorer.formulas.shapes[region & explorer.claimed]
    return [(batch, height, width) for batch, height, width in shapes[shapes.prod(axis=1).argsort()].tolist()]


def find_unreliable_cases(explorer: PathExplorer, main_shape: Shape) -> list[Case]:
    """Return the widest claimed case, of the main height if possible, at which PyTorch's output is incorrect."""
    cases = [case for case in list_cases_by_size(explorer, explorer.unreliable) if case[2] < main_shape[1]]
    return sorted(cases, key=lambda case: (abs(case[1] - main_shape[0]), -case[2]))[:1]


def select_verification_cases(explorer: PathExplorer, main_shape: Shape) -> list[VerificationCase]:
    """Return a few cases that together take every path, violate each assumption and trigger each recorded failure.

    Raises ExportError if a path is taken only by images too large to test.
    """
    shapes = explorer.formulas.shapes
    pixels = _estimate_cost(shapes, main_shape)
    typical_pixels = 2 * main_shape[0] * main_shape[1]
    is_valid = explorer.claimed & explorer.formulas.is_valid
    taken = [region for region in explorer.taken if (region.shapes & is_valid).any()]
    runnable = is_valid & explorer.testable
    for region in taken:
        if not (region.shapes & runnable).any():
            smallest_case = list_cases_by_size(explorer, region.shapes & is_valid)[0]
            raise ExportError(
                f"The model takes another path at {format_case(smallest_case)}, which is too large to verify. "
                f"The branch is at {region.source_location}."
            )
    # Tiny feature maps can hide an error, so cases near the main size come first.
    distance = np.abs(np.log(shapes / (1, *main_shape))).sum(axis=1)
    order = np.lexsort([distance, np.maximum(pixels, typical_pixels)])
    assumed_regions = list(map(Region, explorer.assumed.values()))
    return [
        *_cover_regions(explorer, taken, order[runnable[order]], len(taken)),
        *_cover_regions(
            explorer, assumed_regions, order[(is_valid & (pixels <= typical_pixels))[order]], MAX_ASSUMPTIONS_TESTED
        ),
        *_cover_regions(explorer, explorer.failed, order[explorer.testable[order]], MAX_ASSUMPTIONS_TESTED),
    ]


def _cover_regions(
    explorer: PathExplorer, regions: list[Region], order: np.ndarray, max_count: int
) -> list[VerificationCase]:
    """Select up to `max_count` shapes from `order`, so that each region has one. The smallest regions go first."""
    masks = sorted(
        ((region.shapes[order], region.source_location) for region in regions), key=lambda pair: pair[0].sum()
    )
    selected: dict[int, VerificationCase] = {}
    for shapes, source_location in masks:
        if len(selected) < max_count and shapes.any() and not shapes[list(selected)].any():
            batch, height, width = explorer.formulas.shapes[order[shapes.argmax()]].tolist()
            selected[int(shapes.argmax())] = VerificationCase((batch, height, width), source_location)
    return list(selected.values())
