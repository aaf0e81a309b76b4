"""Runs, cross-validations, exports and results as commit a67ed26 stored them. Every later release must open them."""

import shutil
from pathlib import Path

import pytest
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, run_cli

import toolkit
from toolkit.records.results import read_result
from toolkit.records.runs import find_run


@pytest.fixture(autouse=True)
def stored_files(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "tests/format2", tmp_path, dirs_exist_ok=True)


def test_exports_give_the_stored_predictions():
    (stored_path,) = Path("trained/timm/results").glob("bench-*.json")
    run_cli(
        "bench", "timm", "--input-size", "32,48", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "current.json"
    )
    run_cli("compare", stored_path, "current.json", "--only", "accuracy")
    stored, current = (read_result(path) for path in (stored_path, Path("current.json")))
    assert [row.predictions for row in current.rows] == [row.predictions for row in stored.rows]
    assert current.data[0].labels == stored.data[0].labels
    assert toolkit.Classifier("trained/timm-tuned/model.fp32.onnx").predict("photos/blue/0.jpg")[0].label == "blue"


def test_timm_run_loads_exports_and_reports():
    assert toolkit.load_model("timm").model.classifier.out_features == 3
    Path("trained/timm/model.fp32.onnx").unlink()
    run_cli("export", "timm", "--precision", "fp32")
    assert toolkit.Classifier("trained/timm/model.fp32.onnx").predict("photos/red/1.jpg")[0].label == "red"
    run_cli("report", "timm", "trained/crossval/finished/result.json")
    page = Path("report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Accuracy and latency", "Tuning", "Cross-validation"))


@pytest.mark.parametrize(("name", "step", "min_top1"), [("unfinished", 14, 0.5), ("unfinished-timm", 4, 1.0)])
def test_unfinished_run_resumes(name, step, min_top1):
    stored_history = find_run(name).read_history()
    assert f"Resuming at step {step} " in run_cli("train", "--resume", name, "--device", "cpu").err
    run = find_run(name)
    assert run.record.state == "finished"
    assert run.read_history()[: len(stored_history)] == stored_history
    assert len(run.read_history()) == run.record.recipe.epochs
    assert max(score.top1 for score in run.record.results) >= min_top1


def test_unfinished_cross_validation_resumes():
    result = run_cli("crossval", "--resume", "unfinished", "--device", "cpu", "--json", "-")
    assert "Resuming at step 5 " in result.err
    stored_folds = read_result(Path("trained/crossval/finished/result.json")).models[0].folds
    folds = result.json["models"][0]["folds"]
    assert folds[0]["correct"] == stored_folds[0].correct
    assert [fold["total"] for fold in folds] == [fold.total for fold in stored_folds]
