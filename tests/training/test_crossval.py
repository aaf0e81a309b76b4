from pathlib import Path

import numpy as np
import pytest
from support import get_cli_error, interrupt_at_step, run_cli, write_class_directories

import toolkit
from toolkit.records.results import read_result
from toolkit.records.runs import read_run
from toolkit.training import folds

CROSSVAL_OPTIONS = "--arch spp,maxpool --recipe classic --folds 3 --epochs 2 --limit 150 --device cpu"
CROSSVAL_COMMAND = ("crossval", *CROSSVAL_OPTIONS.split())


def test_folds_cover_the_data_once_and_resume_after_an_interruption(monkeypatch):
    expected = run_cli(*CROSSVAL_COMMAND, "--name", "uninterrupted", "--json", "-").json
    for model in expected["models"]:
        assert [fold["total"] for fold in model["folds"]] == [100] * 3
        assert model["mean_top1"] == pytest.approx(np.mean([fold["correct"] / 100 for fold in model["folds"]]))
        assert all(fold["history"][1]["test_accuracy"] == fold["top1"] for fold in model["folds"])
    assignments = [
        read_run(Path(f"trained/crossval/uninterrupted/{arch}-fold2")).record.data.assignment
        for arch in ("spp", "maxpool")
    ]
    assert assignments[0] == assignments[1]
    (difference,) = expected["differences"]
    lower_bound, upper_bound = difference["interval"]
    assert lower_bound < expected["models"][0]["mean_top1"] - expected["models"][1]["mean_top1"] < upper_bound

    train_run = folds.train_run

    def interrupt_at_second_fold(run, *arguments, **options):
        if run.directory.name == "maxpool-fold2":
            raise KeyboardInterrupt
        return train_run(run, *arguments, **options)

    for resume_command in (CROSSVAL_COMMAND, ("crossval", "--resume", "--device", "cpu")):
        with monkeypatch.context() as patch:
            patch.setattr(folds, "train_run", interrupt_at_second_fold)
            run_cli(*CROSSVAL_COMMAND, status=130)
        resumed = run_cli(*resume_command, "--json", "-")
        assert resumed.err.count("epoch 2/2") == 2
        assert [model["mean_top1"] for model in resumed.json["models"]] == [
            model["mean_top1"] for model in expected["models"]
        ]
    run_cli("report", "uninterrupted")
    assert "spp minus maxpool" in Path("report.html").read_text(encoding="utf-8")
    assert "No run" in get_cli_error("export")


def test_cross_validate_is_silent_resumable_and_equal_to_the_command(tmp_path, capfd):
    write_class_directories(tmp_path / "photos", {"red": 12, "blue": 12})
    settings = {"folds": 2, "epochs": 2, "input_size": 16, "device": "cpu"}
    with interrupt_at_step(1), pytest.raises(KeyboardInterrupt):
        toolkit.cross_validate("spp", tmp_path / "photos", name="python", **settings)
    finished_results = []
    result = toolkit.cross_validate(resume="python", device="cpu", on_finish=finished_results.append)
    assert capfd.readouterr() == ("", "")
    assert finished_results == [result] == [read_result(Path("trained/crossval/python/result.json"))]
    assert [fold.total for fold in result.models[0].folds] == [12, 12]
    assert len(repr(result)) < 600
    assert "spp" in toolkit.report(result).path.read_text(encoding="utf-8")

    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    output = run_cli("crossval", "--arch", "spp", "--dataset", "photos", *options).out
    command_result = read_result(Path(output.split("Next: toolkit report ")[1].split()[0].strip("'")))
    assert command_result.name == "spp-photos"
    assert list_training_losses(command_result) == list_training_losses(result)


def list_training_losses(result):
    return [epoch.train_loss for fold in result.models[0].folds for epoch in fold.history]
