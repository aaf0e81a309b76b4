"""Commands replace neither their inputs nor a user's file whose name they chose themselves."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import (
    QUICK_TIMING_OPTIONS,
    REPOSITORY_ROOT,
    get_cli_error,
    run_cli,
    write_class_directories,
    write_onnx_file,
)

from toolkit import files

EXPORT_COMMAND = ("export", "model.onnx", "--dataset", "data", "--classes", "red,green,blue", "--precision")


@pytest.fixture(autouse=True)
def model_and_data(tmp_path):
    write_class_directories(tmp_path / "data", {"red": 20, "green": 20, "blue": 20})
    rows = [f"{path},{path.parent.name}" for path in Path("data").glob("*/*")]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    write_onnx_file(
        "model.onnx",
        "g (float[n,3,8,8] x) => (float[n,3] y) <float[3,3,1,1] w = {9,0,0, 0,9,0, 0,0,9}>"
        "{ c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p) }",
    )


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        (
            "labels.csv",
            ("bench", "model.onnx", "--dataset", "labels.csv", *QUICK_TIMING_OPTIONS, "--csv", "./labels.csv"),
        ),
        ("labels.csv", ("data", "labels.csv", "--json", "labels.csv")),
        ("labels.csv", ("export", "model.onnx", "--dataset", "labels.csv", "-o", "labels.csv")),
        ("model.onnx", ("bench", "model.onnx", *QUICK_TIMING_OPTIONS, "--json", "model.onnx")),
        ("model.onnx", ("export", "--module", "timm:resnet18", "--weights", "model.onnx", "-o", "model.onnx")),
        ("data/red/0.png", ("predict", "--model", "model.onnx", "--json", "data/red/0.png", "data/red/1.png")),
    ],
)
def test_an_input_is_not_overwritten(path, arguments):
    expected = Path(path).read_bytes()
    assert "would overwrite" in get_cli_error(*arguments)
    assert Path(path).read_bytes() == expected


def test_two_paths_to_one_output_file_are_rejected():
    assert "Two outputs" in get_cli_error("bench", "model.onnx", "--json", "out", "--csv", "./out")


def test_export_replaces_a_user_file_only_when_it_is_named():
    shutil.copy("model.onnx", "model.int8.onnx")
    assert "model.int8.onnx exists" in get_cli_error(*EXPORT_COMMAND, "int8")
    assert "model.int8.onnx exists" in get_cli_error(*EXPORT_COMMAND, "fp16,int8", "-o", "model.fp16.onnx")
    assert Path("model.int8.onnx").read_bytes() == Path("model.onnx").read_bytes()
    run_cli(*EXPORT_COMMAND, "int8", "-o", "model.int8.onnx")
    assert Path("model.int8.onnx").read_bytes() != Path("model.onnx").read_bytes()
    run_cli(*EXPORT_COMMAND, "int8")


def test_report_replaces_a_user_page_only_when_it_is_named():
    run = REPOSITORY_ROOT / "trained/reference/spp-mnist"
    Path("report.html").write_bytes(b"<p>mine</p>")
    assert "not a toolkit report" in get_cli_error("report", run)
    assert Path("report.html").read_bytes() == b"<p>mine</p>"
    run_cli("report", run, "-o", "report.html")
    run_cli("report", run)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        run_cli("predict", "data/red/0.png", "--model", "model.onnx", "--json", "pipe")
        assert json.load(reader)["predictions"][0]["index"] == 0
    assert Path("pipe").is_fifo()


def test_only_generated_partial_files_are_removed():
    for name in (".run.json.0123abcd.partial", ".download.partial"):
        Path(name).touch()
    files.remove_partial_files(Path())
    assert [path.name for path in Path().glob(".*")] == [".download.partial"]
