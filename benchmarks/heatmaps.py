"""How often the heat map of each built-in --arch has its peak on the object, and what that output costs.

The data is the sample's garments, reduced and pasted at random positions on noise. production.py covers photos.
"""

import numpy as np
from common import ensure_trained_run, measure_interleaved_latencies, parse_arguments, report_results
from PIL import Image

import toolkit
from toolkit.data.decode import convert_to_pil_image
from toolkit.data.sources import open_dataset
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner

IMAGE_SIDE = 40
OBJECT_SIDE = 16
args = parse_arguments(__doc__, arch="thin,plain13,residual13,residual25,spp", epochs=6, images=2000, test_images=300)
sample = open_dataset("sample")
generator = np.random.default_rng(0)


def paste_garment(index):
    """Return the sample's image `index` on noise, and its slices."""
    garment = convert_to_pil_image(sample.images.get_image(index, None)).resize((OBJECT_SIDE, OBJECT_SIDE))
    pixels = generator.integers(0, 64, (IMAGE_SIDE, IMAGE_SIDE), np.uint8)
    region = tuple(
        slice(start, start + OBJECT_SIDE) for start in generator.integers(IMAGE_SIDE - OBJECT_SIDE + 1, size=2)
    )
    pixels[region] = np.maximum(pixels[region], garment)
    return pixels, region


indices = generator.permutation(len(sample.labels))
test_indices, training_indices = np.split(indices[: args.test_images + args.images], [args.test_images])
test_images, regions = zip(*map(paste_garment, test_indices), strict=True)
dataset_directory = args.work / "pasted-garments"
for index in training_indices:
    class_directory = dataset_directory / str(sample.labels[index])
    class_directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paste_garment(index)[0]).save(class_directory / f"{index}.png")

rows = []
for arch in args.arch.split(","):
    options = "--arch", arch, "--dataset", dataset_directory, "--input-size", IMAGE_SIDE, "--epochs", args.epochs
    run = ensure_trained_run(f"{arch}-pasted", *options, export=True)
    for precision in run.list_exported_precisions():
        paths = run.get_export_path(precision), args.work / f"{run.name}-heatmap.{precision}.onnx"
        toolkit.export(paths[0], precision=precision, extra_outputs="heatmap", output=paths[1])
        classifier = toolkit.Classifier(paths[1], provider="cpu")
        labels = [int(prediction.label) for prediction in classifier.predict(test_images)]
        heatmaps = zip(classifier.compute_heatmaps(test_images), regions, strict=True)
        calls = {}
        for model in map(open_model, paths):
            call = Runner(model, threads=1).get_call(1, (IMAGE_SIDE, IMAGE_SIDE))
            calls[model.path] = call, [model.create_input_tensor(test_images[0][None, None])]
        plain_ms, heatmap_ms = measure_interleaved_latencies(calls, 0.5).values()
        rows.append(
            {
                "network": arch,
                "precision": precision,
                "top-1": float(np.mean(sample.labels[test_indices] == labels)),
                "peak on object": float(np.mean([heatmap[region].max() == 1 for heatmap, region in heatmaps])),
                "latency against none": heatmap_ms / plain_ms,
            }
        )
report_results(args, "heatmaps", rows, images=args.test_images, object_area=OBJECT_SIDE**2 / IMAGE_SIDE**2)
