"""Frames, augmented copies and images of one subject stay in one split, and independent images stay independent."""

import io
import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import create_smooth_image, get_cli_error, get_test_data_path, run_cli

from toolkit.data.dataset import TEST, TRAIN, UNUSED, VALIDATION, Dataset
from toolkit.data.decode import decode_image
from toolkit.data.duplicates import find_duplicates, mark_duplicates_of
from toolkit.data.layouts.name_groups import find_name_groups
from toolkit.data.sources import open_dataset
from toolkit.data.splits import assign_folds, describe_split_error, split_dataset
from toolkit.data.store import ImageStore


def create_dataset(images, labels):
    store = ImageStore.from_array(np.stack(images).transpose(0, 3, 1, 2))
    return Dataset("d", "d", ("a", "b"), store, np.array(labels), np.zeros(len(labels), np.uint8))


def add_noise(pixels, rng, noise_std=2):
    return (pixels + rng.normal(0, noise_std, pixels.shape)).round().clip(0, 255).astype(np.uint8)


def draw_object(background, rng, side):
    image = background.copy()
    left, top = rng.integers(0, background.width - side, 2)
    ImageDraw.Draw(image).ellipse([left, top, left + side, top + side], fill=tuple(rng.integers(0, 256, 3).tolist()))
    return np.asarray(image)


def assert_same_partition(actual, expected):
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


def save_image(path, seed):
    (path := Path("d", path)).parent.mkdir(parents=True, exist_ok=True)
    create_smooth_image(seed, (24, 24)).save(path)


FRAME_GENERATORS = {
    "sensor noise": lambda seed, _, rng: add_noise(np.asarray(create_smooth_image(seed, (32, 32))), rng),
    "strong noise": lambda seed, _, rng: add_noise(np.asarray(create_smooth_image(seed, (32, 32))), rng, 15),
    "flicker": lambda seed, _, rng: add_noise(
        np.asarray(create_smooth_image(seed, (32, 32))) * rng.uniform(0.9, 1), rng
    ),
    "moving object": lambda seed, _, rng: add_noise(draw_object(create_smooth_image(seed, (48, 48)), rng, 6), rng),
    "panning": lambda seed, frame, _: np.asarray(create_smooth_image(seed, (96, 96)))[20:68, frame : frame + 48],
}


@pytest.mark.parametrize("kind", FRAME_GENERATORS)
def test_frames_of_one_camera_stay_in_one_split(kind):
    rng = np.random.default_rng(0)
    sources = np.arange(20).repeat(24)
    frames = [FRAME_GENERATORS[kind](source, index % 24, rng) for index, source in enumerate(sources)]
    dataset = create_dataset(frames, sources % 2)
    assert_same_partition(dataset.merged_groups, sources)
    for assignment in (split_dataset(dataset).assignment, assign_folds(dataset, np.arange(len(sources)), 3)):
        assert set(assignment) == {0, 1, 2}
        assert len(set(zip(sources, assignment, strict=True))) == 20


@pytest.mark.parametrize("duplicate_count", [17, 64, 700])
def test_any_number_of_duplicates_is_one_group(duplicate_count):
    rng = np.random.default_rng(0)
    pixels = np.asarray(create_smooth_image(0, (32, 32)))
    duplicates = [np.rot90(add_noise(pixels, rng), index) for index in range(duplicate_count)]
    others = [np.asarray(create_smooth_image(seed, (32, 32))) for seed in range(1, 100)]
    dataset = create_dataset(duplicates + others, [0] * (duplicate_count + 99))
    assert_same_partition(dataset.duplicate_groups, [0] * duplicate_count + list(range(1, 100)))


def test_duplicates_at_many_sizes_and_qualities_are_one_group():
    fingerprints = []
    for seed in range(6):
        for index in range(30):
            stream = io.BytesIO()
            create_smooth_image(seed).resize((64 + 8 * index, 48 + 6 * index)).save(stream, "JPEG", quality=60 + index)
            fingerprints.append(ImageStore.from_array(decode_image(stream, None)[0][None]).fingerprints)
    assert_same_partition(find_duplicates(np.concatenate(fingerprints)), np.arange(6).repeat(30))


@pytest.mark.parametrize("transpose", Image.Transpose)
def test_mirrored_and_rotated_duplicates_match_stored_fingerprints(transpose):
    originals = create_dataset([np.asarray(create_smooth_image(seed)) for seed in range(100)], [0] * 100)
    duplicates = create_dataset(
        [np.asarray(create_smooth_image(seed).transpose(transpose)) for seed in range(50, 150)], [0] * 100
    )
    is_duplicate = mark_duplicates_of(duplicates.images.fingerprints, originals.images.fingerprints)
    assert is_duplicate.tolist() == [True] * 50 + [False] * 50


@pytest.mark.parametrize(("camera_count", "object_side"), [(1, 4), (1, 16), (2, 8), (5, 8)])
def test_parts_under_fixed_cameras_are_independent(camera_count, object_side):
    rng = np.random.default_rng(0)
    indices = np.arange(200)
    parts = [
        add_noise(draw_object(create_smooth_image(index % camera_count, (64, 64)), rng, object_side), rng)
        for index in indices
    ]
    dataset = create_dataset(parts, indices % 2)
    assert np.bincount(dataset.merged_groups).max() <= 4  # an object can be nearly the color of its background
    assert np.bincount(split_dataset(dataset).assignment).tolist() == pytest.approx([140, 30, 30], abs=3)


def test_no_two_digits_are_grouped():
    assert len(np.unique(open_dataset(get_test_data_path("mnist")).merged_groups)) == 70_000


def find_groups(pattern, splits=(TRAIN,)):
    """Return the name groups of 6 sources of 4 images in each class and split, and each image's true source."""
    rows = list(product(splits, ("cat", "dog"), range(6), range(4)))
    paths = []
    for index, (split, label, local, frame) in enumerate(rows):
        name = pattern.format(split=split, label=label, local=local, source=index // 4, n=frame, index=index)
        paths.append(str(Path("/data/video1", name)))
    return find_name_groups(paths, [row[1] for row in rows], [row[0] for row in rows]), np.arange(len(rows)) // 4


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/clip{source}/frame_{n:04}.jpg",
        "{label}/clip{local}/frame_{n:04}.jpg",
        "{label}/Video_{source}/{n}.jpg",
        "{label}/kitchen walk {source}/frames/frame{n}.jpg",
        "{label}/P{source:03}/{index}.jpg",
        "{label}/patient{source}/study{n}/image1.png",
        "{label}/person{source}_bacteria_{index}.jpeg",
        "{label}/clip{source}_{n}.jpg",
        "{label}/GOPR{source}_frame_{n}.jpg",
        "images/vid-{source}-{n}.jpg",
        "{label}/img{local}_jpg.rf.{index:032x}.jpg",
        "{label}/walk{source}_mp4-{n}_jpg.rf.{index:032x}.jpg",
    ],
)
def test_names_with_a_source_id_are_grouped(pattern):
    assert_same_partition(*find_groups(pattern))


def test_clip_numbers_that_restart_in_each_split_are_different_clips():
    assert_same_partition(*find_groups("{split}/{label}/clip{local}/frame_{n}.jpg", (TRAIN, TEST)))


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/indoor/{index}.jpg",
        "{label}/images/{label}_{index}.JPEG",
        "{label}/batch_{local}/IMG_{index}.jpg",
        "{label}/201{local}/{index}.jpg",
        "{label}/camera{local}/frame_{index}.jpg",
        "{label}/{n}/{index}.jpg",
        "{label}/frame_{index}.jpg",
        "{label}/frames/{label}_frame_{index}.jpg",
        "{label}/cam1_frame_{index}.jpg",
        "{label}/case_{index}.jpg",
        "{label}/staircase{local}_{n}.jpg",
        "{label}/IMG_20200101_{index}.jpg",
    ],
)
def test_names_without_a_source_id_are_not_grouped(pattern):
    assert len(set(find_groups(pattern)[0])) == 48


def test_clip_that_crosses_source_splits_is_excluded_from_training():
    for index in range(48):
        clip = index // 4
        split = "test" if clip >= 10 or index == 0 else "train"
        save_image(f"{split}/{'ab'[clip % 2]}/clip{clip}/frame_{index % 4}.png", index)
    splits = split_dataset(open_dataset("d"))
    assert len(splits.get_indices(TEST)) == 9
    assert [Path(splits.dataset.images.paths[index]).parent.name for index in splits.get_indices(UNUSED)] == [
        "clip0"
    ] * 3
    survey = json.loads(run_cli("data", "d", "--json", "-").out)
    assert survey["groups"] == [{"by": "file and directory names", "groups": 12, "images": 48}]
    assert "Grouped by file and directory names: 48 images in 12 group(s)." in run_cli("data", "d").out


@pytest.mark.parametrize("command", [("train",), ("crossval", "--folds", 2)])
def test_a_class_that_is_one_group_is_refused(command):
    for index in range(40):
        save_image(f"a/clip{index // 4}/{index}.png" if index < 32 else f"b/clip99/{index}.png", index)
    expected = "grouping by file and directory names leaves b with no image to hold out"
    assert expected in get_cli_error(*command, "--dataset", "d", "--arch", "spp", "--device", "cpu")
    assert expected in json.loads(run_cli("data", "d", "--json", "-").out)["split_error"]


def test_mixed_class_groups_put_every_class_in_train_and_test():
    images = [np.asarray(create_smooth_image(seed, (16, 16))) for seed in range(60)]
    for seed in range(30):
        rng = np.random.default_rng(seed)
        labels = rng.choice(4, 60, p=[0.7, 0.1, 0.1, 0.1])
        groups = rng.integers(0, 12, 60)
        dataset = replace(create_dataset(images, labels), classes=tuple("abcd"), groups=groups)
        splits = split_dataset(dataset)
        if min(len(set(groups[labels == label])) for label in range(4)) >= 4:
            assert describe_split_error(splits) is None
            assert set(labels[splits.get_indices(TRAIN)]) == set(labels[splits.get_indices(TEST)]) == {0, 1, 2, 3}
        assert len(set(zip(groups, splits.assignment, strict=True))) == len(set(groups))


def test_no_image_is_held_out_from_a_group_that_a_parent_trained_on():
    indices = np.arange(80)
    dataset = create_dataset([np.asarray(create_smooth_image(seed, (16, 16))) for seed in indices], indices // 4 % 2)
    assignment = np.where(indices % 4 == 0, TEST, TRAIN).astype(np.uint8)
    splits = split_dataset(
        replace(dataset, groups=indices // 4),
        initial_assignment=assignment,
        seen=(indices < 40) & (assignment == TRAIN),
    )
    assert indices[np.isin(splits.assignment, (VALIDATION, TEST))].min() == 40
