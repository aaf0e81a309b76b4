"""Failed writes to the temporary directory, caused here by a limit on file size."""

import subprocess
import sys

import pytest
from support import spawn_cli, write_class_directories, write_onnx_file

from toolkit.data.sources import open_dataset

resource = pytest.importorskip("resource")


def limit_file_size(byte_count):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, byte_count))


@pytest.fixture(autouse=True)
def model_file(empty_working_directory):
    write_onnx_file(
        "model.onnx",
        "g (float[n,3,24,24] x) => (float[n,3] y) <float[3,3,1,1] w = {9,0,0, 0,9,0, 0,0,9}>"
        "{ c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p) }",
    )


def test_tune_names_the_full_temporary_directory(tmp_path):
    open_dataset(write_class_directories(tmp_path / "data", {"red": 30, "green": 30, "blue": 30}))  # fills the cache
    options = ("--dataset", "data", "--classes", "red,green,blue", "--students", "residual5", "--provider", "cpu")
    process = spawn_cli("tune", "model.onnx", *options, "--minutes", 2, preexec_fn=limit_file_size(10_000))
    stderr = process.communicate()[1]
    assert process.returncode == 2, stderr
    assert "set TMPDIR" in stderr.splitlines()[-1]


def test_a_truncated_profile_is_reported_as_a_failed_write():
    code = (
        "import numpy, pathlib; from toolkit.runtime.session import profile_nodes;"
        "profile_nodes(pathlib.Path('model.onnx'), [{'x': numpy.zeros((1, 3, 24, 24), 'float32')}])"
    )
    process = subprocess.run(
        [sys.executable, "-B", "-c", code], capture_output=True, encoding="utf-8", preexec_fn=limit_file_size(500)
    )
    assert process.stderr.splitlines()[-1].startswith("OSError: [Errno 27] File too large")
