"""Sizes as formulas of the input's batch, height and width, each with its values at a sample of input shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Number = bool | int | float

# Keyed by the method names of PyTorch's SymNode.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pos": np.positive, "abs": np.abs,
    "int_floordiv": np.floor_divide, "mod": np.mod, "int_truediv": np.divide, "float_truediv": np.divide,
    "float_pow": np.power, "pow_by_natural": lambda base, exponent: np.power(base, np.maximum(exponent, 0)),
    "sym_sqrt": np.sqrt, "sym_min": np.minimum, "sym_max": np.maximum, "sym_ite": np.where,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and_": np.logical_and, "or_": np.logical_or, "sym_not": np.logical_not,
    "sym_float": lambda x: x.astype(np.float64), "trunc": lambda x: x.astype(np.int64),
    "floor": lambda x: np.floor(x).astype(np.int64), "ceil": lambda x: np.ceil(x).astype(np.int64),
    "round": lambda x: np.rint(x).astype(np.int64),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Formula:
    operation: str  # one of OPERATIONS, "constant", or "input" with the column of the sample as its argument
    arguments: tuple[Any, ...]
    values: np.ndarray

    @property
    def constant(self) -> Number | None:
        return self.values.item() if self.operation == "constant" else None


class FormulaFactory:
    """Creates the formulas of one trace. Sizes with equal values share one formula, which keeps formulas short."""

    def __init__(self, shapes: np.ndarray) -> None:
        self.shapes = shapes  # the sample, of shape [count, 3]: batch, height and width
        self.is_valid = np.ones(len(shapes), bool)  # false where the module is known to fail
        self._cache: dict[tuple[Any, ...], Formula] = {}
        self.inputs = tuple(
            self._deduplicate(Formula("input", (index,), shapes[:, index].copy())) for index in range(3)
        )

    def constant(self, value: Number) -> Formula:
        key = (type(value), value)
        if key not in self._cache:
            self._cache[key] = Formula("constant", (), np.array(value))
        return self._cache[key]

    def apply(self, operation: str, *arguments: Formula) -> Formula:
        key = (operation, *arguments)
        if key not in self._cache:
            values = _compute(operation, [argument.values for argument in arguments])
            self._cache[key] = self._deduplicate(Formula(operation, arguments, values))
        return self._cache[key]

    def _deduplicate(self, formula: Formula) -> Formula:
        values = formula.values
        if values.ndim == 0:
            return self.constant(values.item())
        if values.dtype == bool:  # a condition may hold at a single shape, outside the sample
            return formula
        valid_values = values[self.is_valid]
        if valid_values.min() == valid_values.max():
            return self.constant(valid_values[0].item())
        return self._cache.setdefault((values.dtype, values.tobytes()), formula)


def sort_subformulas(formula: Formula, computed: dict[Formula, Any]) -> list[Formula]:
    """Return `formula` and its subformulas in topological order, except those in `computed`."""
    ordered: dict[Formula, None] = {}
    stack = [formula]
    while stack:
        arguments = [subformula for subformula in stack[-1].arguments if isinstance(subformula, Formula)]
        if stack[-1] in computed:
            stack.pop()
        elif pending := [
            subformula for subformula in arguments if subformula not in computed and subformula not in ordered
        ]:
            stack += pending
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def evaluate_formula(formula: Formula, shapes: np.ndarray, computed: dict[Formula, np.ndarray]) -> np.ndarray:
    """Return the values of `formula` at `shapes`. `computed` is a cache for calls with the same `shapes`."""
    for subformula in sort_subformulas(formula, computed):
        if subformula.operation == "input":
            computed[subformula] = shapes[:, subformula.arguments[0]]
        elif subformula.operation == "constant":
            computed[subformula] = subformula.values
        else:
            computed[subformula] = _compute(
                subformula.operation, [computed[argument] for argument in subformula.arguments]
            )
    return computed[formula]


def _compute(operation: str, values: list[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):  # at shapes that the module rejects, sizes are zero or negative
        return np.asarray(OPERATIONS[operation](*values))
