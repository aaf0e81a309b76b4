"""Wall time and peak memory of whole processes, on synthetic data.

--part commands runs every command and Python entry point on a small and a large directory of photos.
--part scale runs train, export and bench at 1x and 10x the image count, the class count and the input size.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import parse_arguments, report_results, run_process, run_toolkit
from PIL import Image

from toolkit.data.idx import write_idx

# Class count, images per class and (width, height) shapes: a few camera photos, and many web photos.
DATASETS = {"small": (3, 30, ((4000, 3000), (3000, 4000))), "large": (100, 30, ((500, 375), (333, 500), (400, 400)))}
SMALL_SHAPES = ((48, 64), (64, 48), (60, 60))
args = parse_arguments(__doc__, part="commands,scale", epochs=2)
args.results = args.results.resolve()
rng = np.random.default_rng(0)


def write_image_dataset(directory, class_count, images_per_class, shapes=SMALL_SHAPES):
    for label in range(class_count):
        (directory / f"c{label}").mkdir(parents=True)
        pattern = rng.integers(0, 200, (4, 4, 3))
        for index in range(images_per_class):
            image = Image.fromarray((pattern + rng.integers(0, 56, pattern.shape)).astype(np.uint8))
            width, height = shapes[index % len(shapes)]
            noise = Image.fromarray(rng.integers(0, 256, (height // 8, width // 8, 3), np.uint8))
            layers = (layer.resize((width, height), Image.Resampling.BILINEAR) for layer in (image, noise))
            Image.blend(*layers, 0.15).save(directory / f"c{label}/{index}.jpg")
    return directory


def write_idx_dataset(directory, train_count):
    directory.mkdir()
    for split, image_count in (("train", train_count), ("t10k", train_count // 6)):
        labels = np.arange(image_count) % 10
        pixels = rng.integers(0, 128, (image_count, 28, 28), np.uint8)
        pixels[np.arange(image_count), 2 * labels] = 255
        write_idx(directory / f"{split}-images-idx3-ubyte", pixels)
        write_idx(directory / f"{split}-labels-idx1-ubyte", labels)
    return directory


def measure_entry_points(name):
    """Yield (label, ProcessResult) for each command and Python function, on the data set directory `name`."""
    for command in (
        f"data {name}",
        f"train --dataset {name} --epochs {args.epochs} --name {name}",
        f"export {name}",
        f"bench {name} --json {name}.json",
        f"predict {name} --model {name}",
        f"mistakes {name}",
        f"compare {name}.json {name}.json",
        f"tune {name} --minutes 1",
        f"report {name}",
        f"crossval --dataset {name} --folds 2 --epochs 1",
        "runs",
        "doctor",
    ):
        yield command.split()[0], run_toolkit(*command.split(), exit_codes=(0, 1))
    for call in (
        f"train(dataset='{name}', epochs={args.epochs})",
        f"export('{name}')",
        f"benchmark('{name}')",
        f"Classifier('{name}').predict('{name}')",
        f"mistakes('{name}')",
        f"compare('{name}.json', '{name}.json')",
        f"tune('{name}', minutes=1)",
        f"report('{name}')",
        f"load_model('{name}')",
        f"export_model(toolkit.load_model('{name}'), 'out.onnx', 224)",
    ):
        yield f"toolkit.{call.partition('(')[0]}", run_process(sys.executable, "-c", f"import toolkit; toolkit.{call}")


def measure_scaling(factor):
    """Yield (label, ProcessResult) for train, export and bench, with each dimension in turn multiplied by `factor`."""

    def measure_pipeline(dimension, dataset, *train_options, size_options=()):
        name = f"{dimension}{factor}"
        train_command = "train", "--arch", "spp", "--epochs", 1, "--dataset", dataset, "--name", name
        yield f"{dimension}: train", run_toolkit(*train_command, *train_options, *size_options)
        yield f"{dimension}: export", run_toolkit("export", name)
        yield f"{dimension}: bench", run_toolkit("bench", name, "--seconds", 0.2, *size_options)

    yield from measure_pipeline("images", write_idx_dataset(Path(f"idx{factor}"), 60_000 * factor), "--input-size", 28)
    yield from measure_pipeline("classes", write_image_dataset(Path(f"images{factor}"), 100 * factor, 12))
    size_options = "--input-size", 56 * factor
    yield from measure_pipeline("size", "sample", "--limit", 200, "--batch-size", 16, size_options=size_options)


def build_rows(measurements_by_column):
    rows = {}
    for column, measurements in measurements_by_column.items():
        for label, process in measurements:
            row = rows.setdefault(label, {"what": label})
            row[f"{column} s"] = process.seconds
            row[f"{column} MB"] = process.peak_mb
    return list(rows.values())


with tempfile.TemporaryDirectory() as temporary_directory:
    os.chdir(temporary_directory)
    os.environ.update(TOOLKIT_RUNS="trained", TOOLKIT_CACHE="cache")
    if "commands" in args.part:
        for name, parameters in DATASETS.items():
            write_image_dataset(Path(name), *parameters)
        report_results(args, "commands", build_rows({name: measure_entry_points(name) for name in DATASETS}))
    if "scale" in args.part:
        report_results(args, "scale", build_rows({"usual": measure_scaling(1), "ten times": measure_scaling(10)}))
    os.chdir(args.results)
