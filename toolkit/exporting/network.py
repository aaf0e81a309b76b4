"""Exports a network: traces it, verifies the graph against PyTorch, and passes the graph to the pipeline."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import onnx
import torch
from torch import nn

from toolkit.data.splits import Splits
from toolkit.errors import ExportError
from toolkit.exporting.guards import VerificationCase
from toolkit.exporting.limits import ShapeLimits, find_shape_limits
from toolkit.exporting.pipeline import ExportJob, ExportReport, SourceGraph, raise_missing_dataset, write_exports
from toolkit.exporting.pixel_input.conversion import require_expressible
from toolkit.exporting.reference import Case, ReferenceModel
from toolkit.exporting.trace import INPUT, trace_module
from toolkit.exporting.verify import ParityResult, list_standard_cases, require_runnable, verify_graph
from toolkit.models.fusion import fuse_module
from toolkit.models.networks import BuiltInNetwork, count_parameters
from toolkit.progress import ProgressUpdate
from toolkit.records.cards import ModelCard
from toolkit.records.sizes import get_height_width
from toolkit.runtime.session import open_session


@dataclass(frozen=True)
class VerifiedGraph:
    model: onnx.ModelProto
    limits: ShapeLimits
    parity: ParityResult


def export_network(
    network: nn.Module, card: ModelCard, job: ExportJob, find_splits: Callable[[], Splits] = raise_missing_dataset
) -> ExportReport:
    """Export `network`, which is in eval mode. Its input is in 0..1, unless the card's normalization is unknown."""
    if job.with_preprocessing:
        require_expressible(card.preparation, card.main_size)
    job.progress(ProgressUpdate("Exporting", 0, len(job.paths) + 1))
    reference = ReferenceModel(network, card.preparation.channels)
    with torch.random.fork_rng([]):
        fused = fuse_module(network)
        verified = None if fused is None else _build_fused_graph(fused, reference, card)
        notes = []
        if fused is not None and verified:
            parameter_count = count_parameters(fused)
            notes.append(f"Its layers were fused, from {card.parameters:,} parameters to {parameter_count:,}.")
            card = replace(card, parameters=parameter_count)
        elif fused is not None:
            notes.append("Its layers were not fused, because that changes its outputs.")
        verified = verified or build_verified_graph(reference, card)
    limits = verified.limits
    main_size = card.main_size if all(limits.free[1:]) else get_height_width(card.main_size)
    card = replace(card, preparation=limits.apply_to(card.preparation), main_size=main_size)
    if isinstance(network, BuiltInNetwork) and network.spec.head == "spp":
        notes.append(f"The pooled vector is {_measure_pooled_length(verified, reference)} long at every size.")
    if card.licence:
        notes.append(f"The published weights' licence is {card.licence}.")
    original = SourceGraph(
        verified.model, card, partial(require_runnable, reference=reference, cases=verified.parity.cases)
    )
    report = write_exports(original, job, find_splits)
    return replace(report, limits=limits, parity=verified.parity, notes=(*notes, *report.notes))


def _build_fused_graph(fused: nn.Module, reference: ReferenceModel, card: ModelCard) -> VerifiedGraph | None:
    """Return the graph of `fused`, or None unless it matches the unfused `reference` at every verified shape."""
    try:
        verified = build_verified_graph(ReferenceModel(fused, reference.channels), card)
        parity = verify_graph(verified.model, reference, map(VerificationCase, verified.parity.cases))
    except ExportError:
        return None
    return replace(verified, parity=parity)


def build_verified_graph(reference: ReferenceModel, card: ModelCard) -> VerifiedGraph:
    """Trace the module to an fp32 graph, and find the shape limits within which it matches PyTorch.

    Raises ExportError if tracing or verification fails.
    """
    main_shape = get_height_width(card.main_size)
    trained_shapes = [card.preparation.get_typical_shape(size) for size in card.trained_sizes]
    reference.require_shape(main_shape)
    rejected_cases: list[Case] = []
    while True:  # each rejected case narrows the limits, at worst to the main size alone
        limits = find_shape_limits(reference, main_shape, rejected_cases)
        cases = [VerificationCase(case) for case in list_standard_cases(limits, main_shape, trained_shapes)]
        if new_rejections := _list_rejected_cases(reference, cases):
            rejected_cases += new_rejections
            continue
        traced = trace_module(reference, limits, main_shape)
        if new_rejections := traced.unreliable or _list_rejected_cases(reference, traced.verification_cases):
            rejected_cases += new_rejections
            continue
        # The tracer's cases go first, since their failures can name the source line.
        return VerifiedGraph(
            traced.model, limits, verify_graph(traced.model, reference, traced.verification_cases + cases)
        )


def _list_rejected_cases(reference: ReferenceModel, verification_cases: Iterable[VerificationCase]) -> list[Case]:
    return [item.case for item in verification_cases if not reference.accepts(item.case)]


def _measure_pooled_length(verified: VerifiedGraph, reference: ReferenceModel) -> int:
    """Return the input length of the first linear layer. Raises ExportError if it varies among the verified shapes."""
    model = onnx.ModelProto()
    model.CopyFrom(verified.model)
    pooled_name = next(node.input[0] for node in model.graph.node if node.op_type == "Gemm")
    model.graph.output.add(name=pooled_name)
    session = open_session(model.SerializeToString(), spin=False)
    lengths = {
        session.run([pooled_name], {INPUT: reference.generate_images(case).numpy()})[0].shape[1]
        for case in verified.parity.cases
    }
    if len(lengths) > 1:
        raise ExportError(f"The pooled vector's length varies with the size: {sorted(lengths)}.")
    return lengths.pop()
