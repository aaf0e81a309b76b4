"""Wall time, including start-up, for residual25 to reach the test accuracy --target at the data's native size.

classic stops after the first epoch that reaches --target or exceeds --classic-seconds. fast and SGD have learning rate
schedules, so each is retrained to find the fewest epochs that end at the target, and only that run's time counts. SGD
has Nesterov momentum, a one-cycle schedule, and the fast recipe's initialization, augmentation and precision. Its
learning rate is the best of --rates by validation accuracy after --rate-epochs.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from itertools import takewhile

from common import create_trainer, measure_test_accuracy, parse_arguments, report_results, run_process

from toolkit.records.runs import slugify

args = parse_arguments(
    __doc__,
    dataset="cifar10",
    target=0.80,
    seeds=3,
    classic_seeds=3,
    rates="0.1,0.2,0.4",
    rate_epochs=3,
    sgd_from=3,
    fast_from=1,
    most_epochs=60,
    classic_seconds=1e9,
    job=None,
)
all_trials = {}  # result rows by cache path


def train_network(recipe_name, epochs, seed, learning_rate):
    def convert_to_sgd(recipe):
        return replace(
            recipe,
            optimizer="sgd",
            lr=learning_rate,
            momentum=0.9,
            weight_decay=5e-4,
            warmup=0.25,
            importance_sampling=False,
            residual_scale=0.2,
        )

    recipe_arguments = ("fast", convert_to_sgd) if recipe_name == "sgd" else (recipe_name,)
    trainer = create_trainer(args.dataset, "residual25", *recipe_arguments, epochs=epochs, sizes=("native",), seed=seed)
    for epoch in trainer.iterate_steps():
        has_test_accuracy = epoch and epoch.test_accuracy  # only at the end of an epoch of classic
        if has_test_accuracy and (epoch.test_accuracy >= args.target or epoch.seconds > args.classic_seconds):
            break
    last_epoch = trainer.history[-1]
    return {
        "epochs": last_epoch.epoch,
        "validation": last_epoch.validation_accuracy,
        "test": last_epoch.test_accuracy or measure_test_accuracy(trainer, trainer.record.main_size),
        "device": trainer.record.device,
    }


def run_trial(recipe_name, epochs, seed, learning_rate=None):
    """Run `train_network` in a subprocess, and return its result row. Rows are cached under --work."""
    cache_name = f"training-{slugify(args.dataset)}-{args.target}-{recipe_name}-{epochs}-{seed}-{learning_rate}.json"
    cache_path = args.work / cache_name
    if not cache_path.exists():
        job = json.dumps([recipe_name, epochs, seed, learning_rate])
        process = run_process(sys.executable, *sys.argv, "--job", job)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        result = json.loads(process.stdout)
        row = {"recipe": recipe_name, "seed": seed, "rate": learning_rate, **result, "seconds": process.seconds}
        cache_path.write_text(json.dumps(row), encoding="utf-8")
    row = json.loads(cache_path.read_bytes())
    all_trials[cache_path] = row
    print(row, file=sys.stderr, flush=True)
    return row


def reaches_target(row):
    return row["test"] >= args.target


def find_shortest_trial(recipe_name, initial_epochs, seed, learning_rate=None):
    """The shortest trial that reaches --target, searched down or up from `initial_epochs`; else the longest trial."""
    run_epochs = partial(run_trial, recipe_name, seed=seed, learning_rate=learning_rate)
    if reaches_target(run_epochs(initial_epochs)):
        shorter_trials = map(run_epochs, range(initial_epochs, 0, -1))
        return list(takewhile(reaches_target, shorter_trials))[-1]
    longer_trials = map(run_epochs, range(initial_epochs + 1, args.most_epochs))
    return next(filter(reaches_target, longer_trials), None) or run_epochs(args.most_epochs)


if args.job:
    print(json.dumps(train_network(*json.loads(args.job))))
else:
    rows = [find_shortest_trial("fast", args.fast_from, seed) for seed in range(args.seeds)]
    learning_rates = [float(rate) for rate in args.rates.split(",")]
    best_rate = learning_rates[0]
    if len(learning_rates) > 1:
        best_rate = max(learning_rates, key=lambda rate: run_trial("sgd", args.rate_epochs, 0, rate)["validation"])
    rows += [find_shortest_trial("sgd", args.sgd_from, seed, best_rate) for seed in range(args.seeds)]
    rows += [run_trial("classic", args.most_epochs, seed) for seed in range(args.classic_seeds)]
    dataset_name = slugify(args.dataset.rstrip("/").rpartition("/")[2])
    other_rows = [row for row in all_trials.values() if row not in rows]
    report_results(args, f"training-{dataset_name}", rows, target=args.target, others=other_rows)
