"""The baseline for training throughput: an eager PyTorch loop with the standard optimizations.

It has a DataLoader with a worker per core and pinned memory, bf16, channels-last, cuDNN autotuning and a fused
optimizer. Its sampler is infinite, so the workers never restart, and it never copies the loss to the host.
"""

import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

from toolkit.data.dataset import Dataset
from toolkit.data.decode import convert_to_pil_image
from toolkit.models.sources import build_network
from toolkit.records.machine import count_usable_cores
from toolkit.records.runs import RunRecord
from toolkit.training.devices import autocast, get_compute_dtype


class AugmentedImages(torch.utils.data.Dataset):
    """Photos are decoded from their files, and small images are held in memory."""

    def __init__(self, dataset: Dataset, indices, size):
        self.labels = dataset.labels[indices].tolist()
        if dataset.is_photos:
            self.images = [dataset.images.paths[index] for index in indices]
            crop = transforms.RandomResizedCrop(size, (0.7, 1))
        else:
            self.images = [convert_to_pil_image(dataset.images.get_image(index, None)) for index in indices]
            crop = transforms.RandomCrop(size, 2, pad_if_needed=True)
        self.transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.PILToTensor()])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        return self.transform(Image.open(image).convert("RGB") if isinstance(image, str) else image), self.labels[index]


def iterate_tuned_loop(dataset, indices, record: RunRecord, device):
    """Yields after each step of `record`'s network, at its main size and batch size."""
    images = AugmentedImages(dataset, indices, record.main_size)
    is_cuda = device.type == "cuda"
    loader = DataLoader(
        images,
        record.recipe.batch_size,
        sampler=RandomSampler(images, replacement=True, num_samples=1 << 40),
        num_workers=count_usable_cores() - 1 if is_cuda else 0,
        multiprocessing_context="fork" if is_cuda else None,
        pin_memory=is_cuda,
    )
    network = build_network(record.network).to(device, memory_format=torch.channels_last).train()
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout) and not record.recipe.dropout:
            module.p = 0.0
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        for pixels, labels in loader:
            inputs = (pixels.to(device, non_blocking=True) / 255).contiguous(memory_format=torch.channels_last)
            with autocast(device, get_compute_dtype(device, mixed_precision=True)):
                loss = torch.nn.functional.cross_entropy(network(inputs), labels.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield
