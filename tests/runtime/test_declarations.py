"""The settings that third-party ONNX files declare: Hugging Face's JSON files, image metadata, ZipMap and scaling."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import (
    COLORS,
    QUICK_TIMING_OPTIONS,
    create_color_image,
    get_cli_error,
    run_cli,
    write_class_directories,
    write_onnx_file,
)

import toolkit
from toolkit.data.resize import load_input
from toolkit.errors import ToolkitError
from toolkit.files import compute_file_sha256
from toolkit.progress import ignore_progress
from toolkit.records.normalization import Normalization
from toolkit.runtime.model import ModelMetadataOverrides, read_model

MEAN, STD = [0.9, 0.1, 0.1], [0.2, 0.3, 0.4]
CONFIG = {"model_type": "vit", "num_channels": 3, "id2label": {"2": "blue", "0": "red", "1": "green"}}
PROCESSOR = {"size": {"height": 20, "width": 20}, "image_mean": MEAN, "image_std": STD}
IMAGE_METADATA = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}


def write_linear_model(path, signature, weights, bias, prefix="", *, suffix="logits = Identity(z)"):
    """Write a model whose tensor `z` is a linear function of the channel means of `x`."""
    values = [",".join(str(float(value)) for value in np.ravel(array)) for array in (weights, bias)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = f"""<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 1]>
        g {signature} <float[3,3,1,1] w = {{{values[0]}}}, float[3] b = {{{values[1]}}}>
        {{ {prefix} c = Conv(x, w, b) p = GlobalAveragePool(c) z = Flatten(p) {suffix} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return Path(path)


def set_metadata(path, metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_json(path, value):
    Path(path).write_text(json.dumps(value), encoding="utf-8")


def write_optimum_export(path="hf/model.onnx", config=CONFIG, processor=PROCESSOR, axes="n,c,h,w", name="pixel_values"):
    """With `PROCESSOR`'s normalization the model selects the brightest channel. Without it, it always selects red."""
    signature = f"(float[{axes}] {name}) => (float[n,3] logits)"
    write_linear_model(path, signature, 10 * np.diag(STD), 10 * np.array(MEAN), f"x = Identity({name})")
    for file_name, value in (("config.json", config), ("preprocessor_config.json", processor)):
        if value is not None:
            write_json(Path("hf", file_name), value)
    return Path(path)


def write_custom_vision_export(labels='classlabels_strings=["red","green","blue"]', key_type="string"):
    signature = f"(float[n,3,16,16] x) => (string[n,1] classLabel, seq(map({key_type}, float)) loss)"
    suffix = f"""y = Softmax(z) loss = ai.onnx.ml.ZipMap<{labels}>(y) i = ArgMax<axis=1>(y)
        classLabel = ai.onnx.ml.LabelEncoder<classes_strings=["red","green","blue"]>(i)"""
    path = write_linear_model("cv/model.onnx", signature, np.eye(3)[::-1] * 10 / 255, [0, 0, 0], suffix=suffix)
    return set_metadata(path, IMAGE_METADATA)


def write_keras_export():
    prefix = "k = Constant<value=float{0.00392156862}>() s = Mul(image, k) x = Transpose<perm=[0,3,1,2]>(s)"
    signature = "(float[n,16,16,3] image) => (float[n,3] logits)"
    return write_linear_model("keras/model.onnx", signature, 10 * np.eye(3), [0, 0, 0], prefix)


EXPORTS = {"optimum": write_optimum_export, "custom vision": write_custom_vision_export, "keras": write_keras_export}


def list_class_options(exporter):
    Path("labels.txt").write_text("0 red\n1 green\n2 blue\n", encoding="utf-8")
    return ("--classes", "labels.txt") if exporter == "keras" else ()


def assert_reference_predictions(path, tolerance=1e-3, **keywords):
    """Each model's logits are 10 times the channel means in 0..1, if its input is preprocessed correctly."""
    classifier = toolkit.Classifier(path, provider="cpu", progress=ignore_progress, **keywords)
    for name, color in COLORS.items():
        (prediction,) = classifier.predict(Image.new("RGB", (30, 24), color))
        exponentials = np.exp(10 * np.array(color) / 255)
        assert prediction.label == name
        assert prediction.probability == pytest.approx(exponentials.max() / exponentials.sum(), abs=tolerance)


@pytest.fixture
def colors(tmp_path):
    return write_class_directories(tmp_path / "colors", dict.fromkeys(COLORS, 14))


@pytest.mark.parametrize(
    ("exporter", "message"),
    [
        ("optimum", "class names from hf/config.json; the resizing and pixel scaling from hf/preprocessor_config.json"),
        ("custom vision", "from its ZipMap; the pixel scaling and channel order from its ONNX image metadata"),
        ("keras", "pixel scaling from its first operators"),
    ],
)
def test_commands_apply_and_report_the_declared_settings(colors, exporter, message):
    path = EXPORTS[exporter]()
    options = (*list_class_options(exporter), "--provider", "cpu")
    bench = run_cli("bench", path, "--dataset", colors, *options, *QUICK_TIMING_OPTIONS, "--json", "-")
    (row,) = bench.json["rows"]
    assert (row["top1"], row["height"]) == (1, 20 if exporter == "optimum" else 16)
    assert compute_file_sha256(path) in bench.out
    mistakes = run_cli("mistakes", path, "--dataset", colors, *options)
    assert "misclassifies 0 of" in mistakes.out
    predict = run_cli("predict", colors / "blue" / "0.png", "--model", path, *options)
    assert "  blue 99" in predict.out
    for result in (bench, mistakes, predict):
        assert message in result.err.replace("\\", "/")
        assert "does not record" not in result.err
    assert_reference_predictions(path, classes=list(COLORS) if exporter == "keras" else None)


@pytest.mark.parametrize("exporter", EXPORTS)
@pytest.mark.parametrize("option", ["--precision=int8", "--with-preprocessing"])
def test_exported_file_needs_no_other_file_or_option(colors, exporter, option):
    path = EXPORTS[exporter]()
    run_cli("export", path, "--dataset", colors, option, "-o", "out.onnx", *list_class_options(exporter))
    shutil.rmtree(path.parent)
    assert_reference_predictions("out.onnx", tolerance=0.005)


def test_export_records_the_options(colors):
    path = write_optimum_export(config=None, processor=None)
    options = ("--normalize", "0.9,0.1,0.1/0.2,0.3,0.4", "--layout", "nchw", "--channels", 3, "--input-size", 20)
    run_cli("export", path, "--dataset", colors, "--precision=int8", "--classes", "red,green,blue", *options)
    assert_reference_predictions("hf/model.int8.onnx", tolerance=0.005)
    overridden = read_model(Path("hf/model.int8.onnx"), overrides=ModelMetadataOverrides(Normalization()))
    assert overridden.overrides.normalization.is_identity


def test_export_does_not_overwrite_a_zip_map_file(colors):
    path = write_custom_vision_export()
    assert "would overwrite" in get_cli_error("export", path, "--dataset", colors, "-o", path)


@pytest.mark.parametrize("exporter", ["optimum", "custom vision"])
def test_tuned_file_keeps_the_declared_settings(colors, exporter):
    result = toolkit.tune(EXPORTS[exporter](), dataset=colors, provider="cpu", threads=1, minutes=0.01, input_size=16)
    assert_reference_predictions(result, tolerance=0.005)


def test_options_replace_declared_settings():
    options = ModelMetadataOverrides(classes=("a", "b", "c"), max_pixel_value=255, resize=40)
    model = read_model(write_optimum_export(), overrides=options)
    assert (model.classes, model.overrides.normalization) == (("a", "b", "c"), None)
    assert (model.preparation.crop, model.preparation.crop_mode) == (0.5, "torchvision")
    assert "The options replace the class names from" in model.describe_assumptions()
    create_color_image(COLORS["red"]).save("red.png")
    assert "  blue 99" in run_cli("predict", "red.png", "--model", write_custom_vision_export(), "--no-bgr").out


def test_near_chance_note_gives_options_that_replace_wrong_metadata(colors):
    path = set_metadata(write_keras_export(), {"Image.BitmapPixelFormat": "Bgr8"})
    arguments = ("bench", path, "--dataset", colors, "--classes", "red,green,blue", *QUICK_TIMING_OPTIONS)
    assert "With --normalize none --no-bgr it is 100.0%" in " ".join(run_cli(*arguments).out.split())


@pytest.mark.parametrize("path", ["hf/onnx/model.onnx", "hf/onnx/fp32/model.onnx"])
def test_files_above_the_model_are_read(path):
    assert_reference_predictions(write_optimum_export(path))


@pytest.mark.parametrize(
    ("keywords", "note"),
    [
        ({"config": {"id2label": {"0": "cat", "1": "dog"}}}, "id2label has 2 classes, and the model has 3 outputs"),
        ({"config": CONFIG | {"num_channels": 1}}, "num_channels is 1"),
        ({"axes": "n,3,32,32"}, "the size is 20x20, and the model has a fixed side of 32"),
        ({"axes": "n,3,h,w", "name": "image"}, "input is not named pixel_values"),
        ({"path": "hf/other/model.onnx", "name": "image"}, ""),
        ({"path": "hf/a/b/model.onnx"}, ""),
        ({"config": CONFIG | {"vocab_size": 9}, "processor": None}, ""),
        ({"config": {"id2label": "of another program"}, "processor": None}, ""),
        ({"config": ["red", "green", "blue"], "processor": None}, ""),
        ({"config": CONFIG | {"architectures": ["Dinov2Model"]}, "processor": None}, "not an image classifier"),
        ({"config": {"id2label": {str(index): f"LABEL_{index}" for index in range(3)}}, "processor": None}, ""),
    ],
)
def test_files_that_do_not_describe_the_model_are_not_used(keywords, note):
    model = read_model(write_optimum_export(**{"axes": "n,3,h,w"} | keywords))
    assert (model.classes, model.overrides.normalization, model.recorded_size) == (None, None, None)
    assert "does not record" in model.describe_assumptions()
    assert note in model.describe_assumptions()


def test_processor_of_another_model_above_is_not_used():
    path = write_optimum_export("hf/other/model.onnx")
    write_json("hf/other/config.json", {"id2label": {"0": "a", "1": "b", "2": "c"}})
    model = read_model(path)
    assert (model.classes, model.overrides.normalization) == (("a", "b", "c"), None)


def test_layout_error_says_why_the_configuration_was_ignored():
    with pytest.raises(ToolkitError, match=r"Pass --layout.*id2label has 1 classes"):
        read_model(write_optimum_export(config={"id2label": {"0": "cat"}}))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"image_processor_type": "PerceiverImageProcessor"}, "'Perceiver' is not supported"),
        ({"size": {"shortest_edge": 20}}, "shortest_edge without a crop"),
        ({"size": {"longest_edge": 20}}, "longest_edge"),
        ({"do_pad": True}, "do_pad"),
        ({"image_std": "wide"}, "image_std"),
        ({"image_std": [0, 1, 1]}, "image_std"),
    ],
)
def test_unsupported_processor_is_an_error_unless_an_option_replaces_it(fields, reason):
    path = write_optimum_export(processor=PROCESSOR | fields)
    with pytest.raises(ToolkitError, match=f"Cannot apply .*preprocessor_config.json.*{reason}.*--normalize"):
        read_model(path)
    assert read_model(path, overrides=ModelMetadataOverrides(Normalization())).classes == tuple(COLORS)


BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
SQUARE_CROP = {"do_center_crop": True, "crop_size": {"height": 24, "width": 24}}


# The expected shapes are those that transformers 5.27 resizes a 60x120 image to, and then crops.
@pytest.mark.parametrize(
    ("model_type", "fields", "resized_shape", "crop_side", "resample"),
    [
        ("vit", {"size": 24}, (24, 24), None, BILINEAR),
        ("swin", {"size": [24, 40], "resample": 3}, (24, 40), None, BICUBIC),
        ("resnet", {"size": 28, "crop_pct": 0.875}, (32, 64), 28, BICUBIC),
        (None, {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 384}, (384, 384), None, BICUBIC),
        ("dinov2", {"size": {"shortest_edge": 28, "height": None}, **SQUARE_CROP}, (28, 56), 24, BICUBIC),
        (None, {"image_processor_type": "DeiTImageProcessorFast", "size": 73, "crop_size": 57}, (73, 73), 57, BICUBIC),
        ("beit", {"size": 28, "crop_size": 24}, (28, 28), None, BICUBIC),
        ("levit", {"size": 28, "crop_size": 28}, (32, 64), 28, BICUBIC),
        ("poolformer", {"size": 36, "crop_size": 36}, (40, 80), 36, BICUBIC),
        ("mobilenet_v2", {"size": 28, "crop_size": 24}, (28, 56), 24, BILINEAR),
    ],
)
def test_pixels_equal_those_of_the_image_processor(model_type, fields, resized_shape, crop_side, resample):
    model = read_model(write_optimum_export(config=CONFIG | {"model_type": model_type}, processor=fields))
    gc.collect()  # traverses the decoder's types, some of which crash msgspec
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 120, 3), np.uint8))
    expected = np.asarray(image.resize(resized_shape[::-1], resample))
    if crop_side:
        top, left = ((side - crop_side) // 2 for side in resized_shape)
        expected = expected[top : top + crop_side, left : left + crop_side]
    actual, _ = load_input(image, model.preparation, model.get_main_size())
    np.testing.assert_array_equal(actual.transpose(1, 2, 0), expected)


def convert_pixel(path, pixel=(255, 51, 0)):
    return read_model(path).create_input_tensor(np.array(pixel, np.uint8).reshape(1, 3, 1, 1)).ravel()


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("vit", {}, (1, -0.6, -1)),
        ("vit", {"do_normalize": False}, (1, 0.2, 0)),
        ("vit", {"do_rescale": False, "image_mean": [55, 51, 100], "image_std": 50}, (4, 0, -2)),
        ("vit", {"rescale_factor": 1 / 51, "do_normalize": False}, (5, 1, 0)),
        ("efficientnet", {}, (2, -1.2, -2)),
        ("efficientnet", {"rescale_factor": 2 / 255, "rescale_offset": True, "include_top": False}, (1, -2.2, -3)),
        ("mobilevit", {}, (0, 0.2, 1)),
    ],
)
def test_values_equal_those_of_the_image_processor(model_type, fields, expected):
    path = write_optimum_export(config=CONFIG | {"model_type": model_type}, processor=fields)
    assert convert_pixel(path) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("pixel_format", "pixel_range", "expected"),
    [
        ("Rgb8", "Normalized_0_1", (1, 0.2, 0)),
        ("BGR8", "normalized_1_1", (-1, -0.6, 1)),
        ("Rgb8", "NominalRange_16_235", (235, 59.8, 16)),
    ],
)
def test_image_metadata_gives_the_range_and_channel_order(pixel_format, pixel_range, expected):
    metadata = {"image.bitmappixelformat": pixel_format, "Image.NominalPixelRange": pixel_range}
    assert convert_pixel(set_metadata(write_custom_vision_export(), metadata)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("labels", "expected"), [("0,1,2", None), ("7,3,5", ("7", "3", "5"))])
def test_integer_zip_map_labels_are_names_unless_they_are_indices(labels, expected):
    assert read_model(write_custom_vision_export(f"classlabels_int64s=[{labels}]", "int64")).classes == expected


SCALING_CONSTANTS = """float k255 = {255}, float inverse = {0.0078431}, float one = {1}, float half = {0.5},
    float k16 = {65535}, float[3,1,1] mean = {0.485,0.456,0.406}, float[3,1,1] std = {0.229,0.224,0.225},
    float[3,1,1] caffe = {-103.9,-116.8,-123.7}, int64[3] order = {2,1,0}"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Div(x, k255)", 255),
        ("a = Mul(inverse, x) s = Sub(a, one)", 255),
        ("a = Div(x, k255) b = Sub(a, mean) s = Div(b, std)", 255),
        ("a = Gather<axis=1>(x, order) s = Add(a, caffe)", 255),
        ("a = Sub(x, mean) s = Div(a, std)", 1),
        ("a = Mul(x, k255) s = Add(a, caffe)", 1),
        ("a = Mul(x, std) b = Div(a, half) s = Add(b, mean)", None),
        ("a = Div(x, k255) s = Mul(a, k255)", None),
        ("s = Div(k255, x)", None),
        ("s = Div(x, k16)", None),
        ("a = Div(x, k255) s = Add(a, x)", None),
        ("a = Relu(x) s = Div(a, k255)", None),
    ],
)
def test_pixel_range_is_inferred_from_the_first_operators(body, expected):
    text = f"g (float[n,3,8,8] x) => (float[n,3,1,1] y) <{SCALING_CONSTANTS}> {{ {body} y = GlobalAveragePool(s) }}"
    assert read_model(write_onnx_file(Path("m.onnx"), text)).overrides.max_pixel_value == expected


def test_graph_that_normalizes_is_not_normalized_again():
    path = write_optimum_export()
    body = "a = Sub(pixel_values, mean) s = Div(a, std) y = GlobalAveragePool(s)"
    write_onnx_file(path, f"g (float[n,3,h,w] pixel_values) => (float[n,3,1,1] y) <{SCALING_CONSTANTS}> {{ {body} }}")
    assert convert_pixel(path) == pytest.approx((1, 0.2, 0))
    assert read_model(path).recorded_size == 20
