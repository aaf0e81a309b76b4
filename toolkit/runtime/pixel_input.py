"""Runs a file that resizes its images itself: the preprocessing left to the host, and a test of the back end."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from toolkit.records.cards import ModelCard
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape, Size, get_height_width
from toolkit.runtime.backends import CPU
from toolkit.runtime.backends.base import Backend, BackendConfig

TIMING_SCALE = 2  # the sides of a placeholder image for timing, as a multiple of the network's
RESIZE_TEST_MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
resize_test (uint8[1, 3, 16, 16] image) => (float[1, 3, 2, 2] resized)
<int64[4] sizes = {1, 3, 2, 2}>
{
    levels = Resize<mode = "linear", antialias = 1, exclude_outside = 1>(image, , , sizes)
    resized = Cast<to = 1>(levels)
}
"""
RESIZE_TEST_TOLERANCE = 1  # in levels of 255


@dataclass(frozen=True)
class PassThroughPreprocessing(PreprocessingConfig):
    """At `network_size`, images are decoded to upright RGB at full resolution, and are not resized."""

    network_size: Size = "native"  # the size that the file resizes to

    @classmethod
    def from_card(cls, card: ModelCard) -> "PassThroughPreprocessing":
        return cls(3, cap=card.preparation.cap, network_size=card.main_size)  # `cap` selects the data set's cache

    def get_max_decode_side(self, size: Size) -> None:
        return None

    def get_input_shape(self, image_shape: Shape, size: Size) -> Shape:
        """Return `image_shape`, unless `size` is an exact shape other than `network_size`, as for a placeholder."""
        return size if isinstance(size, tuple) and size != self.network_size else image_shape

    def get_typical_shape(self, size: Size) -> Shape:
        height, width = get_height_width(size)
        return TIMING_SCALE * height, TIMING_SCALE * width

    def validate_size(self, size: Size) -> None:
        """The file takes images of any shape."""


@cache
def supports_antialiased_resize(backend: Backend) -> bool:
    """Whether `backend` resizes as the CPU provider does. OpenVINO, for one, ignores `antialias` without an error."""
    if backend.name == CPU.name:
        return True
    import onnx.parser  # slow to import

    image = np.random.default_rng(0).integers(0, 256, (1, 3, 16, 16), np.uint8)
    source = onnx.parser.parse_model(RESIZE_TEST_MODEL).SerializeToString()
    config = BackendConfig(source, "image", ("resized",), image.shape, "uint8", threads=1)
    try:
        actual, expected = (item.open(config)(image.shape).call(image)["resized"] for item in (backend, CPU))
    except Exception:  # the runtimes' exceptions share no base class
        return False
    return bool(np.abs(actual - expected).max() <= RESIZE_TEST_TOLERANCE)
