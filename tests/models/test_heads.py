"""timm weights with no classifier, and networks with several heads."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from support import build_trainer, create_context, get_cli_error, run_cli, write_class_directories, write_timm_weights
from timm.data import infer_imagenet_subset

import toolkit
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.evaluation.images import ImageSet
from toolkit.models.heads import find_heads
from toolkit.models.loading import build_module, get_pretrained_info
from toolkit.models.sources import timm_models
from toolkit.records.runs import find_run
from toolkit.runtime.locate import open_model
from toolkit.training.calibration import calibrate_last_layer
from toolkit.training.options import TrainOptions
from toolkit.training.plan import create_training_plans

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
FCMAE = "convnextv2_atto.fcmae"
CLIP = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
TRAIN_COMMAND = ("train", "--dataset", "data", "--device", "cpu", "--name", "run")
SMALL_MODEL_ARGUMENTS = {
    "vit": {"depth": 2, "embed_dim": 48},
    "deit": {"depth": 2, "embed_dim": 48},
    "convnextv2": {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)},
    "crossvit": {"depth": [[1, 1, 0]], "embed_dim": [24, 48]},
    "efficientvim": {"depths": (1, 1, 1), "embed_dim": (32, 32, 64)},
    "levit": {"depth": (1, 1, 1)},
    "repvit": {"depth": (1, 1, 1, 1), "embed_dim": (16, 16, 32, 32)},
}


@pytest.fixture
def color_dataset(tmp_path):
    return write_class_directories(tmp_path / "data", {"red": 12, "green": 12, "blue": 12})


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    """Fewer and narrower blocks. The configuration, the patches and the heads are timm's own."""
    create_model = timm.create_model

    def create_small_model(name, *args, **kwargs):
        return create_model(name, *args, **kwargs, **SMALL_MODEL_ARGUMENTS.get(name.partition("_")[0], {}))

    monkeypatch.setattr(timm, "create_model", create_small_model)
    volo_config = replace(timm.get_pretrained_cfg("volo_d1_224"), input_size=(3, 32, 32))  # its depth is fixed
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "volo_d1_224", volo_config)


def test_pretrained_weights_have_a_classifier_only_with_a_label_set():
    other_label_counts = {19168, 115217}  # ImageNet-21k of winter 2021, and Bamboo
    for name in timm.list_pretrained():
        config = timm.get_pretrained_cfg(name)
        has_labels = bool(infer_imagenet_subset(config.to_dict())) or config.num_classes in other_label_counts
        assert timm_models._has_classifier(config) == (has_labels and not name.endswith(".fb_dino")), name


@pytest.mark.parametrize("name", [DINOV2, FCMAE, CLIP, "resnet50_clip.openai", "resmlp_12_224.fb_dino"])
def test_export_rejects_pretrained_weights_with_no_classifier_before_downloading(name):
    assert "have no classifier" in get_cli_error("export", "--module", f"timm:{name}", "--pretrained")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", [DINOV2, FCMAE, CLIP])
def test_export_rejects_a_file_or_module_with_no_classifier(name):
    options = "--weights", write_timm_weights(name), "--normalize", "imagenet"
    assert "have no classifier" in get_cli_error("export", "--module", f"timm:{name}", *options)
    with pytest.raises(toolkit.ToolkitError, match="have no classifier"):
        toolkit.export_model(timm.create_model(name), "model.onnx")
    assert not list(Path().glob("*.onnx"))


def test_a_head_as_wide_as_a_projection_is_a_classifier_when_its_classes_are_given():
    timm_models.require_classifier(timm.create_model(CLIP), 512)
    with pytest.raises(toolkit.ToolkitError, match="512 outputs are an embedding"):
        timm_models.require_classifier(timm.create_model(CLIP), 3)


@pytest.mark.parametrize("name", [FCMAE, CLIP])
def test_random_weights_get_a_classifier(name):
    assert build_module(f"timm:{name}", "random").get_classifier().out_features == 1000


def test_encoder_that_cannot_have_a_head_is_rejected(color_dataset):
    assert "cannot have a classifier" in get_cli_error(
        *TRAIN_COMMAND, "--arch", "timm:qwen3_vit_88m_enc", "--random-weights"
    )


@pytest.mark.parametrize("name", [DINOV2, FCMAE, CLIP])
@pytest.mark.parametrize("source", ["published", "file"])
def test_weights_with_no_classifier_train(color_dataset, monkeypatch, name, source):
    weights = write_timm_weights(name)
    monkeypatch.setattr(timm_models, "try_to_load_from_cache", lambda *_: weights)
    run_cli(
        *TRAIN_COMMAND, "--arch", f"timm:{name}", "--epochs", 1, *(("--weights", weights) if source == "file" else ())
    )
    record = find_run("run").record
    assert record.main_size == (98 if name == DINOV2 else 96)
    assert (record.network.weights, record.results[-1].top1) == (source, 1)
    module = toolkit.load_model("run").model
    assert module.get_classifier().out_features == 3
    first_name, first_weight = next((key, value) for key, value in module.state_dict().items() if value.ndim == 4)
    assert torch.equal(first_weight, safetensors.torch.load_file(weights)[first_name])  # loaded, and frozen


def test_dinov2_trains_on_photos_at_224_and_exports_at_multiples_of_its_patch(tmp_path):
    write_class_directories(tmp_path / "data", {"red": 10, "green": 10, "blue": 10}, ((240, 240),), (".jpg",))
    run_cli(*TRAIN_COMMAND, "--arch", f"timm:{DINOV2}", "--weights", write_timm_weights(DINOV2), "--epochs", 1)
    assert find_run("run").record.sizes == (112, 224)
    run_cli("export", "--precision", "fp32")
    assert open_model("run").preparation.step == (14, 14)
    assert toolkit.Classifier("run", input_size=112).predict("data/blue/0.jpg")[0].label == "blue"


def test_only_large_backbones_train_below_their_published_size():
    names = DINOV2, "samvit_base_patch16.sa1b", "vit_base_patch16_384.augreg_in21k_ft_in1k"
    assert [get_pretrained_info(f"timm:{name}").training_shape[0] for name in names] == [224, 1024, 384]


@pytest.mark.parametrize(
    ("name", "head_count"),
    [
        ("repvit_m0_9", 2),
        ("deit_tiny_distilled_patch16_224", 2),
        ("levit_128s", 2),
        ("crossvit_tiny_240", 2),  # of different widths
        ("efficientvim_m1_dist", 8),  # with learned gains
        ("volo_d1_224", 2),  # the second scores each token
    ],
)
def test_every_head_is_probed_and_calibrated(tmp_path, name, head_count):
    write_class_directories(tmp_path / "data", {"red": 12, "green": 6, "blue": 5})
    record, splits, initial_weights = plan_training(name)
    trainers = [build_trainer(replace(record, seed=seed), splits, weights=initial_weights) for seed in (0, 1)]
    heads, other_heads = (find_heads(trainer.network, record.network.last_layer) for trainer in trainers)
    assert len(heads) == head_count
    for key, head in heads.items():  # independent of the random initialization
        torch.testing.assert_close(head.state_dict(), other_heads[key].state_dict())
        assert head.weight.any() or key == "model.aux_head"
    trainer = trainers[0]
    images = ImageSet(splits, trainer.sampler.train_indices)
    logits = torch.from_numpy(trainer.evaluator.compute_logits(images, record.main_size))
    probabilities = logits.softmax(dim=1)[np.arange(len(images)), images.labels.tolist()]
    assert 0.8 < probabilities.mean() < 0.96  # label smoothing aims at 0.93
    assert record.recipe.balance
    assert calibrate_last_layer(trainer) is not None


def plan_training(name):
    dataset = open_dataset("data")
    splits = split_dataset(dataset)
    options = TrainOptions((f"timm:{name}",), weights=Path(write_timm_weights(name)), epochs=1)
    (plan,) = create_training_plans(options, splits, create_context())
    return plan.record, splits, plan.initial_weights


def test_init_with_other_classes_replaces_both_heads(color_dataset, tmp_path):
    name = "crossvit_tiny_240"
    run_cli(*TRAIN_COMMAND, "--arch", f"timm:{name}", "--weights", write_timm_weights(name), "--epochs", 1)
    write_class_directories(tmp_path / "two", {"red": 8, "blue": 8}, seed=100)
    run_cli("train", "--init", "run", "--dataset", "two", "--epochs", 1, "--name", "child", "--device", "cpu")
    assert [head.out_features for head in toolkit.load_model("child").model.head] == [2, 2]
    assert find_run("child").record.results[-1].top1 == 1
