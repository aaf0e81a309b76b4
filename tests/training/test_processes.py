"""Distributed training with two processes, over gloo on the loopback interface."""

import os
import socket
import subprocess
import sys

import pytest
from support import run_cli, write_class_directories, write_timm_weights

from toolkit.records.runs import find_run

# Runs the command line. Each rank writes the hash of its final weights to RUN.rankN.
WRAPPER_SOURCE = """
import hashlib, os, pathlib, sys
from toolkit.commands import main
from toolkit.training import run_lifecycle
finish_run = run_lifecycle._finish_run
def hash_weights_and_finish_run(run, network, *arguments):
    weights = run_lifecycle.serialize_tensors(network.state_dict())
    pathlib.Path(f"{run.directory.name}.rank{os.environ['RANK']}").write_bytes(hashlib.sha256(weights).digest())
    return finish_run(run, network, *arguments)
run_lifecycle._finish_run = hash_weights_and_finish_run
sys.argv = [argument.replace("{rank}", os.environ["RANK"]) for argument in sys.argv]
main()
"""


@pytest.fixture
def torchrun(tmp_path):
    (tmp_path / "wrapper.py").write_text(WRAPPER_SOURCE, encoding="utf-8")

    def run_torchrun(*arguments, expect_success=True):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        gloo_environment = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        process = subprocess.run(
            [*command, "wrapper.py", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            env=os.environ | gloo_environment,
            timeout=300,
        )
        assert (process.returncode == 0) == expect_success, process.stderr
        return process

    return run_torchrun


def test_two_processes_train_one_model(torchrun, tmp_path):
    options = "--arch", "residual5", "--limit", 1001, "--epochs", 4, "--batch-size", 63, "--device", "cpu"
    process = torchrun("train", *options)
    assert (tmp_path / "residual5-sample.rank0").read_bytes() == (tmp_path / "residual5-sample.rank1").read_bytes()
    assert process.stdout.count("test accuracy") == 1
    assert process.stderr.count("epoch 4/4") == 1
    assert os.listdir("trained") == ["residual5-sample"]
    run_cli("train", *options, "--name", "single")
    distributed_score, single_process_score = (
        find_run(name).record.results[0] for name in ("residual5-sample", "single")
    )
    assert distributed_score.total == 1001
    assert distributed_score.top1 == pytest.approx(single_process_score.top1, abs=0.04)


def test_two_processes_fine_tune_timm_network(torchrun, tmp_path):
    write_class_directories(tmp_path / "d", {"red": 12, "blue": 12})
    options = "--weights", write_timm_weights("test_efficientnet"), "--input-size", 32, "--epochs", 2, "--device", "cpu"
    torchrun("train", "--arch", "timm:test_efficientnet", "--dataset", "d", "--name", "run", *options)
    assert (tmp_path / "run.rank0").read_bytes() == (tmp_path / "run.rank1").read_bytes()
    assert find_run("run").record.results[0].top1 == 1


def test_two_processes_share_the_accurate_presets_feature_extraction(torchrun, tmp_path):
    write_class_directories(tmp_path / "d", {"red": 12, "blue": 12})
    options = "--arch", "timm:test_vit", "--weights", write_timm_weights("test_vit"), "--input-size", 32
    torchrun("train", "--preset", "accurate", "--dataset", "d", "--name", "run", "--device", "cpu", *options)
    assert (tmp_path / "run.rank0").read_bytes() == (tmp_path / "run.rank1").read_bytes()
    assert find_run("run").record.results[0].top1 == 1


def test_folds_are_distributed_across_ranks(torchrun, tmp_path):
    process = torchrun("crossval", "--arch", "spp", "--folds", 3, "--limit", 60, "--epochs", 1, "--device", "cpu")
    assert sorted(path.name for path in tmp_path.glob("*.rank?")) == [
        "spp-fold1.rank0",
        "spp-fold2.rank1",
        "spp-fold3.rank0",
    ]
    assert process.stdout.count("3 folds of sample (120 images)") == 1


@pytest.mark.parametrize("command", ["train", "crossval"])
def test_ranks_with_swapped_class_directories_are_refused(torchrun, tmp_path, command):
    for rank in (0, 1):
        write_class_directories(tmp_path / f"data{rank}", {"red": 12, "blue": 12})
    for source, target in (("red", "temporary"), ("blue", "red"), ("temporary", "blue")):
        (tmp_path / "data1" / source).rename(tmp_path / "data1" / target)
    process = torchrun(command, "--arch", "spp", "--dataset", "data{rank}", "--device", "cpu", expect_success=False)
    assert "The data of rank 1 differs from rank 0's" in process.stderr
    assert not (tmp_path / "trained").exists()
