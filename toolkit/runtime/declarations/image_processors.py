"""Translates a preprocessor_config.json into the steps that its image processor applies in `transformers`.

A file omits the fields that its release did not have, and a class gives `size` and `crop_pct` its own meaning.
"""

import math
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from toolkit.errors import ToolkitError
from toolkit.records.normalization import NAMED_NORMALIZATIONS, Normalization
from toolkit.records.preprocessing import CropMode, Interpolation
from toolkit.records.sizes import MAX_SIDE, Shape
from toolkit.runtime.declarations.base import Declaration, Resizing, Scaling

Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
# Not tuple[Side, Side]: in a union with a bounded int, it crashes the garbage collector with msgspec 0.23.
SizeField = Side | Annotated[list[Side], Meta(min_length=2, max_length=2)] | dict[str, Side | None]
ChannelValues = float | Annotated[tuple[float, ...], Meta(min_length=1)]
PositiveFloat = Annotated[float, Meta(gt=0)]

BILINEAR, BICUBIC = 2, 3  # Pillow's filter numbers
FILTER_NAMES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
CONVNEXT_SQUASH_SIDE = 384  # from this size up, ConvNext resizes both sides and does not crop


class ProcessorConfig(Struct, frozen=True):
    """The fields that affect a classifier's pixels, with the defaults of ViTImageProcessor."""

    do_resize: bool = True
    size: SizeField = 224
    default_to_square: bool = True  # otherwise an integer `size` is the shorter side
    resample: Annotated[int, Meta(ge=0, lt=len(FILTER_NAMES))] = BILINEAR
    crop_pct: Annotated[float, Meta(ge=0.1, le=2)] = 1.0
    do_center_crop: bool = False
    crop_size: SizeField = 224
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: ChannelValues = 0.5
    image_std: ChannelValues = 0.5
    include_top: bool = False
    do_flip_channel_order: bool = False
    do_pad: bool = False


_IMAGENET = {"image_mean": NAMED_NORMALIZATIONS["imagenet"].mean, "image_std": NAMED_NORMALIZATIONS["imagenet"].std}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_BICUBIC = {"resample": BICUBIC}
_CROP = {"default_to_square": False, "do_center_crop": True}
# By class name without its suffix: the defaults that differ from those of `ProcessorConfig`.
PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {**_BICUBIC},
    "Bit": {**_BICUBIC, **_CROP, **_OPENAI},
    "CLIP": {**_BICUBIC, **_CROP, **_OPENAI},
    "ConvNext": {**_BICUBIC, "default_to_square": False, "size": 384, "crop_pct": 0.875},
    "DeiT": {**_BICUBIC, "size": 256, "do_center_crop": True},
    "EfficientNet": {**_BICUBIC, "size": 346, "crop_size": 289, "include_top": True},
    "Levit": {**_BICUBIC, **_CROP, **_IMAGENET},
    "MobileNetV1": {**_CROP, "size": 256},
    "MobileNetV2": {**_CROP, "size": 256},
    "MobileViT": {**_BICUBIC, **_CROP, "crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": {**_BICUBIC, **_CROP, **_IMAGENET, "crop_pct": 0.9},
    "Pvt": {**_BICUBIC, **_IMAGENET},
    "Segformer": {**_IMAGENET, "size": 512},
    "Siglip": {**_BICUBIC},
    "ViT": {},
}
# For a file that names no class: patterns of config.json's `model_type`, where that is not the processor's name.
MODEL_TYPE_PROCESSORS = {
    "convnextv2|cvt|regnet|resnet": "ConvNext",
    "data2vec-vision": "Beit",
    "dinov2.*|focalnet|hiera": "Bit",
    "dinat|ijepa|nat|swiftformer|swin|swinv2|vit_msn": "ViT",
    "mobilevitv2": "MobileViT",
    "pvt_v2": "Pvt",
}


def parse_processor_config(fields: dict[str, Any], model_type: str | None, source: str) -> Declaration:
    """Raises ToolkitError, with a clause as its message, if `fields` are invalid or specify unsupported steps."""
    processor = _get_processor_name(fields, model_type)
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        config = msgspec.convert(PROCESSOR_DEFAULTS[processor] | given, ProcessorConfig)
    except msgspec.ValidationError as error:
        raise ToolkitError(f"it is invalid ({error})") from None
    if config.do_pad:
        raise ToolkitError("do_pad is not supported")
    resizing = _create_resizing(config, processor)
    note = None
    if resizing and config.resample not in (BILINEAR, BICUBIC):
        note = (
            f"{resizing.interpolation.partition('-')[0].title()} replaces its {FILTER_NAMES[config.resample]} filter."
        )
    return Declaration(
        source,
        resizing=resizing,
        scaling=_create_scaling(config, processor),
        bgr=True if processor == "MobileViT" and config.do_flip_channel_order else None,
        note=note,
    )


def _get_processor_name(fields: dict[str, Any], model_type: str | None) -> str:
    if class_name := fields.get("image_processor_type") or fields.get("feature_extractor_type"):
        name = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(class_name))
    elif model_type:
        names = (name for pattern, name in MODEL_TYPE_PROCESSORS.items() if re.fullmatch(pattern, model_type))
        name = next(names, model_type.replace("_", ""))
    elif "size" not in fields or not {"image_mean", "do_normalize"} & fields.keys():
        raise ToolkitError("it names no image processor, and lacks size or image_mean")
    elif fields.get("crop_pct"):
        name = "PoolFormer" if fields.get("do_center_crop") else "ConvNext"
    else:
        name = "ViT"
    for supported_name in PROCESSOR_DEFAULTS:
        if supported_name.lower() == name.lower():
            return supported_name
    raise ToolkitError(f"the image processor of {name!r} is not supported")


def _parse_size(size: SizeField, *, default_to_square: bool) -> Shape | int:
    """Return a height and width, or the length of the shorter side."""
    if isinstance(size, int):
        return (size, size) if default_to_square else size
    if isinstance(size, list):
        return size[0], size[1]
    sides = {name: side for name, side in size.items() if side}
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    if sides.keys() == {"shortest_edge"}:
        return sides["shortest_edge"]
    raise ToolkitError(f"a size of {sides} is not supported")


def _create_resizing(config: ProcessorConfig, processor: str) -> Resizing | None:
    crop = _parse_size(config.crop_size, default_to_square=True) if config.do_center_crop else None
    if not config.do_resize:
        if crop:
            raise ToolkitError("do_center_crop without do_resize is not supported")
        return None
    size = _parse_size(config.size, default_to_square=config.default_to_square)
    if processor == "ConvNext" and isinstance(size, int):
        crop = (size, size)
        size = int(size / config.crop_pct) if size < CONVNEXT_SQUASH_SIDE else crop
    elif processor == "Levit" and isinstance(size, int):
        size = int(256 / 224 * size)
    elif processor == "PoolFormer":
        height, width = (int(side / config.crop_pct) for side in ((size, size) if isinstance(size, int) else size))
        size = height if height == width else (height, width)
    crop = crop or size
    if isinstance(crop, int):
        raise ToolkitError("shortest_edge without a crop of fixed height and width is not supported")
    resized = (size, size) if isinstance(size, int) else size
    fraction = crop[0] / resized[0]
    while any(side / fraction < target <= side / fraction + 1e-6 for side, target in zip(crop, resized, strict=True)):
        fraction = math.nextafter(fraction, 0)  # the resized shape is rounded down
    if math.floor(crop[1] / fraction) != resized[1]:
        raise ToolkitError("a crop_size with another aspect ratio than size is not supported")
    is_cubic = FILTER_NAMES[config.resample] in ("bicubic", "lanczos")
    interpolation: Interpolation = "bicubic-antialias" if is_cubic else "bilinear-antialias"
    mode: CropMode = "torchvision" if isinstance(size, int) else "squash"
    return Resizing(crop[0] if crop[0] == crop[1] else crop, fraction, mode, interpolation)


def _create_scaling(config: ProcessorConfig, processor: str) -> Scaling:
    """Fold the rescaling and the normalization into one mean and std."""
    image_mean, image_std = (
        values if isinstance(values, tuple) else (values,) for values in (config.image_mean, config.image_std)
    )
    normalizes = config.do_normalize and processor != "MobileViT"
    mean = image_mean if normalizes else (0.0,)
    std = image_std if normalizes else (1.0,)
    if processor == "EfficientNet":
        if config.do_rescale and config.rescale_offset:
            mean = tuple(value + 1 for value in mean)
        if config.include_top:  # it divides by the std a second time
            std = tuple(value**2 if normalizes else value for value in image_std)
    white_level = round(255 * config.rescale_factor, 6) if config.do_rescale else 1
    if not white_level or min(std) <= 0:
        raise ToolkitError("its rescale_factor or image_std is not above 0")
    normalization = Normalization(*(tuple(value / white_level for value in values) for values in (mean, std)))
    return Scaling(1 if config.do_rescale else 255, None if normalization.is_identity else normalization)
