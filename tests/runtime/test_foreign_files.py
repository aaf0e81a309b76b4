import sys

import numpy as np
import onnx
import pytest
from support import (
    COLORS,
    QUICK_TIMING_OPTIONS,
    create_color_image,
    get_cli_error,
    get_test_data_path,
    run_cli,
    write_class_directories,
    write_onnx_file,
)

import toolkit

# Each model predicts the brightest channel.
CHANNEL_MEAN_GRAPHS = {
    "dynamic": "g (float[n,3,h,w] pixels) => (float[n,3] y) { p = GlobalAveragePool(pixels) y = Flatten(p) }",
    "fixed batch": "g (float[4,3,16,16] x) => (float[4,3,1,1] y) { y = GlobalAveragePool(x) }",
    "nhwc uint8": "g (uint8[n,h,w,3] x) => (float[n,3] y) <int64[2] a = {1,2}> "
    "{ f = Cast<to=1>(x) y = ReduceMean<keepdims=0>(f, a) }",
    "fp16": "g (float16[?,3,?,?] x) => (float[?,?] y) { f = Cast<to=1>(x) p = GlobalAveragePool(f) y = Flatten(p) }",
}


@pytest.fixture
def color_dataset(tmp_path):
    return write_class_directories(tmp_path / "d", dict.fromkeys(COLORS, 3))


def run_bench(*arguments, status=0):
    return run_cli("bench", *arguments, "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-", status=status)


@pytest.mark.parametrize("kind", CHANNEL_MEAN_GRAPHS)
def test_each_input_format_is_preprocessed_correctly_and_reported(color_dataset, kind):
    result = run_bench(
        write_onnx_file("m.onnx", CHANNEL_MEAN_GRAPHS[kind]), "--dataset", color_dataset, "--classes", "red,green,blue"
    )
    assert [(row["correct"], row["total"]) for row in result.json["rows"]] == [(9, 9)]
    assert "Using: RGB" in result.err


def test_without_data_only_latency_is_measured():
    (row,) = run_bench(write_onnx_file("m.onnx", CHANNEL_MEAN_GRAPHS["dynamic"])).json["rows"]
    assert (row["top1"], row["correct"], row["height"]) == (None, None, 224)
    assert row["p50_ms"] > 0


def test_mean_std_and_bgr_options(color_dataset):
    arguments = write_onnx_file("m.onnx", CHANNEL_MEAN_GRAPHS["dynamic"]), "--dataset", color_dataset
    assert run_bench(*arguments, "--bgr").json["rows"][0]["correct"] == 9  # class order: blue, green, red
    result = run_bench(*arguments, "--bgr", "--mean", "0,1,1", "--std", "0.5")
    assert result.json["rows"][0]["predictions"] == [0] * 9
    assert "mean 0,1,1 and deviation 0.5" in result.err
    assert "255" in get_cli_error("bench", *arguments, "--mean", "123")


def test_external_data(tmp_path):
    model = onnx.load(
        write_onnx_file(
            "m.onnx",
            "g (float[n,3,h,w] x) => (float[n,3] y) { p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, m) }",
        )
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, dtype=np.float32), "m"))
    (tmp_path / "in").mkdir()
    onnx.save(model, "in/m.onnx", save_as_external_data=True, size_threshold=0)
    (row,) = run_bench("in/m.onnx").json["rows"]
    assert (row["parameters"], row["multiply_adds"]) == (9, 9)
    with pytest.warns(UserWarning, match="Using"):
        assert toolkit.Classifier("in/m.onnx").predict(create_color_image(COLORS["blue"]))[0].label == "2"


def test_failure_at_a_declared_size_is_reported_in_its_row():
    write_onnx_file("m.onnx", "g (float[n,3,h,w] x) => (float[1,48] y) <int64[2] s = {1,48}> { y = Reshape(x, s) }")
    rows = run_bench("m.onnx", "--input-size", "4,5", status=1).json["rows"]
    assert rows[0]["error"] is None
    assert "cannot take input [1, 3, 5, 5]" in rows[1]["error"]


@pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX signal")
def test_runtime_crash_is_reported_in_its_row(tmp_path, monkeypatch):
    crash_script = """
import os, signal, onnxruntime
real = onnxruntime.InferenceSession.run
def run(self, names, feed):
    if feed["pixels"].shape[2] == 5:
        os.kill(os.getpid(), signal.SIGFPE)
    return real(self, names, feed)
onnxruntime.InferenceSession.run = run
"""
    (tmp_path / "sitecustomize.py").write_text(crash_script, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rows = run_bench(write_onnx_file("m.onnx", CHANNEL_MEAN_GRAPHS["dynamic"]), "--input-size", "5,6", status=1).json[
        "rows"
    ]
    assert "crashed" in rows[0]["error"]
    assert rows[1]["p50_ms"] > 0


def test_non_classifier_ambiguous_and_corrupt_files_are_rejected(tmp_path):
    assert "4-D" in get_cli_error(
        "bench", write_onnx_file("a.onnx", "g (float[n,9] x) => (float[n,9] y) { y = Relu(x) }")
    )
    assert "--layout" in get_cli_error(
        "bench", write_onnx_file("b.onnx", "g (float[n,c,h,w] x) => (float[n,c,h,w] y) { y = Relu(x) }")
    )
    (tmp_path / "c.onnx").write_bytes(b"not a model")
    assert "cannot load c.onnx" in get_cli_error("bench", "c.onnx")


def test_model_zoo_mnist_has_its_known_accuracy():
    (row,) = run_bench(get_test_data_path("mnist-8.onnx"), "--dataset", get_test_data_path("mnist")).json["rows"]
    assert (row["correct"], row["total"], row["multiply_adds"]) == (9890, 10_000, 786_560)
