"""Group and split columns, multi-label cells, and stored runs that use LEGACY_RULES."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import QUICK_TIMING_OPTIONS, create_smooth_image, get_cli_error, run_cli

import toolkit
from toolkit import ToolkitError
from toolkit.data.dataset import TEST, TRAIN, UNUSED
from toolkit.data.provenance import create_data_record, find_dataset, open_dataset_for_model, restore_splits
from toolkit.data.sources import open_dataset
from toolkit.data.splits import assign_folds, split_dataset
from toolkit.files import to_json
from toolkit.progress import ignore_progress
from toolkit.records.data_sources import LEGACY_RULES, DataSource, create_data_source
from toolkit.records.datasets import DataRecord

IMAGE_COUNT = 48
SUBJECTS = np.arange(IMAGE_COUNT) // 4


def write_dataset(header, format_cells, directory="images", label_header="label"):
    """Write 12 subjects of 4 images, and a table whose extra columns `header` contain `format_cells(index)`."""
    lines = [",".join(filter(None, ["path", label_header, header]))]
    for index in range(IMAGE_COUNT):
        label = "ab"[SUBJECTS[index] % 2]
        name = f"{directory.format(label=label)}/{index:02}.png"
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        create_smooth_image(index, (24, 24)).save(Path("d", name))
        lines.append(",".join([name, *([label] if label_header else []), str(format_cells(index))]))
    Path("d/metadata.csv").write_text("\n".join(lines), encoding="utf-8")


def get_file_indices(dataset):
    return np.array([int(Path(path).stem) for path in dataset.images.paths])


def assert_grouped_by_subject(source):
    dataset = open_dataset(source)
    pairs = set(zip(SUBJECTS[get_file_indices(dataset)], dataset.merged_groups, strict=True))
    assert len(pairs) == len(set(dataset.merged_groups)) == 12
    assert dataset.classes == ("a", "b")


def get_test_indices(source):
    splits = split_dataset(open_dataset(source))
    return sorted(get_file_indices(splits.dataset)[splits.get_indices(TEST)])


@pytest.mark.parametrize(
    "header",
    ["patient_id", "Subject ID", "lesion_id", "video", "PatientID", "StudyInstanceUID", "source_video", "group"],
)
@pytest.mark.parametrize(
    ("directory", "label_header", "source"),
    [("images", "label", "d/metadata.csv"), ("{label}", "label", "d"), ("all/{label}", "", "d")],
)
def test_subject_column_is_detected(header, directory, label_header, source):
    write_dataset(header, lambda index: index // 4, directory, label_header)
    assert_grouped_by_subject(source)


def test_subject_ids_are_normalized():
    write_dataset("patient", lambda index: ("P{}", "p{}")[index % 2].format(index // 4))
    assert_grouped_by_subject("d")
    write_dataset("patient", lambda index: ("{}", "{}.0", "0{}")[index % 3].format(index // 4))
    assert_grouped_by_subject("d")


def test_unknown_subjects_are_independent():
    write_dataset("patient_id", lambda index: ("", "NaN", "unknown")[index % 3])
    assert len(set(open_dataset("d").merged_groups)) == IMAGE_COUNT


def test_outermost_nested_column_groups_and_label_column_is_inferred():
    write_dataset("lesion_id,patient_id", lambda index: f"L{index // 2},P{index // 4}", label_header="dx")
    assert_grouped_by_subject("d")


@pytest.mark.parametrize(
    ("header", "format_cells"),
    [
        ("patient_id,video_id", lambda index: f"{index // 4},{index % 5}"),
        ("tree_id", lambda index: index // 4),
        ("mouse", lambda index: f"M{index // 4}"),
    ],
)
@pytest.mark.parametrize("directory", ["images", "{label}"])
def test_ambiguous_group_column_must_be_named(header, format_cells, directory):
    write_dataset(header, format_cells, directory)
    assert "--group-column" in get_cli_error("data", "d")
    assert_grouped_by_subject(create_data_source("d", group_column=header.partition(",")[0]))
    assert json.loads(run_cli("data", "d", "--group-column", "none", "--json", "-").out)["groups"] == []


def test_a_subject_column_that_repeats_the_class_directories_groups_nothing():
    write_dataset("person_name", lambda index: "ab"[index // 4 % 2], "{label}", label_header="")
    assert len(set(open_dataset("d").merged_groups)) == IMAGE_COUNT


def test_attribute_columns_group_nothing():
    header = "patient_age,class_id,image_id,has_lesion,site"
    write_dataset(header, lambda index: f"{index // 4},{index // 4 % 2},{index},{index % 2},{'xyz'[index % 3]}")
    assert len(set(open_dataset("d").merged_groups)) == IMAGE_COUNT


@pytest.mark.parametrize("option", ["--group-column", "--split-column"])
@pytest.mark.parametrize("source", ["d", "d/metadata.csv"])
def test_a_named_column_must_exist(option, source):
    write_dataset("age", lambda index: index)
    assert "column missing" in get_cli_error("data", source, option, "missing")


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("set", ("train", "test")),
        ("Partition", ("TRAIN", "Validation")),
        ("Usage", ("Training", "PublicTest")),
        ("stage", ("train", "holdout")),
        ("group", ("train", "test")),
        ("is_valid", ("False", "True")),
        ("isTest", ("0.0", "1.0")),
        ("is_training_image", ("yes", "no")),
        ("is_train,is_test", ("1,0", "0,1")),
    ],
)
@pytest.mark.parametrize(("directory", "label_header"), [("images", "kind"), ("{label}", "label"), ("{label}", "")])
def test_split_column_is_detected(header, values, directory, label_header):
    write_dataset(header, lambda index: values[index % 2], directory, label_header)
    assert get_test_indices("d") == list(range(1, IMAGE_COUNT, 2))
    assert not open_dataset(create_data_source("d", split_column="none")).source_splits.any()


@pytest.mark.parametrize(
    ("header", "format_cells"),
    [
        ("partition", lambda index: index % 3),
        ("valid", lambda index: index % 2),
        ("is_valid", lambda index: index > 3),
        ("is_valid", lambda index: index % 2 if index else ""),
        ("set", lambda index: ("train", "test", "later")[index % 3]),
        ("first,second", lambda index: f"{('train', 'test')[index % 2]},{('train', 'test')[index < 9]}"),
    ],
)
def test_ambiguous_split_column_is_refused(header, format_cells):
    write_dataset(header, format_cells)
    assert "--split-column" in get_cli_error("data", "d")


def test_named_split_column_is_used():
    write_dataset("valid", lambda index: index % 2)
    assert get_test_indices(create_data_source("d", split_column="valid")) == list(range(1, IMAGE_COUNT, 2))


def test_subject_that_crosses_source_splits_is_excluded_from_training():
    write_dataset("patient_id,set", lambda index: f"{index // 4},{'test' if index < 9 else 'train'}")
    splits = split_dataset(open_dataset("d"))
    assert get_test_indices("d") == list(range(9))
    assert sorted(get_file_indices(splits.dataset)[splits.get_indices(UNUSED)]) == [9, 10, 11]


@pytest.mark.parametrize("label", ["a|b", "a | c", "a;b", '"a, b"', "a b"])
def test_a_cell_with_several_labels_is_refused(label):
    write_dataset("age", lambda index: index)
    table = Path("d/metadata.csv")
    table.write_text(table.read_text(encoding="utf-8").replace("01.png,a", f"01.png,{label}"), encoding="utf-8")
    assert "line 3 has several labels" in get_cli_error("data", table)


@pytest.mark.parametrize("directories", [("Blue", "blue"), ("train/Blue", "test/blue"), ("1", "01")])
def test_class_directories_that_differ_in_spelling_are_refused(directories):
    for index, directory in enumerate(directories):
        Path("d", directory).mkdir(parents=True, exist_ok=True)
        create_smooth_image(index).save(Path("d", directory, f"{index}.png"))
    if len(list(Path("d").iterdir())) == 1:
        pytest.skip("The file system ignores case.")
    message = get_cli_error("data", "d")
    assert all(repr(Path(directory).name) in message for directory in directories)


def create_legacy_record(source):
    """Return the splits under LEGACY_RULES, and their record without the fields that were added since."""
    splits = split_dataset(open_dataset(DataSource(source, rules=LEGACY_RULES)))
    stored = json.loads(to_json(create_data_record(splits)))
    for name in ("reading_rules", "group_column", "split_column"):
        del stored[name]
    return splits, msgspec.convert(stored, DataRecord)


@pytest.mark.parametrize("kind", ["columns", "several labels", "spelling"])
def test_stored_run_uses_its_recorded_reading_rules(kind):
    write_dataset("tree_id,set", lambda index: f"{index // 4},{('train', 'test')[index % 2]}")
    table = Path("d/metadata.csv")
    if kind == "several labels":
        table.write_text(table.read_text(encoding="utf-8").replace(",b,", ",a|b,"), encoding="utf-8")
    elif kind == "spelling":
        table.unlink()
        for index, directory in enumerate(("train/Blue", "train/red", "test/blue")):
            Path("d", directory).mkdir(parents=True)
            shutil.move(f"d/images/{index:02}.png", Path("d", directory))
        shutil.rmtree("d/images")
    splits, record = create_legacy_record("d")
    with pytest.raises(ToolkitError):
        open_dataset("d")
    shutil.copytree("d", "moved")
    for dataset in (
        find_dataset(record, None, ignore_progress),
        open_dataset_for_model("moved", record, None, ignore_progress),
    ):
        assert dataset.fingerprint == record.fingerprint
        assert np.array_equal(restore_splits(dataset, record).assignment, splits.assignment)


def test_a_stored_cross_validation_keeps_its_folds():
    write_dataset("patient_id", lambda index: index // 4)
    dataset = find_dataset(create_legacy_record("d")[1], None, ignore_progress)
    ungrouped = open_dataset(create_data_source("d", group_column="none"))
    assert np.array_equal(*(assign_folds(candidate, np.arange(IMAGE_COUNT), 3) for candidate in (dataset, ungrouped)))


def test_a_run_records_its_columns_and_bench_reports_a_leaking_split(capsys):
    write_dataset("tree_id,valid", lambda index: f"{index // 4},{int(index >= 40)}")
    columns = {"group_column": "tree_id", "split_column": "valid"}
    run = toolkit.train("spp", "d", **columns, epochs=1, input_size=16, device="cpu", progress=True)
    assert "Grouped by the column tree_id: 48 images in 12 group(s)." in capsys.readouterr().err
    run_cli("export", "--precision", "fp32")
    bench = ("bench", "--precision", "fp32", "--provider", "cpu", *QUICK_TIMING_OPTIONS)
    for options in ((), ("--dataset", "d")):
        output = run_cli(*bench, *options).out
        assert "(8 test images)" in output
        assert "near-duplicates" not in output
    splits = restore_splits(find_dataset(run.record.data, None, ignore_progress), run.record.data)
    assignment = splits.assignment.copy()
    assignment[splits.get_indices(TEST)[0]] = TRAIN
    run.save_record(replace(run.record, data=create_data_record(replace(splits, assignment=assignment))))
    run_cli("export", "--precision", "fp32")
    assert "3 of the 7 test images have near-duplicates" in run_cli(*bench).out
