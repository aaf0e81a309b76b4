"""A run, its exports and its results as release 0.1.0 stored them. Every later release must open them."""

import shutil

import pytest
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, run_cli

import toolkit
from toolkit.records.results import read_result
from toolkit.records.runs import find_run


@pytest.fixture(autouse=True)
def stored_runs(tmp_path):
    return shutil.copytree(REPOSITORY_ROOT / "tests/format1", tmp_path / "trained")


def test_exports_give_the_stored_predictions(stored_runs):
    (stored_path,) = stored_runs.glob("run/results/bench-*.json")
    run_cli(
        "bench",
        "run",
        "--input-size",
        "28,40",
        "--limit",
        100,
        "--provider",
        "cpu",
        *QUICK_TIMING_OPTIONS,
        "--json",
        "new.json",
    )
    run_cli("compare", stored_path, "new.json", "--only", "accuracy")
    current = read_result(stored_runs.parent / "new.json")
    assert current.rows[0].predictions == read_result(stored_path).rows[0].predictions


def test_run_loads_exports_and_reports(stored_runs):
    assert toolkit.load_model("run").head.output.out_features == 10
    assert len(find_run("run").read_history()) == find_run("run").record.recipe.epochs
    run_cli("export", "run", "--precision", "fp32")
    run_cli("report", "run", stored_runs / "tune.json", stored_runs / "crossval.json")
    page = (stored_runs.parent / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Accuracy and latency", "Tuning", "Cross-validation"))


def test_unfinished_run_resumes():
    assert "Resuming at step" in run_cli("train", "--resume", "unfinished").err
    assert find_run("unfinished").record.state == "finished"
