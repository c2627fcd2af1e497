"""A LoRA adapter as PEFT saves it (Hu et al. 2021, arXiv 2106.09685), merged into its model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import language_model
from specjax.checkpoints.source import CheckpointFolder
from specjax.checkpoints.tensors import EMBEDDING, FLOAT_TYPES, HEAD, StoredTensor
from specjax.utils.errors import CheckpointError, is_number, show, show_some

_CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# For each ending of an adapter tensor's name: which parameter of the module it changes, and its
# role in the change. "down" and "up" are LoRA's A and B, and "whole" replaces the parameter.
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
# Settings that turn on variants of LoRA which cannot be merged by adding to the base weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# Initialisations that also change the base weights, which the adapter does not hold.
_REWRITES_THE_MODEL = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")

Change = dict[str, StoredTensor]  # the adapter's tensors for one parameter, by role


class Adapter:
    def __init__(self, source: Any) -> None:
        self._source = CheckpointFolder("lora", source)
        self.name = self._source.name
        self.folder = self._source.folder
        if not (self.folder / _CONFIG).exists():
            raise CheckpointError(f"{show(self.name)} has no {_CONFIG}. Give a PEFT adapter.")
        self._config = HFConfig.read(self.folder / _CONFIG)
        self._check_variant()
        self._file = self._find_weights()
        self._changes: dict[str, Change] = defaultdict(dict)
        for name, tensor in self._source.list_tensors(self._file).items():
            if ".original_module." in name:  # PEFT's copy of a module that the adapter replaces
                continue
            found = _NAME.fullmatch(name)
            if not found or tensor.dtype not in FLOAT_TYPES:
                raise CheckpointError(f"{show(self.name)} has the unknown tensor {show(name)}.")
            module, ending = found.groups()
            parameter, role = _ENDINGS[ending]
            self._changes[f"{module}.{parameter}"][role] = tensor
        if not self._changes:
            raise CheckpointError(f"{self.folder / self._file} is empty. Save the adapter again.")
        # `alpha_pattern` refers to modules by the names that they have in the adapter's file.
        self._stored_names = language_model({name: name for name in self._changes})
        self._changes = language_model(self._changes)

    def _check_variant(self) -> None:
        config = self._config
        config.choice("peft_type", ("LORA",), "LORA")
        for key in _UNMERGEABLE:
            if config.get(key):
                config.refuse(key, "unset, since that kind of adapter is not merged here")
        if str(config.get("init_lora_weights")).lower().startswith(_REWRITES_THE_MODEL):
            config.refuse(
                "init_lora_weights",
                "one that leaves the model as it is (PEFT can convert the adapter as it saves it)",
            )

    def _find_weights(self) -> str:
        for file in _FILES:
            if (self.folder / file).exists():
                return file
        for file in _FILES:
            if self._source.fetch(file):
                return file
        raise CheckpointError(f"{show(self.name)} has no weights. They must be in {_FILES[0]}.")

    @property
    def vocab_size(self) -> int | None:
        """The size of the adapter's own embedding, which it has if its training added tokens."""
        stored = self._changes.get(EMBEDDING, {}).get("whole")
        return stored.shape[0] if stored and stored.shape else None

    def digest(self) -> str:
        return self._source.digest([self._file])

    def merge(self, tensors: Mapping[str, StoredTensor], model: str) -> dict[str, StoredTensor]:
        """Returns the tensors of the model named `model`, each merged lazily when it is read."""
        merged = dict(tensors)
        # Adapting only one of a tied embedding and LM head unties them, as it did in training.
        changed = self._changes.keys() & {EMBEDDING, HEAD}
        stays_tied = self._config.flag("ensure_weight_tying") and HEAD not in changed
        table = merged.get(EMBEDDING, merged.get(HEAD))
        if changed and not stays_tied and table is not None:
            merged = {EMBEDDING: table, HEAD: table} | merged
        if unknown := self._changes.keys() - merged.keys():
            raise self._misfit(model, f"that has no {show_some(unknown)}")
        for name, change in self._changes.items():
            base = merged[name]
            start = change.get("whole", base)
            if name in (EMBEDDING, HEAD):  # the vocabulary may have grown
                same_shape = start.shape[1:] == base.shape[1:]
            else:
                same_shape = start.shape == base.shape
            if not same_shape or not _fits(change, start.shape):
                shapes = {role: tensor.shape for role, tensor in change.items()}
                raise self._misfit(model, f"{show(name)} is {base.shape}, but it has {shapes}")
            adapted = start.mapped(start.shape, partial(_merged, change, self._scale(name, change)))
            merged[name] = replace(adapted, dtype=base.dtype)
        return merged

    def _misfit(self, model: str, reason: str) -> CheckpointError:
        made_for = self._config.get("base_model_name_or_path")
        return CheckpointError(
            f"The adapter {show(self.name)} is not for {show(model)}: {reason}. "
            f"Give the model that it was trained on{f', {show(made_for)}' if made_for else ''}."
        )

    def _scale(self, name: str, change: Change) -> float:
        """The factor of the low-rank product: alpha over the rank, or over its root in rsLoRA."""
        down = change.get("down", change.get("embedding down"))
        if down is None:
            return 0.0
        rank = down.shape[0]
        alpha = self._alpha(self._stored_names[name].removesuffix(".weight"))
        return alpha / (rank**0.5 if self._config.flag("use_rslora") else rank)

    def _alpha(self, module: str) -> float:
        """The value of the first key of `alpha_pattern` that matches, or else `lora_alpha`."""
        config = self._config
        expected = "a map from regular expressions to numbers"
        patterns = config.section("alpha_pattern").values.items()
        try:
            alphas = [alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error:
            config.refuse("alpha_pattern", expected)
        if not alphas:
            return config.number("lora_alpha", 8)
        if not is_number(alphas[0]):
            config.refuse("alpha_pattern", expected)
        return alphas[0]


def _fits(change: Change, shape: tuple[int, ...]) -> bool:
    """Whether the change's low-rank factors are complete, and fit a weight of this shape."""
    shapes = {role: tensor.shape for role, tensor in change.items() if role != "whole"}
    if not shapes:
        return True
    if len(shape) != 2:
        return False
    if "down" in shapes:
        down, up = "down", "up"
        outputs, inputs = shape
    else:
        down, up = "embedding down", "embedding up"
        inputs, outputs = shape
    if not shapes.get(down):
        return False
    rank = shapes[down][0]
    expected: dict[str, tuple[int, ...]] = {down: (rank, inputs), up: (outputs, rank)}
    if "magnitude" in shapes:
        expected["magnitude"] = (outputs,)
    return rank > 0 and shapes == expected


def _merged(change: Change, scale: float, start: np.ndarray) -> np.ndarray:
    """Merges in float32, so that the sum is rounded only once, to the engine's dtype."""
    factors = {
        role: tensor.read().astype(np.float32) for role, tensor in change.items() if role != "whole"
    }
    weight = np.array(start, np.float32)
    # `matrix` is a view, so these sums change `weight`.
    for prefix, matrix in (("", weight), ("embedding ", weight.T)):
        if f"{prefix}down" in factors:
            matrix += np.float32(scale) * factors[f"{prefix}up"] @ factors[f"{prefix}down"]
            if "magnitude" in factors:  # DoRA
                matrix *= (factors["magnitude"] / np.linalg.norm(matrix, axis=1))[:, None]
    return weight
