import json
from dataclasses import replace
from pathlib import Path

import pytest
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, get_cli_error, run_cli

import toolkit
from toolkit.records.results import read_result


@pytest.fixture
def write_edited_pair(sample_workflow):
    """A function that writes old.json with fixed latencies, and new.json after `edit`, and returns the command."""

    def write(edit):
        result = json.loads((sample_workflow[0] / "bench.json").read_bytes())
        for row in result["rows"]:
            row.update(p50_ms=1.0, p50_interval_ms=[0.99, 1.01])
        Path("old.json").write_text(json.dumps(result), encoding="utf-8")
        edit(result)
        Path("new.json").write_text(json.dumps(result), encoding="utf-8-sig")
        return "compare", "old.json", "new.json"

    return write


def set_latency(p50, half_width=0.01):
    return lambda result: result["rows"][0].update(p50_ms=p50, p50_interval_ms=[p50 - half_width, p50 + half_width])


def corrupt_predictions(count):
    def edit(result):
        predictions = result["rows"][0]["predictions"]
        labels = result["data"][0]["labels"]
        correct_indices = [index for index, label in enumerate(labels) if predictions[index] == label]
        for index in correct_indices[:count]:
            predictions[index] = (labels[index] + 1) % 10

    return edit


@pytest.mark.parametrize(
    ("edit", "expected_status", "expected_text"),
    [
        (set_latency(1.08), 0, "No regression"),
        (set_latency(1.15), 1, "REGRESSION: slower"),
        (set_latency(1.15, half_width=0.3), 0, "inconclusive: too noisy"),
        (set_latency(0.5), 0, "faster"),
        (corrupt_predictions(2), 0, "No regression"),
        (corrupt_predictions(12), 0, "1 of 12 rows are inconclusive"),
        (corrupt_predictions(30), 1, "30 lost"),
        (lambda result: result["rows"].pop(), 1, "vanished"),
        (lambda result: result["rows"][0].update(error="load error"), 1, "load error"),
    ],
)
def test_verdicts(write_edited_pair, edit, expected_status, expected_text):
    assert expected_text in run_cli(*write_edited_pair(edit), status=expected_status).out


def test_limit_options_and_only_change_the_verdict(write_edited_pair):
    run_cli(*write_edited_pair(set_latency(1.15)), "--max-slowdown", "20%")
    run_cli(*write_edited_pair(set_latency(1.15)), "--only", "accuracy")
    run_cli(*write_edited_pair(corrupt_predictions(30)), "--max-accuracy-drop", "3%", "--fail-on-inconclusive")
    assert "| ---" in run_cli(*write_edited_pair(corrupt_predictions(30)), "--only", "latency", "--markdown").out


def test_incomparable_results_are_rejected(write_edited_pair):
    other_processor_command = write_edited_pair(lambda result: result["environment"].update(processor="another"))
    assert "--only accuracy" in get_cli_error(*other_processor_command)
    run_cli(*other_processor_command, "--only", "accuracy")
    assert "different data" in get_cli_error(
        *write_edited_pair(lambda result: result["data"][0].update(fingerprint="other", image_ids=[]))
    )
    assert "in common" in get_cli_error(
        *write_edited_pair(lambda result: [row.update(threads=9) for row in result["rows"]])
    )
    assert "Upgrade" in get_cli_error(*write_edited_pair(lambda result: result.update(format=3)))
    assert "damaged" in get_cli_error(*write_edited_pair(lambda result: result.pop("rows")))


def test_single_model_results_are_paired_regardless_of_name(sample_workflow):
    files = [next(sample_workflow[0].glob(f"trained/{name}-sample/results/*.json")) for name in ("residual5", "spp")]
    assert "int8 at 40" in run_cli("compare", *files, "--only", "accuracy", "--max-accuracy-drop", "50%").out


def write_accuracy_pair(image_count, lost_count, gained_count):
    """Write two results of different files on `image_count` images, and return the command that compares them."""
    result = json.loads(next(REPOSITORY_ROOT.glob("tests/format2/trained/timm/results/bench-*.json")).read_bytes())
    result["data"][0].update(labels=[0] * image_count, unbalanced=False)
    errors = {"old": range(gained_count), "new": range(gained_count, gained_count + lost_count)}
    for name, indices in errors.items():
        predictions = [int(index in indices) for index in range(image_count)]
        result["rows"] = [result["rows"][0] | {"predictions": predictions, "model_sha256": name}]
        Path(f"{name}.json").write_text(json.dumps(result), encoding="utf-8")
    return "compare", "old.json", "new.json", "--only", "accuracy", "--markdown"


@pytest.mark.parametrize(
    ("counts", "expected", "statuses"),
    [
        ((500, 14, 6), "| -1.6 (-3.6 to +0.2) | inconclusive", (0, 1)),
        ((74, 0, 0), "| inconclusive", (0, 1)),
        ((5000, 5, 5), "| same |", (0, 0)),
        ((5000, 30, 45), "| no less accurate (30 lost, 45 gained)", (0, 0)),
        ((5000, 5, 85), "| more accurate", (0, 0)),
        ((5000, 85, 5), "| REGRESSION: less accurate", (1, 1)),
    ],
)
def test_accuracy_is_the_same_only_if_its_interval_is_within_the_limit(counts, expected, statuses):
    command = write_accuracy_pair(*counts)
    output = run_cli(*command, status=statuses[0]).out
    assert expected in output
    assert ("No regression" in output) == (statuses == (0, 0))
    run_cli(*command, "--fail-on-inconclusive", status=statuses[1])


def test_a_file_has_the_same_accuracy_as_itself_on_few_images():
    write_accuracy_pair(74, 0, 0)
    assert "same" in run_cli("compare", "old.json", "old.json", "--fail-on-inconclusive").out


def test_bench_times_the_reference_workload_in_each_round():
    model = REPOSITORY_ROOT / "tests/format1/run/model.fp32.onnx"
    run_cli(
        "bench",
        model,
        "--threads",
        "1,2",
        "--provider",
        "cpu",
        *QUICK_TIMING_OPTIONS,
        "--json",
        "old.json",
        "--csv",
        "old.csv",
    )
    result = read_result(Path("old.json"))
    assert all(len(row.reference_rounds_ms) == len(row.rounds_ms) for row in result.rows)
    assert [change.machine_slowdown for change in toolkit.compare(result, replace(result, created="later"))] == [0, 0]
    assert "reference" not in Path("old.csv").read_text(encoding="utf-8")
    Path("new.json").write_text(json.dumps(json.loads(Path("old.json").read_bytes()) | {"created": "later"}), "utf-8")
    assert "machine" in run_cli("compare", "old.json", "new.json").out
