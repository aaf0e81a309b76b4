"""Verifies an ONNX graph against PyTorch at a range of input shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from toolkit.errors import ExportError, ToolkitError
from toolkit.exporting.guards import VerificationCase
from toolkit.exporting.limits import ShapeLimits
from toolkit.exporting.reference import Case, ReferenceModel, format_case
from toolkit.exporting.trace import INPUT
from toolkit.records.sizes import Shape
from toolkit.runtime.session import CPU, format_runtime_error, open_session

TOLERANCE = 1e-4  # relative to the largest logit
MAX_ROUNDING_ERROR = 1e-3  # replaces TOLERANCE for a model that amplifies rounding errors
ROUNDING_MARGIN = 10  # the allowed error, as a multiple of the effect of changing each pixel's last bit
VARIATION_TOLERANCE = 1e-2  # relative to the range of the logits across images
MIN_VARIATION = 1e-5  # relative to the largest logit; a smaller range is rounding error


@dataclass(frozen=True)
class ParityResult:
    cases: tuple[Case, ...]
    max_error: float  # the maximum over the cases, relative to each case's largest logit


def list_standard_cases(limits: ShapeLimits, main_shape: Shape, trained_shapes: Sequence[Shape]) -> list[Case]:
    """Return the main, trained and smallest shapes, and odd, non-square and large ones, at several batch sizes."""
    height, width = main_shape
    min_height, min_width = limits.smallest
    max_height = max(shape[0] for shape in (main_shape, *trained_shapes))
    max_width = max(shape[1] for shape in (main_shape, *trained_shapes))
    cases = [
        (4, height, width),
        (1, height, width),
        *((2, *shape) for shape in trained_shapes),
        (1, min_height, min_width),
        (3, min_height + 1, min_width + 1),
        (2, min_height, max_width | 1),
        (2, max_height | 1, min_width),
        (1, height + 1 | 1, width + 1 | 1),
        (3, height + 5, width + 14),
        (5, (min_height + height) // 2 + 2, (min_width + width) // 2 + 1),
        (1, 2 * height, width),
        (1, 2 * max_height + 3, 2 * max_width - 1),
    ]
    return list(dict.fromkeys(map(limits.find_nearest, cases)))


def verify_graph(
    model: onnx.ModelProto,
    reference: ReferenceModel,
    verification_cases: Iterable[VerificationCase],
    provider: str = CPU,
) -> ParityResult:
    """Compare `model` with `reference`. Raises ExportError at the first mismatch, or if the outputs are constant."""
    session = _open_checked_session(model, provider)
    errors: dict[Case, float] = {}
    expected_batches = []
    max_difference = 0.0
    for verification_case in verification_cases:
        case = verification_case.case
        if case in errors or (expected := reference.get_logits(case)) is None:
            continue
        difference = float(np.abs(_run_case(session, reference, verification_case, expected.shape) - expected).max())
        errors[case] = difference / (float(np.abs(expected).max()) or 1.0)
        if errors[case] > TOLERANCE and not _is_rounding_error(reference, case, errors[case]):
            raise _create_mismatch_error(verification_case, f"is off by {errors[case]:.2g} of the largest logit")
        expected_batches.append(expected)
        max_difference = max(max_difference, difference)
    logits = np.concatenate([batch for batch in expected_batches if batch.shape[1] == expected_batches[0].shape[1]])
    variation = float(np.ptp(logits, axis=0).max())
    if variation <= MIN_VARIATION * np.abs(logits).max() or max_difference > VARIATION_TOLERANCE * variation:
        raise ExportError(
            "The model's outputs are nearly constant across images, so its export cannot be verified. "
            "Load trained weights, or train it for longer."
        )
    return ParityResult(tuple(errors), max(errors.values()))


def _is_rounding_error(reference: ReferenceModel, case: Case, error: float) -> bool:
    """Whether `error` is comparable to the change in PyTorch's logits when each pixel's last bit changes."""
    images = reference.generate_images(case)
    logits = reference.compute_logits(images)
    perturbed_logits = reference.compute_logits(images.nextafter(images + 1))
    sensitivity = np.abs(perturbed_logits - logits).max() / np.abs(logits).max()
    return error <= min(MAX_ROUNDING_ERROR, ROUNDING_MARGIN * sensitivity)


def require_runnable(model: onnx.ModelProto, reference: ReferenceModel, cases: Iterable[Case]) -> None:
    """Raise ExportError unless `model` runs at all `cases`. For lower precisions, whose values are checked on data."""
    session = _open_checked_session(model)
    for case in cases:
        if (expected := reference.get_logits(case)) is not None:
            _run_case(session, reference, VerificationCase(case), expected.shape)


def _open_checked_session(model: onnx.ModelProto, provider: str = CPU) -> ort.InferenceSession:
    """Open a session on `model`. Raises ExportError unless it is valid ONNX with only standard operators."""
    try:
        onnx.checker.check_model(model)
        if custom_domains := {node.domain for node in model.graph.node} - {"", "ai.onnx"}:
            raise ValueError(f"it needs operators from {', '.join(custom_domains)}")
        return open_session(model.SerializeToString(), provider, disable_tf32=True, spin=False)
    except (onnx.checker.ValidationError, ValueError, ToolkitError) as error:
        raise ExportError(f"The exported graph is not valid, standard ONNX: {format_runtime_error(error)}") from error


def _run_case(
    session: ort.InferenceSession,
    reference: ReferenceModel,
    verification_case: VerificationCase,
    expected_shape: tuple[int, ...],
) -> np.ndarray:
    try:
        logits = session.run(None, {INPUT: reference.generate_images(verification_case.case).numpy()})[0]
    except Exception as error:
        raise _create_mismatch_error(verification_case, f"fails ({format_runtime_error(error)})") from error
    if logits.shape != expected_shape or not np.isfinite(logits).all():
        symptom = f"outputs {list(logits.shape)} logits, but finite logits of shape {list(expected_shape)} are expected"
        raise _create_mismatch_error(verification_case, symptom)
    return logits


def _create_mismatch_error(verification_case: VerificationCase, symptom: str) -> ExportError:
    location = verification_case.source_location
    cause = f"The model branches on the size at {location}. " if location else ""
    return ExportError(
        f"At {format_case(verification_case.case)} the export {symptom}, so nothing was written.\n"
        f"{cause}Check that it uses no random numbers, and keeps no state between calls."
    )
