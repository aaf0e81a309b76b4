"""The time from an image to its class: `Classifier` against an OpenCV script, on one thread. It needs OpenCV.

The model is MobileNetV4-Small in int8 at size 136, trained on --dataset. --photos is a directory of JPEGs. Each
"enlarged" input is one of them resized. Each "detailed" input is a mosaic of them at their own scale, which makes a
larger file. --parts selects from latency, answers, overhead and cores.
"""

import statistics
import sys
import tempfile
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import cv2
import numpy as np
import psutil
from common import ensure_trained_run, measure_interleaved_latencies, parse_arguments, report_results, run_process

import toolkit
from toolkit.runtime.session import open_session

SIZE = 136
DISTINCT_INPUT_COUNT = 4
INTERPOLATIONS = {"INTER_AREA": cv2.INTER_AREA, "INTER_LINEAR": cv2.INTER_LINEAR}
args = parse_arguments(__doc__, dataset=..., photos=..., parts="latency,answers,overhead,cores", photo_count=3000)
cv2.setNumThreads(1)
run = ensure_trained_run("serving", "--dataset", args.dataset, "--input-size", SIZE, "--epochs", 2)
if "int8" not in run.list_exported_precisions():
    toolkit.export(run, precision="int8")
model_path = run.get_export_path("int8")
classifier = toolkit.Classifier(model_path, provider="cpu", threads=1, array_channel_order="bgr")
session = open_session(model_path, threads=1)
input_shape = classifier.model.preparation.get_typical_shape(SIZE)
photo_paths = sorted(Path(args.photos).rglob("*.jpg"))


def create_opencv_tensor(image, interpolation):
    if isinstance(image, bytes):
        image = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR)
    resized = cv2.cvtColor(cv2.resize(image, input_shape[::-1], interpolation=interpolation), cv2.COLOR_BGR2RGB)
    return resized.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255


def run_model(tensor):
    return session.run(None, {classifier.model.input: tensor})[0]


def classify_with_opencv(image, interpolation):
    return int(run_model(create_opencv_tensor(image, interpolation)).argmax())


def create_enlarged_frame(path, shape):
    return cv2.resize(cv2.imread(str(path)), shape[::-1], interpolation=cv2.INTER_CUBIC)


def create_detailed_frame(path, shape, tile_side=256):
    frame = np.zeros((shape[0] + tile_side, shape[1] + tile_side, 3), np.uint8)
    paths = islice(cycle(photo_paths), photo_paths.index(path), None)
    for top, left in product(range(0, shape[0], tile_side), range(0, shape[1], tile_side)):
        tile = cv2.imread(str(next(paths)))[:tile_side, :tile_side]
        frame[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return frame[: shape[0], : shape[1]].copy()


def encode_jpeg(frame):
    return cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def measure_latency(label, images):
    calls = {
        name: (partial(classify_with_opencv, interpolation=interpolation), images)
        for name, interpolation in INTERPOLATIONS.items()
    }
    calls["Classifier"] = classifier.predict, images
    calls["model"] = run_model, [create_opencv_tensor(images[0], cv2.INTER_AREA)]
    latencies = measure_interleaved_latencies(calls, seconds=0.5)
    return {
        "input": label,
        "kB": round(statistics.mean(memoryview(image).nbytes for image in images) / 1e3),
        **{f"{name} ms": milliseconds for name, milliseconds in latencies.items()},
        **{f"speedup over {name}": latencies[name] / latencies["Classifier"] for name in INTERPOLATIONS},
    }


def measure_latencies():
    shapes = {"500x375": (375, 500), "1080p": (1080, 1920), "12-megapixel": (3000, 4000)}
    for kind, create_frame in {"enlarged": create_enlarged_frame, "detailed": create_detailed_frame}.items():
        for name, shape in shapes.items():
            frames = [create_frame(path, shape) for path in photo_paths[:DISTINCT_INPUT_COUNT]]
            yield measure_latency(f"{name} JPEG, {kind}", list(map(encode_jpeg, frames)))
            if (kind, name) == ("detailed", "1080p"):
                yield measure_latency("1080p array", frames)


def count_changed_answers():
    """Compare the answers on the test photos, enlarged to 500x375, with `Classifier`'s on the same JPEGs."""
    paths = sorted(Path(args.dataset, "test").rglob("*.jpg"))
    labels = np.array([classifier.classes.index(path.parent.name) for path in paths])
    images = [encode_jpeg(create_enlarged_frame(path, (375, 500))) for path in paths]
    arrays = (cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR) for image in images)
    answers = {
        "Classifier": [prediction.index for prediction in classifier.predict(images)],
        "Classifier on arrays": [prediction.index for prediction in classifier.predict(arrays)],
        **{name: [classify_with_opencv(image, flag) for image in images] for name, flag in INTERPOLATIONS.items()},
    }
    for name, indices in answers.items():
        changed_count = np.count_nonzero(np.not_equal(indices, answers["Classifier"]))
        yield {
            "pipeline": name,
            "images": len(paths),
            "changed answers": int(changed_count),
            "top-1": float(np.mean(labels == indices)),
        }


def measure_overhead():
    """Time a call on a 28x28 array, with a small network, beside that model's session alone."""
    small_run = ensure_trained_run("serving-small", "--arch", "spp", "--limit", 500, "--epochs", 1)
    if "fp32" not in small_run.list_exported_precisions():
        toolkit.export(small_run, precision="fp32")
    path = small_run.get_export_path("fp32")
    small_classifier = toolkit.Classifier(path, provider="cpu", threads=1, input_size=28)
    small_session = open_session(path, threads=1)
    array = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
    feed = {small_classifier.model.input: array[None, None] / np.float32(255)}
    calls = {"Classifier": (small_classifier.predict, [array]), "model": (partial(small_session.run, None), [feed])}
    microseconds = {name: 1e3 * value for name, value in measure_interleaved_latencies(calls).items()}
    yield {
        **{f"{name} us": value for name, value in microseconds.items()},
        "overhead us": microseconds["Classifier"] - microseconds["model"],
    }


def measure_core_scaling():
    """Time the whole `toolkit predict` process on photos of 500x375, on one core and on two. Not on macOS."""
    process = psutil.Process()
    cores = process.cpu_affinity()
    durations = {1: [], 2: []}
    with tempfile.TemporaryDirectory() as directory:
        images = [encode_jpeg(create_enlarged_frame(path, (375, 500))) for path in photo_paths[:100]]
        for index, image in enumerate(islice(cycle(images), args.photo_count)):
            Path(directory, f"{index}.jpg").write_bytes(image)
        command = sys.executable, "-m", "toolkit", "predict", directory, "--model", model_path, "--provider", "cpu"
        for core_count in (1, 2, 2, 1):
            process.cpu_affinity(cores[:core_count])
            durations[core_count].append(run_process(*command).seconds)
    process.cpu_affinity(cores)
    one_core, two_cores = map(statistics.mean, durations.values())
    yield {
        "photos": args.photo_count,
        "one core s": one_core,
        "two cores s": two_cores,
        "speedup": one_core / two_cores,
    }


PARTS = {
    "latency": measure_latencies,
    "answers": count_changed_answers,
    "overhead": measure_overhead,
    "cores": measure_core_scaling,
}
for part in args.parts.split(","):
    report_results(args, f"serving-{part}", list(PARTS[part]()))
