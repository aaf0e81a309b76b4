"""Tests with published weights, which are downloaded from the model hub."""

import tarfile
from dataclasses import replace

import pytest
from support import QUICK_TIMING_OPTIONS, create_context, get_test_data_path, run_cli

import toolkit
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.records.runs import find_run
from toolkit.runtime.locate import open_model
from toolkit.training.options import TrainOptions
from toolkit.training.plan import create_training_plans
from toolkit.tuning.second_teacher import score_crops

pytestmark = pytest.mark.system


@pytest.fixture
def flowers_directory(tmp_path):
    with tarfile.open(get_test_data_path("flowers.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "flowers"


def test_default_photo_training_recalls_rare_classes(flowers_directory):
    for class_directory, image_count in zip(
        sorted(flowers_directory.glob("train/*/")), (120, 60, 30, 15, 10), strict=True
    ):
        for path in sorted(class_directory.iterdir())[image_count:]:
            path.unlink()
    assert "licence apache-2.0" in run_cli("train", "--dataset", flowers_directory, "--epochs", 2, "--limit", 250).err
    record = find_run("mobilenetv4_conv_small-flowers").record
    assert record.sizes == (176, 208, 256)
    assert min(score.top1 for score in record.results) > 0.7
    assert "apache-2.0" in run_cli("export", "--precision", "fp32,int8").out
    result = run_cli("bench", "--limit", 250, "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-").json
    fp32, int8 = result["rows"]
    labels = result["data"][0]["labels"]
    assert int8["top1"] > fp32["top1"] - 0.025
    assert sum(predicted == label == 4 for predicted, label in zip(fp32["predictions"], labels, strict=True)) > 25


def test_second_teacher_is_accepted_with_few_labels(flowers_directory):
    splits = replace(split_dataset(open_dataset(flowers_directory)), limit=100)
    context = create_context()
    events = []
    record = create_training_plans(TrainOptions(epochs=1, sizes=(96,)), splits, context)[0].record
    crops = score_crops(splits, splits, record, context, baseline_accuracy=0.8, seconds=1e6, progress=events.append)
    assert crops, events
    assert crops.logits.shape == (7 * 15, 5)


def test_published_weights_export_with_no_other_option(flowers_directory):
    run_cli("export", "--module", "timm:mobilenetv3_small_100.lamb_in1k", "--pretrained")
    card = open_model("mobilenetv3_small_100.onnx").card
    assert (len(card.classes), card.main_size, card.preparation.crop, card.licence) == (1000, 224, 0.875, "apache-2.0")
    labels = [
        prediction.label
        for prediction in toolkit.Classifier("mobilenetv3_small_100.onnx").predict(flowers_directory / "val/daisy")
    ]
    assert labels.count("daisy") > len(labels) / 2


def test_accurate_preset_trains_from_few_photos(flowers_directory):
    run = toolkit.train(dataset=flowers_directory, preset="accurate", limit=100, input_size=154, device="cpu")
    assert (run.record.network.licence, run.record.recipe.epochs) == ("apache-2.0", 0)
    assert run.record.results[-1].top1 > 0.85
