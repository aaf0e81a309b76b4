"""`toolkit.inspect_dataset` and `toolkit.mistakes`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from toolkit.api.arguments.inspecting import InspectDatasetArguments, MistakesArguments
from toolkit.api.context import open_progress_reporter, resolve_model
from toolkit.api.options import accept_fields_of
from toolkit.errors import ToolkitError
from toolkit.progress import LogMessage, ProgressCallback
from toolkit.records.cards import PRECISIONS
from toolkit.records.data_sources import DataSourceLike
from toolkit.records.dataset_summary import DatasetSummary
from toolkit.records.extra_outputs import EMBEDDING
from toolkit.records.mistakes import Mistakes
from toolkit.records.runs import Run, find_run_by_weights
from toolkit.records.sizes import Size

if TYPE_CHECKING:
    from toolkit.benchmarking.mistakes import InferenceSetup
    from toolkit.benchmarking.target import BenchTarget
    from toolkit.data.dataset import Dataset
    from toolkit.runtime.model import Model


@accept_fields_of(InspectDatasetArguments)
def inspect_dataset(arguments: InspectDatasetArguments) -> DatasetSummary:
    """Count a data set's images by class, split and shape, and find its near-duplicates and unreadable files.

    The keywords are the options of `toolkit data`, and the result has the fields of its JSON. Unreadable files are
    listed in `unreadable`, and raise an error only if no file can be read.

        pandas.DataFrame(toolkit.inspect_dataset("photos").classes)
    """
    source = arguments.create_source(arguments.dataset)
    if source is None:
        raise ToolkitError("dataset is None. Give a path, or a name such as sample.")

    from toolkit.evaluation.dataset_inspection import summarize_dataset

    with open_progress_reporter(arguments.progress) as progress:
        return summarize_dataset(source, progress)


@accept_fields_of(MistakesArguments)
def mistakes(arguments: MistakesArguments) -> Mistakes:
    """List the held-out images that a model misclassifies, most confident first, and the class pairs that it confuses.

    The keywords are the options of `toolkit mistakes`. `against` is another model, or another precision of this
    run; the result then has the images on which the two disagree, among those that neither was trained on and in the
    classes that both know. `new_classes` scores the other classes. Without `against`, and with `split` "all" or
    "train", each mistake has its nearest training images as `neighbors`.

        pandas.DataFrame(toolkit.mistakes(run))
    """
    from toolkit.benchmarking.mistakes import find_mistakes
    from toolkit.benchmarking.shared_images import create_shared_targets, find_updated_run
    from toolkit.runtime.classifier import get_model_warning
    from toolkit.runtime.locate import locate_model, open_model
    from toolkit.runtime.model import read_model

    size = arguments.input_size
    source = arguments.create_source(arguments.dataset)
    location = locate_model(resolve_model(arguments.model))
    run = location if isinstance(location, Run) else None
    overrides = arguments.create_overrides(size, arguments.output)
    model = open_model(location, arguments.precision, overrides)
    other_model = None
    other_precision = None
    other_run = None
    if run and isinstance(arguments.against, str) and arguments.against in PRECISIONS:
        other_precision = arguments.against
        other_model = open_model(run, other_precision)
    elif arguments.against is not None:
        other = locate_model(resolve_model(arguments.against))
        other_run = other if isinstance(other, Run) else None
        other_model = open_model(other) if isinstance(other, Run) else read_model(other, overrides=overrides)
        if other_model.name == model.name:  # as are the exports of two runs
            other_model = replace(other_model, name=f"{model.name} (2)")
    models = [model, other_model] if other_model else [model]
    with open_progress_reporter(arguments.progress) as progress:
        for warning in filter(None, map(get_model_warning, models)):
            progress(LogMessage(warning))
        if other_model and other_run and not source and find_updated_run(run or model, [other_run]):
            dataset = open_model_dataset(other_model, other_run, None, progress)
        else:
            dataset = open_model_dataset(model, run, source, progress)
        targets = create_shared_targets(models, [dataset] * len(models), None, arguments.split)
        setups = []
        for target, precision in zip(targets, (arguments.precision, other_precision), strict=False):
            if isinstance(target, ToolkitError):
                raise target
            setups.append(create_inference_setup(target, size, precision, arguments.provider))
        result, indices = find_mistakes(*setups)
        if other_model or not result or arguments.split not in ("train", "all"):
            return result

        from toolkit.benchmarking.explanations import add_neighbors
        from toolkit.exporting.outputs.temporary import open_with_output

        with open_with_output(setups[0].target.model, EMBEDDING, setups[0].size, progress) as embedding_model:
            return add_neighbors(result, indices, setups[0], embedding_model) if embedding_model else result


def create_inference_setup(
    target: "BenchTarget", size: Size | None, precision: str | None = None, provider: str | None = None
) -> "InferenceSetup":
    """None selects the same default `size`, `precision` or `provider` as in `predict`."""
    from toolkit.benchmarking.mistakes import InferenceSetup
    from toolkit.runtime.backends import choose_backend

    model = target.model
    precision = (precision or model.precision).lower()
    return InferenceSetup(
        target, choose_backend(provider, precision), precision, model.resolve_size(size or model.get_main_size())
    )


def open_model_dataset(
    model: "Model", run: Run | None, source: DataSourceLike | None, progress: ProgressCallback
) -> "Dataset":
    """Open `source` or, if it is None, the data set of the run that `model` was exported from."""
    from toolkit.data.provenance import find_dataset, open_dataset_for_model

    if source:
        record = run.record.data if run else model.card.data if model.card else None
        return open_dataset_for_model(source, record, model.preparation.cap, progress)
    if run is None and model.card:
        run = find_run_by_weights(model.card.weights_sha256, model.path.parent)
    if run is None:
        raise ToolkitError(f"{model.name} comes with no images. Give labelled ones with --dataset.")
    return find_dataset(run.record.data, model.preparation.cap, progress)
