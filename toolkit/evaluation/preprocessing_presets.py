"""Search over common preprocessing presets, for a file that does not record its preprocessing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Literal

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.intervals import compute_binomial_tail
from toolkit.records.normalization import parse_normalization
from toolkit.records.sizes import Size
from toolkit.runtime.model import Model, ModelMetadataOverrides
from toolkit.runtime.runner import Runner

MAX_SAMPLE_COUNT = 200
# (maximum pixel value, normalization): none, torchvision, Inception, MNIST, raw bytes and Caffe.
PREPROCESSING_PRESETS: tuple[tuple[Literal[1, 255], str], ...] = (
    (1, "none"),
    (1, "imagenet"),
    (1, "0.5/0.5"),
    (1, "0.1307/0.3081"),
    (255, "none"),
    (255, "103.939,116.779,123.68/1"),
)


def sample_image_indices(image_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(image_count)[:MAX_SAMPLE_COUNT]


def predict_with_presets(runner: Runner, images: ImageSet, size: Size) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the command-line options of each preset and the predictions with it. Unnormalized 0..1 is first."""
    model = runner.model
    for options, overrides in _iterate_presets(model):
        try:
            yield (
                options,
                model.get_predicted_classes(
                    images.evaluate(runner.copy_with_preprocessing(overrides).compute_scores, model.preparation, size)
                ),
            )
        except ToolkitError:  # the wrong range can overflow
            continue


def find_better_preset(runner: Runner, images: ImageSet, size: Size) -> str | None:
    """Return the options of the most accurate preset, if a sign test shows that it beats unnormalized 0..1."""
    images = images[sample_image_indices(len(images))]
    is_correct = {
        options: predictions == images.labels for options, predictions in predict_with_presets(runner, images, size)
    }
    if not is_correct:  # every preset failed; the caller's own evaluation reports the error
        return None
    best_options = max(is_correct, key=lambda options: is_correct[options].sum())
    baseline_correct = next(iter(is_correct.values()))
    gained_count = int((is_correct[best_options] & ~baseline_correct).sum())
    lost_count = int((baseline_correct & ~is_correct[best_options]).sum())
    if gained_count and compute_binomial_tail(gained_count, gained_count + lost_count) < 0.05 / len(is_correct):
        return best_options
    return None


def _iterate_presets(model: Model) -> Iterator[tuple[str, ModelMetadataOverrides]]:
    """Yield the command-line options and metadata overrides of each preset that fits the input of `model`."""
    channels = model.preparation.channels
    bgr_choices = (False, True) if channels > 1 else (False,)
    presets = PREPROCESSING_PRESETS[:1] if model.dtype == "uint8" else PREPROCESSING_PRESETS
    has_scaling = model.overrides.normalization or model.overrides.max_pixel_value
    for bgr, (max_pixel_value, name) in product(bgr_choices, presets):
        normalization = parse_normalization(name)
        if len(normalization.mean) > channels:
            continue
        is_enabled = {
            "--range 255": max_pixel_value == 255,
            # The options must also replace what the file declares.
            f"--normalize {name}": name != "none" or (max_pixel_value == 1 and has_scaling),
            "--bgr": bgr,
            "--no-bgr": not bgr and model.overrides.bgr,
        }
        options = " ".join(option for option, enabled in is_enabled.items() if enabled)
        overrides = replace(model.overrides, normalization=normalization, max_pixel_value=max_pixel_value, bgr=bgr)
        yield options or "--normalize none", overrides
