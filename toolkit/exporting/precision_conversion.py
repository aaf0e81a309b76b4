"""Converts an fp32 ONNX file to a lower precision that passes the accuracy check, without torch."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from toolkit.errors import AccuracyError, ExportError, ToolkitError, summarize_error
from toolkit.evaluation.timing import TimingTask, summarize_latency, time_tasks
from toolkit.exporting.accuracy_check import AccuracyCheck
from toolkit.exporting.int8.search import Distance
from toolkit.exporting.precisions import ConversionAttempt, iterate_fp16_attempts, iterate_int8_attempts
from toolkit.records.accuracy_checks import AccuracyCheckResult
from toolkit.records.cards import Int8Scheme
from toolkit.runtime.backends import Backend, choose_backend
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner, create_evaluation_runner

LATENCY_CHECK_SECONDS = 0.2


@dataclass(frozen=True)
class ConvertedGraph:
    graph: onnx.ModelProto
    gates: tuple[AccuracyCheckResult, ...]
    settings: str  # describes the layers kept in fp32; empty if there are none


def convert_precision(
    check: AccuracyCheck, precision: str, int8_scheme: Int8Scheme, *, required: bool = False
) -> ConvertedGraph:
    """Return the first conversion that passes `check`. Raises ExportError if none does.

    Layers kept in fp32 add latency, so unless the precision is `required` the result must be faster than the original.
    """
    original = check.original
    backend = choose_backend(None, precision)
    with tempfile.TemporaryDirectory() as directory:
        # The original has run at each shape that the check uses, so the subprocess check is unnecessary.
        model = replace(
            original, path=Path(directory, "candidate.onnx"), name=f"The {precision} file", is_verified=True
        )

        def create_runner(graph: onnx.ModelProto) -> Runner:
            model.path.write_bytes(graph.SerializeToString())
            return create_evaluation_runner(model, backend)

        failure = ExportError("It has no convolution or matrix product to convert.")
        attempts = _iterate_attempts(
            check, precision, int8_scheme, lambda graph: check.estimate_distance(create_runner(graph))
        )
        for settings, graph in attempts:
            try:
                runner = create_runner(graph)
                if settings and not required and not _is_faster(model, check, backend):
                    failure = ExportError(
                        f"Faster settings lose accuracy, and with {settings} it is no faster than fp32 here."
                    )
                    break
                gates = check.evaluate(runner)
            except ToolkitError as error:
                failure = ExportError(str(error))
                continue
            if gates[-1].verdict == "passed":
                return ConvertedGraph(graph, gates, settings)
            failure = AccuracyError(f"Even with the safest settings, {check.describe_failure(gates[-1])}")
    raise failure


def _iterate_attempts(
    check: AccuracyCheck, precision: str, int8_scheme: Int8Scheme, measure_distance: Distance
) -> Iterator[ConversionAttempt]:
    try:
        graph = _load_upgraded_graph(check.original)
        if precision == "int8":
            yield from iterate_int8_attempts(graph, check.iterate_calibration_batches, measure_distance, int8_scheme)
        else:
            yield from iterate_fp16_attempts(graph)
    except ToolkitError:
        raise
    except Exception as error:  # the converters do not support every graph; their errors share no base class
        raise ExportError(f"The conversion failed: {summarize_error(error)}") from error


def _load_upgraded_graph(model: Model) -> onnx.ModelProto:
    """Load the graph of `model`, with the image as its only input and an IR version of at least 8."""
    graph = onnx.load(model.path)
    inputs = [item for item in graph.graph.input if item.name == model.input]  # old files list weights as inputs
    graph.graph.ClearField("input")
    graph.graph.input.extend(inputs)
    graph.ir_version = max(graph.ir_version, 8)
    return graph


def _is_faster(candidate: Model, check: AccuracyCheck, backend: Backend) -> bool:
    """Whether `candidate` has a lower median single-thread latency than the original."""
    images = check.calibration_images
    size = candidate.get_main_size()
    batch_size = candidate.fixed_batch_size or 1
    shape = images.get_most_frequent_shape(candidate.preparation, size)
    pixels = images.store.load_batch(images.indices[:1].repeat(batch_size), candidate.preparation, size, shape)
    tensor = candidate.create_input_tensor(pixels)
    calls = (Runner(model, backend, 1).get_call(batch_size, shape) for model in (candidate, check.original))
    time_tasks(tasks := [TimingTask(call, lambda: tensor, LATENCY_CHECK_SECONDS) for call in calls])
    return summarize_latency(tasks[0].rounds).p50 < summarize_latency(tasks[1].rounds).p50
