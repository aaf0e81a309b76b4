import json
import random
import signal
import subprocess
import sys
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
from support import REPOSITORY_ROOT, run_cli, write_class_directories

import toolkit
from toolkit import ToolkitError
from toolkit.files import to_json


def get_global_state():
    random_states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return torch.get_num_threads(), torch.is_grad_enabled(), random_states, handlers


def test_functions_chain_silently_and_preserve_global_state(tmp_path, capfd, monkeypatch, request):
    write_class_directories(tmp_path / "photos", {"red": 20, "green": 20, "blue": 20})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    with torch.no_grad():
        expected_state = get_global_state()
        run = toolkit.train(arch="residual5", dataset=tmp_path / "photos", epochs=8, input_size=24, device="cpu")
        exported = toolkit.export(run, precision="fp32,int8")
        rows = toolkit.benchmark(exported, input_sizes=[24, 32], seconds=0.02, providers="cpu")
        changes = toolkit.compare(rows, across="precision", only="accuracy")
        tuned = toolkit.tune(run, minutes=0.05, threads=1, provider="cpu", device="cpu")
        mistakes = toolkit.mistakes(tuned)
        page = toolkit.report(run, images=True)
        assert get_global_state() == expected_state
    assert capfd.readouterr() == ("", "")
    assert [(row.precision, row.size, row.total) for row in rows] == [
        (precision, size, 9) for precision in ("fp32", "int8") for size in (24, 32)
    ]
    assert (len(changes), changes.regressed, mistakes.images) == (2, 0, 9)
    assert toolkit.compare(rows, rows).regressed == 0
    assert toolkit.Classifier(tuned).predict("photos/red")[0].label == "red"
    assert "tune chose it" in page.path.read_text(encoding="utf-8")
    assert all(len(repr(record)) < 600 for record in (run, exported, rows[0], changes, tuned, mistakes, page))
    assert asdict(rows[0])["top1"] == rows[0].top1


@pytest.mark.parametrize("call", ["report(sys.argv[1])", "inspect_dataset('photos', progress=True)"])
def test_first_call_in_a_process_preserves_the_python_random_state(tmp_path, call):
    write_class_directories(tmp_path / "photos", {"red": 4, "blue": 4})
    code = f"import random, sys, toolkit; state = random.getstate(); toolkit.{call}; assert random.getstate() == state"
    subprocess.run([sys.executable, "-c", code, REPOSITORY_ROOT / "trained/reference/spp-mnist"], check=True)


def test_progress_is_reported_on_request(capfd):
    events = []
    runs = toolkit.train(["thin", "spp"], limit=30, epochs=1, device="cpu", progress=events.append)
    assert ([run.name for run in runs], capfd.readouterr().err) == (["thin-sample", "spp-sample"], "")
    assert any("epoch 1/1" in getattr(event, "text", "") for event in events)
    child = toolkit.train(init=runs[1], limit=30, epochs=1, device="cpu", progress=True)
    assert (child.record.parent, "epoch 1/1" in capfd.readouterr().err) == ("spp-sample", True)


def test_inspect_dataset_silently_returns_what_the_data_command_prints(tmp_path, capfd):
    directory = write_class_directories(tmp_path / "photos", {"red": 12, "blue": 8})
    (directory / "red/broken.png").write_bytes(b"not an image")
    survey = toolkit.inspect_dataset(directory)
    assert capfd.readouterr() == ("", "")
    assert {entry.name: entry.images for entry in survey.classes} == {"red": 12, "blue": 8}
    assert [entry.path.endswith("broken.png") for entry in survey.unreadable] == [True]
    assert json.loads(to_json(survey)) == run_cli("data", directory, "--json", "-").json


def test_inspect_dataset_reads_the_named_label_column(tmp_path):
    paths = sorted(write_class_directories(tmp_path / "photos", {"red": 6, "blue": 6}).glob("*/*"))
    rows = [f"{path},{path.parent.name},{'ab'[index % 2]}" for index, path in enumerate(paths)]
    (tmp_path / "table.csv").write_text("\n".join(["path,label,grade", *rows]), encoding="utf-8")
    assert [entry.name for entry in toolkit.inspect_dataset("table.csv", label_column="grade").classes] == ["a", "b"]


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: toolkit.train(epochs=0), "epochs: 0 is not an integer"),
        (lambda: toolkit.train(lr=float("nan")), "lr: nan is not"),
        (lambda: toolkit.train(recipe="slow"), "fast, classic"),
        (lambda: toolkit.train(dataset="nowhere"), "No data set"),
        (lambda: toolkit.train(dataset=[1]), "Give a path"),
        (lambda: toolkit.train(resume=True, epochs=3), "Leave out --epochs"),
        (lambda: toolkit.cross_validate(folds=1), "folds: 1 is not an integer from 2"),
        (lambda: toolkit.cross_validate(init="run"), "no option init"),
        (lambda: toolkit.cross_validate(resume=True), "No cross-validation is unfinished"),
        (lambda: toolkit.inspect_dataset("nowhere"), "No data set"),
        (lambda: toolkit.inspect_dataset(None), "Give a path"),
        (lambda: toolkit.export(), "No run"),
        (lambda: toolkit.export(torch.nn.ReLU()), "not a ReLU"),
        (lambda: toolkit.benchmark("x", sise=3), "no option sise"),
        (lambda: toolkit.mistakes("x", split="dev"), "train, validation, test, all"),
        (lambda: toolkit.compare("a.json"), "two results"),
        (lambda: toolkit.report(output="page.pdf"), ".html"),
        (lambda: toolkit.report(plots=__file__), "Name a directory"),
        (lambda: toolkit.report(plot_format="gif"), "png, svg, pdf"),
    ],
)
def test_bad_arguments_raise_toolkit_error(call, expected_message):
    with pytest.raises(ToolkitError, match=expected_message):
        call()
