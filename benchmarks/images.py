"""Time and memory to load a large directory of small JPEGs, and to run `predict` on one image and on many photos."""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import ensure_trained_run, parse_arguments, report_results, run_process, run_toolkit
from PIL import Image

BASELINE_SOURCE = """
import pathlib, sys, numpy, toolkit, onnxruntime
from PIL import Image, ImageOps
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for path in sorted(pathlib.Path(sys.argv[2]).rglob("*.jpg")):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB").resize((96, 72), Image.Resampling.BILINEAR)
    tensor = numpy.asarray(image, numpy.float32).transpose(2, 0, 1)[None] / 255
    print(path, session.run(None, {"image": tensor})[0].argmax())
"""
LOAD_DATASET_SOURCE = "import sys; from toolkit.data.sources import open_dataset; open_dataset(sys.argv[1])"
DISTINCT_PHOTO_COUNT = 12
args = parse_arguments(__doc__, folder=..., photos=1000)


def write_photo_dataset(directory, photo_count):
    """Write two classes of synthetic, detailed 4000x3000 JPEGs. Those after DISTINCT_PHOTO_COUNT are hard links."""
    rng = np.random.default_rng(0)
    for index in range(photo_count):
        path = directory / "ab"[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= DISTINCT_PHOTO_COUNT:
            os.link(path.with_stem(str(index % DISTINCT_PHOTO_COUNT)), path)
            continue
        layers = (Image.fromarray(rng.integers(0, 256, (3 * scale, 4 * scale, 3), np.uint8)) for scale in (4, 60, 500))
        coarse, medium, fine = (layer.resize((4000, 3000), Image.Resampling.BILINEAR) for layer in layers)
        Image.blend(Image.blend(coarse, medium, 0.3), fine, 0.15).save(path, quality=90)
    return directory


def create_row(label, process):
    return {"what": label, "seconds": process.seconds, "peak MB": process.peak_mb}


rows = []
with tempfile.TemporaryDirectory() as temporary_directory:
    empty_cache_environment = os.environ | {"TOOLKIT_CACHE": temporary_directory}
    for label in ("first load", "later load"):
        process = run_process(sys.executable, "-c", LOAD_DATASET_SOURCE, args.folder, env=empty_cache_environment)
        rows.append(create_row(label, process))

    small_dataset, large_dataset = (
        write_photo_dataset(Path(temporary_directory, str(count)), count) for count in (args.photos // 10, args.photos)
    )
    run = ensure_trained_run("photos", "--arch", "residual25", "--dataset", small_dataset, "--epochs", 3, export=True)
    model_path = shutil.copy(run.get_export_path("fp32"), temporary_directory)
    for label, directory in (("small image", Path(args.folder)), ("photo", small_dataset)):
        image_path = next(directory.rglob("*.jpg"))
        durations = [run_toolkit("predict", image_path, "--model", model_path).seconds for _ in range(7)]
        rows.append({"what": f"predict, one {label}", "seconds": statistics.median(durations)})
    for directory in (small_dataset, large_dataset):
        process = run_toolkit("predict", directory, "--model", model_path)
        rows.append(create_row(f"predict, {directory.name} photos", process))
    process = run_process(sys.executable, "-c", BASELINE_SOURCE, model_path, large_dataset)
    rows.append(create_row(f"plain loop, {large_dataset.name} photos", process))
    photo_mb = statistics.mean(path.stat().st_size for path in small_dataset.rglob("*.jpg")) / 1e6
    report_results(args, "images", rows, photo_mb=photo_mb)
