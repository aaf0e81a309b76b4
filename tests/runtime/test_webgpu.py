"""The GPU code on a real GPU provider, with Chromium's software adapter. Without that, these fail; they never skip."""

import ctypes
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from backend_checks import (
    RUN_DIRECTORY,
    assert_deployment_matches_the_cpu,
    assert_matches_the_cpu,
    assert_outputs_are_named,
    assert_threads_can_share,
    read_stored_export,
    write_channel_mean_model,
)
from support import QUICK_TIMING_OPTIONS, run_cli, write_onnx_file

from toolkit import ToolkitError
from toolkit.runtime.backends import choose_backend, list_default_backends
from toolkit.runtime.deployment import format_deployment
from toolkit.runtime.model import read_model
from toolkit.runtime.runner import Runner

pytestmark = pytest.mark.system
CHROMIUM = Path("/usr/lib/chromium")
MODES = ("plain", "pinned", "binding", "graph")


@pytest.fixture(scope="module")
def webgpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("xdg")))
        patch.setenv("VK_ICD_FILENAMES", str(CHROMIUM / "vk_swiftshader_icd.json"))
        # Chromium includes a Vulkan loader. Child processes find it by LD_LIBRARY_PATH; this one must load it.
        patch.setenv("LD_LIBRARY_PATH", str(CHROMIUM), prepend=":")
        ctypes.CDLL(str(CHROMIUM / "libvulkan.so.1"))
        yield choose_backend("webgpu")


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_matches_the_cpu(webgpu, mode):
    assert_matches_the_cpu(webgpu, mode)


@pytest.mark.parametrize("mode", MODES)
def test_threads_can_share_each_mode(webgpu, mode, tmp_path):
    assert_threads_can_share(webgpu, mode, tmp_path / "m.onnx")


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_returns_outputs_by_name(webgpu, mode, tmp_path):
    assert_outputs_are_named(webgpu, mode, tmp_path / "m.onnx")


def test_captured_graph_with_identity_output_reads_new_inputs(webgpu, tmp_path):
    runner = Runner(read_model(write_channel_mean_model(tmp_path / "m.onnx", "y = Identity(z)")), webgpu, 1, "graph")
    for pixel_value in (51, 204, 102):
        np.testing.assert_allclose(
            runner.compute_scores(np.full((1, 3, 8, 8), pixel_value, np.uint8)), pixel_value / 255, atol=1e-5
        )


def test_captured_graph_with_stale_output_is_rejected(webgpu, tmp_path, monkeypatch):
    runs = iter([onnxruntime.InferenceSession.run_with_iobinding])  # after the capture, a replay does nothing
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run_with_iobinding", lambda *args: next(runs, lambda *_: None)(*args)
    )
    runner = Runner(read_model(write_channel_mean_model(tmp_path / "m.onnx")), webgpu, 1, "graph")
    with pytest.raises(ToolkitError, match="ignores new images"):
        runner.get_call(1, (8, 8))


@pytest.mark.parametrize("mode", ["binding", "graph"])
def test_a_bound_mode_opens_one_session(webgpu, mode, monkeypatch):
    model = read_stored_export()
    sessions = []
    create_real_session = onnxruntime.InferenceSession

    def record_session(*args, **kwargs):
        sessions.append(create_real_session(*args, **kwargs))
        return sessions[-1]

    monkeypatch.setattr(onnxruntime, "InferenceSession", record_session)
    Runner(model, webgpu, 1, mode).get_call(1, (28, 28))
    assert [session.get_providers()[0] for session in sessions] == ["WebGpuExecutionProvider"]


def test_bench_times_every_mode_and_flags_the_software_adapter(webgpu):
    options = "--dataset", "sample", "--limit", 10, "--provider", "cpu,webgpu", "--profile", "--json", "-"
    cpu, gpu = run_cli("bench", RUN_DIRECTORY / "model.fp32.onnx", *options, *QUICK_TIMING_OPTIONS).json["rows"]
    assert (gpu["predictions"], gpu["on_cpu"], gpu["profile"]) == (cpu["predictions"], [], None)
    assert min(gpu["binding_p50_ms"], gpu["cuda_graph_p50_ms"]) > 0
    assert ["software adapter" in gpu["notes"][0], "not profiled" in gpu["notes"][1]] == [True, True]
    assert webgpu not in list_default_backends()


def test_matrix_product_cpu_fallback_is_reported(webgpu):
    weights = "<double[3, 2] w = {1, 2, 3, 4, 5, 6}>"  # WebGPU has no 64-bit floats
    body = "{ p = GlobalAveragePool(x) f = Flatten(p) d = Cast<to = 11>(f) m = MatMul(d, w) y = Cast<to = 1>(m) }"
    write_onnx_file("m.onnx", f"g (float[1, 3, 8, 8] x) => (float[1, 2] y) {weights} {body}")
    assert (
        "1 convolution(s) or matrix product(s) fell back to the CPU"
        in run_cli("bench", "m.onnx", "--provider", "webgpu", *QUICK_TIMING_OPTIONS).out
    )


def test_deployment_source_runs_with_each_setting(webgpu):
    for settings in webgpu.list_settings():
        lines = format_deployment(Runner(read_stored_export(), webgpu, 1).with_settings(settings), 28, (28, 28))
        (registration,) = (line for line in lines if "get_library_path" in line)
        lines.remove(registration)  # this process has already registered the provider
        namespace = assert_deployment_matches_the_cpu(lines)
        assert namespace["session"].get_providers()[0] == "WebGpuExecutionProvider"
        assert namespace["classifier"]._runner.config.provider_options == settings.provider_options


def test_provider_options_reach_the_provider(webgpu):
    with pytest.raises(ToolkitError, match=r"(?i)layout"):
        Runner(read_stored_export(), webgpu, 1, provider_options={"preferredLayout": "invalid"}).get_call(1, (28, 28))


def test_bench_detail_verifies_each_setting(webgpu):
    (row,) = run_cli(
        "bench", read_stored_export().path, "--provider", "webgpu", "--detail", "--json", "-", *QUICK_TIMING_OPTIONS
    ).json["rows"]
    assert [result["status"] for result in row["settings_results"]] == ["verified"] * 6
    assert row["settings_results"][-1]["settings"] == {"mode": "graph", "provider_options": {"preferredLayout": "NCHW"}}


def test_graph_with_control_flow_is_reported_and_not_chosen(webgpu, tmp_path):
    branches = """total = ReduceSum<keepdims = 0>(z) limit = Constant<value_float = 1.0>()
        bright = Greater(total, limit)
        y = If(bright) <then_branch = a () => (float[n, 3] p) { p = Sqrt(z) },
                        else_branch = b () => (float[n, 3] q) { q = Exp(z) }>"""
    path = write_channel_mean_model(tmp_path / "m.onnx", branches)
    result = run_cli("tune", path, "--provider", "webgpu", "--threads", 1, "--json", "-").json
    results = [item for candidate in result["candidates"] for item in candidate["settings_results"]]
    captured = [item for item in results if item["settings"]["mode"] == "graph"]
    assert [(item["status"], "control flow" in item["error"]) for item in captured] == [("failed", True)] * 2
    assert result["chosen"]["settings"]["mode"] != "graph"


def test_bench_times_concurrent_callers(webgpu, tmp_path):
    options = "--provider", "webgpu", "--input-size", 8, "--concurrency", 3, *QUICK_TIMING_OPTIONS, "--json", "-"
    (row,) = run_cli("bench", write_channel_mean_model(tmp_path / "m.onnx"), *options).json["rows"]
    assert (row["error"], row["concurrency"], row["samples"] % 3) == (None, 3, 0)
    assert row["images_per_s"] > 0
