"""The quantizer, on ONNX graphs."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import (
    QUICK_TIMING_OPTIONS,
    REPOSITORY_ROOT,
    get_cli_error,
    get_test_data_path,
    run_cli,
    write_class_directories,
    write_onnx_file,
)
from timm.layers import SqueezeExcite
from torch import nn

import toolkit
from toolkit.exporting.int8.calibration import calibrate_activations, measure_channels
from toolkit.exporting.int8.covariance import CovarianceEstimator
from toolkit.exporting.int8.placement import Layer, Topology
from toolkit.exporting.int8.qdq import Quantizer
from toolkit.exporting.int8.search import generate_layer_subsets
from toolkit.exporting.int8.simplification import simplify_model
from toolkit.exporting.int8.weights import quantize_weights
from toolkit.exporting.precisions import iterate_int8_attempts
from toolkit.models.networks import BuiltInNetwork
from toolkit.runtime.locate import open_model
from toolkit.runtime.session import open_session
from toolkit.tuning.search_space import create_small_students

IMAGES = (
    torch.rand(24, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    .repeat_interleave(4, 2)
    .repeat_interleave(4, 3)
    .numpy()
)


class MobileBlock(nn.Module):
    """A residual block with a depthwise convolution, whose channels differ a hundredfold."""

    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.act, self.head = nn.Conv2d(3, 32, 3), activation, nn.Conv2d(32, 32, 1)
        self.block = nn.Sequential(
            nn.Conv2d(32, 32, 1), activation, nn.Conv2d(32, 32, 3, 1, 1, groups=32), activation, nn.Conv2d(32, 32, 1)
        )
        self.last = nn.Linear(32, 5)
        channel_scales = torch.logspace(0, 2, 32)
        self.block[0].weight.data *= channel_scales.view(-1, 1, 1, 1)
        self.block[2].weight.data /= channel_scales.view(-1, 1, 1, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.last(self.act(self.head(x + 20 * self.block(x))).mean((2, 3)))


def export_graph(module, channels=3):
    toolkit.export_model(module, "m.onnx", 16, normalize="none", channels=channels)
    return onnx.load("m.onnx")


def compute_logits(graph):
    return open_session(graph.SerializeToString()).run(None, {"image": IMAGES})[0]


def count_fused_operators(graph):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)


def compute_relative_error(graph, expected):
    return (compute_logits(graph) - expected).std() / expected.std(axis=0).mean()


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.SiLU()], ids=str)
def test_equalization_preserves_fp32_outputs_and_every_convolution_fuses(activation, tmp_path):
    graph = export_graph(MobileBlock(activation))
    expected = compute_logits(graph)
    quantizer = Quantizer(simplify_model(graph), lambda: [IMAGES])
    assert compute_relative_error(quantizer.quantize([]), expected) < 1e-3
    _, int8_graph = next(iterate_int8_attempts(graph, lambda: [IMAGES], None))
    onnx.checker.check_model(int8_graph, full_check=True)
    assert compute_relative_error(int8_graph, expected) < 0.1
    operators = count_fused_operators(int8_graph)
    assert (operators["QLinearConv"], operators["Conv"]) == (5, 0)


@pytest.mark.parametrize(("student_index", "fp32_layer_count"), [(2, 1), (4, 0)])
def test_hidden_layer_fuses_and_grayscale_stem_stays_in_fp32_unless_pooled(student_index, fp32_layer_count):
    graph = export_graph(BuiltInNetwork(replace(create_small_students(32)[student_index], channels=1)), 1)
    operators = count_fused_operators(next(iterate_int8_attempts(graph, lambda: [IMAGES[:, :1]], None))[1])
    assert (operators["QLinearConv"], operators["QGemm"], operators["FusedGemm"]) == (3 - fp32_layer_count, 1, 0)


def test_factors_of_a_gated_tensor_are_applied_to_its_gate():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 32, 3)
    stem.weight.data *= torch.logspace(0, 2, 32).view(-1, 1, 1, 1)
    layers = stem, nn.SiLU(), SqueezeExcite(32), nn.Conv2d(32, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    graph = export_graph(nn.Sequential(*layers))
    quantizer = Quantizer(simplify_model(graph), lambda: [IMAGES])
    (gated,) = quantizer.equalization.gated
    assert quantizer.equalization.factors[gated].max() > 4
    assert compute_relative_error(quantizer.quantize([]), compute_logits(graph)) < 1e-3


def test_equalization_reduces_the_error(monkeypatch):
    graph = export_graph(MobileBlock(nn.ReLU()))
    errors = []
    for max_factor in (16, 1):
        monkeypatch.setattr("toolkit.exporting.int8.equalization.MAX_FACTOR", max_factor)
        errors.append(
            compute_relative_error(next(iterate_int8_attempts(graph, lambda: [IMAGES], None))[1], compute_logits(graph))
        )
    assert errors[0] < 0.7 * errors[1]


def test_pooled_tensor_read_by_a_branch_does_not_abort_the_runtime():
    torch.manual_seed(0)
    graph = export_graph(BuiltInNetwork(create_small_students(16)[2]))
    assert "If" in {node.op_type for node in graph.graph.node}
    assert (
        compute_relative_error(next(iterate_int8_attempts(graph, lambda: [IMAGES], None))[1], compute_logits(graph))
        < 0.3
    )


def test_calibration_clips_a_rare_outlier():
    topology = Topology(
        onnx.load(write_onnx_file("m.onnx", "g (float[n,1,h,w] x) => (float[n,1,h,w] y) { y = Relu(x) }"))
    )
    values = np.random.default_rng(0).random((1, 1, 400, 400), np.float32)
    values[0, 0, 0, 0] = 8

    def batches():
        return [values] + [values.clip(0, 1)] * 200

    (parameters,) = calibrate_activations(
        topology, measure_channels(topology, topology.graph.outputs, batches), {}, batches
    ).values()
    assert parameters.zero_point == 0
    assert 1 < 255 * parameters.scale < 4


@given(st.integers(0, 99), st.sampled_from([(8, 3, 3), (8, 1, 5), (8, 12, 1), (8, 12, 3)]), st.booleans())
def test_rounding_keeps_the_mean_output_and_stays_within_seven_bits(seed, shape, has_covariance):
    rng = np.random.default_rng(seed)
    output_channels, input_channels, kernel_size = shape
    weight = rng.normal(size=(output_channels, input_channels, kernel_size, kernel_size)).astype(np.float32)
    mean = rng.random(input_channels)
    mixing = rng.normal(size=(1, input_channels, 2))
    covariance = mixing @ mixing.mT if has_covariance else None
    quantized = quantize_weights(
        Layer(onnx_ir.node("Conv", []), weight, np.ones(output_channels)), 1e-3, mean, covariance
    )
    assert np.abs(quantized.weight).max() <= 64
    actual = (quantized.weight.sum(axis=(2, 3)) @ mean + quantized.bias * 1e-3) * quantized.scales
    assert actual == pytest.approx(weight.sum(axis=(2, 3)) @ mean + 1, abs=1e-3)


@pytest.mark.parametrize(("channel_count", "kernel_size"), [(80, 1), (80, 3), (600, 1)])
def test_compensation_halves_the_output_error_of_correlated_channels(channel_count, kernel_size):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(channel_count, 16))
    calibration, unseen = (100 + mixing @ rng.normal(size=(400, 16, 48))).astype(np.float32).reshape(2, 200, -1, 48)
    estimator = CovarianceEstimator(calibration[0].mean(axis=1))
    for batch in np.split(calibration, 4):
        estimator.add_batch(batch)
    weight = rng.normal(size=(16, channel_count, kernel_size, kernel_size)).astype(np.float32)
    errors = []
    for covariance in (estimator.compute_covariance(), None):
        quantized = quantize_weights(Layer(onnx_ir.node("Conv", []), weight, None), 1, np.zeros(0), covariance)
        weight_error = weight - quantized.weight * quantized.scales.reshape(-1, 1, 1, 1)
        errors.append(np.tensordot(weight_error, unseen - 100, (1, 1)).std())
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("images", [IMAGES[:1], IMAGES[:1].repeat(5, 0), 0 * IMAGES], ids=["one", "equal", "black"])
def test_calibration_images_without_variance_give_finite_logits(images):
    _, graph = next(iterate_int8_attempts(export_graph(MobileBlock(nn.ReLU())), lambda: [images], None))
    assert np.isfinite(compute_logits(graph)).all()


def test_class_specific_channels_are_not_clipped_on_unseen_classes():
    """Each image strongly activates a few of many channels, so most channels are weak on all calibration images."""
    rng = np.random.default_rng(0)
    images = 0.05 * rng.random((80, 512, 2, 2), np.float32)
    for image in images:
        image[rng.integers(512, size=2)] = rng.uniform(1, 4)
    body = "a = Conv(image, u) b = Relu(a) c = Conv(b, w) y = Flatten(c)"
    graph = onnx.load(write_onnx_file("m.onnx", f"g (float[n,512,2,2] image) => (float[n,32] y) {{ {body} }}"))
    weights = {"u": np.eye(512).reshape(512, 512, 1, 1), "w": rng.normal(size=(32, 512, 2, 2))}
    graph.graph.initializer.extend(
        onnx.numpy_helper.from_array(weights[name].astype(np.float32), name) for name in "uw"
    )
    _, int8_graph = next(iterate_int8_attempts(graph, lambda: [images[:40]], None))
    expected, actual = (
        open_session(model.SerializeToString()).run(None, {"image": images[40:]})[0] for model in (graph, int8_graph)
    )
    assert (actual - expected).std() < 0.1 * expected.std(axis=0).mean()


def test_most_sensitive_layers_fall_back_to_fp32_first():
    subsets = list(generate_layer_subsets(list("abcdefgh"), lambda layers: {"c": 0.5, "g": 0.2}.get(layers[0], 0)))
    assert [set("abcdefgh") - set(layers) for layers in subsets[:3]] == [set(), {"c"}, {"c", "g"}]


def test_standalone_file_is_quantized_without_torch(runs_directory):
    Path("trained/residual5-sample/model.fp32.onnx").rename("other.onnx")
    arguments = "export", "other.onnx", "--dataset", "sample", "--precision", "int8"
    process = subprocess.run(
        [sys.executable, "-X", "importtime", REPOSITORY_ROOT / "cli.py", *arguments],
        capture_output=True,
        encoding="utf-8",
    )
    assert "passed" in process.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert (open_model("other.int8.onnx").precision, open_model("other.int8.onnx").is_verified) == ("int8", True)
    assert "--dataset" in get_cli_error("export", "other.onnx")
    assert "overwrite" in get_cli_error(*arguments, "-o", "other.onnx")


def test_calibration_rejects_wrong_preprocessing(tmp_path):
    write_class_directories(tmp_path / "d", {"red": 30, "green": 30, "blue": 30})
    body = "c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p)"
    weights = "<float[3,3,1,1] w = {0,0,9, 0,9,0, 9,0,0}>"
    write_onnx_file(
        "m.onnx",
        f"g (float[1,3,8,8] x) => (float[1,3] y) {weights} {{ {body} }}",
    )
    arguments = "export", "m.onnx", "--dataset", "d", "--classes", "red,green,blue", "--precision", "int8"
    assert "--bgr" in get_cli_error(*arguments)
    run_cli(*arguments, "--bgr")
    assert (
        run_cli("bench", "m.int8.onnx", "--dataset", "d", "--bgr", *QUICK_TIMING_OPTIONS, "--json", "-").json["rows"][
            0
        ]["top1"]
        == 1
    )
    write_class_directories(tmp_path / "other", {"a": 20, "b": 20})
    run_cli("export", "m.onnx", "--dataset", "other", "--precision", "int8")  # other classes: agreement alone
    assert open_model("m.int8.onnx").card.gates[0].measure == "agreement"


def test_model_zoo_mnist_keeps_its_accuracy():
    run_cli(
        "export",
        get_test_data_path("mnist-8.onnx"),
        "--dataset",
        get_test_data_path("mnist"),
        "--precision",
        "int8",
        "-o",
        "q.onnx",
    )
    (row,) = toolkit.benchmark(
        "q.onnx", dataset=str(get_test_data_path("mnist")), seconds=0.01, progress=lambda _: None
    )
    assert (row.precision, row.correct) == ("int8", pytest.approx(9890, abs=15))
