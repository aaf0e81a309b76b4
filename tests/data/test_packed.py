"""Parquet, NumPy, pixel CSV and CIFAR files give the same data set as class directories of the same images."""

import csv
import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from support import COLORS, QUICK_TIMING_OPTIONS, create_color_image, get_cli_error, run_cli

from toolkit import ToolkitError
from toolkit.data import extraction
from toolkit.data.sources import find_data, open_dataset
from toolkit.data.splits import split_dataset
from toolkit.progress import ignore_progress
from toolkit.records.data_sources import DataSource, create_data_source

NAMES = list(COLORS)  # not in string order
NUMBERS = ["0", "1", "2"]
LABELS = np.arange(36) % 3
IMAGES = np.stack([create_color_image(COLORS[NAMES[label]], (16, 16), seed) for seed, label in enumerate(LABELS)])
GRAY_IMAGES = IMAGES[..., 0]
SPLITS = {"train": slice(0, 27), "test": slice(27, None)}
UNSPLIT = {"": slice(None)}
allow_shared_tmp_path = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def isolated_directories(monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", os.path.abspath("cache"))
    Path("d").mkdir()


def describe_dataset(source):
    dataset = open_dataset(source)
    pixels = [dataset.images.get_image(index, None).tobytes() for index in range(len(dataset.labels))]
    assignment = split_dataset(dataset).assignment.tolist()
    return dataset.classes, dataset.labels.tolist(), assignment, dataset.images.pixel_range, pixels


def assert_matches_class_directories(source, names=NAMES, images=IMAGES, splits=SPLITS):
    for split, rows in splits.items():
        for index in range(len(images))[rows]:
            (directory := Path("clean", split, names[LABELS[index]])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[index]).save(directory / f"{index:02}.png")
    assert describe_dataset(source) == describe_dataset("clean")


def encode_png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def create_table(rows, file_name=None, label_column="label", **columns):
    """Return a table as Hugging Face's `datasets` writes it."""
    indices = range(len(IMAGES))[rows]
    images = [{"bytes": encode_png(IMAGES[index]), "path": file_name and file_name(index)} for index in indices]
    image_type = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    features = {"image": {"_type": "Image"}, label_column: {"names": NAMES, "_type": "ClassLabel"}}
    return pyarrow.table(
        {"image": pyarrow.array(images, image_type), label_column: LABELS[rows], **columns},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )


def write_parquet(path, table):
    (path := Path("d", path)).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=10)
    return path


def write_hub_dataset():
    write_parquet("data/train-00000-of-00002.parquet", create_table(slice(0, 20)))
    write_parquet("data/train-00001-of-00002.parquet", create_table(slice(20, 27)))
    write_parquet("data/test-00000-of-00001-3fa9c0de.parquet", create_table(SPLITS["test"]))
    return "d"


def write_npz(images=IMAGES, labels=LABELS, keys=("{}_images", "{}_labels"), **other_arrays):
    named_arrays = {
        key.format(split): values[rows]
        for split, rows in SPLITS.items()
        for key, values in zip(keys, (images, labels), strict=True)
    }
    np.savez_compressed("d/set.npz", **named_arrays, **other_arrays)
    return "d/set.npz"


def write_csv(name, rows, delimiter=","):
    with Path("d", name).open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)
    return f"d/{name}"


def write_pixel_csv(name="digits.csv", rows=slice(None), header="pixel{}", delimiter=","):
    cells = np.column_stack([LABELS, GRAY_IMAGES.reshape(len(LABELS), -1)])[rows].tolist()
    return write_csv(name, [["label", *map(header.format, range(256))], *cells] if header else cells, delimiter)


def write_cifar(dumps=pickle.dumps):
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(len(IMAGES), -1)
    for name, rows in (("data_batch_1", slice(0, 9)), ("data_batch_2", slice(9, 27)), ("test_batch", SPLITS["test"])):
        Path("d", name).write_bytes(dumps({b"data": planes[rows], b"labels": LABELS[rows].tolist()}))
    Path("d/batches.meta").write_bytes(dumps({b"label_names": [name.encode() for name in NAMES]}))
    return "d"


def dump_python2_pickle(value):
    """Pickle `value` as Python 2 and NumPy 1 did for the published batches, with `str` for all text and bytes."""

    def encode(item):
        if isinstance(item, bytes):
            return pickle.BINSTRING + struct.pack("<i", len(item)) + item
        if isinstance(item, dict):
            return b"}(" + b"".join(encode(key) + encode(entry) for key, entry in item.items()) + b"u"
        if isinstance(item, list | tuple):
            return b"(" + b"".join(map(encode, item)) + (b"l" if isinstance(item, list) else b"t")
        if isinstance(item, np.ndarray):
            dtype = b"cnumpy\ndtype\n" + encode((b"u1", 0, 1)) + b"R" + encode((3, b"|", None, None, None, -1, -1, 0))
            array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n" + encode((0,)) + encode(b"b") + b"tR"
            return array + b"(K\x01" + encode(item.shape) + dtype + b"b\x89" + encode(item.tobytes()) + b"tb"
        return b"N" if item is None else pickle.BININT + struct.pack("<i", item)

    return b"\x80\x02" + encode(value) + b"."


def test_hub_dataset_is_read_without_its_other_files():
    write_hub_dataset()
    write_parquet("data/extra-00000-of-00001.parquet", create_table(slice(0, 3)))
    write_parquet("scores.parquet", pyarrow.table({"score": [1]}))
    Image.fromarray(IMAGES[0]).save("d/preview.png")
    assert_matches_class_directories("d")
    assert "extra-00000" in run_cli("data", "d").err


@pytest.mark.parametrize("pattern", ["default/{}/0000.parquet", "{}.PARQUET", "{}/data-00000-of-00001.arrow"])
def test_splits_come_from_file_and_directory_names(pattern):
    for split, rows in SPLITS.items():
        table = create_table(rows, label_column="species", camera=[f"c{index % 2}x" for index in range(36)][rows])
        path = write_parquet(pattern.format(split), table)
        if path.suffix == ".arrow":
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
    assert_matches_class_directories("d")


def test_stored_file_names_order_the_images_and_may_repeat():
    table = create_table(slice(None), lambda index: f"{index // 3:02}.png")
    assert_matches_class_directories(write_parquet("a.parquet", table.take(list(range(36))[::-1])), splits=UNSPLIT)


@pytest.mark.parametrize("name", ["../../../../../x.png", "C:\\photos\\x.png", "/x.png", "a?.png", "x" * 300 + ".png"])
def test_stored_file_names_stay_inside_the_split_directory(name):
    paths = open_dataset(write_parquet("a.parquet", create_table(slice(None), lambda _: name))).images.paths
    assert len(set(paths)) == 36
    assert {Path(path).resolve().relative_to(Path("cache/unpacked").resolve()).parts[2] for path in paths} == {"train"}


def test_plain_parquet_columns_follow_the_rules_of_a_table():
    columns = {
        "content": list(map(encode_png, IMAGES)),
        "species": [NAMES[label] for label in LABELS],
        "patient_id": np.arange(36) // 3,
        "set": ["train"] * 27 + ["test"] * 9,
    }
    path = write_parquet("a.parquet", pyarrow.table(columns))
    assert open_dataset(path).group_column == "patient_id"
    assert_matches_class_directories(create_data_source(path, group_column="none"))
    write_parquet("a.parquet", pyarrow.table({**columns, "side": ["left", "right"] * 18}))
    assert "species, side" in get_cli_error("data", path)
    assert open_dataset(create_data_source(path, "side")).classes == ("left", "right")


def test_test_rows_with_the_class_index_minus_one_are_unlabelled():
    write_parquet("train.parquet", create_table(slice(None)))
    write_parquet("test.parquet", create_table(slice(0, 5), label=[-1] * 5))
    assert_matches_class_directories("d", splits=UNSPLIT)
    assert len(open_dataset("d").unlabelled_paths) == 5


def test_minus_one_is_a_class_if_training_images_have_it():
    assert_matches_class_directories(write_npz(labels=LABELS - 1), ["-1", "0", "1"])


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"label": [0, 3, 1]}, "label 3, but only 3 class names"),
        ({"label": [0, None, 1]}, "line 2 has no label"),
        ({"label": [[0], [1, 2], [1]]}, "line 2 has several labels"),
        ({"image": [{"bytes": None, "path": "a.png"}] * 3}, "row 1 has no image bytes"),
    ],
)
def test_invalid_parquet_rows_are_refused(columns, expected_message):
    assert expected_message in get_cli_error("data", write_parquet("a.parquet", create_table(slice(0, 3), **columns)))


def test_several_configurations_are_refused():
    for name in ("160px", "320px"):
        write_parquet(f"{name}/train-0.parquet", create_table(slice(None)))
    assert "several data sets, in 160px, 320px" in get_cli_error("data", "d")
    assert_matches_class_directories("d/160px", splits=UNSPLIT)


def test_git_lfs_pointer_is_named():
    Path("d/train.parquet").write_bytes(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "git lfs pull" in get_cli_error("data", "d")


@pytest.mark.parametrize(
    ("keys", "images", "labels"),
    [
        (("{}_images", "{}_labels"), IMAGES, LABELS[:, None].astype(np.uint8)),
        (("x_{}", "y_{}"), IMAGES.transpose(0, 3, 1, 2), LABELS),
        (("{}X", "{}Y"), IMAGES / 255, np.eye(3)[LABELS]),
        (("x{}", "y{}"), IMAGES.astype(">i8"), LABELS.astype(float)),
        (("{}_data", "{}_digit"), np.asfortranarray(IMAGES, np.float32), LABELS.astype("S")),
        (("x_{}", "y_{}"), np.insert(IMAGES, 3, 255, axis=3), LABELS),
    ],
)
def test_npz_spellings_are_read(keys, images, labels):
    assert_matches_class_directories(write_npz(images, labels, keys), NUMBERS)


def test_npz_class_names_are_read_and_other_arrays_are_ignored():
    path = write_npz(class_names=NAMES, train_masks=IMAGES[:27] > 0, train_ids=np.arange(27), version=np.array(2))
    assert_matches_class_directories(path)


def test_npy_files_of_flattened_images_are_paired():
    for split, rows in SPLITS.items():
        np.save(f"d/x_{split}.npy", GRAY_IMAGES.reshape(36, -1)[rows])
        np.savez(f"d/set-{split}-labels.npz", LABELS[rows])
    assert_matches_class_directories("d", NUMBERS, GRAY_IMAGES)


def test_unnamed_arrays_are_identified_by_shape():
    np.savez("d/test.npz", np.asfortranarray(IMAGES), LABELS)
    assert_matches_class_directories("d/test.npz", NUMBERS, splits=UNSPLIT)


def test_16_bit_arrays_get_a_pixel_range():
    images = GRAY_IMAGES.astype(np.uint16) + 7000
    assert_matches_class_directories(write_npz(images), NUMBERS, images)
    assert open_dataset("d").images.pixel_range[0] >= 7000


def test_numeric_labels_are_output_indices():
    dataset = open_dataset(write_npz(labels=np.arange(36) % 12))
    assert sorted(dataset.map_labels_to_outputs(None, 12)[dataset.labels == dataset.classes.index("10")]) == [10] * 3


@pytest.mark.parametrize(
    ("arrays_by_name", "expected_message"),
    [
        ({"x": IMAGES / 100 - 1, "y": LABELS}, "without normalization"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "span nan"),
        ({"x": np.zeros((36, 8, 8, 8)), "y": LABELS}, "volumes"),
        ({"x": IMAGES.reshape(36, -1), "y": LABELS}, "channel order"),
        ({"x": IMAGES, "y": np.ones((36, 14))}, "several classes"),
        ({"x": IMAGES, "y": LABELS[1:]}, "35 labels"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "could run code"),
        ({"x": IMAGES}, "no labelled images"),
        ({"a": IMAGES, "b": IMAGES, "y": LABELS}, "The images could be a in"),
        ({"weights": LABELS}, "without an array of all images"),
    ],
)
def test_invalid_arrays_are_refused(arrays_by_name, expected_message):
    np.savez("d/a.npz", **arrays_by_name)
    assert expected_message in get_cli_error("data", "d/a.npz")


@pytest.mark.parametrize(("header", "delimiter"), [("pixel{}", ","), ("Pixel_{}", ";"), ("{}", "\t"), ("", ",")])
def test_pixel_csv_spellings_are_read(header, delimiter):
    path = write_pixel_csv(header=header, delimiter=delimiter)
    assert_matches_class_directories(path, NUMBERS, GRAY_IMAGES, UNSPLIT)


def test_pixel_columns_are_ordered_by_their_numbers():
    order = sorted(range(256), key=str)
    rows = np.column_stack([GRAY_IMAGES.reshape(36, -1)[:, order], LABELS]).tolist()
    path = write_csv("a.csv", [[*(f"pixel{index}" for index in order), "label"], *rows])
    assert_matches_class_directories(path, NUMBERS, GRAY_IMAGES, UNSPLIT)


def test_kaggle_test_csv_is_unlabelled():
    write_pixel_csv("train.csv")
    write_csv("test.csv", [[f"pixel{index}" for index in range(256)], *GRAY_IMAGES[:4].reshape(4, -1).tolist()])
    write_csv("sample_submission.csv", [("ImageId", "Label"), (1, 0)])
    assert_matches_class_directories("d", NUMBERS, GRAY_IMAGES, UNSPLIT)
    assert len(open_dataset("d").unlabelled_paths) == 4


def test_pixel_csv_for_each_split_is_read():
    for split, rows in SPLITS.items():
        write_pixel_csv(f"digits_{split}.csv", rows, header="")
    assert_matches_class_directories("d", NUMBERS, GRAY_IMAGES)


def test_space_separated_pixels_with_a_split_column_are_read():
    rows = [
        (label, " ".join(map(str, pixels.ravel())), "Training" if index < 27 else "PublicTest")
        for index, (label, pixels) in enumerate(zip(LABELS, GRAY_IMAGES, strict=True))
    ]
    assert_matches_class_directories(write_csv("f.csv", [("emotion", "pixels", "Usage"), *rows]), NUMBERS, GRAY_IMAGES)


@pytest.mark.parametrize(
    ("line", "expected_message"), [("1,2", "2 cells"), (",0" * 256, "no label"), ("1" + ",x" * 256, "not a number")]
)
def test_invalid_pixel_row_is_refused_with_its_line(line, expected_message):
    with open(path := write_pixel_csv(), "a", encoding="utf-8") as stream:
        stream.write(line)
    message = get_cli_error("data", path)
    assert "line 38" in message
    assert expected_message in message


def test_numbered_one_hot_columns_are_not_pixels():
    for index in range(3):
        Image.fromarray(IMAGES[index]).save(f"d/a{index}.png")
    rows = [(f"a{index}", *np.eye(64, dtype=int)[index]) for index in range(3)]
    assert open_dataset(write_csv("t.csv", [("id", *range(64)), *rows])).layout.startswith("labels in one-hot")


@pytest.mark.parametrize("protocol", ["python 2", 2, 4, 5])
def test_cifar_batches_are_read(protocol):
    dumps = dump_python2_pickle if protocol == "python 2" else lambda value: pickle.dumps(value, protocol)
    assert_matches_class_directories(shutil.make_archive("cifar", "gztar", ".", write_cifar(dumps)))


def test_cifar_100_has_fine_and_coarse_labels():
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(36, -1)
    for split, rows in SPLITS.items():
        batch = {"data": planes[rows], "coarse_labels": LABELS[rows] // 2, "fine_labels": list(LABELS[rows])}
        Path("d", split).write_bytes(pickle.dumps(batch))
    Path("d/meta").write_bytes(pickle.dumps({"fine_label_names": NAMES, "coarse_label_names": ["a", "b"]}))
    assert_matches_class_directories("d")
    assert open_dataset(create_data_source("d", "coarse_label")).classes == ("a", "b")


@pytest.mark.parametrize("name", ["data_batch_1", "batches.meta"])
def test_pickle_that_names_a_function_is_refused_without_calling_it(name):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("called",)

    Path(write_cifar(), name).write_bytes(pickle.dumps({b"data": DirectoryCreator()}))
    assert "mkdir, and loading that could run code" in get_cli_error("data", "d")
    assert not Path("called").exists()


WRITERS = [write_hub_dataset, write_npz, write_pixel_csv, write_cifar]


@pytest.mark.parametrize("write_dataset", WRITERS)
@allow_shared_tmp_path
@given(st.floats(0, 1, exclude_max=True), st.binary(max_size=4), st.booleans())
def test_any_damaged_file_is_read_or_refused(write_dataset, position, replacement, is_truncated):
    source = write_dataset()
    path = max((path for path in Path("d").rglob("*") if path.is_file()), key=os.path.getsize)
    content = path.read_bytes()
    offset = int(position * len(content))
    path.write_bytes(content[:offset] + replacement + (b"" if is_truncated else content[offset + len(replacement) :]))
    with suppress(ToolkitError):
        assert 0 < len(open_dataset(source).labels) <= len(LABELS)


@allow_shared_tmp_path
@given(arrays(np.uint8, st.tuples(st.just(2), st.integers(5, 9), st.integers(5, 9), st.sampled_from([1, 3]))))
def test_any_array_round_trips(images):
    np.savez("d/a.npz", images=images, labels=[0, 1])
    assert np.array_equal(open_dataset("d/a.npz").images.array, images.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_extraction_is_reused_repeatable_and_limited(write_dataset, monkeypatch):
    fingerprint = open_dataset(source := write_dataset()).fingerprint
    events = []
    open_dataset(source, progress=events.append)
    assert events == []
    shutil.rmtree("cache")
    assert open_dataset(source).fingerprint == fingerprint
    shutil.rmtree("cache")
    monkeypatch.setattr(extraction, "MAX_EXTRACTED_FILES", 20)
    assert "exceeds the limit" in get_cli_error("data", source)
    assert not list(Path("cache").rglob("0*.p??"))


def test_arrays_are_streamed():
    images = np.zeros((100, 256, 256, 3), np.uint8)
    np.savez_compressed("d/a.npz", x=images, y=np.arange(100) % 2)
    tracemalloc.start()
    try:
        find_data(DataSource("d/a.npz"), ignore_progress)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 5
    finally:
        tracemalloc.stop()


def test_image_files_take_precedence_and_import_no_table_library():
    assert_matches_class_directories(write_npz(), NUMBERS)
    np.savez("clean/a.npz", x=IMAGES[:2], y=[0, 1])
    code = (
        "import sys; from toolkit.data.sources import open_dataset; "
        "print(len(open_dataset('clean').labels), {'pyarrow', 'python_calamine'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["36", "set()"]


def test_every_command_reads_a_packed_dataset():
    options = ("--arch", "thin", "--epochs", 1, "--device", "cpu")
    assert_matches_class_directories(write_hub_dataset())
    for source in ("clean", "d"):
        run_cli("train", *options, "--dataset", source, "--name", source)
    assert Path("trained/d/weights.safetensors").read_bytes() == Path("trained/clean/weights.safetensors").read_bytes()
    shutil.rmtree("cache")
    run_cli("export", "d", "--precision", "fp32")
    assert "9 test images" in run_cli("bench", "d", "--precision", "fp32", *QUICK_TIMING_OPTIONS).out
    assert "9" in run_cli("mistakes", "d").out
    run_cli("report", "d", "--images")
    assert "<img" in Path("report.html").read_text(encoding="utf-8")
    assert "2 folds of d" in run_cli("crossval", *options, "--dataset", "d", "--folds", 2).err
