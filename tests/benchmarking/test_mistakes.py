"""Misclassified images, per-class scores, and probability calibration."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import QUICK_TIMING_OPTIONS, get_cli_error, run_cli, write_class_directories

import toolkit
from toolkit.data.sources import open_dataset
from toolkit.records.runs import find_run


def test_mistakes_match_predict_and_are_sorted_by_confidence(runs_directory):
    result = run_cli("mistakes", "spp-sample", "--input-size", 40, "--precision", "int8", "--json", "-").json
    sample = open_dataset("sample")
    test_indices = np.flatnonzero(sample.source_splits)
    classifier = toolkit.Classifier("spp-sample", precision="int8", input_size=40)
    predictions = classifier.predict([sample.images.get_image(index, None)[0] for index in test_indices])
    expected_mistakes = {
        f"test image {number}": (
            sample.classes[label],
            prediction.label,
            pytest.approx(prediction.probability, abs=1e-5),
        )
        for number, (label, prediction) in enumerate(zip(sample.labels[test_indices], predictions, strict=True))
        if prediction.index != label
    }
    assert {
        item["path"]: (item["truth"], item["label"], item["probability"]) for item in result["mistakes"]
    } == expected_mistakes
    probabilities = [item["probability"] for item in result["mistakes"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(pair["images"] for pair in result["confusions"]) == len(expected_mistakes) > 0
    assert "Most confused" in run_cli("mistakes", "trained/spp-sample/model.fp32.onnx").out


def test_against_lists_only_disagreements(runs_directory):
    spp_paths, residual_paths = (
        {item.path for item in toolkit.mistakes(name)} for name in ("spp-sample", "residual5-sample")
    )
    disagreements = toolkit.mistakes("spp-sample", against="residual5-sample")
    assert spp_paths ^ residual_paths <= {item.path for item in disagreements} <= spp_paths | residual_paths
    assert all(item.label != item.other_label for item in disagreements)
    assert len(toolkit.mistakes("spp-sample", against="int8")) < len(disagreements)
    assert "on 0 of" in run_cli("mistakes", "spp-sample", "--against", "spp-sample").out


def test_csv_has_valid_paths_and_escaped_class_names(photo_directory, tmp_path):
    write_class_directories(tmp_path / "new", {"[red]": 3, "=1+1": 3}, seed=500)  # each class has the other's color
    run_cli("mistakes", "--dataset", "new", "--csv", "m.csv")
    rows = list(csv.DictReader(Path("m.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (len(rows), {row["truth"] for row in rows}) == (6, {"[red]", "'=1+1"})
    assert all(Path(row["path"]).is_file() for row in rows)


def test_split_selects_the_images_and_appears_in_the_title(runs_directory):
    expected_counts = {"validation": 600, "train": 5400, "all": 8000}
    assert {split: toolkit.mistakes("spp-sample", split=split).images for split in expected_counts} == expected_counts
    assert "600 validation images" in run_cli("bench", "spp-sample", "--split", "validation", *QUICK_TIMING_OPTIONS).out


def test_per_class_scores_and_probability_thresholds(runs_directory):
    result = json.loads(Path("bench.json").read_bytes())
    row = result["rows"][0]
    labels = np.array(result["data"][0]["labels"])
    is_predicted = np.array(row["predictions"]) == 6
    is_labelled = labels == 6
    precision = is_labelled[is_predicted].mean()
    recall = is_predicted[is_labelled].mean()
    expected = {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall)}
    assert row["per_class"][6] == pytest.approx({"label": "Shirt", "images": 200, **expected})
    assert row["macro_f1"] == pytest.approx(np.mean([item["f1"] for item in row["per_class"]]))
    assert (row["macro_recall"], row["top5"]) == (pytest.approx(row["top1"]), None)
    sample = open_dataset("sample")
    threshold = row["thresholds"][2]
    images = [sample.images.get_image(index, None)[0] for index in np.flatnonzero(sample.source_splits)]
    predictions = toolkit.Classifier(row["model"]).predict(images, min_probability=threshold["min_probability"])
    assert np.mean([prediction.label != "unsure" for prediction in predictions]) == pytest.approx(
        threshold["answered"], abs=1e-3
    )
    assert threshold["accuracy"] > row["top1"]
    assert "accuracy of those" in run_cli("bench", "spp-sample", "--detail", "--limit", 50, *QUICK_TIMING_OPTIONS).out


def test_predict_prints_unsure_below_min_probability(photo_directory):
    assert "unsure ([red]" in run_cli("predict", photo_directory / "[red]/0.JPG", "--min-probability", "100%").out


def test_trained_models_are_calibrated(runs_directory):
    rows = [row for row in json.loads(Path("bench.json").read_bytes())["rows"] if row["size"] == 28]
    assert max(row["calibration_error"] for row in rows) < 0.06
    assert find_run("spp-sample").record.temperature > 0


def test_compare_across(runs_directory):
    output = run_cli("compare", "bench.json", "--across", "model", "--only", "latency", "--max-slowdown", "9999%").out
    assert output.count("against residual5-sample") == 6
    changes = toolkit.compare("bench.json", across="precision", only="accuracy")
    assert {(change.old.precision, change.new.precision) for change in changes} == {("fp32", "int8")}
    assert [change.accuracy for change in changes] == pytest.approx(
        [change.new.top1 - change.old.top1 for change in changes]
    )
    assert "differ in provider" in get_cli_error("compare", "bench.json", "--across", "provider")


def test_report_starts_with_the_summary_and_has_thumbnails_only_on_request(runs_directory):
    default_page = toolkit.report("spp-sample").path.read_text(encoding="utf-8")
    assert default_page.index("<h3>spp-sample/model.") < default_page.index("<img")
    assert ("Reliability" in default_page, "image/jpeg" in default_page) == (True, False)
    run_cli("report", "spp-sample", "--images")
    assert Path("report.html").read_text(encoding="utf-8").count("data:image/jpeg") == 2 * 24  # with heat maps
