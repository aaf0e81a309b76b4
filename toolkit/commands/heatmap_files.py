"""The pictures that `toolkit predict --heatmaps` writes."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolkit import files
from toolkit.data.decode import convert_to_pil_image, decode_image
from toolkit.errors import ToolkitError
from toolkit.progress import ProgressCallback, ProgressUpdate
from toolkit.records.extra_outputs import HEATMAP
from toolkit.runtime.classifier import Classifier
from toolkit.runtime.extra_outputs import require_extra_output
from toolkit.runtime.heatmaps import draw_heatmap
from toolkit.runtime.model import Model

SUFFIX = ".heatmap.png"  # so that no picture replaces one of the user's images
MAX_PICTURE_SIDE = 1024
MAX_STEM_LENGTH = 50  # in characters, each of up to 4 bytes; most file systems allow 255 bytes


def require_heatmap_directory(directory: Path, model: Model) -> None:
    """Raise ToolkitError unless `model` has heat maps and `directory` can hold them."""
    require_extra_output(model, HEATMAP)
    if directory.is_file():
        raise ToolkitError(f"--heatmaps {directory} is a file. Name a directory.")
    files.check_writable(directory / SUFFIX)


def write_heatmaps(classifier: Classifier, paths: Sequence[str], directory: Path, progress: ProgressCallback) -> None:
    """Write a picture for each of the image files `paths`, one at a time, because a map has its image's size."""
    for count, (path, name) in enumerate(zip(paths, _generate_file_names(paths), strict=True), 1):
        (heatmap,) = classifier.compute_heatmaps(path)
        pixels, _ = decode_image(path, MAX_PICTURE_SIDE, classifier.model.preparation.pixel_range)
        draw_heatmap(convert_to_pil_image(pixels), heatmap).save(stream := io.BytesIO(), "PNG")
        files.write_bytes(directory / name, stream.getvalue())
        progress(ProgressUpdate("Drawing heat maps", count, len(paths)))


def _generate_file_names(paths: Sequence[str]) -> Iterator[str]:
    """Yield a name for each of `paths`: its part below their common directory, with a number if that is taken."""
    all_parts = [Path(os.path.abspath(path)).with_suffix("").parts for path in paths]
    common_length = next(
        (index for index, names in enumerate(zip(*all_parts, strict=False)) if len(set(names)) > 1), -1
    )
    used_names = set()
    for parts in all_parts:
        stem = "_".join(parts[common_length or 1 :])[-MAX_STEM_LENGTH:]
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name.casefold() not in used_names)
        used_names.add(name.casefold())
        yield name + SUFFIX
