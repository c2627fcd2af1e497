"""Reading that is shared by the checkpoints of EAGLE and of block drafters."""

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
    """A drafter's checkpoint, with the differences between its producers evened out."""

    dialect: str  # the program that wrote the checkpoint
    config: HFConfig
    tensors: Mapping[str, StoredTensor]  # the weights, by their stored names
    # Replacements that turn specjax's tensor names into the stored ones, applied in order.
    spellings: Mapping[str, str] = field(default_factory=dict)
    vocabulary: np.ndarray | None = None  # the target's id for each row of a reduced head

    def spell(self, name: str) -> str:
        """Returns the stored name of the tensor that specjax calls `name`."""
        for ours, theirs in self.spellings.items():
            name = name.replace(ours, theirs)
        return name

    def has(self, name: str) -> bool:
        return self.spell(name) in self.tensors


def used_tensors(checkpoint: Checkpoint) -> Tensors:
    return {name: tensor for name, tensor in checkpoint.tensors.items() if not _UNUSED.search(name)}


def flatten_config(config: HFConfig) -> HFConfig:
    """Moves the decoder's keys to the top level, from the section in which speculators has them."""
    layer = config.section("transformer_layer_config")
    return HFConfig({**layer.values, **config.values}, config.origin)


def deinterleave(tensor: StoredTensor, head_dim: int, rotary_dim: int) -> StoredTensor:
    """Reorders the rows of each head from interleaved (GPT-J) RoPE to half-split (NeoX) RoPE.

    Interleaved RoPE pairs neighbouring channels. specjax pairs channel i with channel i +
    `rotary_dim` / 2.
    """
    if not tensor.shape or tensor.shape[0] % head_dim or head_dim % 2:
        return tensor  # the loader will refuse its shape
    order = np.r_[0:rotary_dim:2, 1:rotary_dim:2, rotary_dim:head_dim]
    return tensor.rows(np.arange(tensor.shape[0]).reshape(-1, head_dim)[:, order].ravel())


def read_vocabulary(
    checkpoint: Checkpoint, config: HFConfig, offsets: StoredTensor | None
) -> np.ndarray | None:
    """Returns the target's token id for each row of a reduced LM head, or None for a whole head.

    The ids come from `offsets`, the tensor "d2t", or from the longest list of frequent tokens.
    """
    name = show(checkpoint.name)
    vocab_size = config.integer("vocab_size")
    size = config.integer("draft_vocab_size", vocab_size, high=vocab_size)
    if size < vocab_size:
        if offsets is None or offsets.shape != (size,) or offsets.dtype not in INTEGER_TYPES:
            raise CheckpointError(
                f"{name} has a reduced vocabulary, and needs the tensor 'd2t', of {size} integers."
            )
        ids = (np.arange(size) + offsets.read()).tolist()
        origin = "'d2t'"
    elif paths := list(checkpoint.folder.glob("freq_*.pt")):
        longest = max(paths, key=lambda path: (len(path.name), path.name))
        ids = read_torch_file(longest)
        origin = show(longest.name)
        if isinstance(ids, StoredTensor) and len(ids.shape) == 1 and ids.shape[0] <= vocab_size:
            ids = ids.read().tolist()
    else:
        return None
    if not _are_distinct_tokens(ids, vocab_size):
        raise CheckpointError(
            f"In {name}, {origin} must lead to distinct tokens below {vocab_size}."
        )
    return np.array(ids, np.int32)


def _are_distinct_tokens(ids: object, vocab_size: int) -> bool:
    if not isinstance(ids, list) or not ids:
        return False
    in_range = all(is_integer(token) and 0 <= token < vocab_size for token in ids)
    return in_range and len(set(ids)) == len(ids)


def dummy_vocabulary(config: HFConfig) -> tuple[np.ndarray, StoredTensor]:
    """Returns token ids for an LM head of the config's size, and their tensor "d2t"."""
    vocab_size = config.integer("vocab_size")
    tokens = np.arange(config.integer("draft_vocab_size", vocab_size, high=vocab_size))
    return tokens, StoredTensor(tokens.shape, "I64", lambda: np.zeros_like(tokens))
