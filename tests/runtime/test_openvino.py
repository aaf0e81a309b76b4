import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from backend_checks import (
    RUN_DIRECTORY,
    assert_matches_the_cpu,
    assert_outputs_are_named,
    assert_threads_can_share,
    generate_images,
    read_stored_export,
    write_channel_mean_model,
)
from support import QUICK_TIMING_OPTIONS, create_color_image, get_cli_error, run_cli, write_onnx_file

import toolkit
from toolkit.records.results import read_result
from toolkit.runtime.backends import BACKENDS
from toolkit.runtime.backends.openvino import _import_openvino
from toolkit.runtime.model import ModelMetadataOverrides, read_model
from toolkit.runtime.runner import Runner

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO has no wheel for this platform")
OPENVINO = BACKENDS["openvino"]
FP32_PATH = RUN_DIRECTORY / "model.fp32.onnx"


def test_an_fp32_file_is_computed_in_fp32():
    assert_matches_the_cpu(OPENVINO, "plain")


def test_threads_can_share_a_runner(tmp_path):
    assert_threads_can_share(OPENVINO, "plain", tmp_path / "m.onnx")


@pytest.mark.parametrize("batch", [2, 100], ids=["copied", "zero-copy"])
def test_call_accepts_any_memory_order_and_does_not_modify_its_input(batch):
    tensor = read_stored_export().create_input_tensor(generate_images(batch))
    original = tensor.copy()
    call = Runner(read_stored_export(), OPENVINO, 1).get_call(batch, (28, 28))
    expected = call(tensor)
    assert not np.allclose(call(np.zeros_like(tensor)), expected)  # an earlier output is not overwritten
    tensor.flags.writeable = False
    for equal_tensor in (tensor, np.asfortranarray(tensor)):
        np.testing.assert_array_equal(call(equal_tensor), expected)
    np.testing.assert_array_equal(tensor, original)


@pytest.mark.parametrize("batch_size", [2, 400], ids=["copied", "zero-copy"])
def test_outputs_are_returned_by_name(batch_size, tmp_path):
    assert_outputs_are_named(OPENVINO, "plain", tmp_path / "m.onnx", batch_size)


def test_requested_output_is_returned(tmp_path):
    path = write_channel_mean_model(tmp_path / "m.onnx", "a = Neg(z) b = Identity(z)", "float[n, 3] a, float[n, 3] b")
    white = np.full((1, 3, 8, 8), 255, np.uint8)
    for name, sign in (("a", -1), ("b", 1)):
        assert Runner(read_model(path, overrides=ModelMetadataOverrides(output=name)), OPENVINO).compute_scores(
            white
        ).tolist() == [[sign] * 3]


def test_bench_compares_runtimes_and_reports_compute_precision():
    files = FP32_PATH, RUN_DIRECTORY / "model.int8.onnx"
    options = "--dataset", "sample", "--limit", 100, "--provider", "cpu,openvino", "--profile", "--json", "b.json"
    output = run_cli("bench", *files, *options, *QUICK_TIMING_OPTIONS).out
    result = read_result(Path("b.json"))
    compute_precisions = [(row.provider, row.computed_in and row.computed_in.split("+")[0]) for row in result.rows]
    assert compute_precisions == [("cpu", None), ("openvino", "fp32"), ("cpu", None), ("openvino", "int8")]
    assert not any("bf16" in (row.computed_in or "") for row in result.rows)
    assert result.rows[0].predictions == result.rows[1].predictions
    assert abs(result.rows[2].correct - result.rows[3].correct) <= 2
    assert any("Conv" in item.operator for item in result.rows[1].profile)
    assert f"OpenVINO {result.environment.versions['openvino']}" in output
    assert "ran in" in output


def test_bf16_runs_only_on_request():
    arguments = "bench", FP32_PATH, "--provider", "cpu,openvino", "--precision", "bf16", *QUICK_TIMING_OPTIONS
    if OPENVINO.with_bf16().get_unavailable_reason():
        assert "no bf16" in get_cli_error(*arguments)
        return
    (row,) = run_cli(*arguments, "--json", "-").json["rows"]
    assert (row["provider"], row["precision"], row["computed_in"][:4]) == ("openvino", "bf16", "bf16")
    create_color_image((90, 90, 90)).save("a.png")
    exact, rounded = (
        toolkit.Classifier(FP32_PATH, provider="openvino", precision=precision).predict("a.png")[0]
        for precision in (None, "bf16")
    )
    assert 0 < abs(exact.probability - rounded.probability) < 0.05
    result = run_cli("predict", "a.png", "--model", RUN_DIRECTORY, "--provider", "openvino", "--precision", "int8+bf16")
    assert "int8+bf16 at size 28 on openvino" in result.err


def test_unsupported_operator_is_named_in_the_error(tmp_path):
    body = "{ d = Det(x) y = Flatten(d) }"
    model = read_model(write_onnx_file(tmp_path / "m.onnx", f"det (float[n, 3, 8, 8] x) => (float[n, 3] y) {body}"))
    with pytest.raises(toolkit.ToolkitError, match=r"OpenVINO cannot load m\.onnx.*Det"):
        Runner(model, OPENVINO).get_call(1, (8, 8))


def test_deployment_code_matches_the_runner():
    runner = Runner(read_stored_export(), OPENVINO, 1)
    namespace = {"openvino": _import_openvino()}
    batch = generate_images(1, (30, 40))
    exec("\n".join(runner.generate_deployment_code((30, 40))), namespace)
    np.testing.assert_array_equal(
        namespace["request"].infer(runner.model.create_input_tensor(batch))[0], runner.compute_scores(batch)
    )


def test_no_telemetry_files_or_network_calls(tmp_path):
    code = f"""
import os, sys
def refuse(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request", "os.fork"):
        os._exit(3)
sys.addaudithook(refuse)
import numpy, toolkit
toolkit.Classifier({str(FP32_PATH)!r}, provider="openvino").predict(numpy.zeros((28, 28), "uint8"))
assert "openvino" in sys.modules and not any(name.startswith(("openvino_telemetry", "torch")) for name in sys.modules)
"""
    # OpenVINO disables telemetry if CI is set, which would hide a regression.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    subprocess.run([sys.executable, "-c", code], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


def test_missing_extra_is_reported():
    code = "import sys; sys.modules['openvino'] = None; from toolkit.commands import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "bench", FP32_PATH, "--provider", "openvino"], capture_output=True
    )
    assert (process.returncode, b"the extra openvino is not installed" in process.stderr) == (2, True)
