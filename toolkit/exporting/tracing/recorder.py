"""Runs a module on tensors that have symbolic sizes and no data, and records each operator as a node."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.errors import ExportError
from toolkit.exporting.tracing.formulas import Formula
from toolkit.exporting.tracing.graph import (
    CONSTANT,
    IMAGE,
    ITEM,
    Node,
    PathMerger,
    iterate_leaves,
    next_sequence_number,
)
from toolkit.exporting.tracing.operators import get_translation
from toolkit.exporting.tracing.paths import PathExplorer
from toolkit.exporting.tracing.shapes import SHAPE_RULES, broadcast_shapes
from toolkit.exporting.tracing.symbols import SYMBOLIC_TYPES, unwrap_symbolic, wrap_formula
from toolkit.exporting.tracing.torch_internals import (
    DisableTorchDispatch,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    decomposition_table,
    enable_python_dispatcher,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)

aten = torch.ops.aten
SPLIT_OPERATORS = (aten.chunk, aten.split, aten.split_with_sizes, aten.unbind)
ANTIALIASED_RESIZES = (aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec)
MASK_ARGUMENTS = ("condition", "mask")


@dataclass(frozen=True)
class View:
    """A tensor that shares memory with `base`, so that writing to either changes both."""

    base: Tensor
    steps: tuple[Node, ...]


@dataclass(frozen=True)
class PathResult:
    """The return value of a call on one path, and the node of each tensor afterward, by id."""

    value: Any
    contents: dict[int, Node]


class Recorder(TorchDispatchMode):
    def __init__(self, explorer: PathExplorer) -> None:
        super().__init__()
        self.explorer = explorer
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._fake_mode.cache_enabled = False  # its keys are sympy's expressions
        self._contents: dict[int, Node] = {}  # by id, of each tensor that is neither a view nor a constant
        self._views: dict[int, View] = {}
        self._constants: dict[int, Node] = {}
        self._folded_ids: set[int] = set()
        self._constants_by_content: dict[Any, Node] = {}  # folded ones, which each path recomputes
        self._recorded: dict[Any, Node] = {}  # so that paths share the nodes that they have in common
        self._retained: list[Tensor] = []  # keeps tensors alive, so that no id is reused

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch._dynamo, which takes seconds

    def create_input(self, channels: int) -> Tensor:
        batch, height, width = (wrap_formula(formula, self.explorer) for formula in self.explorer.formulas.inputs)
        image = self._create_fake_tensor((batch, channels, height, width), torch.float32)
        return self._bind(image, Node(IMAGE, dtype=image.dtype, shape=_get_static_shape(image)))

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node that computes the current contents of `tensor`."""
        if view := self._views.get(id(tensor)):
            if isinstance(tensor, FakeTensor) or id(view.base) in self._contents:
                return self._replay_view(view.steps, self.get_node(view.base))
        elif id(tensor) in self._contents:
            return self._contents[id(tensor)]
        return self._get_constant_node(tensor)

    def record_all_paths(self, call: Callable[[], Any]) -> Any:
        """Record `call` on each of its size-dependent paths, and return the merged result."""
        previous = dict(self._contents)
        recorded_count = len(self._recorded)
        start = next_sequence_number()
        retained_count = len(self._retained)

        def record_path() -> PathResult:
            self._contents |= previous
            return PathResult(call(), dict(self._contents))

        *branches, last = self.explorer.explore(record_path)
        self._contents |= last.result.contents  # the last path that was tried may have failed halfway
        result = last.result.value
        for branch in reversed(branches):
            merger = PathMerger(self.explorer.formulas, branch.condition, start)
            result = self._merge_results(merger, branch.result, result, retained_count)
        while branches and len(self._recorded) > recorded_count:  # those nodes are valid on one path only
            self._recorded.popitem()
        return result

    def _merge_results(self, merger: PathMerger, first: PathResult, second: Any, retained_count: int) -> Any:
        """Merge two paths' results, and their writes to the `retained_count` tensors that predate the call."""
        first_leaves, structure = tree_flatten(first.value)
        second_leaves, other_structure = tree_flatten(second)
        if structure != other_structure or not all(map(_is_same_kind, first_leaves, second_leaves)):
            raise ExportError(
                f"The model branches on the size at {self.explorer.source_location}, and its branches return "
                "different kinds of result. Make them return tensors with the same number of dimensions."
            )
        current = self._contents
        written = [t for t in self._retained[:retained_count] if first.contents.get(id(t)) is not current.get(id(t))]
        pairs = [pair for pair in zip(first_leaves, second_leaves, strict=True) if isinstance(pair[0], Tensor)]
        pairs += [(tensor, tensor) for tensor in written]
        self._contents = first.contents
        first_nodes = [self.get_node(a) for a, _ in pairs]
        self._contents = current
        nodes = iter(merger.merge_nodes(first_nodes, [self.get_node(b) for _, b in pairs]))

        def merge_leaves(a: Any, b: Any) -> Any:
            if isinstance(a, Tensor):
                node = next(nodes)
                if a is b:
                    return a
                shape = list(map(merge_leaves, a.shape, b.shape))
                return self._bind(self._create_fake_tensor(shape, a.dtype), node)
            if unwrap_symbolic(a) == unwrap_symbolic(b):
                return a
            selected = merger.merge_numbers(unwrap_symbolic(a), unwrap_symbolic(b))
            return wrap_formula(selected, self.explorer) if isinstance(selected, Formula) else selected

        result = tree_unflatten(list(map(merge_leaves, first_leaves, second_leaves)), structure)
        self._contents.update(zip(map(id, written), nodes, strict=True))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.explorer.check_deadline()
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a metadata query, such as a tensor's device
            return func(*args, **kwargs)
        if func._schema.is_mutable and func._schema.arguments[0].is_write:
            return self._record_in_place(func, args, kwargs)
        if not any(map(self._depends_on_input, iterate_leaves([*args, *kwargs.values()]))):
            return self._fold_constants(func, args, kwargs)
        if not any("Tensor" in str(result.type) for result in func._schema.returns):
            return self._infer_result(func, args, kwargs)
        if func.overloadpacket in SPLIT_OPERATORS:
            return self._record_split(func, args, kwargs)
        if get_translation(func, _has_complex(args)):
            return self._record(func, args, kwargs)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if func in decomposition_table:
                return decomposition_table[func](*args, **kwargs)
        raise ExportError(f"The model uses something that ONNX cannot express: {func}.")

    def _depends_on_input(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return isinstance(value, FakeTensor) or id(self._get_view(value).base) in self._contents
        return isinstance(unwrap_symbolic(value), Formula)

    def _fold_constants(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Evaluate an operator whose arguments do not depend on the input."""
        args, kwargs = tree_map_only(SYMBOLIC_TYPES, unwrap_symbolic, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not any(result is value for value in args):
            self._retained.append(result)
            self._folded_ids.add(id(result))
        if func.is_view and isinstance(result, Tensor) and result is not args[0] and get_translation(func):
            self._register_view(result, args[0], self._create_operator_node(func, args, kwargs, result))
        return result

    def _record(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = self._infer_result(func, args, kwargs)
        if func.is_view and not args[0].is_inference():  # a view of a weight must not be an inference tensor
            with torch.inference_mode(False):
                result = self._create_fake_tensor(result.shape, result.dtype)
        node = self._create_operator_node(func, self._promote_operands(func, args, result), kwargs, result)
        # PyTorch's antialiased resize to one column repeats its first row. That bug is not reproduced.
        if func in ANTIALIASED_RESIZES and isinstance(width := unwrap_symbolic(result.shape[-1]), Formula):
            self.explorer.unreliable |= self.explorer.region & (width.values == 1)
        if not isinstance(result, Tensor):
            for index, item in enumerate(result):
                self._bind(item, self._get_or_create_node(ITEM, (node, index), (), item.dtype, _get_static_shape(item)))
        elif func.is_view and (func is not aten.reshape.default or self._is_contiguous(args[0])):
            self._register_view(result, args[0], node)
        else:
            self._bind(result, node)
        return result

    def _infer_result(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Return a fake result with the operator's output dtype and shape."""
        if func in SHAPE_RULES:
            shape = SHAPE_RULES[func](_bind_arguments(func, args, kwargs))
            empty = partial(self._create_fake_tensor, dtype=args[0].dtype)
            return tuple(map(empty, shape)) if isinstance(shape, tuple) else empty(shape)
        if torch.Tag.pointwise in func.tags:
            shapes = [value.shape for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            shape = broadcast_shapes(shapes)
            return self._create_fake_tensor(shape, func(*map(_create_dtype_proxy, args), **kwargs).dtype)
        with self.explorer.record_assumptions(), self._fake_mode, enable_python_dispatcher():
            result = func(*args, **kwargs)
            # A composite operator may return its argument, which has a node already.
            return aten.alias(result) if any(result is value for value in args) else result

    def _promote_operands(self, func: Any, args: Sequence[Any], result: Any) -> Sequence[Any]:
        """Apply PyTorch's implicit type promotion, because ONNX requires operands of one type."""
        if torch.Tag.pointwise not in func.tags:
            return args
        operands = [index for index in range(len(args)) if func._schema.arguments[index].name not in MASK_ARGUMENTS]
        dtype = result.dtype
        if dtype == torch.bool and len(operands) == 2:
            dtype = torch.result_type(*(_create_dtype_proxy(args[index]) for index in operands))
        elif dtype == torch.bool or dtype.is_complex != _has_complex(args):  # such as isnan, abs or polar
            return args
        with self:
            return [_convert_dtype(value, dtype) if index in operands else value for index, value in enumerate(args)]

    def _record_split(self, func: Any, args: Sequence[Any], kwargs: Any) -> list[Tensor]:
        """Record a split as slices, so that each piece is a writable view."""
        axis = _bind_arguments(func, args, kwargs)["dim"]
        pieces = []
        start = 0
        for index, piece in enumerate(self._infer_result(func, args, kwargs)):
            with self:
                if func.overloadpacket is aten.unbind:
                    pieces.append(aten.select(args[0], axis, index))
                else:
                    end = start + piece.shape[axis]
                    pieces.append(aten.slice(args[0], axis, start, end))
                    start = end
        return pieces

    def _record_in_place(self, func: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
        """Record an in-place operator as its functional form, and bind the target's storage to the result."""
        target = args[0]
        name = func.overloadpacket.__name__
        functional = getattr(aten, name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_"))
        view = self._get_view(target)
        previous = self.get_node(target)
        if torch.Tag.inplace_view in func.tags:  # such as unsqueeze_, which changes the shape and not the contents
            self._views.pop(id(target), None)
            with self:
                original = self._bind(self._create_fake_tensor(target.shape, target.dtype), previous)
                value = functional(original, *args[1:], **kwargs)
            with self.explorer.record_assumptions():
                return self._bind(func(*args, **kwargs), self.get_node(value))
        with self:
            if name in ("copy_", "fill_"):
                source = args[1]
            elif name == "zero_":
                source = 0
            else:
                source = functional(*args, **kwargs)
            if source is target:  # dropout in eval mode
                return args[0]
            value = (
                source.to(target.dtype)
                if isinstance(source, Tensor)
                else aten.scalar_tensor(source, dtype=target.dtype)
            )
            if list(map(unwrap_symbolic, value.shape)) != list(map(unwrap_symbolic, target.shape)):
                value = value.expand(target.shape)
            if view.steps:  # apply the view to the base's flat indices, to find the elements to write
                base_indices = torch.arange(view.base.numel()).view(view.base.shape)
        if view.steps:
            view_indices = self._bind(
                self._create_fake_tensor(target.shape, torch.int64),
                self._replay_view(view.steps, self.get_node(base_indices)),
            )
            with self:
                flat = view.base.reshape(-1).scatter(0, view_indices.reshape(-1), value.reshape(-1))
                value = flat.view(view.base.shape)
        self._bind(view.base, self.get_node(value))
        return target

    def _get_view(self, tensor: Tensor) -> View:
        return self._views.get(id(tensor)) or View(tensor, ())

    def _register_view(self, tensor: Tensor, source: Tensor, step: Node) -> None:
        view = self._get_view(source)
        self._retained += (tensor, view.base)
        self._views[id(tensor)] = View(view.base, (*view.steps, step))

    def _replay_view(self, steps: Sequence[Node], node: Node) -> Node:
        for step in steps:
            node = self._get_or_create_node(
                step.operator, (node, *step.arguments[1:]), step.keywords, node.dtype, step.shape
            )
        return node

    def _create_operator_node(self, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> Node:
        arguments = self._convert_argument(args)
        keywords = self._convert_argument(tuple(kwargs.items()))
        dtype_and_shape = (result.dtype, _get_static_shape(result)) if isinstance(result, Tensor) else (None, ())
        return self._get_or_create_node(func, arguments, keywords, *dtype_and_shape)

    def _get_or_create_node(self, *fields: Any) -> Node:
        if fields not in self._recorded:
            self._recorded[fields] = Node(*fields)
        return self._recorded[fields]

    def _convert_argument(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self._convert_argument, value))
        return self.get_node(value) if isinstance(value, Tensor) else unwrap_symbolic(value)

    def _get_constant_node(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._constants:
            node = Node(CONSTANT, (tensor,), (), tensor.dtype, tuple(tensor.shape), -next_sequence_number())
            if id(tensor) in self._folded_ids:
                with DisableTorchDispatch():
                    content = hashlib.blake2b(tensor.detach().numpy().tobytes()).digest()
                node = self._constants_by_content.setdefault((node.dtype, node.shape, content), node)
            self._retained.append(tensor)
            self._constants[id(tensor)] = node
        return self._constants[id(tensor)]

    def _bind(self, tensor: Tensor, node: Node) -> Tensor:
        self._retained.append(tensor)
        self._contents[id(tensor)] = node
        return tensor

    def _create_fake_tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with self.explorer.record_assumptions(), DisableTorchDispatch():
            return FakeTensor(self._fake_mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))

    def _is_contiguous(self, tensor: Tensor) -> bool:
        with self.explorer.record_assumptions():
            return tensor.is_contiguous()


def _get_static_shape(tensor: Tensor) -> tuple[int | None, ...]:
    return tuple(None if isinstance(size, Formula) else size for size in map(unwrap_symbolic, tensor.shape))


def _bind_arguments(func: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _has_complex(args: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.is_complex() for value in iterate_leaves(args))


def _convert_dtype(value: Any, dtype: torch.dtype) -> Any:
    """Convert `value` to `dtype`. Python numbers are left for ONNX Script to convert, where it can."""
    if isinstance(unwrap_symbolic(value), Formula) or (dtype.is_complex and isinstance(value, int | float)):
        value = aten.scalar_tensor(value, dtype=dtype.to_real())
    if not isinstance(value, Tensor) or value.dtype == dtype:
        return value
    real = value.to(dtype.to_real())
    return torch.complex(real, torch.zeros_like(real)) if dtype.is_complex else real


def _create_dtype_proxy(value: Any) -> Any:
    """Return a real one-element substitute for `value`, which is sufficient to infer a result's dtype."""
    if isinstance(value, Tensor):
        return torch.ones([1] * value.ndim, dtype=value.dtype)
    return value.node.hint if isinstance(value, SYMBOLIC_TYPES) else value


def _is_same_kind(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and (a.dtype, a.ndim) == (b.dtype, b.ndim)
    return unwrap_symbolic(a) == unwrap_symbolic(b) or all(
        isinstance(side, (int, float, *SYMBOLIC_TYPES)) for side in (a, b)
    )
