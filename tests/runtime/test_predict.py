import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import QUICK_TIMING_OPTIONS, create_color_image, get_cli_error, run_cli, write_class_directories

import toolkit
from toolkit.data.dataset import TEST
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset

MODEL_PATH = "trained/[b]p/model.fp32.onnx"


@pytest.mark.parametrize("size", ["48", "300", "native", "20x50"])
def test_predicting_the_test_images_reproduces_bench(photo_directory, size):
    splits = split_dataset(open_dataset(photo_directory))
    paths = [splits.dataset.images.paths[index] for index in splits.get_indices(TEST)]
    (row,) = toolkit.benchmark("[b]p", [size], precisions=["fp32"], providers=["cpu"], seconds=0.01)
    shutil.copy(MODEL_PATH, "copy.onnx")
    shutil.rmtree("trained")
    predictions = run_cli("predict", *paths, "--model", "copy.onnx", "--input-size", size, "--json", "-").json[
        "predictions"
    ]
    assert [item["index"] for item in predictions] == list(row.predictions)
    assert sum(item["label"] == Path(item["path"]).parent.name for item in predictions) == row.correct


def test_bench_and_predict_use_identical_input_pixels(photo_directory, monkeypatch):
    from toolkit.runtime.runner import Runner

    recorded_images = []
    compute_real_outputs = Runner.compute_outputs

    def record_images(self, images):
        recorded_images.extend(image.tobytes() for image in images)
        return compute_real_outputs(self, images)

    monkeypatch.setattr(Runner, Runner.compute_outputs.__name__, record_images)
    toolkit.benchmark("[b]p", precisions=["fp32"], providers=["cpu"], seconds=0.01)
    bench_images = set(recorded_images)
    recorded_images.clear()
    toolkit.Classifier(MODEL_PATH).predict(photo_directory)
    assert len(bench_images) == 12
    assert bench_images < set(recorded_images)


def test_files_pil_images_and_arrays_agree(photo_directory):
    path = photo_directory / "[red]/1.png"
    classifier = toolkit.Classifier(MODEL_PATH)
    with Image.open(path) as image:
        predictions = classifier.predict([path, str(path), image, image.copy(), np.asarray(image)], top=5)
        predictions += classifier.predict(np.stack([image, image]), top=5) + classifier.predict(iter([path]), top=5)
    assert [item.label for item in predictions] == ["[red]"] * 8
    assert [item.probability for item in predictions] == pytest.approx([predictions[0].probability] * 8)
    assert sum(entry.probability for entry in predictions[0].top) == pytest.approx(1)
    assert classifier.predict([]) == []


@pytest.mark.parametrize("mode", ["pinned", "binding"])
def test_every_mode_matches_plain_mode(photo_directory, mode):
    plain, other = (toolkit.Classifier(MODEL_PATH, mode=name).predict(photo_directory) for name in ("plain", mode))
    assert [item.probability for item in other] == pytest.approx([item.probability for item in plain], abs=1e-3)


def test_labels_and_paths_are_escaped_in_csv_and_terminal(photo_directory):
    run_cli("predict", photo_directory / "=1+1", "--csv", "out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as stream:
        assert {row["label"] for row in csv.DictReader(stream)} == {"'=1+1"}
    create_color_image((40, 200, 60)).save("\x1b[2J.png")
    assert run_cli("predict", "\x1b[2J.png").out.startswith("\\x1b[2J.png  [red]")


def test_unreadable_images_and_invalid_options_are_rejected(photo_directory):
    for name in ("a.jpg", "b.heic"):
        (photo_directory / name).write_bytes(b"nothing")
    message = run_cli("predict", photo_directory, status=2).err
    assert "a.jpg" in message
    assert "b.heic" in message
    assert "smallest" in get_cli_error("predict", photo_directory, "--input-size", 4)
    assert "records how" in get_cli_error("predict", photo_directory, "--normalize", "imagenet")
    with pytest.raises(toolkit.ToolkitError, match="smallest"):
        toolkit.Classifier(MODEL_PATH, input_size="native").predict(create_color_image((1, 2, 3), (4, 4)))


def test_predict_needs_exactly_one_run(runs_directory):
    assert "Name one" in get_cli_error("predict", ".")


def test_unbalanced_data_shows_recall_beside_the_largest_class(photo_workflow):
    assert "balanced" in photo_workflow[1].out
    for expected in ("always largest class", "balanced accuracy", "[red]", "<b>x é猫$a$", "[b]p on photos"):
        assert expected in photo_workflow[3].out
    assert json.loads((photo_workflow[0] / "bench.json").read_bytes())["rows"][0]["balanced_accuracy"] > 0.9


def test_bench_with_moved_changed_and_other_datasets(photo_directory, tmp_path):
    arguments = "bench", "--precision", "fp32", *QUICK_TIMING_OPTIONS, "--json", "-"
    photo_directory.rename("moved")
    assert "has moved" in get_cli_error(*arguments)
    assert run_cli(*arguments, "--dataset", "moved").json["rows"][0]["total"] == 12
    (tmp_path / "moved").rename(photo_directory)
    create_color_image((9, 9, 9)).save(photo_directory / "[red]/new.png")
    assert "has changed" in get_cli_error(*arguments)
    assert run_cli(*arguments, "--dataset", photo_directory).json["data"][0]["left_out"] == 58
    other = write_class_directories(tmp_path / "other", {"=1+1": 3, "[red]": 2}, seed=900)
    assert run_cli(*arguments, "--dataset", other).json["rows"][0]["correct"] == 5
