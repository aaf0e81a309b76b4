import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from support import QUICK_TIMING_OPTIONS, get_cli_error, run_cli

import toolkit
from toolkit.benchmarking.target import BenchTarget
from toolkit.benchmarking.verdict import list_limit_violations
from toolkit.records.results import read_result
from toolkit.records.runs import find_run
from toolkit.runtime import session
from toolkit.runtime.backends import CUDA

REQUIRED_ROW_FIELDS = (
    "model precision provider height width batch_size threads "
    + "correct total top1 p50_ms p90_ms p99_ms samples images_per_s"
)
BENCH_SPP_COMMAND = ("bench", "spp-sample", "--limit", 50, "--provider", "cpu", *QUICK_TIMING_OPTIONS)


def test_json_has_the_required_fields_and_raw_measurements(runs_directory, tmp_path):
    result = json.loads((tmp_path / "bench.json").read_bytes())
    assert (result["format"], len(result["rows"])) == (2, 12)
    assert result["environment"]["versions"]["onnxruntime"]
    for row in result["rows"]:
        assert set(REQUIRED_ROW_FIELDS.split()) <= row.keys()
        labels = next(data["labels"] for data in result["data"] if data["model"] == row["model"])
        assert row["correct"] == np.equal(row["predictions"], labels).sum()
        assert row["total"] == 2000
        assert row["top1_interval"][0] < row["top1"] < row["top1_interval"][1]
        assert row["samples"] == sum(map(len, row["rounds_ms"]))
        assert (row["outside_trained_sizes"], row["enlarged"]) == (row["height"] == 64, row["height"] > 28)
        assert all(
            row[key] > 0 for key in ("load_ms", "first_call_ms", "alternating_p50_ms", "host_memory_mb", "file_bytes")
        )
    spp_rows = [row for row in result["rows"] if (row["model"], row["height"]) == ("spp-sample", 28)]
    expected_multiply_adds = 26 * 26 * 16 * 9 + 11 * 11 * 32 * 144 + 672 * 512 + 5120
    assert [(row["parameters"], row["multiply_adds"]) for row in spp_rows] == [(354_506, expected_multiply_adds)] * 2
    assert len(list(runs_directory.glob("*/results/bench-*.json"))) == 2


def test_table_fits_80_columns_and_ends_with_a_recommendation(sample_workflow):
    lines = sample_workflow[3].out.splitlines()
    assert max(map(len, lines[1:-2])) <= 80
    assert lines[-2].startswith("In this table, the fastest within 1%")
    assert lines[-1].endswith("toolkit tune")
    assert "* outside the trained sizes" in lines
    assert "Using residual5-sample, spp-sample" in sample_workflow[3].err


def test_accuracy_matches_the_training_result(runs_directory):
    (row,) = toolkit.benchmark("residual5-sample", precisions=["fp32"], providers=["cpu"], limit=1500, seconds=0.01)
    assert abs(row.correct - find_run("residual5-sample").record.results[0].correct) <= 1


def test_sweep_scores_each_size_once_and_continues_after_a_failed_row(runs_directory, monkeypatch):
    scored_sizes = []
    predict_top_k = BenchTarget.predict_top_k

    def record_size(target, runner, size):
        scored_sizes.append(size)
        return predict_top_k(target, runner, size)

    monkeypatch.setattr(BenchTarget, "predict_top_k", record_size)
    options = "--precision", "fp32", "--input-size", "4,native", "--batch-size", "1,3", "--threads", "1,2"
    rows = list(csv.DictReader(run_cli(*BENCH_SPP_COMMAND, *options, "--csv", "-", status=1).out.splitlines()))
    assert [(row["height"], "smallest" in row["error"]) for row in rows] == [("4", True), ("28", False)] * 4
    assert scored_sizes == ["native"]


def test_row_error_contains_no_absolute_path(runs_directory, monkeypatch):
    monkeypatch.setenv("TOOLKIT_RUNS", str(runs_directory))
    (runs_directory / "spp-sample/model.int8.onnx").write_bytes(b"damaged")
    outcome = run_cli(*BENCH_SPP_COMMAND, "--json", "-", status=1)
    assert outcome.json["rows"][1]["error"].startswith(".../model.int8.onnx is damaged")
    assert "pytest" not in outcome.out


def test_interrupt_returns_partial_results(runs_directory, monkeypatch):
    predict_top_k = BenchTarget.predict_top_k

    def interrupt_at_size_40(target, runner, size):
        if size == 40:
            raise KeyboardInterrupt
        return predict_top_k(target, runner, size)

    monkeypatch.setattr(BenchTarget, "predict_top_k", interrupt_at_size_40)
    result = run_cli(*BENCH_SPP_COMMAND, "--precision", "fp32", "--input-size", "28,40", "--json", "-", status=130).json
    assert result["interrupted"]
    assert [(row["p50_ms"] > 0, row["total"]) for row in result["rows"]] == [(True, 50), (True, None)]


def test_detail_profile_and_end_to_end(runs_directory):
    output = run_cli(*BENCH_SPP_COMMAND, "--precision", "fp32", "--detail", "--profile", "--end-to-end").out
    for expected_text in ("load ms", "MMAC", "time by operator", "Conv", "end to end"):
        assert expected_text in output


def test_limits_pass_and_fail(runs_directory):
    arguments = (*BENCH_SPP_COMMAND, "--precision", "int8")
    assert "PASS" in run_cli(*arguments, "--max-latency", 1e5, "--min-accuracy", "10%").out
    assert "over 1e-06" in run_cli(*arguments, "--max-latency", 1e-6, status=1).out
    assert "under 100" in run_cli(*arguments, "--min-accuracy", 1, status=1).out


def test_max_latency_applies_to_the_p90_upper_bound(sample_workflow):
    result = read_result(sample_workflow[0] / "bench.json")
    row = replace(result.rows[0], p90_ms=1.0, rounds_ms=((1.0,) * 59 + (2.0,) * 5,))
    assert "up to 2 ms" in list_limit_violations(replace(result, rows=(row,)), 1.5, None)[0]
    assert not list_limit_violations(
        replace(result, rows=(replace(row, rounds_ms=((1.0,) * 590 + (2.0,) * 40,)),)), 1.5, None
    )


def test_invalid_options_are_rejected_before_measuring(runs_directory):
    assert "GB" in get_cli_error(*BENCH_SPP_COMMAND, "--input-size", 8000, "--batch-size", 10_000)
    assert "Unknown provider" in get_cli_error("bench", "--provider", "abacus")
    assert "Cannot write" in get_cli_error(*BENCH_SPP_COMMAND, "--json", "bench.json/x.json")
    if CUDA.get_unavailable_reason():
        assert "cannot run" in get_cli_error("bench", "--provider", "cuda")


def test_unavailable_provider_raises_instead_of_falling_back(runs_directory):
    if not CUDA.get_unavailable_reason():
        pytest.skip("CUDA works here")
    with pytest.raises(toolkit.ToolkitError, match="cuda"):
        session.open_session(runs_directory / "spp-sample/model.fp32.onnx", session.CUDA)


def test_cpu_fallback_nodes_are_listed(runs_directory):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    cpu_session = onnxruntime.InferenceSession(runs_directory / "spp-sample/model.fp32.onnx", options, [session.CPU])
    cpu_session.get_providers = lambda: [session.CUDA, session.CPU]
    assert len(session.list_cpu_fallback_nodes(cpu_session)) == 4
