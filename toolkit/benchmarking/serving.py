"""Measures the time from an encoded image of the user's data to its class."""

from itertools import cycle

import numpy as np

from toolkit.data.resize import load_input
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.timing import TimingTask, summarize_latency, time_tasks
from toolkit.files import read_bytes
from toolkit.records.serving import ServingLatency
from toolkit.records.sizes import Size
from toolkit.runtime.runner import Runner

TIMED_IMAGE_COUNT = 16


def measure_serving_latency(runner: Runner, images: ImageSet, size: Size, seconds: float = 0.3) -> ServingLatency:
    """Time `Classifier`'s steps, its preprocessing alone and the model alone, interleaved, for `seconds` each.

    The inputs are evenly spaced `images` of the most frequent input shape at `size`, one for each call: their files'
    contents in memory, or arrays if the data set has no image files.
    """
    model = runner.model
    store = images.store
    shape, positions = next(iter(store.group_by_shape(images.indices, model.preparation, size).items()))
    indices = images.indices[positions[:: max(1, len(positions) // TIMED_IMAGE_COUNT)][:TIMED_IMAGE_COUNT]]
    sources = [
        read_bytes(store.paths[index]) if store.paths else store.get_image(index, None).transpose(1, 2, 0).copy()
        for index in indices
    ]

    def preprocess_image(source: bytes | np.ndarray) -> np.ndarray:
        return load_input(source, model.preparation, size)[0][None]

    batch_size = model.fixed_batch_size or 1
    tensor = model.create_input_tensor(preprocess_image(sources[0]).repeat(batch_size, axis=0))
    tasks = [
        TimingTask(lambda source: runner.compute_scores(preprocess_image(source)).argmax(), cycle(sources).__next__),
        TimingTask(runner.get_call(batch_size, shape), lambda: tensor),
        TimingTask(preprocess_image, cycle(sources).__next__),
    ]
    for task in tasks:
        task.seconds = seconds
    time_tasks(tasks)
    for task in tasks:
        if task.error:
            raise task.error
    image_to_class_ms, model_ms, preprocessing_ms = (summarize_latency(task.rounds).p50 for task in tasks)
    height, width = np.median(store.index["original"][indices], axis=0).astype(int).tolist()
    return ServingLatency(image_to_class_ms, model_ms, preprocessing_ms, (height, width))
