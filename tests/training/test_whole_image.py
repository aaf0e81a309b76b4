"""New runs resize the uncropped image to the median aspect ratio of their training images."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import (
    QUICK_TIMING_OPTIONS,
    iterate_batches,
    plan_run,
    run_cli,
    write_class_directories,
    write_timm_weights,
)

import toolkit
from toolkit.records.runs import find_run


def get_batch_shapes(record, splits):
    return {tuple(group.shape[2:]) for batch in iterate_batches(record, splits) for group in batch.groups}


@pytest.mark.parametrize(
    ("arch", "size", "expected_shape"),
    [
        ("residual5", 32, (24, 32)),
        ("residual5", (48, 40), (48, 40)),
        ("timm:test_efficientnet", 64, (48, 64)),
        ("timm:test_vit", 160, (112, 160)),  # requires multiples of 16
        ("timm:deit_tiny_patch16_224", 224, (224, 224)),  # has a fixed input size
    ],
)
def test_every_image_is_stretched_to_the_median_aspect_ratio(tmp_path, arch, size, expected_shape):
    write_class_directories(
        tmp_path / "data", {"red": 10, "blue": 10}, ((30, 40), (60, 30), (30, 40), (20, 70), (30, 40))
    )
    record, splits = plan_run(arch, "data", sizes=(size,), random_weights=":" in arch)
    assert record.preparation.crop is None
    assert get_batch_shapes(record, splits) == {expected_shape}
    assert set(splits.dataset.images.group_by_shape(np.arange(20), record.preparation, size)) == {expected_shape}


def test_a_stored_run_with_several_aspect_ratios_keeps_them(tmp_path):
    write_class_directories(tmp_path / "data", {"red": 9, "blue": 9}, ((30, 40), (60, 30)))
    record, splits = plan_run(dataset="data", sizes=(32,))
    record = replace(record, preparation=replace(record.preparation, aspects=(1 / 2, 1.0, 4 / 3)))
    assert get_batch_shapes(record, splits) == {(24, 32), (32, 16)}


@pytest.mark.parametrize(("shape", "expected_shape"), [((150, 200), (144, 192)), ((400, 100), (320, 80))])
def test_elongated_photos_get_a_longer_main_size(tmp_path, shape, expected_shape):
    write_class_directories(tmp_path / "data", {"red": 6, "blue": 6}, (shape,))
    record, _ = plan_run("timm:test_efficientnet", "data", random_weights=True)
    assert record.preparation.get_typical_shape(record.main_size) == expected_shape


@pytest.mark.parametrize("is_portrait", [False, True])
def test_edge_defect_is_detected_in_training_and_inference(tmp_path, is_portrait):
    rng = np.random.default_rng(0)
    for index in range(80):
        image = Image.fromarray(rng.integers(90, 160, (12, 16, 3), np.uint8)).resize((160, 120))
        if index % 2:
            left = int(rng.choice([1, 141]))
            top = int(rng.integers(85))
            ImageDraw.Draw(image).ellipse([left, top, left + 17, top + 35], fill=(220, 20, 20))
        if is_portrait:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        directory = tmp_path / "data" / ("defective" if index % 2 else "good")
        directory.mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{index}.png")
    network_options = "--arch", "timm:test_efficientnet", "--weights", write_timm_weights("test_efficientnet")
    run_cli(
        "train",
        *network_options,
        "--dataset",
        "data",
        "--input-size",
        64,
        "--epochs",
        3,
        "--name",
        "run",
        "--device",
        "cpu",
    )
    assert find_run("run").record.results[0].top1 > 0.9
    run_cli("export", "--precision", "fp32")
    predictions = toolkit.Classifier("run").predict("data/defective")
    assert np.mean([prediction.label == "defective" for prediction in predictions]) > 0.9
    (row,) = run_cli("bench", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-").json["rows"]
    assert (row["height"], row["width"]) == ((64, 48) if is_portrait else (48, 64))


@pytest.mark.parametrize(
    ("shape", "expected_sizes", "expected_epochs"),
    [((150, 150), (96, 112, 160), 19), ((150, 200), (128, 160, 192), 14), ((520, 130), (128, 160, 320), 14)],
)
def test_non_square_photos_are_fine_tuned_at_longer_sizes_for_fewer_epochs(
    tmp_path, shape, expected_sizes, expected_epochs
):
    write_class_directories(tmp_path / "data", {"red": 214, "blue": 214}, (shape,), (".bmp",))
    record, _ = plan_run("timm:test_efficientnet", "data", limit=None, weights=write_timm_weights("test_efficientnet"))
    assert (record.sizes, record.recipe.epochs) == (expected_sizes, expected_epochs)


@pytest.mark.parametrize(
    ("parent_shape", "crop", "expected_sizes"),
    [
        ((150, 150), None, (128, 144, 192)),
        ((150, 200), 0.875, (176, 208, 224)),  # a stored run that was trained on central squares
        ((150, 200), None, (128, 160, 192)),
        ((200, 150), None, (128, 160, 192)),
    ],
)
def test_init_lengthens_the_sizes_of_a_parent_with_less_elongated_inputs(tmp_path, parent_shape, crop, expected_sizes):
    write_class_directories(tmp_path / "old", {"red": 4, "blue": 4}, (parent_shape,))
    write_class_directories(tmp_path / "new", {"red": 6, "blue": 6}, ((150, 200),), seed=100)
    arch = "timm:test_efficientnet"
    parent = toolkit.train(arch, "old", weights=write_timm_weights("test_efficientnet"), epochs=1, device="cpu")
    parent = replace(parent, record=replace(parent.record, preparation=replace(parent.record.preparation, crop=crop)))
    record, _ = plan_run(arch, "new", init=parent)
    assert (record.sizes, record.main_size) == (expected_sizes, expected_sizes[-1])
