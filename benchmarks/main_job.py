"""Wall time and peak memory of the README's train, export and bench commands, with an empty runs directory."""

import json
import os
import statistics
import tempfile
from pathlib import Path

from common import parse_arguments, report_results, run_toolkit

args = parse_arguments(__doc__)
rows = [{"what": "toolkit --help", "seconds": statistics.median(run_toolkit("--help").seconds for _ in range(9))}]
with tempfile.TemporaryDirectory() as runs_directory:
    os.environ["TOOLKIT_RUNS"] = runs_directory
    for command in ("train --arch residual25", "export", "bench --input-size 28,40,56"):
        process = run_toolkit(*command.split())
        print(process.stdout)
        rows.append({"what": f"toolkit {command}", "seconds": process.seconds, "peak MB": process.peak_mb})
    result_path = next(Path(runs_directory).glob("*/results/*.json"))
    bench_rows = json.loads(result_path.read_bytes())["rows"]
    rows += [{"what": f"{row['precision']} at {row['size']}", "top-1": row["top1"]} for row in bench_rows]
report_results(args, "main-job", rows)
