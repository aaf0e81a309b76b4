"""`timm:NAME` and `timm:hf-hub:OWNER/NAME`: a network from timm's registry, with weights from the Hugging Face hub."""

import difflib
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import timm
from huggingface_hub import try_to_load_from_cache
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import PretrainedCfg, is_model_in_modules
from timm.models._input import _RESERVED_MODEL_ARG_KEYS
from torch import Tensor, nn

from toolkit.errors import ToolkitError, format_truncated_list, summarize_error
from toolkit.models.heads import list_configured_heads
from toolkit.models.sources.hub import fetch_hub_source, get_revision
from toolkit.records.networks import HUB_PREFIX, HubSource, PretrainedInfo, TimmConfig
from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.sizes import Shape

EMBEDDING_WIDTH_MULTIPLE = 64  # divides the width of every projection in timm's registry, and no label set's size
DEFAULT_OUTPUT_COUNT = 1000
WEIGHT_FILE_NAMES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")  # that timm downloads
DYNAMIC_SIZE_MODULES = ("vision_transformer", "eva")  # whose models take `dynamic_img_size`
# Backbones are published at up to 1,024 pixels for dense prediction. Above this side, training defaults to 224.
MAX_BACKBONE_SIDE = 256
BACKBONE_TRAINING_SHAPE = (224, 224)


def _get_pretrained_config(name: str) -> PretrainedCfg:
    # timm would also accept a directory or a hub ID here, and read a configuration from it.
    if ":" in name or not timm.is_model(name):
        similar_names = difflib.get_close_matches(name, timm.list_models())
        raise ToolkitError(
            f"timm has no network named {name!r}. Try {format_truncated_list(similar_names or ['resnet18'])}."
        )
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise ToolkitError(
            f"timm has no weights named {name!r}. There are: {format_truncated_list(tags) or 'none'}."
        ) from None


def _has_classifier(config: PretrainedCfg) -> bool:
    """timm gives a backbone 0 classes and CLIP its embedding's width, but leaves ResMLP's DINO weights at 1,000."""
    is_embedding = config.num_classes % EMBEDDING_WIDTH_MULTIPLE == 0
    return not (is_embedding or (config.tag or "").endswith("dino"))


@dataclass(frozen=True)
class _Definition:
    """The arguments of `timm.create_model` for one network."""

    name: str  # in timm's registry
    config: PretrainedCfg
    model_args: dict[str, Any] = field(default_factory=dict)
    hub: HubSource | None = None  # set if `config` is a repository's, and not the registry's
    classes: tuple[str, ...] | None = None  # as that repository names them

    @property
    def has_classifier(self) -> bool:
        return bool(self.classes) or _has_classifier(self.config)

    @property
    def has_dynamic_size(self) -> bool:
        """Whether it is a transformer backbone, which is built to resample its position embedding to the input."""
        return not self.has_classifier and is_model_in_modules(self.name, DYNAMIC_SIZE_MODULES)

    @property
    def training_shape(self) -> Shape:
        shape = self.config.input_size[1:]
        is_resizable = self.has_dynamic_size or not self.config.fixed_input_size
        is_large_backbone = not self.has_classifier and max(shape) > MAX_BACKBONE_SIDE
        return BACKBONE_TRAINING_SHAPE if is_resizable and is_large_backbone else shape


def _resolve_definition(name: str) -> _Definition:
    """Look `name` up in the registry, or download the configuration if it is hf-hub:OWNER/NAME."""
    if not name.startswith(HUB_PREFIX):
        return _Definition(name, _get_pretrained_config(name))
    hub, classes = fetch_hub_source(name)
    assert hub.config
    definition = _create_definition(hub.config)
    config = replace(definition.config, hf_hub_id=f"{hub.repository}@{hub.revision}")
    return replace(definition, config=config, hub=hub, classes=classes)


def _create_definition(stored: TimmConfig) -> _Definition:
    """`stored` is untrusted, so it may name neither a source of weights nor an architecture outside the registry."""
    fields = msgspec.structs.asdict(stored)
    name = fields.pop("architecture")
    model_args = fields.pop("model_args")
    registered = _get_pretrained_config(name)
    if reserved_names := sorted(_RESERVED_MODEL_ARG_KEYS & model_args.keys()):
        raise ToolkitError(f"The model_args of {name} may not contain {format_truncated_list(reserved_names)}.")
    fields["classifier"] = stored.classifier or registered.classifier
    fields["first_conv"] = stored.first_conv or registered.first_conv
    return _Definition(name, PretrainedCfg(**fields), model_args)


def _find_cached_file(hub_id: str, name: str) -> str | None:
    repository, _, revision = hub_id.partition("@")
    path = try_to_load_from_cache(repository, name, None, revision or None)
    return path if isinstance(path, str) else None


def _find_cached_weights(config: PretrainedCfg) -> str | None:
    if not config.hf_hub_id or config.custom_load:
        return None
    return _find_cached_file(config.hf_hub_id, config.hf_hub_filename or "model.safetensors")


def _find_hub_source(config: PretrainedCfg) -> HubSource | None:
    """Return the commit of the cached weights of a registered `config`, or None if they are not cached."""
    if config.hf_hub_id:
        for name in filter(None, (config.hf_hub_filename, *WEIGHT_FILE_NAMES)):
            if path := _find_cached_file(config.hf_hub_id, name):
                return HubSource(config.hf_hub_id.partition("@")[0], get_revision(path))
    return None


def _create_preprocessing_config(config: PretrainedCfg) -> PreprocessingConfig:
    """The steps of timm's `create_transform` for evaluation."""
    fields = {
        "channels": 3,
        "crop": config.crop_pct,
        "crop_mode": config.crop_mode,
        "resize": f"{config.interpolation}-antialias",
        "fill": [round(255 * mean) if config.crop_mode == "border" else 0 for mean in (config.mean * 3)[:3]],
    }
    return msgspec.convert(fields, PreprocessingConfig)


def _get_class_names(definition: _Definition) -> tuple[str, ...] | None:
    """timm infers ImageNet from the class count, which says nothing about another owner's repository."""
    subset = infer_imagenet_subset(definition.config.to_dict())
    if definition.classes or not subset or (definition.hub and not definition.hub.repository.startswith("timm/")):
        return definition.classes
    return tuple(text.partition(",")[0] for text in ImageNetInfo(subset).label_descriptions())


def get_pretrained_info(name: str) -> PretrainedInfo:
    definition = _resolve_definition(name)
    config = definition.config
    repository = config.hf_hub_id.partition("@")[0] if config.hf_hub_id else None
    url = str(config.url) if config.url else None
    return PretrainedInfo(
        normalization=Normalization(tuple(config.mean), tuple(config.std)),
        shape=config.input_size[1:],
        preparation=_create_preprocessing_config(config),
        training_shape=definition.training_shape,
        has_classifier=definition.has_classifier,
        classes=_get_class_names(definition),
        licence=config.license,
        origin=f"huggingface.co/{repository}" if repository else url,
        cached=_find_cached_weights(config) is not None,
        hub_repository=repository,
        hub=definition.hub or _find_hub_source(config),
    )


def create_module(name: str, output_count: int | None, pretrained: bool) -> nn.Module:
    return _create_module(_resolve_definition(name), output_count, pretrained)


def create_stored_module(config: TimmConfig, output_count: int) -> nn.Module:
    """Build the network of a run's stored `config` with random weights, without the hub."""
    return _create_module(_create_definition(config), output_count, False)


def _create_module(definition: _Definition, output_count: int | None, pretrained: bool) -> nn.Module:
    name = definition.name
    config = definition.config
    if config.num_classes == 0 and not config.classifier:
        raise ToolkitError(f"timm:{name} is an encoder that cannot have a classifier. Use its variant without _enc.")
    if output_count is None and not pretrained and not definition.has_classifier:
        output_count = DEFAULT_OUTPUT_COUNT
    overrides: dict[str, Any] = {"num_classes": output_count, "dynamic_img_size": definition.has_dynamic_size or None}
    try:
        return timm.create_model(
            name,
            pretrained,
            config,
            # Passing the cached file skips timm's request to the hub, which has a long timeout when offline.
            pretrained_cfg_overlay={"file": _find_cached_weights(config)},
            **definition.model_args | {key: value for key, value in overrides.items() if value is not None},
        )
    except TypeError as error:
        raise ToolkitError(f"timm cannot build {name} from its configuration: {summarize_error(error)}") from error


def count_outputs(name: str, state: dict[str, Tensor]) -> int | None:
    heads = _resolve_definition(name).config.classifier or ()
    suffixes = tuple(f".{head}.weight" for head in ([heads] if isinstance(heads, str) else heads))
    keys = [key for key in state if f".{key}".endswith(suffixes)]
    return len(state[min(keys, key=len)]) if keys else 0


def require_classifier(module: nn.Module, class_count: int | None) -> None:
    """Refuse a timm model that returns an embedding. `class_count` is the number of classes that the user gave.

    A head as wide as one of the architecture's published projections counts as that, unless `class_count` is its width.
    """
    architecture = module.pretrained_cfg["architecture"]  # type: ignore[index]
    layers = dict(module.named_modules())
    head = layers.get(list_configured_heads(module)[0])
    remedy = f"Train one with: toolkit train --arch timm:{architecture} --weights FILE"
    if isinstance(head, nn.Identity):
        raise ToolkitError(f"These {architecture} weights have no classifier, so they return an embedding. {remedy}")
    configs = map(_get_pretrained_config, timm.list_pretrained(f"{architecture}.*"))
    embedding_widths = {config.num_classes for config in configs if config.num_classes % EMBEDDING_WIDTH_MULTIPLE == 0}
    if isinstance(head, nn.Linear) and head.out_features in embedding_widths - {class_count}:
        raise ToolkitError(
            f"These {architecture} weights have no classifier: their {head.out_features} outputs are an embedding. "
            f"{remedy}\nIf the outputs are classes, give --classes."
        )
