"""The arguments of `tune`."""

from dataclasses import KW_ONLY, dataclass

from toolkit.api.arguments.common import MODULE_HELP, ColumnArguments, InferenceArguments
from toolkit.api.validation import (
    DatasetSource,
    Fraction,
    InputSizeList,
    IntegerList,
    Location,
    ModelName,
    NameList,
    PositiveNumber,
    Text,
)
from toolkit.errors import ToolkitError
from toolkit.progress import ProgressCallback


@dataclass
class TuneArguments(InferenceArguments, ColumnArguments):
    model: ModelName | None = None
    _: KW_ONLY
    keep_accuracy: Fraction[float | None] = Fraction(
        "Of the fp32 accuracy at the main size.  [default: 99%]", allow_zero=False
    )
    max_latency: PositiveNumber[float | None] = PositiveNumber(
        "Instead, find the most accurate model whose p90 at batch size 1 is within this.", metavar="MS"
    )
    minutes: PositiveNumber[float] = PositiveNumber("The time budget.  [default: 10]", default=10)
    provider: NameList = NameList("Back ends to try, as in cpu,openvino.  [default: the best available]")
    threads: IntegerList = IntegerList("Thread counts to try.  [default: 1, 4 and the usable cores]")
    input_size: InputSizeList = InputSizeList("Sizes to try.  [default: derived from each network]")
    input_sizes: InputSizeList = InputSizeList()  # the same as `input_size`
    dataset: DatasetSource = DatasetSource("The new location of a run's data, or the data for an .onnx file.")
    unlabelled: Location = Location("Additional unlabelled images for distillation.")
    students: NameList = NameList("Student networks to try, named as for train --arch.  [default: chosen for the data]")
    module: Text = Text(MODULE_HELP, metavar="SPEC")
    device: Text = Text("The device that trains the students.  [default: the best available]", metavar="DEVICE")
    progress: ProgressCallback | bool = False

    def __post_init__(self) -> None:
        self.input_size = self.input_size or self.input_sizes
        if self.keep_accuracy is not None and self.max_latency is not None:
            raise ToolkitError("Give either --keep-accuracy or --max-latency.")
