"""Named data sets, downloaded and checksummed once by torchvision, then cached as NumPy arrays."""

import shutil
import socket
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from toolkit import files
from toolkit.data.dataset import TEST, TRAIN, Dataset
from toolkit.data.store import ImageStore
from toolkit.errors import DataUnavailableError, summarize_error
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.machine import get_cache_directory

FASHION_MNIST_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
IDX_ARCHIVE_PATTERN = "*-ubyte.gz"
PRIVATE_DIRECTORY = "onnx-cnn-toolkit-datasets"  # the cache's root may hold the user's own mnist.npz or downloads/
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class NamedDataset:
    loader_name: str  # in torchvision.datasets
    classes: tuple[str, ...]
    archive_pattern: str
    subdirectory: str


NAMED_DATASETS = {
    "mnist": NamedDataset("MNIST", tuple("0123456789"), IDX_ARCHIVE_PATTERN, "MNIST/raw"),
    "fashion-mnist": NamedDataset("FashionMNIST", FASHION_MNIST_CLASSES, IDX_ARCHIVE_PATTERN, "FashionMNIST/raw"),
    "cifar10": NamedDataset("CIFAR10", CIFAR10_CLASSES, "cifar-10-python.tar.gz", ""),
}


def allows_horizontal_flip(dataset: Dataset) -> bool:
    """Return whether the classes of `dataset` are known to be invariant to horizontal flips, unlike digits and text."""
    return set(dataset.classes) in (set(FASHION_MNIST_CLASSES), set(CIFAR10_CLASSES))


def read_named_dataset(name: str, progress: ProgressCallback, *, download: bool) -> Dataset:
    path = get_cache_directory() / PRIVATE_DIRECTORY / f"{name}.npz"
    legacy_path = get_cache_directory() / path.name  # where earlier releases stored it
    dataset = _read_cached_dataset(name, path) or _read_cached_dataset(name, legacy_path)
    if dataset is None and download:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (dataset := _read_cached_dataset(name, path)) is None:
                progress(LogMessage(f"Fetching {name} into {path.parent}"))
                _download_dataset(name, path)
                dataset = _read_cached_dataset(name, path)
    if dataset is None:
        raise DataUnavailableError(f"{name} is not in {get_cache_directory()}. Download it with --dataset {name}.")
    return dataset


def _read_cached_dataset(name: str, path: Path) -> Dataset | None:
    try:
        with path.open("rb") as stream, np.load(stream) as arrays:
            store = ImageStore.from_array(arrays["images"])
            return Dataset(
                name,
                name,
                NAMED_DATASETS[name].classes,
                store,
                arrays["labels"],
                arrays["given"],
                layout="as published",
            )
    except MemoryError:
        raise
    except Exception:  # missing, damaged or another program's file
        return None


def _download_dataset(name: str, path: Path) -> None:
    import torchvision

    spec = NAMED_DATASETS[name]
    download_root = path.parent / "downloads"
    # torchvision overwrites files in `download_root`, so it gets copies of the user's archives.
    supplied_directory = get_cache_directory() / "downloads" / spec.subdirectory
    (download_root / spec.subdirectory).mkdir(parents=True, exist_ok=True)
    for archive in supplied_directory.glob(spec.archive_pattern):
        shutil.copyfile(archive, download_root / spec.subdirectory / archive.name)
    for extracted_path in (download_root / spec.subdirectory).glob("*-ubyte"):
        extracted_path.unlink()  # torchvision verifies only the archives, so force their extraction
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        with redirect_stdout(sys.stderr):
            loader = getattr(torchvision.datasets, spec.loader_name)
            split_datasets = [loader(str(download_root), train=is_train, download=True) for is_train in (True, False)]
    except Exception as error:
        raise DataUnavailableError(
            f"Could not download {name} ({summarize_error(error, 100).rstrip(':')}).\n"
            f"Put {spec.archive_pattern} in {supplied_directory} manually and retry, or pass a path as --dataset."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    images = np.concatenate([np.asarray(split_dataset.data) for split_dataset in split_datasets])
    with files.open_atomic_writer(path) as stream:
        np.savez(
            stream,
            images=images[:, None] if images.ndim == 3 else np.ascontiguousarray(images.transpose(0, 3, 1, 2)),
            labels=np.concatenate([np.asarray(split_dataset.targets) for split_dataset in split_datasets]),
            given=np.repeat(
                np.array([TRAIN, TEST], np.uint8), [len(split_dataset) for split_dataset in split_datasets]
            ),
        )
