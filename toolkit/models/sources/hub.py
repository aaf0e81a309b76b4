"""The Hugging Face hub: a timm repository's configuration, a file's revision, and the errors of a denied download."""

from functools import cache
from pathlib import Path

import msgspec
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from timm.models import load_model_config_from_hf

from toolkit.errors import ToolkitError, summarize_error
from toolkit.records.networks import HUB_PREFIX, HubSource, TimmConfig

LOGIN_HINT = "log in with `hf auth login`, or set HF_TOKEN"


def get_revision(cached_path: str) -> str:
    """Return the commit of a file in the hub's cache, whose path is snapshots/COMMIT/NAME."""
    return Path(cached_path).parent.name


@cache  # every step of one command must see the same revision
def fetch_hub_source(name: str) -> tuple[HubSource, tuple[str, ...] | None]:
    """Resolve `name`, hf-hub:OWNER/NAME[@REVISION], to a commit and its configuration. Also returns its class names."""
    repository, _, requested_revision = name.removeprefix(HUB_PREFIX).partition("@")
    try:
        revision = get_revision(hf_hub_download(repository, "config.json", revision=requested_revision or None))
    except Exception as error:  # the hub's client and its HTTP library each raise their own exceptions
        raise ToolkitError(
            describe_denied_access(error, repository)
            or f"Could not download the config.json of {repository} ({summarize_error(error, 100)})."
        ) from error
    try:
        fields, architecture, model_args = load_model_config_from_hf(f"{repository}@{revision}")
        config = msgspec.convert(fields | {"architecture": architecture, "model_args": model_args}, TimmConfig)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ToolkitError(
            f"The config.json of {repository} is not a timm configuration ({type(error).__name__}: "
            f"{summarize_error(error, 100)}). For a transformers model, use its ONNX export."
        ) from error
    return HubSource(repository, revision, config), _parse_label_names(fields.get("label_names"), config.num_classes)


def _parse_label_names(names: object, class_count: int) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if isinstance(names, list) and names and len(names) == class_count and None not in names:
        return tuple(map(str, names))
    return None


def describe_denied_access(error: BaseException | None, repository: str) -> str | None:
    """Return how to get access to `repository` if `error` or one of its causes is the hub's denial, or else None."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then {LOGIN_HINT}."
        if isinstance(error, RepositoryNotFoundError) or (
            isinstance(error, HfHubHTTPError) and error.response.status_code == 401
        ):
            return f"{repository} does not exist, or is private. Check the name, or {LOGIN_HINT}."
        error = error.__cause__
    return None
