"""Accuracy by input size, from 20 to 96, for four networks that are each trained at one size and at several."""

from dataclasses import replace

from common import ensure_trained_run, parse_arguments, report_results, run_toolkit
from plotting import write_plot

from toolkit import benchmark
from toolkit.reporting import plots

STUDIES = {
    "pooling": {"spp": "spp", "maxpool": "maxpool"},
    "heads": {"residual25 pyramid": "residual25 --head spp", "residual25 grid": "residual25 --head grid"},
}
SIZE_OPTIONS = {"one size": ("--input-size", "native"), "several sizes": ()}

args = parse_arguments(
    __doc__, pooling="mnist", heads="fashion-mnist", epochs=8, seed=0, sizes="20,24,28,34,40,56,72,96"
)
for study, networks in STUDIES.items():
    table_rows = []
    plot_rows = []
    for network, arch_options in networks.items():
        for variant, size_options in SIZE_OPTIONS.items():
            options = "--dataset", getattr(args, study), "--epochs", args.epochs, "--seed", args.seed, *size_options
            run_name = f"sizes {network} {variant} {args.epochs} {args.seed}".replace(" ", "-")
            run = ensure_trained_run(run_name, "--arch", *arch_options.split(), *options)
            run_toolkit("export", run_name, "--precision", "fp32")
            # Only accuracy is reported, so the timing budget is minimal.
            bench_rows = benchmark(run, args.sizes, precisions="fp32", providers="cpu", seconds=0.01)
            plot_rows += [replace(row, model=f"{network}, {variant}") for row in bench_rows]
            accuracies = {str(row.size): row.top1 for row in bench_rows}
            table_rows.append({"network": network, "trained at": variant, **accuracies})
    record = run.record
    metadata = {"dataset": record.data.name, "test images": record.data.test, "epochs": args.epochs, "seed": args.seed}
    report_results(args, f"sizes-{study}", table_rows, **metadata, device=record.device, threads=record.threads)
    write_plot(args, f"sizes-{study}", plots.plot_accuracy_by_size, plot_rows)
