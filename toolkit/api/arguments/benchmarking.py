"""The arguments of `benchmark` and `compare`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

from toolkit.api.arguments.common import SPLIT_HELP, ColumnArguments, InferenceArguments
from toolkit.api.validation import (
    AnyPath,
    Choice,
    DatasetSource,
    Flag,
    Fraction,
    InputSizeList,
    Integer,
    IntegerList,
    ModelName,
    NameList,
    PositiveNumber,
)
from toolkit.progress import ProgressCallback, emit_warning
from toolkit.records.data_sources import SplitName

if TYPE_CHECKING:
    from toolkit.api.benchmarking import BenchResultSource

ComparisonAxis = Literal["precision", "provider", "model"]
Metric = Literal["accuracy", "latency"]


@dataclass
class BenchmarkArguments(InferenceArguments, ColumnArguments):
    model: ModelName | Sequence[ModelName]
    input_sizes: InputSizeList = InputSizeList(
        "As in 28,40,48x64,native.  [default: the main size]", flags=("--input-size",)
    )
    _: KW_ONLY
    batch_sizes: IntegerList = IntegerList("[default: 1]", flags=("--batch-size",))
    threads: IntegerList = IntegerList("Thread counts to measure latency at.  [default: 1]")
    concurrency: IntegerList = IntegerList(
        "Numbers of simultaneous callers, for throughput and tail latency.  [default: 1]"
    )
    providers: NameList = NameList(
        "cpu, openvino, cuda, tensorrt, webgpu or any other.  [default: cpu, and cuda if it works]",
        flags=("--provider",),
    )
    precisions: NameList = NameList(
        "fp32, int8, fp16; on openvino also bf16, int8+bf16.  [default: those exported that suit the provider]",
        flags=("--precision",),
    )
    dataset: DatasetSource = DatasetSource("Images to evaluate on.  [default: the run's]")
    ood_dataset: AnyPath = AnyPath(
        "Images of no known class: show the share rejected, and the AUROC. Needs the ood_score output.",
        metavar="DIRECTORY",
    )
    split: Choice[SplitName] = Choice(SplitName, SPLIT_HELP, default="test")
    limit: Integer = Integer("Evaluate on N images, across all classes.")
    seconds: PositiveNumber[float | None] = PositiveNumber("Time spent timing each row.  [default: 1.5]")
    detail: Flag = Flag(
        "Also show scores by class, calibration, load time, memory and arithmetic, and find the fastest settings."
    )
    profile: Flag = Flag("Also show time by operator.")
    end_to_end: Flag = Flag("Also time decoding and resizing.")
    bound_p90: Flag = Flag()
    progress: ProgressCallback | bool = emit_warning


@dataclass
class CompareArguments:
    old: "BenchResultSource"
    new: "BenchResultSource | None" = None
    _: KW_ONLY
    across: Choice[ComparisonAxis | None] = Choice(
        ComparisonAxis, "Pair rows that differ in this, in one result or two."
    )
    max_slowdown: Fraction[float] = Fraction(
        "Of the median latency.  [default: 10%]", default=0.1, maximum=math.inf, ambiguous_range=(0.999, 1.001)
    )
    max_accuracy_drop: Fraction[float] = Fraction(
        "In points of accuracy.  [default: 0.5%]", default=0.005, ambiguous_range=(0.099, 1)
    )
    only: Choice[Metric | None] = Choice(Metric, "Compare only this metric.")
