"""Finds the input shapes that a PyTorch module accepts, by running it."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from toolkit.exporting.reference import Case, ReferenceModel
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape

# Common strides, patch sizes and window sizes. The divisors of the main side are also candidates.
COMMON_STEPS = {*range(1, 9), 12, 14, 16, 24, 28, 32, 48, 56, 64}
MAX_TESTED_SIDE = 2048
TESTED_STEP_COUNTS = (1, 2, 3)  # the multiples of a step, from the main side, that the module must accept


@dataclass(frozen=True)
class ShapeLimits:
    """The supported input shapes. A free side ranges from `smallest` to `largest`; a fixed side is `smallest`."""

    smallest: Shape
    free: tuple[bool, bool, bool]  # whether batch, height and width may vary
    step: Shape = (1, 1)
    largest: Shape | None = None
    square: bool = False

    def contains(self, cases: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `cases` (batch, height, width) that are within the limits."""
        offsets = cases - (1, *self.smallest)
        allowed = ((offsets >= 0) & (offsets % (1, *self.step) == 0) & (self.free | (offsets == 0))).all(axis=-1)
        if self.largest:
            allowed &= (cases[..., 1:] <= self.largest).all(axis=-1)
        return allowed & (cases[..., 1] == cases[..., 2]) if self.square else allowed

    def find_nearest(self, case: Case) -> Case:
        batch, height, width = np.where(self.free, case, (1, *self.smallest)).tolist()
        return batch, *self.sizes.get_nearest_shape((height, width))

    @property
    def sizes(self) -> PreprocessingConfig:
        """The limits on height and width, in the form that a card stores."""
        return self.apply_to(PreprocessingConfig(3))

    def apply_to(self, preparation: PreprocessingConfig) -> PreprocessingConfig:
        """Return `preparation` with these limits on height and width."""
        return replace(preparation, smallest=self.smallest, step=self.step, largest=self.largest, square=self.square)


def find_shape_limits(
    reference: ReferenceModel, main_shape: Shape, rejected_cases: Collection[Case] = ()
) -> ShapeLimits:
    """Return the widest limits around `main_shape` that pass test runs, and exclude `rejected_cases`."""
    has_free_batch = reference.accepts((2, *main_shape)) and not any(case[1:] == main_shape for case in rejected_cases)
    height_search = _SideSearch(main_shape[0], lambda side: reference.accepts((1, side, main_shape[1])))
    width_search = _SideSearch(main_shape[1], lambda side: reference.accepts((1, main_shape[0], side)))
    square_search = _SideSearch(main_shape[0], lambda side: reference.accepts((1, side, side)))

    def iterate_candidates() -> Iterator[ShapeLimits]:
        for height_step, width_step in zip_longest(height_search.iterate_steps(), width_search.iterate_steps()):
            smallest = (height_search.find_smallest(height_step), width_search.find_smallest(width_step))
            free = (has_free_batch, bool(height_step), bool(width_step))
            limits = ShapeLimits(smallest, free, (height_step or 1, width_step or 1))
            yield _narrow_at_extremes(reference, main_shape, limits)
        for step in square_search.iterate_steps() if main_shape[0] == main_shape[1] else ():
            side = square_search.find_smallest(step)
            limits = ShapeLimits((side, side), (has_free_batch, True, True), (step, step), square=True)
            yield _narrow_at_extremes(reference, main_shape, limits)

    for limits in iterate_candidates():
        for case in rejected_cases:
            if limits.contains(np.array(case)):
                limits = _exclude_case(reference, main_shape, limits, case)
        if not any(limits.contains(np.array(case)) for case in rejected_cases):
            return limits
    return ShapeLimits(main_shape, (has_free_batch, False, False))


@dataclass(frozen=True)
class _SideSearch:
    """The search along one axis. `accepts` tests whether the module runs at a length."""

    main_length: int
    accepts: Callable[[int], bool]

    def iterate_steps(self) -> Iterator[int]:
        """Yield the steps by which the side can grow, or else shrink, in ascending order."""
        divisors = {step for step in range(1, self.main_length + 1) if self.main_length % step == 0}
        for step in sorted(COMMON_STEPS | divisors):
            for signed_step in (step, -step):
                sides = [self.main_length + count * signed_step for count in TESTED_STEP_COUNTS]
                # A downward step counts only if the side cannot grow at all. Otherwise a larger step is a better fit.
                is_accepted = min(sides) > 0 and all(map(self.accepts, sides))
                if is_accepted and (signed_step > 0 or not self.accepts(2 * self.main_length)):
                    yield step
                    break

    def find_smallest(self, step: int | None) -> int:
        """Return the smallest accepted length that is a multiple of `step` below `main_length`."""
        if step is None:
            return self.main_length
        sides = range((self.main_length - 1) % step + 1, self.main_length + 1, step)
        return sides[0] if self.accepts(sides[0]) else sides[bisect_left(sides, True, key=self.accepts)]


def _narrow_at_extremes(reference: ReferenceModel, main_shape: Shape, limits: ShapeLimits) -> ShapeLimits:
    """Narrow `limits` if the module rejects both sides at their minimum, or twice `main_shape`."""
    for case in (limits.find_nearest((1, 1, 1)), limits.find_nearest((1, 2 * main_shape[0], 2 * main_shape[1]))):
        if not reference.accepts(case):
            limits = _exclude_case(reference, main_shape, limits, case)
    return limits


def _exclude_case(reference: ReferenceModel, main_shape: Shape, limits: ShapeLimits, case: Case) -> ShapeLimits:
    """Narrow `limits` to exclude `case`, if the module rejects it as too small or too large."""
    shape = np.array(case[1:])
    if (shape > main_shape).any() and not reference.accepts(limits.find_nearest((1, case[1] * 2, case[2] * 2))):
        max_side = min(int((shape / main_shape).max() * max(main_shape)), max(MAX_TESTED_SIDE, *main_shape))
        sides = range(max(main_shape), max_side + 1)
        diagonal = [
            limits.find_nearest((1, side * main_shape[0] // max(main_shape), side * main_shape[1] // max(main_shape)))
            for side in sides
        ]
        first_rejected = bisect_left(diagonal, True, key=lambda case: not reference.accepts(case))
        return replace(limits, largest=diagonal[max(first_rejected - 1, 0)][1:])
    # Raise the minimum only far below the main size. A rejection closer to it indicates a wrong step.
    is_too_small = [
        side <= main_side // 3 and free
        for side, main_side, free in zip(case[1:], main_shape, limits.free[1:], strict=True)
    ]
    height, width = np.where(is_too_small, shape + limits.step, limits.smallest).tolist()
    raised_limits = replace(limits, smallest=(max(height, width),) * 2 if limits.square else (height, width))
    return _narrow_at_extremes(reference, main_shape, raised_limits) if raised_limits != limits else limits
