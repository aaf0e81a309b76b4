"""Layers that an int8 file leaves in fp32 must run in fp32, although ONNX Runtime can quantize them as it loads."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import toolkit
from toolkit.exporting.int8.qdq import Quantizer
from toolkit.exporting.int8.simplification import simplify_model
from toolkit.runtime.session import open_session

IMAGES = np.random.default_rng(0).random((24, 3, 4, 4), np.float32).repeat(4, 2).repeat(4, 3)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 1)),
        *(nn.Conv2d(32, 32, 1), nn.ConvTranspose2d(32, 32, 2), nn.Conv2d(32, 128, 1), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 96), nn.Linear(96, 128), nn.Linear(128, 5)),
    )
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    toolkit.export_model(network, path, 16, normalize="none")
    return simplify_model(onnx.load(path))


def count_int8_weights(model):
    return sum(tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1 for tensor in model.graph.initializer)


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric"])
def test_the_runtime_quantizes_no_fp32_layer(graph, scheme):
    quantizer = Quantizer(graph, lambda: [IMAGES], scheme)
    layers = quantizer.select_layers()
    for fp32_layer in (None, *layers):
        model = quantizer.quantize([name for name in layers if name != fp32_layer])
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = "optimized.onnx"
        options.log_severity_level = 3
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        optimized = onnx.load("optimized.onnx")
        assert count_int8_weights(optimized) == count_int8_weights(model), fp32_layer
        actual, expected = (
            open_session(model.SerializeToString(), optimize=optimize).run(None, {"image": IMAGES})[0]
            for optimize in (True, False)
        )
        assert np.abs(actual - expected).max() < 0.01 * np.abs(expected).max(), fp32_layer
