"""The parameters of the path from an image file to a model's input tensor."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from toolkit.errors import ToolkitError
from toolkit.records.sizes import MAX_SIDE, Shape, Size, format_size, get_height_width, get_longer_side

DEFAULT_MAX_DECODE_SIDE = 320
SQUARE_ASPECT_RATIOS = (1.0,)  # the value of `aspects` that makes every input square
PHOTO_ASPECT_RATIO = 10 / 7  # a 224x224 crop needs about 320 pixels on a photo's longer side
# Width / height of the common camera and screen formats, in portrait and landscape.
ASPECT_RATIOS = (1 / 4, 1 / 3, 1 / 2, 9 / 16, 2 / 3, 3 / 4, 1.0, 4 / 3, 3 / 2, 16 / 9, 2.0, 3.0, 4.0)

# Stored records are untrusted, so each value that determines an allocation size is bounded on decoding.
PositiveInt = Annotated[int, Meta(ge=1)]
PixelValue = Annotated[int, Meta(ge=0, le=255)]
UINT16_MAX = 65535
Uint16 = Annotated[int, Meta(ge=0, le=UINT16_MAX)]
PixelRange = tuple[Uint16, Uint16]  # the 12- or 16-bit values that map to 0 and to 255
Interpolation = Literal["bilinear-antialias", "bicubic-antialias"]  # Pillow's filters
# How an image is resized before the center crop. The last three are timm's modes; see data/resize.py.
CropMode = Literal["torchvision", "center", "squash", "border"]


def describe_pixel_range(pixel_range: PixelRange) -> str:
    return f"16-bit values clipped to {pixel_range[0]}..{pixel_range[1]} and mapped linearly to 0..255"


@dataclass(frozen=True)
class PreprocessingConfig:
    """The preprocessing from image file to tensor: decode, orient, convert, resize."""

    channels: Literal[1, 3]
    smallest: Shape = (1, 1)  # the minimum input height and width
    cap: int | None = None  # maximum longer side after decoding; None disables downscaling
    aspects: tuple[float, ...] = ASPECT_RATIOS
    crop: float | None = None  # the center crop's fraction of the shorter side, such as 224 / 256
    orient: Literal["exif"] = "exif"
    background: Literal["white"] = "white"
    resize: Interpolation = "bilinear-antialias"
    # The model's constraints on its input shape, in addition to `smallest`.
    step: tuple[PositiveInt, PositiveInt] = (1, 1)  # a supported side is `smallest` plus a multiple of this
    largest: Shape | None = None
    square: bool = False
    # With `crop`: the library transform that is reproduced exactly. None is a bilinear resize to torchvision's shape.
    crop_mode: CropMode | None = None
    fill: tuple[PixelValue, PixelValue, PixelValue] = (0, 0, 0)  # RGB padding of a side shorter than the input's
    pixel_range: PixelRange | None = None  # if set, images must be 12- or 16-bit. None scales each by its bit depth
    # If true, an image is not downscaled to `cap` first. A JPEG over `cap` is decoded at the lowest scale that covers
    # the input shape.
    single_resize: bool = False

    def __post_init__(self) -> None:
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError(f"pixel_range {self.pixel_range} is empty")

    def describe_resize(self) -> str:
        """Describe the interpolation and the crop. Benchmark results store this text."""
        text = f"{self.resize.partition('-')[0]} resize"
        if not self.crop:
            return text
        if self.crop_mode == "squash":
            text += " of both sides"
        if self.crop_mode == "border" or self.crop > 1:
            text += f", padded with RGB {self.fill}"
        if self.crop != 1:
            return f"{text}, central {self.crop:.3g} cropped"
        return text if self.crop_mode in ("squash", "border") else f"{text}, centre cropped"

    def get_max_decode_side(self, size: Size) -> int | None:
        """Return the maximum longer side to decode at: `cap`, raised to the resolution that `size` needs."""
        if self.cap is None or size == "native":
            return None
        return max(
            self.cap, round(get_longer_side(size) * (PHOTO_ASPECT_RATIO if self.aspects == SQUARE_ASPECT_RATIOS else 1))
        )

    def get_input_shape(self, image_shape: Shape, size: Size) -> Shape:
        """Return the model's input height and width for an image of `image_shape` at `size`."""
        if size == "native":
            self.validate_size(image_shape)
            return image_shape
        self.validate_size(size)
        if isinstance(size, tuple):
            return size
        image_ratio = image_shape[1] / image_shape[0]
        ratio = 1.0 if self.crop else min(self.aspects, key=lambda aspect: abs(math.log(aspect / image_ratio)))
        height, width = (round(size / ratio), size) if ratio >= 1 else (size, round(size * ratio))
        return self.get_nearest_shape((height, width))

    def get_typical_shape(self, size: Size) -> Shape:
        """The input shape of a square image at `size`. With one aspect ratio, it is that of every image."""
        return self.get_input_shape(get_height_width(size), size)

    def get_nearest_shape(self, shape: Shape) -> Shape:
        """Return the supported input shape that is closest to `shape`."""
        sides = (max(shape),) * 2 if self.square else shape
        limits = zip(self.smallest, self.largest or sides, self.step, strict=True)
        height, width = (
            min_side + max(0, round((min(side, max_side) - min_side) / step)) * step
            for side, (min_side, max_side, step) in zip(sides, limits, strict=True)
        )
        return height, width

    def describe_supported_sizes(self) -> str:
        """Describe the input sizes that the model supports."""
        kind = "square size" if self.square else "size"
        text = f"any {kind} from {format_size(self.smallest)}"
        if self.largest:
            text += f" to {format_size(self.largest)}"
        if self.step == (1, 1):
            return text
        step_text = format_size(self.step[0] if self.step[0] == self.step[1] else self.step)
        is_multiple = all(min_side % step == 0 for min_side, step in zip(self.smallest, self.step, strict=True))
        return f"{text} whose sides are multiples of {step_text}" if is_multiple else f"{text} in steps of {step_text}"

    def validate_size(self, size: Size) -> None:
        """Raise ToolkitError if the model does not support `size`."""
        if size == "native":
            return
        height, width = get_height_width(size)
        if height < self.smallest[0] or width < self.smallest[1]:
            raise ToolkitError(
                f"Size {format_size(size)} is below this model's smallest, {format_size(self.smallest)}. "
                "Use a larger --input-size."
            )
        if max(height, width) > MAX_SIDE:
            raise ToolkitError(
                f"Size {format_size(size)} is over {MAX_SIDE} pixels a side. Use a smaller --input-size."
            )
        if (nearest := self.get_nearest_shape((height, width))) != (height, width):
            raise ToolkitError(
                f"This model takes {self.describe_supported_sizes()}, "
                f"so not {format_size(size)}. The nearest is {format_size(nearest)}."
            )
