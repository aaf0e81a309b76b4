"""Helpers of the benchmark scripts: argument parsing, running the toolkit, timing and writing results."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil

from toolkit import files
from toolkit.benchmarking.environment import detect_environment
from toolkit.data.dataset import TEST
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.timing import TimingTask, summarize_latency, time_tasks
from toolkit.records.runs import Run, find_run, get_runs_directory
from toolkit.reporting.table import Table

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def parse_arguments(description, **defaults):
    """Parse one option per entry of `defaults`, with the type of its default value. `...` marks a required option.

    Sets TOOLKIT_RUNS to the --work directory.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in defaults.items():
        option_type = str if default in (None, ...) else type(default)
        parser.add_argument(f"--{name.replace('_', '-')}", type=option_type, default=default, required=default is ...)
    parser.add_argument(
        "--work", type=Path, default=Path("trained/benchmarks"), help="runs directory; finished runs are reused"
    )
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="output directory for the results")
    args = parser.parse_args()
    os.environ["TOOLKIT_RUNS"] = str(args.work.resolve())
    return args


@dataclass(frozen=True)
class ProcessResult:
    stdout: str
    seconds: float  # wall time
    peak_mb: float  # largest sampled resident set size


def run_process(*command, exit_codes=(0,), **popen_options) -> ProcessResult:
    """Run `command` and measure its time and memory. Raises CalledProcessError unless it exits with `exit_codes`."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as stdout:
        peak_bytes = 0
        start_time = time.perf_counter()
        process = psutil.Popen([str(argument) for argument in command], stdout=stdout, **popen_options)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(min(0.05, 0.002 + (time.perf_counter() - start_time) / 200))
        seconds = time.perf_counter() - start_time
        if process.returncode not in exit_codes:
            raise subprocess.CalledProcessError(process.returncode, command)
        stdout.seek(0)
        return ProcessResult(stdout.read(), seconds, peak_bytes / 1e6)


def run_toolkit(*command, **process_options) -> ProcessResult:
    return run_process(sys.executable, "-m", "toolkit", *command, **process_options)


def run_toolkit_json(*command):
    return json.loads(run_toolkit(*command, "--json", "-", exit_codes=(0, 1)).stdout)


def ensure_trained_run(name, *train_options, export=False) -> Run:
    """Return the run `name`, after training it if it is missing or resuming it if it is unfinished."""
    if not (get_runs_directory() / name / "run.json").exists():
        run_toolkit("train", "--name", name, *train_options)
    elif find_run(name).record.state == "training":
        run_toolkit("train", "--resume", name)
    if export and not find_run(name).list_exported_precisions():
        run_toolkit("export", name)
    return find_run(name)


def create_trainer(dataset, arch, recipe="fast", modify_recipe=lambda recipe: recipe, **train_options):
    """Create the trainer that `train` would, with `modify_recipe` applied. `train_options` are TrainOptions fields."""
    from toolkit.data.sources import open_dataset
    from toolkit.models.architectures import get_architecture
    from toolkit.progress import ignore_progress
    from toolkit.training.devices import choose_device
    from toolkit.training.distributed import SINGLE_PROCESS_GROUP
    from toolkit.training.model_builder import build_initial_network
    from toolkit.training.options import ExecutionContext, TrainOptions
    from toolkit.training.plan import create_training_plans, create_training_splits
    from toolkit.training.trainer import Trainer

    context = ExecutionContext(choose_device(None), SINGLE_PROCESS_GROUP)
    options = TrainOptions((get_architecture(arch),), recipe=recipe, **train_options)
    splits, _ = create_training_splits(options, open_dataset(dataset), ignore_progress)
    record = create_training_plans(options, splits, context)[0].record
    record = replace(record, recipe=modify_recipe(record.recipe))
    return Trainer(build_initial_network(splits, record, context, {}), splits, record, context)


def measure_test_accuracy(trainer, size):
    """Top-1 accuracy of `trainer`'s network at `size`, on the whole test split regardless of its `limit`."""
    test_images = ImageSet.from_split(replace(trainer.splits, limit=None), TEST)
    return float((trainer.evaluator.predict(test_images, size) == test_images.labels).mean())


def measure_interleaved_latencies(calls, seconds=1.0):
    """Map each name in `calls`, a dictionary of (function, inputs), to its median latency in milliseconds.

    The functions are timed in interleaved rounds, for `seconds` each.
    """
    tasks = {name: TimingTask(function, cycle(inputs).__next__, seconds) for name, (function, inputs) in calls.items()}
    time_tasks(list(tasks.values()))
    for task in tasks.values():
        if task.error:
            raise task.error
    return {name: summarize_latency(task.rounds).p50 for name, task in tasks.items()}


def write_slowed_model(source_path, output_path, layer_count):
    """Copy an ONNX file with `layer_count` identity convolutions added, so that it is slower with the same outputs."""
    import onnx

    model = onnx.load(source_path)
    graph = model.graph
    nodes = list(graph.node)
    last_convolution = [node for node in nodes if node.op_type == "Conv"][-1]
    weight = next(tensor for tensor in graph.initializer if tensor.name == last_convolution.input[1])
    identity = np.zeros(weight.dims, np.float32)
    identity[range(len(identity)), range(len(identity)), 1, 1] = 1
    graph.initializer.append(onnx.numpy_helper.from_array(identity, "identity"))
    extra_nodes = []
    for index in range(layer_count):
        inputs = [last_convolution.input[0], "identity"]
        extra_nodes.append(onnx.helper.make_node("Conv", inputs, [f"extra{index}"], pads=[1] * 4))
        last_convolution.input[0] = f"extra{index}"
    insertion_index = nodes.index(last_convolution)
    nodes[insertion_index:insertion_index] = extra_nodes
    slowed_graph = onnx.helper.make_graph(nodes, "slowed", graph.input, graph.output, graph.initializer)
    slowed_model = onnx.helper.make_model(slowed_graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    onnx.save(slowed_model, output_path)
    return output_path


def report_results(args, name, rows, **metadata):
    """Print `rows` as a Markdown table, followed by `metadata`, and store both with `write_results`."""

    def round_row(row):
        return {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in row.items()}

    def format_cell(value):
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [round_row(row) for row in rows]
    header = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[format_cell(row.get(key, "")) for key in header] for row in rows]
    metadata_lines = [f"{key}: {value}" for key, value in metadata.items()]
    print(Table(name, header, cells).to_markdown(), *metadata_lines, sep="\n", flush=True)
    write_results(args, name, rows, **metadata)


def write_results(args, name, rows, **metadata):
    """Write `rows`, `metadata` and a description of this machine to `name`.json in the --results directory."""
    document = {"environment": detect_environment(), **metadata, "rows": rows}
    files.write_bytes(args.results / f"{name}.json", files.to_json(document, 1))
