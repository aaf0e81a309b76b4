"""The final selection: timing noise, thread counts and the latency objective."""

from types import SimpleNamespace

import pytest
from support import run_cli, write_onnx_file

from toolkit.evaluation.timing import summarize_latency
from toolkit.tuning.config import DEFAULT_CONFIG
from toolkit.tuning.selection import select_fastest_within_noise


@pytest.mark.parametrize(
    "measurements",
    [[(1.0, 0.90, 1), (1.02, 0.91, 1), (1.2, 0.99, 1)], [(1.0, 0.90, 2), (1.02, 0.90, 1)]],
    ids=["higher accuracy", "fewer threads"],
)
def test_latencies_within_noise_are_ties(measurements):
    candidates = [
        SimpleNamespace(p50=ms, latency=summarize_latency([[ms]] * 10), accuracy=accuracy, threads=threads)
        for ms, accuracy, threads in measurements
    ]
    assert select_fastest_within_noise(candidates, DEFAULT_CONFIG) is candidates[1]


@pytest.mark.parametrize(
    ("ms_by_threads", "expected_threads"),
    [({1: 4, 2: 2, 3: 1}, 3), ({1: 4, 2: 2, 3: 3}, 2), ({1: 4, 2: 2, 3: 1.98}, 2), ({1: 4, 2: 3.85, 3: 5}, 1)],
)
def test_thread_search_selects_the_fewest_threads_that_are_clearly_fastest(
    use_fake_latencies, ms_by_threads, expected_threads
):
    use_fake_latencies(lambda candidate, _: ms_by_threads[candidate.threads])
    write_onnx_file("m.onnx", "g (float[1,3,8,8] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }")
    result = run_cli("tune", "m.onnx", "--provider", "cpu", "--threads", "1,2,3", "--json", "-").json
    assert {candidate["threads"] for candidate in result["candidates"]} == {1, 2, 3}
    assert result["chosen"]["threads"] == expected_threads


@pytest.mark.parametrize(("threads", "expected"), [("1", (20, 1)), ("1,2", (28, 2))])
def test_max_latency_selects_the_most_accurate_candidate_within_the_limit(
    runs_directory, use_fake_latencies, threads, expected
):
    use_fake_latencies(lambda candidate, _: candidate.size / candidate.threads / 100)
    options = "--max-latency", 0.21, "--minutes", 0.01, "--input-size", "12,20,28", "--threads", threads
    result = run_cli("tune", "residual5-sample", *options, "--provider", "cpu", "--json", "-").json
    chosen = result["chosen"]
    assert result["met_target"]
    assert (chosen["size"], chosen["threads"]) == expected
    assert all(candidate["acceptable"] == (candidate["p90_bound_ms"] <= 0.21) for candidate in result["candidates"])
    assert chosen["validation"] == max(c["validation"] for c in result["candidates"] if c["acceptable"])


def test_max_latency_times_enough_calls_for_a_p90_bound():
    write_onnx_file("m.onnx", "g (float[1,3,8,8] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }")
    result = run_cli("tune", "m.onnx", "--max-latency", 60_000, "--provider", "cpu", "--threads", 1, "--json", "-").json
    assert result["met_target"]
    assert result["chosen"]["p50_ms"] <= result["chosen"]["p90_ms"] < 60_000
