"""Runs the listings of docs/deployment.md, and loads the files in the oldest runtimes that the page states."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from support import REPOSITORY_ROOT, create_smooth_image
from torch import nn

import toolkit
from toolkit.exporting.module import ModuleOptions, export_module
from toolkit.exporting.pipeline import ExportJob
from toolkit.records.normalization import NAMED_NORMALIZATIONS
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.runtime.session import open_session

pytestmark = pytest.mark.system

PAGE = (REPOSITORY_ROOT / "docs/deployment.md").read_text(encoding="utf-8")
NODE_MODULES = REPOSITORY_ROOT / "tests/web/node_modules"
RUNTIMES_DIRECTORY = REPOSITORY_ROOT / "build/runtimes"  # `make system-test` installs them
PREPROCESSING_CONFIGS = {
    "aspects": PreprocessingConfig(3),
    "gray": PreprocessingConfig(1, cap=64),
    "border": PreprocessingConfig(3, crop=0.9, crop_mode="border", resize="bicubic-antialias", fill=(10, 120, 250)),
}
OPENCV_SCRIPT = """
import sys, cv2, numpy
network = cv2.dnn.readNetFromONNX(sys.argv[1])
network.setInput(numpy.load("input.npy"))
numpy.save("output.npy", network.forward())
print(cv2.__version__)
"""


def run_process(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_listing(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.S)[1]


def create_network(channels, grid_side):
    torch.manual_seed(0)
    head = nn.Linear(8 * grid_side**2, 4)
    head.weight.data *= 5
    return nn.Sequential(nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(grid_side), nn.Flatten(), head)


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory, sample_workflow):
    """Files that take pixels: a run in every precision, and an untrained network with each kind of preprocessing."""
    directory = tmp_path_factory.mktemp("models")
    run = sample_workflow[0] / "trained/spp-sample"
    report = toolkit.export(run, with_preprocessing=True, output=directory / "run.onnx", precision="fp32,int8,fp16")
    assert not report.left_out
    for name, preparation in PREPROCESSING_CONFIGS.items():
        channels = preparation.channels
        normalization = NAMED_NORMALIZATIONS["imagenet" if channels == 3 else "none"]
        classes = ("a", "b c", "é", "猫") if channels == 3 else None
        export_module(
            create_network(channels, 3),
            ModuleOptions(32, channels, normalization, classes, preparation=preparation),
            ExportJob({"fp32": directory / f"{name}.onnx"}, with_preprocessing=True),
        )
    return sorted(directory.iterdir())


def write_photos():
    """Write a JPEG in each EXIF orientation, a grayscale JPEG and a PNG."""
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        create_smooth_image(0, (150, 203)).save(f"photo{orientation}.jpg", exif=exif, quality=95)
    create_smooth_image(1, (333, 100)).convert("L").save("photo-gray.jpg")
    create_smooth_image(2, (21, 40)).save("photo.png")
    return sorted(Path().glob("photo*"))


def build_example(name):
    """Write and compile the listing `name`. Returns a function from a model's path to the start of its command."""
    if name == "python":
        Path("classify.py").write_text(read_listing("python"), encoding="utf-8")
        return lambda path: [sys.executable, "classify.py", path]
    if name == "cpp":
        Path("classify.cpp").write_text(read_listing("cpp"), encoding="utf-8")
        Path("ort").symlink_to(RUNTIMES_DIRECTORY / "ort")
        run_process(*shlex.split(re.search(r"^    (g\+\+ .*)", PAGE, re.M)[1].replace("$PWD", str(Path.cwd()))))
        return lambda path: ["./classify", path]
    Path("classify.mjs").write_text(read_listing("js").replace("onnxruntime-node", name), encoding="utf-8")
    Path("node_modules").symlink_to(NODE_MODULES)
    return lambda path: ["node", "classify.mjs", path, "classes.json"]


@pytest.mark.parametrize("name", ["python", "cpp", "onnxruntime-node", "onnxruntime-web"])
def test_example_matches_classifier(name, model_paths):
    photos = write_photos()
    get_command = build_example(name)
    for path in model_paths:
        classifier = toolkit.Classifier(path, provider="cpu")
        Path("classes.json").write_text(json.dumps(classifier.classes), encoding="utf-8")
        lines = run_process(*get_command(path), *photos).splitlines()
        labels, probabilities = zip(*(line.split("\t") for line in lines), strict=True)
        expected = classifier.predict(photos)
        assert list(labels) == [prediction.label for prediction in expected], path.name
        expected_probabilities = [prediction.probability for prediction in expected]
        tolerance = 2e-3 if classifier.precision == "fp32" else 0.03
        np.testing.assert_allclose(np.float64(probabilities), expected_probabilities, atol=tolerance, err_msg=path.name)
        if path.stem == "aspects":  # an example that ignored the orientation would fail
            assert np.ptp(expected_probabilities[1:9]) > 10 * tolerance


def test_page_states_the_tested_onnx_runtime():
    version = json.loads((NODE_MODULES / "onnxruntime-node/package.json").read_bytes())["version"]
    assert f"| ONNX Runtime {version} " in PAGE


@pytest.mark.parametrize(("directory_name", "pools_globally"), [("opencv4", True), ("opencv5", False)])
def test_opencv_dnn_matches_onnx_runtime(directory_name, pools_globally, runs_directory):
    if pools_globally:
        paths = [toolkit.export_model(create_network(1, 1), "m.onnx", 32, 1, "none").written[0].path]
    else:
        paths = [runs_directory / f"{arch}-sample/model.fp32.onnx" for arch in ("spp", "residual5")]
    for path in paths:
        for shape in ((1, 1, 28, 28), (2, 1, 41, 37)):
            np.save("input.npy", images := np.random.default_rng(0).random(shape, np.float32))
            environment = {"PYTHONPATH": str(RUNTIMES_DIRECTORY / directory_name)}
            version = run_process(sys.executable, "-c", OPENCV_SCRIPT, path, env=environment).strip()
            assert f"| OpenCV {version} " in PAGE
            (expected,) = open_session(path).run(None, {"image": images})
            np.testing.assert_allclose(np.load("output.npy"), expected, atol=1e-4 * np.abs(expected).max())
