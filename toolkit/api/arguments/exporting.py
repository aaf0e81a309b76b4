"""The arguments of `export`."""

from dataclasses import KW_ONLY, dataclass

from toolkit.api.arguments.common import ColumnArguments, PreprocessingArguments
from toolkit.api.validation import (
    AnyPath,
    Choice,
    ClassRecall,
    DatasetSource,
    ExistingFile,
    ExtraOutputList,
    Flag,
    InputSize,
    ModelName,
    PrecisionList,
    Text,
)
from toolkit.progress import ProgressCallback
from toolkit.records.cards import Int8Scheme


@dataclass
class ExportArguments(PreprocessingArguments, ColumnArguments):
    model: ModelName | None = None
    _: KW_ONLY
    precision: PrecisionList = PrecisionList("fp32, int8, fp16.  [default: fp32,int8, and fp16 with a GPU]")
    int8_scheme: Choice[Int8Scheme | None] = Choice(
        Int8Scheme, "asymmetric is fastest on a CPU; TensorRT requires symmetric.  [default: asymmetric]"
    )
    dataset: DatasetSource = DatasetSource("Images to calibrate and check int8 and fp16 on.  [default: the run's]")
    output: AnyPath = AnyPath(
        "The first precision's file; the others go in the same directory.", flags=("-o", "--output"), metavar="FILE"
    )
    with_preprocessing: Flag = Flag(
        "With -o: the file takes uint8 RGB pixels of any size, resizes them itself, and outputs probabilities."
    )
    extra_outputs: ExtraOutputList = ExtraOutputList("Outputs to add after the scores: embedding, ood_score, heatmap.")
    min_recall: ClassRecall = ClassRecall(
        "With -o: raise a class's logit until the validation images support this recall, as in defective=0.95."
    )
    module: Text = Text(
        "timm:NAME, torchvision:NAME, or package.module:factory, which imports and runs that code. "
        "With no weights, it names the code of a run of your own network.",
        metavar="SPEC",
    )
    pretrained: Flag = Flag("With --module: the published weights, preprocessing and class names.")
    weights: ExistingFile = ExistingFile("With --module: safetensors or a state dict.")
    random_weights: Flag = Flag("With --module: random weights, for timing only.")
    input_size: InputSize = InputSize(
        "For a module, a file or --with-preprocessing: the main size.  [default: its own, or 224]"
    )
    scores_output: Text = Text("For a file: the output that holds the scores, if that is ambiguous.")
    progress: ProgressCallback | bool = False
