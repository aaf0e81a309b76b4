"""Input sizes: a longer side (`56`), an exact height and width (`48x64`), or `native`."""

import re
from collections.abc import Iterable
from typing import Literal

from toolkit.errors import ToolkitError

MAX_SIDE = 8192

Shape = tuple[int, int]
Size = int | Shape | Literal["native"]


def parse_size(value: object) -> Size:
    """Parse a size from text, an integer, or a (height, width) pair."""
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip()
    if text.lower() == "native":
        return "native"
    match = re.fullmatch(r"([0-9]{1,12})(?:\s*[xX\u00d7]\s*([0-9]{1,12}))?", text)
    if not match:
        raise ToolkitError(f"{text!r} is not a size. Give a longer side (56), height by width (48x64) or native.")
    sides = [int(side) for side in match.groups() if side]
    if not all(1 <= side <= MAX_SIDE for side in sides):
        raise ToolkitError(f"Size {text} is out of range. Each side must be from 1 to {MAX_SIDE} pixels.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def split_comma_list(text: str) -> list[str]:
    """Split the comma-separated `text`. Raises ToolkitError if an entry is empty."""
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entries):
        raise ToolkitError(f"The list {text!r} has an empty entry. Put one comma between values, as in 28,40,56.")
    return entries


def parse_sizes(values: object) -> tuple[Size, ...]:
    """Parse comma-separated text, an iterable or one integer. Keeps the order and removes duplicates."""
    if isinstance(values, str):
        values = split_comma_list(values)
    return tuple(dict.fromkeys(map(parse_size, values if isinstance(values, Iterable) else [values])))


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}" if isinstance(size, tuple) else str(size)


def format_sizes(sizes: Iterable[Size]) -> str:
    return ",".join(map(format_size, sizes))


def get_height_width(size: Size) -> Shape:
    """Return the (height, width) of a square image at `size`."""
    if size == "native":
        raise ToolkitError("The size native means each image's own, and there are no images here. Give a number.")
    return size if isinstance(size, tuple) else (size, size)


def get_longer_side(size: Size) -> int:
    return max(get_height_width(size))


def scale_size(size: Size, factor: float) -> Size:
    height, width = (max(1, round(side * factor)) for side in get_height_width(size))
    return (height, width) if isinstance(size, tuple) else height


def select_representative_sizes(sizes: tuple[Size, ...]) -> tuple[Size, ...]:
    """Return the first, middle and last of the ascending `sizes`, without duplicates."""
    return tuple(dict.fromkeys((sizes[0], sizes[len(sizes) // 2], sizes[-1])))


def compute_crop_fraction(size: Size, resize: int | None) -> float | None:
    """Return the fraction of the shorter side that is kept by resizing it to `resize` and center-cropping to `size`."""
    if resize is None:
        return None
    if resize < get_longer_side(size):
        raise ToolkitError(
            f"Cannot crop {format_size(size)} from an image resized to {resize}. Raise --resize, or lower --input-size."
        )
    return get_longer_side(size) / resize


def compute_area(size: Size) -> int:
    height, width = get_height_width(size)
    return height * width
