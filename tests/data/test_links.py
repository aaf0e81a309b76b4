import shutil
import sys
from collections import Counter

import pytest
from support import write_class_directories

from toolkit import ToolkitError
from toolkit.data.directories import DirectoryTree, find_images
from toolkit.data.layouts import list_images
from toolkit.data.sources import SAMPLE_DIRECTORY, open_dataset
from toolkit.progress import ignore_progress
from toolkit.records.data_sources import DataSource

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")


def list_entries(root, progress=ignore_progress):
    return list_images(DirectoryTree(str(root), progress), DataSource(root), progress)[0].entries


@pytest.fixture
def root(tmp_path):
    write_class_directories(tmp_path / "elsewhere", {"blue": 4})
    return write_class_directories(tmp_path / "data", {"red": 2, "green": 3})


def count_labels(root, progress=ignore_progress):
    return Counter(entry.label for entry in list_entries(root, progress))


@pytest.mark.parametrize(
    ("link", "target"),
    [("red/all", ".."), ("red/up", "../.."), ("red/me", "."), ("green/more", "../red"), ("all", "."), ("a", "red")],
)
def test_internal_link_adds_no_images(root, link, target):
    (root / link).symlink_to(target)
    messages = []
    assert count_labels(root, messages.append) == {"red": 2, "green": 3}
    assert link in messages[0].text
    assert len(find_images(str(root), ignore_progress)) == 5


def test_external_directory_is_scanned_once(root):
    (root / "sky").symlink_to("../elsewhere/blue")
    (root / "red/more").symlink_to("../../elsewhere")
    (root / "sky/up").symlink_to("..")
    assert count_labels(root) == {"red": 2, "green": 3, "sky": 4}


def test_a_split_that_links_to_another_is_not_a_second_split(tmp_path):
    for split in ("train", "test"):
        write_class_directories(tmp_path / "d" / split, {"red": 1, "green": 1})
    (tmp_path / "d/val").symlink_to("test")
    assert [entry.split for entry in list_entries(tmp_path / "d")] == [
        0,
        0,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("link", "target"), [("blue", "gone"), ("red/more", "gone"), ("red/9.png", "gone"), ("red/me", "me")]
)
def test_a_broken_link_is_an_error(root, link, target):
    (root / link).symlink_to(target)
    with pytest.raises(ToolkitError, match=f"{link} -> {target}"):
        count_labels(root)


def test_broken_links_to_idx_test_files_are_an_error(tmp_path):
    for path in shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "idx").glob("t10k*"):
        path.unlink()
        path.symlink_to("gone")
    with pytest.raises(ToolkitError, match=r"Broken link.*t10k"):
        open_dataset(tmp_path / "idx")
