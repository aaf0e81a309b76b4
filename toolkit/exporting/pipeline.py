"""Converts an fp32 graph to each precision, checks the accuracy, and writes the files that pass. It needs no torch."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from toolkit import files
from toolkit.data.splits import Splits
from toolkit.errors import AccuracyError, DataUnavailableError, ExportError, ToolkitError
from toolkit.exporting.accuracy_check import AccuracyCheck
from toolkit.exporting.outputs.embedding_check import EmbeddingAccuracyCheck
from toolkit.exporting.outputs.plan import NO_OUTPUT_OPTIONS, OutputOptions, OutputPlan, remove_output_steps
from toolkit.exporting.outputs.steps import apply_output_steps
from toolkit.exporting.pixel_input.conversion import PixelInputCheck, convert_to_pixel_input
from toolkit.exporting.precision_conversion import ConvertedGraph, convert_precision
from toolkit.exporting.writing import is_same_model, read_card, rename_stale_files, serialize_with_card
from toolkit.progress import ProgressCallback, ProgressUpdate, ignore_progress
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY, AccuracyCheckResult
from toolkit.records.cards import DEFAULT_INT8_SCHEME, INT8_SCHEMES, Int8Scheme, ModelCard
from toolkit.records.data_sources import DataSourceLike
from toolkit.records.extra_outputs import EMBEDDING, OodCalibration, RecallShift, RequiredRecall
from toolkit.records.representation import format_record
from toolkit.records.sizes import Size
from toolkit.runtime.model import Model, read_model

if TYPE_CHECKING:
    from toolkit.exporting.limits import ShapeLimits
    from toolkit.exporting.verify import ParityResult


@dataclass(frozen=True)
class ExportJob:
    """The output path of each precision. A `required` precision that passes is written even if it is not faster."""

    paths: Mapping[str, Path]
    required: tuple[str, ...] = ()
    dataset: DataSourceLike | None = None  # for calibration and the accuracy check
    progress: ProgressCallback = ignore_progress
    int8_scheme: Int8Scheme = DEFAULT_INT8_SCHEME
    keep: float = DEFAULT_KEEP_ACCURACY  # the fraction of the fp32 accuracy that a lower precision must retain
    with_preprocessing: bool = False  # the files take uint8 pixels, and resize them to the card's main size
    outputs: OutputOptions = NO_OUTPUT_OPTIONS

    def with_int8_scheme(self, int8_scheme: Int8Scheme | None) -> "ExportJob":
        """Apply the user's `int8_scheme`. Any value but None makes int8 a required precision."""
        if int8_scheme is None:
            return self
        if int8_scheme not in INT8_SCHEMES:
            raise ToolkitError(f"int8_scheme is {int8_scheme!r}. Choose from {', '.join(INT8_SCHEMES)}.")
        if "int8" not in self.paths:
            raise ToolkitError(
                f"--int8-scheme applies to int8, but the precisions to export are {', '.join(self.paths)}. "
                "Add int8 to --precision."
            )
        return replace(self, int8_scheme=int8_scheme, required=(*self.required, "int8"))


@dataclass(frozen=True)
class SourceGraph:
    """An fp32 graph and its card. `model` is set if the graph was read from a file, and not traced from a module."""

    graph: onnx.ModelProto
    card: ModelCard
    check_shapes: Callable[[onnx.ModelProto], object] = lambda graph: None  # raises if a graph fails at some size
    model: Model | None = None
    sizes: tuple[Size, ...] = ()  # for calibration and the accuracy check; the default is the trained sizes


@dataclass(frozen=True)
class ExportedFile:
    precision: str
    path: Path
    bytes: int
    gates: tuple[AccuracyCheckResult, ...] = ()
    settings: str = ""  # describes the layers kept in fp32; empty if there are none
    int8_scheme: Int8Scheme | None = None  # None unless `precision` is int8
    pixel_check: PixelInputCheck | None = None  # set if the file takes pixels
    extra_outputs: tuple[str, ...] = ()
    ood_calibration: OodCalibration | None = None
    min_recall: RequiredRecall | None = None
    recall_shift: RecallShift | None = None

    def __repr__(self) -> str:
        return format_record(self, "precision path bytes settings int8_scheme extra_outputs")


@dataclass(frozen=True)
class ExportReport:
    written: tuple[ExportedFile, ...]
    left_out: dict[str, str]  # the reason why each precision was not written
    notes: tuple[str, ...] = ()
    # Set for a module: its supported shapes, and the fp32 graph's error against it.
    limits: "ShapeLimits | None" = None
    parity: "ParityResult | None" = None
    run: Path | None = None  # the run directory, if the files were written there

    def __repr__(self) -> str:
        return format_record(self, "written left_out notes")

    def __fspath__(self) -> str:
        """Return the run directory, or else the first file, so that the report can be passed as a model."""
        return str(self.run or self.written[0].path)


def write_exports(original: SourceGraph, job: ExportJob, find_splits: Callable[[], Splits]) -> ExportReport:
    """Write each precision that passes its checks. `find_splits` is called only if data is needed."""
    if original.card.takes_pixels:
        raise ToolkitError("This file already has its preprocessing. Use the run or the file that it was made from.")
    verified = original.model is None or original.model.is_verified
    written = []
    left_out = {}
    inaccurate_precisions = set()
    find_splits = cache(find_splits)
    with tempfile.TemporaryDirectory() as directory:
        source_paths = {original.model.path} if original.model else set()
        options = _select_output_options(original, job)
        if options and original.model:
            original = _remove_output_steps(original, original.model, Path(directory, "source.onnx"))
        card = original.card
        min_recall = options.min_recall or card.min_recall
        written_card = replace(card, takes_pixels=job.with_preprocessing, min_recall=min_recall)
        previous_scheme = _read_int8_scheme(job, written_card)

        @cache
        def get_model() -> Model:
            if original.model:
                return original.model
            files.write_bytes(path := Path(directory, "fp32.onnx"), serialize_with_card(original.graph, card))
            return read_model(path)

        @cache
        def get_accuracy_check() -> AccuracyCheck:
            splits = find_splits()
            sizes = original.sizes or card.trained_sizes or (card.main_size,)
            if job.with_preprocessing and card.main_size not in sizes:
                sizes = (card.main_size,)
            check_type = EmbeddingAccuracyCheck if EMBEDDING in options.extra_outputs else AccuracyCheck
            return check_type(get_model(), splits, sizes, job.keep)

        plan = OutputPlan(get_model(), options, card.main_size, find_splits) if options else None
        for step, (precision, path) in enumerate(job.paths.items(), 1):
            job.progress(ProgressUpdate("Exporting", step, len(job.paths) + 1))
            converted = ConvertedGraph(original.graph, card.gates, "")
            pixel_check = None
            try:
                if precision != card.precision:
                    # An existing file must be replaced or invalidated, regardless of latency.
                    required = precision in job.required or path.exists()
                    converted = convert_precision(get_accuracy_check(), precision, job.int8_scheme, required=required)
                    original.check_shapes(converted.graph)
                converted_card = card.copy_with_precision(precision, converted.gates, job.int8_scheme)
                graph = converted.graph
                if plan:
                    graph, converted_card = apply_output_steps(graph, converted_card, plan)
                if job.with_preprocessing:
                    content, pixel_check = convert_to_pixel_input(
                        graph, converted_card, original.model, _find_optional_splits(find_splits)
                    )
                else:
                    content = serialize_with_card(graph, converted_card, verified=verified)
            except (DataUnavailableError, ExportError) as error:
                left_out[precision] = str(error)
                if isinstance(error, AccuracyError):
                    inaccurate_precisions.add(precision)
                continue
            files.write_bytes(path, content)
            written.append(_describe_file(path, len(content), converted_card, converted.settings, pixel_check))
    job.progress(ProgressUpdate("Exporting", 1, 1))
    notes = []
    if previous_scheme not in (None, job.int8_scheme):
        inaccurate_precisions.discard(
            "int8"
        )  # one scheme's failed accuracy check does not invalidate the other scheme's file
        outcome = (
            f"is unchanged: its int8 scheme is {previous_scheme}, not"
            if "int8" in left_out
            else f"was replaced: its int8 scheme changed from {previous_scheme} to"
        )
        notes.append(f"{job.paths['int8']} {outcome} {job.int8_scheme}.")
    notes += rename_stale_files(
        job.paths, written_card, {file.path for file in written}, inaccurate_precisions, source_paths
    )
    return ExportReport(tuple(written), left_out, tuple(notes))


def _select_output_options(original: SourceGraph, job: ExportJob) -> OutputOptions:
    """Return the steps to apply. Those of a source file are fitted again, unless its graph and size are unchanged."""
    source_card = original.model.card if original.model else None
    is_unchanged = source_card == original.card and set(job.paths) == {original.card.precision}
    return job.outputs if is_unchanged and not job.outputs else job.outputs.merge_with_card(original.card)


def _remove_output_steps(original: SourceGraph, model: Model, path: Path) -> SourceGraph:
    """Return the file `original` without the outputs and the shift that export added. Its graph is saved to `path`."""
    graph, card = remove_output_steps(original.graph, original.card, model)
    files.write_bytes(path, graph.SerializeToString())
    output_names = tuple(output.name for output in graph.graph.output)
    return replace(original, graph=graph, card=card, model=replace(model, path=path, output_names=output_names))


def _describe_file(
    path: Path, byte_count: int, card: ModelCard, settings: str, pixel_check: PixelInputCheck | None
) -> ExportedFile:
    return ExportedFile(
        card.precision,
        path,
        byte_count,
        card.gates,
        settings,
        card.get_int8_scheme(),
        pixel_check,
        card.extra_outputs,
        card.ood_calibration,
        card.min_recall,
        card.recall_shift,
    )


def _find_optional_splits(find_splits: Callable[[], Splits]) -> Splits | None:
    try:
        return find_splits()
    except DataUnavailableError:
        return None


def raise_missing_dataset() -> Splits:
    """The `find_splits` of a model that has no data."""
    raise DataUnavailableError("It needs images for calibration and the accuracy check. Pass --dataset.")


def _read_int8_scheme(job: ExportJob, card: ModelCard) -> Int8Scheme | None:
    """Return the scheme of the file at the job's int8 path, or None unless it is an int8 export of `card`'s model."""
    existing = read_card(job.paths["int8"]) if "int8" in job.paths else None
    return existing.get_int8_scheme() if existing and is_same_model(existing, card) else None
