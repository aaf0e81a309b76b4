import os
import shutil

import pytest
from hypothesis import settings
from support import QUICK_TIMING_OPTIONS, run_cli, write_class_directories

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["TOOLKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("TOOLKIT_RUNS", None)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def offline_model_hub(request, monkeypatch, tmp_path):
    """Only system tests may download pretrained weights or read them from a cache."""
    if not request.node.get_closest_marker("system"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path.parent / "hub"))


def _run_commands_in(directory, *commands):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return [run_cli(*command) for command in commands]


@pytest.fixture(scope="session")
def sample_workflow(tmp_path_factory):
    """Run a short train, export and bench on the sample. Returns the working directory and each command's result."""
    directory = tmp_path_factory.mktemp("main")
    train = ("train", "--arch", "residual5,spp", "--limit", 1500, "--epochs", 4, "--device", "cpu")
    bench = ("bench", "--input-size", "28,40,64", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "bench.json")
    return directory, *_run_commands_in(directory, train, ("export", "--precision", "fp32,int8"), bench)


@pytest.fixture
def runs_directory(sample_workflow, tmp_path):
    """Copy `sample_workflow`'s directory to the working directory, and return the runs directory in it."""
    shutil.copytree(sample_workflow[0], tmp_path, dirs_exist_ok=True)
    return tmp_path / "trained"


@pytest.fixture(scope="session")
def photo_workflow(tmp_path_factory):
    """As `sample_workflow`, on unbalanced, unsplit photos of mixed shapes and formats, with special class names."""
    directory = tmp_path_factory.mktemp("photos")
    shapes = ((300, 400), (90, 60), (50, 50), (40, 120))
    suffixes = (".JPG", ".png", ".webp", ".bmp", ".tiff")
    write_class_directories(directory / "photos", {"=1+1": 40, "[red]": 30, "<b>x é猫$a$": 12}, shapes, suffixes)
    network = ("--arch", "residual5", "--head", "spp", "--input-size", "32,48")
    train = ("train", *network, "--dataset", "photos", "--name", "[b]p", "--epochs", 8, "--device", "cpu")
    bench = ("bench", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "bench.json", "--csv", "bench.csv")
    return directory, *_run_commands_in(directory, train, ("export",), bench)


@pytest.fixture
def photo_directory(photo_workflow, tmp_path):
    """Copy `photo_workflow`'s directory to the working directory, and return the data set directory in it."""
    shutil.copytree(photo_workflow[0], tmp_path, dirs_exist_ok=True)
    record_path = tmp_path / "trained/[b]p/run.json"
    # Invalidate the absolute data path, as if the run had been moved together with its data.
    record_path.write_bytes(record_path.read_bytes().replace(photo_workflow[0].name.encode(), b"gone"))
    return tmp_path / "photos"
