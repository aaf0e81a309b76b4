"""Archive formats, name encodings and nesting, and the messages for kinds of file that are not read."""

import shutil
import zipfile
from pathlib import Path

import pytest
from support import get_cli_error, write_class_directories

from toolkit import ToolkitError
from toolkit.data import extraction
from toolkit.data.sources import open_dataset
from toolkit.records.data_sources import TEXT_TABLE_RULES, DataSource


@pytest.fixture(autouse=True)
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    write_class_directories(tmp_path / "data/train", {"red": 6, "blue": 6})
    write_class_directories(tmp_path / "data/test", {"red": 2, "blue": 2}, seed=50)


def create_archive(directory="data", archive_format="zip"):
    return Path(shutil.make_archive(Path(directory).name, archive_format, directory))


def create_zip(name, members):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member_name, path in members.items():
            archive.write(path, member_name)
    return Path(name)


@pytest.mark.parametrize(("encoding", "placeholder"), [("cp437", "gr_ne"), ("utf-8", "gr__ne")])
def test_zip_names_without_a_declared_encoding_are_read(encoding, placeholder):
    Path("data/train/red").rename(f"data/train/{placeholder}")
    archive = create_archive("data/train")
    archive.write_bytes(archive.read_bytes().replace(placeholder.encode(), "grüne".encode(encoding)))
    assert open_dataset(archive).classes == ("blue", "grüne")


def test_zstandard_tar_is_read_and_verified():
    archive = create_archive(archive_format="zstdtar")
    dataset = open_dataset(archive)
    assert (dataset.name, dataset.fingerprint) == ("data", open_dataset("data").fingerprint)
    archive.write_bytes(archive.read_bytes()[:-4])
    assert "damaged" in get_cli_error("data", archive)


def test_nested_archives_give_their_splits():
    members = {
        "download/train.zip": create_archive("data/train"),
        "download/test.tar.gz": create_archive("data/test", "gztar"),
    }
    archive = create_zip("outer.zip", members)
    assert open_dataset(archive).fingerprint == open_dataset("data").fingerprint
    with pytest.raises(ToolkitError, match="holds no images"):
        open_dataset(DataSource(archive, rules=TEXT_TABLE_RULES))
    events = []
    open_dataset(archive, progress=events.append)
    assert events == []


def test_table_labels_the_images_of_a_nested_archive():
    paths = sorted(Path("data/train").glob("*/*"))
    rows = [f"a{index},{path.parent.name}" for index, path in enumerate(paths)]
    Path("labels.csv").write_text("\n".join(["id,breed", *rows]), encoding="utf-8")
    inner = create_zip("inner.zip", {f"train/a{index}.png": path for index, path in enumerate(paths)})
    dataset = open_dataset(create_zip("outer.zip", {"train.zip": inner, "labels.csv": "labels.csv"}))
    assert (dataset.classes, len(dataset.labels)) == (("blue", "red"), 12)


def test_archive_among_images_is_not_unpacked():
    expected = open_dataset("data").fingerprint
    shutil.move(create_archive(), "data/backup.zip")
    assert open_dataset(create_archive()).fingerprint == expected


def test_nesting_depth_is_limited():
    archive = create_zip("3.zip", {"2.zip": create_zip("2.zip", {"1.zip": create_archive()})})
    assert open_dataset(archive).fingerprint == open_dataset("data").fingerprint
    assert "nests over 3 levels" in get_cli_error("data", create_zip("4.zip", {"3.zip": archive}))


@pytest.mark.parametrize("limit_name", ["MAX_EXTRACTED_BYTES", "MAX_EXTRACTED_FILES"])
def test_limits_apply_to_the_total_of_all_levels(limit_name, monkeypatch):
    inner = create_archive()
    with zipfile.ZipFile(inner) as archive:
        members = archive.infolist()
    total = len(members) if limit_name == "MAX_EXTRACTED_FILES" else sum(member.file_size for member in members)
    monkeypatch.setattr(extraction, limit_name, total)
    assert "outer.zip exceeds the limit" in get_cli_error("data", create_zip("outer.zip", {"inner.zip": inner}))
    assert not list(Path("cache").rglob("*.png"))
    assert len(open_dataset(inner).labels) == 16


def test_damaged_inner_archive_is_named():
    message = get_cli_error("data", create_zip("outer.zip", {"inner.zip": "data/train/red/0.png"}))
    assert "Cannot unpack inner.zip in" in message


@pytest.mark.parametrize(("offset", "value", "expected_kind"), [(10, 9, "Deflate64"), (8, 1, "password")])
def test_unsupported_zip_feature_is_named(offset, value, expected_kind):
    content = bytearray((archive := create_archive()).read_bytes())
    content[content.rindex(b"PK\x01\x02") + offset] = value
    archive.write_bytes(content)
    message = get_cli_error("data", archive)
    assert expected_kind in message
    assert "Download" not in message


@pytest.mark.parametrize(
    ("name", "expected_kind"),
    [
        ("a.7z", "7-Zip"),
        ("a.RAR", "RAR"),
        ("a.zip.001", "multi-volume"),
        ("a.h5", "HDF5"),
        ("train.tfrecord-00000-of-00001", "TFRecord"),
        ("data_batch_1.bin", "binary version"),
        ("a.nii.gz", "NIfTI"),
    ],
)
def test_unsupported_kind_is_named(name, expected_kind):
    Path("d").mkdir()
    (path := Path("d", name)).write_bytes(b"content")
    for source in (path, "d", create_archive("d")):
        assert expected_kind in get_cli_error("data", source)


def test_unsupported_label_file_is_named():
    Path("data/train/red/annotations.json").write_text("{}", encoding="utf-8")
    assert "annotations.json is a JSON file" in get_cli_error("data", "data/train/red")
