"""`timm:hf-hub:OWNER/NAME`, revisions and gated repositories, against a mock hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from support import COLORS, get_cli_error, run_cli, write_class_directories

import toolkit
from toolkit.errors import ToolkitError
from toolkit.models.loading import build_module, get_hub_source
from toolkit.models.sources.hub import fetch_hub_source
from toolkit.records.networks import get_short_name
from toolkit.records.runs import find_run
from toolkit.runtime.model import read_model

COMMIT = "a1" * 20
ARCH = "timm:hf-hub:owner/net"
MODEL_ARGS = {"stem_width": 8}  # changes the shapes of the weights
CONFIG = {
    "architecture": "test_resnet",
    "num_classes": 2,
    "label_names": ["cat", "dog"],
    "model_args": MODEL_ARGS,
    "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.4] * 3, "std": [0.3] * 3, "license": "mit"},
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, revision_and_name = self.path.strip("/").partition("/resolve/")
        repository_files = self.server.repositories.get(repository)
        if repository_files is None:
            return self.respond(401, {"X-Error-Code": "RepoNotFound"})
        if repository_files == "gated":
            return self.respond(401, {"X-Error-Code": "GatedRepo"})
        content = repository_files.get(revision_and_name.partition("/")[2])
        if content is None:
            return self.respond(404, {"X-Error-Code": "EntryNotFound"})
        return self.respond(200, {"ETag": hashlib.sha256(content).hexdigest()}, content)

    def do_GET(self):
        self.do_HEAD()

    def respond(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def repositories(monkeypatch, tmp_path):
    """The mock hub's repositories, by name: their files, or "gated"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories = {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,  # the default, whatever the environment sets
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.repositories
        server.shutdown()
    fetch_hub_source.cache_clear()


def create_repository(config=CONFIG, **model_args):
    state = timm.create_model("test_resnet", **model_args).state_dict()
    return {"config.json": json.dumps(config).encode(), "model.safetensors": safetensors.torch.save(state)}


def test_run_stores_the_configuration_and_opens_without_the_hub(repositories, monkeypatch):
    repositories["owner/net"] = create_repository(num_classes=2, **MODEL_ARGS)
    published = safetensors.torch.load(repositories["owner/net"]["model.safetensors"])
    assert torch.equal(build_module(ARCH, "published").fc.weight, published["fc.weight"])
    dataset = write_class_directories(Path("colors"), dict.fromkeys(COLORS, 12))
    run_cli("train", "--arch", ARCH, "--dataset", dataset, "--epochs", 1, "--device", "cpu", "--name", "run")
    network = find_run("run").record.network
    assert (network.hub.repository, network.hub.revision, network.licence) == ("owner/net", COMMIT, "mit")
    assert (network.hub.config.model_args, network.normalization.mean) == (MODEL_ARGS, (0.4,) * 3)

    repositories.clear()
    shutil.rmtree("hub")
    fetch_hub_source.cache_clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert toolkit.load_model("run")(torch.rand(1, 3, 32, 32)).shape == (1, 3)
    run_cli("train", "--init", "run", "--dataset", dataset, "--epochs", 1, "--device", "cpu", "--name", "child")
    assert find_run("child").record.network.hub == network.hub

    record_path = find_run("run").directory / "run.json"
    record = json.loads(record_path.read_bytes())
    stored = record["network"]["hub"]["config"]
    for config, message in [
        (stored | {"architecture": "hf-hub:owner/other"}, "no network named"),
        (stored | {"model_args": {"checkpoint_path": "weights.pt"}}, "may not contain checkpoint_path"),
        (None, "stores no configuration"),
    ]:
        record["network"]["hub"]["config"] = config
        record_path.write_text(json.dumps(record), encoding="utf-8")
        with pytest.raises(ToolkitError, match=message):
            toolkit.load_model("run")


def test_export_takes_the_class_names_and_preprocessing_of_the_repository(repositories):
    repositories["owner/net"] = create_repository(num_classes=2, **MODEL_ARGS)
    run_cli("export", "--module", f"{ARCH}@{COMMIT}", "--pretrained")
    card = read_model(Path("net.onnx")).card
    assert (card.classes, card.main_size, card.std, card.licence) == (("cat", "dog"), 32, (0.3,) * 3, "mit")


def test_registered_network_has_the_revision_of_its_published_weights(repositories):
    repositories["timm/test_resnet.r160_in1k"] = create_repository()
    build_module("timm:test_resnet", "published")
    assert get_hub_source("timm:test_resnet", "published").revision == COMMIT
    assert get_hub_source("timm:test_resnet", "random") is None


@pytest.mark.parametrize(
    ("arch", "repository"), [(ARCH, "owner/net"), ("timm:test_resnet", "timm/test_resnet.r160_in1k")]
)
def test_gated_repository_error_says_how_to_log_in(repositories, arch, repository):
    repositories[repository] = "gated"
    message = get_cli_error("export", "--module", arch, "--pretrained")
    assert f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}" in message
    assert "hf auth login" in message


def test_missing_or_transformers_repository_is_rejected(repositories):
    assert "does not exist, or is private" in get_cli_error("export", "--module", ARCH, "--pretrained")
    repositories["owner/net"] = {"config.json": b'{"model_type": "vit"}'}
    assert "not a timm configuration" in get_cli_error("export", "--module", ARCH, "--pretrained")


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k", "hf-hub:a.b/resnet18@refs/pr/1"])
def test_short_name_has_no_owner_tag_or_revision(name):
    assert get_short_name(f"timm:{name}") == "resnet18"
