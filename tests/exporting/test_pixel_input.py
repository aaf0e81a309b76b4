import importlib.util
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import QUICK_TIMING_OPTIONS, create_smooth_image, get_cli_error, run_cli, write_onnx_file
from torch import nn

import toolkit
from toolkit import ToolkitError
from toolkit.exporting.pixel_input.conversion import MAX_PIXEL_ERROR, preprocess_array, require_expressible
from toolkit.exporting.pixel_input.wrapping import build_resizing_model
from toolkit.records.normalization import NAMED_NORMALIZATIONS, Normalization
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.runtime.model import ModelMetadataOverrides, read_model
from toolkit.runtime.session import open_session

IMAGE_SHAPES = [(1, 1), (2, 90), (24, 24), (31, 47), (47, 31), (90, 160), (333, 100), (201, 203)]
CROPS = [
    PreprocessingConfig(channels, crop=crop, crop_mode=mode, resize="bicubic-antialias", fill=(10, 120, 250))
    for mode in ("torchvision", "center", "squash", "border")
    for channels, crop in ((3, 0.875), (1, 1.15))
]


def create_arrays():
    return [np.asarray(create_smooth_image(seed, shape)) for seed, shape in enumerate(IMAGE_SHAPES)]


def compute_file_probabilities(path, images):
    session = open_session(Path(path))
    return np.concatenate([session.run(None, {"pixels": image[None]})[0] for image in images])


def compute_classifier_probabilities(model, images, **options):
    predictions = toolkit.Classifier(model, progress=lambda event: None, **options).predict(images, top=1000)
    return np.array(
        [[item.probability for item in sorted(row.top, key=lambda item: item.index)] for row in predictions]
    )


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize(("size", "precision"), [(32, "fp32"), ((20, 36), "fp32"), (32, "int8")])
@pytest.mark.parametrize(
    "preparation",
    [
        PreprocessingConfig(3),
        PreprocessingConfig(1, cap=64),
        PreprocessingConfig(3, cap=64, aspects=(1.0,)),
        PreprocessingConfig(3, aspects=(4 / 3, 3 / 4)),  # a square image is a tie
        PreprocessingConfig(3, smallest=(12, 12), step=(4, 4)),
        PreprocessingConfig(3, cap=64, crop=0.8),
        *CROPS,
    ],
)
def test_graph_resizes_as_the_toolkit_does(preparation, size, precision):
    session = open_session(build_resizing_model(preparation, size, precision).SerializeToString())
    generator = np.random.default_rng(0)
    for shape in [*IMAGE_SHAPES, *generator.integers(1, 150, (40, 2)).tolist()]:
        images = generator.integers(32, 224, (2, *shape, 3), np.uint8)
        expected = np.stack([preprocess_array(image, preparation, size) for image in images])
        (actual,) = session.run(None, {"pixels": images})
        assert actual.shape == expected.shape, shape
        assert np.abs(actual - expected.astype(int)).max() <= MAX_PIXEL_ERROR, shape


@pytest.mark.parametrize("preparation", [PreprocessingConfig(3), PreprocessingConfig(1), *CROPS[:4]])
def test_int8_graph_resizes_exactly(preparation):
    session = open_session(build_resizing_model(preparation, 56, "int8").SerializeToString())
    for shape in ((375, 500), (500, 375), (28, 28), (56, 56), (33, 47), (100, 333)):
        image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        (actual,) = session.run(None, {"pixels": image[None]})
        np.testing.assert_array_equal(actual[0], preprocess_array(image, preparation, 56), err_msg=str(shape))


def test_grayscale_run_exports_in_every_precision(runs_directory):
    report = toolkit.export("spp-sample", with_preprocessing=True, output="m.onnx", precision="fp32,int8,fp16")
    assert [file.path.name for file in report.written] == ["m.onnx", "m.int8.onnx", "m.fp16.onnx"]
    for file in report.written:
        model = onnx.load(file.path)
        assert (model.ir_version, [(entry.domain, entry.version) for entry in model.opset_import]) == (8, [("", 18)])
        session = open_session(file.path)
        assert [(item.name, item.type, item.shape) for item in (*session.get_inputs(), *session.get_outputs())] == [
            ("pixels", "tensor(uint8)", ["batch", "height", "width", 3]),
            ("probabilities", "tensor(float)", ["batch", 10]),
        ]
        assert file.pixel_check.image_count >= 400
        assert file.pixel_check.agreement >= 0.995
    expected = compute_classifier_probabilities("spp-sample", create_arrays())
    np.testing.assert_allclose(compute_file_probabilities("m.onnx", create_arrays()), expected, atol=0.01)


def test_commands_take_the_file(photo_directory):
    output = run_cli("export", "--with-preprocessing", "-o", "m.onnx", "--precision", "fp32", "--input-size", 32).out
    assert "resizes them to 32" in output
    assert "--input-size" not in output
    np.testing.assert_allclose(
        compute_classifier_probabilities("m.onnx", create_arrays()),
        compute_file_probabilities("m.onnx", create_arrays()),
        atol=1e-6,
    )
    predictions = run_cli("predict", "--model", "m.onnx", photo_directory, "--json", "-").json["predictions"]
    expected = run_cli("predict", photo_directory, "--json", "-", "--input-size", 32).json["predictions"]
    assert [item["label"] for item in predictions] == [item["label"] for item in expected]
    options = {"dataset": photo_directory, "providers": "cpu", "precisions": "fp32", "seconds": 0.02}
    actual_row, expected_row = toolkit.benchmark(["m.onnx", "[b]p"], input_sizes=32, **options)
    assert (actual_row.size, actual_row.predictions) == (32, expected_row.predictions)
    run_cli("bench", "m.onnx", "--provider", "cpu", "--end-to-end", *QUICK_TIMING_OPTIONS)
    run_cli("mistakes", "m.onnx", "--dataset", photo_directory)
    assert "resizes every image to 32 itself" in get_cli_error(
        "predict", "--model", "m.onnx", photo_directory, "--input-size", 48
    )
    for command in ("export", "tune"):
        assert "already has its preprocessing" in get_cli_error(command, "m.onnx", "--dataset", photo_directory)


@pytest.mark.parametrize("options", [{"input_size": 24, "resize": 28}, {"input_size": (16, 24)}])
def test_module_exports_with_its_normalization_and_crop(options):
    toolkit.export_model(create_network(), "plain.onnx", normalize="imagenet", **options)
    toolkit.export_model(create_network(), "m.onnx", normalize="imagenet", with_preprocessing=True, **options)
    expected = compute_classifier_probabilities("plain.onnx", create_arrays())
    np.testing.assert_allclose(compute_classifier_probabilities("m.onnx", create_arrays()), expected, atol=1e-3)
    (row,) = toolkit.benchmark("m.onnx", providers="cpu", seconds=0.02)
    assert (row.size, row.width, row.error) == (options["input_size"], 48, None)


@pytest.mark.parametrize(
    ("signature", "body", "keywords"),
    [
        ("float[n,3,8,8] x) => (float[n,3] y", "y = ReduceMean<keepdims=0>(x, spatial)", {"normalize": "imagenet"}),
        ("float[1,3,8,8] x) => (float[1,3,1,1] y", "y = GlobalAveragePool(x)", {"bgr": True, "resize": 12}),
        ("float[n,3,h,w] x) => (float[n,3] y", "m = GlobalAveragePool(x) y = Reshape(m, row)", {"input_size": 8}),
        (
            "float[n,8,8,3] pixels) => (float[n,3] probabilities",
            "t = Transpose<perm=[0,3,1,2]>(pixels) m = ReduceMean<keepdims=0>(t, spatial) probabilities = Softmax(m)",
            {"range": 255, "mean": (120.0,), "std": (60.0,)},
        ),
        (
            "uint8[n,3,8,8] x) => (float[n,3] y",
            "f = Cast<to=1>(x) m = ReduceMean<keepdims=0>(f, spatial) r = Sqrt(m) y = LogSoftmax(r)",
            {},
        ),
        ("float[n,8,8] x) => (float[n,1] y", "f = Flatten(x) y = ReduceMean(f, last)", {}),
        ("double[n,1,8,8] x) => (double[n,1] y", "f = Flatten(x) m = ReduceMean(f, last) y = Sigmoid(m)", {}),
    ],
)
def test_onnx_file_gets_its_options_in_the_graph(signature, body, keywords):
    constants = "<int64[2] spatial = {2, 3}, int64[2] row = {1, 3}, int64[1] last = {1}>"
    path = write_onnx_file(Path("other.onnx"), f"other ({signature}) {constants} {{ {body} }}")
    toolkit.export(path, with_preprocessing=True, output="m.onnx", **keywords)
    normalization = Normalization(keywords["mean"], keywords["std"]) if "mean" in keywords else None
    overrides = ModelMetadataOverrides(
        NAMED_NORMALIZATIONS.get(keywords.get("normalize"), normalization),
        max_pixel_value=keywords.get("range"),
        bgr=keywords.get("bgr", False),
        resize=keywords.get("resize"),
    )
    expected = compute_classifier_probabilities(read_model(path, None, overrides), create_arrays(), input_size=8)
    np.testing.assert_allclose(compute_file_probabilities("m.onnx", create_arrays()), expected, atol=3e-3)
    batch = np.stack([create_smooth_image(seed) for seed in range(3)])
    assert len(toolkit.Classifier("m.onnx").predict(batch)) == 3


def test_old_opset_is_upgraded_and_further_outputs_follow():
    graph = onnx.parser.parse_model("""
        <ir_version: 6, opset_import: ["" : 11]>
        other (float[n,3,8,8] x) => (float[n,192] embedding, float[n,3] logits) {
            embedding = Flatten(x)
            logits = ReduceMean<axes=[2,3], keepdims=0>(x)
        }""")
    onnx.save(graph, "other.onnx")
    toolkit.export("other.onnx", with_preprocessing=True, output="m.onnx", classes=["r", "g", "b"])
    assert [item.name for item in open_session(Path("m.onnx")).get_outputs()] == ["probabilities", "embedding"]
    assert toolkit.Classifier("m.onnx").predict(np.full((30, 50, 3), (0, 200, 0), np.uint8))[0].label == "g"


def test_int8_file_keeps_its_precision_and_accuracy_checks(runs_directory):
    source = runs_directory / "residual5-sample/model.int8.onnx"
    toolkit.export(source, with_preprocessing=True, output="m.onnx")
    assert read_model(Path("m.onnx")).card.gates == read_model(source).card.gates
    assert read_model(Path("m.onnx")).precision == "int8"


def test_export_is_refused_if_rounding_changes_classes(photo_directory):
    """The class is the parity of a sum of pixels, which a difference of one level changes."""
    path = write_onnx_file(
        Path("parity.onnx"),
        """parity (uint8[n,3,37,37] x) => (float[n,1] y) <int64[1] last = {1}, float two = {2}, float half = {0.5}> {
            f = Cast<to=1>(x) r = Flatten(f) s = ReduceSum(r, last) m = Mod<fmod=1>(s, two) y = Sub(m, half) }""",
    )
    with pytest.raises(ToolkitError, match=r"changes the class of \d+ of \d+ images"):
        toolkit.export(path, with_preprocessing=True, output="m.onnx", precision="fp32", dataset=photo_directory)
    assert not Path("m.onnx").exists()


def test_sibling_without_preprocessing_becomes_stale(runs_directory):
    (runs_directory / "spp-sample/model.int8.onnx").rename("m.int8.onnx")
    toolkit.export("spp-sample", with_preprocessing=True, output="m.onnx", precision="fp32")
    assert sorted(path.name for path in Path().glob("m.*")) == ["m.int8.onnx.stale", "m.onnx"]


def test_back_end_that_does_not_antialias_is_refused():
    if not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    toolkit.export_model(create_network(), "m.onnx", 24, normalize="none", with_preprocessing=True)
    with pytest.raises(ToolkitError, match="needs an antialiased Resize, which openvino"):
        toolkit.Classifier("m.onnx", provider="openvino").predict(create_arrays())


def test_invalid_requests_name_the_cause(runs_directory):
    assert "needs -o" in get_cli_error("export", "spp-sample", "--with-preprocessing")
    own_path = runs_directory / "spp-sample/model.fp32.onnx"
    assert "cannot replace" in get_cli_error("export", "spp-sample", "--with-preprocessing", "-o", own_path)
    assert "smallest" in get_cli_error("export", own_path, "--with-preprocessing", "-o", "m.onnx", "--input-size", 2)
    with pytest.raises(ToolkitError, match="with_preprocessing requires a normalization"):
        toolkit.export_model(create_network(), "m.onnx", 24, with_preprocessing=True)
    with pytest.raises(ToolkitError, match=r"16-bit values clipped to 100\.\.900 .* uint8 input"):
        require_expressible(replace(PreprocessingConfig(1), pixel_range=(100, 900)), 32)
