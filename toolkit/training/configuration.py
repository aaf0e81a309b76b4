"""Deriving a run's configuration from the data: channels, outputs, sizes, preprocessing, recipe and initial weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN, VALIDATION, Dataset
from toolkit.data.named_datasets import allows_horizontal_flip
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError
from toolkit.models.forward_check import find_supported_shape, run_forward_check, supports_size
from toolkit.models.heads import get_backbone_state
from toolkit.models.layers import NormalizedModel, get_patch_size, infer_input_channels
from toolkit.models.loading import WeightsSource, build_trainable_module, get_pretrained_info
from toolkit.models.networks import count_parameters
from toolkit.models.weights import load_model
from toolkit.progress import ProgressCallback
from toolkit.records.machine import require_memory
from toolkit.records.networks import ExternalNetwork, ModelSource, NetworkSpec
from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import DEFAULT_MAX_DECODE_SIDE, SQUARE_ASPECT_RATIOS, PreprocessingConfig
from toolkit.records.recipes import Recipe
from toolkit.records.runs import Run, RunRecord
from toolkit.records.sizes import Size, compute_area, format_size, get_height_width, get_longer_side
from toolkit.training import recipes
from toolkit.training.options import ExecutionContext, TrainOptions

SMALL_SIZES = (28, 32, 40, 48, 56)
PHOTO_SIDE = 96  # at which a built-in network trains on photos
DEFAULT_EXTERNAL_SIDE = 224  # of an external network that publishes none
UPSCALE_FACTOR = 4  # of small images, for weights that were trained on photos
MIN_EXTERNAL_SIDE = 64  # for a network that was designed for photos, and shrinks its input 32 times
SIZE_STEP = 16  # default sizes are multiples of this, or of a transformer's patch
SMALLER_SIZE_RATIOS = (4 / 7, 5 / 7)  # 128 and 160 beside 224
ACCURATE_SIZE_RATIOS = (1 / 2,)  # each size costs a forward pass of every image
# Up to this aspect ratio, those are the shorter sides of a photo. Fine-tuning on smaller objects costs accuracy.
MAX_SMALLER_SIZE_ELONGATION = 4 / 3


@dataclass(frozen=True)
class ResolvedConfiguration:
    network: ModelSource
    preparation: PreprocessingConfig
    sizes: tuple[Size, ...]
    main_size: Size
    recipe: Recipe
    initial_weights: dict[str, Tensor]
    # For an estimate of the memory that training needs:
    values_per_pixel: float
    parameter_count: int


def configure_built_in_network(spec: NetworkSpec, options: TrainOptions, splits: Splits) -> ResolvedConfiguration:
    dataset = splits.dataset
    parent = options.init
    smallest_side = spec.smallest_side
    channels = parent.record.network.channels if parent else dataset.channels
    spec = msgspec.structs.replace(spec, channels=channels, outputs=len(dataset.classes))
    default_size = max(dataset.median_longer_side, smallest_side)
    main_size = PHOTO_SIDE if dataset.is_photos else default_size
    other_sizes = (
        SMALL_SIZES if main_size <= SMALL_SIZES[-1] else [round(main_size * sixths / 48) * 8 for sixths in (4, 5, 8)]
    )
    inputs = _create_recipe_inputs(
        options,
        splits,
        sorted({main_size, *(other_sizes if options.recipe != "classic" else ())}),
        main_size,
        default_size,
    )
    preparation = PreprocessingConfig(
        channels,
        (smallest_side,) * 2,
        dataset.images.max_decode_side or DEFAULT_MAX_DECODE_SIDE,
        (_compute_median_aspect(splits),),
        single_resize=True,
    )
    for size in inputs.sizes:
        preparation.validate_size(size)
    if options.recipe == "classic":
        recipe = recipes.create_classic_recipe(spec, inputs)
    else:
        recipe = recipes.create_fast_recipe(spec, inputs, inherited=bool(parent))
    initial_weights = _get_inherited_weights(load_model(parent), parent, dataset) if parent else {}
    # A step keeps about two maps for each convolution.
    values_per_pixel = 3 * spec.stem + sum(
        4 * stage.blocks * stage.width / 4**n for n, stage in enumerate(spec.stages, 1)
    )
    return ResolvedConfiguration(
        spec,
        preparation,
        inputs.sizes,
        inputs.main_size,
        recipe,
        initial_weights,
        values_per_pixel,
        spec.pooled_length * spec.hidden,
    )


def configure_external_network(
    arch: ExternalNetwork | str,
    options: TrainOptions,
    splits: Splits,
    context: ExecutionContext,
    progress: ProgressCallback,
) -> ResolvedConfiguration:
    dataset = splits.dataset
    parent = options.init
    is_accurate = _uses_accurate_recipe(arch, options)
    if parent:
        assert isinstance(parent.record.network, ExternalNetwork)
        network = load_model(parent, next(iter(context.modules), None))
        source = msgspec.structs.replace(parent.record.network, outputs=len(dataset.classes))
        initial_weights = _get_inherited_weights(network, parent, dataset)
        sizes, main_size, elongation = _inherit_sizes(network, parent.record, splits)
    else:
        source, network, base_size = _load_external_network(str(arch), options, dataset, progress)
        initial_weights = {} if source.weights == "random" else get_backbone_state(network, source.last_layer)
        size_ratios = ACCURATE_SIZE_RATIOS if is_accurate else SMALLER_SIZE_RATIOS if initial_weights else ()
        sizes, main_size, elongation = _choose_default_sizes(network, source.channels, base_size, splits, size_ratios)
    values_per_pixel = run_forward_check(network, source.channels, get_height_width(main_size)).values_per_pixel
    inputs = _create_recipe_inputs(options, splits, sizes, main_size, get_longer_side(main_size))
    for size in set(inputs.sizes) - set(sizes):
        require_memory(int(8 * values_per_pixel * compute_area(size)), f"Training at size {format_size(size)}")
        if not supports_size(network, source.channels, size):
            raise ToolkitError(
                f"{source.arch} cannot take size {format_size(size)}. It takes {format_size(main_size)}: "
                "give that as --input-size, or leave the option out."
            )
    preparation = _create_preparation(network, source.channels, inputs.sizes, splits)
    if is_accurate:
        can_show_gain = len(splits.get_indices(VALIDATION)) > 0
        recipe = recipes.create_accurate_recipe(inputs, fine_tune=context.device.type == "cuda" and can_show_gain)
    elif initial_weights:
        recipe = recipes.create_pretrained_recipe(inputs, step_cost=1.0 if options.sizes else elongation)
    else:
        recipe = recipes.create_from_scratch_recipe(inputs)
    return ResolvedConfiguration(
        source,
        preparation,
        inputs.sizes,
        inputs.main_size,
        recipe,
        initial_weights,
        values_per_pixel,
        count_parameters(network),
    )


def _uses_accurate_recipe(arch: ExternalNetwork | str, options: TrainOptions) -> bool:
    """Without a preset, a parent run passes its recipe on, and pretrained weights with no classifier get this one."""
    if options.preset:
        return options.preset == "accurate"
    if options.init:
        return options.init.record.recipe.name == recipes.ACCURATE
    return not options.random_weights and not get_pretrained_info(str(arch)).has_classifier


def _choose_default_sizes(
    network: nn.Module, channels: int, base_size: Size, splits: Splits, size_ratios: Sequence[float]
) -> tuple[list[Size], Size, float]:
    """The sizes to train at, the main size, and the factor on the other sizes for non-square photos.

    base_size: the main size for square images.
    size_ratios: the other sizes for square images, relative to `base_size`.
    """
    if not isinstance(base_size, int):
        return [base_size], base_size, 1.0
    other_sides = [base_size * ratio for ratio in size_ratios if base_size >= MIN_EXTERNAL_SIDE]
    return _lengthen_sizes(network, channels, base_size, other_sides, splits, source_aspect=1.0)


def _inherit_sizes(network: nn.Module, parent: RunRecord, splits: Splits) -> tuple[list[Size], Size, float]:
    """As `_choose_default_sizes`, from the parent's sizes. They are lengthened if its inputs were less elongated.

    A size is the longer side, so the same sizes would show the network fewer pixels and smaller objects than before.
    """
    preparation = parent.preparation
    other_sides = [size for size in parent.sizes if isinstance(size, int) and size != parent.main_size]
    # With several aspect ratios, each of the parent's images already had its own.
    had_one_aspect = preparation.crop or len(preparation.aspects) == 1
    if had_one_aspect and isinstance(parent.main_size, int) and not any(isinstance(s, tuple) for s in parent.sizes):
        source_aspect = 1.0 if preparation.crop else preparation.aspects[0]
        sizes, main_size, factor = _lengthen_sizes(
            network, parent.network.channels, parent.main_size, other_sides, splits, source_aspect=source_aspect
        )
        if main_size != parent.main_size:
            return sizes, main_size, factor
    return list(parent.sizes), parent.main_size, 1.0


def _lengthen_sizes(
    network: nn.Module,
    channels: int,
    main_side: int,
    other_sides: Sequence[float],
    splits: Splits,
    *,
    source_aspect: float,
) -> tuple[list[Size], Size, float]:
    """As `_choose_default_sizes`, from longer sides that suit images of `source_aspect`.

    The main size keeps its pixel count, and the others keep their shorter side.
    """
    source_elongation = _get_elongation(source_aspect)
    elongation = _get_elongation(_compute_median_aspect(splits))
    main_size = main_side
    if splits.dataset.is_photos:
        main_size = _lengthen_side(network, channels, main_side, math.sqrt(elongation / source_elongation), splits)
    factor = 1.0
    if main_size > main_side:
        factor = min(elongation, MAX_SMALLER_SIZE_ELONGATION) / min(source_elongation, MAX_SMALLER_SIZE_ELONGATION)
    step = get_patch_size(network) or SIZE_STEP
    other_sizes = {step * round(side * factor / step) for side in other_sides} - {main_size}
    valid_sizes = [size for size in other_sizes if supports_size(network, channels, size)]
    return [*sorted([*valid_sizes, main_size])], main_size, factor


def _get_elongation(aspect: float) -> float:
    """The longer side over the shorter side."""
    return max(aspect, 1 / aspect)


def _create_preparation(
    network: nn.Module, channels: int, sizes: Sequence[Size], splits: Splits
) -> PreprocessingConfig:
    """Images are stretched to their median aspect ratio if the network takes it at all `sizes`, else to a square."""
    aspect = _compute_median_aspect(splits)
    max_side = splits.dataset.images.max_decode_side or DEFAULT_MAX_DECODE_SIDE
    patch_shape = get_height_width(get_patch_size(network) or 1)
    preparation = PreprocessingConfig(
        1 if channels == 1 else 3, patch_shape, max_side, (aspect,), step=patch_shape, single_resize=True
    )
    takes_aspect = all(supports_size(network, channels, preparation.get_typical_shape(size)) for size in sizes)
    return preparation if takes_aspect else replace(preparation, aspects=SQUARE_ASPECT_RATIOS)


def _lengthen_side(network: nn.Module, channels: int, side: int, factor: float, splits: Splits) -> int:
    """`side` times `factor`, up to the decoded side, if that is longer and the network takes non-square images."""
    max_side = splits.dataset.images.max_decode_side or DEFAULT_MAX_DECODE_SIDE
    step = get_patch_size(network) or SIZE_STEP
    length = step * min(max_side // step, round(side * factor / step))
    if length <= side or not supports_size(network, channels, length):
        return side
    return side if _create_preparation(network, channels, [length], splits).aspects == SQUARE_ASPECT_RATIOS else length


def _load_external_network(
    arch: str, options: TrainOptions, dataset: Dataset, progress: ProgressCallback
) -> tuple[ExternalNetwork, nn.Module, Size]:
    """The network's record, the network with its own last layer, and the size that suits it and the data."""
    weights: WeightsSource = options.weights or ("random" if options.random_weights else "published")
    published = get_pretrained_info(arch)
    module = build_trainable_module(arch, weights, len(dataset.classes), progress)
    normalization = options.normalization or published.normalization or Normalization()
    normalization.validate(network_channels := infer_input_channels(module))
    if dataset.channels < network_channels and len(normalization.mean) == 1:
        normalization = replace(normalization, mean=normalization.mean * network_channels)
    network = NormalizedModel(module, normalization)
    channels = dataset.channels if network_channels == 3 else 1
    default_size = published.training_shape or (DEFAULT_EXTERNAL_SIDE, DEFAULT_EXTERNAL_SIDE)
    side = default_size[0] if dataset.is_photos else dataset.median_longer_side
    if published.shape:
        side = min(
            default_size[0],
            max(side, MIN_EXTERNAL_SIDE) if weights == "random" else 32 * math.ceil(UPSCALE_FACTOR * side / 32),
        )
    if patch_size := get_patch_size(network):
        side = patch_size * round(side / patch_size)
    requested_sizes = [
        get_height_width(size) for size in options.sizes[:1] if size != "native" and get_longer_side(size) <= 1024
    ]
    shape = find_supported_shape(
        network, channels, [(side, side), default_size, published.shape or default_size, *requested_sizes]
    )
    forward_check = run_forward_check(network, channels, shape)
    source = ExternalNetwork(
        arch=arch,
        channels=channels,
        outputs=len(dataset.classes),
        normalization=normalization,
        last_layer=forward_check.last_layer,
        removed_activations=forward_check.output_activations,
        weights="file" if isinstance(weights, Path) else weights,
        licence=published.licence if weights == "published" else None,
    )
    return source, network, shape[0] if shape[0] == shape[1] else shape


def _get_inherited_weights(network: nn.Module, parent: Run, dataset: Dataset) -> dict[str, Tensor]:
    """The parent's weights, without its heads if the classes differ."""
    has_same_classes = parent.record.classes == dataset.classes
    return network.state_dict() if has_same_classes else get_backbone_state(network, parent.record.network.last_layer)


def _create_recipe_inputs(
    options: TrainOptions, splits: Splits, sizes: list, main_size: Size, default_size: int
) -> recipes.RecipeInputs:
    """Requested sizes replace `sizes`. The main size is then `default_size` if they span it, else their median."""
    if options.sizes:
        requested_sizes = {_get_native_size(splits.dataset) if size == "native" else size for size in options.sizes}
        sizes = sorted(requested_sizes, key=lambda size: (compute_area(size), format_size(size)))
        spans_default = all(isinstance(size, int) for size in sizes) and sizes[0] <= default_size <= sizes[-1]
        main_size = default_size if spans_default else sizes[len(sizes) // 2]
    flip = (
        allows_horizontal_flip(splits.dataset) and options.recipe != "classic" if options.flip is None else options.flip
    )
    labels = splits.labels[splits.get_indices(TRAIN)]
    return recipes.RecipeInputs(tuple(sizes), main_size, labels, flip, options.epochs, options.batch_size)


def _get_native_size(dataset: Dataset) -> Size:
    shapes = np.unique(dataset.images.index["original"], axis=0).tolist()
    if len(shapes) > 1:
        raise ToolkitError(f"{dataset.name} has images of many sizes, so it cannot train at native. Give numbers.")
    return shapes[0][0] if shapes[0][0] == shapes[0][1] else tuple(shapes[0])


def _compute_median_aspect(splits: Splits) -> float:
    """Width over height, of the training images. Equally many portraits and landscapes give a square."""
    heights, widths = splits.dataset.images.index["original"][splits.get_indices(TRAIN)].T
    return round(float(np.exp(np.median(np.log(widths / heights)))), 6)
