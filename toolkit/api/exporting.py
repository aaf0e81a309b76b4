"""`toolkit.export`: of a run, of a third-party network, or of an fp32 ONNX file."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.api.arguments.exporting import ExportArguments
from toolkit.api.context import open_progress_reporter, preserve_torch_state, resolve_model
from toolkit.api.options import accept_fields_of, get_options
from toolkit.errors import ToolkitError
from toolkit.files import check_writable, require_not_input
from toolkit.progress import ProgressCallback
from toolkit.records.cards import PRECISIONS
from toolkit.records.networks import PretrainedInfo, get_short_name, is_factory
from toolkit.records.runs import Run, slugify
from toolkit.records.sizes import Shape, Size, compute_crop_fraction, get_height_width

if TYPE_CHECKING:
    from toolkit.exporting.pipeline import ExportJob, ExportReport

WEIGHT_OPTIONS = ("pretrained", "weights", "random_weights")
MODULE_AND_FILE_OPTIONS = ("normalize", "classes", "channels", "resize")
FILE_ONLY_OPTIONS = ("mean", "std", "range", "bgr", "layout", "scores_output")
DEFAULT_MODULE_SIZE = 224


@accept_fields_of(ExportArguments)
def export(arguments: ExportArguments) -> "ExportReport":
    """Write and verify the ONNX files of a run, by default the latest; of a `module`; or from an fp32 file.

    The keywords are the options of `toolkit export`. The report has the files `written`, and why any precision was
    `left_out`. If none can be written, it raises.

        report = toolkit.export(run)
    """
    from toolkit.runtime.locate import locate_model

    source = arguments.create_source(arguments.dataset)
    if arguments.with_preprocessing and not arguments.output:
        raise ToolkitError("--with-preprocessing needs -o FILE, because the file has another input than other exports.")
    if arguments.min_recall and not arguments.output:
        raise ToolkitError(
            "--min-recall needs -o FILE, because the file predicts other classes than the run's exports."
        )
    if arguments.output:
        check_writable(arguments.output)
        require_not_input(arguments.output, (arguments.weights, source.location if source else None))
    with open_progress_reporter(arguments.progress) as progress:
        if module_name := get_module_to_export(arguments):
            if arguments.model is not None:
                raise ToolkitError("Give either runs, or --module with its weights.")
            report = _export_module(module_name, arguments, progress)
        elif isinstance(location := locate_model(resolve_model(arguments.model)), Run):
            report = _export_run(location, arguments, progress)
        else:
            report = _export_file(location, arguments, progress)
    if not report.written:
        precision, reason = next(iter(report.left_out.items()))
        raise ToolkitError("\n".join([f"{precision} was not written. {reason}", *report.notes]))
    return report


def get_module_to_export(arguments: ExportArguments) -> str | None:
    """`arguments.module` if it is the model to export, and None if it is absent or only names the code of a run."""
    describes_model = any(getattr(arguments, name) for name in (*WEIGHT_OPTIONS, "normalize"))
    return arguments.module if arguments.module and (describes_model or not is_factory(arguments.module)) else None


def _reject_options(arguments: ExportArguments, names: tuple[str, ...], requirement: str) -> None:
    """Raise if any of the options `names` is set. They apply only with `requirement`."""
    for name in names:
        if getattr(arguments, name):
            raise ToolkitError(f"{get_options(ExportArguments)[name].flags[-1]} goes with {requirement}.")


def _create_job(
    arguments: ExportArguments,
    default_precisions: tuple[str, ...],
    default_path: Path,
    progress: ProgressCallback,
    *,
    in_run_directory: bool = False,
) -> "ExportJob":
    """With `in_run_directory`, the files beside `default_path` belong to the run, and may always be replaced."""
    from toolkit.exporting.outputs.plan import OutputOptions
    from toolkit.exporting.pipeline import ExportJob
    from toolkit.exporting.writing import get_precision_paths, require_replaceable

    output_path = arguments.output or default_path
    check_writable(output_path)
    paths = get_precision_paths(output_path, arguments.precision or default_precisions)
    if arguments.output or not in_run_directory:
        require_replaceable(path for path in paths.values() if path != arguments.output)
    job = ExportJob(
        paths,
        arguments.precision,
        arguments.create_source(arguments.dataset),
        progress,
        with_preprocessing=arguments.with_preprocessing,
        outputs=OutputOptions(arguments.extra_outputs, arguments.min_recall),
    )
    return job.with_int8_scheme(arguments.int8_scheme)


def _export_run(run: Run, arguments: ExportArguments, progress: ProgressCallback) -> "ExportReport":
    inapplicable_options = (*WEIGHT_OPTIONS, *MODULE_AND_FILE_OPTIONS, *FILE_ONLY_OPTIONS)
    _reject_options(arguments, inapplicable_options, "--module or an .onnx file")
    if not arguments.with_preprocessing:
        _reject_options(arguments, ("input_size",), "--module or an .onnx file, or with --with-preprocessing")

    from toolkit.exporting.run_export import export_run
    from toolkit.runtime.backends import list_default_precisions

    job = _create_job(
        arguments, list_default_precisions(), run.get_export_path("fp32"), progress, in_run_directory=True
    )
    if not arguments.output:
        job = replace(job, paths={precision: run.get_export_path(precision) for precision in job.paths})
    run_paths = {run.get_export_path(precision).resolve() for precision in PRECISIONS}
    option = "--with-preprocessing" if job.with_preprocessing else "--min-recall" if arguments.min_recall else None
    if option and run_paths & {path.resolve() for path in job.paths.values()}:
        raise ToolkitError(f"{option} cannot replace the exports of {run.name}. Pass another path to -o.")
    with preserve_torch_state():
        report = export_run(run, job, arguments.module, arguments.input_size)
    return replace(report, run=None if arguments.output else run.directory.resolve())


def _export_module(name: str, arguments: ExportArguments, progress: ProgressCallback) -> "ExportReport":
    _reject_options(arguments, FILE_ONLY_OPTIONS, "an .onnx file")
    if sum(bool(getattr(arguments, option)) for option in WEIGHT_OPTIONS) != 1:
        raise ToolkitError("--module needs one of --pretrained, --weights FILE and --random-weights.")
    if not (arguments.normalize or arguments.pretrained):
        raise ToolkitError("--module needs --normalize: imagenet, none or MEAN/STD, as the model was trained.")

    from toolkit.exporting.module import ModuleOptions, export_module
    from toolkit.exporting.random_weights import reinitialize_degenerate_weights
    from toolkit.models.layers import infer_input_channels
    from toolkit.models.loading import WeightsSource, build_module, get_pretrained_info
    from toolkit.runtime.backends import list_default_precisions

    description = get_pretrained_info(name)
    default_path = Path(f"{slugify(get_short_name(name))}.onnx")
    if not arguments.output and default_path.exists():
        raise ToolkitError(f"{default_path} exists. To replace it, or to choose another name, give -o FILE.onnx.")
    published = description if arguments.pretrained else PretrainedInfo()
    if not published.has_classifier:
        raise ToolkitError(
            f"The published weights of {name} have no classifier, so they return an embedding. "
            f"Train one with: toolkit train --arch {name}"
        )
    size = arguments.input_size or _get_default_size(description.shape)
    classes = arguments.classes or ()
    class_count = int(classes[0]) if len(classes) == 1 and classes[0].isdecimal() else None
    job = _create_job(
        arguments, ("fp32",) if arguments.dataset is None else list_default_precisions(), default_path, progress
    )
    weights: WeightsSource = arguments.weights or ("published" if arguments.pretrained else "random")
    with preserve_torch_state():
        network = build_module(name, weights, class_count or len(classes) or None, progress)
        channels = arguments.channels or infer_input_channels(network)
        if weights == "random":
            reinitialize_degenerate_weights(network, channels, get_height_width(size))
        options = ModuleOptions(
            size=size,
            channels=channels,
            normalization=arguments.normalize or published.normalization,
            classes=class_count or classes or published.classes,
            crop=compute_crop_fraction(size, arguments.resize),
            licence=published.licence,
            preparation=published.preparation,
        )
        return export_module(network, options, job)


def _get_default_size(published_shape: Shape | None) -> Size:
    if not published_shape:
        return DEFAULT_MODULE_SIZE
    height, width = published_shape
    return height if height == width else published_shape


def _export_file(path: Path, arguments: ExportArguments, progress: ProgressCallback) -> "ExportReport":
    from toolkit.exporting.onnx_file import export_file
    from toolkit.runtime.backends import list_default_precisions
    from toolkit.runtime.locate import open_model

    _reject_options(arguments, (*WEIGHT_OPTIONS, "module"), "--module and no file")
    model = open_model(path, None, arguments.create_overrides(arguments.input_size, arguments.scores_output))
    precisions = list_default_precisions()[1:]
    if arguments.with_preprocessing or arguments.extra_outputs or arguments.min_recall:
        can_convert = model.precision == "fp32" and arguments.dataset is not None
        precisions = list_default_precisions() if can_convert else (model.precision,)
    first_precision = (arguments.precision or precisions)[0]
    default_path = path.with_name(f"{path.stem.removesuffix('.fp32')}.{first_precision}.onnx")
    return export_file(model, _create_job(arguments, precisions, default_path, progress), arguments.input_size)
