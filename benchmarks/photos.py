"""The default recipe for photos against baseline_finetuning.py, with the same backbone and splits.

The baseline uses the best of --rates by validation accuracy. The toolkit runs with its defaults, and then with each
epoch count in --shorter until its test accuracy at the main size reaches the baseline's. Times are of whole processes,
from decoding to test evaluation. On unbalanced data the metric is balanced accuracy. --timed 0 compares only accuracy.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from common import parse_arguments, report_results, run_process, run_toolkit

from toolkit.data.dataset import TEST, TRAIN, VALIDATION
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.evaluation.metrics import is_unbalanced
from toolkit.models.architectures import DEFAULT_PHOTO_ARCH
from toolkit.records.runs import find_run, slugify

args = parse_arguments(
    __doc__, dataset=..., name="", arch=DEFAULT_PHOTO_ARCH, rates="3e-4,1e-3,3e-3", epochs=5, shorter="1,2,3,5", timed=1
)
dataset = open_dataset(args.dataset)
splits = split_dataset(dataset)
dataset_name = args.name or slugify(dataset.name)
args.work.mkdir(parents=True, exist_ok=True)


def measure_cached(label, measure, *measure_arguments):
    """The result row of `measure(*measure_arguments)`, cached under --work by `label`."""
    cache_path = args.work / f"photos-{dataset_name}-{slugify(args.arch)}-{slugify(label)}.json"
    if not cache_path.exists():
        cache_path.write_text(json.dumps(measure(*measure_arguments)), encoding="utf-8")
    return {"run": label} | json.loads(cache_path.read_bytes())


def train_baseline(learning_rate):
    config = {
        "arch": args.arch.removeprefix("timm:"),
        "lr": learning_rate,
        "epochs": args.epochs,
        "sizes": [128, 224],
        "balanced": is_unbalanced(dataset.labels),
    }
    for key, split in (("train", TRAIN), ("validation", VALIDATION), ("test", TEST)):
        config[key] = [(dataset.images.paths[index], int(dataset.labels[index])) for index in splits.get_indices(split)]
    with tempfile.TemporaryFile("w+", encoding="utf-8") as config_file:
        json.dump(config, config_file)
        config_file.seek(0)
        process = run_process(sys.executable, Path(__file__).with_name("baseline_finetuning.py"), stdin=config_file)
    accuracies = json.loads(process.stdout)
    return {
        "validation": accuracies["validation"],
        "smallest size": accuracies["128"],
        "main size": accuracies["224"],
        "seconds": process.seconds,
        "epochs": args.epochs,
        "peak MB": process.peak_mb,
    }


def train_with_toolkit(*options):
    run_name = slugify("-".join(map(str, (dataset_name, args.arch[5:20], *options))))
    if args.arch != DEFAULT_PHOTO_ARCH:
        options += ("--arch", args.arch)
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"TOOLKIT_CACHE": cache_directory}
        process = run_toolkit("train", "--dataset", args.dataset, "--name", run_name, *options, env=environment)
    run = find_run(run_name)
    record = run.record
    accuracies = {str(score.size): score.top1 if score.balanced is None else score.balanced for score in record.results}
    return {
        "validation": max(epoch.validation_accuracy for epoch in run.read_history()),
        "seconds": process.seconds,
        "smallest size": accuracies[str(record.sizes[0])],
        "main size": accuracies[str(record.main_size)],
        "epochs": record.recipe.epochs,
        "peak MB": process.peak_mb,
    }


rows = [measure_cached(f"usual, rate {rate}", train_baseline, float(rate)) for rate in args.rates.split(",")]
best_baseline = max(rows, key=lambda row: row["validation"])
rows.append(measure_cached("ours, default", train_with_toolkit))
if args.timed:
    for epochs in args.shorter.split(","):
        rows.append(measure_cached(f"ours, --epochs {epochs}", train_with_toolkit, "--epochs", epochs))
        if rows[-1]["main size"] >= best_baseline["main size"]:
            break
for row in rows:
    is_rate_search = row is not best_baseline and row["run"].startswith("usual")
    if is_rate_search or not args.timed:
        del row["seconds"]
    elif row["main size"] >= best_baseline["main size"]:
        row["sooner than the best usual"] = best_baseline["seconds"] / row["seconds"]
    else:
        row["sooner than the best usual"] = "short of it"
metadata = {"arch": args.arch, "best_usual": best_baseline["run"], "training_images": len(splits.get_indices(TRAIN))}
report_results(args, f"photos-{dataset_name}", rows, **metadata)
