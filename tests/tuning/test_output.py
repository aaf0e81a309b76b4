"""The tables that `tune` prints."""

from dataclasses import replace

import pytest
from support import REPOSITORY_ROOT

from toolkit.records.results import read_result
from toolkit.records.serving import ServingLatency
from toolkit.records.tune_results import StudentStatus
from toolkit.reporting.studies import build_tuning_tables


@pytest.fixture
def stored_result():
    (path,) = REPOSITORY_ROOT.glob("tests/format2/trained/timm/results/tune-*.json")
    return read_result(path)


def test_skipped_students_are_counted_in_one_line(stored_result):
    reasons = ["no time left", "low linear probe accuracy", "low linear probe accuracy"]
    skipped = [StudentStatus("skipped", 96, 1.0, f"not trained: {reason}", reason) for reason in reasons]
    result = replace(stored_result, students=(*skipped, StudentStatus("trained", 96, 2.0, "accepted")))
    students, *_, candidates = build_tuning_tables(result)
    assert [row[0] for row in students.rows] == ["trained"]
    assert "3 of 4 students were not trained: low linear probe accuracy (2), no time left (1)." in candidates.notes


def test_candidates_of_equal_accuracy_show_the_bounds_that_decided_them(stored_result):
    baseline = replace(stored_result.baseline, validation=1.0, p50_ms=3.0, frontier=True)
    rejected = replace(baseline, p50_ms=1.0, drop_bound=0.031, acceptable=False)
    chosen = replace(baseline, p50_ms=2.0, drop_bound=0.004)
    candidates = baseline, rejected, chosen
    result = replace(stored_result, keep_accuracy=0.99, baseline=baseline, chosen=chosen, candidates=candidates)
    *_, table = build_tuning_tables(result)
    assert [row[table.header.index("drop bound")] for row in table.rows] == ["3.10", "0.40", "-"]
    assert table.notes[0].endswith("The limit is 1.00.")
    assert not any("*" in cell for row in table.rows for cell in row)  # in `bench` it marks an untrained size
    assert not any("accuracy check" in note for note in table.notes)
    *_, table = build_tuning_tables(replace(result, candidates=(baseline, replace(rejected, acceptable=True))))
    assert any("accuracy check" in note for note in table.notes)


def test_a_result_stored_without_bounds_shows_its_stored_reasons(stored_result):
    (table,) = build_tuning_tables(stored_result)
    assert "drop bound" not in table.header
    assert sorted(row[-1] for row in table.rows) == sorted(candidate.fate for candidate in stored_result.candidates)


def test_the_time_from_an_image_to_its_class_is_given_beside_the_model_time(stored_result):
    baseline = replace(stored_result.baseline, serving=ServingLatency(14.0, 10.0, 4.0, (1080, 1920)))
    chosen = replace(baseline, p50_ms=1.0, serving=ServingLatency(5.0, 1.0, 4.0, (1080, 1920)))
    *_, table = build_tuning_tables(replace(stored_result, baseline=baseline, chosen=chosen))
    notes = " ".join(table.notes)
    assert "takes 5.00 ms, of which the model takes 1.00 ms. Decoding and resizing are most of it" in notes
    assert "The original takes 14.00 ms" in notes
