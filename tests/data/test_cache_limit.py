"""The decoded cache stays within TOOLKIT_CACHE_LIMIT, and images beyond it give the same results from their files."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import QUICK_TIMING_OPTIONS, create_color_image, get_cli_error, run_cli, write_class_directories

from toolkit import ToolkitError
from toolkit.data.sources import open_dataset
from toolkit.data.store import ImageStore
from toolkit.progress import LogMessage

IMAGE_BYTES = 3 * 64 * 64


@pytest.fixture(autouse=True)
def set_limit(monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", os.path.abspath("cache"))
    return lambda byte_count: monkeypatch.setenv("TOOLKIT_CACHE_LIMIT", str(byte_count / 1e9))


def write_dataset(name="d", shapes=((64, 64),)):
    return write_class_directories(Path(name), {"red": 10, "blue": 10}, shapes, (".jpg", ".png"))


def measure_cache_bytes():
    return sum(path.stat().st_size for path in Path("cache/decoded").glob("*/*.bin"))


def list_pixels(store):
    return [store.get_image(index, store.max_decode_side).tobytes() for index in range(len(store.index))]


def list_open_events(*arguments):
    events = []
    open_dataset(*arguments, progress=events.append)
    return events


@pytest.mark.parametrize("shapes", [((64, 64),), ((700, 400), (30, 50), (64, 64))])
@pytest.mark.parametrize("limit_bytes", [0, 200_000])
def test_images_beyond_the_limit_are_identical(shapes, limit_bytes, set_limit, monkeypatch):
    monkeypatch.setattr("toolkit.data.cache.CHUNK_BYTES", 3 * IMAGE_BYTES)
    expected = open_dataset(write_dataset(shapes=shapes)).images
    set_limit(limit_bytes)
    actual = open_dataset("d").images
    assert expected.is_complete
    assert not actual.is_complete
    assert (actual.stored_count > 0) == (measure_cache_bytes() <= limit_bytes) == (limit_bytes > 0)
    assert list_pixels(actual) == list_pixels(expected)
    assert actual.fingerprints.tobytes() == expected.fingerprints.tobytes()
    recomputed_spectra = ImageStore(expected.pixels, expected.index).fingerprints["spectrum"]
    assert np.allclose(actual.fingerprints["spectrum"], recomputed_spectra, rtol=1e-3, atol=1e-3)


def test_partial_cache_is_reported_reused_and_grows_with_the_limit(set_limit):
    set_limit(6 * IMAGE_BYTES)
    assert "15 of 20 images are read from their files" in run_cli("data", write_dataset()).err
    assert [type(event) for event in list_open_events("d")] == [LogMessage]
    set_limit(21 * IMAGE_BYTES)
    assert open_dataset("d").images.is_complete
    set_limit(30 * IMAGE_BYTES)
    assert list_open_events("d") == []


def test_larger_decode_side_replaces_the_copy():
    write_dataset(shapes=((400, 400),))
    small_store = open_dataset("d", 100).images
    expected_pixels = list_pixels(small_store)
    open_dataset("d", 200)
    assert 20 * 3 * 200**2 < measure_cache_bytes() < 20 * 3 * (200**2 + 100**2)
    assert list_pixels(small_store) == expected_pixels


def test_least_recently_used_dataset_is_evicted(set_limit):
    set_limit(45 * IMAGE_BYTES)
    for name in "ab":
        open_dataset(write_dataset(name))
    for path in Path("cache/decoded").glob("*/source"):
        os.utime(path, (path.stat().st_mtime - 10,) * 2)
    (user_file := path.with_name("mine.bin")).write_bytes(b"the only copy")
    open_dataset("a")
    assert open_dataset(write_dataset("c")).images.is_complete
    assert measure_cache_bytes() <= 45 * IMAGE_BYTES
    assert user_file.exists()
    assert list_open_events("a") == []
    assert list_open_events("b") != []


def test_free_disk_space_bounds_the_cache(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=12 * IMAGE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert open_dataset(write_dataset()).images.stored_count == 5


def test_both_decodings_of_16_bit_data_share_the_limit(set_limit):
    for index in range(20):
        (path := Path("d", "ab"[index % 2], f"{index}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(7000, 7300, (64, 64), np.uint16)).save(path)
    expected = open_dataset("d").images
    set_limit(64 * 64 * 16)
    actual = open_dataset("d").images
    assert actual.pixel_range == expected.pixel_range is not None
    assert 0 < actual.stored_count < 20
    assert measure_cache_bytes() <= 64 * 64 * 16
    assert list_pixels(actual) == list_pixels(expected)
    assert {type(event) for event in list_open_events("d")} == {LogMessage}


@pytest.mark.parametrize("first_source", ["a", "sample"])
def test_partial_stores_are_concatenated(first_source, set_limit):
    set_limit(6 * IMAGE_BYTES)
    write_dataset("a")
    first, second = (open_dataset(source).images for source in (first_source, write_dataset("b", ((50, 70),))))
    assert list_pixels(first.concatenate(second)) == list_pixels(first) + list_pixels(second)


def test_file_that_changes_while_in_use_is_an_error(set_limit):
    set_limit(0)
    store = open_dataset(write_dataset()).images
    create_color_image((1, 2, 3), (64, 64)).save(store.paths[3])
    with pytest.raises(ToolkitError, match="changed while it was in use"):
        list_pixels(store)


@pytest.mark.parametrize("text", ["-1", "nan", "500MB"])
def test_invalid_limit_is_refused(text, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE_LIMIT", text)
    assert "number of gigabytes" in get_cli_error("data", write_dataset())


def test_training_and_evaluation_from_files_give_the_same_results(set_limit, monkeypatch):
    write_dataset(shapes=((64, 64), (400, 360)))
    train = ("train", "--arch", "thin", "--dataset", "d", "--input-size", 32, "--epochs", 2, "--device", "cpu")
    run_cli(*train, "--name", "cached")
    run_cli("export", "cached", "--precision", "fp32")
    mistakes = run_cli("mistakes", "cached", "--json", "-").out
    set_limit(40 * IMAGE_BYTES)
    monkeypatch.setattr("toolkit.training.devices.MAX_CPU_RESIDENT_BYTES", 0)
    assert "are read from their files" in run_cli(*train, "--name", "streamed").err
    cached_weights, streamed_weights = (Path("trained", name, "weights.safetensors") for name in ("cached", "streamed"))
    assert cached_weights.read_bytes() == streamed_weights.read_bytes()
    assert run_cli("mistakes", "cached", "--json", "-").out == mistakes
    assert "test images" in run_cli("bench", "cached", "--precision", "fp32", *QUICK_TIMING_OPTIONS).out
