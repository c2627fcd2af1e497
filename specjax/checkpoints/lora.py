"""A LoRA adapter as PEFT saves it (Hu et al. 2021, arXiv 2106.09685), merged into its model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import language_model
from specjax.checkpoints.source import Source
from specjax.checkpoints.tensors import EMBEDDING, FLOAT_TYPES, HEAD, StoredTensor
from specjax.utils.errors import CheckpointError, is_number, show, show_some

_CONFIG, _FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# By the ending of a tensor's name: the model's tensor that it changes, and its part in that.
_ENDINGS = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_embedding_A": ("weight", "embedding down"),
    "lora_embedding_B": ("weight", "embedding up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    **{
        f"{wrapper}{kind}": (kind, "whole")
        for wrapper in ("base_layer.", "modules_to_save.", "")
        for kind in ("weight", "bias")
    },
}
_NAME = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _ENDINGS))})")
# Variants that are more than a sum with the original weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_REWRITES_THE_MODEL = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")

Change = dict[str, StoredTensor]  # by part


class Adapter:
    def __init__(self, source: Any) -> None:
        self._source = Source("lora", source)
        self.name, self.folder = self._source.name, self._source.folder
        if not (self.folder / _CONFIG).exists():
            raise CheckpointError(f"{show(self.name)} has no {_CONFIG}. Give a PEFT adapter.")
        self._config = HFConfig.read(self.folder / _CONFIG)
        self._check_variant()
        self._file = self._find_weights()
        self._changes: dict[str, Change] = defaultdict(dict)
        for name, tensor in self._source.list_tensors(self._file).items():
            if ".original_module." in name:  # saved beside the module that replaces it
                continue
            if not (found := _NAME.fullmatch(name)) or tensor.dtype not in FLOAT_TYPES:
                raise CheckpointError(f"{show(self.name)} has the unknown tensor {show(name)}.")
            kind, part = _ENDINGS[found[2]]
            self._changes[f"{found[1]}.{kind}"][part] = tensor
        if not self._changes:
            raise CheckpointError(f"{self.folder / self._file} is empty. Save the adapter again.")
        self._stored_names = language_model({name: name for name in self._changes})
        self._changes = language_model(self._changes)

    def _check_variant(self) -> None:
        config = self._config
        config.choice("peft_type", ("LORA",), "LORA")
        for key in filter(config.get, _UNMERGEABLE):
            config.refuse(key, "unset, since that kind of adapter is not merged here")
        if str(config.get("init_lora_weights")).lower().startswith(_REWRITES_THE_MODEL):
            config.refuse(
                "init_lora_weights",
                "one that leaves the model as it is (PEFT can convert the adapter as it saves it)",
            )

    def _find_weights(self) -> str:
        here = [file for file in _FILES if (self.folder / file).exists()]
        if file := next(iter(here), None) or next(filter(self._source.fetch, _FILES), None):
            return file
        raise CheckpointError(f"{show(self.name)} has no weights. They must be in {_FILES[0]}.")

    @property
    def vocab_size(self) -> int | None:
        """An adapter that added tokens brings a larger embedding."""
        stored = self._changes.get(EMBEDDING, {}).get("whole")
        return stored.shape[0] if stored and stored.shape else None

    def digest(self) -> str:
        return self._source.digest([self._file])

    def merge(self, tensors: Mapping[str, StoredTensor], model: str) -> dict[str, StoredTensor]:
        merged = dict(tensors)
        # In training, a change to one of two tied tables left the other as it was.
        changed = self._changes.keys() & {EMBEDDING, HEAD}
        stays_tied = self._config.flag("ensure_weight_tying") and HEAD not in changed
        if changed and not stays_tied and (table := merged.get(EMBEDDING, merged.get(HEAD))):
            merged = {EMBEDDING: table, HEAD: table} | merged
        if unknown := self._changes.keys() - merged.keys():
            raise self._misfit(model, f"that has no {show_some(unknown)}")
        for name, change in self._changes.items():
            base = merged[name]
            start = change.get("whole", base)
            resizable = name in (EMBEDDING, HEAD)
            if start.shape[resizable:] != base.shape[resizable:] or not _fits(change, start.shape):
                shapes = {part: tensor.shape for part, tensor in change.items()}
                raise self._misfit(model, f"{show(name)} is {base.shape}, but it has {shapes}")
            read = partial(_merged, start, change, self._scale(name, change))
            merged[name] = StoredTensor(start.shape, base.dtype, read)
        return merged

    def _misfit(self, model: str, reason: str) -> CheckpointError:
        made_for = self._config.get("base_model_name_or_path")
        return CheckpointError(
            f"The adapter {show(self.name)} is not for {show(model)}: {reason}. "
            f"Give the model that it was trained on{f', {show(made_for)}' if made_for else ''}."
        )

    def _scale(self, name: str, change: Change) -> float:
        down = change.get("down", change.get("embedding down"))
        if down is None:
            return 0.0
        config, module = self._config, self._stored_names[name].removesuffix(".weight")
        try:
            patterns = config.section("alpha_pattern").values.items()
            own = [alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error:
            own = [None]
        if own and not is_number(own[0]):
            config.refuse("alpha_pattern", "a map from regular expressions to numbers")
        alpha, rank = own[0] if own else config.number("lora_alpha", 8), down.shape[0]
        return alpha / (rank**0.5 if config.flag("use_rslora") else rank)


def _fits(change: Change, shape: tuple[int, ...]) -> bool:
    shapes = {part: tensor.shape for part, tensor in change.items() if part != "whole"}
    if not shapes:
        return True
    prefix = "" if "down" in shapes else "embedding "
    rank = next(iter(shapes.get(f"{prefix}down", ())), 0)
    if len(shape) != 2 or not rank:
        return False
    outputs, inputs = shape[::-1] if prefix else shape
    expected = {f"{prefix}down": (rank, inputs), f"{prefix}up": (outputs, rank)}
    return {"magnitude": (outputs,)} | shapes == {"magnitude": (outputs,)} | expected


def _merged(start: StoredTensor, change: Change, scale: float) -> np.ndarray:
    """In float32, so that the sum is rounded only once, to the type that the engine holds."""
    parts = {part: t.read().astype(np.float32) for part, t in change.items() if part != "whole"}
    weight = start.read().astype(np.float32)
    for prefix, matrix in (("", weight), ("embedding ", weight.T)):
        if f"{prefix}down" in parts:
            matrix += np.float32(scale) * parts[f"{prefix}up"] @ parts[f"{prefix}down"]
            if "magnitude" in parts:  # DoRA
                matrix *= (parts["magnitude"] / np.linalg.norm(matrix, axis=1))[:, None]
    return weight
