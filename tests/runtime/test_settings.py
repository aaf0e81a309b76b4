"""Session settings in `measure_settings`, `bench --detail` and `tune`, on the CPU provider."""

import textwrap
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from backend_checks import assert_deployment_matches_the_cpu, read_stored_export, write_channel_mean_model
from support import QUICK_TIMING_OPTIONS, run_cli

from toolkit.benchmarking.settings import measure_settings
from toolkit.exporting.precisions import iterate_fp16_attempts
from toolkit.records.results import read_result
from toolkit.records.settings import SessionSettings, select_fastest
from toolkit.runtime import session
from toolkit.runtime.backends import BACKENDS, CPU, choose_backend
from toolkit.runtime.backends.providers import Cpu
from toolkit.runtime.model import read_model

BEST_SETTINGS = SessionSettings("pinned", {"fast": "1"})


class FaultyCpu(Cpu):
    """The CPU provider with extra options. A call is slow without `fast`, and fastest with the faulty options."""

    def __init__(self):
        super().__init__(session.CPU)
        self.tunable_options = {"fast": "1", "stale": "1", "unsupported": "1"}

    def __reduce__(self):
        return Cpu, (session.CPU,)  # the subprocess check cannot import this module

    def open(self, config):
        load = super().open(config)

        def load_faulty(shape):
            if "unsupported" in config.provider_options:
                raise RuntimeError("no kernel for this option")
            loaded = load(shape)
            stale_output = loaded.call(np.zeros(shape, config.dtype))

            def call(tensor):
                if "stale" in config.provider_options:
                    return stale_output
                time.sleep(0 if "fast" in config.provider_options else 0.01)
                return loaded.call(tensor)

            return replace(loaded, call=call)

        return load_faulty


@pytest.fixture
def faulty_cpu(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", FaultyCpu())
    return BACKENDS["cpu"]


def write_fp16(scale=1.0):
    """The stored export in fp16, with its last layer's weights multiplied by `scale`."""
    graph = onnx.load(read_stored_export().path)
    last_layer = [node for node in graph.graph.node if node.op_type in ("Gemm", "MatMul")][-1]
    (weights,) = (tensor for tensor in graph.graph.initializer if tensor.name == last_layer.input[1])
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * scale, weights.name))
    onnx.save(next(iterate_fp16_attempts(graph))[1], "model.fp16.onnx")
    return read_model(Path("model.fp16.onnx"))


def extract_source(output):
    """The indented lines under the heading "Deploy"."""
    lines = output[output.index("\nDeploy") :].splitlines()[2:]
    return textwrap.dedent("\n".join(line for line in lines if line.startswith("  "))).splitlines()


@pytest.mark.parametrize(
    ("name", "precisions"),
    [("cpu", ("fp32", "fp16", "int8")), pytest.param("cuda", ("fp32", "fp16"), marks=pytest.mark.gpu)],
)
def test_each_setting_of_each_precision_is_verified_and_timed(name, precisions):
    backend = choose_backend(name)
    models = [write_fp16() if precision == "fp16" else read_stored_export(precision) for precision in precisions]
    results = measure_settings(models, backend, (32, 40), seconds=0.01)
    expected = [(precision, settings, "verified") for precision in precisions for settings in backend.list_settings()]
    assert [(result.precision, result.settings, result.status) for result in results] == expected, results
    assert all(result.p50_ms > 0 for result in results)


def test_fp16_is_compared_with_fp32():
    results = measure_settings([read_stored_export(), write_fp16(scale=1.5)], CPU, (28, 28), seconds=0.01)
    assert {(result.precision, result.status) for result in results} == {("fp32", "verified"), ("fp16", "mismatch")}


def test_failed_and_mismatched_settings_are_reported_and_not_selected(faulty_cpu):
    results = measure_settings([read_stored_export()], faulty_cpu, (28, 28), seconds=0.01)
    for result in results:
        options = result.settings.provider_options
        assert result.status == (
            "failed" if "unsupported" in options else "mismatch" if "stale" in options else "verified"
        )
        assert (result.p50_ms is None) == (result.error is not None) == (result.status != "verified")
    assert select_fastest(results).settings == BEST_SETTINGS


def test_bench_detail_prints_the_fastest_verified_settings_as_source_that_runs(faulty_cpu):
    output = run_cli(
        "bench",
        read_stored_export().path,
        "--provider",
        "cpu",
        "--input-size",
        28,
        "--detail",
        "--json",
        "b.json",
        *QUICK_TIMING_OPTIONS,
    ).out
    assert "Fastest settings: fp32 on cpu, pinned fast=1," in output
    assert "fp32 on cpu, pinned stale=1: the outputs differ" in output
    assert "fp32 on cpu, pinned unsupported=1: no kernel for this option" in output
    namespace = assert_deployment_matches_the_cpu(extract_source(output))
    assert namespace["classifier"]._runner.config.provider_options == BEST_SETTINGS.provider_options
    (row,) = read_result(Path("b.json")).rows
    assert select_fastest(row.settings_results).settings == BEST_SETTINGS


def test_bench_times_settings_only_with_detail():
    command = "bench", read_stored_export().path, "--provider", "cpu", "--json", "-", *QUICK_TIMING_OPTIONS
    assert run_cli(*command).json["rows"][0]["settings_results"] is None
    assert len(run_cli(*command, "--detail").json["rows"][0]["settings_results"]) == len(CPU.list_settings())


def test_tune_stores_and_prints_the_settings_that_it_chose(faulty_cpu):
    options = "--provider", "cpu", "--threads", 1, "--normalize", "0/0.5", "--json", "tune.json"
    output = run_cli("tune", write_channel_mean_model(Path("m.onnx")), *options).out
    result = read_result(Path("tune.json"))
    assert (result.chosen.settings, result.baseline.settings) == (BEST_SETTINGS, SessionSettings())
    assert {item.status for item in result.chosen.settings_results} == {"verified", "mismatch", "failed"}
    assert "Session settings: pinned fast=1." in output
    with pytest.warns(UserWarning, match="does not record"):
        exec("\n".join(extract_source(output)), namespace := {})
    runner = namespace["classifier"]._runner
    assert SessionSettings(runner.mode, runner.config.provider_options) == BEST_SETTINGS
    np.testing.assert_allclose(runner.compute_scores(np.full((1, 3, 8, 8), 255, np.uint8)), 2**0.5, rtol=1e-5)
    np.testing.assert_allclose(namespace["run"](np.full((1, 3, 8, 8), 4, np.float32)), 2, rtol=1e-5)


def test_classifier_source_is_left_out_when_it_cannot_preprocess_as_measured():
    command = "bench", write_channel_mean_model(Path("m.onnx")), "--provider", "cpu", "--detail", *QUICK_TIMING_OPTIONS
    assert "toolkit.Classifier" in run_cli(*command).out
    output = run_cli(*command, "--bgr").out
    assert "InferenceSession" in output
    assert "toolkit.Classifier" not in output
