"""Diagnostics and error handling for unusable GPUs. The driver and the devices are mocked."""

import pytest
import torch

from toolkit import ToolkitError
from toolkit.training import devices, distributed


@pytest.mark.parametrize(
    ("driver_version", "torch_cuda_version", "capability", "expected_message"),
    [
        (13, None, "8.6", "this build has no CUDA"),
        (12, "13.0", "8.6", "it needs CUDA 13, and the driver supports only 12"),
        (13, "13.0", "6.1", "the card is sm_61, and this build needs sm_75 or later"),
        (13, "13.0", "[N/A]", "out of memory"),
    ],
)
def test_unusable_gpu_reports_cause(monkeypatch, driver_version, torch_cuda_version, capability, expected_message):
    monkeypatch.setattr(devices, "get_driver_cuda_major", lambda: driver_version)
    monkeypatch.setattr(devices, "query_gpu", {"name": ["Card"], "compute_cap": [capability]}.get)
    monkeypatch.setattr(devices, "get_cuda_error", lambda device: "out of memory")
    monkeypatch.setattr(torch.version, "cuda", torch_cuda_version)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "compute_120"])
    assert devices.describe_unusable_gpu().startswith(f"torch cannot use this machine's Card: {expected_message}")


@pytest.mark.parametrize(("driver_version", "cuda_error"), [(None, "torch finds no GPU"), (13, None)])
def test_absent_or_working_gpu_reports_nothing(monkeypatch, driver_version, cuda_error):
    monkeypatch.setattr(devices, "get_driver_cuda_major", lambda: driver_version)
    monkeypatch.setattr(devices, "get_cuda_error", lambda device: cuda_error)
    assert devices.describe_unusable_gpu() is None


@pytest.mark.parametrize(("name", "expected_message"), [(None, "3 processes for 2 GPU"), ("cuda:0", "cannot share")])
def test_processes_never_share_a_gpu(monkeypatch, name, expected_message):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ToolkitError, match=expected_message):
        devices.choose_device(name)


@pytest.mark.parametrize(("device", "is_group_destroyed"), [("cuda", False), ("cpu", True)])
def test_a_failed_rank_does_not_wait_for_nccl(monkeypatch, device, is_group_destroyed):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    called_functions = []
    for name in ("init_process_group", "get_rank", "get_world_size", "destroy_process_group"):
        monkeypatch.setattr(distributed.dist, name, lambda *_, name=name, **__: called_functions.append(name))
    with pytest.raises(ZeroDivisionError), distributed.open_process_group(torch.device(device)):
        raise ZeroDivisionError
    assert ("destroy_process_group" in called_functions) == is_group_destroyed
