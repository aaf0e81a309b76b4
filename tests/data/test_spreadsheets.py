"""Spreadsheet and Parquet label tables, their precedence over file names, and stored runs that skipped them."""

import shutil
from contextlib import suppress
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import COLORS, REPOSITORY_ROOT, create_color_image, get_cli_error, run_cli

from toolkit import ToolkitError
from toolkit.data.provenance import create_data_record, find_dataset, open_dataset_for_model
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.progress import ignore_progress
from toolkit.records.data_sources import LEGACY_RULES, TEXT_TABLE_RULES, DataSource

# Saved by LibreOffice Calc. They have a sheet of notes, a hidden sheet, a title, formulas and dates.
# The Excel files also have merged labels.
SPREADSHEET_DIRECTORY = Path(__file__).parent / "spreadsheets"
LABELS = {
    100 * class_index + index: label
    for class_index, label in enumerate(("blue jay", "green", "red"))
    for index in range(6)
}
allow_shared_tmp_path = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def save_images(pattern="{id}.png"):
    """Save an image for each of LABELS, and return the label of each file name."""
    labels = {}
    for image_id, label in LABELS.items():
        path = Path("d", pattern.format(id=image_id, odd=image_id % 2))
        path.parent.mkdir(parents=True, exist_ok=True)
        create_color_image(list(COLORS.values())[image_id // 100], seed=image_id).save(path)
        labels[path.name] = label
    return labels


def write_table(path, rows, **other_sheets):
    path = Path(path)
    if path.suffix == ".csv":
        path.write_text("\n".join(",".join(map(str, row)) for row in rows), encoding="utf-8")
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]), path
        )
    else:
        workbook = openpyxl.Workbook()
        for name, sheet_rows in {"Labels": rows, **other_sheets}.items():
            sheet = workbook.create_sheet(name)
            for row in sheet_rows:
                sheet.append(row)
        workbook.save(path)
    return path


def read_labels(source):
    dataset = open_dataset(source)
    return {
        Path(path).name: dataset.classes[label]
        for path, label in zip(dataset.images.paths, dataset.labels, strict=True)
    }


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.xls", "labels.ods"])
def test_spreadsheet_program_files_are_read(name):
    expected = save_images("images/{id}.png")
    path = Path(shutil.copy(SPREADSHEET_DIRECTORY / name, "d"))
    Path("d", f"~${name}").write_bytes(b"owner")
    assert read_labels("d") == read_labels(path) == expected


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_binary_table_equals_its_csv(suffix):
    save_images()
    rows = [("id", "grade", "patient_id", "is_valid")]
    rows += [(image_id, float(image_id // 100), image_id // 2, image_id % 100 < 2) for image_id in LABELS]
    actual, expected = (open_dataset(write_table(f"d/labels{extension}", rows)) for extension in (suffix, ".csv"))
    assert actual.classes == expected.classes == ("0", "1", "2")
    assert (actual.fingerprint, actual.groups.tolist()) == (expected.fingerprint, expected.groups.tolist())
    assert actual.source_splits.sum() == 6
    assert "labels.csv" in open_dataset("d").layout


def test_spreadsheet_beside_class_directories_gives_groups():
    names = save_images("class{odd}/{id}.png")
    write_table("d/patients.xlsx", [("file", "patient_id"), *((name, index // 2) for index, name in enumerate(names))])
    Path("d/damaged.xlsx").write_bytes(b"PK")
    assert len(set(open_dataset("d").groups)) == 9


def test_sheets_that_are_named_after_splits_are_joined():
    rows = list(save_images().items())
    header = ("file", "label")
    write_table("d/labels.xlsx", [], Train=[header, *rows[::2]], Test=[header, *rows[1::2]])
    assert read_labels("d") == dict(rows)
    assert open_dataset("d").source_splits.tolist() == [0] * 9 + [2] * 9
    write_table("d/labels.xlsx", [header, *rows], Corrected=[header, *rows])
    assert "The sheets Labels, Corrected" in get_cli_error("data", "d")


def test_errors_name_the_spreadsheet_row():
    save_images()
    path = write_table("d/labels.xlsx", [(), ("file", "label"), ("0.png", "a"), (), ("1.png", None)])
    assert "labels.xlsx, line 5 has no label" in get_cli_error("data", path)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("label_header", ["label", "species"])
@pytest.mark.parametrize("pattern", ["{odd}-{id}.png", "images/{odd}-{id}.png", "train/train/{odd}-{id}.png"])
def test_table_takes_precedence_over_file_names(pattern, label_header, suffix):
    expected = save_images(pattern)
    assert open_dataset("d").classes == ("0", "1")
    write_table(f"d/labels{suffix}", [("file", label_header), *expected.items()])
    assert read_labels("d") == expected


def test_file_names_do_not_replace_an_invalid_table():
    names = list(save_images("images/{odd}-{id}.png"))
    write_table("d/labels.csv", [("file", "label"), *((name, "") for name in names)])
    assert "line 2 has no label" in get_cli_error("data", "d")
    Path("d/labels.csv").rename("d/labels.xlsx")
    assert "labels.xlsx as a spreadsheet" in get_cli_error("data", "d")


def test_table_without_labels_leaves_the_file_names():
    names = save_images("images/{odd}-{id}.png")
    write_table("d/a.csv", [("file", "patient_id"), *((name, index // 2) for index, name in enumerate(names))])
    dataset = open_dataset("d")
    assert (dataset.classes, dataset.group_column) == (("0", "1"), "patient_id")


@pytest.mark.parametrize("rules", [LEGACY_RULES, TEXT_TABLE_RULES])
@pytest.mark.parametrize(("name", "label_header"), [("labels.xlsx", "label"), ("labels.csv", "species")])
def test_stored_run_keeps_the_labels_from_file_names(rules, name, label_header):
    write_table(f"d/{name}", [("file", label_header), *save_images("images/{odd}-{id}.png").items()])
    Path("d/IMG_0001.HEIC").write_bytes(b"unlabelled, and never decoded")
    record = create_data_record(split_dataset(open_dataset(DataSource("d", rules=rules))))
    assert find_dataset(record, None, ignore_progress).classes == ("0", "1")
    assert open_dataset_for_model("d", record, None, ignore_progress).classes == ("0", "1")
    assert open_dataset("d").classes == ("blue jay", "green", "red")


def test_format_3_run_skips_a_spreadsheet_beside_its_images():
    shutil.copytree(REPOSITORY_ROOT / "tests/format3/trained/timm", "trained/timm")
    photos = Path(shutil.copytree(REPOSITORY_ROOT / "tests/format2/photos", "photos"))
    expected = run_cli("mistakes", "timm", "--dataset", photos).out
    rows = [(path.relative_to(photos).as_posix(), f"{int(path.stem) % 2}") for path in photos.glob("*/*")]
    write_table(photos / "labels.xlsx", [("file", "label"), *rows])
    assert "disagree" in get_cli_error("data", photos)
    assert run_cli("mistakes", "timm", "--dataset", photos).out == expected


@allow_shared_tmp_path
@given(st.lists(st.text("abé猫\"'<&", min_size=1, max_size=4) | st.integers(0, 10**9), min_size=18, max_size=18))
def test_any_labels_round_trip(labels):
    names = save_images()
    path = write_table("d/labels.xlsx", [("file", "label"), *zip(names, labels, strict=True)])
    assert read_labels(path) == dict(zip(names, map(str, labels), strict=True))


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.xls", "labels.ods"])
@allow_shared_tmp_path
@given(st.integers(0, 7000), st.binary(min_size=1, max_size=8))
def test_any_damaged_spreadsheet_is_read_or_refused(name, offset, replacement):
    save_images()
    content = (SPREADSHEET_DIRECTORY / name).read_bytes()
    (path := Path("d", name)).write_bytes(content[:offset] + replacement + content[offset + len(replacement) :])
    with suppress(ToolkitError):
        assert all(read_labels(path).values())
