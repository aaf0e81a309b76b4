"""Files from other exporters: output selection, score types and metadata."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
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
from toolkit.runtime.model import read_model
from toolkit.runtime.runner import Runner
from toolkit.runtime.scores import convert_to_logits

pytestmark = pytest.mark.filterwarnings("ignore:.*does not record")

PIXEL = (51, 102, 204)
LOGITS = np.array(PIXEL) / 255 * 4
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum()
SIGMOIDS = 1 / (1 + np.exp(-LOGITS))
POSITIVE_PROBABILITY = 1 / (1 + np.exp(-1.2))
BINARY = [1 - POSITIVE_PROBABILITY, POSITIVE_PROBABILITY]


def write_color_model(body, outputs="float[n,3] y", side=8, **metadata):
    """Write a model in which `z` is 4 times each channel's mean, and `one` is 2 * (blue - red)."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1, "ai.onnx.ml" : 1]>
        g (float[n,3,{side},{side}] x) => ({outputs})
        <float[3,3] w = {{4,0,0, 0,4,0, 0,0,4}}, float[3,1] v = {{-2,0,2}}, float[3,3] e = {{0,1,0, 0,0,1, 1,0,0}},
         float step = {{0.00390625}}, float coarse = {{0.02}}, uint8 zero = {{0}}, int8 low = {{-128}},
         float unit = {{1}}, float two = {{2}}, float hundred = {{100}}, int64[1] axis = {{1}}, int64[1] k = {{3}}>
        {{ p = GlobalAveragePool(x) f = Flatten(p) z = MatMul(f, w) one = MatMul(f, v) {body} }}""")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "m.onnx")
    return Path("m.onnx")


def predict_probabilities(path, **options):
    (prediction,) = toolkit.Classifier(path, **options).predict(Image.new("RGB", (8, 8), PIXEL), top=9)
    assert prediction.probability == max(entry.probability for entry in prediction.top)
    return [entry.probability for entry in sorted(prediction.top, key=lambda entry: entry.index)]


def run_bench(*arguments):
    return run_cli("bench", *arguments, "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-")


@pytest.mark.parametrize(
    ("body", "output", "expected"),
    [
        ("y = Identity(z)", "float[n,3]", SOFTMAX),
        ("s = Sigmoid(z) y = Mul(s, z)", "float[n,3]", np.exp(LOGITS * SIGMOIDS) / np.exp(LOGITS * SIGMOIDS).sum()),
        ("y = QuantizeLinear(z, coarse, low)", "int8[n,3]", SOFTMAX),
        ("t = Log(two) y = Sub(z, t)", "float[n,3]", SOFTMAX),
        ("y = LogSoftmax(z)", "float[n,3]", SOFTMAX),
        ("s = Softmax(z) y = Log(s)", "float[n,3]", SOFTMAX),
        ("s = LogSoftmax(z) y = Exp(s)", "float[n,3]", SOFTMAX),
        ("t = ReduceLogSumExp(z, axis) s = Sub(z, t) y = Exp(s)", "float[n,3]", SOFTMAX),
        ("s = Softmax(z) u = Unsqueeze(s, axis) y = Cast<to=10>(u)", "float16[n,1,3]", SOFTMAX),
        ("s = Softmax(z) q = QuantizeLinear(s, step, low) y = DequantizeLinear(q, step, low)", "float[n,3]", SOFTMAX),
        ("s = Softmax(z) y = QuantizeLinear(s, step, zero)", "uint8[n,3]", SOFTMAX),
        (
            "q = QuantizeLinear(z, coarse, zero) "
            "y = com.microsoft.QLinearSoftmax<opset=13>(q, coarse, zero, step, zero)",
            "uint8[n,3]",
            SOFTMAX,
        ),
        ("s = Softmax(z) y = Mul(hundred, s)", "float[n,3]", SOFTMAX),
        (
            "s = Softmax(z) q = QuantizeLinear(hundred, two, zero) c = DequantizeLinear(q, two, zero) y = Mul(s, c)",
            "float[n,3]",
            SOFTMAX,
        ),
        ("a = Softmax(z) b = Softmax(z) s = Add(a, b) y = Div(s, two)", "float[n,3]", SOFTMAX),
        ("a = Exp(z) t = ReduceSum(a, axis) y = Div(a, t)", "float[n,3]", SOFTMAX),
        ("a = Exp(z) t = ReduceSum(a, axis) r = Reciprocal(t) y = Mul(a, r)", "float[n,3]", SOFTMAX),
        ("y = Sigmoid(z)", "float[n,3]", SIGMOIDS),
        ("s = Sigmoid(z) y = Log(s)", "float[n,3]", SIGMOIDS),
        ("m = Neg(z) a = Exp(m) b = Add(unit, a) y = Div(unit, b)", "float[n,3]", SIGMOIDS),
        ("y = Identity(one)", "float[n,1]", BINARY),
        ("y = Squeeze(one, axis)", "float[n]", BINARY),
        ("y = Sigmoid(one)", "float[n,1]", BINARY),
        ("s = Sigmoid(one) y = Log(s)", "float[n,1]", BINARY),
        ("s = Sigmoid(one) r = Sub(unit, s) y = Concat<axis=1>(r, s)", "float[n,2]", BINARY),
    ],
)
def test_score_type_is_inferred_from_the_graph(body, output, expected):
    assert predict_probabilities(write_color_model(body, f"{output} y")) == pytest.approx(expected, abs=0.005)


def test_logits_that_happen_to_sum_to_one_are_logits():
    (prediction,) = toolkit.Classifier(write_color_model("y = Identity(f)")).predict(Image.new("RGB", (8, 8), "blue"))
    assert prediction.probability == pytest.approx(np.e / (np.e + 2))


def test_probabilities_give_finite_logits():
    model = read_model(write_color_model("s = Softmax(z) y = QuantizeLinear(s, step, zero)", "uint8[n,3] y"))
    scores = Runner(model).compute_scores(np.broadcast_to(np.uint8(PIXEL)[:, None, None], (1, 3, 8, 8)))
    assert convert_to_logits(scores, model.score_type)[0] == pytest.approx(np.log(SOFTMAX), abs=0.03)
    assert np.isfinite(convert_to_logits(np.array([[0.0, 1.0]]), model.score_type)).all()


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("a = MatMul(f, e) y = Softmax(z)", "float[n,3] a, float[n,3] y"),
        ("y = Identity(z)", "float[n,3] f, float[n,3] y"),
        ("a = Identity(f) y = Identity(z)", "float[n,3] a, float[n,3] y"),
        ("a = Relu(x) y = Identity(z)", "float[n,3,8,8] a, float[n,3] y"),
        ("aux_logits = MatMul(f, e) y = Identity(z)", "float[n,3] aux_logits, float[n,3] y"),
        ("a = MatMul(f, e) logits = Identity(z)", "float[n,3] a, float[n,3] logits"),
        ("i = ArgMax<axis=1>(z) a = Cast<to=1>(i) y = Identity(z)", "float[n,1] a, int64[n,1] i, float[n,3] y"),
        ("y = Softmax(z) scores, i = TopK(y, k)", "float[n,3] scores, int64[n,3] i, float[n,3] y"),
        ("y = Softmax(z) score = ReduceMax(y, axis)", "float[n,1] score, float[n,3] y"),
        ("y = Softmax(z) a = LogSoftmax(z)", "float[n,3] z, float[n,3] a, float[n,3] y"),
        ("y = Identity(z)", "float[n,3] z, float[n,3] y"),
        (
            "y = Softmax(z) a = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(y)",
            "seq(map(int64, float)) a, float[n,3] y",
        ),
    ],
)
def test_score_output_is_selected_among_other_outputs(body, outputs):
    assert predict_probabilities(write_color_model(body, outputs)) == pytest.approx(SOFTMAX, abs=1e-5)


def test_ambiguous_outputs_require_the_output_option():
    path = write_color_model("a = MatMul(f, e) b = Identity(z)", "float[n,3] a, float[n,3] b, float[n,1] one")
    create_color_image(PIXEL).save("a.png")
    assert "--output with one of: a (3 wide), b (3 wide)" in get_cli_error("predict", "a.png", "--model", path)
    assert "no output 'c'" in get_cli_error("predict", "a.png", "--model", path, "--output", "c")
    assert run_cli("predict", "a.png", "--model", path, "--output", "a").out.startswith("a.png  0")
    assert predict_probabilities(path, output="b") == pytest.approx(SOFTMAX, abs=1e-5)
    assert predict_probabilities(path, classes=["red", "blue"]) == pytest.approx(BINARY, abs=1e-5)
    assert toolkit.benchmark(path, output="b", providers=["cpu"], seconds=0.01)[0].p50_ms > 0


def test_a_label_is_not_read_as_a_logit():
    with pytest.raises(toolkit.ToolkitError, match="not a tensor of class scores"):
        predict_probabilities(write_color_model("i = ArgMax<axis=1>(z) y = Cast<to=1>(i)", "float[n,1] y"))


def test_one_logit_scores_two_classes(tmp_path):
    data = write_class_directories(tmp_path / "d", {"red": 3, "blue": 2})
    path = write_color_model("y = Identity(one)", "float[n,1] y")
    assert run_bench(path, "--dataset", data, "--classes", "red,blue").json["rows"][0]["correct"] == 5


def test_outputs_with_the_same_class_name_are_one_class(tmp_path):
    data = write_class_directories(tmp_path / "d", dict.fromkeys(COLORS, 2))
    for image in list((data / "blue").iterdir()):
        image.rename(data / "red" / f"blue{image.name}")
    result = run_bench(write_color_model("y = Identity(z)"), "--dataset", data, "--classes", "red,green,red")
    assert result.json["rows"][0]["correct"] == 6


def test_ultralytics_metadata():
    path = write_color_model(
        "y = Softmax(z)", side="s", imgsz="[16, 16]", names="{1: 'green', 0: 'red', 2: \"it's blue\"}"
    )
    wide_image = Image.new("RGB", (64, 16), "red")
    wide_image.paste("blue", (24, 0, 40, 16))
    classifier = toolkit.Classifier(path)
    assert (classifier.input_size, classifier.predict(wide_image)[0].label) == (16, "it's blue")
    assert toolkit.Classifier(path, classes="abc").classes == ("a", "b", "c")
    assert toolkit.Classifier(write_color_model("y = Softmax(z)", names="made by me")).classes is None


def test_an_input_with_no_channel_axis():
    write_onnx_file(
        "m.onnx", "g (float[n,8,2] x) => (float[n,2] y) <int64[1] a = {1}> { y = ReduceMean<keepdims=0>(x, a) }"
    )
    left_white = np.tile(np.uint8([255, 0]), (8, 1))
    assert [item.index for item in toolkit.Classifier("m.onnx").predict([left_white, left_white[:, ::-1]])] == [0, 1]
    assert "NHW " in run_bench("m.onnx").err


@pytest.mark.parametrize(
    ("options", "arguments", "crop_fraction"),
    [({"side": 32}, (), 0.8), ({"side": "s", "imgsz": "20"}, (), 0.5), ({"side": "s"}, ("--input-size", 10), 0.25)],
)
def test_resize_crops_to_the_files_own_size(options, arguments, crop_fraction):
    create_color_image(PIXEL).save("a.png")
    result = run_cli(
        "predict", "a.png", "--model", write_color_model("y = Identity(z)", **options), "--resize", 40, *arguments
    )
    assert f"central {crop_fraction} cropped" in result.err


def test_chance_level_accuracy_suggests_better_options(tmp_path):
    data = write_class_directories(tmp_path / "d", {"red": 8, "green": 8, "blue": 8})
    arguments = "--dataset", data, "--classes", "red,green,blue"
    path = write_color_model(
        "b = Constant<value=float[3] {50,0,0}>() y = Add(z, b)"
    )  # only inputs in 0..255 outweigh the bias
    result = run_bench(path, *arguments)
    assert "near chance (33.3%). With --range 255 it is 100.0%" in result.err
    assert result.json["rows"][0]["correct"] == 8
    assert run_bench(path, *arguments, "--range", 255).json["rows"][0]["notes"] == []
    assert (
        "With --classes green,blue,red it is 100.0%"
        in run_bench(write_color_model("a = Transpose(e) y = MatMul(z, a)"), *arguments).err
    )
    assert "No common preprocessing" in run_bench(write_color_model("y = Sub(z, z)"), *arguments).err


def test_load_error_shows_the_full_reason():
    model = onnx.load(write_color_model("y = Identity(z)"))
    model.opset_import[0].version = 99
    onnx.save(model, "m.onnx")
    message = get_cli_error("bench", "m.onnx")
    assert "Opset 99" in message
    assert "Current official support for domain ai.onnx is till opset" in message
    assert "onnxruntime::" not in message


def test_exported_softmax_module_is_served_without_importing_onnx():
    from torch import nn

    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(1))
    toolkit.export_model(network, "own.onnx", input_size=8, normalize=(0, 0.25))
    assert predict_probabilities("own.onnx") == pytest.approx(SOFTMAX, abs=1e-5)
    code = "import sys, toolkit; toolkit.Classifier('own.onnx', provider='cpu'); sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("mode", ["plain", "pinned", "binding"])
def test_threads_may_share_a_classifier(mode):
    classifier = toolkit.Classifier(write_color_model("y = Identity(z)", side=96), mode=mode, threads=1)
    images = [create_color_image(color, (96, 96)) for color in COLORS.values()]
    with ThreadPoolExecutor(8) as pool:
        class_indices = pool.map(lambda index: classifier.predict(images[index % 3])[0].index, range(900))
    assert list(class_indices) == [0, 1, 2] * 300


def test_bytes_and_file_objects(tmp_path):
    classifier = toolkit.Classifier(write_color_model("y = Identity(z)"))
    buffer = io.BytesIO()
    create_color_image(PIXEL).save(buffer, "PNG")
    data = buffer.getvalue()
    path = tmp_path / "a.png"
    path.write_bytes(data)

    def iterate_open_files():
        for _ in range(2):
            with path.open("rb") as stream:
                yield stream

    expected = classifier.predict(path)[0].top
    for source in (data, bytearray(data), memoryview(data), buffer):
        assert [item.top for item in classifier.predict(source)] == [expected]
    for sources in ([data, buffer], iterate_open_files()):
        assert [(item.path, item.index) for item in classifier.predict(sources)] == [(None, 2)] * 2
    with pytest.raises(toolkit.ToolkitError, match="image 1: not a JPEG"):
        classifier.predict([data, b"nothing"])
    with path.open(encoding="utf-8") as text, pytest.raises(toolkit.ToolkitError, match="rb"):
        classifier.predict(text)
