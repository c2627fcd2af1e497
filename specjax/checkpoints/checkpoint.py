"""A Hugging Face checkpoint, from a folder or from the hub."""

import copy
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specjax.checkpoints import hub
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.lora import Adapter
from specjax.checkpoints.quantization.modules import find_modules, join_modules
from specjax.checkpoints.quantization.scheme import read_scheme
from specjax.checkpoints.regrouping import language_model
from specjax.checkpoints.source import CheckpointFolder
from specjax.checkpoints.tensors import Origin, StoredTensor, stated_dtype
from specjax.checkpoints.tokenizer import Tokenizer, load_tokenizer
from specjax.checkpoints.weight_files import WeightFiles, find_weight_files
from specjax.utils.errors import CheckpointError, check_integer, show

# For each name of a config file, the files that may hold the weights, in order of preference.
_FORMATS = {
    "config.json": (
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ),
    "params.json": ("consolidated.safetensors", "model.safetensors"),  # Mistral's own
}


class Checkpoint:
    """A model's config, tokenizer and tensors.

    The weights are fetched only when `tensors` is first read, so that an unsupported model is
    refused before its download. `max_length` is the user's `max_model_len`, if any. The hub is
    given only a short time to answer for an `optional` checkpoint.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        max_length: int | None = None,
        optional: bool = False,
    ) -> None:
        self._source = CheckpointFolder("A model", source, revision, optional)
        self.name = self._source.name
        self.folder = self._source.folder
        self.max_length = max_length
        self.adapter: Adapter | None = None
        # The drafter that the user gave as the model, if this is the target that it names.
        self.own_drafter: Checkpoint | None = None
        self.models: dict[Any, Any] = {}  # the models loaded so far, by platform and precision
        self.placements: list[Any] = []  # where they and their drafters hold its tensors
        self.stored_shapes: dict[str, tuple[int, ...]] = {}  # once `tensors` has been read

        config_name = next((name for name in _FORMATS if (self.folder / name).exists()), None)
        if config_name is None:
            raise hub.no_config(self.name)
        self._formats = _FORMATS[config_name]
        self._weight_map: dict[str, str] = {}  # each tensor's shard, once `tensors` has been read
        self._config_path = self.folder / config_name
        self.config = HFConfig.read(self._config_path).with_defaults_from("text_config")
        modelopt_path = self.folder / "hf_quant_config.json"  # older exports have only this
        if modelopt_path.exists() and not self.config.get("quantization_config"):
            settings = HFConfig.read(modelopt_path).section("quantization").values
            quantization = {**settings, "quant_method": "modelopt"}
            self.config = self.config.with_values(quantization_config=quantization)

    @classmethod
    def of_target(cls, source: Any, options: Mapping[str, Any]) -> "Checkpoint":
        """Opens the target model, with the engine options `revision`, `lora` and `max_model_len`.

        If `source` is a drafter in the format of the speculators library, the result is the target
        that its config names, with that drafter as `own_drafter`.
        """
        if isinstance(source, cls):
            return source
        if (max_length := options.get("max_model_len")) is not None:
            max_length = check_integer("max_model_len", max_length, 2)
        given = cls(source, options.get("revision"), max_length)
        if not given.config.get("speculators_model_type"):
            return given.with_adapter(options.get("lora"))
        verifier = given.config.section("speculators_config").section("verifier")
        name = verifier.get("name_or_path")
        if not isinstance(name, str) or not name:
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
        """A copy whose tensors have a LoRA adapter merged in as they are read."""
        if source is None:
            return self
        adapted = copy.copy(self)
        adapted.adapter = Adapter(source)
        adapted.models = {}
        adapted.placements = []
        if (vocab_size := adapted.adapter.vocab_size) is not None:
            adapted.config = self.config.with_values(vocab_size=vocab_size)
        for cached in ("tensors", "tokenizer"):
            vars(adapted).pop(cached, None)
        return adapted

    def sibling(self, suffix: str) -> "Checkpoint | None":
        """The checkpoint named like this one plus `suffix`, on the hub or in the same folder."""
        if self._source.on_hub:
            return Checkpoint(self.name + suffix, max_length=self.max_length, optional=True)
        folder = Path(os.path.abspath(self.folder) + suffix)
        return Checkpoint(folder, max_length=self.max_length) if folder.is_dir() else None

    def digest(self) -> str:
        """A hash of every file that answers depend on. Large files are only sampled."""
        files = self._weight_files().of_the_model()
        adapter_digest = self.adapter.digest() if self.adapter else None
        parts = (self._source.digest(files), adapter_digest)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    @property
    def address(self) -> str:
        """The hub id or the absolute path, which does not depend on the working directory."""
        return self.name if self._source.on_hub else str(self.folder.absolute())

    @functools.cached_property
    def generation_config(self) -> HFConfig:
        """generation_config.json or, as in transformers, config.json if there is none."""
        path = self.folder / "generation_config.json"
        return HFConfig.read(path if path.exists() else self._config_path)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The adapter's tokenizer if it has one, since it may add tokens, or else the model's."""
        self.config.token_ids("eos_token_id")  # for a bad one, transformers blames the tokenizer
        if self.adapter and (tokenizer := load_tokenizer(self.adapter.folder)):
            return tokenizer
        return load_tokenizer(self.folder)

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        files = self._weight_files()
        self._weight_map = files.weight_map
        tensors = language_model(files.list_tensors())
        if scheme := read_scheme(self.config):
            tensors = join_modules(tensors, scheme, stated_dtype(self.config), self.name)
        self.stored_shapes = {name: tensor.shape for name, tensor in tensors.items()}
        tensors = {
            name: replace(tensor, origin=Origin(self.folder, name))
            for name, tensor in tensors.items()
        }
        return self.adapter.merge(tensors, self.name) if self.adapter else tensors

    def indexed_file(self, tensor: str) -> Path | None:
        """The shard that should hold a tensor, if there is an index and it lists the tensor."""
        file = language_model(self._weight_map).get(tensor)
        return None if file is None else self.folder / file

    def _weight_files(self) -> WeightFiles:
        def check_names(names: Iterable[str]) -> None:
            find_modules(language_model(dict.fromkeys(names)), self.name)

        # A format that has no reader is refused before any download.
        is_quantised = read_scheme(self.config) is not None
        return find_weight_files(self._source, self._formats, check_names if is_quantised else None)
