import json
from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np
import pytest
import torch
from support import build_trainer, create_context, get_cli_error, plan_run, run_cli, write_class_directories

import toolkit
from toolkit.benchmarking.target import BenchTarget
from toolkit.data.dataset import VALIDATION, Dataset
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.data.store import ImageStore
from toolkit.evaluation.images import ImageSet
from toolkit.models.networks import BuiltInNetwork
from toolkit.models.weights import serialize_tensors
from toolkit.records.runs import find_run
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner
from toolkit.training.evaluator import Evaluator
from toolkit.training.initialization import initialize_weights

TINY_RUN_OPTIONS = ("--limit", 60, "--epochs", 1, "--device", "cpu")


def test_train_learns_every_size_and_logs_configuration(sample_workflow, runs_directory):
    output = sample_workflow[1]
    for expected_text in (
        "sample: 1,500 images",
        "Recipe fast",
        "device cpu",
        "demo data",
        "--dataset cifar10",
        "epoch 4/4",
    ):
        assert expected_text in output.err
    assert output.out.endswith("Next: toolkit export\n")
    for name in ("residual5-sample", "spp-sample"):
        run = find_run(name)
        assert [score.size for score in run.record.results] == [28, 40, 56]
        assert min(score.top1 for score in run.record.results) > 0.7
        assert [epoch.epoch for epoch in run.read_history()] == [1, 2, 3, 4]
        assert not run.checkpoint_path.exists()
        assert not toolkit.load_model(name).training


def test_seed_determines_weights_and_runs_are_never_overwritten():
    for seed in (1, 1, 2):
        run_cli("train", "--arch", "thin", "--seed", seed, *TINY_RUN_OPTIONS)
    first, second, third = (find_run(f"thin-sample{suffix}").weights_path.read_bytes() for suffix in ("", "-2", "-3"))
    assert first == second != third
    assert "never overwritten" in get_cli_error("train", "--arch", "thin", "--name", "thin-sample", *TINY_RUN_OPTIONS)


def test_classic_is_the_published_recipe():
    cnn, spp = (plan_run(arch, recipe="classic")[0] for arch in ("thin", "spp"))
    hyperparameters = [
        (recipe.batch_size, recipe.epochs, recipe.adam_epsilon, recipe.init, recipe.lr)
        for recipe in (cnn.recipe, spp.recipe)
    ]
    assert hyperparameters == [(50, 200, 1e-7, "glorot", 1e-3), (100, 300, 1e-8, "lecun", 1e-3)]
    assert (cnn.sizes, cnn.recipe.mixed_precision, cnn.recipe.shift, cnn.recipe.flip) == ((28,), False, 0, False)
    run_cli("train", "--arch", "spp", "--recipe", "classic", *TINY_RUN_OPTIONS)
    run = find_run("spp-sample")
    assert (run.record.data.validation, run.read_history()[0].test_accuracy) == (0, run.record.results[0].top1)
    assert "agreement" in run_cli("export").out


@pytest.mark.parametrize("recipe", ["fast", "classic"])
@pytest.mark.parametrize("interrupt_step", [1, 3, 5])
def test_resume_from_state_dict_matches_uninterrupted_training(recipe, interrupt_step):
    record, splits = plan_run(recipe=recipe, epochs=2, batch_size=32)
    uninterrupted, interrupted, resumed = (build_trainer(record, splits) for _ in range(3))
    list(uninterrupted.iterate_steps())
    list(islice(interrupted.iterate_steps(), interrupt_step))
    resumed.load_state_dict({name: value.contiguous().clone() for name, value in interrupted.state_dict().items()})
    list(resumed.iterate_steps())
    assert serialize_tensors(resumed.network.state_dict()) == serialize_tensors(uninterrupted.network.state_dict())
    assert [replace(row, seconds=0) for row in resumed.history] == [
        replace(row, seconds=0) for row in uninterrupted.history
    ]


def test_default_recipe_depends_on_dataset(tmp_path):
    write_class_directories(tmp_path / "d", {"red": 30, "blue": 6}, shapes=((150, 200), (200, 150)))
    photos, _ = plan_run(dataset="d", limit=None)
    sample, _ = plan_run(limit=None)
    assert (photos.main_size, photos.recipe.flip, photos.recipe.balance) == (96, False, True)
    assert (sample.sizes[0], sample.sizes[-1], sample.recipe.flip, sample.recipe.balance) == (28, 56, True, False)
    assert photos.recipe.epochs > 3 * sample.recipe.epochs


def test_training_converges_with_500_classes():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 500
    class_patterns = rng.integers(0, 200, (500, 3, 4, 4))
    images = (class_patterns[labels] + rng.integers(0, 56, (3000, 3, 4, 4))).astype(np.uint8)
    store = ImageStore.from_array(images.repeat(4, axis=2).repeat(4, axis=3))
    dataset = Dataset("many", "many", tuple(map(str, range(500))), store, labels, np.zeros(3000, np.uint8))
    record, splits = plan_run(dataset=dataset, limit=None, epochs=8, sizes=(16,))
    assert list(build_trainer(record, splits).iterate_steps())[-1].validation_accuracy > 0.8


def test_images_below_minimum_size_are_upscaled(tmp_path):
    write_class_directories(tmp_path / "d", {"red": 6, "blue": 6}, shapes=((4, 4),))
    run_cli("train", "--arch", "residual5", "--dataset", "d", "--epochs", 4)
    assert find_run("residual5-d").record.main_size == 8


def test_init_keeps_weights_and_replaces_last_layer(runs_directory, tmp_path):
    write_class_directories(tmp_path / "d", {"red": 8, "blue": 8})
    run_cli("train", "--init", "spp-sample", "--dataset", "d", "--epochs", 1, "--lr", 1e-6)
    parent, child = toolkit.load_model("spp-sample"), toolkit.load_model("spp-d")
    assert torch.allclose(parent.head.hidden.weight, child.head.hidden.weight, atol=1e-4)
    assert (child.head.output.out_features, find_run("spp-d").record.parent) == (2, "spp-sample")
    assert "another network" in get_cli_error("train", "--init", "spp-sample", "--arch", "thin", *TINY_RUN_OPTIONS)


def test_init_leaves_inherited_filters_at_their_scale():
    run_cli("train", "--arch", "spp", "--recipe", "classic", *TINY_RUN_OPTIONS)
    run_cli("train", "--init", "spp-sample", "--name", "child", "--lr", 1e-6, *TINY_RUN_OPTIONS)
    parent, child = (toolkit.load_model(name).stages[0].weight for name in ("spp-sample", "child"))
    assert torch.allclose(parent, child, atol=1e-4)


def test_whitening_uses_all_batches_and_skips_zero_variance_directions():
    record, _ = plan_run()
    network = BuiltInNetwork(msgspec.structs.replace(record.network, channels=3))
    grayscale_images = torch.nn.functional.interpolate(torch.rand(8, 1, 6, 6), 24, mode="bilinear").expand(
        -1, 3, -1, -1
    )
    initialize_weights(network, record.recipe, [torch.zeros(1, 3, 24, 12), grayscale_images])
    deviations = network.stem[0].conv(grayscale_images)[..., 1:-1, 1:-1].std(dim=(0, 2, 3))
    assert 0.3 < deviations.min() < deviations.max() < 2


def test_fp32_evaluation_in_training_gives_the_exports_predictions(runs_directory):
    """Each epoch's validation may run in bf16, so its accuracy is only close."""
    run = find_run("residual5-sample")
    splits = split_dataset(open_dataset("sample"))
    images = ImageSet.from_split(splits, VALIDATION)
    model = open_model(run)
    export_predictions = BenchTarget(model, images).predict_classes(Runner(model), 28)
    evaluator = Evaluator(toolkit.load_model(run), run.record.preparation, create_context())
    assert evaluator.predict(images, 28).tolist() == export_predictions.tolist()
    assert run.read_history()[-1].validation_accuracy == pytest.approx(
        np.mean(export_predictions == images.labels), abs=0.01
    )


def test_test_only_class_and_duplicate_test_images_are_reported(tmp_path):
    write_class_directories(tmp_path / "d/train", {"red": 4, "blue": 4})
    write_class_directories(tmp_path / "d/test", {"red": 1})
    assert "1 training image(s) duplicate" in run_cli("train", "--arch", "spp", "--dataset", "d", *TINY_RUN_OPTIONS).err
    write_class_directories(tmp_path / "d/test", {"green": 1})
    assert "no training images: green" in get_cli_error("train", "--arch", "spp", "--dataset", "d")


def test_a_nan_loss_leaves_a_failed_run(tmp_path):
    assert "--lr" in get_cli_error(
        "train", "--arch", "spp", "--recipe", "classic", "--lr", 1e30, *TINY_RUN_OPTIONS, "--batch-size", 10
    )
    assert json.loads((tmp_path / "trained/spp-sample/run.json").read_bytes())["state"] == "failed"
    assert "NaN" in get_cli_error("export")
    assert "failed" in run_cli("runs").out


def test_running_out_of_gpu_memory_names_the_options(monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(BuiltInNetwork, "forward", raise_out_of_memory)
    assert "--batch-size" in get_cli_error("train", "--arch", "spp", *TINY_RUN_OPTIONS)


@pytest.mark.system
@pytest.mark.parametrize("sizes", ["16", "16,24"])
def test_compiled_training_matches_eager_training(sizes):
    """Requires a C++ compiler."""
    options = "--arch", "spp", "--input-size", sizes, "--limit", 128, "--epochs", 2, "--device", "cpu"
    run_cli("train", *options, "--name", "compiled", "--compile")
    run_cli("train", *options, "--name", "eager")
    compiled_loss, eager_loss = (find_run(name).read_history()[-1].train_loss for name in ("compiled", "eager"))
    assert compiled_loss == pytest.approx(eager_loss, rel=0.05)
    assert toolkit.load_model("compiled").state_dict().keys() == toolkit.load_model("eager").state_dict().keys()
