import hashlib
import os
import shutil
import unicodedata
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
import torchvision
from support import create_color_image, write_class_directories

from toolkit import ToolkitError
from toolkit.data.dataset import TEST, TRAIN, VALIDATION, Dataset
from toolkit.data.sources import SAMPLE_DIRECTORY, open_dataset
from toolkit.data.splits import assign_folds, split_dataset
from toolkit.data.store import ImageStore


def create_dataset(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 1, 4, 4), np.uint8)
    names = tuple(map(str, range(len(class_sizes))))
    return Dataset("x", "x", names, ImageStore.from_array(images), labels, np.zeros(len(labels), np.uint8))


def count_per_class(splits, split):
    return np.bincount(splits.labels[splits.get_indices(split)], minlength=len(splits.dataset.classes)).tolist()


def test_sample_split_sizes_and_license():
    splits = split_dataset(open_dataset("sample"))
    assert [count_per_class(splits, split) for split in (TRAIN, VALIDATION, TEST)] == [
        [540] * 10,
        [60] * 10,
        [200] * 10,
    ]
    assert count_per_class(replace(splits, limit=30), TEST) == [3] * 10
    assert "Zalando" in (SAMPLE_DIRECTORY / "LICENSE").read_text(encoding="utf-8")


def test_default_split_is_70_15_15_and_small_classes_keep_training_images():
    splits = split_dataset(create_dataset([200, 100]))
    assert [count_per_class(splits, split) for split in range(3)] == [[140, 70], [30, 15], [30, 15]]
    splits = split_dataset(create_dataset([100, 3, 2, 1]))
    assert [count_per_class(splits, split)[1:] for split in range(3)] == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]


def test_the_test_split_is_the_same_with_and_without_validation():
    dataset = create_dataset([50, 50])
    assert np.array_equal(
        split_dataset(dataset).get_indices(TEST), split_dataset(dataset, validate=False).get_indices(TEST)
    )


def test_identical_images_and_groups_stay_in_one_split():
    dataset = create_dataset([120, 120])
    duplicate_indices = np.arange(240) // 2
    # Linked transitively through the duplicates.
    groups = (np.arange(240) + 1) % 240 // 2 + 1000 * (np.arange(240) // 6)
    dataset = replace(dataset, images=ImageStore.from_array(dataset.images.array[duplicate_indices]), groups=groups)
    for assignment in (split_dataset(dataset).assignment, assign_folds(dataset, np.arange(240), 3)):
        assert set(assignment) == {0, 1, 2}
        assert all(len(set(part)) == 1 for part in assignment.reshape(-1, 6))


def test_folds_are_exactly_stratified():
    dataset = create_dataset([53, 27, 11])
    folds = assign_folds(dataset, np.arange(91), 5)
    counts = np.array([np.bincount(dataset.labels[folds == fold]) for fold in range(5)])
    assert np.ptp(counts, axis=0).max() == np.ptp(counts.sum(axis=1)) == 1


def test_system_files_and_unicode_form_are_ignored(tmp_path):
    expected = open_dataset(write_class_directories(tmp_path / "a", {"10": 2, "2": 2, "é": 2}))
    root = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (root / "é").rename(root / unicodedata.normalize("NFD", "é"))
    for name in (
        ".DS_Store",
        "2/._0.png",
        "2/Thumbs.db",
        "__MACOSX/2/0.png",
        "2/.ipynb_checkpoints/0.png",
        "2/notes.txt",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"junk")
    actual = open_dataset(root)
    assert (actual.classes, actual.fingerprint) == (("10", "2", "é"), expected.fingerprint)


def test_classes_match_by_name_and_validation_replaces_a_missing_test_split(tmp_path):
    write_class_directories(tmp_path / "d/Train", {"blue": 10, "green": 10, "red": 10})
    write_class_directories(tmp_path / "d/val", {"red": 2}, seed=50)
    splits = split_dataset(open_dataset("d"))
    assert (count_per_class(splits, TEST), count_per_class(splits, VALIDATION)) == ([0, 0, 2], [1, 1, 1])


def test_train_may_be_a_class(tmp_path):
    assert open_dataset(write_class_directories(tmp_path / "d", {"bus": 1, "train": 1})).classes == ("bus", "train")


def test_one_error_lists_all_unreadable_images(tmp_path):
    root = write_class_directories(tmp_path / "d", {"red": 3, "blue": 3})
    (root / "red/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (root / "red/empty.jpg").touch()
    (root / "blue/0.png").write_bytes((root / "blue/0.png").read_bytes()[:200])
    with pytest.raises(ToolkitError, match=r"(?s)3 images.*0\.png.*empty\.jpg.*phone\.HEIC"):
        open_dataset(root)


def test_cache_is_reused_invalidated_and_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", "cache")
    root = write_class_directories(tmp_path / "d", {"red": 3, "blue": 3}, suffixes=(".bmp",))
    fingerprint = open_dataset(root).fingerprint
    events = []
    assert (open_dataset(root, progress=events.append).fingerprint, events) == (fingerprint, [])
    path = root / "red/0.bmp"
    original_stat = path.stat()
    create_color_image((1, 2, 3)).save(path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert open_dataset(root).fingerprint != fingerprint
    pixels = open_dataset(root).images.pixels.copy()
    (cache_path,) = tmp_path.glob("cache/decoded/*/*.bin")
    for damaged_content in (b"\xff" * 50 + cache_path.read_bytes()[50:], cache_path.read_bytes()[:-9], b""):
        cache_path.write_bytes(damaged_content)
        assert np.array_equal(open_dataset(root).images.pixels, pixels)


def test_caches_of_changed_or_deleted_data_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", "cache")
    changing, deleted, kept = (write_class_directories(tmp_path / name, {"red": 2}) for name in "abc")
    for root, max_decode_side in ((changing, 256), (changing, 300), (deleted, 256), (kept, 256)):
        open_dataset(root, max_decode_side)
    assert len(list(tmp_path.glob("cache/decoded/*/*.bin"))) == 3
    shutil.rmtree(deleted)
    create_color_image((1, 2, 3)).save(changing / "red/new.png")
    open_dataset(changing)
    assert len(list(tmp_path.glob("cache/decoded/*/*.bin"))) == 2


def test_csv_and_class_directories_give_the_same_fingerprint(tmp_path):
    root = write_class_directories(tmp_path / "d", {"red": 3, "blue": 3})
    rows = [f"{path.parent.name};{path.relative_to(tmp_path)}" for path in sorted(root.glob("*/*"), reverse=True)]
    (tmp_path / "d.csv").write_text("\n".join(["label;path", *rows]), encoding="utf-8")
    assert open_dataset("d.csv").fingerprint == open_dataset(root).fingerprint


def test_numeric_class_directories_require_named_outputs(tmp_path):
    dataset = open_dataset(write_class_directories(tmp_path / "d", {"1": 1, "2": 1, "10": 1}))
    with pytest.raises(ToolkitError, match="--classes"):
        dataset.map_labels_to_outputs(None, 3)
    assert dataset.map_labels_to_outputs(("1", "2", "10"), 3).tolist() == [0, 2, 1]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback HTTP server that serves the sample's files as the MNIST mirror."""
    directory = shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "mirror")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        yield directory
        server.shutdown()


def test_named_datasets_are_checksummed_cached_and_rebuilt(tmp_path, monkeypatch, mirror):
    resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.glob("*.gz")]
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
    (corrupt_archive := mirror / resources[0][0]).write_bytes(b"half a download")
    with pytest.raises(ToolkitError, match=r"(?s)Could not download mnist.*MNIST.raw manually"):
        open_dataset("mnist")
    shutil.copy(SAMPLE_DIRECTORY / corrupt_archive.name, mirror)
    assert open_dataset("mnist").fingerprint == open_dataset("sample").fingerprint
    shutil.rmtree(mirror)
    (tmp_path / "cache/mnist.npz").write_bytes(b"damaged")
    assert len(open_dataset("mnist").labels) == 8000
