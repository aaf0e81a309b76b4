"""Files that declare a free batch axis but work only with one image a call."""

import pytest
from support import QUICK_TIMING_OPTIONS, get_cli_error, run_cli, write_class_directories, write_onnx_file

import toolkit
from toolkit.progress import ignore_progress
from toolkit.runtime.model import read_model
from toolkit.runtime.runner import Runner

OPTIONS = ("--dataset", "data", "--classes", "red,green,blue")
# From the pooled features `p` of shape [n, 3, 1, 1] to the scores `y`, and the constant `shape`.
FROZEN_HEADS = {
    "fails": ("y = Reshape(p, shape)", (1, 3)),
    "one row": ("r = Reshape(p, shape) m = GlobalAveragePool(r) y = Flatten(m)", (1, 3, -1)),
    "mixes images": ("r = Reshape(p, shape) t = Transpose<perm=[2,1,0]>(r) y = Flatten(t)", (1, 3, -1)),
}


@pytest.fixture(autouse=True)
def dataset_directory(tmp_path):
    return write_class_directories(tmp_path / "data", {"red": 20, "green": 20, "blue": 20})


def write_model(head, shape, sides="8,8"):
    constants = f"float[3,3,1,1] w = {{9,0,0, 0,9,0, 0,0,9}}, int64[{len(shape)}] shape = {{{str(shape)[1:-1]}}}"
    body = f"c = Conv(x, w) p = GlobalAveragePool(c) {head}"
    return write_onnx_file("model.onnx", f"g (float[n,3,{sides}] x) => (float[n,3] y) <{constants}> {{ {body} }}")


def measure_top1(path):
    return run_cli("bench", path, *OPTIONS, *QUICK_TIMING_OPTIONS, "--provider", "cpu", "--json", "-").json["rows"][0][
        "top1"
    ]


@pytest.mark.parametrize(("head", "sides"), [*((head, "8,8") for head in FROZEN_HEADS), ("fails", "h,w")])
def test_a_frozen_batch_runs_one_image_a_call(head, sides, dataset_directory):
    path = write_model(*FROZEN_HEADS[head], sides)
    assert measure_top1(path) == 1
    classifier = toolkit.Classifier(path, classes=["red", "green", "blue"], input_size=8, progress=ignore_progress)
    assert [item.label for item in classifier.predict(dataset_directory)] == sorted(["red", "green", "blue"] * 20)
    run_cli("export", path, *OPTIONS, "--precision", "int8")
    assert measure_top1("model.int8.onnx") == 1


def test_a_free_batch_stays_free(tmp_path):
    model = read_model(tmp_path / write_model("y = Reshape(p, shape)", (-1, 3)))
    assert Runner(model).find_fixed_batch((8, 8)) is None


def test_export_of_a_file_that_fails_at_every_tried_batch_size_is_refused():
    path = write_model("y = Reshape(p, shape)", (1000, 3))
    assert "Reshape" in get_cli_error("export", path, *OPTIONS, "--precision", "int8")
