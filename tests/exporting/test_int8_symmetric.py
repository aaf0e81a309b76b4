"""The symmetric int8 scheme: TensorRT's explicit-quantization rules, accuracy on the CPU, and the export interface."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from support import REPOSITORY_ROOT, get_cli_error, run_cli, write_class_directories, write_onnx_file
from torch import nn

import toolkit
from toolkit.data.dataset import TEST, TRAIN
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.exporting.int8.calibration import calibrate_activations, measure_channels
from toolkit.exporting.int8.placement import Topology
from toolkit.exporting.int8.qdq import Quantizer
from toolkit.exporting.int8.simplification import simplify_model
from toolkit.runtime.model import read_model
from toolkit.runtime.session import open_session

SYMMETRIC = ("--int8-scheme", "symmetric")
WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")
IMAGES = np.random.default_rng(0).random((24, 3, 4, 4), np.float32).repeat(4, 2).repeat(4, 3)


class InvertedResidual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(24, 48, 1), nn.BatchNorm2d(48), activation),
            *(nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.BatchNorm2d(48), activation),
            *(nn.Conv2d(48, 24, 1), nn.BatchNorm2d(24)),
        )

    def forward(self, x):
        return x + self.branch(x)


def build_mobile_network(activation, channel_count=3):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(channel_count, 24, 3, stride=2), nn.BatchNorm2d(24), activation, nn.MaxPool2d(2)),
        *(InvertedResidual(activation), InvertedResidual(activation), nn.Conv2d(24, 32, 1), nn.Conv2d(32, 128, 1)),
        *(activation, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 96), activation, nn.Linear(96, 10)),
    )


def run_graph(model, images, *, optimize=True):
    """With `optimize` off, no node is fused, so the result is the ONNX specification's on every CPU."""
    return open_session(model.SerializeToString(), optimize=optimize).run(None, {"image": images})[0]


def compute_relative_error(actual, expected):
    return (actual - expected).std() / expected.std(axis=0).mean()


def get_int_attribute(node, name, default=0):
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def assert_tensorrt_rules(model):
    """Check the requirements of TensorRT's ONNX parser and its Q/DQ placement advice. Return the int8 layers."""
    onnx.checker.check_model(model, full_check=True)
    nodes = model.graph.node
    producers = {name: node for node in nodes for name in node.output}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    int8_layers = []
    for node in nodes:
        assert node.domain == ""
        assert not node.op_type.startswith(("QLinear", "DynamicQuantize"))
        assert not node.op_type.endswith("Integer")
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert (scale.dtype, zero_point.dtype, zero_point.shape) == (np.float32, np.int8, scale.shape)
            assert np.all(np.isfinite(scale) & (scale > 0))
            assert not zero_point.any()
            assert node.input[0] in constants or scale.ndim == 0  # activations are quantized per tensor
        if node.op_type == "QuantizeLinear":
            for consumer in [other for other in nodes if node.output[0] in other.input]:
                assert (consumer.op_type, consumer.input[1:]) == ("DequantizeLinear", node.input[1:])
        elif node.op_type in WEIGHTED_OPERATORS and dequantized & set(node.input):
            assert set(node.input[:2]) <= dequantized
            weight_node = producers[node.input[1]]
            weight, scale = (constants[name] for name in weight_node.input[:2])
            output_axis = 0 if node.op_type == "Conv" or get_int_attribute(node, "transB") else 1
            assert get_int_attribute(weight_node, "axis", 1) == output_axis
            assert (weight.dtype, scale.shape) == (np.int8, (weight.shape[output_axis],))
            assert 2 * 255 * np.abs(weight.astype(int)).max() <= np.iinfo(np.int16).max  # no saturation without VNNI
            assert all(constants[bias].dtype == np.float32 for bias in node.input[2:])
            int8_layers.append(node)
        elif dequantized & set(node.input):
            assert node.op_type == "Add"
            (branch,) = set(node.input) - dequantized  # only the residual input is quantized
            assert producers[branch].op_type == "Conv"
    return int8_layers


def count_quantized_residuals(model):
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    return sum(node.op_type == "Add" and not dequantized.isdisjoint(node.input) for node in model.graph.node)


def assert_accuracy_is_kept(fp32_path, int8_path, minimum_accuracy):
    """Compare the files on the sample's test split, with ONNX Runtime's fused kernels and without them."""
    dataset = open_dataset("sample")
    indices = split_dataset(dataset).get_indices(TEST)[:600]
    images = dataset.images.array[indices].astype(np.float32) / 255
    expected = run_graph(onnx.load(fp32_path), images)
    fp32_accuracy = np.mean(expected.argmax(1) == dataset.labels[indices])
    assert fp32_accuracy > minimum_accuracy
    for optimize in (True, False):
        actual = run_graph(onnx.load(int8_path), images, optimize=optimize)
        assert np.mean(actual.argmax(1) == dataset.labels[indices]) >= fp32_accuracy - 0.01
        assert compute_relative_error(actual, expected) < 0.1


def test_builtin_network_meets_tensorrt_rules_and_keeps_accuracy():
    run = Path(shutil.copytree(REPOSITORY_ROOT / "trained/reference/residual13-fashion-mnist", "run"))
    report = toolkit.export(run, dataset="sample", precision="fp32,int8", int8_scheme="symmetric")
    fp32, int8 = report.written
    assert (fp32.int8_scheme, int8.int8_scheme, int8.settings) == (None, "symmetric", "")
    assert {gate.verdict for gate in int8.gates} == {"passed"}
    assert [read_model(file.path).card.get_int8_scheme() for file in report.written] == [None, "symmetric"]
    model = onnx.load(int8.path)
    assert len(assert_tensorrt_rules(model)) >= 11
    assert count_quantized_residuals(model) >= 4
    assert_accuracy_is_kept(fp32.path, int8.path, 0.85)


def test_trained_mobile_network_meets_tensorrt_rules_and_keeps_accuracy():
    dataset, network = open_dataset("sample"), build_mobile_network(nn.Hardswish(), channel_count=1)
    train_indices = split_dataset(dataset).get_indices(TRAIN)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for indices in np.random.default_rng(0).choice(train_indices, (200, 32)):
        logits = network(torch.tensor(dataset.images.array[indices]) / 255)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, torch.tensor(dataset.labels[indices]).long()).backward()
        optimizer.step()
    options = {"input_size": 28, "channels": 1, "normalize": "none"}
    toolkit.export_model(network, "fp32.onnx", **options)
    toolkit.export_model(network, "int8.onnx", **options, precision="int8", int8_scheme="symmetric", dataset="sample")
    model = onnx.load("int8.onnx")
    group_counts = [get_int_attribute(node, "group", 1) for node in assert_tensorrt_rules(model)]
    assert group_counts == [1, 48, 1, 1, 48, 1, 1, 1, 1]  # all but the stem and the small classifier
    assert count_quantized_residuals(model) == 2
    assert_accuracy_is_kept("fp32.onnx", "int8.onnx", 0.6)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.SiLU()], ids=str)
def test_fused_kernels_match_unfused_graph_with_any_layer_in_fp32(activation):
    network = build_mobile_network(activation)
    for _ in range(30):  # fit the batch norms' running statistics
        network(torch.tensor(IMAGES))
    toolkit.export_model(network, "m.onnx", 16, normalize="none")
    original = onnx.load("m.onnx")
    expected = run_graph(original, IMAGES)
    quantizer = Quantizer(simplify_model(original), lambda: [IMAGES], "symmetric")
    assert compute_relative_error(run_graph(quantizer.quantize([]), IMAGES), expected) < 1e-3
    selected = quantizer.select_layers()
    for fp32_layer in (None, *selected):
        layers = [name for name in selected if name != fp32_layer]
        model = quantizer.quantize(layers)
        assert len(assert_tensorrt_rules(model)) == len(layers)
        unfused = run_graph(model, IMAGES, optimize=False)
        assert compute_relative_error(unfused, expected) < 0.15
        assert compute_relative_error(run_graph(model, IMAGES), unfused) < 0.01


def test_largest_weights_and_activations_do_not_saturate():
    """Equal weights and white images give the largest sums that the int16 pairs of an AVX2 kernel must hold."""
    weight = "{" + ",".join(["1"] * 32 * 32) + "}"
    body = "c = Conv(image, w) d = Conv(c, w) p = GlobalAveragePool(d) y = Flatten(p)"
    text = f"g (float[n,32,4,4] image) => (float[n,32] y) <float[32,32,1,1] w = {weight}> {{ {body} }}"
    images = np.ones((2, 32, 4, 4), np.float32)
    quantizer = Quantizer(onnx.load(write_onnx_file("m.onnx", text)), lambda: [images], "symmetric")
    model = quantizer.quantize(quantizer.select_layers())
    assert len(assert_tensorrt_rules(model)) == 2
    assert run_graph(model, images) == pytest.approx(32 * 32, rel=1e-3)


@pytest.mark.parametrize(("low", "high"), [(0, 2), (-2, 0.5), (-0.5, 2)])
def test_symmetric_range_covers_larger_magnitude(low, high):
    topology = Topology(
        onnx.load(write_onnx_file("m.onnx", "g (float[n,1,h,w] x) => (float[n,1,h,w] y) { y = Identity(x) }"))
    )
    batches = [np.random.default_rng(0).uniform(low, high, (1, 1, 99, 99)).astype(np.float32)]
    channels = measure_channels(topology, topology.graph.outputs, lambda: batches)
    (parameters,) = calibrate_activations(topology, channels, {}, lambda: batches, symmetric=True).values()
    assert (parameters.zero_point, 127 * parameters.scale) == (0, pytest.approx(2, abs=0.01))


@pytest.fixture
def export_command(tmp_path):
    """The arguments that quantize a bare file, which classifies colors, to m.int8.onnx."""
    write_class_directories(tmp_path / "colors", {"red": 30, "green": 30, "blue": 30})
    body = "c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p)"
    weights = "<float[3,3,1,1] w = {9,0,0, 0,9,0, 0,0,9}>"
    write_onnx_file("m.onnx", f"g (float[1,3,8,8] x) => (float[1,3] y) {weights} {{ {body} }}")
    return "export", "m.onnx", "--dataset", "colors", "--classes", "red,green,blue", "--precision", "int8"


def test_changing_scheme_replaces_file_and_default_card_has_no_scheme_key(export_command):
    path = Path("m.int8.onnx")
    run_cli(*export_command)
    default_bytes = path.read_bytes()
    assert "int8_scheme" not in json.loads({item.key: item.value for item in onnx.load(path).metadata_props}["toolkit"])
    assert read_model(path).card.get_int8_scheme() == "asymmetric"
    assert "from asymmetric to symmetric" in run_cli(*export_command, *SYMMETRIC).out
    assert read_model(path).card.get_int8_scheme() == "symmetric"
    assert len(assert_tensorrt_rules(onnx.load(path))) == 1
    assert "was replaced" not in run_cli(*export_command, *SYMMETRIC).out
    assert "from symmetric to asymmetric" in run_cli(*export_command).out
    assert path.read_bytes() == default_bytes


def test_failed_scheme_keeps_other_schemes_file():
    """A constant channel sets the range. The signal is then half a symmetric step, but a whole asymmetric step."""
    write_class_directories(Path("colors"), {"red": 30, "green": 30, "blue": 30})
    body = "s = Add(x, offset) c = Conv(s, w, b) p = GlobalAveragePool(c) y = Flatten(p)"
    constants = "<float[3,1,1] offset = {0,0,254}, float[2,3,1,1] w = {9,0,0, 0,9,0}, float[2] b = {0,0}>"
    write_onnx_file("m.onnx", f"g (float[1,3,8,8] x) => (float[1,2] y) {constants} {{ {body} }}")
    shutil.rmtree("colors/blue")
    command = "export", "m.onnx", "--dataset", "colors", "--classes", "red,green", "--precision", "int8"
    run_cli(*command)
    default_bytes = Path("m.int8.onnx").read_bytes()
    message = get_cli_error(*command, *SYMMETRIC)
    assert "int8 was not written" in message
    assert "its int8 scheme is asymmetric, not symmetric" in message
    assert Path("m.int8.onnx").read_bytes() == default_bytes


def test_scheme_makes_int8_a_required_precision():
    shutil.copytree(REPOSITORY_ROOT / "trained/reference/spp-mnist", "run")  # its data set is not available
    assert "int8 was not written" in run_cli("export", "run", *SYMMETRIC, status=1).out


def test_invalid_scheme_is_refused(export_command):
    assert "Add int8 to --precision" in get_cli_error(*export_command[:-1], "fp16", *SYMMETRIC)
    with pytest.raises(toolkit.ToolkitError, match="Choose from asymmetric, symmetric"):
        toolkit.export("m.onnx", dataset="colors", int8_scheme="signed")
    with pytest.raises(toolkit.ToolkitError, match="precisions to export are fp32"):
        toolkit.export_model(nn.Flatten(), "module.onnx", int8_scheme="symmetric")
