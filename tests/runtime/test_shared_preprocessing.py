"""Training, `bench` and `Classifier` give a network the same pixels."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import write_class_directories

import toolkit
from toolkit.benchmarking.serving import measure_serving_latency
from toolkit.data.dataset import TEST
from toolkit.data.provenance import restore_splits
from toolkit.data.sources import open_dataset
from toolkit.evaluation.images import ImageSet
from toolkit.records.serving import ServingLatency
from toolkit.runtime.runner import Runner


def test_training_bench_and_classifier_agree_on_large_photos(monkeypatch):
    shapes = ((600, 800), (900, 500), (330, 400), (120, 160))
    write_class_directories(Path("photos"), {"a": 20, "b": 20}, shapes, (".jpg", ".jpg", ".bmp"))
    evaluated_inputs = []

    def record_input(module, arguments):
        pixels = arguments[0] if arguments else None
        if not module.training and isinstance(pixels, torch.Tensor) and pixels.ndim == 4 and pixels.shape[1] == 3:
            evaluated_inputs.extend(image.tobytes() for image in (pixels * 255).round().byte().contiguous().numpy())

    with torch.nn.modules.module.register_module_forward_pre_hook(record_input):
        run = toolkit.train(dataset="photos", arch="residual5", input_size=32, epochs=2, device="cpu")
    assert run.record.preparation.single_resize
    toolkit.export(run, precision="fp32")

    scored_inputs = []
    compute_outputs = Runner.compute_outputs

    def record_images(self, images):
        scored_inputs.extend(image.tobytes() for image in images)
        return compute_outputs(self, images)

    monkeypatch.setattr(Runner, "compute_outputs", record_images)
    (row,) = toolkit.benchmark(run, [32], providers=["cpu"], seconds=0.01)
    bench_inputs = set(scored_inputs)
    scored_inputs.clear()
    images = ImageSet.from_split(restore_splits(open_dataset("photos"), run.record.data), TEST)
    paths = [images.store.paths[index] for index in images.indices]
    assert any(path.endswith(".jpg") and max(Image.open(path).size) > 640 for path in paths)
    classifier = toolkit.Classifier(run, provider="cpu")
    assert [prediction.index for prediction in classifier.predict(paths)] == list(row.predictions)
    assert set(scored_inputs) == bench_inputs
    assert bench_inputs <= set(evaluated_inputs)

    latency = measure_serving_latency(Runner(classifier.model, threads=1), images, 32, seconds=0.01)
    assert min(latency.image_to_class_ms, latency.model_ms, latency.preprocessing_ms) > 0
    assert latency.image_shape == tuple(np.median([Image.open(path).size[::-1] for path in paths], axis=0).astype(int))


@pytest.mark.parametrize(("preprocessing_ms", "is_dominant"), [(3.0, True), (1.0, False)])
def test_description_says_when_decoding_is_most_of_the_time(preprocessing_ms, is_dominant):
    text = ServingLatency(4.0, 4.0 - preprocessing_ms, preprocessing_ms, (375, 500)).describe()
    assert "375x500 to its class takes 4.00 ms" in text
    assert ("Decoding and resizing are most of it" in text) == is_dominant
