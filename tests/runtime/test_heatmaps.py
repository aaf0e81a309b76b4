from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import write_onnx_file

from toolkit.data.resize import preprocess_batch
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.runtime.heatmaps import resize_heatmap
from toolkit.runtime.model import read_model


@pytest.fixture
def model():
    text = "net (float[N, 1, H, W] x) => (float[N, 1, 1, 1] y) { y = GlobalAveragePool(x) }"
    return read_model(write_onnx_file(Path("model.onnx"), text))


@pytest.mark.parametrize(
    ("crop", "crop_mode"), [(None, None), (0.875, None), (0.7, "center"), (0.8, "squash"), (1.0, "border")]
)
def test_heatmap_returns_to_position_in_image(model, crop, crop_mode):
    preparation = PreprocessingConfig(1, crop=crop, crop_mode=crop_mode)
    image = np.zeros((1, 1, 200, 330), np.uint8)
    image[..., 50:70, 200:220] = 255
    network_input = preprocess_batch(image, preparation, 64)[0, 0].astype(np.float32)
    heatmap = resize_heatmap(network_input, (200, 330), replace(model, preparation=preparation), 64)
    center = [np.average(indices, weights=heatmap) for indices in np.indices(heatmap.shape)]
    assert center == pytest.approx([59.5, 209.5], abs=3)  # half a pixel of the input


def test_cropped_margins_and_empty_map_are_zero(model):
    model = replace(model, preparation=PreprocessingConfig(1, crop=1.0))
    heatmap = resize_heatmap(np.ones((2, 2), np.float32), (2, 6), model, 8)
    assert heatmap.tolist() == [[0, 0, 1, 1, 0, 0]] * 2
    assert not resize_heatmap(np.zeros((2, 2), np.float32), (2, 6), model, 8).any()
