"""The toolkit's files against stock ONNX Runtime and OpenVINO with NNCF: one thread, the same images, interleaved.

The peers get their best case, a graph with fixed shapes, and need the `peers` extra. An engine retains the accuracy
if it has 99% of fp32's on the test split. With --minutes, each network is also tuned, as a run or, with --bare 1, as a
standalone ONNX file. The tuned file has different weights, and is timed with the other engines.

With --published 1, nothing is trained: each --arch keeps its published ImageNet weights. --dataset is then a directory
of photos named CLASS_INDEX.jpg, which are divided into disjoint splits of the sizes in --split-sizes.
"""

import csv
import math
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import engines
import numpy as np
from common import ensure_trained_run, measure_interleaved_latencies, parse_arguments, report_results, run_toolkit
from timm.data import ImageNetInfo

from toolkit import files, load_model
from toolkit.benchmarking.target import create_labelled_target
from toolkit.data.sources import open_dataset
from toolkit.data.splits import sample_stratified
from toolkit.records.machine import count_usable_cores
from toolkit.records.networks import get_short_name
from toolkit.records.results import read_result
from toolkit.records.runs import Run, slugify
from toolkit.runtime.locate import open_model
from toolkit.runtime.model import Model

EVALUATION_BATCH_SIZE = 8
args = parse_arguments(
    __doc__,
    dataset="sample",
    arch="residual25,spp",
    epochs=8,
    sizes="",
    batches="1,32",
    minutes=0.0,
    bare=0,
    published=0,
    split_sizes="160,140,195",
    seconds=0.4,
    name="",
)
if args.published and args.minutes:
    raise SystemExit("--minutes tunes a trained run, so it cannot be combined with --published.")


@dataclass(frozen=True)
class ExportedNetwork:
    name: str
    fp32: Model
    int8: Model | None  # None if it failed the accuracy check
    run: Run | None  # None for published weights

    @classmethod
    def open(cls, arch, fp32_path: Path, int8_path: Path, run=None):
        int8 = open_model(int8_path) if int8_path.exists() else None
        return cls(get_short_name(arch), open_model(fp32_path), int8, run)

    @property
    def cache_directory(self):
        return self.fp32.path.parent / "peers"


def write_photo_table():
    """Write a label table for the photos of --published, and return its path."""
    imagenet = ImageNetInfo()
    photos = {}  # one for each class name: a table cannot have both "Cardigan" and "cardigan"
    for path in sorted(Path(args.dataset).glob("*.jpg")):
        class_name = imagenet.index_to_description(int(path.stem)).partition(",")[0]
        photos[class_name.casefold()] = path, class_name
    shuffled = random.Random(0).sample(list(photos.values()), len(photos))
    splits = np.repeat(["train", "val", "test"], list(map(int, args.split_sizes.split(","))))
    if len(photos) < len(splits):
        raise SystemExit(f"--split-sizes needs {len(splits)} photos, and {args.dataset} has {len(photos)}.")
    directory = args.work / slugify(f"{Path(args.dataset).name}-{args.split_sizes}")
    directory.mkdir(parents=True, exist_ok=True)
    table_path = directory / f"{Path(args.dataset).name}.csv"
    with table_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for (path, class_name), split in zip(shuffled, splits, strict=False):
            writer.writerow([Path(shutil.copy2(path, directory)).name, class_name, split])
    return table_path


def export_published_weights(arch):
    directory = args.work / f"{slugify(get_short_name(arch))}-{slugify(dataset_source.parent.name)}"
    fp32_path = directory / "model.onnx"
    if not fp32_path.exists():
        directory.mkdir(exist_ok=True)
        options = "--pretrained", "--dataset", dataset_source, "--precision", "fp32,int8", "-o", fp32_path
        print(run_toolkit("export", "--module", arch, *options, exit_codes=(0, 1)).stdout)
    return ExportedNetwork.open(arch, fp32_path, directory / "model.int8.onnx")


def train_and_export(arch):
    epoch_options = ("--epochs", args.epochs) if args.epochs else ()
    run_name = f"{slugify(get_short_name(arch))}-{slugify(dataset.name)}"
    run = ensure_trained_run(run_name, "--arch", arch, "--dataset", args.dataset, *epoch_options)
    if not run.list_exported_precisions():
        print(run_toolkit("export", run.name, "--precision", "fp32,int8", exit_codes=(0, 1)).stdout)
    return ExportedNetwork.open(arch, run.get_export_path("fp32"), run.get_export_path("int8"), run)


def load_batch(model: Model, indices, size):
    shape = model.preparation.get_typical_shape(size)
    return model.create_input_tensor(dataset.images.load_batch(indices, model.preparation, size, shape))


def create_engines(network: ExportedNetwork, size):
    """The engines that use `network`'s weights, by name. With --minutes, only the toolkit's fp32 and OpenVINO's."""
    fp32_model = network.fp32
    shape = fp32_model.preparation.get_typical_shape(size)
    cache_directory = network.cache_directory
    cache_directory.mkdir(exist_ok=True)
    train_indices = create_labelled_target(fp32_model, dataset, split="train").images.indices
    calibration_images = load_batch(fp32_model, sample_stratified(train_indices, dataset.labels, 300), size)
    if not (fixed_path := cache_directory / f"fixed-{size}.onnx").exists():
        engines.write_fixed_size_model(fp32_model.path, shape, fixed_path)
    by_name = {"ours fp32": engines.create_toolkit_engine(fp32_model, shape)}
    by_name |= engines.create_openvino_engines(fixed_path, calibration_images, cache_directory / f"nncf-{size}.xml")
    if args.minutes:
        return by_name
    if network.run and not engines.is_transformer(fixed_path):
        by_name["quantize_static defaults"] = engines.create_quantize_static_engine(
            fixed_path, calibration_images, cache_directory / f"stock-{size}.onnx"
        )
    if network.run and not dataset.is_photos:
        by_name["PyTorch eager"] = engines.create_torch_engine(load_model(network.run))
        by_name["fixed-size ONNX"] = engines.create_onnxruntime_engine(fixed_path)
    has_bf16 = "OpenVINO bf16" in by_name
    if has_bf16:
        by_name["ours bf16 on OpenVINO"] = engines.create_toolkit_engine(fp32_model, shape, "openvino", "bf16")
    if int8_model := network.int8:
        by_name["ours int8"] = engines.create_toolkit_engine(int8_model, shape)
        by_name["ours int8 on OpenVINO"] = engines.create_toolkit_engine(int8_model, shape, "openvino")
        if has_bf16:
            by_name["ours int8+bf16 on OpenVINO"] = engines.create_toolkit_engine(
                int8_model, shape, "openvino", "int8+bf16"
            )
    return by_name


def tune_run(run: Run):
    """The result of `tune`, cached in `run`'s directory."""
    cache_path = run.directory / "peers" / f"tune-{args.minutes:g}-{args.bare}.json"
    if not cache_path.exists():
        model_arguments = [run.name]
        if args.bare:
            model_path = shutil.copy(run.get_export_path("fp32"), args.work / f"{run.name}.onnx")
            model_arguments = [model_path, "--dataset", args.dataset]
        options = "--minutes", args.minutes, "--threads", 1, "--provider", "cpu", "--json", cache_path
        print(run_toolkit("tune", *model_arguments, *options, exit_codes=(0, 1)).stdout)
    return read_result(cache_path)


def predict_test_classes(network: ExportedNetwork, engine_name, engine, model: Model, size):
    """Top-1 predictions, cached beside `network`. The fp32 engines have equal predictions, and share one entry."""
    cache_key = "fp32" if engine_name.endswith(("fp32", "eager", "ONNX")) else engine_name
    checksum = files.compute_file_sha256((network.int8 if "ours int8" in cache_key else model).path)[:8]
    cache_path = network.cache_directory / f"{slugify(cache_key)}-{size}-{checksum}.npy"
    if not cache_path.exists():
        test_images = create_labelled_target(model, dataset).images
        run_inference = engine(EVALUATION_BATCH_SIZE, count_usable_cores())
        batch_count = math.ceil(len(test_images) / EVALUATION_BATCH_SIZE)
        batches = np.resize(test_images.indices, (batch_count, EVALUATION_BATCH_SIZE))
        logits = np.concatenate([run_inference(load_batch(model, indices, size)) for indices in batches])
        np.save(cache_path, model.get_predicted_classes(logits[: len(test_images)]))
    return np.load(cache_path)


def compare_engines(network: ExportedNetwork, size):
    """Yield a result row per batch size and engine."""
    entries = {name: (engine, network.fp32, size) for name, engine in create_engines(network, size).items()}
    if args.minutes:
        chosen = tune_run(network.run).chosen
        tuned_model = open_model(chosen.model)
        engine = engines.create_toolkit_engine(tuned_model, (chosen.height, chosen.width), mode=chosen.settings.mode)
        name = f"ours tuned: {chosen.network}, {chosen.precision} at {chosen.size}"
        entries[name] = engine, tuned_model, chosen.size
    predictions = {name: predict_test_classes(network, name, *entry) for name, entry in entries.items()}
    labels = create_labelled_target(network.fp32, dataset).images.labels
    accuracies = {name: float(np.mean(classes == labels)) for name, classes in predictions.items()}
    retains_accuracy = {name: accuracy >= 0.99 * accuracies["ours fp32"] for name, accuracy in accuracies.items()}
    for batch_size in map(int, args.batches.split(",")):
        batch_count = 4 if batch_size * size**2 < 1 << 20 else 1
        batches = np.arange(batch_count * batch_size).reshape(batch_count, batch_size)
        calls = {
            name: (engine(batch_size, 1), [load_batch(model, indices, input_size) for indices in batches])
            for name, (engine, model, input_size) in entries.items()
        }
        latencies = measure_interleaved_latencies(calls, args.seconds)
        best_peer_ms = min(
            latency_ms
            for name, latency_ms in latencies.items()
            if name.startswith("OpenVINO") and retains_accuracy[name]
        )
        for name, latency_ms in latencies.items():
            yield {
                "network": network.name,
                "size": size,
                "batch": batch_size,
                "engine": name,
                "top-1": accuracies[name],
                "agreement": float(np.mean(predictions[name] == predictions["ours fp32"])),
                "keeps 99%": retains_accuracy[name],
                "p50 ms": latency_ms,
                "against OpenVINO's best": best_peer_ms / latency_ms,
            }


dataset_source = write_photo_table() if args.published else args.dataset
dataset = open_dataset(dataset_source)
rows = []
for arch in args.arch.split(","):
    exported = export_published_weights(arch) if args.published else train_and_export(arch)
    for size in map(int, args.sizes.split(",")) if args.sizes else [exported.fp32.get_main_size()]:
        rows += compare_engines(exported, size)
result_name = args.name or f"{'tuned' if args.minutes else 'peers'}-{slugify(dataset.name)}"
report_results(args, result_name, rows, epochs=0 if args.published else args.epochs, minutes=args.minutes)
