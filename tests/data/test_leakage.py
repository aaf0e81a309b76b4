"""Held-out scores exclude training images and their near-duplicates in any format, size or quality."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import QUICK_TIMING_OPTIONS, create_smooth_image, get_cli_error, run_cli, write_onnx_file

from toolkit.data.dataset import TEST, TRAIN, VALIDATION
from toolkit.data.decode import decode_image
from toolkit.data.duplicates import find_duplicates
from toolkit.data.provenance import restore_splits
from toolkit.data.sources import open_dataset
from toolkit.data.splits import assign_folds, split_dataset
from toolkit.data.store import ImageStore
from toolkit.records.runs import find_run

TRAIN_COMMAND = ("train", "--arch", "spp", "--epochs", 1, "--input-size", 16, "--device", "cpu")
BENCH_OPTIONS = ("--precision", "fp32", "--provider", "cpu", *QUICK_TIMING_OPTIONS)


def save_scenes(root, seeds, suffix=".png", shape=(96, 128), **options):
    for seed in seeds:
        path = Path(root, "ab"[seed % 2], f"{seed}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        create_smooth_image(seed).resize(shape[::-1]).save(path, **options)
    return root


def get_split_seeds(run, root, *splits):
    recorded = restore_splits(open_dataset(root), find_run(run).record.data)
    return {
        int(Path(recorded.dataset.images.paths[index]).stem)
        for split in splits
        for index in recorded.get_indices(split)
    }


def test_duplicates_stay_in_one_split_and_none_is_dropped():
    save_scenes("d", range(60))
    save_scenes("d", range(60), ".jpg", (48, 64), quality=50)
    dataset = open_dataset(save_scenes("d", range(60), ".webp", (300, 400)))
    seeds = np.array([int(Path(path).stem) for path in dataset.images.paths])
    for assignment in (split_dataset(dataset).assignment, assign_folds(dataset, np.arange(180), 3)):
        assert set(assignment) == {0, 1, 2}
        assert len(set(zip(seeds, assignment, strict=True))) == 60


def test_reencoded_duplicates_are_found_among_similar_images():
    store = open_dataset("sample").images
    duplicates = []
    for pixels in store.array[:200, 0]:
        Image.fromarray(pixels).resize((40, 40), Image.Resampling.BILINEAR).save(stream := io.BytesIO(), "JPEG")
        duplicates.append(decode_image(stream, None)[0])
    groups = find_duplicates(
        np.concatenate([store.fingerprints, ImageStore.from_array(np.stack(duplicates)).fingerprints])
    )
    assert np.array_equal(groups[:200], groups[8000:])
    assert len(np.unique(groups)) == 7999  # the sample contains one duplicate pair


def test_fixed_camera_parts_and_recolored_images_are_not_duplicates():
    parts = np.stack([np.asarray(create_smooth_image(0, (64, 64))).transpose(2, 0, 1)] * 50)
    for index, part in enumerate(parts):
        row, column = np.multiply(divmod(index, 8), 8)
        part[:, row : row + 3, column : column + 3] ^= 128
    recolored = np.stack([parts[0][list(order)] for order in ((1, 2, 0), (2, 0, 1), (0, 2, 1))])
    assert len(np.unique(find_duplicates(ImageStore.from_array(np.concatenate([parts, recolored])).fingerprints))) == 53


def test_source_test_split_is_kept_and_its_duplicates_are_excluded_from_training():
    save_scenes("d/train", range(30))
    save_scenes("d/test", range(24, 40), ".jpg", (60, 80))
    create_smooth_image(0).save("d/train/b/again.jpg")
    stderr = run_cli(*TRAIN_COMMAND, "--dataset", "d").err
    assert "6 training image(s) duplicate held-out images" in stderr
    assert all(phrase in stderr for phrase in ("1 image(s) have conflicting labels", "0.png (a)", "again.jpg (b)"))
    data_record = find_run("spp-d").record.data
    assert (data_record.train + data_record.validation, data_record.test) == (25, 16)
    assert len(split_dataset(open_dataset("d"), validate=False, keep_duplicates=True).get_indices(TRAIN)) == 31


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_no_descendant_holds_out_what_an_ancestor_trained_on(has_fingerprints):
    run_cli(*TRAIN_COMMAND, "--dataset", save_scenes("first", range(60)))
    if not has_fingerprints:  # as in format 1
        run = find_run("spp-first")
        run.save_record(replace(run.record, fingerprints_sha256=None)).fingerprints_path.unlink()
    train_seeds = get_split_seeds("spp-first", "first", TRAIN)
    run_cli(*TRAIN_COMMAND, "--init", "spp-first", "--dataset", save_scenes("second", range(100, 120)))
    shutil.rmtree("first")
    shutil.rmtree("trained/spp-first")
    run_cli(*TRAIN_COMMAND, "--init", "spp-second", "--dataset", save_scenes("third", range(70), ".jpg"))
    held_out_seeds = get_split_seeds("spp-third", "third", VALIDATION, TEST)
    assert len(held_out_seeds) >= 18
    assert held_out_seeds.isdisjoint(train_seeds)


def test_bench_excludes_training_images():
    run_cli(*TRAIN_COMMAND, "--dataset", save_scenes("d", range(80)))
    run_cli("export", "--precision", "fp32", "-o", "shipped/m.onnx")
    run_cli("export", "--precision", "fp32")
    train_seeds = sorted(get_split_seeds("spp-d", "d", TRAIN))
    save_scenes("some", [*train_seeds[:3], *range(200, 210)], ".jpg", (72, 96))
    for model in ("spp-d", "shipped/m.onnx"):
        output = run_cli("bench", model, "--dataset", "some", *BENCH_OPTIONS).out
        assert "(10 images of unsplit data)" in output
        assert "Left out 3 image(s)" in output
    assert "trained on all 56" in get_cli_error(
        "bench", "--dataset", save_scenes("all", train_seeds, ".webp"), *BENCH_OPTIONS
    )
    assert find_run("spp-d").fingerprints_path.read_bytes()[:64] not in Path("shipped/m.onnx").read_bytes()
    find_run("spp-d").fingerprints_path.write_bytes(b"")
    assert "damaged" in get_cli_error("bench", "--dataset", "some", *BENCH_OPTIONS)
    assert "(12 test images)" in run_cli("bench", *BENCH_OPTIONS).out
    shutil.rmtree("trained")
    save_scenes("d", [300])
    assert "too high" in get_cli_error("bench", "shipped/m.onnx", "--dataset", "d", *BENCH_OPTIONS)


@pytest.mark.parametrize(
    ("directories", "expected_description"),
    [
        (["d"], "4 images of unsplit data"),
        (["d/train", "d/val"], "4 images of its validation split"),
        (["d/train", "d/test"], "4 test images"),
    ],
)
def test_bench_describes_the_evaluated_split_for_an_external_model(directories, expected_description):
    for directory in directories:
        save_scenes(directory, range(4))
    write_onnx_file("m.onnx", "g (float[n,3,h,w] x) => (float[n,3] y) { p = GlobalAveragePool(x) y = Flatten(p) }")
    assert (
        f"({expected_description})"
        in run_cli("bench", "m.onnx", "--dataset", "d", "--classes", "a,b,c", *BENCH_OPTIONS).out
    )
