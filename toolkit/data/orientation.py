"""Applying an image's EXIF orientation."""

from PIL import ExifTags, Image

TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # these swap the height and the width


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of a JPEG or a loaded `image`: 1 (upright) if it is missing or damaged.

    Other formats need loading first: a PNG's EXIF may follow its pixels, and loading a TIFF applies its orientation.
    """
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation if orientation in TRANSPOSES else 1
    except Exception:  # Pillow's EXIF parser has no exception of its own
        return 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(TRANSPOSES[orientation])
