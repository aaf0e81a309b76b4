"""Converts a file to one that takes pixels, and verifies the result against `Classifier` on the original."""

import math
import tempfile
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.decode import decode_image
from toolkit.data.resize import preprocess_batch
from toolkit.data.splits import Splits
from toolkit.errors import AccuracyError, ExportError, ToolkitError
from toolkit.exporting.pixel_input.wrapping import INPUT, OUTPUT, add_preprocessing, build_resizing_model
from toolkit.exporting.writing import serialize_with_card
from toolkit.progress import ignore_progress
from toolkit.records.cards import ModelCard
from toolkit.records.preprocessing import PreprocessingConfig, describe_pixel_range
from toolkit.records.sizes import Shape, Size, format_size, get_longer_side
from toolkit.runtime.classifier import Classifier
from toolkit.runtime.model import NO_OVERRIDES, Model, read_model
from toolkit.runtime.runner import Runner
from toolkit.runtime.scores import convert_to_probabilities
from toolkit.runtime.session import format_runtime_error, open_session

MIN_AGREEMENT = 0.995
AGREEMENT_SAMPLE_SIZES = (400, 2000)  # the next is used only if the agreement is too low
MAX_IMAGE_SIDE = 500  # of the data set's images in the agreement check, which bounds its duration
IMAGES_PER_CALL = 32
MAX_PIXEL_ERROR = 4  # in levels of 255; each pass of each resize rounds
# Of a probability, on identical resized pixels. In a lower precision, the scaling's last bit can change a rounding.
PROBABILITY_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 5e-2}


@dataclass(frozen=True)
class PixelInputCheck:
    """The result of comparing a file that takes pixels with `Classifier` on the same model without them."""

    size: Size
    shape_count: int  # of synthetic images
    max_pixel_error: int  # after resizing those, in levels of 255
    image_count: int = 0  # of the data set, outside its test split
    agreement: float | None = None  # the fraction of those with the same top class; None without a data set


def require_expressible(preparation: PreprocessingConfig, size: Size) -> None:
    """Raise ToolkitError unless a file that takes uint8 pixels can apply `preparation` at `size`."""
    if preparation.pixel_range:
        raise ToolkitError(
            f"This model needs {describe_pixel_range(preparation.pixel_range)}, which the uint8 input of "
            "--with-preprocessing cannot hold. Export it without that option."
        )
    if size == "native":
        raise ToolkitError("--with-preprocessing resizes to one size, so --input-size cannot be native.")
    preparation.validate_size(size)


def convert_to_pixel_input(
    graph: onnx.ModelProto, card: ModelCard, source: Model | None, splits: Splits | None
) -> tuple[bytes, PixelInputCheck]:
    """Return the serialized file that applies the preprocessing for `card.main_size`, `graph`, and the softmax.

    `source` is the ONNX file that `graph` comes from, if any. Raises ExportError if the verification fails.
    """
    size = card.main_size
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        path.write_bytes(serialize_with_card(graph, card, verified=source is None or source.is_verified))
        model = read_model(path, source.name if source else None, source.overrides if source else NO_OVERRIDES)
        runner = Runner(model, spin=False)
        shape = model.preparation.get_typical_shape(size)
        score_count = _count_scores(runner, shape)
        batch_size = runner.find_fixed_batch(shape)
        pixel_card = replace(
            card, classes=model.classes, preparation=model.preparation, normalization="in graph", takes_pixels=True
        )
        pixel_card = replace(pixel_card, interface=None)
        if normalization := model.overrides.normalization:
            pixel_card = replace(pixel_card, mean=normalization.mean, std=normalization.std)
        was_edited = model.has_recorded_preprocessing and not model.is_verified
        pixel_graph = add_preprocessing(graph, model, size, batch_size, score_count)
        content = serialize_with_card(pixel_graph, pixel_card, verified=not was_edited)
        check = _verify_on_synthetic_images(content, runner, size, batch_size)
        if splits is None:
            return content, check
        pixel_path = Path(directory, "pixels.onnx")
        pixel_path.write_bytes(content)
        return content, _verify_agreement(read_model(pixel_path), model, splits, check)


def _count_scores(runner: Runner, shape: Shape) -> int:
    """Return the number of values for each image in the model's output, which a file need not declare."""
    model = runner.model
    images = np.zeros((model.fixed_batch_size or 1, model.preparation.channels, *shape), np.uint8)
    runner.compute_scores(images)  # raises if the output is not class scores
    output = runner.get_call(len(images), shape)(model.create_input_tensor(images))
    return output.size // len(images)


def _list_image_shapes(preparation: PreprocessingConfig, size: Size) -> list[Shape]:
    """Return tiny, odd and large shapes, the network's own, and one of each recorded aspect ratio."""
    side = get_longer_side(size)
    height, width = preparation.get_typical_shape(size)
    shapes = [(1, 1), (7, 5), (height, width), (height, 2 * width + 1), (2 * height + 1, width), (720, 1280)]
    shapes += [(500, 375), (side + 3, 5 * side), (5 * side, side + 3)]
    aspect_ratios = () if preparation.crop else preparation.aspects
    shapes += [(math.ceil(1.5 * side / ratio**0.5), math.ceil(1.5 * side * ratio**0.5)) for ratio in aspect_ratios]
    return list(dict.fromkeys(shapes))


def _generate_images(count: int, shape: Shape) -> np.ndarray:
    """Return deterministic uint8 [count, height, width, 3] images, with both smooth regions and noise."""
    generator = np.random.default_rng(shape)
    cells = generator.integers(0, 192, (count, 5, 5, 3), np.uint8)
    smooth = np.array([Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR) for image in cells])
    return smooth + generator.integers(0, 64, smooth.shape, np.uint8)


def preprocess_array(image: np.ndarray, preparation: PreprocessingConfig, size: Size) -> np.ndarray:
    """Return the uint8 [channels, height, width] pixels that `Classifier` makes of the RGB array `image`."""
    pixels, shape = decode_image(image, preparation.get_max_decode_side(size))
    return preprocess_batch(pixels[None], preparation, preparation.get_input_shape(shape, size))[0]


def _verify_on_synthetic_images(content: bytes, runner: Runner, size: Size, batch_size: int | None) -> PixelInputCheck:
    """Compare the resized pixels with the toolkit's, and the probabilities with `runner`'s on those same pixels."""
    model = runner.model
    try:
        onnx.checker.check_model(content)
        session = open_session(content, spin=False)
    except (onnx.checker.ValidationError, ToolkitError) as error:
        raise ExportError(f"With its preprocessing, the graph is not valid: {format_runtime_error(error)}") from error
    resizing_session = open_session(
        build_resizing_model(model.preparation, size, model.precision).SerializeToString(), spin=False
    )
    shapes = _list_image_shapes(model.preparation, size)
    max_pixel_error = 0
    for index, shape in enumerate(shapes):
        images = _generate_images(batch_size or 1 + index % 2, shape)
        context = f"On an image of {format_size(shape)}, the graph"
        (resized,) = resizing_session.run(None, {INPUT: images})
        expected_pixels = np.stack([preprocess_array(image, model.preparation, size) for image in images])
        pixel_error = _measure_error(resized, expected_pixels)
        if pixel_error > MAX_PIXEL_ERROR:
            raise ExportError(f"{context}'s resized pixels are off by {pixel_error:g} (limit {MAX_PIXEL_ERROR}).")
        max_pixel_error = max(max_pixel_error, int(pixel_error))
        try:  # the runner is first, because it tries a third-party graph's new shape in a subprocess
            expected_outputs = runner.compute_outputs(resized)
            probabilities, *extra_outputs = session.run([OUTPUT, *runner.extra_outputs], {INPUT: images})
        except Exception as error:  # the runtime's exceptions share no base class
            raise ExportError(
                f"{context} fails: {format_runtime_error(error)}\n"
                "If the model takes only one shape, give it as --input-size HEIGHTxWIDTH."
            ) from error
        for name, output in zip(runner.extra_outputs, extra_outputs, strict=True):
            if output.shape != expected_outputs[name].shape or not np.isfinite(output).all():
                raise ExportError(f"{context}'s output {name} is not finite, or has the wrong shape.")
        expected = convert_to_probabilities(expected_outputs[model.output], model.score_type)
        probability_error = _measure_error(probabilities, expected)
        if not probability_error <= PROBABILITY_TOLERANCES[model.precision]:
            raise ExportError(f"{context}'s probabilities are off by {probability_error:.2g}.")
    return PixelInputCheck(size, len(shapes), max_pixel_error)


def _measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected.astype(float)).max()) if actual.shape == expected.shape else math.inf


def _verify_agreement(candidate: Model, reference: Model, splits: Splits, check: PixelInputCheck) -> PixelInputCheck:
    """Add the top-1 agreement on arrays outside the test split to `check`. Raises AccuracyError if it is too low."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(splits.assignment, (TRAIN, VALIDATION))))
    if not len(indices):
        return check
    store = splits.dataset.images
    classifiers = [
        Classifier(model, input_size=check.size, provider="cpu", progress=ignore_progress)
        for model in (candidate, reference)
    ]
    mismatch_count = 0
    image_count = 0
    for sample_size in AGREEMENT_SAMPLE_SIZES:
        for batch_indices in batched(indices[image_count:sample_size], IMAGES_PER_CALL):
            images = [store.get_image(index, MAX_IMAGE_SIDE).transpose(1, 2, 0) for index in batch_indices]
            predictions = zip(*(classifier.predict(images) for classifier in classifiers), strict=True)
            mismatch_count += sum(actual.index != expected.index for actual, expected in predictions)
            image_count += len(images)
        # One near-tie among fewer than 200 images is no evidence of a lower agreement.
        if mismatch_count <= max(1, round((1 - MIN_AGREEMENT) * image_count, 6)):
            return replace(check, image_count=image_count, agreement=1 - mismatch_count / image_count)
    raise AccuracyError(
        f"The rounding of its own resize changes the class of {mismatch_count} of {image_count:,} images "
        f"(limit {1 - MIN_AGREEMENT:.1%}). Use a higher precision, or export without --with-preprocessing."
    )
