import argparse
import zipfile
from collections import namedtuple
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import toolkit
from toolkit import ToolkitError
from toolkit.models.checkpoints import read_checkpoint
from toolkit.runtime.session import open_session


def create_network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def create_state_dict(prefix, seed=0):
    return {prefix + key: value for key, value in create_network(seed).state_dict().items()}


def save_and_load(content):
    torch.save(content, "w.pt")
    module = create_network(1)
    messages = []
    read_checkpoint(Path("w.pt")).load_into(module, "net", messages.append)
    torch.testing.assert_close(module.state_dict(), create_network(0).state_dict(), rtol=0, atol=0)
    return " ".join(message.text for message in messages)


@pytest.mark.parametrize(
    "prefix", ["", "module._orig_mod.", "_orig_mod.module.", "model._orig_mod.", "module.net.cnn."]
)
@pytest.mark.parametrize("key", [None, "state_dict", "model", "state_dict_ema", "net"])
def test_state_dict_loads_from_common_checkpoint_layouts(prefix, key):
    extras = {"args": argparse.Namespace(out=Path("x")), "best": np.float32(0.9), "epoch": np.int64(3), "c": np.ones(2)}
    log_text = save_and_load({key: create_state_dict(prefix), **extras} if key else create_state_dict(prefix))
    assert key is None or f"under {key}" in log_text


def test_log_message_lists_unused_state_dicts():
    assert "also holds state_dict_ema" in save_and_load(
        {"state_dict_ema": create_state_dict("", 2), "state_dict": create_state_dict("")}
    )


def test_loss_weights_outside_the_prefix_are_ignored():
    assert "state_dict and model" in save_and_load(
        {"state_dict": create_state_dict("model.") | {"loss.weight": torch.ones(3)}}
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (create_state_dict("model.") | create_state_dict("teacher.", 2), "more than once"),
        (create_state_dict("model.") | {"head.weight": torch.ones(3, 3)}, "unexpected head.weight"),
        (create_state_dict("model.") | {"model.9.bias": torch.ones(3)}, "unexpected 9.bias"),
        (dict(list(create_state_dict("model.").items())[1:]), "missing 0.weight"),
        (create_state_dict("") | {"4.bias": torch.ones(5)}, "size mismatch"),
        ({"student": create_state_dict(""), "teacher": create_state_dict("", 2)}, "student, teacher"),
        ({"model": create_state_dict(""), "objects": np.array([None])}, "could run code"),
    ],
)
def test_mismatched_ambiguous_or_unsafe_checkpoint_is_rejected(content, expected_message):
    with pytest.raises(ToolkitError, match=expected_message):
        save_and_load(content)


class WrappedOutputModel(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner = create_network(0).eval()
        self.wrap = wrap

    def forward(self, image):
        return self.wrap(self.inner(image), image.mean((2, 3))[:, :2])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, features: (logits, features),
        lambda logits, features: [features.sum(), logits],
        lambda logits, features: {"features": features, "logits": logits},
        lambda logits, features: {"mine": logits, "maps": features[..., None]},
        lambda logits, features: SimpleNamespace(hidden=features, logits=logits),
        lambda logits, features: namedtuple("Output", "features logits")(features, logits),
    ],
)
def test_logits_are_extracted_from_structured_outputs(wrap):
    module = WrappedOutputModel(wrap)
    toolkit.export_model(module, "m.onnx", 16)
    images = torch.rand(2, 3, 20, 24)
    (logits,) = open_session(Path("m.onnx")).run(None, {"image": images.numpy()})
    np.testing.assert_allclose(logits, module.inner(images).detach(), atol=1e-5)


def test_ambiguous_output_dictionary_is_rejected():
    with pytest.raises(ToolkitError, match="under the key logits"):
        toolkit.export_model(WrappedOutputModel(lambda logits, features: {"a": features, "b": logits}), "m.onnx", 16)


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
@pytest.mark.parametrize("name", ["WindowsPath", "PosixPath", "PureWindowsPath", "PurePosixPath"])
def test_path_of_any_platform_and_python_version_is_ignored(module, name):
    content = {"model": create_state_dict(""), "args": argparse.Namespace(out=PurePosixPath("runs/a"))}
    torch.save(content, "local.pt")
    local_class = b"cpathlib\nPurePosixPath\n"
    with zipfile.ZipFile("local.pt") as source, zipfile.ZipFile("w.pt", "w") as target:
        assert local_class in source.read("local/data.pkl")
        for entry in source.namelist():
            target.writestr(entry, source.read(entry).replace(local_class, f"c{module}\n{name}\n".encode()))
    torch.testing.assert_close(read_checkpoint(Path("w.pt")).state, create_state_dict(""))
