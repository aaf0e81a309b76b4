"""The extra outputs of the default photo model, trained on --dataset: unknown images, heat maps and added latency.

--photos is a directory of JPEGs of none of its classes. --parts selects from unrelated, held-out, heatmaps and latency.
For held-out, a model is trained without each class in turn, so --dataset must have split and class directories.
"""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
from common import ensure_trained_run, measure_interleaved_latencies, parse_arguments, report_results
from PIL import Image

import toolkit
from toolkit.data.dataset import TEST, VALIDATION
from toolkit.data.decode import convert_to_pil_image
from toolkit.data.provenance import find_dataset, restore_splits
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.ood import FALSE_REJECTION_RATE, compute_auroc
from toolkit.progress import ignore_progress
from toolkit.records.extra_outputs import EXTRA_OUTPUTS
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner

PRECISIONS = ("fp32", "int8")
PASTED_IMAGE_COUNT = 200
OBJECT_SIDE_FRACTION = 0.5  # of the background's shorter side
args = parse_arguments(
    __doc__, dataset=..., photos=..., run="production", held_out_epochs=3, parts="unrelated,held-out,heatmaps,latency"
)
run = ensure_trained_run(args.run, "--dataset", args.dataset, export=True)
record = run.record
splits = restore_splits(find_dataset(record.data, record.preparation.cap, ignore_progress), record.data)
validation_images, test_images = (ImageSet.from_split(splits, split) for split in (VALIDATION, TEST))
photo_paths = sorted(Path(args.photos).rglob("*.jpg"))
input_shape = record.preparation.get_typical_shape(record.main_size)


@cache
def get_file(precision, names):
    """Return the run's export with the extra outputs `names`, which is written to the runs directory once."""
    if not names:
        return run.get_export_path(precision)
    path = args.work / f"{args.run}-{'-'.join(names)}.{precision}.onnx"
    if not path.exists():
        source = run.get_export_path(precision)
        toolkit.export(source, precision=precision, extra_outputs=names, dataset=args.dataset, output=path)
    return path


def list_paths(indices):
    return [test_images.store.paths[index] for index in indices]


def score_detector(threshold, known_scores, unknown_scores):
    return {
        "test rejected": float(np.mean(known_scores > threshold)),
        "unknown rejected": float(np.mean(unknown_scores > threshold)),
        "AUROC": compute_auroc(known_scores, unknown_scores),
    }


def compare_detectors(path, validation_paths, known_paths, unknown_paths):
    """Yield the scores of the file's `ood_score`, and of the baseline, which rejects the lowest top probabilities."""
    classifier = toolkit.Classifier(path, provider="cpu")
    predictions = list(map(classifier.predict, (validation_paths, known_paths, unknown_paths)))
    validation, known, unknown = (-np.array([item.probability for item in items]) for items in predictions)
    yield {"score": "probability", **score_detector(np.quantile(validation, 1 - FALSE_REJECTION_RATE), known, unknown)}
    known, unknown = (np.array([item.ood_score for item in items]) for items in predictions[1:])
    yield {"score": "ood_score", **score_detector(0, known, unknown)}


def measure_unrelated():
    paths = list_paths(validation_images.indices), list_paths(test_images.indices), photo_paths
    rows = [
        {"precision": precision, **scores}
        for precision in PRECISIONS
        for scores in compare_detectors(get_file(precision, ("ood_score",)), *paths)
    ]
    report_results(args, "production-unrelated", rows, test_images=len(test_images), photos=len(photo_paths))


def measure_held_out():
    rows = []
    for held_out, name in enumerate(record.classes):
        directory = args.work / "datasets" / f"no-{name}"
        shutil.copytree(args.dataset, directory, ignore=shutil.ignore_patterns(name), dirs_exist_ok=True)
        reduced_run = ensure_trained_run(directory.name, "--dataset", directory, "--epochs", args.held_out_epochs)
        toolkit.export(reduced_run, precision="fp32", extra_outputs="ood_score")
        index_sets = [images.indices[images.labels != held_out] for images in (validation_images, test_images)]
        index_sets.append(test_images.indices[test_images.labels == held_out])
        results = compare_detectors(reduced_run.get_export_path("fp32"), *map(list_paths, index_sets))
        rows += [{"held out": name, **scores} for scores in results]
    for group in (rows[0::2], rows[1::2]):
        means = {key: float(np.mean([row[key] for row in group])) for key in list(group[0])[2:]}
        rows.append({"held out": "mean", "score": group[0]["score"], **means})
    report_results(args, "production-held-out", rows, epochs=args.held_out_epochs)


def iterate_pasted_images(create_background):
    """Yield a background with a test image pasted at a random position, the slices of that image, and its class."""
    generator = np.random.default_rng(0)
    side = round(OBJECT_SIDE_FRACTION * min(input_shape))
    for count, index in enumerate(generator.permutation(test_images.indices)[:PASTED_IMAGE_COUNT]):
        top, left = (int(generator.integers(length - side + 1)) for length in input_shape)
        image = create_background(count)
        image.paste(convert_to_pil_image(test_images.store.get_image(index, None)).resize((side, side)), (left, top))
        yield image, np.s_[top : top + side, left : left + side], splits.labels[index]


def measure_heatmaps():
    backgrounds = {
        "gray": lambda index: Image.new("RGB", input_shape[::-1], "gray"),
        "photo": lambda index: (
            Image.open(photo_paths[index % len(photo_paths)]).convert("RGB").resize(input_shape[::-1])
        ),
    }
    rows = []
    for name, create_background in backgrounds.items():
        images, regions, labels = zip(*iterate_pasted_images(create_background), strict=True)
        for precision in PRECISIONS:
            classifier = toolkit.Classifier(get_file(precision, ("heatmap",)), provider="cpu")
            is_correct = np.equal([prediction.index for prediction in classifier.predict(images)], labels)
            heatmaps = zip(classifier.compute_heatmaps(images), regions, strict=True)
            is_hit = np.array([heatmap[region].max() == 1 for heatmap, region in heatmaps])
            scores = {"peak on object": is_hit, "classified": is_correct, "peak if classified": is_hit[is_correct]}
            rows.append(
                {"background": name, "precision": precision} | {key: float(item.mean()) for key, item in scores.items()}
            )
    area = OBJECT_SIDE_FRACTION**2 * min(input_shape) / max(input_shape)
    report_results(args, "production-heatmaps", rows, images=PASTED_IMAGE_COUNT, object_area=round(area, 3))


def measure_latency():
    batch = test_images.store.load_batch(test_images.indices[:1], record.preparation, input_shape, input_shape)
    calls = {}
    for precision in PRECISIONS:
        for names in ((), *zip(EXTRA_OUTPUTS)):
            model = open_model(get_file(precision, names))
            call = Runner(model, threads=1).get_call(1, input_shape)
            calls[precision, names] = (call, [model.create_input_tensor(batch)])
    latencies = measure_interleaved_latencies(calls, 2.0)
    rows = [
        {
            "precision": precision,
            "extra output": "".join(names) or "none",
            "p50 ms": latency,
            "against none": latency / latencies[precision, ()],
            "file MB": get_file(precision, names).stat().st_size / 1e6,
        }
        for (precision, names), latency in latencies.items()
    ]
    report_results(args, "production-latency", rows, shape=input_shape, threads=1)


PARTS = {
    "unrelated": measure_unrelated,
    "held-out": measure_held_out,
    "heatmaps": measure_heatmaps,
    "latency": measure_latency,
}
for part in args.parts.split(","):
    PARTS[part]()
