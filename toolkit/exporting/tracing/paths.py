"""Explores every control-flow path that a module's size-dependent conditions can take.

Tensors have no data during tracing, so the example shape that decides each condition can change at any time. A call
is repeated with other example shapes until every shape of the sample is covered by a path.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from toolkit.errors import ExportError
from toolkit.exporting.tracing.formulas import Formula, FormulaFactory, Number

MAX_PATHS = 32  # through one call of one submodule
MAX_SECONDS = 100  # of this thread's CPU time, so that system load does not change the result
LIBRARY_DIRECTORIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class TooManyPathsError(ExportError):
    def __init__(self, message: str, module_globals: dict[str, Any]) -> None:
        super().__init__(message)
        self.module_globals = module_globals  # of the Python module that branched


@dataclass(frozen=True, eq=False)
class Region:
    """A mask over the sampled shapes, and the source location of the condition that selected them."""

    shapes: np.ndarray
    source_location: str | None = None
    error: Exception | None = None  # the exception that ended the path, if any


@dataclass(frozen=True)
class Branch:
    condition: Formula
    result: Any


def compute_deadline() -> float:
    """Return the thread CPU time at which a trace that starts now times out."""
    return time.thread_time() + MAX_SECONDS


class PathExplorer:
    """The state of one trace. `shapes` is in order of preference: the first that takes a path is its example."""

    def __init__(self, shapes: np.ndarray, claimed: np.ndarray, testable: np.ndarray, deadline: float) -> None:
        self.formulas = FormulaFactory(shapes)
        self.claimed = claimed  # the shapes that the exported file will declare as supported
        self.testable = claimed & testable  # those that are also small enough to verify
        self.region = np.ones(len(shapes), bool)  # the shapes that reach the current line
        self.example_index = 0
        self.conditions: list[Formula] = []  # that hold in the region
        self.source_location: str | None = None  # the last line that narrowed it
        self.taken: list[Region] = []
        self.failed: list[Region] = []
        self.unreliable = np.zeros(len(shapes), bool)  # where PyTorch's own output is incorrect
        self.assumed: dict[Formula, np.ndarray] = {}  # the shapes that violate each assumption
        # Conjunctions of conditions that no testable shape of the sample satisfies.
        self.untested_conditions: set[tuple[Formula, ...]] = set()
        self._records_assumptions = False
        self._deadline = deadline
        self._frame = sys._getframe()

    def get_example_value(self, formula: Formula) -> Number:
        return formula.values.item(self.example_index if formula.values.ndim else 0)

    def decide(self, formula: Formula) -> Number:
        """Return the example's value of `formula`, and narrow the current path to the shapes with that value."""
        value = self.get_example_value(formula)
        if formula.constant is not None:
            return value
        if self._records_assumptions:
            return self.assume(formula)
        is_equal = self.formulas.apply("eq", formula, self.formulas.constant(value))
        other_shapes = self.region & ~is_equal.values
        if not (other_shapes & self.testable).any():
            self.untested_conditions.add((*self.conditions, self.formulas.apply("sym_not", is_equal)))
        if other_shapes.any():
            self._frame = _find_model_frame()
            self.source_location = f"{Path(self._frame.f_code.co_filename).name}:{self._frame.f_lineno}"
            if len(np.unique(formula.values[self.region & self.claimed & self.formulas.is_valid])) > MAX_PATHS:
                raise self._create_path_limit_error(other_shapes)
            self.region = self.region & is_equal.values
            self.conditions.append(is_equal)
        return value

    def assume(self, formula: Formula) -> Number:
        """Return the example's value of `formula` without branching. Other values are verified, not traced."""
        value = self.get_example_value(formula)
        if formula.constant is None and formula not in self.assumed:
            self.assumed[formula] = self.region & (formula.values != value)
        return value

    @contextmanager
    def record_assumptions(self) -> Iterator[None]:
        """Treat decisions as assumptions in this context, which is for PyTorch's memory layout computations."""
        previous = self._records_assumptions
        self._records_assumptions = True
        try:
            yield
        finally:
            self._records_assumptions = previous

    def require(self, condition: Formula) -> bool:
        """Record that the module fails where `condition` is false. Return whether any shape remains."""
        if self._records_assumptions and self.get_example_value(condition):  # it may depend on an assumption
            return bool(self.assume(condition))
        valid_shapes = self.region & self.formulas.is_valid
        if not (valid_shapes & condition.values).any():
            return False
        if (failing_shapes := valid_shapes & ~condition.values).any():
            self.failed.append(Region(failing_shapes))
        self.formulas.is_valid &= ~failing_shapes
        self._ensure_valid_example()
        return True

    def check_deadline(self) -> None:
        if time.thread_time() >= self._deadline:
            cause = f" The model last branched on the size at {self.source_location}." if self.source_location else ""
            raise ExportError(f"Tracing was stopped after {MAX_SECONDS} s, so nothing was written.{cause}")

    def explore(self, call: Callable[[], Any]) -> list[Branch]:
        """Return the result of `call` on each of its paths. Raises its first error if all paths fail."""
        region = self.region
        example_index = self.example_index
        depth = len(self.conditions)
        branches: list[Branch] = []
        errors: list[Exception] = []
        remaining = region
        while (remaining := remaining & self.formulas.is_valid).any():
            if len(branches) + len(errors) == MAX_PATHS:
                raise self._create_path_limit_error(remaining)
            self.example_index = self.example_index if remaining[self.example_index] else int(remaining.argmax())
            self.region = region
            try:
                result = call()
                branches.append(Branch(self._conjoin(self.conditions[depth:]), result))
                if len(self.conditions) > depth:
                    self.taken.append(Region(self.region, self.source_location))
            except ExportError:
                raise
            except Exception as error:  # user code may reject a shape with any exception
                errors.append(error)
                self.failed.append(Region(self.region & self.formulas.is_valid, self.source_location, error))
                self.formulas.is_valid &= ~self.region
            remaining = remaining & ~self.region
            del self.conditions[depth:]
        self.region = region
        self.example_index = example_index
        if not branches:
            raise errors[0]
        self._ensure_valid_example()
        return branches

    def _ensure_valid_example(self) -> None:
        if not self.formulas.is_valid[self.example_index]:
            self.example_index = int((self.region & self.formulas.is_valid).argmax())

    def _conjoin(self, conditions: list[Formula]) -> Formula:
        if not conditions:
            return self.formulas.constant(True)
        return reduce(lambda a, b: self.formulas.apply("and_", a, b), conditions)

    def _create_path_limit_error(self, shapes: np.ndarray) -> TooManyPathsError:
        batch, height, width = min(self.formulas.shapes[shapes].tolist(), key=sum)
        return TooManyPathsError(
            f"The model takes another path at {height}x{width} (batch {batch}), and at too many other sizes to "
            f"follow. The branch is at {self.source_location}.\n"
            "Use adaptive pooling instead of a kernel or a loop whose length is computed from the size.",
            self._frame.f_globals,
        )


def _find_model_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES):
        frame = frame.f_back
    return frame
