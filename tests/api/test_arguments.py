"""The signatures, validation and command-line parsing that the arguments dataclasses provide."""

import inspect
import pydoc
import subprocess
import sys

import numpy as np
import pytest

import toolkit
from toolkit import ToolkitError
from toolkit.api.arguments.benchmarking import BenchmarkArguments, CompareArguments
from toolkit.api.arguments.training import TrainArguments
from toolkit.api.arguments.tuning import TuneArguments
from toolkit.api.options import get_options
from toolkit.commands import cli

COLUMNS = "label_column path_column group_column split_column"
PREPROCESSING = "normalize mean std range bgr layout channels classes resize"
TRAINING = (
    f"{COLUMNS} epochs input_size batch_size lr flip seed limit name recipe head levels weights random_weights "
    "normalize resume module device compile progress on_finish"
)
# function: (positional parameters, keyword-only parameters). Users' programs depend on these names.
PUBLIC_PARAMETERS = {
    "train": ("arch dataset", f"{TRAINING} input_sizes init"),
    "cross_validate": ("arch dataset", f"{TRAINING} folds"),
    "inspect_dataset": ("dataset", f"{COLUMNS} progress"),
    "export": (
        "model",
        f"{COLUMNS} {PREPROCESSING} precision int8_scheme dataset output module pretrained weights random_weights "
        "input_size scores_output progress",
    ),
    "benchmark": (
        "model input_sizes",
        f"{COLUMNS} {PREPROCESSING} batch_sizes threads providers precisions dataset split limit output seconds detail "
        "profile end_to_end bound_p90 progress",
    ),
    "compare": ("old new", "across max_slowdown max_accuracy_drop only"),
    "mistakes": (
        "model",
        f"{COLUMNS} {PREPROCESSING} input_size precision split against provider dataset output progress",
    ),
    "tune": (
        "model",
        f"{COLUMNS} {PREPROCESSING} keep_accuracy max_latency minutes provider threads input_size input_sizes students "
        "dataset unlabelled module device output progress",
    ),
    "report": ("", "output images plots plot_format progress"),
}


@pytest.mark.parametrize("name", PUBLIC_PARAMETERS)
def test_signature_has_the_public_parameters(name):
    parameters = inspect.signature(getattr(toolkit, name)).parameters.values()
    expected_positional, expected_keywords = (names.split() for names in PUBLIC_PARAMETERS[name])
    assert [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD] == expected_positional
    assert set(expected_keywords) <= {item.name for item in parameters if item.kind is item.KEYWORD_ONLY}


def test_help_shows_input_types_defaults_and_the_docstring():
    text = pydoc.render_doc(toolkit.tune, renderer=pydoc.plaintext)
    assert "minutes: float | None = 10" in text
    assert "resize: int | None = None" in text
    assert "Find the fastest model" in text


def test_python_values_and_command_line_text_give_equal_arguments():
    options = "--input-size 28,48x64 --batch-size 1,8,1 --provider cpu --range 255 --layout NHWC --mean 0.5 --bgr"
    parsed = cli.commands["bench"].make_context("bench", options.split(), **cli.context_settings).params
    keywords = {name: value for name, value in parsed.items() if name in get_options(BenchmarkArguments)}
    arguments = BenchmarkArguments("run", **keywords)
    assert arguments == BenchmarkArguments(
        "run",
        [28, (48, 64)],
        batch_sizes=np.array([1, 8]),
        providers="cpu",
        range=255,
        layout="nhwc",
        mean=0.5,
        bgr=True,
    )
    assert (arguments.input_sizes, arguments.batch_sizes, arguments.split) == ((28, (48, 64)), (1, 8), "test")


def test_input_sizes_is_accepted_for_input_size():
    assert TrainArguments(input_sizes=[28, 40]).input_size == TuneArguments(input_sizes="28,40").input_size == (28, 40)


def test_fractions_parse_as_percentages_only_when_unambiguous():
    options = get_options(TuneArguments) | get_options(CompareArguments)
    assert [options["keep_accuracy"].parse(text) for text in ("0.99", "99", "99%", "1")] == [0.99, 0.99, 0.99, 1]
    assert [options["max_slowdown"].parse(text) for text in ("0.1", "10", "200%")] == [0.1, 0.1, 2]
    with pytest.raises(ToolkitError, match="could be"):
        options["max_accuracy_drop"].parse("0.5")


@pytest.mark.parametrize("value", [0, -0.1, 99, float("nan"), "99%"])
def test_keep_accuracy_must_be_a_fraction_in_python(value):
    with pytest.raises(ToolkitError, match=r"^keep_accuracy: "):
        toolkit.tune(keep_accuracy=value)


def test_command_help_imports_nothing_heavy():
    code = (
        "import sys; from toolkit.commands import cli, run_command;"
        "assert not any(run_command([name, '--help']) for name in cli.commands); print(*sys.modules, file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8", check=True)
    modules = set(process.stderr.split())
    assert "click" in modules
    assert not modules & {"torch", "numpy", "onnx", "onnxruntime", "PIL", "rich", "scipy", "matplotlib"}
