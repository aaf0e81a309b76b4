"""The depth study: five CNNs with the classic recipe on CIFAR-10, compared by training loss."""

from itertools import islice

import numpy as np
import torch
from common import ensure_trained_run, parse_arguments, report_results
from plotting import write_plot
from torch.optim.swa_utils import update_bn

from toolkit import load_model
from toolkit.data.dataset import TEST, TRAIN, Dataset
from toolkit.data.resize import scale_to_unit_range
from toolkit.data.sources import open_dataset
from toolkit.records.runs import Run
from toolkit.reporting import plots

NETWORKS = ("thin", "plain13", "residual13", "plain25", "residual25")
# The published findings: the first network of each pair had the lower training loss.
FINDINGS = (
    (1, "plain13", "thin"),
    (1, "residual13", "thin"),
    (2, "plain13", "residual13"),
    (3, "residual25", "plain25"),
    (4, "plain13", "plain25"),
)
BATCH_NORM_BATCH_COUNT = 100


@torch.no_grad()
def measure_accuracy_after_bn_update(run: Run, dataset: Dataset):
    """Test accuracy after re-estimating batch norm statistics, since the running averages lag behind the weights."""

    def iterate_batches(indices):
        for batch_indices in np.array_split(indices, max(1, len(indices) // run.record.recipe.batch_size)):
            images = dataset.images.load_batch(
                batch_indices, run.record.preparation, "native", dataset.images.array.shape[2:]
            )
            yield torch.from_numpy(scale_to_unit_range(images)).contiguous(memory_format=torch.channels_last)

    train_indices, test_indices = (np.flatnonzero(dataset.source_splits == split) for split in (TRAIN, TEST))
    network = load_model(run)
    torch.manual_seed(0)
    shuffled_indices = np.random.default_rng(0).permutation(train_indices)
    update_bn(islice(iterate_batches(shuffled_indices), BATCH_NORM_BATCH_COUNT), network)
    predictions = np.concatenate([network(images).argmax(dim=1) for images in iterate_batches(test_indices)])
    return float((predictions == dataset.labels[test_indices]).mean())


args = parse_arguments(__doc__, dataset="cifar10", epochs=200, seeds=1)
runs = {arch: [] for arch in NETWORKS}
for seed in range(args.seeds):
    options = "--dataset", args.dataset, "--recipe", "classic", "--epochs", args.epochs, "--seed", seed
    for arch in NETWORKS:
        runs[arch].append(ensure_trained_run(f"depth-{arch}-{args.epochs}-{seed}", "--arch", arch, *options))
histories = {arch: [run.read_history() for run in runs[arch]] for arch in NETWORKS}
dataset = open_dataset(args.dataset)
record = runs["thin"][0].record
metadata = {"dataset": record.data.name, "epochs": args.epochs, "device": record.device, "threads": record.threads}

epoch_rows = []
for arch in NETWORKS:
    for seed, history in enumerate(histories[arch]):
        for epoch in history:
            row = {
                "network": arch,
                "seed": seed,
                "epoch": epoch.epoch,
                "training loss": epoch.train_loss,
                "training accuracy": epoch.train_accuracy,
                "test accuracy": epoch.held_out_accuracy,
            }
            if epoch.epoch == args.epochs:
                row["with fresh statistics"] = measure_accuracy_after_bn_update(runs[arch][seed], dataset)
            epoch_rows.append(row)
report_results(args, "depth", epoch_rows, **metadata)
write_plot(args, "depth", plots.plot_training_curves, histories)


def get_training_losses(arch, seed):
    return np.array([epoch.train_loss for epoch in histories[arch][seed]])


findings = []
for finding, lower_arch, higher_arch in FINDINGS:
    for seed in range(args.seeds):
        differences = get_training_losses(lower_arch, seed) - get_training_losses(higher_arch, seed)
        findings.append(
            {
                "finding": finding,
                "network": lower_arch,
                "against": higher_arch,
                "seed": seed,
                "last loss difference": float(differences[-1]),
                "epochs below": int((differences < 0).sum()),
            }
        )
report_results(args, "depth-findings", findings, **metadata)
