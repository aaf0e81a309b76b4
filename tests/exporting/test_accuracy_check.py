"""The accuracy check of int8 and fp16 files, from a few images to thousands."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import QUICK_TIMING_OPTIONS, run_cli

from toolkit.commands.export_summary import build_export_tables
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.evaluation.retention import PairedPredictions
from toolkit.exporting.accuracy_check import (
    AccuracyCheck,
    ValidationEvidence,
    compute_default_limit,
    compute_logit_distance,
    evaluate_precision,
)
from toolkit.exporting.pipeline import ExportedFile, ExportReport
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner


def create_noisy_runner(model, noise_std):
    class NoisyRunner(Runner):
        def compute_scores(self, images):
            scores = super().compute_scores(images)
            return scores + noise_std * np.random.default_rng(0).normal(size=scores.shape)

    return NoisyRunner(model)


def test_logit_distance_ignores_scale_and_offset():
    logits = np.random.default_rng(0).normal(size=(500, 5))
    assert compute_logit_distance(logits, 0.5 * logits + 3) == pytest.approx(0, abs=1e-9)
    assert compute_logit_distance(logits, 0 * logits) == compute_logit_distance(logits, -logits) == 1


@pytest.mark.parametrize(("noise_std", "verdict"), [(0.02, "passed"), (0.5, "failed")])
def test_distance_decides_on_few_images(runs_directory, noise_std, verdict):
    model = open_model("spp-sample")
    check = AccuracyCheck(model, replace(split_dataset(open_dataset("sample")), limit=10), (28,))
    (result,) = check.evaluate(create_noisy_runner(model, noise_std))
    assert (result.verdict, result.total, result.images) == (verdict, 10, 20)


@pytest.mark.parametrize(
    ("noise_std", "verdict", "image_count"), [(0.0, "passed", 600), (0.44, "failed", 2000), (3.0, "failed", 600)]
)
def test_only_a_borderline_result_runs_the_second_stage(runs_directory, noise_std, verdict, image_count):
    model = open_model("spp-sample")
    (result,) = AccuracyCheck(model, split_dataset(open_dataset("sample")), (28,)).evaluate(
        create_noisy_runner(model, noise_std)
    )
    assert (result.verdict, result.total, result.images) == (verdict, 600, image_count)


def test_lower_keep_passes_a_noisier_model(runs_directory):
    model = open_model("spp-sample")
    splits = replace(split_dataset(open_dataset("sample")), limit=75)
    results = [
        AccuracyCheck(model, splits, (28,), keep).evaluate(create_noisy_runner(model, 0.5))[0] for keep in (0.99, 0.9)
    ]
    assert [(result.keep, result.verdict) for result in results] == [(0.99, "failed"), (0.9, "passed")]


def evaluate_with_errors(image_count, error_count, distance):
    labels = np.arange(image_count) % 10
    candidate = np.where(np.arange(image_count) < error_count, -1, labels)
    # This amplified drop of 11% is consistent with the default limit.
    amplified = np.where(np.arange(image_count) < 0.11 * image_count, -1, labels)
    evidence = ValidationEvidence(*(PairedPredictions(labels, classes, labels) for classes in (candidate, amplified)))
    return evaluate_precision(evidence, 28, 0.99, distance, image_count)


@pytest.mark.parametrize(
    ("image_count", "error_count", "distance", "verdict", "distance_decides"),
    [
        (5000, 5, 0.3, "passed", False),
        (5000, 100, 0.01, "failed", False),
        (400, 8, 0.01, "failed", False),  # inconclusive at 95%, but a standard error past the limit
        (400, 2, 0.05, "passed", True),
        (400, 2, 0.1, "failed", True),
    ],
)
def test_distance_decides_only_inconclusive_tests(image_count, error_count, distance, verdict, distance_decides):
    result = evaluate_with_errors(image_count, error_count, distance)
    assert (result.verdict, result.distance_limit is not None) == (verdict, distance_decides)


def draw_logits(class_count, signal, image_count=400):
    """Return labels, logits of shape [images, 1, classes] with `signal` added to the true class, and unit noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=image_count)
    logits, noise = rng.normal(size=(2, image_count, 1, class_count))
    return labels, logits + signal * np.eye(class_count)[labels, None], noise


def evaluate_logits(reference, candidate, labels):
    evidence = ValidationEvidence.from_logits(
        reference, candidate, labels, lambda logits: logits.argmax(axis=-1), balanced=False
    )
    return evaluate_precision(evidence, 28, 0.99, compute_logit_distance(reference, candidate), len(labels))


@pytest.mark.parametrize(
    ("class_count", "signal", "noise_std", "verdict"),
    [(2, 2.5, 0.24, "passed"), (8, 1.4, 0.08, "passed"), (2, 2.5, 0.7, "failed"), (8, 1.4, 0.3, "failed")],
)
def test_verdict_matches_the_true_drop_above_the_default_limit(class_count, signal, noise_std, verdict):
    labels, logits, noise = draw_logits(class_count, signal, 100_000)
    noisy = logits + noise_std * noise
    retained = np.mean(labels == noisy.argmax(axis=-1).T) / np.mean(labels == logits.argmax(axis=-1).T)
    assert retained > 0.995 if verdict == "passed" else retained < 0.98
    result = evaluate_logits(logits[:400], noisy[:400], labels[:400])
    assert result.distance > compute_default_limit(400, 0.99)
    assert result.verdict == verdict


def test_limit_is_lowered_if_many_images_are_near_a_boundary():
    """The RMS margin comes from the easy images, so a small distance can flip the others."""
    labels, _, noise = draw_logits(2, 0, 100)
    logits = np.eye(2)[labels, None] * np.where(np.arange(100) % 4, 1, 20)[:, None, None]
    result = evaluate_logits(logits, logits + 0.02 * noise, labels)
    assert result.distance_limit < 0.9 * compute_default_limit(100, 0.99)


def test_scaled_logits_pass_with_no_distance():
    labels, logits, _ = draw_logits(8, 1.4, 50)
    result = evaluate_logits(logits, 0.5 * logits, labels)
    assert (result.verdict, result.distance) == ("passed", pytest.approx(0, abs=1e-9))


def test_summary_shows_a_distance_only_where_it_decided():
    results = evaluate_with_errors(5000, 5, 0.3), evaluate_with_errors(400, 2, 0.05)
    _, table = build_export_tables("m", ExportReport((ExportedFile("int8", Path("m.int8.onnx"), 1, results),), {}))
    by_accuracy, by_distance = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert (by_accuracy["change"], by_accuracy["verdict"]) == ("-0.23 to -0.02", "passed")
    assert "%" not in by_accuracy["distance"] + by_accuracy["limit"]
    assert (by_distance["distance"], by_distance["limit"]) == ("5.0%", "9.2%")


def test_grayscale_images_stored_as_rgb_keep_accuracy_in_int8(tmp_path):
    sample = open_dataset("sample")
    for label in (5, 7):
        for index, pixels in enumerate(sample.images.array[sample.labels == label][:320, 0]):
            path = tmp_path / ("few" if index < 20 else "rest") / str(label) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).convert("RGB").save(path)
    run_cli("train", "--arch", "residual5", "--dataset", "few", "--epochs", 30, "--input-size", 28, "--device", "cpu")
    assert "safer" not in run_cli("export", "--precision", "fp32,int8").out
    fp32, int8 = run_cli("bench", "--dataset", "rest", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-").json[
        "rows"
    ]
    assert int8["top1"] >= fp32["top1"] - 0.01 > 0.7
