"""The package as users install it: into a clean environment, outside the checkout."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile

import onnxruntime
import pytest
from support import REPOSITORY_ROOT

pytestmark = pytest.mark.system


def run_command(*command, **options):
    process = subprocess.run([*map(str, command)], capture_output=True, encoding="utf-8", **options)
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


def run_quickstart(scripts_directory, working_directory):
    working_directory.mkdir()
    run_command(
        scripts_directory / "toolkit",
        "train",
        "--arch",
        "residual25",
        "--limit",
        300,
        "--epochs",
        3,
        cwd=working_directory,
    )
    run_command(scripts_directory / "toolkit", "export", cwd=working_directory)
    options = "--input-size", "28,40,56", "--limit", 100, "--seconds", 0.02, "--provider", "cpu", "--json", "-"
    rows = json.loads(run_command(scripts_directory / "toolkit", "bench", *options, cwd=working_directory))["rows"]
    assert [row["total"] for row in rows] == [100] * 6
    run_command(scripts_directory / "toolkit", "report", cwd=working_directory)


def test_quickstart_runs_after_installing_from_wheel_and_git_url(tmp_path):
    checkout = tmp_path / "source"
    run_command("git", "clone", "--quiet", REPOSITORY_ROOT, checkout)
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, checkout)
    (wheel,) = tmp_path.glob("*.whl")
    wheel_paths = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in wheel_paths if ".dist-info" not in name} == {"toolkit"}
    assert {"toolkit/py.typed", "toolkit/data/sample/LICENSE", "toolkit/reporting/templates/report.html"} < set(
        wheel_paths
    )

    venv_directory = tmp_path / "environment"
    venv.create(venv_directory, with_pip=True)
    scripts_directory = venv_directory / ("Scripts" if sys.platform == "win32" else "bin")
    pip = scripts_directory / "python", "-m", "pip"
    try:
        run_command(*pip, "install", "--quiet", wheel)
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            script = "from toolkit.runtime.backends import CUDA; print(CUDA.find_missing_libraries())"
            assert run_command(scripts_directory / "python", "-c", script).strip() == "[]"
        run_quickstart(scripts_directory, tmp_path / "wheel")
        run_command(*pip, "uninstall", "--yes", "onnx-cnn-toolkit")
        run_command(*pip, "install", "--quiet", f"git+{checkout.as_uri()}")
        run_quickstart(scripts_directory, tmp_path / "git")
    finally:
        shutil.rmtree(venv_directory)  # several gigabytes
