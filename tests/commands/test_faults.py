"""Signals, races, full disks and damaged files, with real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import (
    QUICK_TIMING_OPTIONS,
    create_color_image,
    get_cli_error,
    interrupt_at_step,
    run_cli,
    spawn_cli,
    wait_until,
    write_class_directories,
)

from toolkit.records.runs import find_run
from toolkit.training import run_lifecycle

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")
LONG_TRAINING = ("--arch", "residual5", "--limit", 300, "--epochs", 20, "--device", "cpu")
SHORT_TRAINING = ("--arch", "spp", "--limit", 40, "--epochs", 1, "--device", "cpu")


def interrupt_training(step, *arguments):
    with interrupt_at_step(step):
        assert "--resume" in run_cli("train", *arguments, status=130).err


def test_resuming_after_each_signal_gives_the_uninterrupted_weights(tmp_path):
    arguments = ("train", *LONG_TRAINING, "--name", "resumed")
    for signal_number, epoch_count in ((signal.SIGKILL, 1), (signal.SIGINT, 3), (signal.SIGTERM, 5)):
        process = spawn_cli(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        wait_until(
            lambda count=epoch_count: (
                (tmp_path / "trained/resumed/history.csv").exists() and len(find_run("resumed").read_history()) >= count
            ),
            process,
        )
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
        assert "toolkit train --resume resumed" in get_cli_error("export")
        arguments = ("train", "--resume", "--device", "cpu")
    run_cli(*arguments)
    run_cli("train", *LONG_TRAINING, "--name", "uninterrupted")
    assert find_run("resumed").weights_path.read_bytes() == find_run("uninterrupted").weights_path.read_bytes()
    assert [epoch.train_loss for epoch in find_run("resumed").read_history()] == [
        epoch.train_loss for epoch in find_run("uninterrupted").read_history()
    ]
    assert sorted(path.name for path in tmp_path.glob("trained/resumed/[!.]*")) == [
        "fingerprints.bin",
        "held_out.bin",
        "history.csv",
        "run.json",
        "weights.safetensors",
    ]
    assert "already finished" in get_cli_error("train", "--resume", "resumed")


def test_a_long_epoch_is_checkpointed_mid_epoch(monkeypatch):
    monkeypatch.setattr(run_lifecycle, "CHECKPOINT_SECONDS", 0)
    interrupt_training(2, *SHORT_TRAINING, "--batch-size", 8)
    assert "--epochs" in get_cli_error("train", "--resume", "--epochs", 3)
    assert "Resuming at step 2 of 5" in run_cli("train", "--resume").err


def test_resume_rejects_changed_data_and_a_damaged_checkpoint(tmp_path):
    write_class_directories(tmp_path / "d", {"red": 8, "blue": 8})
    interrupt_training(2, "--arch", "spp", "--dataset", "d")
    create_color_image((5, 5, 5)).save(extra := tmp_path / "d/red/extra.png")
    assert "has changed" in get_cli_error("train", "--resume")
    extra.unlink()
    data = (path := find_run("spp-d").checkpoint_path).read_bytes()
    for damaged in (data[:1000], data[:50_000] + b"oops" + data[50_004:]):
        path.write_bytes(damaged)
        assert "damaged" in get_cli_error("train", "--resume")


def test_concurrent_trainings_share_the_cache_but_not_a_run_directory(tmp_path):
    write_class_directories(tmp_path / "d", {"red": 150, "blue": 150})
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        spawn_cli("train", *SHORT_TRAINING, "--dataset", "d", "--name", "same", env=environment) for _ in range(2)
    ]
    errors = "".join(process.communicate()[1] for process in processes)
    assert sorted(process.returncode for process in processes) == [0, 2]
    assert "never overwritten" in errors
    assert find_run("same").record.state == "finished"


def test_a_run_in_training_cannot_be_resumed_twice(tmp_path):
    process = spawn_cli("train", *LONG_TRAINING, "--epochs", 1000)
    try:
        wait_until((tmp_path / "trained/residual5-sample/history.csv").exists, process)
        assert "Another process" in get_cli_error("train", "--resume")
    finally:
        process.kill()
        process.communicate()


def test_a_kill_or_a_full_disk_during_export_leaves_the_old_file(runs_directory):
    import resource

    original_bytes = (path := runs_directory / "spp-sample/model.fp32.onnx").read_bytes()
    arguments = "export", "spp-sample", "--precision", "fp32"
    process = spawn_cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)))
    assert "Cannot write" in process.communicate()[1]
    assert (process.returncode, path.read_bytes(), list(path.parent.glob(".*.partial"))) == (2, original_bytes, [])
    kill_on_fsync = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); from toolkit.commands import main; main()"
    assert subprocess.run([sys.executable, "-c", kill_on_fsync, *arguments], capture_output=True).returncode == -9
    assert path.read_bytes() == original_bytes


def test_an_unwritable_runs_directory_is_reported(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOOLKIT_RUNS", "file/runs")
    assert "Cannot write" in get_cli_error("train", *SHORT_TRAINING)


def test_damaged_runs_are_reported_and_do_not_affect_other_runs(runs_directory):
    weights = runs_directory / "spp-sample/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert "damaged" in get_cli_error("export", "spp-sample")
    record = runs_directory / "spp-sample/run.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"format": 99}), encoding="utf-8")
    assert "Upgrade toolkit" in get_cli_error("export", "spp-sample")
    record.write_bytes(record.read_bytes()[:100])
    assert "damaged" in get_cli_error("export")
    listing = run_cli("runs").out
    assert "fp32,int8" in listing
    assert "damaged" in listing
    assert (
        len(
            run_cli("bench", "--all", "--precision", "int8", "--limit", 10, *QUICK_TIMING_OPTIONS, "--json", "-").json[
                "rows"
            ]
        )
        == 1
    )


def test_a_run_works_wherever_it_is_moved(runs_directory):
    shutil.move(runs_directory / "spp-sample", "sent here")
    assert (
        run_cli("bench", "sent here", "--precision", "int8", "--limit", 10, *QUICK_TIMING_OPTIONS, "--json", "-").json[
            "rows"
        ][0]["total"]
        == 10
    )


def test_a_closed_pipe_exits_without_a_message(runs_directory):
    process = spawn_cli("runs")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_non_ascii_names_print_in_an_ascii_locale(photo_directory):
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for arguments in (("predict", "photos", "--json", "-"), ("bench", "--precision", "fp32", *QUICK_TIMING_OPTIONS)):
        process = spawn_cli(*arguments, env=environment)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        assert "<b>x" in stdout
