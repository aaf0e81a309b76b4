"""The model card: the metadata inside an exported file."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from msgspec import UNSET, UnsetType

from toolkit.records.accuracy_checks import AccuracyCheckResult
from toolkit.records.datasets import DataRecord
from toolkit.records.extra_outputs import OodCalibration, RecallShift, RequiredRecall
from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Size

PRECISIONS = ("fp32", "int8", "fp16")
# Activations are uint8 with a zero point (asymmetric), for CPUs, or int8 with zero point 0, for TensorRT.
Int8Scheme = Literal["asymmetric", "symmetric"]
INT8_SCHEMES: tuple[Int8Scheme, ...] = get_args(Int8Scheme)
DEFAULT_INT8_SCHEME: Int8Scheme = "asymmetric"


@dataclass(frozen=True)
class ScoreType:
    """The meaning of an output's values. A quantized or percentage output holds `offset + scale * score`."""

    kind: Literal["logits", "log-probabilities", "probabilities", "not scores"] = "logits"
    scale: float = 1.0
    offset: float = 0.0

    def copy_rescaled(self, factor: float, shift: float) -> "ScoreType":
        return replace(self, scale=self.scale * factor, offset=self.offset * factor + shift)


@dataclass(frozen=True)
class TensorInterface:
    """How to call a third-party graph whose normalization is not in it. None means that a setting is unknown."""

    layout: Literal["nchw", "nhwc"] | None = None
    max_pixel_value: Literal[1, 255] | None = None  # the value of a white pixel before normalization
    normalization: Normalization | None = None
    bgr: bool | None = None
    output: str | None = None  # the output that holds the scores


@dataclass(frozen=True)
class ModelCard:
    """The metadata embedded in an exported file. It makes the file self-contained for classification."""

    precision: str
    classes: tuple[str, ...] | None
    preparation: PreprocessingConfig
    normalization: Literal["in graph", "unknown"]
    main_size: Size
    trained_sizes: tuple[Size, ...]
    weights_sha256: str
    parameters: int
    mean: tuple[float, ...] | None = None  # the normalization that the graph applies; informational
    std: tuple[float, ...] | None = None
    interface: TensorInterface | None = None  # of a file that was converted from a third-party ONNX file
    score_type: ScoreType | None = None  # read from the graph at export, so that serving need not import onnx
    data: DataRecord | None = None
    gates: tuple[AccuracyCheckResult, ...] = ()
    licence: str | None = None  # of the pretrained weights that the model was initialized from
    int8_scheme: Int8Scheme | UnsetType = UNSET  # omitted from the JSON for DEFAULT_INT8_SCHEME; use get_int8_scheme
    # The graph applies `preparation` at `main_size`: it maps uint8 RGB images of any size to probabilities.
    takes_pixels: bool = False
    extra_outputs: tuple[str, ...] = ()  # the names of the outputs that export added after the scores
    ood_calibration: OodCalibration | None = None  # set if those include ood_score
    min_recall: RequiredRecall | None = None
    recall_shift: RecallShift | None = None  # how this precision meets `min_recall`
    format: int = 3

    def get_int8_scheme(self) -> Int8Scheme | None:
        """Return the file's quantization scheme, or None if `precision` is not int8."""
        if self.precision != "int8":
            return None
        return DEFAULT_INT8_SCHEME if self.int8_scheme is UNSET else self.int8_scheme

    def copy_with_precision(
        self, precision: str, gates: tuple[AccuracyCheckResult, ...], int8_scheme: Int8Scheme
    ) -> "ModelCard":
        """Return the card of this model's file in `precision`. `int8_scheme` applies only to int8."""
        is_recorded = precision == "int8" and int8_scheme != DEFAULT_INT8_SCHEME
        return replace(self, precision=precision, gates=gates, int8_scheme=int8_scheme if is_recorded else UNSET)
