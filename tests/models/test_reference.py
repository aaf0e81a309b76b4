"""The reference models in a fresh checkout. They are stored runs, so these tests also cover the run format."""

import re
import shutil
import subprocess

import pytest
from PIL import Image, ImageDraw, ImageFont
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, get_cli_error, get_test_data_path, run_cli

from toolkit.records.runs import find_run

FASHION_MNIST_RUNS = [f"{arch}-fashion-mnist" for arch in ("thin", "plain13", "residual13", "plain25", "residual25")]
MNIST_RUNS = ["spp-mnist", "maxpool-mnist"]
REFERENCE_RUNS = FASHION_MNIST_RUNS + MNIST_RUNS
REFERENCE_FILES = [
    f"trained/reference/{name}/{file}"
    for name in REFERENCE_RUNS
    for file in ("run.json", "history.csv", "weights.safetensors")
]
BENCH_OPTIONS = ("--input-size", "28,40,56", "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-")


def run_git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, encoding="utf-8", check=True).stdout.splitlines()


@pytest.fixture(autouse=True)
def fresh_checkout(tmp_path):
    for file in (".gitignore", *REFERENCE_FILES):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY_ROOT / file, tmp_path / file)


def test_reference_runs_are_small_and_store_no_data_paths():
    assert sorted(path.parent.name for path in REPOSITORY_ROOT.glob("trained/reference/*/run.json")) == sorted(
        REFERENCE_RUNS
    )
    assert sum((REPOSITORY_ROOT / file).stat().st_size for file in REFERENCE_FILES) < 15e6
    for name in REFERENCE_RUNS:
        data = find_run(f"reference/{name}").record.data
        assert (data.source, data.relative_source) == (None, None)


@pytest.mark.parametrize("name", REFERENCE_RUNS)
def test_readme_matches_the_recorded_command_and_accuracy(name):
    run = find_run(f"reference/{name}")
    readme = (REPOSITORY_ROOT / "trained/README.md").read_text(encoding="utf-8")
    record = run.record
    assert len(run.read_history()) == record.recipe.epochs
    start_option = f"--init {record.parent}" if record.parent else f"--arch {record.network.arch}"
    assert re.search(rf"train {start_option} --dataset {record.data.name} --epochs {record.recipe.epochs}\b", readme)
    (row,) = re.findall(rf"^\| `{name}` \|(.*)", readme, re.M)
    assert re.findall(r"[\d.]+%", row) == [f"{score.top1:.2%}" for score in record.results]


@pytest.mark.parametrize("name", FASHION_MNIST_RUNS)
def test_fashion_mnist_export_matches_recorded_accuracy_on_the_sample(name):
    assert "int8 was not written" in run_cli("export", f"reference/{name}").out
    rows = run_cli("bench", f"reference/{name}", "--dataset", "sample", "--limit", 1000, *BENCH_OPTIONS).json["rows"]
    expected = [score.top1 for score in find_run(f"reference/{name}").record.results]
    assert [row["top1"] for row in rows] == pytest.approx(expected, abs=0.025)  # on a tenth of the test images


@pytest.mark.parametrize("name", MNIST_RUNS)
def test_mnist_export_classifies_rendered_digits(name, tmp_path):
    run_cli("export", f"reference/{name}")
    for digit in "0123456789":
        image = Image.new("L", (56, 56))
        ImageDraw.Draw(image).text((28, 28), digit, 255, ImageFont.load_default(50), "mm")
        image.save(f"{digit}.png")
    for size in (28, 56):
        arguments = "predict", *sorted(tmp_path.glob("*.png")), "--model", f"reference/{name}", "--input-size", size
        labels = [row["label"] for row in run_cli(*arguments, "--json", "-").json["predictions"]]
        assert sum(label == str(digit) for digit, label in enumerate(labels)) >= 9  # a rendered 1 resembles a 7


@pytest.mark.parametrize("name", MNIST_RUNS)
def test_mnist_export_matches_recorded_accuracy(name):
    mnist = get_test_data_path("mnist")
    run_cli("export", f"reference/{name}")
    rows = run_cli("bench", f"reference/{name}", "--dataset", mnist, *BENCH_OPTIONS).json["rows"]
    expected = [score.correct for score in find_run(f"reference/{name}").record.results]
    assert [row["correct"] for row in rows] == pytest.approx(expected, abs=2)


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_gitignore_keeps_reference_files_and_excludes_generated_files():
    run_git("init")
    run_cli("export", "reference/spp-mnist")
    assert "For accuracy, add --dataset" in run_cli("bench", "reference/spp-mnist", *QUICK_TIMING_OPTIONS).out
    run_cli("train", "--init", "reference/spp-mnist", "--epochs", 1, "--limit", 50)
    run_cli("report", "reference/spp-mnist")
    assert sorted(run_git("ls-files", "--others", "--exclude-standard")) == sorted([".gitignore", *REFERENCE_FILES])


def test_int8_is_checked_by_agreement_when_data_overlaps_training_images():
    output = run_cli("export", "reference/thin-fashion-mnist", "--dataset", "sample", "--precision", "int8").out
    assert "images outside the test split" in output
    assert "validation images" not in output
    assert output.endswith("--dataset sample\n")


def test_reference_runs_are_listed_and_suggested_but_never_the_default():
    assert run_cli("runs").out.count("reference/") == len(REFERENCE_RUNS)
    assert "name a shipped model" in get_cli_error("export")
    assert "name a shipped model" in get_cli_error("bench", "--all")
    assert "There are: reference/spp-mnist," in get_cli_error("export", "spp-mnist")
    assert "does not come with this model" in get_cli_error("tune", "reference/spp-mnist")
