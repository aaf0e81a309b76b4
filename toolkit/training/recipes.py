"""The recipes' values, fitted to a network and its data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from toolkit.evaluation.metrics import is_unbalanced
from toolkit.records.networks import NetworkSpec
from toolkit.records.recipes import Recipe
from toolkit.records.sizes import Size, compute_area, get_longer_side

MAX_STEP_PIXELS = 256 * 64 * 64
MIXED_PHASE_FRACTION = 0.25  # of the steps, at the end, whose batches mix all sizes
MIN_MIXED_STEPS = 40
MAIN_SIZE_FRACTION = 2 / 3  # of each such batch
MAX_MUON_HEAD_WIDTH = 128  # hidden units; beyond this, Muon's step on the head costs more than it gains
MAX_CLASSES_WITHOUT_ZERO_SUM = 10  # up to this many, enough hidden units stay active without centering
ACCURATE = "accurate"  # the recipe's name


@dataclass(frozen=True)
class RecipeInputs:
    """What a recipe is fitted to. Where `epochs` or `batch_size` is None, the recipe chooses."""

    sizes: tuple[Size, ...]
    main_size: Size
    labels: np.ndarray  # of the training images
    flip: bool
    epochs: int | None = None
    batch_size: int | None = None


def create_classic_recipe(network: NetworkSpec, inputs: RecipeInputs) -> Recipe:
    """The published configuration."""
    recipe = Recipe("classic", "adam", 200, 50, 1e-3, "glorot", adam_epsilon=1e-7, dropout=True, norm_momentum=0.01)
    recipe = replace(recipe, joint_norm=True, flip=inputs.flip, size_weights=(1.0,) * len(inputs.sizes))
    if network.family == "spp":
        return replace(recipe, epochs=300, batch_size=100, adam_epsilon=1e-8, init="lecun")
    return recipe


def create_fast_recipe(network: NetworkSpec, inputs: RecipeInputs, *, inherited: bool = False) -> Recipe:
    """For the built-in networks: the best accuracy for the time, across sizes.

    The learning rates are lower for `inherited` weights, which preserves their features.
    """
    sizes, labels = inputs.sizes, inputs.labels
    image_count = len(labels)
    epochs = inputs.epochs or min(80, max(8, round(600 / math.sqrt(image_count))))
    default_batch_size = (
        200 if image_count >= 20_000 else 64 if image_count >= 2000 else 32 if image_count >= 300 else 16
    )
    batch_size = inputs.batch_size or max(
        4, min(default_batch_size, MAX_STEP_PIXELS // get_longer_side(sizes[-1]) ** 2)
    )
    mixed_phase = min(0.5, max(MIXED_PHASE_FRACTION, MIN_MIXED_STEPS / (epochs * math.ceil(image_count / batch_size))))
    return Recipe(
        name="fast",
        optimizer="muon",
        epochs=epochs,
        batch_size=batch_size,
        lr=0.03 if inherited else 0.1,
        init="fast",
        adam_lr=1.5e-3 if inherited else 2.5e-3,
        momentum=0.6,
        weight_decay=0.01,
        schedule="triangle",
        warmup=0.05,
        label_smoothing=0.1,
        norm_momentum=0.2,
        shift=1 / 15 if epochs > 3 else 0.0,  # a run too short to overfit only loses by it
        flip=inputs.flip,
        balance=is_unbalanced(labels),
        importance_sampling=True,
        muon_layers="stages",
        muon_matrices=("head.hidden.weight",) if network.hidden <= MAX_MUON_HEAD_WIDTH else (),
        norm_rate=1.0 if inherited else 8.0,
        residual_scale=round(sum(stage.blocks for stage in network.stages) ** -0.5, 2),
        zero_sum=("head.hidden.weight",) if labels.max() >= MAX_CLASSES_WITHOUT_ZERO_SUM else (),
        joint_norm=True,
        mixed_precision=True,
        size_weights=_compute_size_weights(inputs, 3),
        mixed_phase=round(mixed_phase, 3) if len(sizes) > 1 else 0.0,
        mixed_weights=_compute_mixed_weights(inputs),
    )


def create_pretrained_recipe(inputs: RecipeInputs, step_cost: float = 1.0) -> Recipe:
    """For pretrained weights: a linear probe on their features, then fine-tuning at a low rate across sizes.

    Batch norm stays frozen, which is what lets one set of statistics serve every size.
    `step_cost` is the pixel count of a step relative to that of square images. The default epochs are divided by it.
    """
    image_count = len(inputs.labels)
    return Recipe(
        name="pretrained",
        optimizer="adam",
        epochs=inputs.epochs or min(20, max(3, round(330 / step_cost / math.sqrt(image_count)))),
        batch_size=inputs.batch_size
        or max(4, min(32 if image_count >= 5000 else 16, 2 * MAX_STEP_PIXELS // compute_area(inputs.sizes[-1]))),
        lr=0.002,
        init="linear probe",
        clip_norm=1.0,
        relative_lr=True,
        first_layer_rate=0.3,
        frozen_layers=0.15,
        schedule="triangle",
        warmup=0.1,
        keep_best=True,
        label_smoothing=0.1,
        dropout=True,
        mixed_precision=True,
        frozen_norm=True,
        crop_area=0.7,
        flip=inputs.flip,
        balance=is_unbalanced(inputs.labels),
        size_weights=_compute_size_weights(inputs, 2),
    )


def create_accurate_recipe(inputs: RecipeInputs, *, fine_tune: bool) -> Recipe:
    """For pretrained weights whose features are better left as they are: a tuned linear probe on all training images.

    With `fine_tune`, or if `inputs` has epochs, the last quarter of the layers is then trained, and validation decides
    whether that is kept. The probe is calibrated, so label smoothing would only pull the network away from it.
    """
    recipe = create_pretrained_recipe(inputs)
    return replace(
        recipe,
        name=ACCURATE,
        init="tuned linear probe",
        epochs=recipe.epochs if fine_tune or inputs.epochs else 0,
        frozen_layers=0.75,
        require_gain=True,
        label_smoothing=0.0,
    )


def create_from_scratch_recipe(inputs: RecipeInputs) -> Recipe:
    """For an external network with random weights.

    Batch norm is trained. In a short run its running statistics lag behind the weights, so they are re-estimated.
    """
    epochs = inputs.epochs or min(80, max(12, round(1000 / math.sqrt(len(inputs.labels)))))
    batch_size = inputs.batch_size or min(create_pretrained_recipe(inputs).batch_size, max(4, len(inputs.labels) // 8))
    return replace(
        create_pretrained_recipe(replace(inputs, epochs=epochs, batch_size=batch_size)),
        name="scratch",
        init="default",
        lr=1e-3,
        relative_lr=False,
        first_layer_rate=1.0,
        weight_decay=0.05,
        frozen_layers=0.0,
        frozen_norm=False,
        fresh_norm=True,
    )


def _compute_size_weights(inputs: RecipeInputs, main_weight: float) -> tuple[float, ...]:
    """Small sizes are cheap, and the main size matters most."""
    weights = [
        (main_weight if size == inputs.main_size else 1) * (compute_area(inputs.sizes[0]) / compute_area(size)) ** 1.5
        for size in inputs.sizes
    ]
    return tuple(round(weight / sum(weights), 4) or 1e-4 for weight in weights)


def _compute_mixed_weights(inputs: RecipeInputs) -> tuple[float, ...]:
    """With equal shares, the large sizes' pixels would set batch norm's statistics, at the main size's expense."""
    other_sizes = [size for size in inputs.sizes if size != inputs.main_size]
    return tuple(
        round((1 - MAIN_SIZE_FRACTION) / len(other_sizes) if size in other_sizes else MAIN_SIZE_FRACTION, 4)
        for size in inputs.sizes
    )


def compute_lr_multiplier(recipe: Recipe, step: int, step_count: int) -> float:
    """The multiplier of the recipe's peak learning rates at `step`."""
    if recipe.schedule == "constant":
        return 1.0
    warmup_steps = max(1.0, recipe.warmup * step_count)
    return min(1.0, (step + 1) / warmup_steps, (step_count - step) / max(1.0, step_count - warmup_steps))
