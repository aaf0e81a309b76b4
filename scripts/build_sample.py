"""Build the embedded sample: python scripts/build_sample.py FASHION_MNIST_IDX_DIRECTORY"""

import sys
from pathlib import Path

import numpy as np

from toolkit.data.idx import read_idx, write_idx
from toolkit.data.named_datasets import FASHION_MNIST_CLASSES
from toolkit.data.sources import SAMPLE_DIRECTORY

IMAGES_PER_CLASS = {"train": 600, "t10k": 200}


def build_sample(source_directory: Path, output_directory: Path) -> None:
    for split, count in IMAGES_PER_CLASS.items():
        images_name = f"{split}-images-idx3-ubyte.gz"
        labels_name = f"{split}-labels-idx1-ubyte.gz"
        labels = read_idx(source_directory / labels_name)
        indices_by_class = [np.flatnonzero(labels == label)[:count] for label in range(len(FASHION_MNIST_CLASSES))]
        indices = np.sort(np.concatenate(indices_by_class))
        for name in (images_name, labels_name):
            write_idx(output_directory / name, read_idx(source_directory / name)[indices])
    (output_directory / "classes.txt").write_text(
        "\n".join(FASHION_MNIST_CLASSES) + "\n", encoding="utf-8", newline="\n"
    )


if __name__ == "__main__":
    build_sample(Path(sys.argv[1]), SAMPLE_DIRECTORY)
