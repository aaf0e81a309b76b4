"""Reads the image metadata of the ONNX specification, which Azure Custom Vision and Windows ML's converters write."""

from collections.abc import Mapping

from toolkit.records.normalization import Normalization
from toolkit.runtime.declarations.base import Declaration, Scaling

# The specification makes the keys and the values case-insensitive.
FORMAT_KEY, RANGE_KEY = "image.bitmappixelformat", "image.nominalpixelrange"
CHANNEL_COUNTS = {"gray8": 1, "rgb8": 3, "bgr8": 3}
SCALINGS = {
    "nominalrange_0_255": Scaling(255),
    "normalized_0_1": Scaling(1),
    "normalized_1_1": Scaling(1, Normalization((0.5,), (0.5,))),
    "nominalrange_16_235": Scaling(1, Normalization((-16 / 219,), (1 / 219,))),
}


def read_image_metadata(metadata: Mapping[str, str]) -> Declaration:
    entries = {key.lower(): value.strip().lower() for key, value in metadata.items()}
    pixel_format = entries.get(FORMAT_KEY, "")
    pixel_range = entries.get(RANGE_KEY, "")
    unknown = [repr(value) for value in (pixel_format, pixel_range) if value not in ("", *CHANNEL_COUNTS, *SCALINGS)]
    return Declaration(
        "its ONNX image metadata",
        scaling=SCALINGS.get(pixel_range),
        bgr={"rgb8": False, "bgr8": True}.get(pixel_format),
        channels=CHANNEL_COUNTS.get(pixel_format),
        note=f"Ignored the unsupported image metadata {', '.join(unknown)}." if unknown else None,
    )
