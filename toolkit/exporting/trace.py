"""Traces a PyTorch module to an ONNX graph with free batch, height and width."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from toolkit.errors import ExportError, summarize_error
from toolkit.exporting.guards import (
    VerificationCase,
    find_unreliable_cases,
    generate_candidate_shapes,
    is_testable,
    list_cases_by_size,
    sample_shapes,
    select_verification_cases,
    sort_shapes,
)
from toolkit.exporting.limits import ShapeLimits
from toolkit.exporting.output_suppression import suppress_output
from toolkit.exporting.reference import Case, ReferenceModel, format_case
from toolkit.exporting.tracing.conversions import symbolic_conversions
from toolkit.exporting.tracing.formulas import Formula, evaluate_formula
from toolkit.exporting.tracing.graph import Node
from toolkit.exporting.tracing.paths import PathExplorer, TooManyPathsError, compute_deadline
from toolkit.exporting.tracing.recorder import Recorder
from toolkit.exporting.tracing.rewrites import RewriteMode
from toolkit.exporting.tracing.torch_internals import tree_leaves
from toolkit.exporting.tracing.writer import INPUT as INPUT
from toolkit.exporting.tracing.writer import build_model
from toolkit.records.sizes import Shape

MAX_FAILURE_CHECKS = 3


@dataclass(frozen=True)
class TracedGraph:
    model: onnx.ModelProto
    verification_cases: list[VerificationCase]  # the shapes at which it must be verified
    unreliable: list[Case]  # shapes at which PyTorch's output is incorrect; the file must exclude them


def trace_module(reference: ReferenceModel, limits: ShapeLimits, main_shape: Shape) -> TracedGraph:
    """Return the module's unverified graph, with every path that a shape within `limits` takes.

    Raises ExportError if the module cannot be traced, takes too many paths, or uses what ONNX cannot express.
    """
    shapes = generate_candidate_shapes(limits, main_shape)
    claimed = shapes[limits.contains(shapes)]
    sampled = sort_shapes(sample_shapes(shapes, limits, main_shape), limits)
    deadline = compute_deadline()
    patched_module_ids: list[int] = []
    with ExitStack() as patches:
        while True:  # until the deadline, at worst
            explorer = PathExplorer(sampled, limits.contains(sampled), is_testable(sampled, main_shape), deadline)
            try:
                result = _record(reference, explorer)
            except TooManyPathsError as error:
                if id(error.module_globals) in patched_module_ids:
                    raise ExportError(str(error)) from None
                patched_module_ids.append(id(error.module_globals))
                patches.enter_context(symbolic_conversions(error.module_globals))
                continue
            extended = sort_shapes(np.concatenate([sampled, _find_uncovered_shapes(explorer, claimed)]), limits)
            if len(extended) == len(sampled):
                break
            sampled = extended
    return TracedGraph(
        _convert_to_onnx(result, reference.module),
        select_verification_cases(explorer, main_shape),
        find_unreliable_cases(explorer, main_shape),
    )


def _record(reference: ReferenceModel, explorer: PathExplorer) -> Node:
    recorder = Recorder(explorer)
    failure = None
    try:
        module = _copy_sharing_tensors(reference.module)
        for submodule in module.modules():
            submodule.forward = partial(_record_all_paths, recorder, submodule.forward)
        # In inference mode, composite operators such as linear are dispatched without decomposition.
        with suppress_output(), torch.inference_mode():
            image = recorder.create_input(reference.channels)
            with RewriteMode(), recorder:
                logits = module(image)
    except ExportError:
        raise
    except Exception as error:
        failure = error
    # A path may end in an error only if it does in PyTorch too.
    for region in (region for region in explorer.failed if region.error):
        cases = list_cases_by_size(explorer, region.shapes & explorer.testable)
        for case in filter(reference.accepts, cases[:: len(cases) // 100 + 1][:MAX_FAILURE_CHECKS]):
            raise _create_trace_error(f" at {format_case(case)}", region.error) from region.error
    if failure:
        raise _create_trace_error("", failure) from failure
    return recorder.get_node(logits)


def _record_all_paths(recorder: Recorder, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return recorder.record_all_paths(lambda: forward(*args, **kwargs))


def _create_trace_error(location: str, error: Any) -> ExportError:
    return ExportError(
        f"PyTorch cannot trace the model{location}: {summarize_error(error)}\n"
        "A model that branches on the values in a tensor cannot be exported."
    )


def _copy_sharing_tensors(module: nn.Module) -> nn.Module:
    """Copy `module` but share its tensors. Tracing would leave fake tensors in the state that a module caches."""
    attributes = tree_leaves([vars(submodule) for submodule in module.modules()])
    return copy.deepcopy(module, {id(value): value for value in attributes if isinstance(value, Tensor)})


def _find_uncovered_shapes(explorer: PathExplorer, shapes: np.ndarray) -> np.ndarray:
    """Return some of `shapes` for each branch that they take and that no testable sampled shape took."""
    computed: dict[Formula, np.ndarray] = {}
    uncovered = [shapes[:0]]
    for conditions in explorer.untested_conditions:
        matching = shapes[
            reduce(np.logical_and, (evaluate_formula(condition, shapes, computed) for condition in conditions))
        ]
        uncovered += [matching[matching.prod(axis=1).argsort()[:8]], matching[:: len(matching) // 64 + 1]]
    return np.concatenate(uncovered)


def _convert_to_onnx(result: Node, module: nn.Module) -> onnx.ModelProto:
    names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    try:
        with suppress_output():
            return build_model(result, names)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ExportError(f"The model uses something that ONNX cannot express: {summarize_error(cause)}") from error
