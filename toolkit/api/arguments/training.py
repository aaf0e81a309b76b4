"""The arguments of `train` and `cross_validate`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

from toolkit.api.arguments.common import MODULE_HELP, ColumnArguments
from toolkit.api.validation import (
    Choice,
    DatasetSource,
    ExistingFile,
    Flag,
    InputSizeList,
    Integer,
    IntegerList,
    ModelReference,
    NameList,
    NormalizationSpec,
    OptionalFlag,
    PositiveNumber,
    Resume,
    Text,
)
from toolkit.progress import ProgressCallback
from toolkit.records.recipes import Preset

if TYPE_CHECKING:
    from toolkit.records.crossval_results import CrossvalResult
    from toolkit.records.runs import Run


Recipe = Literal["fast", "classic"]
Head = Literal["grid", "spp"]


@dataclass
class TrainingArguments(ColumnArguments):
    """What `train` and `cross_validate` share. None leaves a value to the recipe and the data."""

    arch: NameList = NameList(
        "thin, plain13, residual13, plain25, residual25, spp, maxpool, another depth such as residual9, "
        "timm:NAME, torchvision:NAME or package.module:factory.  "
        "[default: a pretrained MobileNetV4 for photos, else residual25]"
    )
    dataset: DatasetSource = DatasetSource(
        "sample, mnist, fashion-mnist, cifar10, a directory, a table or an archive.  [default: sample]"
    )
    _: KW_ONLY
    preset: Choice[Preset | None] = Choice(
        Preset,
        "compact fine-tunes a small, fast network. accurate fits a classifier to a frozen DINOv2-Small, or to --arch.  "
        "[default: compact; accurate for weights with no classifier]",
    )
    weights: ExistingFile = ExistingFile("Initialize from this file instead of the pretrained weights.")
    random_weights: Flag = Flag("Initialize randomly, with no download.")
    normalize: NormalizationSpec = NormalizationSpec(
        "imagenet, none or MEAN/STD.  [default: the network's published one, else none]"
    )
    module: Text = Text(MODULE_HELP, metavar="SPEC")
    recipe: Choice[Recipe | None] = Choice(Recipe, "classic is the published configuration.  [default: fast]")
    epochs: Integer = Integer("[default: derived from the recipe and the data]")
    input_size: InputSizeList = InputSizeList("Sizes to train at, as in 28,40,48x64.  [default: derived from the data]")
    head: Choice[Head | None] = Choice(Head, "The pooling in a thin, plain or residual network.  [default: grid]")
    levels: IntegerList = IntegerList("The spatial pyramid's levels.  [default: 1,2,4]")
    batch_size: Integer = Integer("Images per step, over all processes.  [default: the recipe's]")
    lr: PositiveNumber[float | None] = PositiveNumber("Peak learning rate.  [default: the recipe's]")
    flip: OptionalFlag = OptionalFlag(
        "Augment with horizontal flips.  [default: only on Fashion-MNIST and CIFAR-10]", flags=("--flip/--no-flip",)
    )
    seed: Integer = Integer("[default: 0]", minimum=0)
    limit: Integer = Integer("Use N images of each split, across all classes.")
    name: Text = Text("The output directory's name.  [default: ARCH-DATASET]")
    device: Text = Text("cpu, cuda or cuda:N.  [default: the best available]", metavar="DEVICE")
    compile: Flag = Flag("Compile the network and, on CUDA, replay each step as one graph. Experimental.")
    progress: ProgressCallback | bool = False


@dataclass(kw_only=True)
class TrainArguments(TrainingArguments):
    input_sizes: InputSizeList = InputSizeList()  # the same as `input_size`
    init: ModelReference = ModelReference(
        "Fine-tune from a run's weights, with a new last layer if the classes differ.", metavar="RUN"
    )
    resume: Resume = Resume("Continue an unfinished run; by default the newest.", metavar="[RUN]", default=False)
    on_finish: "Callable[[Run], object] | None" = None

    def __post_init__(self) -> None:
        self.input_size = self.input_size or self.input_sizes


@dataclass(kw_only=True)
class CrossValidateArguments(TrainingArguments):
    folds: Integer = Integer("The number of folds.  [default: 10]", minimum=2, maximum=1000, metavar="K")
    resume: Resume = Resume(
        "Continue an unfinished cross-validation; by default the newest. Repeating the command does too.",
        metavar="[NAME]",
        default=False,
    )
    on_finish: "Callable[[CrossvalResult], object] | None" = None
