"""A transformer without its last blocks, with a classifier that the accurate preset fits to the remaining features.

The last blocks carry the object categories. They matter for photos, but little for textures and surface defects.
"""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from toolkit.data.dataset import TRAIN
from toolkit.errors import ExportError
from toolkit.evaluation.retention import PairedPredictions
from toolkit.models.weights import load_model, serialize_tensors
from toolkit.progress import LogMessage
from toolkit.records.runs import Run, RunRecord
from toolkit.records.sizes import Size, format_size
from toolkit.training.accurate import fit_accurate_network
from toolkit.training.devices import choose_device
from toolkit.training.distributed import SINGLE_PROCESS_GROUP
from toolkit.training.options import ExecutionContext
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.evidence import NO_PREDICTIONS, Assessment, predict_with_offsets
from toolkit.tuning.networks import ORIGINAL, ExportedNetwork, add_lower_precisions, export_fp32


@dataclass
class TruncationSearch:
    """Searches the depth of the network of `run` at the input `size`. `has_time_for` takes estimated seconds."""

    pool: CandidatePool
    run: Run
    size: Size
    temporary_directory: Path
    has_time_for: Callable[[float], bool]

    @cached_property
    def record(self) -> RunRecord:
        record = self.pool.baseline.network.record
        assert record is not None
        return replace(record, sizes=(self.size,), main_size=self.size)

    def add_candidates(self) -> None:
        """Bisect the depths in PyTorch, then export the shallowest that passed."""
        pool, config = self.pool, self.pool.config
        blocks = _find_blocks(load_model(self.run, pool.options.module))
        if blocks is None:
            return
        full_depth = len(blocks)
        depths = sorted({round(fraction * full_depth) for fraction in config.depth_fractions} - {0, full_depth})
        fit_count = len(pool.target.images.splits.get_indices(TRAIN)) + len(pool.target.images)
        passed: list[tuple[int, nn.Module]] = []
        while depths:
            index = len(depths) // 2
            depth = depths[index]
            image_count = (
                (fit_count + pool.config.conversion_image_count + pool.assessment_image_count) * depth / full_depth
            )
            if not self.has_time_for(pool.estimate_seconds(image_count, self.size) + config.truncation_export_seconds):
                pool.progress(LogMessage(f"No time is left to try the original with {depth} of {full_depth} blocks."))
                break
            if network := self._fit_truncated_network(depth):
                passed.append((depth, network))
            depths = depths[:index] if network else depths[index + 1 :]
        if passed:
            self._export_and_evaluate(*passed[-1])

    def _fit_truncated_network(self, depth: int) -> nn.Module | None:
        """The first `depth` blocks with a new classifier, or None unless that passes on the validation images."""
        pool, images = self.pool, self.pool.target.images
        network = load_model(self.run, pool.options.module)
        blocks = _find_blocks(network)
        assert blocks is not None
        del blocks[depth:]
        context = ExecutionContext(choose_device(pool.options.device), SINGLE_PROCESS_GROUP)
        fit = fit_accurate_network(network.to(context.device), images.splits, self.record, context, pool.progress)
        assert pool.baseline.assessment is not None
        pairs = PairedPredictions(
            pool.baseline.assessment.labelled.reference,
            predict_with_offsets(fit.validation_logits, images.labels),
            images.labels,
            images.is_unbalanced,
        )
        assessment = Assessment(pairs, NO_PREDICTIONS, NO_PREDICTIONS, pool.options.keep)
        pool.progress(
            LogMessage(
                f"The original's first {depth} blocks at {format_size(self.size)}: validation "
                f"{assessment.accuracy.candidate_accuracy:.1%}, {assessment.describe_rejection() or 'accepted'}"
            )
        )
        return network.cpu() if assessment.verdict == "passed" else None

    def _export_and_evaluate(self, depth: int, module: nn.Module) -> None:
        """The network has no run record, because a record cannot describe a truncated architecture."""
        pool, splits = self.pool, self.pool.target.images.splits
        name = f"{ORIGINAL}, {depth} blocks"
        output_directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        record = replace(self.record, weights_sha256=hashlib.sha256(serialize_tensors(module.state_dict())).hexdigest())
        try:
            model = export_fp32(module, record, output_directory / "model.fp32.onnx")
        except ExportError as error:
            pool.progress(LogMessage(f"{name} cannot be tried. {error}"))
            return
        network = ExportedNetwork(name, [model], pool.baseline.network.seen)
        add_lower_precisions(network, splits, self.size, pool.options, output_directory)
        pool.add_candidates(network, network.models, [self.size])


def _find_blocks(network: nn.Module) -> nn.Sequential | None:
    """The blocks of a timm VisionTransformer in `network`. All have one width, so any can be the last."""
    from timm.models import VisionTransformer  # slow to import, and needed only for a transformer

    return next((module.blocks for module in network.modules() if isinstance(module, VisionTransformer)), None)
