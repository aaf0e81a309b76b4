"""Calibration at no inference cost: a temperature and a logit adjustment are folded into the classifier heads."""

import numpy as np
import torch

from toolkit.evaluation.calibration import fit_logit_adjustment, fit_temperature
from toolkit.evaluation.images import wrap_with_shifted_views
from toolkit.models.heads import find_heads
from toolkit.training.devices import configure_cudnn, upload_array
from toolkit.training.linear_probe import add_logit_offset, measure_head_gains
from toolkit.training.trainer import Trainer

VERIFICATION_IMAGE_COUNT = 4
MIN_VIEW_COUNT = 3000  # a smaller validation split of small images is extended by shifted copies


@torch.no_grad()
def calibrate_last_layer(trainer: Trainer) -> float | None:
    """Fit on the validation images at the main size. Returns the temperature, or None if the network is unchanged."""
    record, images = trainer.record, trainer.validation_images
    if not len(images) or record.network.outputs < 2:
        return None
    view_logits = _compute_view_logits(trainer)
    logits = view_logits[:, 0]
    heads = list(find_heads(trainer.network, record.network.last_layer).values())
    parameters = [parameter for head in heads for parameter in head.parameters()]
    original_values = [parameter.clone() for parameter in parameters]
    if record.recipe.balance:
        class_counts = np.bincount(trainer.sampler.labels, minlength=record.network.outputs)
        adjustment = fit_logit_adjustment(logits, images.labels, class_counts)
        gains = measure_head_gains(trainer.evaluator, heads, images, record.main_size)
        if add_logit_offset(gains, torch.from_numpy(adjustment)):
            view_logits += adjustment
    temperature = fit_temperature(view_logits, images.labels)
    for parameter in parameters:
        parameter.div_(temperature)
    # A network that computes a nonlinear function of its heads may now predict other classes.
    expected = logits[:VERIFICATION_IMAGE_COUNT] / temperature
    actual = trainer.evaluator.compute_logits(images[:VERIFICATION_IMAGE_COUNT], record.main_size)
    if np.ptp(actual - expected, axis=1).max() < 1e-3 * (1 + np.ptp(expected)):
        return temperature
    for parameter, original_value in zip(parameters, original_values, strict=True):
        parameter.copy_(original_value)
    return None


def _compute_view_logits(trainer: Trainer) -> np.ndarray:
    """[validation images, views, classes] at the main size. The first view is the image itself.

    Photos have no other view, since each would cost several seconds.
    """
    record, images = trainer.record, trainer.validation_images
    if trainer.splits.dataset.is_photos or len(images) >= MIN_VIEW_COUNT:
        return trainer.evaluator.compute_logits(images, record.main_size)[:, None]

    def compute_logits(batch: np.ndarray) -> np.ndarray:
        return trainer.network(upload_array(batch, trainer.device) / 255).cpu().numpy()

    trainer.network.eval()
    compute_views = wrap_with_shifted_views(compute_logits, len(images), MIN_VIEW_COUNT)
    with configure_cudnn(trainer.device, benchmark=False):
        return images.evaluate(compute_views, record.preparation, record.main_size)
