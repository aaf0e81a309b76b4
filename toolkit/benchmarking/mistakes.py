"""The images that a model misclassifies, or on which two models disagree."""

import io
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from toolkit.benchmarking.target import BenchTarget
from toolkit.data.decode import convert_to_pil_image
from toolkit.evaluation.metrics import count_confused_pairs
from toolkit.records.bench_results import ClassMetrics
from toolkit.records.mistakes import Confusion, Mistake, Mistakes
from toolkit.records.sizes import Size
from toolkit.runtime.backends import Backend
from toolkit.runtime.runner import create_evaluation_runner

THUMBNAIL_SIDE = 160


@dataclass(frozen=True)
class InferenceSetup:
    """A model and its images, with the back end, precision and input size to run it with."""

    target: BenchTarget
    backend: Backend
    precision: str
    size: Size

    def predict_labels(self) -> tuple[np.ndarray, np.ndarray, tuple[ClassMetrics, ...]]:
        """The predicted class name of each image and its probability, both [images], and the new classes' metrics."""
        target = self.target
        runner = create_evaluation_runner(target.model, self.backend, self.size)
        top_k = target.predict_top_k(runner, self.size)
        new_classes = target.score_new_classes(runner, self.size, top_k.predictions)
        return np.array(target.classes, object)[top_k.predictions], top_k.confidence, new_classes


def find_mistakes(setup: InferenceSetup, other: InferenceSetup | None = None) -> tuple[Mistakes, np.ndarray]:
    """The mistakes of `setup` or its disagreements with `other`, most confident first, and their data set indices."""
    target = setup.target
    labels, confidence, new_classes = setup.predict_labels()
    true_labels = np.array(target.classes, object)[target.images.labels]
    expected, other_confidence, other_new_classes = other.predict_labels() if other else (true_labels, confidence, ())
    other_target = other.target if other else target
    mismatch_indices = np.flatnonzero(labels != expected)
    mismatch_indices = mismatch_indices[np.argsort(-confidence[mismatch_indices], kind="stable")]
    mistakes = []
    for index in mismatch_indices.tolist():
        image_name = target.dataset.get_image_name(target.images.indices[index])
        mistake = Mistake(image_name, true_labels[index], labels[index], float(confidence[index]))
        if other:
            mistake = replace(mistake, other_label=expected[index], other_probability=float(other_confidence[index]))
        mistakes.append(mistake)
    pairs = count_confused_pairs(labels[mismatch_indices], true_labels[mismatch_indices])
    record = Mistakes(
        model=target.model.name,
        precision=setup.precision,
        size=setup.size,
        against=f"{other.target.model.name} {other.precision}" if other else None,
        dataset=target.dataset.name,
        description=target.description,
        images=len(labels),
        left_out=max(target.excluded_count, other_target.excluded_count),
        mistakes=tuple(mistakes),
        confusions=tuple(Confusion(*pair, count) for pair, count in pairs.items()),
        unknown_classes=tuple(dict.fromkeys(target.unknown_classes + other_target.unknown_classes)),
        is_restricted=bool(target.shared_with),
        new_classes={
            name: metrics
            for name, metrics in ((target.model.name, new_classes), (other_target.model.name, other_new_classes))
            if metrics
        },
    )
    return record, target.images.indices[mismatch_indices]


def load_thumbnail(target: BenchTarget, index: int) -> Image.Image:
    """The image at `index`, reduced, and without the source file's metadata."""
    image = convert_to_pil_image(target.images.store.get_image(index, target.images.store.max_decode_side))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return image


def encode_thumbnail(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "JPEG", quality=85)
    return stream.getvalue()
