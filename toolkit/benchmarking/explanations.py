"""What helps to judge a mistake: its nearest training images, and its heat map."""

from dataclasses import replace

import numpy as np

from toolkit.benchmarking.mistakes import InferenceSetup, encode_thumbnail, load_thumbnail
from toolkit.benchmarking.target import BenchTarget
from toolkit.data.dataset import TEST, TRAIN, VALIDATION
from toolkit.data.leakage import load_seen_images_for_file
from toolkit.data.provenance import matches_record, restore_splits
from toolkit.evaluation.extra_outputs import compute_extra_outputs
from toolkit.evaluation.neighbors import find_nearest_neighbors
from toolkit.records.extra_outputs import EMBEDDING, HEATMAP
from toolkit.records.mistakes import Mistakes, Neighbor
from toolkit.runtime.heatmaps import draw_heatmap, resize_heatmap
from toolkit.runtime.model import Model
from toolkit.runtime.runner import create_evaluation_runner

NEIGHBOR_COUNT = 3


def add_neighbors(result: Mistakes, indices: np.ndarray, setup: InferenceSetup, model: Model) -> Mistakes:
    """Give each mistake of `result`, whose data set `indices` are given, its nearest training images.

    `model` is the model of `setup`, with the embedding output.
    """
    dataset = setup.target.dataset
    training_indices = _find_training_indices(setup.target)
    images = replace(setup.target.images, indices=np.union1d(training_indices, indices))
    runner = create_evaluation_runner(model, setup.backend, setup.size)
    (embeddings,) = compute_extra_outputs(runner, images, [EMBEDDING], setup.size)
    queries, candidates = (np.searchsorted(images.indices, subset) for subset in (indices, training_indices))
    rows, similarities = find_nearest_neighbors(embeddings, queries, candidates, NEIGHBOR_COUNT)
    mistakes = []
    for mistake, neighbor_indices, values in zip(result, images.indices[rows], similarities, strict=True):
        neighbors = (
            Neighbor(dataset.get_image_name(index), dataset.classes[dataset.labels[index]], similarity)
            for index, similarity in zip(neighbor_indices.tolist(), values.tolist(), strict=True)
        )
        mistakes.append(replace(mistake, neighbors=tuple(neighbors)))
    return replace(result, mistakes=tuple(mistakes))


def _find_training_indices(target: BenchTarget) -> np.ndarray:
    """The images that the model was trained on or, if the data has none of those, all outside its held-out splits."""
    card = target.model.card
    dataset = target.dataset
    if card and card.data and matches_record(dataset, card.data):
        return restore_splits(dataset, card.data).get_indices(TRAIN)
    is_seen = load_seen_images_for_file(card, target.model.path).compute_seen_mask(dataset)
    return np.flatnonzero(is_seen if is_seen.any() else ~np.isin(dataset.source_splits, (VALIDATION, TEST)))


def create_heatmap_thumbnails(setup: InferenceSetup, model: Model, indices: np.ndarray) -> list[bytes]:
    """A JPEG thumbnail with its heat map for each of `indices`. `model` is that of `setup`, with the heatmap output."""
    runner = create_evaluation_runner(model, setup.backend, setup.size)
    thumbnails = []
    for index in indices.tolist():
        images = replace(setup.target.images, indices=np.array([index]))
        ((heatmap,),) = compute_extra_outputs(runner, images, [HEATMAP], setup.size)
        image = load_thumbnail(setup.target, index)
        resized = resize_heatmap(heatmap, (image.height, image.width), model, setup.size)
        thumbnails.append(encode_thumbnail(draw_heatmap(image, resized)))
    return thumbnails
