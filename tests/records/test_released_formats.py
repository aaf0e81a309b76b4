"""Runs, exports and results as commits 108f631 (format 3) and 6b97143 (format 4) stored them."""

import json
import shutil
from pathlib import Path

import pytest
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, run_cli

import toolkit
from toolkit.records.extra_outputs import RequiredRecall
from toolkit.records.results import read_result
from toolkit.records.runs import find_run
from toolkit.runtime.model import read_model


@pytest.fixture(autouse=True, params=["format3", "format4"])
def stored_files(tmp_path, request):
    shutil.copytree(REPOSITORY_ROOT / "tests" / request.param, tmp_path, dirs_exist_ok=True)
    shutil.copy(REPOSITORY_ROOT / "tests/format3/pattern.jpg", tmp_path)
    shutil.copytree(REPOSITORY_ROOT / "tests/format2/photos", tmp_path / "photos")


def test_exports_give_the_stored_predictions():
    (stored_path,) = Path("trained/timm/results").glob("bench-*.json")
    run_cli(
        "bench", "timm", "--input-size", "32,48", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "current.json"
    )
    stored, current = (read_result(path) for path in (stored_path, Path("current.json")))
    assert [row.predictions for row in current.rows] == [row.predictions for row in stored.rows]


def test_export_keeps_its_preprocessing_of_a_large_photo():
    (prediction,) = toolkit.Classifier("trained/timm/model.fp32.onnx").predict("pattern.jpg", top=3)
    expected = json.loads(Path("pattern.json").read_bytes())
    assert {entry.label: entry.probability for entry in prediction.top} == pytest.approx(expected, abs=0.01)


def test_run_exports_and_reports():
    Path("trained/timm/model.fp32.onnx").unlink()
    run_cli("export", "timm", "--precision", "fp32")
    assert toolkit.Classifier("trained/timm/model.fp32.onnx").predict("photos/red/1.jpg")[0].label == "red"
    run_cli("report", "timm", "trained/crossval/finished/result.json")
    page = Path("report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Accuracy and latency", "Tuning", "Cross-validation"))


@pytest.mark.parametrize("stored_files", ["format4"], indirect=True)
def test_file_keeps_its_preprocessing_extra_outputs_and_required_recall():
    classifier = toolkit.Classifier("pixels.onnx")
    assert classifier.predict("photos/red/1.jpg")[0].label == "red"
    assert classifier.extra_outputs == ("embedding", "heatmap")
    assert classifier.compute_heatmaps("pattern.jpg")[0].shape == (600, 900)
    assert read_model(Path("pixels.onnx")).card.min_recall == RequiredRecall("red", 0.1)


def test_unfinished_run_resumes():
    assert "Resuming at step " in run_cli("train", "--resume", "unfinished", "--device", "cpu").err
    assert find_run("unfinished").record.state == "finished"
