"""A Hugging Face checkpoint, from a folder or from the hub."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from specjax.checkpoints import hub
from specjax.checkpoints.settings import Settings
from specjax.checkpoints.tensors import StoredTensor, list_safetensors
from specjax.checkpoints.tokenizer import Tokenizer, load_tokenizer
from specjax.checkpoints.torch_files import list_torch_tensors
from specjax.core.errors import CheckpointError, OptionError, check_integer, show

# Where the weights may be, by the config's name and in order of preference.
_LAYOUTS = {
    "config.json": (
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ),
    "params.json": ("consolidated.safetensors", "model.safetensors"),  # Mistral's own
}


class Checkpoint:
    """Weights are fetched last, so that an unsupported model is refused before its download.

    `max_length` is the user's limit on a sequence, on which some position embeddings depend.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        max_length: int | None = None,
    ) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise OptionError(f"A model is a hub id or a folder, but got {show(source)}.")
        if not isinstance(revision, str | None):
            raise OptionError(
                f"revision must be a branch, tag or commit, but got {show(revision)}."
            )
        self.name, self.max_length = os.fspath(source), max_length
        self.own_drafter: Checkpoint | None = None  # one that brought this model as its target
        self.models: dict[Any, Any] = {}  # those loaded from it, by platform and precision
        local = os.path.expanduser(self.name)
        self._on_hub = not os.path.isdir(local)
        if self._on_hub and os.path.isfile(local):
            raise CheckpointError(
                f"{show(self.name)} is a file. Give the folder that holds config.json and the "
                "weights."
            )
        if self._on_hub and (not isinstance(source, str) or self.name.startswith((".", "/", "~"))):
            raise CheckpointError(f"The folder {show(self.name)} does not exist.")
        self.folder = hub.fetch_description(self.name, revision) if self._on_hub else Path(local)

        config_name = next((name for name in _LAYOUTS if (self.folder / name).exists()), None)
        if config_name is None:
            raise CheckpointError(
                f"{show(self.name)} has no config.json. Give a checkpoint in the format of "
                "transformers; GGUF files and lone adapters are not read."
            )
        self._layouts = _LAYOUTS[config_name]
        self.config = Settings.read(self.folder / config_name).with_values(max_model_len=max_length)
        if self.config.get("quantization_config") or self.config.get("quantization"):
            raise self.already_quantised("its config says so")

    @classmethod
    def of_target(cls, source: Any, options: Mapping[str, Any]) -> "Checkpoint":
        """A drafter in the layout of speculators stands for its target, with it as the drafter."""
        if isinstance(source, cls):
            return source
        if (max_length := options.get("max_model_len")) is not None:
            max_length = check_integer("max_model_len", max_length, 2)
        given = cls(source, options.get("revision"), max_length)
        if not given.config.get("speculators_model_type"):
            return given
        verifier = given.config.section("speculators_config").section("verifier")
        if not isinstance(name := verifier.get("name_or_path"), str) or not name:
            verifier.refuse("name_or_path", "the hub id or folder of the target")
        try:
            target = cls(name, max_length=max_length)
        except CheckpointError as error:
            raise CheckpointError(
                f"{show(given.name)} is a drafter, and the target that it names is out of reach. "
                f"Give the target as the model, and this as the drafter. {error}"
            ) from error
        target.own_drafter = given
        return target

    @property
    def address(self) -> str:
        """A name that leads here from any folder."""
        return self.name if self._on_hub else str(self.folder.absolute())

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
        tensors: dict[str, StoredTensor] = {}
        for file in self._weight_files():
            list_file = list_safetensors if file.endswith(".safetensors") else list_torch_tensors
            found = list_file(self.folder / file)
            for name in found.keys() & tensors.keys():
                raise CheckpointError(
                    f"The tensor {show(name)} of {self.folder / file} is in another file too. "
                    "Keep the shards of one checkpoint only."
                )
            tensors |= found
        return tensors

    def _weight_files(self) -> list[str]:
        """What is already here wins, so that a second start needs no network."""
        layouts = [(layout, self._files_of(layout)) for layout in self._layouts]
        for _, files in layouts:
            if files and all((self.folder / file).exists() for file in files):
                return files
        for layout, files in layouts:
            fetched = [
                self._on_hub and hub.fetch_weights(self.name, self.folder, file) for file in files
            ]
            if any(fetched) or (files and layout not in files):
                return files
        raise CheckpointError(
            f"{show(self.name)} has no weights. They must be in one of {', '.join(self._layouts)}."
        )

    def _files_of(self, layout: str) -> list[str]:
        if not layout.endswith(".index.json"):
            return [layout]
        if not (self.folder / layout).exists():
            return []
        index = Settings.read(self.folder / layout)
        names = list(index.section("weight_map").values.values())
        if not names or not all(map(_is_inside_folder, names)):
            index.refuse("weight_map", "a map from tensors to files in the same folder")
        return sorted(set(names))


def _is_inside_folder(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable() or len(name) > 200:
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
