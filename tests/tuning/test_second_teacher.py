from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import (
    create_color_image,
    create_context,
    iterate_batches,
    run_cli,
    write_class_directories,
    write_onnx_file,
    write_timm_weights,
)
from torch import nn

import toolkit
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.records.runs import find_run
from toolkit.training.options import TrainOptions
from toolkit.training.plan import create_training_plans
from toolkit.tuning.objective import Objective
from toolkit.tuning.second_teacher import score_crops

STUDENT = "timm:mobilenetv4_conv_small_050.e3000_r224_in1k"
TEACHER = "timm:test_resnet.r160_in1k"
CLASS_COUNTS = {"red": 40, "green": 40, "blue": 40}


@pytest.fixture
def color_data(tmp_path):
    """A student's record, and photos whose class is their color."""
    splits = split_dataset(open_dataset(write_class_directories(tmp_path / "d", CLASS_COUNTS)))
    options = TrainOptions((STUDENT,), sizes=(64,), random_weights=True, epochs=3, flip=True)
    return create_training_plans(options, splits, create_context())[0].record, splits


@pytest.fixture
def cache_weights(tmp_path, monkeypatch):
    """A function that puts substitute weights for an architecture into a private hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def write_weights(arch):
        name = arch.removeprefix("timm:")
        repository = tmp_path / "hub" / f"models--timm--{name}"
        revision = "0" * 40
        for directory in ("refs", f"snapshots/{revision}"):
            (repository / directory).mkdir(parents=True)
        (repository / "refs/main").write_text(revision, encoding="utf-8")
        write_timm_weights(name, repository / "snapshots" / revision / "model.safetensors")

    return write_weights


def run_scoring(color_data, baseline_accuracy=0.5, seconds=1e6):
    record, splits = color_data
    notes = []
    crops = score_crops(
        splits,
        splits,
        record,
        create_context(),
        baseline_accuracy=baseline_accuracy,
        seconds=seconds,
        progress=notes.append,
        arch=TEACHER,
    )
    return crops, " ".join(getattr(note, "text", "") for note in notes)


def test_a_student_of_another_size_trains_on_the_scored_crops(color_data, cache_weights):
    cache_weights(TEACHER)
    record, splits = color_data
    crops, _ = run_scoring(color_data)
    assert crops.epochs == crops.record.recipe.epochs
    for epoch in (0, crops.epochs - 1):
        teacher_batches = iterate_batches(crops.record, splits, epoch)
        student_batches = iterate_batches(
            replace(record, recipe=crops.record.recipe), splits, epoch + crops.epochs, crops.epochs
        )
        for teacher_batch, batch in zip(teacher_batches, student_batches, strict=True):
            assert torch.equal(batch.sample_ids, teacher_batch.sample_ids)
            assert 0 < batch.mixup.count_nonzero() < len(batch.mixup)
            resized = nn.functional.interpolate(teacher_batch.groups[0], (64, 64), mode="bilinear", antialias=True)
            assert (resized - batch.groups[0]).abs().mean() < 0.02
            is_pure = batch.mixup == 0
            assert crops.logits[batch.sample_ids].argmax(dim=1)[is_pure].tolist() == batch.labels[is_pure].tolist()


def test_second_teacher_is_skipped_unless_more_accurate(color_data, cache_weights):
    cache_weights(TEACHER)
    crops, notes = run_scoring(color_data, baseline_accuracy=1.0)
    assert crops is None
    assert "not used" in notes


def test_second_teacher_is_not_downloaded_without_time(color_data):
    crops, notes = run_scoring(color_data, seconds=0)
    assert crops is None
    assert notes == "The budget is too short for a second teacher to score this many images."


def test_second_teacher_is_skipped_offline(color_data):
    crops, notes = run_scoring(color_data)
    assert crops is None
    assert "Could not download" in notes


@pytest.fixture
def tune_poor_original(tmp_path, cache_weights):
    """A function from the input sizes to the result."""
    cache_weights(STUDENT)
    cache_weights(TEACHER)
    biased_against_blue = """g (float[n,3,512,512] x) => (float[n,3] y) <float[3] b = {0, 0, -0.6}>
        { e = Erf(x) f = Erf(e) p = GlobalAveragePool(f) q = Flatten(p) y = Add(q, b) }"""
    write_class_directories(tmp_path / "d", CLASS_COUNTS)
    options = "--dataset", "d", "--classes", "red,green,blue", "--students", STUDENT
    quick = "--provider", "cpu", "--threads", 1, "--json", "-"
    return lambda sizes: (
        run_cli("tune", write_onnx_file("m.onnx", biased_against_blue), *options, *quick, "--input-size", sizes).json
    )


def test_weights_rejected_at_one_size_are_accepted_at_a_larger_size(
    tune_poor_original, use_short_search, use_fake_latencies, monkeypatch
):
    """The sizes are close, because the student's random features do not transfer to larger feature maps."""

    def get_rejection_reason(objective, candidate, real=Objective.get_rejection_reason):
        return "too small" if candidate.size == 30 else real(objective, candidate)

    monkeypatch.setattr(Objective, "get_rejection_reason", get_rejection_reason)
    use_fake_latencies(lambda candidate, _: 10 if candidate.network.name == "original" else candidate.size / 100)
    use_short_search(second_teacher_arch=TEACHER, max_probe_gap_to_faster=1)
    result = tune_poor_original("30,32")
    statuses = {student["size"]: student["fate"] for student in result["students"]}
    assert "too small" in statuses[30]
    assert "trained at another size" in statuses[32]
    record = find_run(result["run"]).record
    assert (record.sizes, record.main_size, result["chosen"]["height"]) == ((30,), 32, 32)


def test_accepted_weights_are_evaluated_at_smaller_sizes(tune_poor_original, use_short_search, use_fake_latencies):
    use_fake_latencies(lambda candidate, _: 10 if candidate.network.name == "original" else candidate.size / 100)
    use_short_search(second_teacher_arch=TEACHER, max_probe_gap_to_faster=1)
    result = tune_poor_original("30,32,34")
    assert result["students"][0]["fate"] == "accepted with the weights trained at another size"
    assert (find_run(result["run"]).record.sizes, result["chosen"]["height"]) == ((32,), 30)


def test_a_student_of_both_teachers_outperforms_a_poor_original_and_is_stored_as_a_run(
    tune_poor_original, use_short_search
):
    use_short_search(second_teacher_arch=TEACHER)
    result = tune_poor_original(32)
    assert result["chosen"]["test"] > result["baseline"]["test"] + 0.2
    run = find_run(result["run"])
    assert (run.record.network.hidden_layer, run.record.preparation.crop) == (False, None)
    Path(result["chosen"]["model"]).unlink()
    run_cli("export", run.name, "--precision", "fp32")
    assert toolkit.Classifier(result["chosen"]["model"]).predict(create_color_image((40, 40, 220)))[0].label == "blue"
