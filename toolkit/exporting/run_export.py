"""Exports a training run."""

from dataclasses import replace

from torch import nn

from toolkit.data.leakage import SeenImages, create_selection_splits, load_seen_images
from toolkit.data.provenance import find_dataset, matches_record, open_dataset_for_model
from toolkit.data.splits import Splits
from toolkit.exporting.network import export_network
from toolkit.exporting.pipeline import ExportJob, ExportReport
from toolkit.models.networks import count_parameters
from toolkit.models.weights import load_model
from toolkit.records.cards import ModelCard
from toolkit.records.networks import ExternalNetwork
from toolkit.records.runs import Run, RunRecord
from toolkit.records.sizes import Size


def export_run(run: Run, job: ExportJob, module: str | None = None, size: Size | None = None) -> ExportReport:
    """Export `run`. `job.dataset` is the new location of the run's data, or other data with the same classes.

    `size` replaces the run's main size.
    """
    record = run.record
    network = load_model(run, module)
    max_decode_side = record.preparation.cap
    job_dataset = (
        open_dataset_for_model(job.dataset, record.data, max_decode_side, job.progress) if job.dataset else None
    )

    def find_splits() -> Splits:
        dataset = job_dataset or find_dataset(record.data, max_decode_side, job.progress)
        seen_images = SeenImages() if matches_record(dataset, record.data) else load_seen_images(run)
        return create_selection_splits(
            dataset, record.data, dataset.map_labels_to_outputs(record.classes, len(record.classes)), seen_images
        )

    card = replace(create_run_card(record, network), main_size=size or record.main_size)
    return export_network(network, card, job, find_splits)


def create_run_card(record: RunRecord, network: nn.Module) -> ModelCard:
    normalization = record.network.normalization if isinstance(record.network, ExternalNetwork) else None
    return ModelCard(
        precision="fp32",
        classes=record.classes,
        preparation=record.preparation,
        normalization="in graph",
        main_size=record.main_size,
        trained_sizes=record.sizes,
        weights_sha256=str(record.weights_sha256),
        parameters=count_parameters(network),
        mean=normalization.mean if normalization else None,
        std=normalization.std if normalization else None,
        data=record.data,
        licence=record.network.licence,
    )
