"""The pooling study: spp against maxpool with the classic recipe, over stratified folds of all of MNIST."""

from common import parse_arguments, run_toolkit
from plotting import write_plot

from toolkit.records.results import read_result
from toolkit.reporting import plots

args = parse_arguments(__doc__, dataset="mnist", epochs=300, folds=10)
options = ("--dataset", args.dataset, "--recipe", "classic", "--epochs", args.epochs, "--folds", args.folds)
print(run_toolkit("crossval", "--arch", "spp,maxpool", *options, "--json", args.results / "pooling.json").stdout)
write_plot(args, "pooling", plots.plot_fold_curves, read_result(args.results / "pooling.json"))
