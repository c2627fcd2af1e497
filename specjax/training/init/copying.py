"""First weights with which some attention heads copy tokens from the context."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.loading.load import stored_tables

# RoPE turns a slow channel by less than half a radian in a thousand positions.
_SLOW_FREQUENCY = 5e-4
_LEAST_CODE_SIZE = 8
_MATCH_SCORE = 12.0  # of a key with the query's own token, where others score about 0
_COMMON_COMPONENTS = 2  # of the embeddings, which tell little more than a token's frequency


def init_copying_heads(
    weights: Mapping[str, np.ndarray],
    name: str,
    head_dim: int,
    target: Checkpoint,
    tokens: np.ndarray,
) -> None:
    """Applies `start_as_copier` in place to the attention called `name`, for these `tokens`."""
    if len(tokens) == 0:
        return
    attention = {part: weights[f"{name}.{part}.weight"] for part in ("v_proj", "o_proj")}
    embedding, head = stored_tables(target)
    start_as_copier(attention, head_dim, embedding.rows(tokens).read(), head.rows(tokens).read())


def start_as_copier(
    attention: Mapping[str, np.ndarray], head_dim: int, embedding: np.ndarray, head: np.ndarray
) -> None:
    """Sets a third of the attention heads to raise the logits of the tokens they attend to.

    Many of an answer's rare words are in its context. From random weights, a layer is slow to learn
    to copy them. From these weights, it need only learn where to look.

    `attention` has `o_proj` and `v_proj`, which are changed in place. The first inputs of `v_proj`
    are the normed embedding. `embedding` and `head` have rows for the same tokens.
    """
    v_proj = attention["v_proj"]
    o_proj = attention["o_proj"]
    normed = _normed(embedding)
    # The best low-rank map from a token's embedding to its row of the head.
    inputs, _, outputs = np.linalg.svd((normed - normed.mean(axis=0)).T @ head.astype(np.float32))
    queries_per_kv_head = o_proj.shape[1] // len(v_proj)
    for kv_head in _copying_heads(len(v_proj), head_dim, len(inputs)):
        channels = slice(kv_head * head_dim, (kv_head + 1) * head_dim)
        v_proj[channels] = 0
        v_proj[channels, : len(inputs)] = inputs.T[channels]
        first_column = channels.start * queries_per_kv_head
        o_proj[:, first_column : first_column + head_dim] = outputs[channels].T


def start_as_induction_head(
    weights: Mapping[str, np.ndarray], frequencies: Sequence[float], embedding: np.ndarray
) -> None:
    """Makes EAGLE-3's copying heads attend to what followed the latest token before.

    A slot holds a token beside the feature of the token before it. If the first tap is the
    target's embedding, one layer can therefore do what takes a language model two (Olsson et al.
    2022). `weights` has `fc`, `q_proj` and `k_proj`, which are changed in place.
    """
    fc, q_proj, k_proj = (weights[name] for name in ("fc", "q_proj", "k_proj"))
    width = embedding.shape[1]
    head_dim = 2 * len(frequencies)
    slow = np.flatnonzero(np.tile(frequencies, 2) < _SLOW_FREQUENCY)
    slow = slow[: min(width // 8, len(embedding) // 4)]
    size = len(slow)
    if size < _LEAST_CODE_SIZE:
        return
    # A token's code is some principal components of its embedding, each of unit variance.
    normed = _normed(embedding)
    variances, components = np.linalg.eigh(normed.T @ normed / len(normed))
    chosen = np.s_[-_COMMON_COMPONENTS - size : -_COMMON_COMPONENTS]
    to_code = (components[:, chosen] / np.sqrt(variances[chosen] + 1e-6)).T

    # The feature's first channels get the code, at the size that its other channels have.
    usual_size = np.sqrt((fc**2).sum(axis=1).mean())
    fc[:size] = 0
    fc[:size, :width] = usual_size * to_code
    gain = np.sqrt(_MATCH_SCORE * head_dim**0.5 / size)
    queries_per_kv_head = len(q_proj) // len(k_proj)
    for kv_head in _copying_heads(len(k_proj), head_dim, width):
        query_rows = kv_head * queries_per_kv_head * head_dim + slow
        q_proj[query_rows] = 0
        q_proj[query_rows, :width] = gain * to_code
        key_rows = kv_head * head_dim + slow
        k_proj[key_rows] = 0
        k_proj[key_rows, width + np.arange(size)] = gain


def _copying_heads(kv_size: int, head_dim: int, width: int) -> range:
    """A third of the KV heads."""
    return range(min(math.ceil(kv_size / head_dim / 3), width // head_dim))


def _normed(embedding: np.ndarray) -> np.ndarray:
    values = embedding.astype(np.float32)
    return values / np.sqrt((values**2).mean(axis=1, keepdims=True) + 1e-12)
