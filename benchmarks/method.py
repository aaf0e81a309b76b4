"""Validates `bench` and `compare`: latency against a minimal loop, regression detection, and evaluation overhead."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import (
    ensure_trained_run,
    parse_arguments,
    report_results,
    run_process,
    run_toolkit,
    run_toolkit_json,
    write_slowed_model,
)

from toolkit.benchmarking.target import create_labelled_target
from toolkit.data.sources import open_dataset
from toolkit.records.runs import Run
from toolkit.runtime.locate import read_export
from toolkit.runtime.runner import Runner

# Prints the median latency in milliseconds. It shares no code with the toolkit.
BASELINE_SOURCE = """
import statistics, sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
batch_size, size = int(sys.argv[2]), int(sys.argv[3])
feed = {"image": numpy.random.rand(batch_size, 1, size, size).astype("float32")}
durations = []
while sum(durations) < 1.5:
    start_time = time.perf_counter()
    session.run(None, feed)
    durations.append(time.perf_counter() - start_time)
print(1e3 * statistics.median(durations[len(durations) // 5 :]))
"""


def compare_with_baseline_loop(run: Run, batch_size, size):
    model_path = run.get_export_path("fp32")
    bench_latencies = []
    baseline_latencies = []
    for _ in range(3):
        result = run_toolkit_json("bench", model_path, "--batch-size", batch_size, "--input-size", size)
        bench_latencies.append(result["rows"][0]["p50_ms"])
        process = run_process(sys.executable, "-c", BASELINE_SOURCE, model_path, batch_size, size)
        baseline_latencies.append(float(process.stdout))
    baseline_ms = statistics.median(baseline_latencies)
    ratio = statistics.median(bench_latencies) / baseline_ms
    return {"what": f"p50 against a bare loop's {baseline_ms:.3g} ms", "value": ratio}


def count_reported_regressions(run: Run, directory):
    """Rows for how often `compare` reports a regression for an unchanged and for a slower copy of `run`'s file."""
    unchanged_model = write_slowed_model(run.get_export_path("fp32"), directory / "unchanged.onnx", 0)
    slower_model = write_slowed_model(run.get_export_path("fp32"), directory / "slower.onnx", 4)
    old_path = directory / "old.json"
    new_path = directory / "new.json"
    regression_counts = {unchanged_model: 0, slower_model: 0}
    latency_ratios = []
    result = run_toolkit_json("bench", unchanged_model, "--input-size", 28)
    for _ in range(args.trials):
        old_path.write_text(json.dumps(result), encoding="utf-8")
        old_ms = result["rows"][0]["p50_ms"]
        for model in (slower_model, unchanged_model):  # the last result is the next trial's baseline
            result = run_toolkit_json("bench", model, "--input-size", 28)
            new_path.write_text(json.dumps(result), encoding="utf-8")
            if "REGRESSION" in run_toolkit("compare", old_path, new_path, exit_codes=(0, 1)).stdout:
                regression_counts[model] += 1
            if model == slower_model:
                latency_ratios.append(result["rows"][0]["p50_ms"] / old_ms)
    slowdown = statistics.median(latency_ratios) - 1
    return [
        {"what": f"false alarms in {args.trials}", "value": regression_counts[unchanged_model]},
        {"what": f"slow-downs of {slowdown:.1%} caught in {args.trials}", "value": regression_counts[slower_model]},
    ]


def measure_evaluation_throughput(run: Run, precision, size):
    """The throughput of evaluating the test split, as a fraction of the runtime's on preprocessed batches."""
    target = create_labelled_target(read_export(run, precision), open_dataset("sample"))
    runner = Runner(target.model)
    batches = target.images.store.iterate_batches(target.images.indices, target.model.preparation, size)
    tensors = [target.model.create_input_tensor(images) for _, images in batches]
    ratios = []
    for _ in range(5):
        inference_start = time.perf_counter()
        for tensor in tensors:
            runner.get_call(len(tensor), tensor.shape[2:])(tensor)
        evaluation_start = time.perf_counter()
        target.predict_classes(runner, size)
        ratios.append((evaluation_start - inference_start) / (time.perf_counter() - evaluation_start))
    label = f"scoring {precision} at {size}, share of the runtime's batched throughput"
    return {"what": label, "value": statistics.median(ratios)}


args = parse_arguments(__doc__, trials=20, large=None)
residual_run = ensure_trained_run("residual25-sample", "--arch", "residual25", export=True)
spp_run = ensure_trained_run("spp-sample", "--arch", "spp", export=True)
latency_cases = (spp_run, 1, 40), (residual_run, 1, 28), (residual_run, 4, 56), (residual_run, 40, 56)
rows = [compare_with_baseline_loop(*case) for case in latency_cases]
with tempfile.TemporaryDirectory() as temporary_directory:
    rows += count_reported_regressions(residual_run, Path(temporary_directory))
for precision, size in (("fp32", 28), ("fp32", 56), ("int8", 28), ("int8", 56)):
    rows.append(measure_evaluation_throughput(residual_run, precision, size))
if args.large:
    for image_count in (1000, 10_000):
        options = "--precision", "int8", "--input-size", 56, "--dataset", args.large, "--limit", image_count
        process = run_toolkit("bench", residual_run.name, *options)
        rows.append({"what": f"peak MB when scoring {image_count:,} images", "value": process.peak_mb})
report_results(args, "method", rows)
