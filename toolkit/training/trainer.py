"""The one training loop. It takes any module; what a particular network needs comes from its recipe."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import astuple, fields

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.data.dataset import TEST, VALIDATION
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.metrics import Z_SCORE_95, compute_wilson_interval
from toolkit.records.runs import EpochRecord, RunRecord
from toolkit.records.sizes import Size
from toolkit.training.capture import CapturedSteps
from toolkit.training.checkpoints import add_prefix, select_prefixed
from toolkit.training.devices import configure_cudnn, upload_array
from toolkit.training.evaluator import Evaluator
from toolkit.training.options import ExecutionContext
from toolkit.training.recipes import compute_lr_multiplier
from toolkit.training.sampler import BatchLayout, Sampler
from toolkit.training.step import Loss, TrainStep, create_cross_entropy

BatchNorm = nn.modules.batchnorm._BatchNorm
# For re-estimating batch norm's statistics.
STATISTICS_IMAGE_COUNT = 192
STATISTICS_BATCH_SIZE = 32
DIVERGENCE_CHECK_INTERVAL = 50  # in steps; each check makes a GPU's host wait


class DivergedError(ToolkitError):
    pass


class Trainer:
    """Trains `network`, which is on the context's device, by `record`'s recipe. `epoch_period` is the sampler's."""

    def __init__(
        self,
        network: nn.Module,
        splits: Splits,
        record: RunRecord,
        context: ExecutionContext,
        *,
        loss: Loss | None = None,
        epoch_period: int | None = None,
    ) -> None:
        self.network = network
        self.splits = splits
        self.record = record
        self.recipe = record.recipe
        self.device = context.device
        self.processes = context.processes
        self.batch_norms = [module for module in network.modules() if isinstance(module, BatchNorm)]
        self._configure_layers()
        self.processes.broadcast(network.state_dict().values())
        self.sampler = Sampler(splits, record, context, epoch_period)
        self.train_step = TrainStep(
            network, self.sampler, loss or create_cross_entropy(self.recipe.label_smoothing), context
        )
        self.run_step: Callable[[BatchLayout], None] = self.train_step
        if context.compiled and self.device.type == "cuda":
            self.run_step = CapturedSteps(self.train_step, self.device)
        self.evaluator = Evaluator(network, record.preparation, context)
        self.validation_images = ImageSet.from_split(splits, VALIDATION)
        self.test_images = ImageSet.from_split(splits, TEST)
        self.step = 0
        self.seconds = 0.0  # spent in training steps
        self.history: list[EpochRecord] = []
        self.best_state: dict[str, Tensor] = {}  # the weights with the best validation score, that score and its epoch

    def _configure_layers(self) -> None:
        self.network.eval()  # the first step sets each layer's mode
        for module in self.network.modules():
            if isinstance(module, BatchNorm):
                module.momentum = self.recipe.norm_momentum
            elif isinstance(module, nn.Dropout) and not self.recipe.dropout:
                module.p = 0.0
        last_layer = self.network.get_submodule(self.record.network.last_layer)
        layers = [
            module
            for module in self.network.modules()
            if module is not last_layer and list(module.parameters(recurse=False))
        ]
        for layer in layers[: int(self.recipe.frozen_layers * len(layers))]:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)

    def iterate_steps(self) -> Generator[EpochRecord | None, None, None]:
        """Train to the end. Yields after each step: the epoch's history row if the step ended one, else None."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            while self.step < self.sampler.step_count:
                yield from self._iterate_epoch()

    def _iterate_epoch(self) -> Iterator[EpochRecord | None]:
        start_time = time.perf_counter()
        epoch, first_step = divmod(self.step, self.sampler.steps_per_epoch)
        plan = self.sampler.plan_epoch(epoch)
        batches = self.train_step.images.iterate_batches(plan.table[first_step:], plan.layouts[first_step:])
        with configure_cudnn(self.device, benchmark=self.sampler.has_one_shape_per_size):
            for rows, layout in batches:
                self._train_on_rows(rows, layout)
                self.step += 1
                ends_epoch = self.step % self.sampler.steps_per_epoch == 0
                if ends_epoch or self.step % DIVERGENCE_CHECK_INTERVAL == 0:
                    self.require_finite()
                self.seconds += time.perf_counter() - start_time
                yield self._end_epoch() if ends_epoch else None
                start_time = time.perf_counter()

    def _train_on_rows(self, rows: Tensor, layout: BatchLayout) -> None:
        """Write everything that differs between steps into the step's buffers and generator, and run it."""
        self.train_step.rows.copy_(rows)
        self.train_step.optimizer.set_lr_multiplier(
            compute_lr_multiplier(self.recipe, self.step, self.sampler.step_count)
        )
        if self.recipe.dropout:
            (seed,) = np.random.SeedSequence([self.record.seed, self.step, self.processes.rank]).generate_state(1)
            is_cuda = self.device.type == "cuda"
            generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
            generator.manual_seed(int(seed))
        if not self.network.training:
            self.network.train()
            for norm in self.batch_norms:
                norm.training = not self.recipe.frozen_norm
        self.run_step(layout)

    def require_finite(self) -> None:
        """Raise DivergedError if the loss or a parameter is not finite. It waits for the device."""
        max_norm = torch.stack(
            torch._foreach_norm([parameter.detach() for parameter in self.network.parameters()])
        ).max()
        if not self.processes.all_reduce_sum(self.train_step.totals[0] + max_norm).isfinite():
            raise DivergedError(f"The loss became NaN by step {self.step}. Train again with a lower --lr.")

    def _end_epoch(self) -> EpochRecord:
        loss_sum, correct_count, image_count = self.processes.all_reduce_sum(self.train_step.totals).tolist()
        self.train_step.totals.zero_()
        if self.sampler.importance:
            self.sampler.importance.end_epoch()
        if self.recipe.fresh_norm and self.batch_norms:
            self._update_batch_norm_statistics()
        self.processes.broadcast(self.network.buffers())
        validation_accuracy = self.run_validation()
        test_accuracy = None
        if validation_accuracy is None:
            test_accuracy = self._measure_accuracy(self.test_images, self.record.main_size, torch.float32)
        lr = self.recipe.lr * compute_lr_multiplier(self.recipe, self.step - 1, self.sampler.step_count)
        epoch = EpochRecord(
            epoch=len(self.history) + 1,
            train_loss=loss_sum / image_count,
            train_accuracy=correct_count / image_count,
            validation_accuracy=validation_accuracy,
            test_accuracy=test_accuracy,
            lr=lr,
            seconds=self.seconds,
        )
        self.history.append(epoch)
        return epoch

    @torch.no_grad()
    def _update_batch_norm_statistics(self) -> None:
        """Replace the running averages by the plain mean over some training images, at each size."""
        self.network.eval()
        for norm in self.batch_norms:
            norm.reset_running_stats()
            norm.training = True
            norm.momentum = None
        indices = np.random.default_rng(0).permutation(self.sampler.train_indices)[:STATISTICS_IMAGE_COUNT]
        batch_count = math.ceil(len(indices) / max(self.recipe.batch_size, STATISTICS_BATCH_SIZE))
        preparation = self.record.preparation
        for size in self.record.sizes:
            for batch_indices in np.array_split(indices, batch_count):
                batch = self.sampler.store.load_batch(
                    batch_indices, preparation, size, preparation.get_typical_shape(size)
                )
                self.network(upload_array(batch, self.device) / 255)
        for norm in self.batch_norms:
            norm.training = False
            norm.momentum = self.recipe.norm_momentum

    def run_validation(self) -> float | None:
        """The accuracy at the main size, in training's precision. With `keep_best`, updates `best_state`."""
        main_size = self.record.main_size
        smallest_size = self.record.sizes[0]
        dtype = self.train_step.dtype
        main_accuracy = self._measure_accuracy(self.validation_images, main_size, dtype)
        # A smaller size rarely scores higher, so it is not evaluated for weights that are behind at the main size.
        if main_accuracy is None or not self.recipe.keep_best or main_accuracy < self.best_state.get("score", 0):
            return main_accuracy
        small_accuracy: float | None = main_accuracy
        if smallest_size != main_size:
            small_accuracy = self._measure_accuracy(self.validation_images, smallest_size, dtype)
        score = torch.tensor((2 * main_accuracy + (small_accuracy or 0)) / 3, dtype=torch.float64)
        if self.recipe.require_gain and self.step == 0:
            low, high = compute_wilson_interval(
                main_accuracy * len(self.validation_images), len(self.validation_images)
            )
            score += (high - low) / (2 * Z_SCORE_95)  # one standard error
        if score >= self.best_state.get("score", 0):
            self.best_state = {f"network.{name}": value.clone() for name, value in self.network.state_dict().items()}
            self.best_state |= {"score": score, "epoch": torch.tensor(self.step // self.sampler.steps_per_epoch)}
        return main_accuracy

    def _measure_accuracy(self, images: ImageSet, size: Size, dtype: torch.dtype) -> float | None:
        if not len(images):
            return None
        self.evaluator.cache_batches(images, size)
        return self.evaluator.measure_accuracy(images, size, dtype)

    def restore_best_weights(self) -> int | None:
        """Load the weights that validation chose, if it chose any. Returns their epoch."""
        if not self.best_state:
            return None
        self.network.load_state_dict(select_prefixed("network.", self.best_state))
        return int(self.best_state["epoch"])

    def state_dict(self) -> dict[str, Tensor]:
        """All that is needed to resume from this step. With several processes, all must call it."""
        history = [[math.nan if value is None else value for value in astuple(epoch)] for epoch in self.history]
        return {
            "step": torch.tensor(self.step),
            "seconds": torch.tensor(self.seconds, dtype=torch.float64),
            "totals": self.processes.all_reduce_sum(self.train_step.totals.clone()),
            "history": torch.tensor(history, dtype=torch.float64).view(-1, len(fields(EpochRecord))),
            **add_prefix("network.", self.network.state_dict()),
            **add_prefix("best.", self.best_state),
            **add_prefix("importance.", self.sampler.importance.state_dict() if self.sampler.importance else {}),
            **self.train_step.optimizer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Call it before the first step."""
        self.step = int(state["step"])
        self.seconds = float(state["seconds"])
        self.train_step.totals.copy_(state["totals"] * self.processes.is_rank_zero)
        self.history = [
            EpochRecord(int(epoch), *(None if math.isnan(value) else value for value in values))  # type: ignore[arg-type]
            for epoch, *values in state["history"].tolist()
        ]
        self.network.load_state_dict(select_prefixed("network.", state))
        self.best_state = select_prefixed("best.", state)
        if self.sampler.importance:
            self.sampler.importance.load_state_dict(select_prefixed("importance.", state))
        self.train_step.optimizer.load_state_dict(state)
