"""The original's own variants: its lower precisions and other input sizes and, for a transformer, fewer blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from toolkit.progress import LogMessage
from toolkit.records.runs import Run
from toolkit.records.sizes import Size, compute_area, get_height_width, scale_size
from toolkit.runtime.model import Model
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.candidates import Candidate
from toolkit.tuning.networks import add_lower_precisions, list_missing_precisions
from toolkit.tuning.truncation import TruncationSearch


def is_transformer(model: Model) -> bool:
    """Whether the graph has several attention layers. A single Softmax can be the classifier's."""
    nodes = onnx.load(model.path, load_external_data=False).graph.node
    return sum(node.op_type == "Softmax" or node.op_type.endswith("Attention") for node in nodes) > 1


@dataclass
class VariantSearch:
    """A step is skipped unless `has_time_for` its estimated seconds. `run` is the run being tuned, if any."""

    pool: CandidatePool
    run: Run | None
    temporary_directory: Path
    has_time_for: Callable[[float], bool]
    unaffordable_count: int = 0

    def estimate_seconds(self) -> float:
        """For the conversion, and for all sizes in one precision, which together cost about twice the main size."""
        pool = self.pool
        return pool.estimate_seconds(self._count_conversion_images() + 2 * pool.assessment_image_count)

    def add_candidates(self) -> None:
        pool, baseline = self.pool, self.pool.baseline
        original = baseline.network
        if not pool.target.has_labels:
            pool.add_candidates(original, original.models, [baseline.size])
            return
        sizes = sorted(pool.options.sizes or self._list_default_sizes(), key=compute_area, reverse=True)
        is_converted = self._convert_original(baseline.size)
        self._evaluate_models(original.models, sizes)
        if not is_converted:  # a smaller size is cheaper to calibrate and check at
            size, model_count = pool.rank_candidates()[0].size, len(original.models)
            if not self._convert_original(size):
                precisions = " or ".join(list_missing_precisions(original, pool.options))
                pool.progress(
                    LogMessage(f"No time is left to convert the original to {precisions}. Export it before tuning.")
                )
            smaller_sizes = [other for other in sizes if compute_area(other) < compute_area(size)]
            self._evaluate_models(original.models[model_count:], [size, *smaller_sizes])
        if self.unaffordable_count:
            pool.progress(LogMessage(f"No time is left for {self.unaffordable_count} of the original's variants."))
        if self.run and not pool.options.max_latency and is_transformer(baseline.model):
            size = pool.rank_candidates()[0].size
            TruncationSearch(pool, self.run, size, self.temporary_directory, self.has_time_for).add_candidates()

    def _count_conversion_images(self) -> int:
        missing = list_missing_precisions(self.pool.baseline.network, self.pool.options)
        return len(missing) * self.pool.config.conversion_image_count

    def _convert_original(self, size: Size) -> bool:
        """Add the missing precisions, checked at `size`. Returns False if there is no time to convert and use them."""
        pool, original = self.pool, self.pool.baseline.network
        image_count = self._count_conversion_images()
        if image_count and not self.has_time_for(
            pool.estimate_seconds(image_count + pool.assessment_image_count, size)
        ):
            return False
        skipped = add_lower_precisions(
            original, pool.target.images.splits, size, pool.options, self.temporary_directory
        )
        for precision, reason in skipped.items():
            pool.progress(LogMessage(f"The original is not tried in {precision}. {reason}"))
        return True

    def _evaluate_models(self, models: Sequence[Model], sizes: Sequence[Size]) -> None:
        for model in reversed(models):  # a lower precision is usually faster, and prunes the fp32 sizes
            self.pool.add_candidates(self.pool.baseline.network, [model], sizes, should_evaluate=self._should_evaluate)

    def _should_evaluate(self, candidate: Candidate) -> bool:
        """False without time, and for a size of the baseline's file that is far slower than an accepted candidate."""
        pool, baseline = self.pool, self.pool.baseline
        if pool.is_baseline_variant(candidate):  # it needs no evaluation
            return True
        is_resized_baseline = candidate.model is baseline.model and candidate.backend is baseline.backend
        if is_resized_baseline and not pool.options.max_latency:
            expected_ms = baseline.p50 * pool.compute_area_ratio(candidate.size)
            if expected_ms > pool.config.max_variant_slowdown * pool.rank_candidates()[0].p50:
                return False
        is_affordable = self.has_time_for(pool.estimate_seconds(pool.assessment_image_count, candidate.size))
        self.unaffordable_count += not is_affordable
        return is_affordable

    def _list_default_sizes(self) -> set[Size]:
        """Sizes above the main size can only gain accuracy, so they are included only for `--max-latency`."""
        model, main_size = self.pool.baseline.model, self.pool.baseline.size
        sizes = {main_size}
        if any(isinstance(side, int) for side in model.dimensions[1:]):
            return sizes
        for factor in self.pool.config.size_factors:
            shape = model.preparation.get_nearest_shape(get_height_width(scale_size(main_size, factor)))
            sizes.add(max(shape) if isinstance(main_size, int) else shape)
        if model.card and self.pool.options.max_latency:
            sizes.update(model.card.trained_sizes)
        return sizes
