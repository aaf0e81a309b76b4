"""The accurate preset, on tiny timm networks whose weights are random substitutes."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    build_trainer,
    change_recipe,
    create_context,
    get_cli_error,
    interrupt_at_step,
    plan_run,
    run_cli,
    write_class_directories,
    write_timm_weights,
)

import toolkit
from toolkit.data.dataset import TEST, TRAIN, VALIDATION
from toolkit.evaluation.images import ImageSet
from toolkit.models.sources import timm_models
from toolkit.progress import ProgressUpdate, ignore_progress
from toolkit.records.runs import find_run
from toolkit.training import plan
from toolkit.training.accurate import fit_accurate_network
from toolkit.training.evaluator import Evaluator
from toolkit.training.linear_probe import ProbedNetwork
from toolkit.training.model_builder import load_network
from toolkit.training.options import TrainOptions

NETWORK = "test_vit"
ARCH = f"timm:{NETWORK}"


@pytest.fixture
def options(tmp_path):
    """The keywords of `train` and `cross_validate` for 60 images in three colors."""
    write_class_directories(tmp_path / "data", {"red": 20, "green": 20, "blue": 20})
    weights = write_timm_weights(NETWORK)
    return {"arch": ARCH, "weights": weights, "dataset": "data", "preset": "accurate", "input_size": [32, 48]}


@pytest.fixture
def extracted_images(monkeypatch):
    """A list that gains the data set index and the size of every image whose features are computed."""
    calls = []
    extract_features = ProbedNetwork.extract_features

    def record_call(probed_network, images, size):
        calls.extend((index, size) for index in images.indices.tolist())
        return extract_features(probed_network, images, size)

    monkeypatch.setattr(ProbedNetwork, "extract_features", record_call)
    return calls


def read_backbone_weights(path="weights.safetensors"):
    return {f"model.{name}": value for name, value in safetensors.torch.load_file(path).items() if "head" not in name}


def fit_network(record, splits):
    network = load_network(record, create_context(), read_backbone_weights())
    return network, fit_accurate_network(network, splits, record, create_context(), ignore_progress)


def list_changed_weights(run, weights_path):
    initial_weights = safetensors.torch.load_file(weights_path)
    weights = toolkit.load_model(run).model.state_dict()
    return [name for name, value in weights.items() if not torch.equal(value, initial_weights[name])]


def test_preset_trains_only_the_classifier_and_gives_an_ordinary_run(options, extracted_images, monkeypatch):
    monkeypatch.setattr(plan, "ACCURATE_BACKBONE", ARCH)
    monkeypatch.setattr(timm_models, "try_to_load_from_cache", lambda *_: options["weights"])
    output = run_cli("train", "--preset", "accurate", "--dataset", "data", "--name", "run", "--device", "cpu", "--flip")
    assert "chosen on 51 held-out predictions" in output.err
    assert "--flip apply only to fine-tuning" in output.err
    run = find_run("run")
    record = run.record
    assert (record.recipe.name, record.recipe.epochs, record.sizes) == ("accurate", 0, (48, 96))
    assert record.recipe.l2_penalty > 0
    assert [result.top1 for result in record.results] == [1, 1]
    assert len(extracted_images) == len(set(extracted_images)) == 2 * record.data.train + record.data.validation
    assert list_changed_weights(run, options["weights"]) == ["head.weight", "head.bias"]
    assert not list(run.directory.glob("features*"))
    toolkit.export(run, precision="fp32")
    (prediction,) = toolkit.Classifier(run, input_size=96).predict("data/blue/0.png")
    assert prediction.label == "blue"
    assert 0.9 < prediction.probability < 0.999  # 51 correct predictions do not justify certainty
    run_cli("report", "run")


def test_default_for_photos_ends_with_a_line_on_the_accurate_preset(tmp_path):
    write_class_directories(tmp_path / "data", {"red": 6, "blue": 6}, ((140, 140),))
    command = "train", "--dataset", "data", "--input-size", 32, "--epochs", 1, "--device", "cpu"
    weights = write_timm_weights("mobilenetv4_conv_small")
    assert "--preset accurate" in run_cli(*command, "--weights", weights).out.splitlines()[-1]
    assert "--preset" not in run_cli(*command, "--arch", "spp").out


@pytest.mark.parametrize(
    ("name", "keywords", "expected_recipe"),
    [
        ("convnextv2_atto.fcmae", {}, "accurate"),
        ("convnextv2_atto.fcmae", {"preset": "compact"}, "pretrained"),
        ("convnextv2_atto.fcmae", {"random_weights": True}, "scratch"),
        (NETWORK, {}, "pretrained"),
    ],
)
def test_weights_with_no_classifier_get_the_accurate_recipe_by_default(options, name, keywords, expected_recipe):
    weights = None if "random_weights" in keywords else write_timm_weights(name)
    record, _ = plan_run(f"timm:{name}", "data", weights=weights, sizes=(32,), **keywords)
    assert record.recipe.name == expected_recipe


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--arch", "residual5"), "residual5 is a built-in one"),
        (("--random-weights",), "Leave --random-weights out"),
        (("--recipe", "classic"), "Leave --recipe classic out"),
    ],
)
def test_preset_rejects_networks_without_pretrained_weights(arguments, expected_message):
    assert expected_message in get_cli_error("train", "--preset", "accurate", *arguments)


def test_resuming_reuses_the_features_and_gives_the_same_weights(options, extracted_images):
    def interrupt_at_main_size(event):
        if isinstance(event, ProgressUpdate) and event.task.endswith("48"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toolkit.train(**options, device="cpu", progress=interrupt_at_main_size)
    assert extracted_images
    resumed_run = toolkit.train(resume=True, device="cpu")
    assert len(extracted_images) == len(set(extracted_images))
    assert resumed_run.record.weights_sha256 == toolkit.train(**options, device="cpu").record.weights_sha256


def test_fine_tuning_without_a_gain_keeps_the_calibrated_probe_after_resuming(options):
    with interrupt_at_step(4), pytest.raises(KeyboardInterrupt):
        toolkit.train(**options, epochs=2, device="cpu")
    record = toolkit.train(resume=True, device="cpu").record
    frozen_record = toolkit.train(**options, device="cpu").record
    assert record.chosen_epoch == 0
    assert (record.weights_sha256, record.temperature) == (frozen_record.weights_sha256, frozen_record.temperature)
    assert record.recipe.l2_penalty == frozen_record.recipe.l2_penalty


def test_fine_tuning_trains_only_the_last_layers_and_is_kept_for_a_gain(options):
    record, splits = plan_run(ARCH, "data", weights=options["weights"], preset="accurate", sizes=(32,), epochs=4)
    # The head stays random, so that there is accuracy to gain.
    trainer = build_trainer(change_recipe(record, lr=0.1), splits, weights=read_backbone_weights())
    initial_weights = {name: value.clone() for name, value in trainer.network.state_dict().items()}
    initial_accuracy = trainer.run_validation()
    standard_error = (initial_accuracy * (1 - initial_accuracy) / len(trainer.validation_images)) ** 0.5
    assert float(trainer.best_state["score"]) == pytest.approx(initial_accuracy + standard_error, abs=0.08)
    assert float(trainer.best_state["score"]) > initial_accuracy + 0.05
    list(trainer.iterate_steps())
    assert trainer.restore_best_weights() > 0
    weights = trainer.network.state_dict()
    changed_names = [name for name, value in weights.items() if not torch.equal(value, initial_weights[name])]
    assert {name.split(".")[2] for name in changed_names if ".blocks." in name} == {"4", "5"}


def test_crossval_computes_each_images_features_once(options, extracted_images, tmp_path):
    (model,) = toolkit.cross_validate(**options, folds=3, device="cpu").models
    assert model.mean_top1 == 1
    assert sorted(extracted_images) == [(index, size) for index in range(60) for size in (32, 48)]
    assert not list(tmp_path.glob("trained/**/*.safetensors"))


def test_init_inherits_the_recipe_and_starts_from_the_parents_classifier(options, tmp_path):
    parent = toolkit.train(**options, device="cpu")
    write_class_directories(tmp_path / "more", {"red": 6, "green": 6, "blue": 6}, seed=100)
    messages = []
    child = toolkit.train(init=parent, dataset="more", device="cpu", progress=messages.append)
    assert (child.record.recipe.name, child.record.sizes, child.record.results[-1].top1) == ("accurate", (32, 48), 1)
    # The parent may have seen training images, so they are no evidence.
    assert f"chosen on {child.record.data.validation} held-out" in str(messages)
    write_class_directories(tmp_path / "two", {"red": 6, "blue": 6}, seed=200)
    other_child = toolkit.train(init=parent, dataset="two", device="cpu")
    assert (other_child.record.network.outputs, other_child.record.results[-1].top1) == (2, 1)


@pytest.mark.parametrize("name", [NETWORK, "repvit_m0_9"])  # the second averages two heads
def test_heads_hold_the_fitted_classifier(options, name):
    record, splits = plan_run(f"timm:{name}", "data", weights=write_timm_weights(name), preset="accurate", sizes=(32,))
    network, fit = fit_network(record, splits)
    evaluator = Evaluator(network, record.preparation, create_context())
    logits = evaluator.compute_logits(ImageSet.from_split(splits, VALIDATION), 32)
    np.testing.assert_allclose(logits, fit.validation_logits, atol=0.01)
    torch.testing.assert_close(vars(fit.probed_network.get_classifier()), vars(fit.classifier))


def test_out_of_fold_logits_do_not_see_their_own_labels(options, extracted_images):
    record, splits = plan_run(ARCH, "data", weights=options["weights"], preset="accurate", sizes=(32,))
    _, fit = fit_network(record, splits)
    assert (fit.compute_out_of_fold_logits().argmax(axis=1) == fit.training_images.labels).all()
    shuffled_splits = replace(splits, labels=np.random.default_rng(0).permutation(splits.labels))
    _, fit = fit_network(record, shuffled_splits)
    assert np.mean(fit.compute_out_of_fold_logits().argmax(axis=1) == fit.training_images.labels) < 0.55
    assert not {index for index, _ in extracted_images} & set(splits.get_indices(TEST).tolist())


def test_one_training_image_per_class_and_no_validation_uses_the_default_penalty(options):
    record, splits = plan_run(ARCH, "data", limit=3, weights=options["weights"], preset="accurate", sizes=(32,))
    splits = replace(splits, assignment=np.where(splits.assignment == VALIDATION, TRAIN, splits.assignment))
    _, fit = fit_network(record, splits)
    assert (fit.held_out_count, fit.temperature, fit.validation_logits.shape) == (0, 1, (0, 3))


@pytest.mark.gpu
def test_a_gpu_fine_tunes_by_default(options):
    _, splits = plan_run(dataset="data")
    train_options = TrainOptions((ARCH,), preset="accurate", weights=options["weights"])
    (training_plan,) = plan.create_training_plans(train_options, splits, create_context("cuda:0"))
    assert training_plan.record.recipe.epochs > 0
