"""A second teacher for photos: the accurate preset at a small size, used if it is more accurate than the original.

On its own training images, the original's logits add little to the labels. The second teacher scores random crops with
mixup, which no network has trained on. Every student trains on the same crops, so each crop is scored once.
"""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.splits import Splits
from toolkit.errors import ToolkitError
from toolkit.evaluation.images import ImageSet
from toolkit.evaluation.metrics import compute_accuracy
from toolkit.models.architectures import ACCURATE_BACKBONE
from toolkit.progress import LogMessage, ProgressCallback, ProgressUpdate
from toolkit.records.preprocessing import SQUARE_ASPECT_RATIOS
from toolkit.records.runs import RunRecord
from toolkit.training.accurate import fit_accurate_network
from toolkit.training.augmenter import create_batch
from toolkit.training.devices import autocast, get_compute_dtype
from toolkit.training.image_buffer import ImageBuffer
from toolkit.training.linear_probe import IMAGES_PER_CLASS
from toolkit.training.model_builder import load_network
from toolkit.training.options import ExecutionContext, TrainOptions
from toolkit.training.plan import create_training_plans
from toolkit.training.sampler import Sampler
from toolkit.tuning.forward_cost import measure_forward_seconds

INPUT_SIDE = 112
MAX_FIT_IMAGES = 4000  # or IMAGES_PER_CLASS for each class, if that is more
MIN_EPOCHS = 3  # of crops that the time must allow, since longer training repeats them
# Relative to the recipe for training on labels alone.
EPOCH_MULTIPLIER = 1.4
LR_MULTIPLIER = 3.0
CROP_AREA = 0.4
MAX_MIXUP = 0.5


@dataclass(frozen=True)
class ScoredCrops:
    """The second teacher's logits for the first `epochs` epochs that `record`'s recipe samples, at any input size."""

    record: RunRecord
    logits: Tensor  # [samples, classes], by the sampler's SAMPLE_ID
    epochs: int


def score_crops(
    labelled: Splits,
    splits: Splits,
    student: RunRecord,
    context: ExecutionContext,
    *,
    baseline_accuracy: float,
    seconds: float,
    progress: ProgressCallback,
    arch: str = ACCURATE_BACKBONE,
) -> ScoredCrops | None:
    """Score the crops that `student` samples from `splits`, for as many whole epochs as `seconds` allow.

    Returns None if that is under MIN_EPOCHS, in which case `arch` is not downloaded; if the download fails; or if its
    validation accuracy, after it is fitted to `labelled`, does not exceed `baseline_accuracy`.
    """
    deadline = time.monotonic() + seconds
    max_fit_count = max(MAX_FIT_IMAGES, IMAGES_PER_CLASS * len(student.classes))
    labelled = replace(labelled, limit=min(labelled.limit or max_fit_count, max_fit_count))
    validation = ImageSet.from_split(labelled, VALIDATION)
    image_count = MIN_EPOCHS * len(splits.get_indices(TRAIN)) + len(labelled.get_indices(TRAIN)) + len(validation)
    if image_count * measure_forward_seconds(arch, INPUT_SIDE, context.device) > seconds:
        progress(LogMessage("The budget is too short for a second teacher to score this many images."))
        return None
    options = TrainOptions((arch,), preset="accurate", sizes=(INPUT_SIDE,))
    try:
        (plan,) = create_training_plans(options, labelled, context, progress)
    except ToolkitError as error:
        progress(LogMessage(f"There is no second teacher. {str(error).splitlines()[0]}"))
        return None
    # A crop is the same box at any aspect ratio, so the students' shape does not matter.
    preparation = replace(student.preparation, aspects=SQUARE_ASPECT_RATIOS)
    teacher = replace(plan.record, classes=student.classes, preparation=preparation)
    network = load_network(teacher, context, plan.initial_weights)
    predictions = fit_accurate_network(network, labelled, teacher, context, progress).validation_logits.argmax(axis=1)
    accuracy = compute_accuracy(predictions, validation.labels, balanced=validation.is_unbalanced)
    verdict = "so students learn from both" if accuracy > baseline_accuracy else "so it is not used"
    scores = f"{accuracy:.1%} on validation against the original's {baseline_accuracy:.1%}"
    progress(LogMessage(f"A second teacher scores {scores}, {verdict}."))
    if accuracy <= baseline_accuracy:
        return None
    recipe = replace(
        student.recipe,
        epochs=round(EPOCH_MULTIPLIER * student.recipe.epochs),
        lr=LR_MULTIPLIER * student.recipe.lr,
        crop_area=CROP_AREA,
        max_mixup=MAX_MIXUP,
    )
    record = replace(student, recipe=recipe, preparation=preparation, sizes=(INPUT_SIDE,), main_size=INPUT_SIDE)
    return _score_epochs(network, Sampler(splits, record, context), context.device, deadline, progress)


@torch.no_grad()
def _score_epochs(
    network: nn.Module, sampler: Sampler, device: torch.device, deadline: float, progress: ProgressCallback
) -> ScoredCrops:
    """Stops after the recipe's epochs, or at the epoch boundary nearest to the `time.monotonic` value `deadline`."""
    record, task = sampler.record, "Scoring crops"
    buffer = ImageBuffer(sampler.store, sampler.train_indices, record, sampler.batch_length, device)
    logits: list[Tensor] = []
    for epoch in range(record.recipe.epochs):
        start_time, plan = time.monotonic(), sampler.plan_epoch(epoch)
        for rows, layout in buffer.iterate_batches(plan.table, plan.layouts):
            progress(ProgressUpdate(task, len(logits), sampler.step_count))
            with autocast(device, get_compute_dtype(device, record.recipe.mixed_precision)):
                logits.append(network(*create_batch(buffer, rows, layout, use_mixup=True).groups).float().cpu())
        if time.monotonic() + (time.monotonic() - start_time) / 2 > deadline:
            break
    progress(ProgressUpdate(task, sampler.step_count, sampler.step_count))
    return ScoredCrops(record, torch.cat(logits).to(device), len(logits) // sampler.steps_per_epoch)
