"""int8 for networks whose time goes to matrix products over tokens."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from torch import nn

import toolkit
from toolkit.exporting.int8.qdq import Quantizer
from toolkit.exporting.int8.simplification import simplify_model
from toolkit.runtime.session import open_session

IMAGES = np.random.default_rng(0).random((32, 3, 4, 4), np.float32).repeat(4, 2).repeat(4, 3)
WIDTH = 128


def add_outlier_channels(normalization, projection):
    """Make some outputs of `normalization` 30 times larger, as in pretrained transformers."""
    normalization.bias.data.normal_(std=0.1)
    for parameter in normalization.parameters():
        parameter.data[:2] *= 30
    projection.weight.data[:, :2] /= 30


def create_vit(channel_count=3):
    return timm.models.VisionTransformer(16, 4, channel_count, 10, embed_dim=WIDTH, depth=1, num_heads=2, init_values=1)


def create_vit_with_outliers():
    network = create_vit()
    (block,) = network.blocks
    add_outlier_channels(block.norm1, block.attn.qkv)
    add_outlier_channels(block.norm2, block.mlp.fc1)
    block.mlp.fc1.bias.data.normal_(std=0.1)
    return network


def create_convnext():
    block = timm.models.convnext.ConvNeXtBlock(64, ls_init_value=1)
    add_outlier_channels(block.norm, block.mlp.fc1)
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 2, 2), timm.layers.LayerNorm2d(64), block, timm.layers.LayerNorm2d(64)),
        *(nn.Conv2d(64, 64, 2, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


class PostNormMixer(nn.Module):
    """Its residual stream is also a projection's input, and its classifier is a MatMul after a normalization."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 4, 4)
        self.stem_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.head_norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 100, bias=False)
        add_outlier_channels(self.stem_norm, self.mlp[0])
        add_outlier_channels(self.head_norm, self.head)

    def forward(self, x):
        tokens = self.stem_norm(self.stem(x).flatten(2).mT)
        return self.head_norm((tokens + self.mlp(tokens)).mean(1)) @ self.head.weight.T


NETWORKS = {"vit": create_vit_with_outliers, "convnext": create_convnext, "post-norm": PostNormMixer}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    path = tmp_path_factory.mktemp("transformers") / "model.onnx"
    exported = {}
    for name, create_network in NETWORKS.items():
        torch.manual_seed(0)
        toolkit.export_model(create_network(), path, 16, normalize="none")
        exported[name] = onnx.load(path)
    return exported


def create_quantizer(graph, scheme="asymmetric"):
    return Quantizer(simplify_model(graph), lambda: [IMAGES], scheme)


def quantize_all_layers(graph, scheme="asymmetric"):
    quantizer = create_quantizer(graph, scheme)
    return quantizer.quantize(quantizer.select_layers())


def compute_tensor(graph, name="logits", images=IMAGES):
    model = onnx.ModelProto()
    model.CopyFrom(graph)
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=name))
    return open_session(model.SerializeToString()).run(None, {"image": images})[0]


def compute_relative_error(graph, reference):
    expected = compute_tensor(reference)
    return (compute_tensor(graph) - expected).std() / expected.std(axis=0).mean()


def count_fused_operators(graph):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    options.log_severity_level = 3
    onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)


@pytest.mark.parametrize("name", NETWORKS)
def test_rewrites_and_equalization_preserve_fp32_outputs(graphs, name):
    assert compute_relative_error(create_quantizer(graphs[name]).quantize([]), graphs[name]) < 1e-3


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric"])
@pytest.mark.parametrize("name", ["vit", "convnext"])
def test_equalization_reduces_the_error_from_outlier_channels(graphs, name, scheme, monkeypatch):
    model = quantize_all_layers(graphs[name], scheme)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    monkeypatch.setattr("toolkit.exporting.int8.equalization.MAX_FACTOR", 1)
    unequalized = quantize_all_layers(graphs[name], scheme)
    assert compute_relative_error(model, graphs[name]) < 0.5 * compute_relative_error(unequalized, graphs[name])


def test_projections_and_gelu_fuse(graphs):
    operators = count_fused_operators(quantize_all_layers(graphs["vit"]))
    assert (operators["MatMulIntegerToFloat"], operators["Erf"]) == (4, 0)


def test_gelu_fuses_in_fp32(graphs):
    assert count_fused_operators(graphs["vit"])["Erf"] == 0


def test_projections_run_in_int8_with_a_pinned_shape(graphs, tmp_path):
    graph = quantize_all_layers(graphs["vit"])
    (image_input,) = graph.graph.input
    dimensions = zip(image_input.type.tensor_type.shape.dim, IMAGES.shape, strict=True)
    overrides = {dimension.dim_param: length for dimension, length in dimensions if dimension.dim_param}
    session = open_session(graph.SerializeToString(), dimension_overrides=overrides, profile_prefix=tmp_path / "trace")
    session.run(None, {image_input.name: IMAGES})
    events = json.loads(Path(session.end_profiling()).read_bytes())
    assert overrides
    assert sum(event.get("args", {}).get("op_name") == "MatMulIntegerToFloat" for event in events) == 4


def test_stem_and_depthwise_convolutions_before_a_normalization_stay_in_fp32(graphs):
    layers = create_quantizer(graphs["convnext"]).layers.values()
    assert [layer.weight.shape for layer in layers if layer.is_convolution] == [(64, 64, 2, 2)]


def test_logits_do_not_depend_on_other_images_in_the_batch(graphs):
    model = quantize_all_layers(graphs["vit"])
    alone = compute_tensor(model, images=IMAGES[:1] / 4)
    batched = compute_tensor(model, images=np.concatenate([IMAGES[:1] / 4, IMAGES]))
    assert batched[:1] == pytest.approx(alone, abs=1e-4)


def test_residual_stream_is_not_quantized(graphs):
    nodes = quantize_all_layers(graphs["post-norm"]).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert [node.op_type for node in nodes if dequantized & set(node.input)] == ["MatMul"] * 3


def test_embedding_keeps_its_name_and_values(graphs):
    graph = graphs["post-norm"]
    embedding_name = graph.graph.node[-1].input[0]
    expected = compute_tensor(graph, embedding_name)
    actual = compute_tensor(quantize_all_layers(graph), embedding_name)
    assert actual == pytest.approx(expected, rel=0.01, abs=0.01)


def test_vit_passes_the_accuracy_check_with_every_projection_in_int8():
    torch.manual_seed(0)
    options = {"channels": 1, "normalize": "none", "precision": "int8", "dataset": "sample"}
    (file,) = toolkit.export_model(create_vit(1), "vit.onnx", 16, **options).written
    assert (file.settings, [result.verdict for result in file.gates]) == ("", ["passed"])
    assert count_fused_operators(onnx.load(file.path))["MatMulIntegerToFloat"] == 4
