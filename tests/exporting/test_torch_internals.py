"""The tracer's dependence on private PyTorch interfaces."""

import re
import subprocess
import sys

import torch
from support import REPOSITORY_ROOT

PRIVATE_IMPORT = re.compile(r"^\s*(from|import) torch\b.*([. ]_[a-zA-Z]|\.experimental)", re.MULTILINE)


def test_only_one_module_imports_private_torch_names():
    paths = (REPOSITORY_ROOT / "toolkit/exporting").rglob("*.py")
    importers = [path.name for path in paths if PRIVATE_IMPORT.search(path.read_text(encoding="utf-8"))]
    assert importers == ["torch_internals.py"]


def test_export_reports_a_missing_private_name_and_the_torch_version():
    script = (
        "from torch.onnx._internal.exporter import _building; del _building.OpRecorder;"
        "from toolkit.commands import main; main()"
    )
    command = [sys.executable, "-c", script, "export", REPOSITORY_ROOT / "tests/format1/run", "-o", "model.onnx"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr
    for expected in (f"torch {torch.__version__}", "'OpRecorder'", "pip install"):
        assert expected in process.stderr
