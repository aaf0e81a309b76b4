"""Running a network over images during training: batches that suit the device, and one read-back per call."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.data.decode import map_in_parallel
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.metrics import compute_accuracy
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape, Size
from toolkit.training.batch_norm_folding import FoldedBatchNorm
from toolkit.training.cpu_convolutions import FastCpuConvolutions
from toolkit.training.devices import autocast, configure_cudnn, fits_on_device, upload_array
from toolkit.training.options import ExecutionContext

CPU_BATCH_IMAGES = 32  # enough to amortize the Python overhead of a forward pass
MAX_CPU_BATCH_PIXELS = 32 * 224 * 224
GPU_BYTES_PER_BATCH_PIXEL = 2000  # of the device's total memory
MAX_GPU_BATCH_PIXELS = 1 << 23

# The positions of some images in an image set, and those images as uint8 [count, channels, height, width].
PreparedBatch = tuple[np.ndarray, Tensor]


class Evaluator:
    """The processes of `context` each take a shard of the images, and all get the whole result."""

    def __init__(self, network: nn.Module, preparation: PreprocessingConfig, context: ExecutionContext) -> None:
        self.network = network
        self.preparation = preparation
        self.device = context.device
        self.processes = context.processes
        self._cached_batches: dict[tuple[ImageSet, Size], list[PreparedBatch]] = {}

    def cache_batches(self, images: ImageSet, size: Size) -> None:
        """Keep `images` on the device at `size` for all later calls, if they fit."""
        if (images, size) in self._cached_batches:
            return
        shapes = images.store.group_by_shape(images.indices, self.preparation, size)
        pixel_count = sum(height * width * len(members) for (height, width), members in shapes.items())
        if fits_on_device(self.preparation.channels * pixel_count, self.device):
            self._cached_batches[images, size] = list(self._prepare_batches(images, size))

    def measure_accuracy(self, images: ImageSet, size: Size, dtype: torch.dtype = torch.float32) -> float:
        """Top-1 accuracy, or balanced accuracy on unbalanced data."""
        return compute_accuracy(self.predict(images, size, dtype), images.labels, balanced=images.is_unbalanced)

    def predict(self, images: ImageSet, size: Size, dtype: torch.dtype = torch.float32) -> np.ndarray:
        """Each image's class index."""
        return self.compute_outputs(images, size, lambda logits: logits.argmax(dim=1), dtype)

    def compute_logits(self, images: ImageSet, size: Size) -> np.ndarray:
        return self.compute_outputs(images, size, Tensor.float, torch.float32)

    @torch.no_grad()
    def compute_outputs(
        self, images: ImageSet, size: Size, reduce_output: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> np.ndarray:
        """A row per image, in order: `reduce_output` of the network's output for its batch, computed in `dtype`."""
        self.network.eval()
        positions, outputs = [], []
        kernel_mode = FastCpuConvolutions() if self.device.type == "cpu" else nullcontext()
        folding = FoldedBatchNorm()
        batches = self._cached_batches.get((images, size)) or self._prepare_batches(images, size)
        with configure_cudnn(self.device, benchmark=False), autocast(self.device, dtype), kernel_mode:
            for batch_positions, batch in batches:
                positions.append(batch_positions)
                outputs.append(reduce_output(folding.run(self.network, batch / 255)))
        shard = [(np.concatenate(positions), torch.cat(outputs).cpu().numpy())] if outputs else []
        all_positions, all_outputs = zip(
            *(part for parts in self.processes.all_gather(shard) for part in parts), strict=True
        )
        return np.concatenate(all_outputs)[np.argsort(np.concatenate(all_positions))]

    def _prepare_batches(self, images: ImageSet, size: Size) -> Iterator[PreparedBatch]:
        """Resize this process's shard on the host, as serving does, and join the parts into the device's batches."""
        shard = np.arange(len(images))[self.processes.rank :: self.processes.size]
        parts = [
            (shard[part], shape)
            for part, shape in images.store.iterate_batch_positions(images.indices[shard], self.preparation, size)
        ]

        def load_part(part: tuple[np.ndarray, Shape]) -> np.ndarray:
            return images.store.load_batch(images.indices[part[0]], self.preparation, size, part[1])

        loaded_parts = map_in_parallel(load_part, parts, 1) if self.device.type == "cuda" else map(load_part, parts)
        pending: list[tuple[np.ndarray, np.ndarray]] = []
        pixel_count = 0
        for index, ((positions, shape), pixels) in enumerate(zip(parts, loaded_parts, strict=True)):
            pending.append((positions, pixels))
            pixel_count += pixels[:, 0].size
            is_last_of_shape = index + 1 == len(parts) or parts[index + 1][1] != shape
            if is_last_of_shape or pixel_count >= self._get_batch_pixels(shape):
                batch_positions, batch = map(np.concatenate, zip(*pending, strict=True))
                yield batch_positions, upload_array(batch, self.device)
                pending, pixel_count = [], 0

    def _get_batch_pixels(self, shape: Shape) -> int:
        """The pixel count at which a batch of images of `shape` is complete."""
        if self.device.type != "cuda":
            return min(MAX_CPU_BATCH_PIXELS, CPU_BATCH_IMAGES * shape[0] * shape[1])
        total_memory = torch.cuda.get_device_properties(self.device).total_memory
        return min(MAX_GPU_BATCH_PIXELS, total_memory // GPU_BYTES_PER_BATCH_PIXEL)
