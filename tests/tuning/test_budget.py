"""What a short budget omits. Fake latencies set the estimates, so nothing depends on this machine's speed."""

from dataclasses import replace

from support import run_cli

from toolkit.data.dataset import TRAIN
from toolkit.progress import ignore_progress
from toolkit.records.runs import find_run
from toolkit.tuning.config import DEFAULT_CONFIG
from toolkit.tuning.options import TuneOptions
from toolkit.tuning.original_variants import VariantSearch
from toolkit.tuning.tuner import Tuner

TUNE = ("--provider", "cpu", "--threads", 1, "--json", "-")


def test_a_slow_original_is_not_converted_or_resized_without_time(runs_directory, use_fake_latencies):
    use_fake_latencies(lambda candidate, _: 1e5)
    outcome = run_cli("tune", "spp-sample", "--keep-accuracy", "90%", "--minutes", 1, *TUNE)
    baseline = outcome.json["baseline"]
    assert {(c["precision"], c["size"]) for c in outcome.json["candidates"]} == {("fp32", baseline["size"])}
    for message in (
        "Scoring the original alone takes",
        "No time is left to convert",
        "No time is left for students",
    ):
        assert message in outcome.err


def test_without_time_at_the_main_size_the_original_is_converted_at_a_smaller_one(
    runs_directory, tmp_path, use_fake_latencies
):
    use_fake_latencies(lambda candidate, _: candidate.size)
    options = TuneOptions(keep=0.5, threads=(1,), sizes=(20,))
    pool = Tuner(find_run("residual5-sample"), options, DEFAULT_CONFIG, tmp_path, ignore_progress).pool
    max_seconds = 0.9 * pool.estimate_seconds(DEFAULT_CONFIG.conversion_image_count + pool.assessment_image_count)
    VariantSearch(pool, None, tmp_path, lambda seconds: seconds < max_seconds).add_candidates()
    (int8,) = (candidate for candidate in pool.candidates if candidate.model.precision == "int8")
    assert (pool.baseline.size, int8.size, [gate.size for gate in int8.model.card.gates]) == (28, 20, [20])


def test_a_student_without_time_to_train_is_not_downloaded(photo_directory, use_short_search):
    """The tests run offline, so an attempt would be reported as a failed download."""
    use_short_search(min_planned_epochs=10**9)
    students = run_cli("tune", "[b]p", "--input-size", 48, "--students", "timm:test_resnet", *TUNE).json["students"]
    assert [(student["network"], student["skip_reason"]) for student in students] == [("test_resnet", "no time left")]


def test_students_train_on_a_sample_if_the_original_cannot_score_every_image(runs_directory, tmp_path):
    config = replace(DEFAULT_CONFIG, scoring_fraction=0, min_scored_images=50)
    tuner = Tuner(find_run("spp-sample"), TuneOptions(threads=(1,)), config, tmp_path, ignore_progress)
    distiller = tuner.create_trial_runner().distiller
    indices = distiller.splits.get_indices(TRAIN)
    assert len(indices) == 50
    assert len(set(distiller.splits.labels[indices])) == 10
    assert distiller.logits.any(dim=1).nonzero().ravel().tolist() == indices.tolist()
