"""`train --init` holds out what the parent and its ancestors held out, and divides only the new images."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import create_smooth_image, get_cli_error, run_cli

from toolkit.data.dataset import TEST, TRAIN, UNUSED, VALIDATION
from toolkit.data.leakage import HELD_OUT_FILE_NAME
from toolkit.data.provenance import restore_splits
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.records.runs import find_run


def save_images(directory, seeds, name="{}.png", shape=(48, 64)):
    """Write one image for each of `seeds`. The digits at the end of a file's stem are its seed."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        create_smooth_image(seed, (48, 64)).resize(shape[::-1]).save(Path(directory, name.format(seed)))


def train(name, root, parent=None):
    """Train a run, and return each seed's split and the messages."""
    network = ("--init", parent) if parent else ("--arch", "spp")
    options = "--name", name, "--dataset", root, "--epochs", 1, "--input-size", 16, "--device", "cpu"
    messages = run_cli("train", *network, *options).err
    splits = restore_splits(open_dataset(root), find_run(name).record.data)
    seeds = [int(Path(path).stem.lstrip("x")) for path in splits.dataset.images.paths]
    return dict(zip(seeds, splits.assignment.tolist(), strict=True)), messages


def count_splits(split_by_seed, seeds):
    counts = Counter(split_by_seed[seed] for seed in seeds)
    return [counts[split] for split in (TRAIN, VALIDATION, TEST)]


@pytest.fixture
def parent_splits():
    save_images("d/b", range(40))
    save_images("d/c", range(100, 140))
    return train("v1", "d")[0]


def forget_held_out_images(name):
    """Make the run like one of format 3."""
    run = find_run(name)
    run.save_record(replace(run.record, data=replace(run.record.data, held_out_sha256=None)))
    (run.directory / HELD_OUT_FILE_NAME).unlink()


def test_old_images_keep_their_splits_and_new_ones_get_the_usual_shares(parent_splits):
    save_images("d/b", range(40, 60))
    save_images("d/a", range(200, 240))
    splits, messages = train("v2", "d", "v1")
    assert splits.items() >= parent_splits.items()
    assert (count_splits(splits, range(40, 60)), count_splits(splits, range(200, 240))) == ([14, 3, 3], [28, 6, 6])
    assert "24 image(s) that the parent run or an ancestor held out stay held out" in messages


def test_splits_survive_renaming_reencoding_and_a_generation_without_the_images(parent_splits):
    shutil.rmtree("d")
    save_images("e/b", range(300, 320))
    save_images("e/c", range(400, 420))
    second_splits, _ = train("v2", "e", "v1")
    shutil.rmtree("e")
    shutil.rmtree("trained/v1")
    save_images("f/b", [*range(40), *range(300, 320)], "x{}.jpg", (72, 96))
    save_images("f/renamed", [*range(100, 140), *range(400, 420)], "x{}.webp")
    assert train("v3", "f", "v2")[0] == parent_splits | second_splits


def test_a_few_new_images_of_known_classes_are_trained_on(parent_splits):
    save_images("d/b", [50])
    save_images("d/c", [150])
    assert train("v2", "d", "v1")[0] == parent_splits | {50: TRAIN, 150: TRAIN}


def test_the_data_s_own_test_split_takes_precedence(parent_splits):
    shutil.copytree("d", "e/train")
    save_images("e/test/b", range(50, 55))
    save_images("e/test/c", range(150, 155))
    splits, messages = train("v2", "e", "v1")
    assert {seed for seed, split in splits.items() if split == TEST} == {*range(50, 55), *range(150, 155)}
    assert all(splits[seed] == VALIDATION for seed, split in parent_splits.items() if split == VALIDATION)
    assert "that were held out before are trained on" in messages


def test_an_older_parent_s_held_out_images_come_from_its_data(parent_splits):
    forget_held_out_images("v1")
    shutil.copytree("d", "e")
    save_images("e/a", range(200, 240))
    assert train("v2", "e", "v1")[0].items() >= parent_splits.items()
    shutil.rmtree("d")
    splits, messages = train("v3", "e", "v1")
    assert "does not list its held-out images" in messages
    assert all((splits[seed] == TRAIN) == (split == TRAIN) for seed, split in parent_splits.items())
    assert count_splits(splits, range(200, 240)) == [28, 6, 6]


def test_a_damaged_list_of_held_out_images_is_an_error(parent_splits):
    Path("trained/v1", HELD_OUT_FILE_NAME).write_bytes(b"")
    assert "held-out images. Restore it" in get_cli_error("train", "--init", "v1", "--dataset", "d")


def test_a_group_follows_its_held_out_image_unless_it_was_trained_on():
    save_images("d/a", range(20))
    save_images("d/b", range(100, 120))
    groups = np.arange(40)
    groups[[1, 3]] = 0, 2
    dataset = replace(open_dataset("d"), groups=groups)
    inherited = np.full(40, TRAIN)
    inherited[[0, 2]] = TEST
    assignment = split_dataset(dataset, seen=np.arange(40) == 3, inherited=inherited).assignment
    assert assignment[:4].tolist() == [TEST, TEST, UNUSED, TRAIN]
