"""The cache deletes only its own files, and never serves a damaged or incomplete archive."""

import gzip
import hashlib
import io
import os
import shutil
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torchvision
from support import create_color_image, get_cli_error, write_class_directories

from toolkit.data.archives import extract_archive
from toolkit.data.cache_entries import compute_source_key
from toolkit.data.sources import SAMPLE_DIRECTORY, open_dataset
from toolkit.progress import ignore_progress

IMAGE_COUNT = 12
USER_CONTENT = b"the only copy"


@pytest.fixture(autouse=True)
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    return write_class_directories(tmp_path / "data", {"red": 6, "blue": 6})


def write_file(path, content=USER_CONTENT):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def expire_cache():
    for path in Path("cache").rglob("*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)


def create_archive(name="photos", archive_format="zip"):
    return Path(shutil.make_archive(name, archive_format, "data"))


def count_images(archive):
    return len(open_dataset(archive).labels)


@pytest.mark.parametrize("root", ["cache/unpacked", "cache/decoded"])
def test_user_directories_in_the_cache_are_kept(root):
    names = ["scans/original.txt", "notes/source", "notes/lock", "0123456789abcdef/source", "file.txt"]
    names += [f"0123456789abcdef-320/{name}" for name in ("source", "0" * 32 + ".bin", "0123456789abcdef/a.png")]
    archive = create_archive()
    names += [f"{compute_source_key(archive)}-backup/{'0' * 32}.bin", f"{compute_source_key(archive)}-320/mine.bin"]
    paths = [write_file(Path(root, name)) for name in names]
    Path(root, "empty").mkdir()
    expire_cache()
    assert count_images(archive) == IMAGE_COUNT
    assert [path.read_bytes() for path in paths] == [USER_CONTENT] * len(paths)
    assert Path(root, "empty").is_dir()


@pytest.mark.parametrize("reason", ["expired", "deleted"])
def test_abandoned_entries_are_removed_except_for_user_files(reason):
    plain_archive, archive_with_user_files = create_archive("clean"), create_archive("mixed")
    for archive in (plain_archive, archive_with_user_files):
        open_dataset(archive)
    tree = extract_archive(archive_with_user_files, ignore_progress)
    (decoded_entry,) = Path("cache/decoded").resolve().glob(f"{compute_source_key(archive_with_user_files)}-*")
    user_files = {
        write_file(path) for path in (tree / "red/mine.png", tree.parent / "a/b.txt", decoded_entry / ".a.partial")
    }
    if reason == "expired":
        expire_cache()
    else:
        plain_archive.unlink()
        archive_with_user_files.unlink()
    open_dataset(create_archive("new"))
    assert not list(Path("cache").glob(f"*/{compute_source_key(plain_archive)}*"))
    assert {path for entry in (tree.parent, decoded_entry) for path in entry.rglob("*") if path.is_file()} == user_files


def test_entries_of_earlier_releases_are_removed():
    source = Path("gone.zip").resolve()
    key = compute_source_key(source)
    for entry, name in ((f"unpacked/{key}", "0123456789abcdef/red/0.png"), (f"decoded/{key}-320", "0" * 32 + ".bin")):
        write_file(f"cache/{entry}/source", os.fsencode(source))
        write_file(f"cache/{entry}/lock", b"")
        write_file(f"cache/{entry}/{name}")
    open_dataset(create_archive())
    assert not list(Path("cache").glob(f"*/{key}*"))


@pytest.mark.parametrize("change", ["remove file", "remove class", "replace file", "add file", "link class"])
def test_modified_tree_is_extracted_again(change, dataset_directory):
    archive = create_archive()
    expected = open_dataset(archive).fingerprint
    events = []
    tree = extract_archive(archive, events.append)
    assert events == []
    if change == "remove file":
        (tree / "red/0.png").unlink()
    elif change.endswith("class"):
        shutil.rmtree(tree / "red")
        if change == "link class":
            (tree / "red").symlink_to(dataset_directory / "red")
    else:
        create_color_image((1, 2, 3)).save(tree / ("red/0.png" if change == "replace file" else "red/mine.png"))
    assert open_dataset(archive).fingerprint == expected
    assert (tree / "red/mine.png").exists() == (change == "add file")
    assert len(list(dataset_directory.glob("*/*"))) == IMAGE_COUNT


TAR_DAMAGE = {
    "truncated at a header": lambda data, offset: data[:offset],
    "truncated in a header": lambda data, offset: data[: offset + 100],
    "bad header checksum": lambda data, offset: data[:offset] + b"?" + data[offset + 1 :],
    "zeroed header": lambda data, offset: data[:offset] + bytes(512) + data[offset + 512 :],
    "zeroed sector": lambda data, offset: data[:offset] + bytes(4096) + data[offset + 4096 :],
    "zeroed tail": lambda data, offset: data[:offset].ljust(len(data), b"\0"),
    "concatenated": lambda data, offset: data + data,
}


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("damage", TAR_DAMAGE)
def test_a_tar_damaged_at_a_header_is_refused(damage, suffix):
    archive = create_archive(archive_format="tar")
    with tarfile.open(archive) as source:
        offset = source.getmembers()[-7].offset
    data = TAR_DAMAGE[damage](archive.read_bytes(), offset)
    path = write_file(f"damaged{suffix}", data if suffix == ".tar" else gzip.compress(data))
    assert "damaged or unsupported" in get_cli_error("data", path)
    assert not list(Path("cache").rglob("*.png"))


@pytest.mark.parametrize("record_size", [512, 10240, 65536, 1 << 20])
def test_a_tar_with_any_usual_record_size_is_accepted(record_size, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "RECORDSIZE", record_size)
        archive = create_archive(archive_format="tar")
    assert count_images(archive) == IMAGE_COUNT


@pytest.mark.parametrize("archive_format", ["gztar", "bztar", "xztar"])
@pytest.mark.parametrize("damage", ["flip", "truncate"])
def test_a_damaged_compression_trailer_is_refused(archive_format, damage):
    archive = create_archive(archive_format=archive_format)
    assert count_images(archive) == IMAGE_COUNT
    data = bytearray(archive.read_bytes())
    if damage == "flip":
        data[-5 if archive_format == "gztar" else -3] ^= 1
    archive.write_bytes(data if damage == "flip" else data[:-4])
    assert "damaged or unsupported" in get_cli_error("data", archive)


def create_zip_bytes(compression):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for path in sorted(Path("data").glob("*/*")):
            archive.write(path)
    return bytearray(stream.getvalue())


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
@pytest.mark.parametrize("offset", [0, 300])
def test_a_damaged_zip_member_is_refused(method, offset):
    data = create_zip_bytes(getattr(zipfile, f"ZIP_{method}"))
    assert count_images(write_file("intact.zip", data)) == IMAGE_COUNT
    start = 30 + len("data/blue/0.png") + offset
    data[start : start + 8] = b"\xff" * 8
    assert "damaged or unsupported" in get_cli_error("data", write_file("damaged.zip", data))


def test_a_zip_directory_that_hides_members_is_refused():
    data = create_zip_bytes(zipfile.ZIP_STORED)
    data[data.index(b"PK\x01\x02") + 33] = 0x40  # the high byte of the first entry's comment length
    assert "damaged or unsupported" in get_cli_error("data", write_file("damaged.zip", data))


def test_downloading_a_named_dataset_keeps_user_files(monkeypatch):
    resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in SAMPLE_DIRECTORY.glob("*.gz")]
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [Path("missing").resolve().as_uri() + "/"])
    shutil.copytree(SAMPLE_DIRECTORY, "cache/downloads/MNIST/raw")
    np.savez("cache/mnist.npz", x_train=np.zeros(3))  # Keras uses this name
    for name in ("mnist.lock", "downloads/MNIST/raw/train-images-idx3-ubyte", "downloads/MNIST/raw/my-ubyte"):
        write_file(f"cache/{name}")
    expected = {path: path.read_bytes() for path in Path("cache").rglob("*") if path.is_file()}
    assert open_dataset("mnist").fingerprint == open_dataset("sample").fingerprint
    assert {path: path.read_bytes() for path in expected} == expected


def test_a_named_dataset_of_an_earlier_release_is_read():
    Path("cache").mkdir()
    images = np.zeros((4, 1, 28, 28), np.uint8)
    np.savez("cache/mnist.npz", images=images, labels=np.arange(4), given=np.zeros(4, np.uint8))
    assert open_dataset("mnist", download=False).labels.tolist() == [0, 1, 2, 3]
