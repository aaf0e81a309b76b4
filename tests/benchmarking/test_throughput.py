"""`bench --concurrency`, from the measurement to `compare` and the report."""

import csv
import json
import threading
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, get_cli_error, run_cli

import toolkit
from toolkit.benchmarking.settings import create_timing_task
from toolkit.benchmarking.target import create_timing_target
from toolkit.records.results import read_result
from toolkit.runtime.backends import BACKENDS
from toolkit.runtime.model import read_model
from toolkit.runtime.runner import Runner

MODEL_PATH = REPOSITORY_ROOT / "tests/format1/run/model.fp32.onnx"
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO has no wheel for this platform")


@pytest.fixture(scope="module")
def bench_output(tmp_path_factory):
    """The directory of bench.json and bench.csv, and the printed tables, for two precisions and two caller counts."""
    directory = tmp_path_factory.mktemp("throughput")
    options = "--dataset", "sample", "--limit", 20, "--provider", "cpu", "--concurrency", "1,3", "--end-to-end"
    outputs = "--json", directory / "bench.json", "--csv", directory / "bench.csv"
    models = MODEL_PATH, MODEL_PATH.with_name("model.int8.onnx")
    return directory, run_cli("bench", *models, *options, *QUICK_TIMING_OPTIONS, *outputs).out


def test_each_caller_count_is_a_row_in_every_output(bench_output):
    directory, output = bench_output
    rows = read_result(directory / "bench.json").rows
    assert [(row.precision, row.concurrency) for row in rows] == [("fp32", 1), ("fp32", 3), ("int8", 1), ("int8", 3)]
    assert rows[0].predictions == rows[1].predictions
    assert all(row.images_per_s > 0 and row.end_to_end_p50_ms > 0 for row in rows)
    assert rows[0].images_per_s == pytest.approx(1e3 * rows[0].samples / sum(map(sum, rows[0].rounds_ms)), rel=1e-3)
    csv_rows = csv.DictReader((directory / "bench.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["concurrency"] for row in csv_rows] == ["1", "3", "1", "3"]
    assert all(text in output for text in ("callers", "3 callers: p50 end to end", "Highest throughput: "))
    assert "1 caller(s) (" in output.splitlines()[-2]  # the fastest row is chosen by single-caller latency


def test_compare_pairs_rows_by_concurrency(bench_output):
    result = read_result(bench_output[0] / "bench.json")
    reordered = replace(result, rows=result.rows[::-1])
    for changes in (toolkit.compare(result, reordered), toolkit.compare(result, reordered, across="model")):
        assert sorted((change.old.concurrency, change.new.concurrency) for change in changes) == [
            *[(1, 1)] * 2,
            *[(3, 3)] * 2,
        ]
    path = bench_output[0] / "bench.json"
    assert "| img/s |" in run_cli("compare", path, path, "--markdown").out


def test_a_stored_result_pairs_with_the_single_caller_row():
    stored_path = next(REPOSITORY_ROOT.glob("tests/format3/trained/timm/results/bench-*.json"))
    stored = read_result(stored_path)
    assert "concurrency" not in json.loads(stored_path.read_bytes())["rows"][0]
    loaded_rows = tuple(replace(row, concurrency=4, p50_ms=100 * row.p50_ms) for row in stored.rows)
    changes = toolkit.compare(stored_path, replace(stored, rows=stored.rows + loaded_rows))
    assert changes.regressed == 0
    assert {(change.new.concurrency, change.remarks) for change in changes} == {(1, ()), (4, ("new",))}


def test_report_has_throughput_beside_the_single_caller_latency(bench_output):
    result = read_result(bench_output[0] / "bench.json")
    rows = [
        replace(row, p50_ms=1 / row.concurrency, p90_ms=2, p99_ms=7, images_per_s=900 * row.concurrency)
        for row in result.rows
    ]
    page = toolkit.report(replace(result, rows=tuple(rows))).path.read_text(encoding="utf-8")
    assert "1.00 ms on cpu, batch 1, 1 thread(s)<" in page
    assert "2,700 images/s, p99 7 ms; batch 1, 1 thread(s), 3 callers" in page
    assert "Tail latency against throughput" in page


@pytest.mark.parametrize(("provider", "session_count"), [("cpu", 1), pytest.param("openvino", 3, marks=needs_openvino)])
def test_callers_share_a_session_only_if_it_runs_them_in_parallel(provider, session_count):
    model = read_model(MODEL_PATH)
    tensors = create_timing_target(model).load_timing_batches(28, 1)
    backend_type = type(BACKENDS[provider])
    with mock.patch.object(backend_type, "open", autospec=True, side_effect=backend_type.open) as open_spy:
        task = create_timing_task(Runner(model, BACKENDS[provider], 1), tensors, (28, 28), 0.01, 3)
    assert (len(task.calls), open_spy.call_count) == (3, session_count)
    assert len({call(tensors[0]).tobytes() for call in task.calls}) == 1


@needs_openvino
def test_python_keyword_on_openvino():
    thread_count = threading.active_count()
    (row,) = toolkit.benchmark(MODEL_PATH, concurrency=[2], providers=["openvino"], seconds=0.01, detail=True)
    assert (row.error, row.concurrency, row.settings_results[0].status) == (None, 2, "verified")
    assert "own session" in row.notes[0]
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize("value", ["0", "two", "1025"])
def test_invalid_concurrency_is_rejected(value):
    assert "--concurrency" in get_cli_error("bench", MODEL_PATH, "--concurrency", value)
    assert not Path("trained").exists()
