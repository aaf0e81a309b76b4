"""Pretrained weights are served with exactly their library's evaluation transform."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from support import run_cli, write_timm_weights
from timm.data import create_transform, resolve_data_config

import toolkit
from toolkit.data.decode import decode_image
from toolkit.data.resize import preprocess_batch, resize_batch
from toolkit.data.sources import open_dataset
from toolkit.models.loading import get_pretrained_info
from toolkit.models.sources import timm_models
from toolkit.records.preprocessing import DEFAULT_MAX_DECODE_SIDE, PreprocessingConfig

IMAGE_SHAPES = ((375, 500), (500, 333), (224, 224), (31, 47), (97, 641), (701, 259), (900, 1201))


def create_noise_image(shape, channel_count=3):
    pixels = np.random.default_rng(shape).integers(0, 256, (*shape, channel_count), np.uint8)
    return Image.fromarray(pixels.squeeze())


def list_distinct_timm_configurations():
    """One name for each crop mode, interpolation, and crop below, at or above 1. Also each non-square input."""
    names = {}
    for name in timm.list_pretrained():
        config = timm.get_pretrained_cfg(name)
        is_square = config.input_size[1] == config.input_size[2]
        names.setdefault((config.crop_mode, config.interpolation, np.sign(config.crop_pct - 1), is_square), name)
    return list(names.values())


def create_timm_transform(name, **overrides):
    config = resolve_data_config(overrides, timm.get_pretrained_cfg(name).to_dict())
    return create_transform(**config, normalize=False)


def assert_equal_pixels(preprocessing, size, transform):
    for image in [*map(create_noise_image, IMAGE_SHAPES), create_noise_image((60, 45), channel_count=1)]:
        pixels, _ = decode_image(image, preprocessing.get_max_decode_side(size))
        expected = transform(image.convert("RGB")).numpy()
        assert np.array_equal(preprocess_batch(pixels[None], preprocessing, size)[0], expected), image.size


@pytest.mark.parametrize("name", list_distinct_timm_configurations())
def test_pixels_equal_timm_transform(name):
    pretrained_info = get_pretrained_info(f"timm:{name}")
    assert_equal_pixels(pretrained_info.preparation, pretrained_info.shape, create_timm_transform(name))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 0.95, 1.0, 1.15])  # 224 / 0.95 is 235.8, which timm floors
@pytest.mark.parametrize("shape", [(224, 224), (65, 65), (48, 81)])
def test_pixels_equal_timm_transform_at_other_sizes(crop_mode, crop_pct, shape):
    name = "resnet18.a1_in1k"
    config = replace(timm.get_pretrained_cfg(name), crop_mode=crop_mode, crop_pct=crop_pct)
    transform = create_timm_transform(name, crop_mode=crop_mode, crop_pct=crop_pct, input_size=(3, *shape))
    assert_equal_pixels(timm_models._create_preprocessing_config(config), shape, transform)


def test_every_timm_configuration_has_a_preprocessing_config():
    configs = map(timm.get_pretrained_cfg, timm.list_pretrained())
    assert all(timm_models._create_preprocessing_config(config).crop == config.crop_pct for config in configs)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "efficientnet_b3", "inception_v3", "swin_v2_t", "maxvit_t"])
def test_pixels_equal_torchvision_transform(name):
    pretrained_info = get_pretrained_info(f"torchvision:{name}")
    preset = torchvision.models.get_model_weights(name).DEFAULT.transforms(mean=[0.0], std=[1.0])
    assert_equal_pixels(
        pretrained_info.preparation, pretrained_info.shape[0], lambda image: (preset(image) * 255).round()
    )


def test_stored_crop_keeps_bilinear_filter_and_rounding():
    stored = msgspec.json.decode(
        '{"channels": 3, "crop": 0.95, "resize": "bilinear-antialias"}', type=PreprocessingConfig
    )
    batch = decode_image(create_noise_image((708, 354)), None)[0][None]
    assert np.array_equal(preprocess_batch(batch, stored, 224), resize_batch(batch, (472, 236))[:, :, 124:348, 6:230])


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_exported_file_matches_timm_in_predict_and_on_a_data_set(crop_mode, tmp_path, monkeypatch):
    name = "test_resnet.r160_in1k"
    weights = write_timm_weights(name)
    config = replace(timm.get_pretrained_cfg(name), crop_mode=crop_mode, interpolation="bicubic")
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, config)
    monkeypatch.setattr(timm_models, "try_to_load_from_cache", lambda *_: weights)
    run_cli("export", "--module", f"timm:{name}", "--pretrained", "-o", "model.onnx")
    for index, shape in enumerate(IMAGE_SHAPES):
        (tmp_path / f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        create_noise_image(shape).save(tmp_path / f"data/{index % 2}/{index}.jpg")
    store = open_dataset("data", DEFAULT_MAX_DECODE_SIDE).images
    module = timm.create_model(name, checkpoint_path=weights).eval()
    transform = create_transform(**resolve_data_config(model=module))
    classifier = toolkit.Classifier("model.onnx", provider="cpu")
    assert classifier.model.preparation.crop_mode == crop_mode
    assert "bicubic" in classifier.model.describe_preprocessing()
    batch = store.load_batch(np.arange(len(store.paths)), classifier.model.preparation, 160, (160, 160))
    for path, pixels in zip(store.paths, batch, strict=True):
        with Image.open(path) as image, torch.no_grad():
            assert np.array_equal(pixels, create_timm_transform(name)(image).numpy())
            expected = module(transform(image)[None]).softmax(dim=1)[0]
        (prediction,) = classifier.predict(path)
        assert prediction.probability == pytest.approx(expected[prediction.index].item(), rel=1e-4)
