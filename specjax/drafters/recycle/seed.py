"""The table that the drafter starts with: which tokens follow which, in a model's answers.

The answers come with the package, and scripts/write_seed_text.py wrote them. No user's text ever
enters this table, or its copy on disk.
"""

import contextlib
import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from specjax.checkpoints.tensors import list_safetensors, write_safetensors
from specjax.checkpoints.tokenizer import Tokenizer
from specjax.drafters.recycle.memory import FOLLOWERS, HEADER, SLOTS, WINDOW, hash_contexts
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import cache_folder

# The vote of each kind of context, as in drafter.py.
SEEDED = {range(1): 0.27, range(2): 0.31, range(3): 0.94}

_TEXT = Path(__file__).with_name("seed_text.jsonl")
# Tokenizers are told apart by their ids for this many characters of the text.
_SAMPLE_CHARACTERS = 4000


def seed_entries(tokenizer: Tokenizer) -> np.ndarray | None:
    """The entries of a `Memory` with the kinds of `SEEDED`. They are cached on disk.

    Returns None for a tokenizer that cannot encode English.
    """
    text = "\n\n".join(map(json.loads, _TEXT.read_text("utf-8").splitlines()))
    sample = _encode(tokenizer, text[:_SAMPLE_CHARACTERS])
    if not sample:
        return None
    # The file is named by keys and not by ids, so that another hash function gets another file.
    sample_keys = hash_contexts(_windows(sample), SEEDED)
    layout = SLOTS, HEADER, FOLLOWERS
    identity = hashlib.sha256(repr((text, layout)).encode() + sample_keys.tobytes())
    path = cache_folder("seeds") / f"{identity.hexdigest()[:32]}.safetensors"
    with contextlib.suppress(OSError, SpecjaxError, KeyError):
        stored = list_safetensors(path)
        entries = stored["entries"].read()
        if np.array_equal(stored["checksum"].read(), _checksum(entries)):
            return entries

    entries = count_followers(_encode(tokenizer, text) or sample)
    # A cache that cannot be written costs each start a fraction of a second.
    with contextlib.suppress(OSError, SpecjaxError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_safetensors(path, {"entries": entries, "checksum": _checksum(entries)})
    return entries


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        return tokenizer.encode(text, add_special_tokens=False)
    except Exception:  # the tokenizers library raises plain Exception for a word that it lacks
        return []


def _checksum(entries: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(entries.data)], np.int64)


def count_followers(tokens: list[int]) -> np.ndarray:
    following = np.array(tokens[1:], np.int64)
    keys = hash_contexts(_windows(tokens)[:-1], SEEDED)
    return np.stack([_entries(own_keys, following) for own_keys in keys.T])


def _windows(tokens: list[int]) -> np.ndarray:
    return sliding_window_view(np.array([-1] * WINDOW + tokens), WINDOW)[1:, ::-1]


def _entries(keys: np.ndarray, following: np.ndarray) -> np.ndarray:
    """One kind's entries. Their owner is 0. Of contexts that share a slot, the commonest wins."""
    contexts, context_ids, sightings = np.unique(keys, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(context_ids << 32 | following, return_counts=True)
    commonest_first = np.lexsort((-counts, pairs >> 32))
    context_of, tokens = np.divmod(pairs[commonest_first], 1 << 32)
    probs = (counts[commonest_first] / sightings[context_of]).astype(np.float32)
    ranks = np.arange(len(pairs)) - np.searchsorted(context_of, context_of)
    kept = ranks < FOLLOWERS

    by_context = np.zeros((len(contexts), HEADER + 2 * FOLLOWERS), np.int32)
    by_context[:, 0] = contexts.view(np.int32)
    by_context[:, 2] = sightings
    by_context[context_of[kept], HEADER + ranks[kept]] = tokens[kept]
    by_context[context_of[kept], HEADER + FOLLOWERS + ranks[kept]] = probs[kept].view(np.int32)

    entries = np.zeros((SLOTS + 1, by_context.shape[1]), np.int32)
    rarest_first = np.argsort(sightings, kind="stable")
    entries[contexts[rarest_first] % SLOTS] = by_context[rarest_first]
    return entries
