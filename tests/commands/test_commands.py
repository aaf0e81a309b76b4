import subprocess
import sys

import pytest
import torch
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, create_color_image, get_cli_error, run_cli, spawn_cli

from toolkit.doctor import check_runtime_wheels, suggest_cuda_fix
from toolkit.runtime.backends.nvidia import MISSING_LIBRARIES


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("train --head spp", "--arch"),
        ("train --arch timm:resnet1", "Try resnet1"),
        ("train --arch timm:resnet18.nothing", "There are: resnet18."),
        ("train --arch timm:hf-hub:someone/model", "Could not download the config.json of someone/model"),
        ("train --arch torchvision:nothing", "no classifier named"),
        ("train --arch timm:", "should read"),
        ("train --arch nets:build", "--random-weights"),
        ("train --arch nowhere:build --random-weights", "No module named"),
        ("train --arch timm:resnet18 --recipe classic", "built-in"),
        ("train --arch thin --normalize imagenet", "takes no"),
        ("export --module timm:resnet18", "--pretrained"),
        ("train --arch resnet", "Unknown architecture"),
        ("train --arch residual24", "1 + 4 x blocks"),
        ("train --arch plain4000001", "1001"),
        ("train --arch thin --input-size 0", "out of range"),
        ("train --arch thin --input-size 28,,x", "empty entry"),
        ("train --arch residual --input-size 7", "smallest"),
        ("train --arch residual --input-size 8000 --batch-size 5000", "GB"),
        ("train --arch thin --levels 1,2", "--head spp"),
        ("train --arch spp --levels 1,999", "pyramid levels"),
        ("train --arch thin --lr nan", "--lr"),
        ("train --arch thin --epochs 0", "--epochs"),
        ("train --arch thin --limit 1", "--limit"),
        ("train --arch thin --device tpu", "Unknown device"),
        ("train --arch thin --dataset nowhere", "No data set at nowhere"),
        ("train --arch thin --dataset .", "class directories"),
        ("train --arch thin --name ../x", "cannot name a run"),
        ("train --resume", "No unfinished run"),
        ("export", "toolkit train"),
        ("export nothing", "No run named nothing"),
        ("export --precision int4", "Unknown precision"),
        ("bench", "toolkit train"),
        ("bench --input-size 28,x", "not a size"),
        ("bench missing.onnx", "no file"),
        ("bench --batch-size 0", "--batch-size: 0 is not an integer from 1"),
        ("bench --batch-size 1,x", "--batch-size: 'x' is not an integer"),
        ("bench --min-accuracy 150%", "--min-accuracy: 1.5 is 150%"),
        ("bench --range 2", "--range: '2' is not valid. Choose from 1, 255"),
        ("crossval --folds 1", "--folds: 1 is not an integer from 2"),
        ("crossval --resume --folds 3", "Leave out --folds"),
        ("train --resume --no-flip", "Leave out --flip/--no-flip"),
        ("train --resume --seed 0", "Leave out --seed"),
        ("train --weights missing.pt", "--weights: There is no file missing.pt"),
        ("predict . --threads 2000", "--threads: 2000"),
        ("predict missing.png", "missing.png"),
        ("tune", "toolkit train"),
        ("report", "toolkit train"),
        ("fly", "No such command"),
    ],
)
def test_invalid_input_gets_a_short_error_and_creates_no_files(tmp_path, arguments, expected_message):
    assert expected_message in get_cli_error(*arguments.split())
    assert list(tmp_path.iterdir()) == []
    assert not (tmp_path.parent / "x").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error():
    assert "cannot run" in get_cli_error("train", "--arch", "thin", "--device", "cuda")


@pytest.mark.parametrize(
    "arguments",
    [
        ("--help",),
        ("runs",),
        ("compare", "bench.json", "bench.json"),
        ("predict", "a.png", "--model", "spp-sample", "--provider", "cpu"),
        ("bench", "spp-sample", "--limit", "10", "--provider", "cpu", *QUICK_TIMING_OPTIONS),
    ],
)
def test_inference_and_reporting_commands_do_not_import_torch(runs_directory, arguments):
    create_color_image((9, 9, 9)).save("a.png")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", REPOSITORY_ROOT / "cli.py", *arguments],
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr[-500:]
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported
    assert "torch" not in imported


def test_nothing_is_printed_after_a_commands_last_line():
    process = spawn_cli("train", "--arch", "residual5", "--limit", 100, "--epochs", 1, "--device", "cpu")
    _, stderr = process.communicate()
    assert process.returncode == 0
    assert stderr.splitlines()[-1].startswith("epoch 1/1")  # a library can print warnings at interpreter exit


def test_doctor_checks_devices_and_providers():
    lines = [line.split() for line in run_cli("doctor").out.splitlines()]
    assert {("torch", "cpu", "works"), ("provider", "cpu", "works")} <= {tuple(line[:3]) for line in lines}
    assert {"openvino", "cuda", "tensorrt", "webgpu"} <= {line[1] for line in lines if line[:1] == ["provider"]}


def test_doctor_suggests_fixes():
    assert (
        "pip uninstall -y onnxruntime onnxruntime-gpu"
        in check_runtime_wheels({"onnxruntime": "1", "onnxruntime-gpu": "1"}).fix
    )
    assert "no kernels for this card" in suggest_cuda_fix("13.0", 13, "CUDA error: no kernel image is available")
    assert 'install "onnxruntime-gpu[cuda]"' in suggest_cuda_fix(None, 13, "")
    assert "supports CUDA 12. Update it" in suggest_cuda_fix("13.0", 12, "CUDA failure 35")
    assert "Update" not in suggest_cuda_fix("13.0", 13, "CUDA failure 2: out of memory")


@pytest.mark.parametrize(
    ("libraries", "expected"),
    [
        ("libcurand.so.10", '"onnxruntime-gpu[cuda]"'),
        ("cudnn64_9.dll", '"onnxruntime-gpu[cuda,cudnn]"'),
        ("libcurand.so.10, libnvinfer.so.10", '"onnxruntime-gpu[cuda]"'),
        ("libnvinfer.so.10, libnvonnxparser.so.10", '"tensorrt-cu13==10.*"'),
    ],
)
def test_doctor_names_the_package_of_a_missing_library(libraries, expected):
    assert f"pip install {expected}" in suggest_cuda_fix("13.0", 13, f"{MISSING_LIBRARIES}: {libraries}")
