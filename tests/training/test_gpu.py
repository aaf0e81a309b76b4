import json
import subprocess
import sys
from itertools import islice

import pytest
import torch
from support import REPOSITORY_ROOT, build_trainer, plan_run

from toolkit.training.capture import WARMUP_STEPS, CapturedSteps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gpu_check_passes(tmp_path, device):
    options = f"--device {device} --arch residual5 --small-images sample --min-top1 0.5 --seconds 0.02 --results ."
    command = [sys.executable, REPOSITORY_ROOT / "benchmarks/gpu_check.py", *options.split()]
    subprocess.run([*command, "--train-options", "--limit 400 --epochs 3"], check=True, capture_output=True)
    rows = json.loads((tmp_path / f"gpu-check-{device}.json").read_bytes())["rows"]
    skipped_checks = {row["check"] for row in rows if row["state"] != "passed"}
    assert len(rows) == 9
    cuda_only_checks = {"capture", "compiled_throughput"} if device == "cpu" else set()
    assert skipped_checks == {"photo_throughput", *cuda_only_checks}


def test_the_gpu_check_continues_after_a_failure(tmp_path):
    command = [sys.executable, REPOSITORY_ROOT / "benchmarks/gpu_check.py", "--device", "cpu", "--results", "."]
    process = subprocess.run([*command, "--checks", "export,photo_throughput"], check=False, capture_output=True)
    rows = json.loads((tmp_path / "gpu-check-cpu.json").read_bytes())["rows"]
    assert (process.returncode, [row["state"] for row in rows]) == (1, ["failed", "not run"])


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fast", "classic"])
def test_replayed_step_never_synchronizes_with_host(recipe):
    trainer = build_trainer(*plan_run(recipe=recipe, limit=2000, sizes=(28,)), "cuda:0")
    trainer.run_step = CapturedSteps(trainer.train_step, trainer.device)
    steps = trainer.iterate_steps()
    list(islice(steps, WARMUP_STEPS + 1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        list(islice(steps, 5))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.train_step.images.is_resident
    assert len(trainer.run_step.graphs) == 1


@pytest.mark.gpu
def test_step_with_host_readback_runs_uncaptured():
    trainer = build_trainer(*plan_run(limit=320, epochs=2, sizes=(28,)), "cuda:0")
    trainer.run_step = CapturedSteps(trainer.train_step, trainer.device)
    values = []
    trainer.network.head.register_forward_hook(lambda module, inputs, output: values.append(output[0, 0].item()))
    list(islice(trainer.iterate_steps(), 6))
    assert (len(values), trainer.run_step.graphs) == (6, {})
