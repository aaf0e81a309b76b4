"""Keeps a size symbolic through `int`, `float`, `len` and `math.sqrt`.

Python requires these to return plain numbers, which would make each size a separate path. In a module where that
happens, the names are rebound during the trace to versions that propagate symbolic numbers.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from toolkit.exporting.tracing.symbols import SYMBOLIC_TYPES


def _create_symbolic_type(builtin: type, convert_symbolic: Callable[[Any], Any]) -> type:
    """Return a type that behaves like `builtin`, but applies `convert_symbolic` to symbolic numbers."""

    class SymbolicMeta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (
                convert_symbolic(args[0]) if args and isinstance(args[0], SYMBOLIC_TYPES) else builtin(*args, **kwargs)
            )

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, builtin)

    return SymbolicMeta(builtin.__name__, (builtin,), {})


def _sqrt(value: Any) -> Any:
    return value**0.5 if isinstance(value, SYMBOLIC_TYPES) else math.sqrt(value)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


REPLACEMENTS = {
    "len": (len, _len),
    "int": (int, _create_symbolic_type(int, torch.sym_int)),
    "float": (float, _create_symbolic_type(float, torch.sym_float)),
    "sqrt": (math.sqrt, _sqrt),
    "math": (math, SimpleNamespace(**vars(math) | {"sqrt": _sqrt})),
}


@contextmanager
def symbolic_conversions(module_globals: dict[str, Any]) -> Iterator[None]:
    """Temporarily install `REPLACEMENTS` in `module_globals`, except for names that the module has redefined."""
    replacements = {
        name: new for name, (original, new) in REPLACEMENTS.items() if module_globals.get(name, original) is original
    }
    previous = {name: module_globals[name] for name in replacements if name in module_globals}
    module_globals.update(replacements)
    try:
        yield
    finally:
        for name in replacements.keys() - previous.keys():
            module_globals.pop(name, None)
        module_globals.update(previous)
