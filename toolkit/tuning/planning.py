"""Create the trials: a training plan for each student network, and its untrained latency at each size."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
from torch import Tensor

from toolkit.data.dataset import TRAIN
from toolkit.data.named_datasets import allows_horizontal_flip
from toolkit.errors import ToolkitError
from toolkit.exporting.run_export import create_run_card
from toolkit.exporting.untrained import export_untrained_network
from toolkit.models.architectures import resolve_architectures
from toolkit.models.heads import get_backbone_state
from toolkit.models.layers import drop_hidden_layer
from toolkit.models.sources import build_network
from toolkit.progress import LogMessage, ProgressUpdate
from toolkit.records.networks import ExternalNetwork, NetworkSpec, is_factory
from toolkit.records.runs import Run, RunRecord
from toolkit.records.sizes import Size, compute_area
from toolkit.records.tune_results import StudentStatus
from toolkit.training.options import TrainOptions
from toolkit.training.plan import TrainingPlan, create_training_plans
from toolkit.tuning.budget import TimeBudget
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.candidates import Candidate
from toolkit.tuning.distillation import Distiller
from toolkit.tuning.forward_cost import measure_forward_seconds
from toolkit.tuning.networks import ExportedNetwork
from toolkit.tuning.search_space import (
    PRETRAINED_STUDENT_ARCHITECTURES,
    PRETRAINED_STUDENT_SIZES,
    create_small_students,
    get_network_name,
)
from toolkit.tuning.second_teacher import ScoredCrops, score_crops
from toolkit.tuning.trials import Trial, TrialStatus

MAX_SHIFT = 1 / 28  # of the input side; a small network lacks the capacity for larger shifts
TRAINING_COST_RATIO = 3  # of a training step to a forward pass
EXPORT_COST_RATIO = 2  # of a verified and checked export to an untrained one


@dataclass
class StudentModel:
    """What is needed to train one trial."""

    record: RunRecord
    weights: dict[str, Tensor]  # empty for random initialization
    crops: ScoredCrops | None  # set if it also learns from the second teacher
    untrained: Candidate  # the source of the trial's latency
    evaluation_seconds: float  # to export, evaluate and time it; an estimate until its network was trained
    weight_epochs: int = 0  # epochs of distillation in `weights`, at any size
    epoch_seconds: float | None = None


def resolve_students(names: Sequence[str]) -> Sequence[NetworkSpec | str]:
    """The networks that `--students` names."""
    networks = resolve_architectures(names, None, None)
    if any(isinstance(network, str) and is_factory(network) for network in networks):
        raise ToolkitError("--students takes built-in networks, timm:NAME and torchvision:NAME.")
    return networks


@dataclass
class TrialPlanner:
    """`parent` is the run being tuned, if any. Students train on the splits of `distiller`."""

    pool: CandidatePool
    parent: Run | None
    distiller: Distiller
    temporary_directory: Path
    budget: TimeBudget
    omitted: list[StudentStatus] = field(default_factory=list)  # the networks that have no trials
    _crops: list[ScoredCrops | None] = field(default_factory=list)  # empty until the second teacher is tried

    def create_trials(self) -> dict[Trial, StudentModel]:
        """Trials for `--students` or the default networks. Small networks replace unavailable pretrained defaults."""
        requested = resolve_students(self.pool.options.students)
        dataset = self.pool.target.dataset
        small_size = self.pool.baseline.size
        if isinstance(small_size, tuple) and small_size[0] == small_size[1]:
            small_size = small_size[0]
        if isinstance(small_size, int):
            small_size = min(small_size, dataset.median_longer_side, PRETRAINED_STUDENT_SIZES[0])
        pretrained = PRETRAINED_STUDENT_ARCHITECTURES if dataset.is_photos else ()
        small = create_small_students(small_size, self.pool.config.small_layouts)
        trials = self._plan_trials(requested or pretrained, small_size)
        if trials or requested or any(status.skip_reason for status in self.omitted):
            return trials
        return self._plan_trials(small, small_size)

    def _plan_trials(self, networks: Sequence[NetworkSpec | str], small_size: Size) -> dict[Trial, StudentModel]:
        """All are timed interleaved, since a machine's speed drifts by more than the difference between students."""
        pool, config = self.pool, self.pool.config
        groups = []
        export_seconds = {}
        for index, network in enumerate(networks):
            pool.progress(ProgressUpdate("Exporting untrained students", index, len(networks)))
            default_sizes = (small_size,) if isinstance(network, NetworkSpec) else PRETRAINED_STUDENT_SIZES
            sizes = pool.options.sizes or default_sizes
            name = get_network_name(network)
            try:
                if self._estimate_min_seconds(network, min(sizes, key=compute_area)) > self.budget.remaining_seconds:
                    reason = TrialStatus.OUT_OF_TIME.value
                    self.omitted.append(StudentStatus(name, None, None, f"not trained: {reason}", reason))
                    continue
                plan, crops = self._plan_training(network, max(sizes, key=compute_area)), None
                is_eligible = plan.initial_weights and all(isinstance(size, int) for size in sizes)
                if is_eligible and (crops := self._score_second_teacher(plan.record)):
                    plan = _remove_hidden_layer(replace(plan, record=replace(plan.record, recipe=crops.record.recipe)))
                start_time = time.monotonic()
                groups += [(network, plan, crops, group) for group in self._export_untrained(network, plan, sizes)]
                export_seconds[network] = EXPORT_COST_RATIO * (time.monotonic() - start_time)
            except ToolkitError as error:
                self.omitted.append(StudentStatus(name, None, None, str(error).splitlines()[0]))
                pool.progress(LogMessage(f"{name} cannot be tried. {self.omitted[-1].fate}"))
        pool.progress(ProgressUpdate("Exporting untrained students", 1, 1))
        pool.measure_latencies([candidate for *_, candidates in groups for candidate in candidates])

        trials = {}
        for network, plan, crops, candidates in groups:
            fastest = min(candidates, key=lambda candidate: candidate.p50)
            record = replace(plan.record, sizes=(fastest.size,), main_size=fastest.size)
            epochs = record.recipe.epochs
            if not plan.initial_weights:
                epochs = min(config.epoch_multiplier * epochs, math.ceil(config.max_base_images / record.data.train))
            trial = Trial(network, fastest.size, fastest.p50, epochs, pretrained=bool(plan.initial_weights))
            image_count = config.conversion_image_count + pool.assessment_image_count
            slowest_ms = max(candidate.p50 for candidate in candidates)
            inference_seconds = pool.estimate_seconds(2 * image_count) * slowest_ms / pool.baseline.p50
            evaluation_seconds = export_seconds[network] + inference_seconds
            trials[trial] = StudentModel(record, plan.initial_weights, crops, fastest, evaluation_seconds)
        return trials

    def _estimate_min_seconds(self, network: NetworkSpec | str, size: Size) -> float:
        """The time in which `network` at `size` is worth planning, which for a library's network means a download."""
        config = self.pool.config
        if isinstance(network, NetworkSpec):
            return config.min_student_seconds
        image_count = config.min_planned_epochs * len(self.distiller.splits.get_indices(TRAIN))
        forward_seconds = measure_forward_seconds(network, size, self.distiller.context.device)
        return 2 * config.min_student_seconds + TRAINING_COST_RATIO * image_count * forward_seconds

    def _score_second_teacher(self, student: RunRecord) -> ScoredCrops | None:
        """The crops are scored once, with the recipe of the first `student`."""
        if not self._crops:
            pool = self.pool
            crops = score_crops(
                pool.target.images.splits,
                self.distiller.splits,
                student,
                self.distiller.context,
                baseline_accuracy=pool.baseline.accuracy,
                seconds=pool.config.second_teacher_fraction * self.budget.remaining_seconds,
                progress=pool.progress,
                arch=pool.config.second_teacher_arch,
            )
            self._crops.append(crops)
        return self._crops[0]

    def _plan_training(self, network: NetworkSpec | str, size: Size) -> TrainingPlan:
        """The plan of `train`, with the original's classes. The original's architecture starts from its weights."""
        parent, splits = self.parent, self.pool.target.images.splits
        flip = parent.record.recipe.flip if parent else allows_horizontal_flip(splits.dataset)
        parent_network = parent.record.network if parent else None
        is_parent_architecture = isinstance(parent_network, ExternalNetwork) and parent_network.arch == network
        init = parent if is_parent_architecture else None
        options = TrainOptions((network,), preset="compact", sizes=(size,), flip=flip, init=init)
        (plan,) = create_training_plans(options, splits, self.distiller.context, self.pool.progress)
        recipe = plan.record.recipe
        recipe = replace(recipe, name="distilled", keep_best=False, shift=min(recipe.shift, MAX_SHIFT))
        return replace(plan, record=replace(plan.record, classes=self.pool.target.classes, recipe=recipe))

    def _export_untrained(
        self, network: NetworkSpec | str, plan: TrainingPlan, sizes: Sequence[Size]
    ) -> list[list[Candidate]]:
        """For each size, candidates with random weights in each precision on each back end."""
        pool, record = self.pool, plan.record
        module = build_network(record.network)
        output_directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        models = export_untrained_network(
            module, create_run_card(record, module), pool.options.lower_precisions, output_directory
        )
        exported = ExportedNetwork(get_network_name(network), models, pool.baseline.network.seen)
        groups = []
        for size in sizes:
            models[0].preparation.validate_size(size)
            groups.append(pool.create_candidates(exported, models, size))
        pool.measure_latencies(groups[0])  # a network that cannot run fails here, without affecting the others
        return groups


def _remove_hidden_layer(plan: TrainingPlan) -> TrainingPlan:
    """`plan` for the same network without the hidden layer of its head. Unchanged if it has no removable one."""
    source = plan.record.network
    if not isinstance(source, ExternalNetwork):
        return plan
    network = build_network(source)
    if not drop_hidden_layer(network, source.last_layer):
        return plan
    weights = {name: plan.initial_weights[name] for name in get_backbone_state(network, source.last_layer)}
    return TrainingPlan(replace(plan.record, network=msgspec.structs.replace(source, hidden_layer=False)), weights)
