"""The arguments of `inspect_dataset` and `mistakes`."""

from dataclasses import KW_ONLY, dataclass

from toolkit.api.arguments.common import SPLIT_HELP, ColumnArguments, InferenceArguments
from toolkit.api.validation import Choice, DatasetSource, InputSize, ModelName, ModelReference, Text
from toolkit.progress import ProgressCallback
from toolkit.records.data_sources import DataSourceLike, SplitName


@dataclass
class InspectDatasetArguments(ColumnArguments):
    dataset: DataSourceLike
    _: KW_ONLY
    progress: ProgressCallback | bool = False


@dataclass
class MistakesArguments(InferenceArguments, ColumnArguments):
    model: ModelName | None = None
    _: KW_ONLY
    input_size: InputSize = InputSize("[default: the main size]")
    precision: Text = Text("Which of a run's exports.  [default: fp32]", metavar="P")
    split: Choice[SplitName] = Choice(SplitName, SPLIT_HELP, default="test")
    against: ModelReference = ModelReference(
        "Show where the two models disagree. It may be a precision of this run, as in int8."
    )
    provider: Text = Text("As for predict.")
    dataset: DatasetSource = DatasetSource("Labelled images.  [default: the run's]")
    progress: ProgressCallback | bool = False
