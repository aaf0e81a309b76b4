"""Finds the config.json and preprocessor_config.json of a Hugging Face export, and checks that they describe it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from toolkit.errors import ToolkitError, summarize_error
from toolkit.files import escape_file_name
from toolkit.records.sizes import format_size, get_height_width
from toolkit.runtime.declarations.base import Declaration
from toolkit.runtime.declarations.image_processors import parse_processor_config

CONFIG_NAME, PROCESSOR_NAME = "config.json", "preprocessor_config.json"
INPUT_NAME = "pixel_values"  # of every vision model in `transformers`


@dataclass(frozen=True)
class Signature:
    """The properties of an ONNX file that its configuration must match."""

    input_name: str
    dimensions: tuple[int | str | None, ...]  # of the input
    score_count: int | None  # None if the file does not declare it


class ModelConfig(Struct, frozen=True):
    model_type: str | None = None
    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    num_channels: int | None = None
    vocab_size: int | None = None

    @property
    def is_vision_model(self) -> bool:
        return bool(self.id2label or self.model_type) and self.vocab_size is None


def read_hugging_face_files(path: Path, signature: Signature, *, has_scaling_option: bool) -> list[Declaration]:
    """Return the declarations for the ONNX file at `path`. Files that do not fit `signature` give only a note.

    Raises ToolkitError if its preprocessor_config.json cannot be applied, unless `has_scaling_option`.
    """
    directories = _list_search_directories(path)
    if signature.input_name != INPUT_NAME:
        if os.path.isfile(nearby_path := directories[0] / PROCESSOR_NAME):
            return [_create_rejection([nearby_path], f"the model's input is not named {INPUT_NAME}")]
        return []
    configs = {directory: config for directory in directories if (config := _read_config(directory / CONFIG_NAME))}
    config_directory, config = next(iter(configs.items()), (None, ModelConfig()))
    processor_paths = [
        directory / PROCESSOR_NAME
        for directory in directories
        # A directory with another model's config.json has that model's image processor.
        if os.path.isfile(directory / PROCESSOR_NAME) and configs.get(directory, config).id2label == config.id2label
    ][:1]
    paths = [config_directory / CONFIG_NAME, *processor_paths] if config_directory else processor_paths
    if mismatch := _find_config_mismatch(config, signature):
        return [_create_rejection(paths, mismatch)]
    declarations = [_create_config_declaration(config, paths[0])] if config_directory else []
    for processor_path in processor_paths:
        source = _format_path(processor_path)
        try:
            declaration = parse_processor_config(_read_object(processor_path), config.model_type, source)
        except ToolkitError as error:
            if not has_scaling_option:
                raise ToolkitError(
                    f"Cannot apply {source}: {error}. Pass the preprocessing with --normalize, and if needed "
                    "--input-size and --resize."
                ) from None
            declaration = _create_rejection([processor_path], str(error))
        if mismatch := _find_size_mismatch(declaration, signature):
            return [_create_rejection(paths, mismatch)]
        declarations.append(declaration)
    if declarations:  # Optimum leaves every axis free, and most configurations default to 3 channels
        declarations.append(Declaration(CONFIG_NAME, layout="nchw", channels=config.num_channels or 3))
    return declarations


def _list_search_directories(path: Path) -> list[Path]:
    """Return the file's directory and its parent; from onnx/VARIANT/ also the repository's root."""
    parents = Path(os.path.abspath(path)).parents  # not resolved: a file in the hub's cache is a link to a blob
    return list(parents[: 3 if len(parents) > 1 and parents[1].name.lower() == "onnx" else 2])


def _read_object(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ToolkitError(f"it is not readable JSON ({summarize_error(error)})") from None
    if not isinstance(fields, dict):
        raise ToolkitError("it is not a JSON object")
    return fields


def _read_config(path: Path) -> ModelConfig | None:
    """Return None if `path` is missing, or is another program's config.json."""
    try:
        config = msgspec.convert(_read_object(path), ModelConfig, str_keys=True)
    except (ToolkitError, msgspec.ValidationError) as error:
        if os.path.isfile(path) and os.path.isfile(path.with_name(PROCESSOR_NAME)):
            raise ToolkitError(f"Cannot read {_format_path(path)}: {error}. Repair it, or move it.") from None
        return None
    return config if config.is_vision_model else None


def _find_config_mismatch(config: ModelConfig, signature: Signature) -> str | None:
    if len(signature.dimensions) != 4 or signature.dimensions[3] in (1, 3):
        return "the model's input is not NCHW"
    channel_count = signature.dimensions[1]
    if isinstance(channel_count, int) and config.num_channels not in (None, channel_count):
        return f"num_channels is {config.num_channels}, and the model takes {channel_count}"
    if config.id2label and signature.score_count not in (None, len(config.id2label)):
        return f"id2label has {len(config.id2label)} classes, and the model has {signature.score_count} outputs"
    return None


def _find_size_mismatch(declaration: Declaration, signature: Signature) -> str | None:
    if declaration.resizing is None:
        return None
    shape = get_height_width(declaration.resizing.size)
    for side, declared in zip(shape, signature.dimensions[2:], strict=True):
        if isinstance(declared, int) and declared != side:
            return f"the size is {format_size(shape)}, and the model has a fixed side of {declared}"
    return None


def _create_config_declaration(config: ModelConfig, path: Path) -> Declaration:
    source = _format_path(path)
    labels = config.id2label or {}
    if config.architectures and not any("ImageClassif" in name for name in config.architectures):
        return Declaration(source, note=f"{source} describes {config.architectures[0]!r}, not an image classifier.")
    if sorted(labels) != list(range(len(labels))):
        return Declaration(source, note=f"Ignored id2label in {source}: its keys are not 0 to {len(labels) - 1}.")
    names = tuple(str(labels[index]) for index in range(len(labels)))
    has_placeholders = names == tuple(f"LABEL_{index}" for index in range(len(names)))
    return Declaration(source, None if has_placeholders or len(names) < 2 else names)


def _create_rejection(paths: list[Path], reason: str) -> Declaration:
    sources = " and ".join(map(_format_path, paths))
    return Declaration(sources, note=f"Ignored {sources}: {reason}." if paths else None)


def _format_path(path: Path) -> str:
    return escape_file_name(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
