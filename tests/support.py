"""Helpers that run the real commands and create small test data."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from toolkit.commands import run_command

REPOSITORY_ROOT = Path(__file__).parents[1]
TOOLKIT_COMMAND = (sys.executable, "-m", "toolkit")
QUICK_TIMING_OPTIONS = ("--seconds", "0.02")
COLORS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (40, 60, 220)}


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_cli(*arguments, status=0):
    """Run a command in this process, and assert that its exit code is `status`."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        exit_code = run_command([str(argument) for argument in arguments])
    result = CommandResult(exit_code, *(stream.buffer.getvalue().decode() for stream in streams))
    assert result.status == status, result
    return result


def get_cli_error(*arguments):
    """Assert that a command exits with code 2 and an error message of at most two lines. Returns the message."""
    message = "Error: " + run_cli(*arguments, status=2).err.split("Error: ", 1)[1]
    assert len(message.splitlines()) <= 2, message
    return message


def spawn_cli(*arguments, **options):
    command = [*TOOLKIT_COMMAND, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", **options)


def wait_until(condition, process):
    """Poll until `condition()` is true. Fails if `process` exits first, or after 120 seconds."""
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def get_test_data_path(name):
    if not (directory := os.environ.get("TOOLKIT_TEST_DATA")):
        pytest.skip("TOOLKIT_TEST_DATA is not set")
    path = Path(directory) / name
    assert path.exists(), f"TOOLKIT_TEST_DATA has no {name}"
    return path


def create_color_image(color, shape=(24, 24), seed=0):
    """An image of the RGB `color` with uniform noise."""
    noise = np.random.default_rng([seed, *color]).integers(-30, 30, (*shape, 3))
    return Image.fromarray(np.clip(noise + color, 0, 255).astype(np.uint8))


def create_smooth_image(seed, shape=(96, 128)):
    """A smooth random image that, like a photo, is robust to resizing and compression."""
    cells = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), np.uint8)
    return Image.fromarray(cells).resize(shape[::-1], Image.Resampling.BICUBIC)


def write_class_directories(root, counts, shapes=((24, 24),), suffixes=(".png",), seed=0):
    """Write a directory of noisy single-color images for each class. `counts` maps class names to image counts."""
    for (name, count), color in zip(counts.items(), COLORS.values(), strict=False):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = create_color_image(COLORS.get(name, color), shapes[index % len(shapes)], seed + index)
            image.save(root / name / f"{seed + index}{suffixes[index % len(suffixes)]}")
    return root


def write_onnx_file(path, text, **save_options):
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>\n' + text), path, **save_options)
    return path


def write_timm_weights(name, path="weights.safetensors"):
    """Write a substitute for pretrained weights: random values, with batch norm statistics that suit real images."""
    import safetensors.torch
    import timm
    import torch

    from toolkit.exporting.random_weights import reinitialize_degenerate_weights

    torch.manual_seed(0)
    module = timm.create_model(name)
    reinitialize_degenerate_weights(module, 3, module.pretrained_cfg["input_size"][1:])
    safetensors.torch.save_file(module.state_dict(), path)
    return path


def plan_run(arch="residual5", dataset="sample", limit=96, **options):
    """Return a run's record and splits, as `train` would plan them."""
    from toolkit.data.sources import open_dataset
    from toolkit.data.splits import split_dataset
    from toolkit.models.architectures import resolve_architectures
    from toolkit.training.options import TrainOptions
    from toolkit.training.plan import create_training_plans

    splits = replace(split_dataset(open_dataset(dataset) if isinstance(dataset, str) else dataset), limit=limit)
    train_options = TrainOptions(tuple(resolve_architectures([arch], None, None)), **options)
    (plan,) = create_training_plans(train_options, splits, create_context())
    return plan.record, splits


def change_recipe(record, **changes):
    return replace(record, recipe=replace(record.recipe, **changes))


def create_context(device="cpu"):
    import torch

    from toolkit.training.distributed import SINGLE_PROCESS_GROUP
    from toolkit.training.options import ExecutionContext

    return ExecutionContext(torch.device(device), SINGLE_PROCESS_GROUP)


def build_trainer(record, splits, device="cpu", weights=None):
    from toolkit.training.model_builder import build_initial_network
    from toolkit.training.trainer import Trainer

    context = create_context(device)
    return Trainer(build_initial_network(splits, record, context, weights or {}), splits, record, context)


def iterate_batches(record, splits, epoch=0, epoch_period=None):
    """The augmented batches of one epoch."""
    from toolkit.training.augmenter import create_batch
    from toolkit.training.image_buffer import ImageBuffer
    from toolkit.training.sampler import Sampler

    context = create_context()
    sampler = Sampler(splits, record, context, epoch_period)
    images = ImageBuffer(sampler.store, sampler.train_indices, record, sampler.batch_length, context.device)
    plan = sampler.plan_epoch(epoch)
    for rows, layout in images.iterate_batches(plan.table, plan.layouts):
        yield create_batch(images, rows, layout, use_mixup=record.recipe.max_mixup > 0)


@contextmanager
def interrupt_at_step(step):
    """Raise KeyboardInterrupt in any training that is about to run `step`."""
    from toolkit.training.trainer import Trainer

    train_on_rows = Trainer._train_on_rows

    def interrupt(trainer, *arguments):
        if trainer.step == step:
            raise KeyboardInterrupt
        train_on_rows(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_train_on_rows", interrupt)
        yield
