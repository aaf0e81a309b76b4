"""The training step, as a function of fixed buffers, so that it can be captured as a CUDA graph and replayed.

Between two steps with one layout, only the contents of tensors change: no Python number, and no tensor's address.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from toolkit.training.augmenter import Batch, create_batch
from toolkit.training.cpu_convolutions import FastCpuConvolutions
from toolkit.training.devices import autocast, get_compute_dtype
from toolkit.training.image_buffer import ImageBuffer
from toolkit.training.importance import CORRECTION_EXPONENT
from toolkit.training.multi_resolution import build_group_forward
from toolkit.training.optimizers import RecipeOptimizer
from toolkit.training.options import ExecutionContext
from toolkit.training.sampler import COLUMN_COUNT, BatchLayout, Sampler

Loss = Callable[[Tensor, Batch], Tensor]  # from logits [batch, classes] to losses [batch]


def create_cross_entropy(label_smoothing: float) -> Loss:
    return lambda logits, batch: nn.functional.cross_entropy(
        logits, batch.labels, label_smoothing=label_smoothing, reduction="none"
    )


class TrainStep:
    """The caller iterates over `images`, fills `rows` and sets the learning rate, then calls it with the layout."""

    forward_mode: AbstractContextManager[object] = nullcontext()  # entered around the forward pass

    def __init__(self, network: nn.Module, sampler: Sampler, loss: Loss, context: ExecutionContext) -> None:
        self.recipe = sampler.recipe
        self.importance = sampler.importance
        self.loss = loss
        self.context = context
        self.dtype = get_compute_dtype(context.device, self.recipe.mixed_precision)
        self.optimizer = RecipeOptimizer(network, self.recipe, self.dtype)
        self.images = ImageBuffer(
            sampler.store, sampler.train_indices, sampler.record, sampler.batch_length, context.device
        )
        self.rows = torch.zeros(sampler.batch_length, COLUMN_COUNT, dtype=torch.float64, device=context.device)
        # The weighted sums of this epoch's losses, correct predictions and images.
        self.totals = torch.zeros(3, dtype=torch.float64, device=context.device)
        has_depthwise = any(isinstance(module, nn.Conv2d) and module.groups > 1 for module in network.modules())
        use_cpu_kernels = has_depthwise and context.device.type == "cpu" and not context.compiled
        self._kernel_mode = FastCpuConvolutions() if use_cpu_kernels else nullcontext()

        @cache
        def get_forward(group_count: int) -> Callable[..., Tensor]:
            forward = build_group_forward(network, group_count, joint_norm=sampler.recipe.joint_norm)
            return torch.compile(forward, dynamic=False) if context.compiled else forward

        self._get_forward = get_forward

    def __call__(self, layout: BatchLayout) -> None:
        batch = create_batch(self.images, self.rows, layout, use_mixup=self.recipe.max_mixup > 0)
        forward = self._get_forward(len(layout))
        with autocast(self.context.device, self.dtype), self._kernel_mode, self.forward_mode:
            logits = forward(*batch.groups).float()
        losses = self.loss(logits, batch)
        (losses * batch.weights**CORRECTION_EXPONENT).mean().backward()
        self.context.processes.average_gradients(self.optimizer.parameters)
        self.optimizer.step()
        self._record_metrics(logits.detach(), losses.detach(), batch)

    def _record_metrics(self, logits: Tensor, losses: Tensor, batch: Batch) -> None:
        is_correct = (logits.argmax(dim=1) == batch.labels).float()
        self.totals += (torch.stack([losses, is_correct, torch.ones_like(losses)]) * batch.weights).sum(dim=1)
        if self.importance:
            self.importance.record_errors(batch.dataset_indices, logits, batch.labels)
