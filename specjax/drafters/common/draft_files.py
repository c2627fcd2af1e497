"""What the checkpoints of EAGLE and of block drafters have in common."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import INTEGER_TYPES, StoredTensor, Tensors
from specjax.checkpoints.torch_files import read_torch_file
from specjax.utils.errors import CheckpointError, is_integer, show

_UNUSED = re.compile(r"(^|\.)(rotary_emb\.|verifier_norm\.|verifier_lm_head\.|t2d$)")

# The drafter's options that its config does not settle, each with the values that it may have.
# The first value is the default.
Ambiguities = dict[str, tuple[Any, ...]]


@dataclass(frozen=True)
class DraftFiles:
    dialect: str
    config: HFConfig
    tensors: Mapping[str, StoredTensor]  # the weights, by their stored names
    spellings: Mapping[str, str] = field(default_factory=dict)  # replacements, in order
    vocabulary: np.ndarray | None = None  # the target's id for each row of a reduced head

    def spell(self, name: str) -> str:
        for ours, theirs in self.spellings.items():
            name = name.replace(ours, theirs)
        return name

    def has(self, name: str) -> bool:
        return self.spell(name) in self.tensors


def used_tensors(checkpoint: Checkpoint) -> Tensors:
    return {name: tensor for name, tensor in checkpoint.tensors.items() if not _UNUSED.search(name)}


def flatten_config(config: HFConfig) -> HFConfig:
    """speculators keeps the layer's settings in a section."""
    return HFConfig(
        {**config.section("transformer_layer_config").values, **config.values}, config.origin
    )


def unweave(tensor: StoredTensor, head_dim: int, rotary_dim: int) -> StoredTensor:
    """Reorders the rows of each head for a RoPE that turns neighbouring channels.

    Ours pairs each of the first `rotary_dim` channels with the one half that many further on.
    """
    if not tensor.shape or tensor.shape[0] % head_dim or head_dim % 2:
        return tensor  # and is refused for its shape
    order = np.r_[0:rotary_dim:2, 1:rotary_dim:2, rotary_dim:head_dim]
    return tensor.rows(np.arange(tensor.shape[0]).reshape(-1, head_dim)[:, order].ravel())


def read_vocabulary(
    checkpoint: Checkpoint, config: HFConfig, offsets: StoredTensor | None
) -> np.ndarray | None:
    name, whole = show(checkpoint.name), config.integer("vocab_size")
    size = config.integer("draft_vocab_size", whole, high=whole)
    if size < whole:
        if offsets is None or offsets.shape != (size,) or offsets.dtype not in INTEGER_TYPES:
            raise CheckpointError(
                f"{name} has a reduced vocabulary, and needs the tensor 'd2t', of {size} integers."
            )
        ids, origin = (np.arange(size) + offsets.read()).tolist(), "'d2t'"
    elif lists := sorted(checkpoint.folder.glob("freq_*.pt"), key=lambda p: (len(p.name), p.name)):
        ids, origin = read_torch_file(lists[-1]), show(lists[-1].name)
        if isinstance(ids, StoredTensor) and len(ids.shape) == 1 and ids.shape[0] <= whole:
            ids = ids.read().tolist()
    else:
        return None
    known = isinstance(ids, list) and ids and all(is_integer(i) and 0 <= i < whole for i in ids)
    if not known or len(set(ids)) < len(ids):
        raise CheckpointError(f"In {name}, {origin} must lead to distinct tokens below {whole}.")
    return np.array(ids, np.int32)
