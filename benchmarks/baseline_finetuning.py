"""The baseline of photos.py: a conventional loop that fine-tunes a timm network at size 224.

It uses random resized crops and flips, AdamW with warm-up and cosine decay, label smoothing, batch norm in training
mode, and class-balanced sampling on unbalanced data. It keeps the epoch with the best validation accuracy.
It reads its configuration as JSON from standard input, and prints its accuracies as JSON.
"""

import json
import sys

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision import transforms

BATCH_SIZE = 32


class PhotoDataset(torch.utils.data.Dataset):
    def __init__(self, samples, *image_transforms):
        self.samples = samples
        self.labels = np.array([label for _, label in samples])
        self.transform = transforms.Compose([*image_transforms, transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label


@torch.no_grad()
def measure_accuracy(split, size):
    resize = transforms.Resize(round(size / pretrained_config["crop_pct"]))
    dataset = PhotoDataset(config[split], resize, transforms.CenterCrop(size))
    network.eval()
    batches = (images.contiguous(memory_format=torch.channels_last) for images, _ in DataLoader(dataset, BATCH_SIZE))
    is_correct = torch.cat([network(images).argmax(dim=1) for images in batches]).numpy() == dataset.labels
    recalls = [is_correct[dataset.labels == label].mean() for label in np.unique(dataset.labels)]
    return float(np.mean(recalls) if config["balanced"] else is_correct.mean())


config = json.load(sys.stdin)
torch.manual_seed(0)
class_count = 1 + max(label for _, label in config["train"])
network = timm.create_model(config["arch"], pretrained=True)
# With `num_classes=`, a MobileNet's new classifier gets far too large initial weights, and ends less accurate.
network.reset_classifier(class_count)
network.to(memory_format=torch.channels_last)
pretrained_config = network.pretrained_cfg
normalize = transforms.Normalize(pretrained_config["mean"], pretrained_config["std"])

train_dataset = PhotoDataset(
    config["train"], transforms.RandomResizedCrop(224, (0.35, 1)), transforms.RandomHorizontalFlip()
)
sampler = None
if config["balanced"]:
    sample_weights = 1 / np.bincount(train_dataset.labels)[train_dataset.labels]
    sampler = WeightedRandomSampler(sample_weights, len(train_dataset))
loader = DataLoader(train_dataset, BATCH_SIZE, shuffle=sampler is None, sampler=sampler, drop_last=True)
optimizer = torch.optim.AdamW(network.parameters(), config["lr"], weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], config["epochs"] * len(loader), pct_start=0.1)

best_accuracy = -1.0
best_state = {}
for _ in range(config["epochs"]):
    network.train()
    for images, labels in loader:
        logits = network(images.contiguous(memory_format=torch.channels_last))
        torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    validation_accuracy = measure_accuracy("validation", 224)
    if validation_accuracy >= best_accuracy:
        best_accuracy = validation_accuracy
        best_state = {name: value.clone() for name, value in network.state_dict().items()}
network.load_state_dict(best_state)
test_accuracies = {size: measure_accuracy("test", size) for size in config["sizes"]}
print(json.dumps({"validation": best_accuracy, **test_accuracies}))
