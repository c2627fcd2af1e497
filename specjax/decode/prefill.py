"""Chunked prefill, in a pass of its own or in the same pass as a round.

A prompt's last token is never prefilled: it is the root of the sequence's first tree.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Group, PackedMetadata, groups_of
from specjax.core.sequences import Sequences
from specjax.decode.round import (
    Drafted,
    PassInputs,
    RoundConfig,
    RoundInputs,
    RoundOutput,
    Scored,
    accept,
    commit,
    draft,
    observe,
    observe_round,
)
from specjax.decode.state import DeviceState, Models
from specjax.drafters.protocol import Observation
from specjax.models.target import ImageEmbeddings, Output, States


class PrefillShape(NamedTuple):
    """A pass takes up to `chunks` chunks of up to `rows` tokens, and `tokens` in all."""

    chunks: int
    rows: int
    tokens: int
    # Prompt log-probabilities need the final states. Without them, most of the last layer is
    # never run.
    returns_states: bool


class PrefillInputs(NamedTuple):
    """Each sequence's chunk is `size` tokens from position `start`."""

    sequences: Sequences
    max_lengths: Int[Array, "batch"]
    start: Int[Array, "batch"]
    size: Int[Array, "batch"]
    begins: Bool[Array, "batch"]  # whether it is the first, after any cached prefix
    images: ImageEmbeddings | None  # by flat token

    def attention_metadata(self, shape: PrefillShape) -> AttentionMetadata:
        return self.sequences.attention_metadata(self.start, self.size, shape.rows)


def chunk_pass(shape: PrefillShape, chunks: PrefillInputs) -> PassInputs:
    metadata = PackedMetadata.of([(chunks.attention_metadata(shape), shape.tokens)])
    tokens = metadata.pack([chunks.sequences.read(chunks.start, shape.rows)])
    return PassInputs(tokens, metadata, chunks.images)


def mixed_pass(shape: PrefillShape, drafted: Drafted, chunks: PrefillInputs) -> PassInputs:
    """The trees' nodes, and then the chunks' tokens."""
    trees = drafted.tree.attention_metadata(drafted.sequences)
    nodes = trees.live.size
    metadata = PackedMetadata.of([(trees, nodes), (chunks.attention_metadata(shape), shape.tokens)])
    tokens = metadata.pack([drafted.tree.tokens, chunks.sequences.read(chunks.start, shape.rows)])
    images = jax.tree.map(lambda rows: _after_padding(nodes, rows), chunks.images)
    return PassInputs(tokens, metadata, images)


def prefill(
    config: RoundConfig,
    shape: PrefillShape,
    models: Models,
    state: DeviceState,
    chunks: PrefillInputs,
) -> tuple[DeviceState, States]:
    """Also returns the final states of the chunks' flat tokens.

    If the shape does not ask for them, it returns a placeholder, whose arrival tells the host
    that the pass has ended.
    """
    target = models.target
    tokens, metadata, images = chunk_pass(shape, chunks)
    flat = target(tokens, metadata, state.kv_cache, models.drafter.taps(), images)
    state = state._replace(kv_cache=target.commit(flat.cache, metadata, (None,)))
    state = write_sequences(state, chunks)
    state = _observe_chunks(config, models, state, chunks, groups_of(metadata)[0], flat)
    return state, flat.final if shape.returns_states else jnp.zeros((1, 1, 1))


def mixed_step(
    config: RoundConfig,
    prefill_config: RoundConfig,
    shape: PrefillShape,
    models: Models,
    state: DeviceState,
    inputs: RoundInputs,
    chunks: PrefillInputs,
) -> tuple[DeviceState, RoundOutput, States]:
    """`decode_round` and `prefill`, in one pass over the target's weights."""
    # A write after the round's read would make XLA copy the table. Their seats differ.
    state = write_sequences(state, chunks)
    state, drafted = draft(config, models, state, inputs)
    return verify_mixed(config, prefill_config, shape, models, state, drafted, chunks)


def verify_mixed(
    config: RoundConfig,
    prefill_config: RoundConfig,
    shape: PrefillShape,
    models: Models,
    state: DeviceState,
    drafted: Drafted,
    chunks: PrefillInputs,
) -> tuple[DeviceState, RoundOutput, States]:
    """All of a mixed step that follows `draft`."""
    target = models.target
    tokens, metadata, images = mixed_pass(shape, drafted, chunks)
    tree_group, chunk_group = groups_of(metadata)
    flat = target(tokens, metadata, state.kv_cache, models.drafter.taps(), images)
    state = state._replace(kv_cache=flat.cache)

    final, taps = jax.tree.map(tree_group.unpack, (flat.final, flat.taps))
    scored = Scored(metadata, final, taps, target.logits(final, tree_group.metadata.live))
    result = accept(config, drafted, scored.logits)
    state, committed, output = commit(config, models, state, drafted, scored, result)
    state = observe_round(config, models, state, committed)
    # Unless the round's reads of the drafter's KV cache precede the chunks' writes, XLA copies it.
    state = state._replace(drafter=jax.lax.optimization_barrier(state.drafter))
    state = _observe_chunks(prefill_config, models, state, chunks, chunk_group, flat)
    return state, output, flat.final[:, chunk_group.start :]


def _after_padding(count: int, flat: Array) -> Array:
    padding = jnp.zeros((1, count, *flat.shape[2:]), flat.dtype)
    return jnp.concatenate([padding, flat], axis=1)


def write_sequences(state: DeviceState, chunks: PrefillInputs) -> DeviceState:
    return state._replace(sequences=state.sequences.write(chunks.sequences, chunks.max_lengths))


def _observe_chunks(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    chunks: PrefillInputs,
    group: Group,
    flat: Output,
) -> DeviceState:
    """Shows the chunks to the drafter."""
    sequences = chunks.sequences
    final, taps = jax.tree.map(group.unpack, (flat.final, flat.taps))
    tokens = sequences.read(chunks.start, final.shape[1])
    seen = Observation(
        tokens, chunks.start, chunks.size, final, taps, checked=None, begins=chunks.begins
    )
    return observe(config, models, state, sequences, seen)
