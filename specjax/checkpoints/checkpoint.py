"""A Hugging Face checkpoint, from a folder or from the hub."""

import copy
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from specjax.checkpoints.lora import Adapter
from specjax.checkpoints.regrouping import language_model
from specjax.checkpoints.settings import Settings
from specjax.checkpoints.source import Source
from specjax.checkpoints.tensors import StoredTensor
from specjax.checkpoints.tokenizer import Tokenizer, load_tokenizer
from specjax.core.errors import CheckpointError, check_integer, show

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
        self._source = Source("A model", source, revision)
        self.name, self.folder, self.max_length = self._source.name, self._source.folder, max_length
        self.adapter: Adapter | None = None
        self.own_drafter: Checkpoint | None = None  # one that brought this model as its target
        self.models: dict[Any, Any] = {}  # those loaded from it, by platform and precision

        config_name = next((name for name in _LAYOUTS if (self.folder / name).exists()), None)
        if config_name is None:
            raise CheckpointError(
                f"{show(self.name)} has no config.json. Give a checkpoint in the format of "
                "transformers; GGUF files are not read, and an adapter goes in lora=."
            )
        self._layouts = _LAYOUTS[config_name]
        stated = Settings.read(self.folder / config_name).with_defaults_from("text_config")
        self.config = stated.with_values(max_model_len=max_length)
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
            return given.with_adapter(options.get("lora"))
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
        return target.with_adapter(options.get("lora"))

    def with_adapter(self, source: Any) -> "Checkpoint":
        """One whose tensors have a LoRA adapter merged in as they are read."""
        if source is None:
            return self
        adapted = copy.copy(self)
        adapted.adapter, adapted.models = Adapter(source), {}
        if (tokens := adapted.adapter.vocab_size) is not None:
            adapted.config = self.config.with_values(vocab_size=tokens)
        for cached in ("tensors", "tokenizer"):
            vars(adapted).pop(cached, None)
        return adapted

    def sibling(self, suffix: str) -> "Checkpoint | None":
        """The one that is named after it, on the hub or in the same parent folder."""
        if self._source.on_hub:
            return Checkpoint(self.name + suffix, max_length=self.max_length)
        folder = Path(os.path.abspath(self.folder) + suffix)
        return Checkpoint(folder, max_length=self.max_length) if folder.is_dir() else None

    def digest(self) -> str:
        """Of all that an answer depends on. Large files are only sampled."""
        parts = self._source.digest(self._weight_files()), self.adapter and self.adapter.digest()
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    @property
    def address(self) -> str:
        """A name that leads here from any folder."""
        return self.name if self._source.on_hub else str(self.folder.absolute())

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
        own = self.adapter and load_tokenizer(self.adapter.folder)
        return own or load_tokenizer(self.folder)

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for file in self._weight_files():
            found = self._source.list_tensors(file)
            for name in found.keys() & tensors.keys():
                raise CheckpointError(
                    f"The tensor {show(name)} of {self.folder / file} is in another file too. "
                    "Keep the shards of one checkpoint only."
                )
            tensors |= found
        tensors = language_model(tensors)
        return self.adapter.merge(tensors, self.name) if self.adapter else tensors

    def _weight_files(self) -> list[str]:
        """What is already here wins, so that a second start needs no network."""
        layouts = [(layout, self._files_of(layout)) for layout in self._layouts]
        for _, files in layouts:
            if files and all((self.folder / file).exists() for file in files):
                return files
        for layout, files in layouts:
            fetched = [self._source.fetch(file) for file in files]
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
