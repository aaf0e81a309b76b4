"""Wraps formulas as PyTorch's symbolic numbers, so that they can be tensor sizes."""

from collections.abc import Sequence
from functools import cached_property, partialmethod, reduce
from typing import Any

import sympy
import torch

from toolkit.exporting.tracing.formulas import OPERATIONS, Formula, Number
from toolkit.exporting.tracing.paths import PathExplorer
from toolkit.exporting.tracing.torch_internals import SymNode, make_contiguous_strides_for, wrap_node

SYMBOLIC_TYPES: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)
PYTHON_TYPES = {"b": bool, "i": int, "f": float}


class FormulaNode(SymNode):
    """Implements the arithmetic and evaluation of a SymInt, SymFloat or SymBool without sympy."""

    def __init__(self, formula: Formula, explorer: PathExplorer) -> None:
        self.formula = formula
        self.explorer = explorer
        self.pytype = PYTHON_TYPES[formula.values.dtype.kind]
        self.constant = formula.constant
        self.fx_node = None

    @property
    def hint(self) -> Number:
        return self.explorer.get_example_value(self.formula)

    @cached_property
    def expr(self) -> Any:
        """A placeholder expression, which PyTorch uses only to distinguish constants from variables."""
        return sympy.Symbol(f"s{id(self.formula)}") if self.constant is None else sympy.sympify(self.constant)

    _hint: Any = hint
    _expr: Any = property(lambda self: self.expr)
    shape_env: Any = property(lambda self: self)  # PyTorch calls the next two methods on a node's shape environment

    def evaluate_sym_node(self, node: "FormulaNode", *_: Any, **__: Any) -> Number:
        return self.explorer.assume(node.formula)

    def _maybe_evaluate_static(self, *_: Any, **__: Any) -> Number | None:
        return self.constant

    def evaluate(self, size_oblivious: bool = False) -> Number:
        return self.explorer.decide(self.formula)

    def expect_true(self, file: str, line: int) -> bool:
        return self.explorer.require(self.formula)

    def maybe_as_int(self) -> Any:
        return self.constant

    def _wrap(self, num: Number) -> "FormulaNode":
        return FormulaNode(self.explorer.formulas.constant(num), self.explorer)

    wrap_int = wrap_float = wrap_bool = _wrap

    def _apply(self, operation: str, *others: "FormulaNode | None") -> "FormulaNode":
        formulas = (other.formula for other in others if other is not None)
        return FormulaNode(self.explorer.formulas.apply(operation, self.formula, *formulas), self.explorer)

    def sym_sum(self, args: Sequence[SymNode]) -> SymNode:
        return reduce(FormulaNode.add, args)

    def is_contiguous(self, sizes: Sequence[Any], strides: Sequence[Any]) -> SymNode:
        contiguous_strides = make_contiguous_strides_for([size.hint for size in sizes])
        return self._wrap(
            all(a.hint == 1 or b.hint == c for a, b, c in zip(sizes, strides, contiguous_strides, strict=True))
        )

    def _is_other_layout(self, sizes: Sequence[Any], strides: Sequence[Any]) -> SymNode:
        """An ONNX graph has one memory layout, so the others need not be detected."""
        return self._wrap(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _is_other_layout
    is_channels_last_strides_2d = is_channels_last_strides_3d = _is_other_layout


for _name in OPERATIONS:
    setattr(FormulaNode, _name, partialmethod(FormulaNode._apply, _name))


def wrap_formula(formula: Formula, explorer: PathExplorer) -> Any:
    """Return `formula` as a SymInt, SymFloat or SymBool, or as a Python number if it is constant."""
    return wrap_node(FormulaNode(formula, explorer))


def unwrap_symbolic(value: Any) -> Any:
    """Return a symbolic number's formula, or its value if it is constant. Other values are returned unchanged."""
    if not isinstance(value, SYMBOLIC_TYPES):
        return value
    return value.node.formula if value.node.constant is None else value.node.constant
