"""The interface of an ONNX classifier from any exporter: its input, its output and its preprocessing."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import onnxruntime as ort

from toolkit import files
from toolkit.data.resize import scale_to_unit_range
from toolkit.errors import ToolkitError
from toolkit.records.cards import ModelCard, ScoreType, TensorInterface
from toolkit.records.migrations import from_json
from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import PreprocessingConfig, describe_pixel_range
from toolkit.records.sizes import Shape, Size, compute_crop_fraction, format_size, get_height_width
from toolkit.runtime.checksum import CARD_KEY, CHECKSUM_KEY, is_checksum_valid
from toolkit.runtime.declarations.base import OPTIONS, Declaration, Scaling, describe_sources, get_setting
from toolkit.runtime.outputs import Output, choose_output, parse_output
from toolkit.runtime.pixel_input import PassThroughPreprocessing
from toolkit.runtime.session import open_session

if TYPE_CHECKING:
    from toolkit.runtime.graph import Graph

INPUT_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}
DEFAULT_SIDE = 224
Dimension = int | str | None
Layout = Literal["nchw", "nhwc", "nhw"]


@dataclass(frozen=True)
class ModelMetadataOverrides:
    """The settings for a file whose preprocessing is not in its graph. None means that a setting is not given."""

    normalization: Normalization | None = None
    classes: tuple[str, ...] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    channels: Literal[1, 3] | None = None
    max_pixel_value: Literal[1, 255] | None = None  # the value of a white pixel before normalization
    bgr: bool | None = None
    resize: int | None = None  # the length of the shorter side before the center crop
    crop_size: Size | None = None  # the size of that crop, if it differs from the file's main size
    output: str | None = None


NO_OVERRIDES = ModelMetadataOverrides()


@dataclass(frozen=True)
class Model:
    path: Path  # the file that back ends load
    original_path: Path  # the file that was opened; `path` is a temporary copy if that has a ZipMap output
    name: str
    precision: str
    card: ModelCard | None
    is_verified: bool  # the checksum matches: the file is unchanged since export verified it
    input: str
    output: str
    score_type: ScoreType
    dtype: str
    layout: Layout
    dimensions: tuple[Dimension, Dimension, Dimension]  # batch, height, width: a length, a name or None
    recorded_size: Size | None
    class_count: int | None  # the number of classes, or None if the file does not declare it
    classes: tuple[str, ...] | None
    preparation: PreprocessingConfig
    overrides: ModelMetadataOverrides  # in effect: `options`, completed with what the file declares
    options: ModelMetadataOverrides  # as the user gave them
    sources: tuple[str, ...]  # sentences on where the settings were read, and on what was ignored
    output_names: tuple[str, ...] = ()  # all that the file declares

    @property
    def fixed_batch_size(self) -> int | None:
        return self.dimensions[0] if isinstance(self.dimensions[0], int) else None

    @property
    def has_recorded_preprocessing(self) -> bool:
        return self.card is not None and self.card.normalization == "in graph"

    @property
    def takes_pixels(self) -> bool:
        """Whether the graph resizes images itself, as `export --with-preprocessing` writes it."""
        return self.card is not None and self.card.takes_pixels

    def get_main_size(self, fallback: int = DEFAULT_SIDE) -> Size:
        """Return the default input size. `fallback` is used for free dimensions if the file records no size."""
        if self.card:
            return self.card.main_size
        size = self.recorded_size or fallback
        if not any(isinstance(side, int) for side in self.dimensions[1:]):
            return size
        sides = zip(self.dimensions[1:], get_height_width(size), strict=True)
        height, width = (fixed if isinstance(fixed, int) else free for fixed, free in sides)
        return height, width

    def resolve_size(self, size: Size) -> Size:
        """Return `size`, with a single number expanded to a square if the file has a fixed height or width.

        Raises ToolkitError if the graph resizes to another size.
        """
        if self.takes_pixels:
            main_size = self.get_main_size()
            if size not in (main_size, "native") and get_height_width(size) != get_height_width(main_size):
                raise ToolkitError(
                    f"{self.name} resizes every image to {format_size(main_size)} itself, so it cannot run at "
                    f"{format_size(size)}. Use a file that was exported without --with-preprocessing."
                )
            return main_size
        has_fixed_side = any(isinstance(side, int) for side in self.dimensions[1:])
        return (size, size) if has_fixed_side and isinstance(size, int) else size

    def validate_shape(self, shape: Shape, batch_size: int | None = None) -> None:
        """Raise ToolkitError unless the model accepts images of `shape`, and `batch_size` if it is given."""
        lengths = (batch_size, *shape)
        for axis, declared, value in zip(("batch", "height", "width"), self.dimensions, lengths, strict=True):
            if isinstance(declared, int) and value not in (declared, None):
                raise ToolkitError(f"{self.name} has a fixed {axis} of {declared}, so it cannot take {value}.")
        self.preparation.validate_size(shape)

    def get_dimension_overrides(self, batch_size: int, shape: Shape) -> dict[str, int]:
        """Map each named dimension of the input to its length for `batch_size` and `shape`."""
        lengths = (batch_size, *shape)
        return {name: length for name, length in zip(self.dimensions, lengths, strict=True) if isinstance(name, str)}

    @property
    def axes(self) -> tuple[Dimension, ...]:
        """The input's declared dimensions, in the order of `layout`."""
        dimensions = dict(zip("nhwc", (*self.dimensions, self.preparation.channels), strict=True))
        return tuple(dimensions[axis] for axis in self.layout)

    def get_input_shape(self, batch_size: int, shape: Shape) -> tuple[int, ...]:
        lengths = {"n": batch_size, "c": self.preparation.channels, "h": shape[0], "w": shape[1]}
        return tuple(lengths[axis] for axis in self.layout)

    def create_input_tensor(self, images: np.ndarray) -> np.ndarray:
        """Convert `images`, a resized NCHW uint8 batch, to the file's input layout, dtype and value range."""
        images = images[:, ::-1] if self.overrides.bgr else images
        if self.dtype != "uint8":
            images = images.astype(np.float32) if self.overrides.max_pixel_value == 255 else scale_to_unit_range(images)
        if normalization := self.overrides.normalization:
            mean = np.array(normalization.mean, np.float32)[:, None, None]
            std = np.array(normalization.std, np.float32)[:, None, None]
            images = (images - mean) / std
        if self.layout != "nchw":
            images = images.transpose(0, 2, 3, 1) if self.layout == "nhwc" else images[:, 0]
        return np.ascontiguousarray(images, self.dtype)

    def get_predicted_classes(self, scores: np.ndarray) -> np.ndarray:
        """Return the class index of each row of `scores`. Outputs that share a class name map to the first."""
        indices = scores.argmax(axis=-1)
        return self._canonical_indices[indices] if self.classes else indices

    @cached_property
    def _canonical_indices(self) -> np.ndarray:
        _, first_indices, inverse = np.unique(self.classes or (), return_index=True, return_inverse=True)
        return first_indices[inverse]

    def describe_preprocessing(self) -> str:
        """Describe the color conversion, resizing and normalization that the model's input gets."""
        if self.card and self.card.takes_pixels:
            resize = f"{self.card.preparation.describe_resize()} at size {format_size(self.card.main_size)}"
            return f"RGB, uint8 NHWC of any size; in the graph: {resize}, and any normalisation"
        color = "grey" if self.preparation.channels == 1 else "BGR" if self.overrides.bgr else "RGB"
        if self.preparation.pixel_range:
            color += f", {describe_pixel_range(self.preparation.pixel_range)}"
        resize = self.preparation.describe_resize()
        max_pixel_value = 255 if self.dtype == "uint8" else self.overrides.max_pixel_value or 1
        scaling = (
            "any normalisation is in the graph"
            if self.has_recorded_preprocessing
            else self.overrides.normalization or "not normalised"
        )
        return f"{color}, {resize}, {self.dtype} {self.layout.upper()} in 0..{max_pixel_value}, {scaling}"

    def describe_assumptions(self) -> str:
        """Describe how a file without in-graph normalization is run, and the source of each setting."""
        overrides = self.overrides
        has_scaling = overrides.max_pixel_value or overrides.normalization
        is_declared = has_scaling and not (self.options.max_pixel_value or self.options.normalization)
        subject = f"{self.name}:" if is_declared else f"{self.name} does not record how images are prepared."
        usage = f"Using: {self.describe_preprocessing()}. Its output {self.output} is {self.score_type.kind}."
        return " ".join([subject, *self.sources, usage])


def read_model(path: Path, name: str | None = None, overrides: ModelMetadataOverrides = NO_OVERRIDES) -> Model:
    """Read the file at `path`. `overrides` take precedence over what a third-party file declares."""
    content = files.read_bytes(path)
    session = open_session(path, threads=1, optimize=False)
    metadata = session.get_modelmeta().custom_metadata_map
    card = from_json(metadata[CARD_KEY], ModelCard, f"The metadata of {path}") if CARD_KEY in metadata else None
    trusted = card is not None and is_checksum_valid(content, metadata.get(CHECKSUM_KEY, ""))
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) not in (3, 4) or inputs[0].type not in INPUT_DTYPES:
        signature = ", ".join(f"{item.name} {item.type} {item.shape}" for item in inputs)
        raise ToolkitError(
            f"{path} takes {signature}. An image classifier takes one 3-D or 4-D tensor of floats or uint8."
        )
    dimensions = [None if length in (0, -1, "") else length for length in inputs[0].shape]
    if card and trusted and (card.score_type or card.trained_sizes):  # a run's older exports all output logits
        output = parse_output(session.get_outputs()[0], card.score_type or ScoreType(), dimensions[0])
        inspection = _Inspection(path, session, output, card.precision, [])
    else:
        inspection = _inspect_file(path, session, card, replace(overrides, output=None) if trusted else overrides)
    declared = [_declare_card(card)] if card else inspection.declarations
    if INPUT_DTYPES[inputs[0].type] == "uint8":  # such an input takes the pixels as they are
        declared = [replace(declaration, scaling=None) for declaration in declared]
    declarations = [_declare_options(overrides), *declared]
    sources = describe_sources(declarations)
    try:
        layout = _infer_layout(path, dimensions, get_setting(declarations, "layout"))
        declared_channels = dimensions.pop(layout.index("c")) if "c" in layout else 1
        channels = _resolve_channels(path, declared_channels, get_setting(declarations, "channels"))
    except ToolkitError as error:
        raise ToolkitError(" ".join([str(error), *(item.note for item in declared if item.note)])) from None
    preparation = card.preparation if card else PreprocessingConfig(channels)
    if resizing := get_setting(declarations, "resizing"):
        preparation = replace(
            preparation, crop=resizing.crop, crop_mode=resizing.crop_mode, resize=resizing.interpolation
        )
    if card and card.takes_pixels:
        preparation = PassThroughPreprocessing.from_card(card)
    scaling = get_setting(declarations, "scaling") or Scaling()
    output = inspection.output
    model = Model(
        path=inspection.path,
        original_path=path,
        name=files.escape_file_name(name or path.name),
        precision=card.precision if card and trusted else inspection.precision,
        card=card,
        is_verified=trusted,
        input=inputs[0].name,
        output=output.name,
        score_type=output.score_type,
        dtype=INPUT_DTYPES[inputs[0].type],
        layout=layout,
        dimensions=(dimensions[0], dimensions[1], dimensions[2]),
        recorded_size=resizing.size if resizing else None,
        class_count=output.width and max(output.width, 2),
        classes=(card and card.classes) or get_setting(declarations, "classes"),
        preparation=preparation,
        overrides=replace(
            overrides,
            normalization=scaling.normalization,
            max_pixel_value=scaling.max_pixel_value,
            bgr=get_setting(declarations, "bgr"),
        ),
        options=overrides,
        sources=tuple(sources),
        output_names=tuple(item.name for item in inspection.session.get_outputs()),
    )
    return _apply_overrides(model, model.overrides)


def _declare_options(options: ModelMetadataOverrides) -> Declaration:
    has_scaling = options.max_pixel_value or options.normalization
    return Declaration(
        OPTIONS,
        options.classes or None,
        scaling=Scaling(options.max_pixel_value, options.normalization) if has_scaling else None,
        bgr=options.bgr,
        layout=options.layout,
        channels=options.channels,
    )


def _declare_card(card: ModelCard) -> Declaration:
    """A file with a card has recorded all that was known at its export, so nothing else is read for it."""
    interface = card.interface or TensorInterface()
    has_scaling = interface.max_pixel_value or interface.normalization
    return Declaration(
        "its toolkit metadata",
        scaling=Scaling(interface.max_pixel_value, interface.normalization) if has_scaling else None,
        bgr=interface.bgr,
        layout=interface.layout,
        channels=card.preparation.channels,
    )


def _apply_overrides(model: Model, overrides: ModelMetadataOverrides) -> Model:
    """Validate `overrides` against `model`, and apply their crop."""
    if model.has_recorded_preprocessing:
        model = replace(model, overrides=NO_OVERRIDES, options=NO_OVERRIDES)  # the file's metadata takes precedence
    elif overrides.normalization:
        if model.dtype == "uint8" and not overrides.normalization.is_identity:
            raise ToolkitError(f"{model.name} takes uint8 pixels, which cannot be normalized. Omit the normalization.")
        overrides.normalization.validate(model.preparation.channels, overrides.max_pixel_value or 1)
    if model.classes and model.class_count and len(model.classes) != model.class_count:
        raise ToolkitError(
            f"{model.name} has {model.class_count} outputs, but {len(model.classes)} classes were named."
        )
    crop = compute_crop_fraction(model.overrides.crop_size or model.get_main_size(), model.overrides.resize)
    if crop is None:
        return model
    crop_mode = model.preparation.crop_mode and "torchvision"  # `resize` is the shorter side, whatever was declared
    return replace(model, preparation=replace(model.preparation, crop=crop, crop_mode=crop_mode))


def _infer_layout(path: Path, dimensions: list[Dimension], declared_layout: Layout | None) -> Layout:
    if len(dimensions) == 3:
        if dimensions[0] == 3 or dimensions[2] in (1, 3):
            raise ToolkitError(f"{path}'s input {dimensions} has channels but no batch axis. Export it with one.")
        return "nhw"
    is_channels_first = dimensions[1] in (1, 3)
    is_channels_last = dimensions[3] in (1, 3)
    if is_channels_first != is_channels_last:
        return "nhwc" if is_channels_last else "nchw"
    if declared_layout is None:
        raise ToolkitError(f"Cannot infer the channel axis of {path}'s input {dimensions}. Pass --layout.")
    return declared_layout


def _resolve_channels(path: Path, axis: Dimension, declared_count: int | None) -> Literal[1, 3]:
    channels = axis if isinstance(axis, int) else declared_count
    if channels not in (1, 3):
        raise ToolkitError(
            f"{path} takes {channels or axis} channels. Only 1 or 3 are supported; for a free axis, pass --channels."
        )
    return 1 if channels == 1 else 3


@dataclass(frozen=True)
class _Inspection:
    path: Path  # of a file whose scores are a tensor
    session: ort.InferenceSession  # of that file
    output: Output
    precision: str
    declarations: list[Declaration]  # in order of precedence


def _inspect_file(
    path: Path, session: ort.InferenceSession, card: ModelCard | None, options: ModelMetadataOverrides
) -> _Inspection:
    """Find the output that contains the class scores. For a file without a `card`, also read its declarations."""
    # onnx is slow to import, and the toolkit's verified files do not need it.
    from toolkit.runtime.declarations import hugging_face, image_metadata, input_scaling, ultralytics, zip_map
    from toolkit.runtime.graph import Graph

    original_graph = graph = Graph.read(path)
    tensor_path = path
    if zip_map.has_scores_only_in_zip_map(graph):
        tensor_path = zip_map.write_copy_without_zip_map(path)
        session = open_session(tensor_path, threads=1, optimize=False)
        graph = Graph.read(tensor_path)
    metadata = session.get_modelmeta().custom_metadata_map
    ultralytics_declaration = ultralytics.read_ultralytics_metadata(metadata)
    classes = (card and card.classes) or options.classes or ultralytics_declaration.classes
    recorded_output = card.interface.output if card and card.interface else None
    output = _choose_output(path, session, graph, options.output or recorded_output, classes)
    if card:
        return _Inspection(tensor_path, session, output, graph.precision, [])
    (image,) = session.get_inputs()
    dimensions = tuple(None if length in (0, -1) else length for length in image.shape)
    declarations = [
        ultralytics_declaration,
        zip_map.read_zip_map_labels(original_graph, output.name),
        image_metadata.read_image_metadata(metadata),
        input_scaling.infer_input_scaling(graph, image.name),
        *hugging_face.read_hugging_face_files(
            path,
            hugging_face.Signature(image.name, dimensions, output.width),
            has_scaling_option=bool(options.normalization or options.max_pixel_value),
        ),
    ]
    return _Inspection(tensor_path, session, output, graph.precision, declarations)


def _choose_output(
    path: Path,
    session: ort.InferenceSession,
    graph: "Graph",
    requested_name: str | None,
    classes: tuple[str, ...] | None,
) -> Output:
    batch_dimension = session.get_inputs()[0].shape[0]
    outputs = [parse_output(item, graph.infer_score_type(item.name), batch_dimension) for item in session.get_outputs()]
    try:
        return choose_output(outputs, graph, requested_name, classes)
    except ToolkitError as error:
        raise ToolkitError(f"{path}: {error}") from None
