"""Decoding a file, bytes, a PIL image or an array to upright, channels-first uint8 pixels."""

import io
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol, cast, runtime_checkable

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from toolkit.data.bit_depth import (
    COPIED_TAGS_KEY,
    HIGH_BIT_DEPTHS,
    WHITE_IS_ZERO,
    get_bit_depth,
    get_tiff_tags,
    read_samples,
)
from toolkit.data.orientation import SIDEWAYS_ORIENTATIONS, apply_orientation, read_orientation
from toolkit.data.pixel_range import EMPTY_RANGE, Levels, measure_levels
from toolkit.data.resampling import Raster, get_planes, get_raster_shape, reduce_large_sides
from toolkit.errors import ToolkitError, summarize_error
from toolkit.records.machine import count_usable_cores
from toolkit.records.preprocessing import PixelRange
from toolkit.records.sizes import Shape

# An allowlist, because some of Pillow's other formats run an external program on the file.
FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
MAX_PIXELS = 170_000_000
JPEG_BLOCK_BYTES = 1 << 20  # Pillow takes the GIL between blocks, which are 64 KB by default
EncodedImage = bytes | bytearray | memoryview
# Maps a JPEG's upright shape to the shape that it will be resized to, or to None to decode it at full scale.
ShapeSelector = Callable[[Shape], Shape | None]


@runtime_checkable
class TorchTensor(Protocol):
    """The methods of `torch.Tensor` that `convert_tensor` calls, so that torch need not be imported."""

    def is_floating_point(self) -> bool: ...
    def float(self) -> "TorchTensor": ...
    def numpy(self, *, force: bool = False) -> Any: ...


ImageSource = str | os.PathLike[str] | EncodedImage | IO[bytes] | Image.Image | np.ndarray | TorchTensor

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
# Pillow refuses a PNG with over 1 MB in its color profile or in one text chunk. Its limit on all text is enough.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class UnreadableError(ToolkitError):
    """One image cannot be decoded. The message gives the reason, without the image's name."""


class BitDepthError(UnreadableError):
    """An image lacks the 12- or 16-bit values that `pixel_range` maps."""

    def __init__(self, pixel_range: PixelRange, reason: str) -> None:
        super().__init__(f"expected 16-bit values in {pixel_range[0]}..{pixel_range[1]}, but {reason}")


def create_unreadable_error(failures: list[str]) -> ToolkitError:
    count_text = "1 image" if len(failures) == 1 else f"{len(failures):,} images"
    return ToolkitError("\n  ".join([f"Cannot read {count_text}. Convert, repair or remove:", *failures]))


def read_stream(stream: IO[bytes]) -> bytes:
    """Return the contents of `stream`, from offset 0 if it is seekable."""
    if isinstance(stream, io.TextIOBase):
        raise ToolkitError('An image file is open as text. Open it with mode "rb".')
    try:
        if hasattr(stream, "seekable") and stream.seekable():
            stream.seek(0)
        return stream.read()
    except (OSError, ValueError) as error:
        raise ToolkitError(f"Cannot read an image from a file object: {summarize_error(error)}") from error


def convert_tensor(tensor: TorchTensor) -> np.ndarray:
    """Convert a [..., channels, height, width] `tensor` on any device to a [..., height, width, channels] array.

    The layout is unchanged if axis -3 does not have size 1, 3 or 4.
    """
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)  # NumPy has no bfloat16
    return np.moveaxis(array, -3, -1) if array.ndim >= 3 and array.shape[-3] in (1, 3, 4) else array


def snapshot_image(source: ImageSource) -> ImageSource:
    """Return a source that decodes as `source` does now, even if its buffer, frame or file changes afterwards."""
    with _translate_errors():
        if isinstance(source, Image.Image):
            source = _get_unloaded_path(source) or _copy_image(source)
        if isinstance(source, str | os.PathLike):
            return Path(source).read_bytes()
        if isinstance(source, np.ndarray):
            return source.copy()
        return bytes(source) if isinstance(source, EncodedImage) else source


def reject_widened_bytes(source: ImageSource) -> None:
    """Refuse in-memory uint16 pixels that are all in 0..255, which scaling to 8 bits would turn black."""
    if isinstance(source, Image.Image) and source.format is None and source.mode.startswith("I;16"):
        source = np.asarray(source)
    is_uint16 = isinstance(source, np.ndarray) and source.dtype.kind == "u" and source.dtype.itemsize == 2
    if is_uint16 and 0 < (maximum := np.max(source, initial=0)) <= 255:  # type: ignore[arg-type]
        raise UnreadableError(
            f"uint16 pixels span 0..65535, but the maximum is {maximum}; convert 8-bit values to uint8"
        )


def decode_image(
    source: ImageSource, max_decode_side: int | None, pixel_range: PixelRange | None = None
) -> tuple[np.ndarray, Shape]:
    """Return uint8 [1 or 3, height, width] pixels, and the upright (height, width) before downscaling.

    The longer side is limited to `max_decode_side`. `pixel_range` is mapped to 0..255, and requires a 12- or 16-bit
    image. None maps the full range of the image's bit depth.
    """
    raster, shape = decode_raster(source, max_decode_side, pixel_range)
    return np.ascontiguousarray(get_planes(raster)), shape


def decode_raster(
    source: ImageSource,
    max_decode_side: int | None,
    pixel_range: PixelRange | None,
    select_shape: ShapeSelector | None = None,
) -> tuple[Raster, Shape]:
    """Decode like `decode_image`, without a change of layout. A uint8 array that needs no conversion is not copied.

    A JPEG that `select_shape` maps to half its size or less is decoded at reduced scale, and resized to that shape.
    """
    if isinstance(source, np.ndarray) and pixel_range is None and _is_raster(source):
        return _limit_longer_side(source, source.shape[:2], max_decode_side), source.shape[:2]
    with _translate_errors():
        if isinstance(source, np.ndarray):
            return _extract_raster(_convert_array_to_image(source, pixel_range), max_decode_side)
        if isinstance(source, Image.Image):
            if (path := _get_unloaded_path(source)) is None:
                return _extract_raster(_map_image_range(_copy_image(source), None, pixel_range), max_decode_side)
            source = path
        if isinstance(source, str | os.PathLike):
            # Given a path, Pillow maps an uncompressed TIFF into memory, and corrupts one with a rotated orientation.
            with open(source, "rb") as stream:
                return decode_raster(stream, max_decode_side, pixel_range, select_shape)
        file = cast(IO[bytes], io.BytesIO(source) if isinstance(source, EncodedImage) else source)
        if not hasattr(file, "read"):
            raise TypeError(
                f"expected a path, bytes, a file object, a PIL image, an array or a tensor, not {type(source).__name__}"
            )
        with _open_image(file) as image:
            mapped = _map_image_range(image, file, pixel_range)
            reduced = select_shape and isinstance(mapped, JpegImageFile) and _decode_reduced_jpeg(mapped, select_shape)
            return reduced or _extract_raster(mapped, max_decode_side)


def _is_raster(array: np.ndarray) -> bool:
    has_raster_axes = array.ndim == 2 or array.shape[2:] == (3,)
    return has_raster_axes and array.dtype == np.uint8 and 0 < array.shape[0] * array.shape[1] <= MAX_PIXELS


def _open_image(file: IO[bytes]) -> Image.Image:
    """Read the header of an image in one of FORMATS, or in HEIF."""
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(8)[4:] != b"ftyp":
            raise
    from pi_heif import HeifImageFile  # applies the container's rotation, and resets the EXIF orientation

    file.seek(0)
    return HeifImageFile(file)


def decode_and_measure(
    content: bytes, max_decode_side: int, pixel_range: PixelRange | None
) -> tuple[np.ndarray, Shape, Levels]:
    """Decode `content` like `decode_image`. If `pixel_range` is None, also measure the levels that select one."""
    with _translate_errors(), _open_image(file := io.BytesIO(content)) as image:
        depth = get_bit_depth(image)
        raster, shape = _extract_raster(_map_image_range(image, file, pixel_range), max_decode_side)
        pixels = np.ascontiguousarray(get_planes(raster))
        if pixel_range or depth not in HIGH_BIT_DEPTHS:
            return pixels, shape, (depth, EMPTY_RANGE, EMPTY_RANGE)
        if (samples := read_samples(image, file)) is None:
            samples = np.moveaxis(pixels, 0, -1).astype(np.uint16) << 8 | 128  # enough to detect a narrow range
        return pixels, shape, measure_levels(samples, depth)


def _map_image_range(image: Image.Image, file: IO[bytes] | None, pixel_range: PixelRange | None) -> Image.Image:
    """Return `image`, which was opened from `file`, with any `pixel_range` mapped to 8 bits."""
    if pixel_range is None:
        return image
    _require_pixel_limit(image)
    if (depth := get_bit_depth(image)) not in HIGH_BIT_DEPTHS:
        raise BitDepthError(pixel_range, f"the image has {depth}-bit pixels (mode {image.mode})")
    if (samples := read_samples(image, file)) is None:
        raise BitDepthError(
            pixel_range, "Pillow reads only 8 bits of this image; use a grayscale or RGB PNG file, or a uint16 array"
        )
    return _convert_array_to_image(samples, pixel_range)


def _map_sample_range(samples: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Map uint16 [height, width] or [height, width, 3 or 4] to uint8. Alpha keeps its full range."""
    if (samples.dtype.kind, samples.dtype.itemsize) != ("u", 2):
        raise BitDepthError(pixel_range, f"the pixels are {samples.dtype}; give the unscaled values as uint16")
    low, high = pixel_range
    mapped = np.rint((samples.clip(low, high) - low).astype(np.float32) * 255 / (high - low)).astype(np.uint8)
    if samples.shape[2:] == (4,):
        mapped[..., 3] = _scale_to_uint8(samples[..., 3])
    return mapped


def _require_pixel_limit(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _get_unloaded_path(image: Image.Image) -> str | None:
    """Return the file of an image that is at its first frame and not loaded yet, and so decodes as that file does."""
    return (getattr(image, "filename", None) or None) if getattr(image, "tile", None) and image.tell() == 0 else None


def _copy_image(image: Image.Image) -> Image.Image:
    """Copy the current frame with its format and TIFF tags, which `Image.copy` drops."""
    copy = image.copy()
    copy.format = image.format
    copy.info[COPIED_TAGS_KEY] = get_tiff_tags(image)
    return copy


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableError("not a JPEG, PNG, HEIC, WebP, BMP, TIFF, GIF, AVIF or PPM image") from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except (MemoryError, UnreadableError):
        raise
    except Exception as error:  # each decoder has its own exceptions for a damaged file
        raise UnreadableError(getattr(error, "strerror", None) or summarize_error(error)) from error


def _convert_array_to_image(array: np.ndarray, pixel_range: PixelRange | None) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"an array must be [height, width] or [height, width, 1, 3 or 4], not {list(array.shape)}")
    return Image.fromarray(_map_sample_range(array, pixel_range) if pixel_range else _scale_to_uint8(array))


def _scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale `values` to uint8 from the full range of their dtype: 0..65535, or 0..1 for floats and booleans."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "fb":
        max_value = 1
    elif values.dtype.kind == "u" and values.dtype.itemsize == 2:
        max_value = 65535
    else:
        raise ValueError(f"{values.dtype} pixels have no fixed range; use uint8, uint16, or floats in 0..1")
    if not (values.min() >= 0 and values.max() <= max_value):
        raise ValueError("floating-point pixels must lie in 0..1; use uint8 for 0..255")
    return np.rint(values.astype(np.float32) * (255 / max_value)).astype(np.uint8)


def _decode_reduced_jpeg(image: JpegImageFile, select_shape: ShapeSelector) -> tuple[Raster, Shape] | None:
    """Return `image` resized to the selected shape, and its original shape. Returns None if it needs full scale."""
    _require_pixel_limit(image)
    orientation = read_orientation(image)
    is_sideways = orientation in SIDEWAYS_ORIENTATIONS
    stored_size = image.size  # (width, height), before the orientation is applied
    original_shape = stored_size if is_sideways else stored_size[::-1]
    if (shape := select_shape(original_shape)) is None:
        return None
    target_size = shape if is_sideways else shape[::-1]
    draft = image.draft(None, target_size)
    if draft is None or image.size == stored_size:
        return None
    image.decodermaxblock = JPEG_BLOCK_BYTES
    _, box = draft  # excludes the part of the last row and column that lies outside the image
    resized = _convert_to_grayscale_or_rgb(image).resize(target_size, Image.Resampling.BILINEAR, box)
    return apply_orientation(resized, orientation), original_shape


def _extract_raster(image: Image.Image, max_decode_side: int | None) -> tuple[Raster, Shape]:
    _require_pixel_limit(image)
    shape = get_raster_shape(image)
    if isinstance(image, JpegImageFile):
        image.draft(None, _compute_limited_shape(shape, max_decode_side)[::-1])
    image.load()
    if not isinstance(image, JpegImageFile):
        shape = get_raster_shape(image)  # loading a TIFF applies its orientation
    orientation = read_orientation(image)
    if orientation in SIDEWAYS_ORIENTATIONS:
        shape = shape[::-1]
    upright = apply_orientation(_convert_to_grayscale_or_rgb(image), orientation)
    return _limit_longer_side(upright, shape, max_decode_side), shape


def _compute_limited_shape(shape: Shape, max_decode_side: int | None) -> Shape:
    if not max_decode_side or max(shape) <= max_decode_side:
        return shape
    scale = max_decode_side / max(shape)
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def _limit_longer_side(raster: Raster, original_shape: Shape, max_decode_side: int | None) -> Raster:
    if (shape := _compute_limited_shape(original_shape, max_decode_side)) == original_shape:
        return raster
    return reduce_large_sides(raster, shape).resize(shape[::-1], Image.Resampling.BILINEAR)


def _convert_to_grayscale_or_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to mode L or RGB, with transparent pixels composited on white."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        # Pillow's own conversion clips these instead of scaling them, and it applies a TIFF's tags only up to 8 bits.
        values = np.asarray(image)
        tags = get_tiff_tags(image)
        if tags.get(BITSPERSAMPLE) == (12,):
            values = values / 4095
        if image.mode == "I" and image.format == "PPM":  # Pillow widens 16-bit PGM
            values = values.astype(np.uint16)
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], np.uint16(65535), values)
        grayscale = Image.fromarray(_scale_to_uint8(values))
        return ImageOps.invert(grayscale) if tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO else grayscale
    is_grayscale = image.mode in ("1", "L", "LA", "La")
    if image.mode in ("P", "PA"):
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        is_grayscale = bool((palette == palette[:, :1]).all())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if is_grayscale else "RGB"
    return image if image.mode == mode else image.convert(mode)


def convert_to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 [1 or 3, height, width] `pixels` to a PIL image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], chunk_size: int = 8, max_workers: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`, using `max_workers` threads (default: one for each core).

    Each task has `chunk_size` items. About two tasks for each thread are prefetched.
    """
    worker_count = max_workers or count_usable_cores()
    remaining = iter(items)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(worker_count) as executor:
        while chunk := list(islice(remaining, chunk_size)):
            pending.append(executor.submit(lambda items: [function(item) for item in items], chunk))
            if len(pending) > 2 * worker_count:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
