"""The cost of a library's network, measured with random weights, so that nothing is downloaded to decide on it."""

import time

import torch

from toolkit.models.loading import build_module, get_pretrained_info
from toolkit.records.sizes import Size, compute_area
from toolkit.training.devices import autocast, get_compute_dtype

CPU_BATCH_SIZE = 4
GPU_BATCH_SIZE = 64


@torch.no_grad()
def measure_forward_seconds(arch: str, size: Size, device: torch.device) -> float:
    """Seconds per image at `size`, scaled by area from the network's default shape, which may be its only one."""
    shape = get_pretrained_info(arch).training_shape or (224, 224)
    network = build_module(arch, "random", 2).eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.zeros(GPU_BATCH_SIZE if device.type == "cuda" else CPU_BATCH_SIZE, 3, *shape, device=device)
    with autocast(device, get_compute_dtype(device, mixed_precision=True)):
        for _ in range(2):  # the first call chooses kernels
            start_time = time.perf_counter()
            network(images).cpu()  # waits for the device
    return (time.perf_counter() - start_time) / len(images) * compute_area(size) / compute_area(shape)
