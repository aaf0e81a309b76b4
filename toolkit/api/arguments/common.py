"""The arguments that several commands share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from toolkit.api.validation import ChannelValues, Choice, ClassNames, Integer, NormalizationSpec, OptionalFlag, Text
from toolkit.errors import ToolkitError
from toolkit.records.data_sources import DataSource, DataSourceLike, create_data_source
from toolkit.records.normalization import Normalization
from toolkit.records.sizes import Size

if TYPE_CHECKING:
    from toolkit.runtime.model import ModelMetadataOverrides

MaxPixelValue = Literal[1, 255]
Layout = Literal["nchw", "nhwc"]
ChannelCount = Literal[1, 3]

MODULE_HELP = "For a run of your own network: its package.module:factory, which is then imported."
SPLIT_HELP = "The split to evaluate on.  [default: test]"


@dataclass(kw_only=True)
class ColumnArguments:
    """The columns of a data set that is a table."""

    label_column: Text = Text("A table's label column, if its header is ambiguous.")
    path_column: Text = Text("A table's file name column, if its header is ambiguous.")
    group_column: Text = Text("A table's group column, or none. Each group stays in one split.")
    split_column: Text = Text("A table's train, val and test column, or none.")

    def create_source(self, dataset: DataSourceLike | None) -> DataSource | None:
        return create_data_source(dataset, self.label_column, self.path_column, self.group_column, self.split_column)


@dataclass(kw_only=True)
class PreprocessingArguments:
    """For a third-party model. Each argument replaces what the file or its configuration declares."""

    normalize: NormalizationSpec = NormalizationSpec("For third-party models: imagenet, none or MEAN/STD.")
    mean: ChannelValues = ChannelValues("For third-party files: the mean, one value or one per channel.")
    std: ChannelValues = ChannelValues("For third-party files: the standard deviation, likewise.")
    range: Choice[MaxPixelValue | None] = Choice(
        MaxPixelValue, "For third-party files: the maximum pixel value before normalization.  [default: 1]"
    )
    bgr: OptionalFlag = OptionalFlag(
        "For third-party files: whether the channel order is BGR.", flags=("--bgr/--no-bgr",)
    )
    layout: Choice[Layout | None] = Choice(Layout, "The input's layout, if its shape is ambiguous.")
    channels: Choice[ChannelCount | None] = Choice(ChannelCount, "The channel count, if the model does not fix it.")
    classes: ClassNames = ClassNames("Class names in output order, or a text or JSON label file.")
    resize: Integer = Integer("Resize the shorter side to N, then center-crop to the input size.")

    def create_overrides(
        self, crop_size: Size | None = None, output_name: str | None = None
    ) -> "ModelMetadataOverrides":
        """The runtime's record of these arguments. `crop_size` applies only with `resize`."""
        from toolkit.runtime.model import ModelMetadataOverrides

        normalization = self.normalize
        if self.mean or self.std:
            if normalization:
                raise ToolkitError("Give either --normalize, or --mean and --std.")
            normalization = Normalization(self.mean or (0.0,), self.std or (1.0,))
        return ModelMetadataOverrides(
            normalization,
            self.classes,
            self.layout,
            self.channels,
            self.range,
            self.bgr,
            resize=self.resize,
            crop_size=crop_size if self.resize else None,
            output=output_name,
        )


@dataclass(kw_only=True)
class InferenceArguments(PreprocessingArguments):
    """For the commands that run any ONNX file."""

    output: Text = Text("The output that holds the scores, if that is ambiguous.")
