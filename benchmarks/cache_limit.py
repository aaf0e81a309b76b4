"""Time, memory and cache size of `train` on ten times a photo data set, with and without a low TOOLKIT_CACHE_LIMIT.

--dataset has class directories, which may be in split directories. Each copy of a photo is another random crop of it.
--part selects the rows: the data set itself, and the enlarged one cached whole or within --limit-gb.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
from common import parse_arguments, report_results, run_process
from PIL import Image

from toolkit.files import compute_file_sha256

MIN_CROP_FRACTION = 0.85
args = parse_arguments(
    __doc__, dataset=..., copies=10, limit_gb=0.25, arch="thin", input_size=64, epochs=2, part="usual,whole,limited"
)


def write_enlarged_dataset(directory):
    rng = np.random.default_rng(0)
    for path in sorted(Path(args.dataset).rglob("*.jpg")):
        (output_directory := directory / path.parent.relative_to(args.dataset)).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            for copy_index in range(args.copies):
                crop_size = np.multiply(image.size, rng.uniform(MIN_CROP_FRACTION, 1)).astype(int)
                corner = rng.integers(0, image.size - crop_size + 1)
                crop = image.crop(np.concatenate([corner, corner + crop_size]).tolist())
                crop.save(output_directory / f"{path.stem}_{copy_index}.jpg", quality=90)


def measure_training(name, dataset, limit_gb):
    """Fill an empty cache with `data`, and then train."""
    cache_directory = args.work / "cache"
    environment = os.environ | {"TOOLKIT_CACHE": str(cache_directory), "TOOLKIT_CACHE_LIMIT": str(limit_gb)}
    toolkit_command = (sys.executable, "-m", "toolkit")
    options = ("--arch", args.arch, "--input-size", args.input_size, "--epochs", args.epochs, "--device", "cpu")
    for directory in (cache_directory, args.work / name):
        shutil.rmtree(directory, ignore_errors=True)
    decoding = run_process(*toolkit_command, "data", dataset, "--json", "-", env=environment)
    training = run_process(*toolkit_command, "train", "--dataset", dataset, "--name", name, *options, env=environment)
    row = {
        "what": name,
        "images": json.loads(decoding.stdout)["images"],
        "limit GB": limit_gb,
        "cache MB": sum(path.stat().st_size for path in cache_directory.rglob("*.bin")) / 1e6,
        "data s": decoding.seconds,
        "data peak MB": decoding.peak_mb,
        "train s": training.seconds,
        "train peak MB": training.peak_mb,
        "weights": compute_file_sha256(args.work / name / "weights.safetensors")[:8],
    }
    shutil.rmtree(cache_directory)
    return row


enlarged_dataset = args.work / f"{Path(args.dataset).name}-x{args.copies}"
if not enlarged_dataset.exists():
    write_enlarged_dataset(partial_directory := enlarged_dataset.with_suffix(".partial"))
    partial_directory.rename(enlarged_dataset)
settings = {"usual": (args.dataset, 20), "whole": (enlarged_dataset, 20), "limited": (enlarged_dataset, args.limit_gb)}
rows = [measure_training(name, *settings[name]) for name in args.part.split(",") if name]
report_results(args, "cache-limit", rows, arch=args.arch, input_size=args.input_size, epochs=args.epochs)
