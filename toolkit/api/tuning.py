"""`toolkit.tune`."""

import errno
import os
import tempfile

from toolkit.api.arguments.tuning import TuneArguments
from toolkit.api.context import open_progress_reporter, preserve_torch_state, resolve_model
from toolkit.api.options import accept_fields_of
from toolkit.errors import ToolkitError
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY
from toolkit.records.results import try_save_result
from toolkit.records.runs import Run
from toolkit.records.tune_results import TuneResult


@accept_fields_of(TuneArguments)
def tune(arguments: TuneArguments) -> TuneResult:
    """Find the fastest model and settings that keep a fraction of the accuracy, by default 0.99.

    The keywords are the options of `toolkit tune`. See `met_target` and `chosen` in the result, which can itself be
    passed as a model: the chosen one or, with a warning, the original if `met_target` is False. After Ctrl-C it holds
    the best candidate so far, and `interrupted` is True.

        classifier = toolkit.Classifier(toolkit.tune(run, minutes=5))
    """
    from toolkit.runtime.backends import choose_backend, report_cuda_fallback
    from toolkit.runtime.locate import locate_model
    from toolkit.tuning.options import TuneOptions

    source = locate_model(resolve_model(arguments.model))
    options = TuneOptions(
        keep=arguments.keep_accuracy or DEFAULT_KEEP_ACCURACY,
        max_latency=arguments.max_latency,
        minutes=arguments.minutes,
        backends=tuple(dict.fromkeys(map(choose_backend, arguments.provider or [None]))),
        threads=arguments.threads,
        sizes=arguments.input_size,
        students=arguments.students,
        dataset=arguments.create_source(arguments.dataset),
        unlabelled=None if arguments.unlabelled is None else os.fspath(arguments.unlabelled),
        module=arguments.module,
        device=arguments.device,
        overrides=arguments.create_overrides(output_name=arguments.output),
    )

    from toolkit.tuning import tuner

    with open_progress_reporter(arguments.progress) as progress, preserve_torch_state():
        if not arguments.provider:
            report_cuda_fallback(progress)
        try:
            result = tuner.tune(source, options, progress)
        except OSError as error:  # writes outside the temporary directory raise ToolkitError
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise ToolkitError(
                f"Cannot write to the temporary directory {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to a larger disk."
            ) from error
        if isinstance(source, Run):
            try_save_result(source, result, progress)
    return result
