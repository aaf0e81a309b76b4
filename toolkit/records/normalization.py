"""Input normalization, and parsing of `--normalize`: `imagenet`, `none`, or a mean and a standard deviation."""

import math
import re
from dataclasses import dataclass

from toolkit.errors import ToolkitError


@dataclass(frozen=True)
class Normalization:
    """(pixel - mean) / std, for pixels in 0..1. A single value is broadcast to all channels."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise ToolkitError(f"Cannot normalize by {self}. Every value must be finite, and every std above 0.")

    def __str__(self) -> str:
        mean = ",".join(f"{value:g}" for value in self.mean)
        std = ",".join(f"{value:g}" for value in self.std)
        return f"mean {mean} and deviation {std}"

    @property
    def is_identity(self) -> bool:
        return set(self.mean) == {0} and set(self.std) == {1}

    def validate(self, channels: int, max_pixel_value: float = 1.0) -> None:
        """Raise ToolkitError unless the values fit `channels` channels of pixels in 0..`max_pixel_value`."""
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise ToolkitError(f"The model has {channels} channel(s), which does not fit {self}. Give one value each.")
        if max(self.mean) > max_pixel_value:
            raise ToolkitError(f"Pixels here are in 0..1, which does not fit {self}. Divide those values by 255.")


NAMED_NORMALIZATIONS = {
    "none": Normalization(),
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def parse_numbers(value: object) -> tuple[float, ...]:
    text = re.sub(r"[()\[\]]", " ", str(value)).strip(" ,")
    try:
        return tuple(float(token) for token in re.split(r"[\s,;:/]+", text))
    except ValueError:
        raise ToolkitError(f"{value!r} is not a list of numbers.") from None


def parse_normalization(value: object) -> Normalization:
    """Parse a name, text such as `0.5/0.25` or `0.5,0.5,0.4/0.2,0.2,0.3`, or a (mean, std) pair."""
    if isinstance(value, str) and value.lower() in NAMED_NORMALIZATIONS:
        return NAMED_NORMALIZATIONS[value.lower()]
    try:
        parts = re.split("[/:;]", value) if isinstance(value, str) else list(value)  # type: ignore[call-overload]
        if len(parts) == 1:
            numbers = parse_numbers(parts[0])
            parts = [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]] if len(numbers) in (2, 6) else []
        mean, std = (parse_numbers(part.tolist() if hasattr(part, "tolist") else part) for part in parts)
    except (ToolkitError, ValueError, TypeError):
        raise ToolkitError(
            f"{value!r} is not a normalization. Give imagenet, none, or MEAN/STD as in 0.5,0.5,0.5/0.25,0.25,0.25."
        ) from None
    return Normalization(mean, std)
