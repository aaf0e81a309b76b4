"""Each supported layout gives the same data set as plain class directories, and an ambiguous one gives an error."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import msgspec
import pytest
from support import create_color_image, get_cli_error, run_cli

from toolkit import ToolkitError
from toolkit.data import extraction
from toolkit.data.provenance import create_data_record, find_dataset
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.files import to_json
from toolkit.progress import ignore_progress
from toolkit.records.data_sources import DataSource, create_data_source
from toolkit.records.datasets import DataRecord

CLASSES = ("blue jay", "green", "red")
COLORS = ((30, 30, 220), (30, 220, 30), (220, 30, 30))
IMAGES = [  # (label, image ID, is held out)
    (label, 100 * class_index + index, index % 3 == 0)
    for class_index, label in enumerate(CLASSES)
    for index in range(6)
]
TRAIN_IMAGES = [image for image in IMAGES if not image[2]]
HELD_OUT_IMAGES = [image for image in IMAGES if image[2]]


def save_images(pattern, images=IMAGES):
    for label, image_id, _ in images:
        (path := Path("d", pattern.format(label=label, image_id=image_id))).parent.mkdir(parents=True, exist_ok=True)
        create_color_image(COLORS[image_id // 100], seed=image_id).save(path, "PNG")


def write_table(name, header, row, images=IMAGES):
    def format_row(label, image_id):
        one_hot = ", ".join(str(int(label == other)) for other in CLASSES)
        return row.format(label=label, image_id=image_id, one_hot=one_hot, odd=image_id % 2)

    (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
    rows = [format_row(label, image_id) for label, image_id, _ in images]
    path.write_text("\n".join([header, *rows] if header else rows), encoding="utf-8")


def list_contents(dataset):
    labels = [dataset.classes[label] for label in dataset.labels]
    return sorted(
        zip(dataset.images.index["content"].tolist(), labels, (dataset.source_splits > 0).tolist(), strict=True)
    )


def assert_matches_class_directories(source, has_splits, unlabelled_count=0):
    actual = open_dataset(source)
    Path("d").rename("read")
    save_images("train/{label}/{image_id}.png", TRAIN_IMAGES if has_splits else IMAGES)
    save_images("test/{label}/{image_id}.png", HELD_OUT_IMAGES if has_splits else [])
    assert (list_contents(actual), len(actual.unlabelled_paths)) == (list_contents(open_dataset("d")), unlabelled_count)


@pytest.mark.parametrize(
    ("train_directory", "held_out_directory"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("train_images", "valid_images"),
        ("archive/Data Set/TRAIN", "archive/Data Set/Validation Set"),
        ("trainset", "testset"),
        ("FlowersTrain2020", "FlowersVal2020/images"),
    ],
)
def test_split_directories_are_detected(train_directory, held_out_directory):
    save_images(train_directory + "/{label}/{image_id}.png", TRAIN_IMAGES)
    save_images(held_out_directory + "/{label}/{image_id}.png", HELD_OUT_IMAGES)
    assert_matches_class_directories("d", has_splits=True)


@pytest.mark.parametrize("directory", ["test1", "test/images", "seg_pred/seg_pred", "test/unknown"])
def test_images_without_labels_are_counted(directory):
    save_images("train/{label}/{image_id}.png")
    save_images(directory + "/test_{image_id}.png", HELD_OUT_IMAGES)
    assert_matches_class_directories("d", has_splits=False, unlabelled_count=6)


@pytest.mark.parametrize(
    "pattern",
    [
        "flower_photos/{label}/{image_id}.png",
        "{label}.{image_id}.png",
        "images/{label}_{image_id}.png",
        "pets/{label} ({image_id}).png",
        "train/train/{label}{image_id}.png",
        "{image_id}-{label}.png",
    ],
)
def test_wrapper_directories_and_file_name_labels_are_detected(pattern):
    save_images(pattern)
    assert_matches_class_directories("d", has_splits=False)


@pytest.mark.parametrize("source", ["d", "d/labels.csv"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image_id,label", "{image_id},{label}"),
        ("id,breed", "{image_id},{label}"),
        ("id;filename;species", "x{image_id};{image_id}.png;{label}"),
        (",photo,kind,url,camera", "{image_id},{image_id}.png,{label},http://{image_id},one"),
        ("Image,Diagnosis", "../input/train_images/{image_id}.png,{label}"),
        ("id_code," + ",".join(CLASSES), "{image_id},{one_hot}"),
        ("file,url," + ",".join(CLASSES), "{image_id}.png,http://{image_id},{one_hot}"),
        ("", "{label},{image_id}.png"),
    ],
)
def test_competition_tables_are_read(source, header, row):
    save_images("train_images/{image_id}.png")
    save_images("test_images/{image_id}.png", HELD_OUT_IMAGES)  # the same names
    write_table("labels.csv", header, row)
    write_table("sample_submission.csv", "id,label", "{image_id},red", HELD_OUT_IMAGES)
    assert_matches_class_directories(source, has_splits=False, unlabelled_count=6 if source == "d" else 0)


def test_per_split_tables_are_read():
    save_images("images/{image_id}.png")
    write_table("train.csv", "id,breed", "{image_id},{label}", TRAIN_IMAGES)
    write_table("val_labels.csv", "id,odd,breed", "{image_id},{odd},{label}", HELD_OUT_IMAGES)
    assert_matches_class_directories("d", has_splits=True)


def test_images_of_a_test_table_without_labels_are_unlabelled():
    save_images("train/{image_id}.png")
    save_images("test/t{image_id}.png", HELD_OUT_IMAGES)
    write_table("train.csv", "id,breed", "{image_id},{label}")
    write_table("test.csv", "id,odd", "t{image_id},{odd}", HELD_OUT_IMAGES)
    assert_matches_class_directories("d", has_splits=False, unlabelled_count=6)


def test_one_table_labels_split_and_shard_directories():
    save_images("train/images_1/{image_id}.png", TRAIN_IMAGES[:5])
    save_images("train/images_2/{image_id}.png", TRAIN_IMAGES[5:])
    save_images("test/{image_id}.png", HELD_OUT_IMAGES)
    write_table("metadata.csv", "image_id,dx", "{image_id},{label}")
    assert_matches_class_directories("d", has_splits=True)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", "{image_id}.png,{label}"),
        ("metadata.jsonl", "", '{{"file_name": "{image_id}.png", "text": "a {image_id}", "kind": "{label}"}}'),
        ("_classes.csv", "filename, " + ", ".join(CLASSES), "{image_id}.png, {one_hot}"),
        ("list.txt", "", "{image_id}.png {label}"),
    ],
)
def test_tables_inside_split_directories_are_read(name, header, row):
    for directory, images in (("train", TRAIN_IMAGES), ("valid", HELD_OUT_IMAGES)):
        save_images(directory + "/{image_id}.png", images)
        write_table(f"{directory}/{name}", header, row, images)
    write_table("README.roboflow.txt", "", "{image_id}.png")
    assert_matches_class_directories("d", has_splits=True)


def test_tiny_imagenet_layout_is_read():
    save_images("train/{label}/images/{label}_{image_id}.png", TRAIN_IMAGES)
    save_images("val/images/val_{image_id}.png", HELD_OUT_IMAGES)
    save_images("test/images/test_{image_id}.png", HELD_OUT_IMAGES)
    write_table("val/val_annotations.txt", "", "val_{image_id}.png\t{label}\t0\t0\t9\t9", HELD_OUT_IMAGES)
    write_table("words.txt", "", "{label}\tsomething")
    assert_matches_class_directories("d", has_splits=True, unlabelled_count=6)


def test_lists_in_a_sibling_directory_are_read():
    save_images("images/my photo {image_id}.png")
    write_table("meta/train.txt", "", "my photo {image_id}.png {label}", TRAIN_IMAGES)
    write_table("meta/test.txt", "", "my photo {image_id}.png {label}", HELD_OUT_IMAGES)
    assert_matches_class_directories("d", has_splits=True)


@pytest.mark.parametrize("names", [("bullet_train", "test_tube", "tram"), ("bus", "train"), ("class_1", "class_2")])
def test_class_names_are_not_mistaken_for_splits_or_shards(names):
    for name in names:
        save_images(name + "/{image_id}.png", HELD_OUT_IMAGES)
    assert open_dataset("d").classes == names


def test_class_directories_are_reconciled_with_a_table():
    save_images("{label}/{image_id}.png")
    write_table("credits.csv", "file,photographer", "{label}/{image_id}.png,person {odd}")
    write_table("labels.csv", "file,label", "{label}/{image_id}.png,is {label}")
    assert open_dataset("d").classes == CLASSES
    write_table("labels.csv", "file,label", "{label}/{image_id}.png,")
    assert open_dataset("d").classes == CLASSES
    write_table("labels.csv", "file,label", "{label}/{image_id}.png,{odd}")
    assert "disagree" in get_cli_error("data", "d")
    assert open_dataset(create_data_source("d", "photographer")).classes == ("person 0", "person 1")


@pytest.mark.parametrize(
    ("patterns", "expected_message"),
    [
        (["train/{image_id}.png", "test/{image_id}.png"], "Found no labels"),
        (["IMG_2020010{label[0]}_{image_id}.png"], "Found no labels"),
        (["seg_train/{image_id}.png", "seg_test/{image_id}.png", "extra/{image_id}.png"], "both split directories"),
        (["{label}_{image_id}.png", "cover.png"], "but not those of.*cover"),
        (["images/{image_id}.png", "masks/{image_id}.png"], "not classes"),
    ],
)
def test_ambiguous_directories_are_refused(patterns, expected_message):
    for pattern in patterns:
        save_images(pattern)
    with pytest.raises(ToolkitError, match=expected_message):
        open_dataset("d")


@pytest.mark.parametrize(
    ("name", "header", "row", "expected_message"),
    [
        ("t.csv", "id,breed,sex", "{image_id},{label},{odd}", "breed, sex.*--label-column"),
        ("_classes.csv", "filename,a,b", "{image_id}.png,1,{odd}", r"line 3 marks several classes \(a, b\)"),
        ("t.csv", "id,label", "x{image_id},{label}", "line 2 names x0"),
        ("t.csv", "photo,label", "{image_id},{label}", "--path-column"),
        ("t.jsonl", "", '{{"file_name": "{image_id}.png", "labels": [1, 2]}}', "line 1 has several labels"),
        ("t.jsonl", "", '{{"file_name": "{image_id}.png"', "line 1 is not a JSON object"),
        ("t.txt", "", "{image_id}.png {odd} {odd}7", "--label-column"),
    ],
)
def test_ambiguous_tables_are_refused(name, header, row, expected_message):
    save_images("images/{image_id}.png")
    write_table(name, header, row)
    with pytest.raises(ToolkitError, match=expected_message):
        open_dataset(f"d/{name}")


def test_run_records_its_column_options():
    save_images("images/{image_id}.png")
    write_table("t.csv", "photo,breed,sex", "{image_id},{label},{odd}")
    columns = "--label-column", "breed", "--path-column", "photo"
    stderr = run_cli("train", "--arch", "thin", "--dataset", "d", *columns, "--epochs", 1, "--device", "cpu").err
    assert "Reading d as labels in the column breed of t.csv." in stderr
    run_cli("export", "--precision", "fp32")
    assert "3 test images" in run_cli("bench", "--seconds", 0.02, "--precision", "fp32").out


def test_format_1_run_uses_the_format_1_layout():
    save_images("seg_train/{label}/{image_id}.png", TRAIN_IMAGES)
    save_images("seg_test/{label}/{image_id}.png", HELD_OUT_IMAGES)
    expected = open_dataset(DataSource("d", format1=True))
    stored = json.loads(to_json(create_data_record(split_dataset(expected))))
    del stored["layout"]
    actual = find_dataset(msgspec.convert(stored, DataRecord), None, ignore_progress)
    assert (actual.classes, actual.fingerprint) == (("seg_test", "seg_train"), expected.fingerprint)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archives_are_extracted_refreshed_and_limited(archive_format, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", "cache")
    save_images("set/train/{label}/{image_id}.png", TRAIN_IMAGES)
    archive = shutil.make_archive("photos", archive_format, "d")
    assert len(open_dataset(archive).labels) == 12
    save_images("set/test/{label}/{image_id}.png", HELD_OUT_IMAGES)
    shutil.make_archive("photos", archive_format, "d")
    assert_matches_class_directories(archive, has_splits=True)
    assert len(list(Path("cache/unpacked").glob("*/*/set"))) == 1
    Path(archive).write_bytes(Path(archive).read_bytes()[:3000])
    assert "Cannot unpack" in get_cli_error("data", archive)
    shutil.make_archive("photos", archive_format, "d")
    monkeypatch.setattr(extraction, "MAX_EXTRACTED_BYTES", 1000)
    assert "the limit" in get_cli_error("data", archive)
    assert not list(Path("cache/unpacked").rglob("*.png"))


def test_archive_writes_nothing_outside_its_directory(monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", "cache")
    save_images("{image_id}.png", HELD_OUT_IMAGES)
    with tarfile.open("a.tar", "w") as tar, zipfile.ZipFile("a.zip", "w") as zip_file:
        tar.add("d/0.png", "../../../../out.png")
        zip_file.writestr("../../../../red\\out.png", Path("d/0.png").read_bytes())
    assert "not safe" in get_cli_error("data", "a.tar")
    assert open_dataset("a.zip").classes == ("red",)
    assert [path.parts[:2] for path in Path().rglob("out.png")] == [("cache", "unpacked")]


def test_data_command_reports_layout_splits_and_problems():
    save_images("train/{label}/{image_id}.png", TRAIN_IMAGES)
    save_images("test/{label}/{image_id}.png", HELD_OUT_IMAGES)
    save_images("predict/{image_id}.png", HELD_OUT_IMAGES[:2])
    shutil.copy("d/test/red/200.png", "d/train/green/again.png")
    Path("d/train/red/empty.jpg").touch()
    survey = json.loads(run_cli("data", "d", "--json", "-").out)
    assert survey["layout"] == "class folders, in train, test"
    assert survey["classes"][1] == {"name": "green", "images": 7, "train": 3, "validation": 1, "test": 2}
    assert (survey["given_splits"], survey["unlabelled"], survey["copies_left_out"]) == (["train", "test"], 2, 1)
    assert [Path(path).name for path in survey["copies"][0]] == ["again.png", "200.png"]
    assert [Path(file["path"]).name for file in survey["unreadable"]] == ["empty.jpg"]
    assert sum(shape["images"] for shape in survey["shapes"]) == 19
    assert "Conflicting labels: 1." in run_cli("data", "d").out
    assert "8,000 images in 10 classes" in run_cli("data", "sample").out
