"""The time from an image to its class, beside the model's own."""

from dataclasses import dataclass

from toolkit.records.sizes import Shape


@dataclass(frozen=True)
class ServingLatency:
    """Median milliseconds for one image of the user's data."""

    image_to_class_ms: float
    model_ms: float
    preprocessing_ms: float  # decoding and resizing
    image_shape: Shape  # the median height and width of the timed images

    @property
    def is_decoding_dominant(self) -> bool:
        return self.preprocessing_ms > self.image_to_class_ms / 2

    def describe(self) -> str:
        """Return one sentence with both times, and a second one if decoding is most of the total."""
        height, width = self.image_shape
        text = (
            f"From an image of {height}x{width} to its class takes {self.image_to_class_ms:.2f} ms, "
            f"of which the model takes {self.model_ms:.2f} ms."
        )
        if not self.is_decoding_dominant:
            return text
        return (
            f"{text} Decoding and resizing are most of it ({self.preprocessing_ms:.2f} ms), "
            "so smaller images save more time than a faster model."
        )
