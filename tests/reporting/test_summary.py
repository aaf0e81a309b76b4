"""The summary and the score tables, on the stored run of tests/format2."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, run_cli

from toolkit.records.results import read_latest_result
from toolkit.records.runs import AccuracyResult, find_run
from toolkit.records.serving import ServingLatency
from toolkit.reporting.bench_tables import build_recall_table
from toolkit.reporting.runs import build_test_score_table
from toolkit.reporting.summary import build_summaries

THRESHOLD_TITLE_PATTERN = r"timm (\w+) cpu (\d+): answering"


@pytest.fixture
def run(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "tests/format2", tmp_path, dirs_exist_ok=True)
    return find_run("timm")


def test_summary_states_count_and_interval_without_a_recommendation(run):
    bench = read_latest_result(run, "bench")
    tune = read_latest_result(run, "tune")
    tune = replace(tune, met_target=True, test=replace(tune.test, measure="accuracy", candidate=1.0, total=74))
    (tune_summary,) = build_summaries([run], [tune])
    (bench_summary,) = build_summaries([run], [bench])
    (training_summary,) = build_summaries([run], [])
    assert tune_summary.properties["test accuracy"].startswith("100.0% (95% CI 95.1-100.0) on 74 test images")
    for summary in (tune_summary, bench_summary, training_summary):
        assert "Ship" not in summary.title
        assert re.search(r"% \(95% CI [\d.]+-[\d.]+\) on \d+ test images", " ".join(summary.properties.values()))


def test_tuned_balanced_accuracy_has_its_interval(run):
    tune = read_latest_result(run, "tune")
    test = replace(tune.test, measure="balanced accuracy", candidate=0.9, total=74)
    (summary,) = build_summaries([run], [replace(tune, test=test, test_balanced_interval=(0.7, 0.97))])
    assert summary.properties["test balanced accuracy"].startswith("90.0% (95% CI 70.0-97.0) on 74 test images")


@pytest.mark.parametrize(("balanced", "is_overstated"), [(0.6, True), (0.8, False), (0.9, False)])
def test_top1_is_reported_as_inflated_only_when_it_is_higher(run, balanced, is_overstated):
    bench = read_latest_result(run, "bench")
    bench = replace(bench, rows=tuple(replace(row, top1=0.8, balanced_accuracy=balanced) for row in bench.rows))
    scored_run = replace(run, record=replace(run.record, results=(AccuracyResult(32, 80, 100, balanced),)))
    (summary,) = build_summaries([], [bench])
    assert "95% CI" in summary.properties["balanced accuracy"]
    for notes in (
        build_test_score_table(scored_run).notes,
        build_recall_table(bench, bench.data[0]).notes,
        summary.warnings,
    ):
        (note,) = (note for note in notes if "unbalanced" in note)
        assert ("inflated" in note) == is_overstated


def test_threshold_tables_are_for_the_main_size(run):
    main_size = str(run.record.main_size)
    bench = ("bench", "timm", "--provider", "cpu", "--detail", *QUICK_TIMING_OPTIONS, "--input-size")
    run_cli("report", "timm")  # its stored result has no main_size
    assert {size for _, size in re.findall(THRESHOLD_TITLE_PATTERN, Path("report.html").read_text("utf-8"))} == {
        main_size
    }
    output = run_cli(*bench, f"96,{main_size}").out
    assert re.findall(THRESHOLD_TITLE_PATTERN, output) == [("fp32", main_size), ("int8", main_size)]
    assert "predict uses size" not in output
    assert f"predict uses size {main_size}" in run_cli(*bench, 96, "--precision", "fp32").out


def test_summary_has_the_time_from_image_to_class_and_says_when_decoding_dominates(run):
    options = "--input-size", "32,48", "--batch-size", "1,2", "--precision", "fp32", "--provider", "cpu"
    assert "image_to_class_ms" in run_cli("bench", "timm", *options, *QUICK_TIMING_OPTIONS, "--csv", "-").out
    bench = read_latest_result(run, "bench")
    (row,) = (row for row in bench.rows if row.serving)
    assert (row.size, row.batch_size) == (row.main_size, 1)
    for preprocessing_ms, is_dominant in ((6.0, True), (1.0, False)):
        serving = ServingLatency(7.0, 7.0 - preprocessing_ms, preprocessing_ms, (375, 500))
        (summary,) = build_summaries([run], [replace(bench, rows=(replace(row, serving=serving),))])
        assert summary.properties["image to class"] == "7.00 ms from 375x500"
        assert any("Decoding and resizing are most of it" in warning for warning in summary.warnings) == is_dominant
