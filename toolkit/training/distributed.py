"""The process group: the processes that torchrun started, and the collective operations between them."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.errors import ToolkitError

PROCESS_GROUP_TIMEOUT = timedelta(days=1)  # a process that has trained its folds waits for the others


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among those that train one model together."""

    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over the processes, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with those of rank 0."""
        if self.size > 1:
            for tensor in tensors:
                contiguous = tensor.contiguous()
                dist.broadcast(contiguous, 0)
                tensor.copy_(contiguous)

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """One all-reduce. A parameter that this rank's forward pass did not use contributes zeros."""
        if self.size == 1:
            return
        gradients = []
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        mean = self.all_reduce_sum(torch.cat([gradient.flatten() for gradient in gradients])).div_(self.size)
        for gradient, values in zip(gradients, mean.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(values.view_as(gradient))

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_rank_zero[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0 only. Every rank returns its result, or raises its ToolkitError."""
        try:
            result: Value | ToolkitError | None = function() if self.is_rank_zero else None
        except ToolkitError as error:
            result = error
        if isinstance(result := self.all_gather(result)[0], ToolkitError):
            raise result
        return cast(Value, result)


SINGLE_PROCESS_GROUP = ProcessGroup()


@contextmanager
def open_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun started, if it did."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield SINGLE_PROCESS_GROUP
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
        dist.barrier()
    except BaseException:
        # NCCL's shutdown waits for the other ranks, which are waiting for this one. Exiting makes torchrun stop them.
        if device.type != "cuda":
            _destroy_process_group()
        raise
    _destroy_process_group()


def _destroy_process_group() -> None:
    gc.collect()  # a model that still held the group would keep its threads alive into the interpreter's exit
    dist.destroy_process_group()
