"""Verifies on the CPU that the training step can be captured.

A CUDA graph repeats the same kernels with the same scalar arguments on the same addresses. These tests replay a step's
ATen calls in the same way, and require weights identical to those of eager training.
"""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    REPOSITORY_ROOT,
    build_trainer,
    change_recipe,
    create_context,
    plan_run,
    write_class_directories,
    write_timm_weights,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from toolkit.models.weights import serialize_tensors
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner
from toolkit.training import devices
from toolkit.training.capture import WARMUP_STEPS
from toolkit.training.trainer import Trainer
from toolkit.tuning.distillation import Distiller, Teacher
from toolkit.tuning.fake_quantization import FakeQuantizeMode
from toolkit.tuning.second_teacher import ScoredCrops

# On CUDA these read a value back, have an output shape that depends on values, or make a tensor on the host.
FORBIDDEN_OPERATORS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "lift_fresh"}


class RecordedStep(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in FORBIDDEN_OPERATORS, function
        result = function(*args, **kwargs or {})
        if function.namespace == "aten":
            self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        """Repeat the calls. Recorded results are replaced by the new ones, and all other arguments are reused."""
        results = {}

        def get_current_tensor(tensor):
            return results.get(id(tensor), tensor)

        for function, args, kwargs, recorded_result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, get_current_tensor, (args, kwargs))
            result = function(*args, **kwargs)
            results |= zip(map(id, tree_leaves(recorded_result)), tree_leaves(result), strict=True)


class ReplayedSteps:
    """The CPU's counterpart of `CapturedSteps`."""

    def __init__(self, step):
        self.step = step
        self.recordings = {}
        self.run_counts = Counter()
        self.replay_count = 0

    def __call__(self, layout):
        self.run_counts[layout] += 1
        if layout in self.recordings:
            self.recordings[layout].replay()
            self.replay_count += 1
        elif self.run_counts[layout] <= WARMUP_STEPS:
            self.step(layout)
        else:
            with self.recordings.setdefault(layout, RecordedStep()):
                self.step(layout)


def train_eager_and_replayed(create_trainer):
    """Train one trainer eagerly and one by replay, and return both."""
    eager, replayed = create_trainer(), create_trainer()
    replayed.run_step = ReplayedSteps(replayed.train_step)
    for trainer in (eager, replayed):
        list(trainer.iterate_steps())
    assert replayed.run_step.replay_count >= 5
    return eager, replayed


def assert_replay_is_identical(create_trainer):
    eager, replayed = train_eager_and_replayed(create_trainer)
    states = [trainer.state_dict() for trainer in (eager, replayed)]
    for state in states:
        del state["seconds"], state["history"]
    assert serialize_tensors(states[0]) == serialize_tensors(states[1])
    assert [replace(epoch, seconds=0) for epoch in replayed.history] == [
        replace(epoch, seconds=0) for epoch in eager.history
    ]
    return replayed


@pytest.fixture
def photo_directory(tmp_path):
    counts = {"red": 14, "green": 14, "blue": 14}
    return str(write_class_directories(tmp_path / "photos", counts, ((60, 80), (70, 50), (140, 130))))


def plan_timm_run(photo_directory, **options):
    return plan_run("timm:test_efficientnet", photo_directory, batch_size=6, epochs=3, flip=True, **options)


@pytest.mark.parametrize("arch", ["residual5", "spp"])
def test_fast_recipe_with_mixed_sizes(arch):
    record, splits = plan_run(arch, sizes=(16, 28), batch_size=16, epochs=4)
    record = change_recipe(record, size_weights=(0.5, 0.5), zero_sum=("head.hidden.weight",))
    trainer = assert_replay_is_identical(lambda: build_trainer(record, splits))
    assert sorted(map(len, trainer.run_step.recordings)) == [1, 1, 2]


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_classic_recipe_with_dropout(optimizer):
    record, splits = plan_run(recipe="classic", batch_size=20, epochs=2)
    record = change_recipe(record, optimizer=optimizer, momentum=0.9, schedule="triangle")
    assert_replay_is_identical(lambda: build_trainer(record, splits))


@pytest.mark.parametrize("max_resident_bytes", [devices.MAX_CPU_RESIDENT_BYTES, 0])
def test_pretrained_recipe_on_photos_of_mixed_shapes(photo_directory, monkeypatch, max_resident_bytes):
    monkeypatch.setattr(devices, "MAX_CPU_RESIDENT_BYTES", max_resident_bytes)
    record, splits = plan_timm_run(photo_directory, weights=write_timm_weights("test_efficientnet"), sizes=(32, 40))
    trainer = assert_replay_is_identical(lambda: build_trainer(record, splits))
    assert (record.recipe.name, trainer.train_step.images.is_resident) == ("pretrained", max_resident_bytes > 0)


def test_scratch_recipe(photo_directory):
    record, splits = plan_timm_run(photo_directory, random_weights=True, sizes=(48,))
    assert record.recipe.name == "scratch"
    assert_replay_is_identical(lambda: build_trainer(record, splits))


def test_resumed_run():
    record, splits = plan_run(sizes=(20,), batch_size=16, epochs=4)
    interrupted = build_trainer(record, splits)
    state = next(
        serialize_tensors(interrupted.state_dict()) for _ in interrupted.iterate_steps() if interrupted.step == 8
    )

    def create_resumed_trainer():
        trainer = build_trainer(record, splits)
        trainer.load_state_dict(safetensors.torch.load(state))
        return trainer

    assert_replay_is_identical(create_resumed_trainer)


@pytest.mark.parametrize("variant", ["one teacher", "two teachers", "quantization-aware"])
def test_distillation(variant):
    record, splits = plan_run(sizes=(20,), batch_size=16, epochs=3)
    teacher_path = REPOSITORY_ROOT / "tests/format1/run/model.fp32.onnx"
    distiller = Distiller(Teacher(Runner(open_model(teacher_path)), 28, splits, np.zeros(0, int)), create_context())
    crops = None
    if variant == "two teachers":
        record = change_recipe(record, max_mixup=0.5, crop_area=0.4)
        crops = ScoredCrops(record, torch.randn(2 * 96, 10), epochs=2)
    elif variant == "quantization-aware":
        record = change_recipe(record, simulate_int8=True, frozen_norm=True)
    assert_replay_is_identical(lambda: distiller.create_trainer(record, {}, crops))


@pytest.mark.parametrize("recipe", ["fast", "classic", "pretrained"])
def test_every_tensor_of_a_step_is_created_on_the_training_device(photo_directory, recipe):
    """The default device `meta` simulates the host: a tensor created without a device is allocated there."""
    if recipe == "pretrained":
        record, splits = plan_timm_run(photo_directory, weights=write_timm_weights("test_efficientnet"), sizes=(32,))
    else:
        record, splits = plan_run(recipe=recipe, sizes=(16, 20), batch_size=16)
        record = change_recipe(record, mixed_phase=float(recipe == "fast"), max_mixup=0.5)
    network = build_trainer(record, splits).network
    with torch.device("meta"):
        trainer = Trainer(network, splits, record, create_context())
        trainer.train_step.forward_mode = FakeQuantizeMode() if recipe == "classic" else nullcontext()
        steps = trainer.iterate_steps()
        next(steps)
        with RecordedStep() as recording:
            next(steps)
        steps.close()
    tensors = [leaf for call in recording.calls for leaf in tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


def test_replay_detects_learning_rate_stored_as_python_float():
    """Negative control: the replay comparison must detect a step that cannot be captured."""
    record, splits = plan_run(sizes=(20,), batch_size=16, epochs=2)

    def create_trainer():
        trainer = build_trainer(record, splits)
        group = trainer.train_step.optimizer.optimizers[0].param_groups[0]
        trainer.train_step.optimizer.set_lr_multiplier = lambda multiplier: group.update(lr=0.1 * multiplier)
        return trainer

    eager, replayed = train_eager_and_replayed(create_trainer)
    assert serialize_tensors(eager.network.state_dict()) != serialize_tensors(replayed.network.state_dict())
