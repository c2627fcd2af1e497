"""A Hugging Face checkpoint, from a folder or from the hub."""

import functools
import os
from pathlib import Path, PurePosixPath
from typing import Any

from specjax.checkpoints import hub
from specjax.checkpoints.settings import Settings
from specjax.checkpoints.tensors import StoredTensor, list_tensors
from specjax.checkpoints.tokenizer import Tokenizer, load_tokenizer
from specjax.core.errors import CheckpointError, OptionError, show

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """Weights are fetched last, so that an unsupported model is refused before its download."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise OptionError(f"A model is a hub id or a folder, but got {show(source)}.")
        if not isinstance(revision, str | None):
            raise OptionError(
                f"revision must be a branch, tag or commit, but got {show(revision)}."
            )
        self.name = os.fspath(source)
        self.models: dict[Any, Any] = {}  # those loaded from it, by platform and precision
        local = os.path.expanduser(self.name)
        self._on_hub = not os.path.isdir(local)
        if self._on_hub and os.path.isfile(local):
            raise CheckpointError(
                f"{show(self.name)} is a file. Give the folder that holds config.json and the "
                "safetensors weights."
            )
        if self._on_hub and (not isinstance(source, str) or self.name.startswith((".", "/", "~"))):
            raise CheckpointError(f"The folder {show(self.name)} does not exist.")
        self.folder = hub.fetch_description(self.name, revision) if self._on_hub else Path(local)

        if not (self.folder / "config.json").exists():
            raise CheckpointError(
                f"{show(self.name)} has no config.json. Give a checkpoint in the format of "
                "transformers; GGUF files and lone adapters are not read."
            )
        self.config = Settings.read(self.folder / "config.json")
        if self.config.get("quantization_config") or self.config.get("quantization"):
            raise self.already_quantised("its config says so")

    def already_quantised(self, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"{show(self.name)} is already quantised ({evidence}). Use the float32, bfloat16 or "
            "float16 original; quantize='int8' makes it smaller as it loads."
        )

    @functools.cached_property
    def generation_config(self) -> Settings:
        path = self.folder / "generation_config.json"
        return Settings.read(path) if path.exists() else Settings({}, str(path))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.folder)

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        names = self._weight_files()
        for name in names:
            if self._on_hub and not (self.folder / name).exists():
                hub.fetch_weights(self.name, self.folder, name)
        return list_tensors(self.folder / name for name in names)

    def _weight_files(self) -> list[str]:
        if (self.folder / _SINGLE_FILE).exists():
            return [_SINGLE_FILE]
        if (self.folder / _INDEX).exists():
            index = Settings.read(self.folder / _INDEX)
            names = list(index.section("weight_map").values.values())
            if not names or not all(map(_is_inside_folder, names)):
                index.refuse("weight_map", "a map from tensors to files in the same folder")
            return sorted(set(names))
        if self._on_hub:
            return [_SINGLE_FILE]
        raise CheckpointError(
            f"{show(self.name)} has neither {_SINGLE_FILE} nor {_INDEX}. specjax reads only "
            "safetensors; transformers' save_pretrained converts other formats."
        )


def _is_inside_folder(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable() or len(name) > 200:
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
