"""`compare`'s latency verdicts while a background load is switched on and off, with and without the reference workload.

Each process of `bench` times an fp32 file, a slower copy of it and the int8 file, at two batch sizes.
--run names an exported run of residual25, whose copy is 20% slower with the default --extra-layers.
Every ordered pair of processes is then compared. Results are cached under --work.
"""

import os
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice, permutations

from common import parse_arguments, report_results, run_toolkit, write_slowed_model

from toolkit import compare
from toolkit.records.results import read_result
from toolkit.records.runs import find_run

# Busy for the first `argv[1]` seconds of each two-second period.
LOAD_SOURCE = """
import sys, time, numpy
matrix = numpy.ones((200, 200), "float32")
buffer = numpy.ones(1 << 23, "float32")
while True:
    if time.time() % 2 < float(sys.argv[1]):
        matrix @ matrix
        buffer += 1
    else:
        time.sleep(0.01)
"""
CORE_COUNT = os.cpu_count()
# The number of load processes, and their busy seconds per two-second period.
LOADS = {
    "off": (0, 0),
    "busy": (CORE_COUNT, 2),
    "overloaded": (2 * CORE_COUNT, 2),
    "bursts": (2 * CORE_COUNT, 0.8),
}


@contextmanager
def apply_load(process_count, busy_seconds):
    with ExitStack() as stack:
        for _ in range(process_count):
            command = [sys.executable, "-c", LOAD_SOURCE, str(busy_seconds)]
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))
            stack.callback(process.kill)
        yield


def select_row(result, model, batch_size):
    return replace(result, rows=tuple(row for row in result.rows if (row.model, row.batch_size) == (model, batch_size)))


def remove_reference(result):
    return replace(result, rows=tuple(replace(row, reference_rounds_ms=None) for row in result.rows))


def classify_load_pair(old_load, new_load):
    if old_load != new_load:
        return "switched"
    return "off" if old_load == "off" else "equal"


def compute_latency_verdict(old_result, new_result):
    comparison = compare(old_result, new_result, only="latency")
    if comparison.regressed:
        return "regression"
    return "inconclusive" if comparison.inconclusive else "passed"


args = parse_arguments(__doc__, run=..., processes=9, seconds=0.5, extra_layers=5)
run = find_run(args.run)
args.work.mkdir(parents=True, exist_ok=True)
fp32_path = run.get_export_path("fp32")
int8_path = run.get_export_path("int8")
slower_path = write_slowed_model(fp32_path, args.work / "slower.onnx", args.extra_layers)
BATCH_SIZES = (1, 8)

results = []
for index, load in enumerate(islice(cycle(LOADS), args.processes)):
    if not (path := args.work / f"drift-{index}.json").exists():
        options = ("--input-size", 28, "--batch-size", ",".join(map(str, BATCH_SIZES)), "--seconds", args.seconds)
        with apply_load(*LOADS[load]):
            run_toolkit("bench", fp32_path, slower_path, int8_path, "--provider", "cpu", *options, "--json", path)
    results.append((load, read_result(path)))

verdict_counts = defaultdict(Counter)
MODEL_PAIRS = (
    ("unchanged", fp32_path, fp32_path),
    ("unchanged", int8_path, int8_path),
    ("slower", fp32_path, slower_path),
)
for (old_load, old_result), (new_load, new_result) in permutations(results, 2):
    condition = classify_load_pair(old_load, new_load)
    for kind, old_path, new_path in MODEL_PAIRS:
        for batch_size in BATCH_SIZES:
            pair = select_row(old_result, old_path.name, batch_size), select_row(new_result, new_path.name, batch_size)
            for rule, inputs in (("latency alone", map(remove_reference, pair)), ("ratio to reference", pair)):
                verdict_counts[kind, condition, rule][compute_latency_verdict(*inputs)] += 1

rows = [
    {"model": kind, "load": condition, "rule": rule}
    | {verdict: verdicts[verdict] for verdict in ("regression", "inconclusive", "passed")}
    for (kind, condition, rule), verdicts in sorted(verdict_counts.items())
]
latencies = defaultdict(list)
for load, result in results:
    for row in result.rows:
        latencies[load, row.model, row.batch_size].append(row.p50_ms)
p50_ms = {key: statistics.median(values) for key, values in latencies.items()}
report_results(
    args,
    "drift",
    rows,
    run=run.name,
    processes=args.processes,
    seconds=args.seconds,
    true_slowdown={
        f"batch {size}": round(p50_ms["off", slower_path.name, size] / p50_ms["off", fp32_path.name, size] - 1, 3)
        for size in BATCH_SIZES
    },
    fp32_p50_ms={
        f"{load}, batch {size}": round(value, 3)
        for (load, model, size), value in p50_ms.items()
        if model == fp32_path.name
    },
)
