"""A batch of sequences on the device. Sampling options are arrays, so none causes recompiling."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata

MAX_STOP_IDS = 256
MAX_BIASED_TOKENS = 1024


class Sampling(struct.PyTreeNode):
    """Each sequence's sampling options. Lists of ids are padded with `NO_TOKEN`."""

    seed: UInt32[Array, "batch 2"]
    temperature: Float[Array, "batch"]  # 0 is greedy
    top_k: Int[Array, "batch"]  # 0 is off
    top_p: Float[Array, "batch"]
    min_p: Float[Array, "batch"]
    repetition_penalty: Float[Array, "batch"]
    frequency_penalty: Float[Array, "batch"]
    presence_penalty: Float[Array, "batch"]
    min_length: Int[Array, "batch"]  # `stop_ids` are masked while the sequence is shorter
    stop_ids: Int[Array, "batch stops"]
    bias_ids: Int[Array, "batch biased"]
    bias: Float[Array, "batch biased"]
    # This many leading biases apply to every token. The rest apply only to the first new token.
    lasting_biases: Int[Array, "batch"]


class Sequences(struct.PyTreeNode):
    """Each sequence's prompt and generated tokens. A length of 0 marks a row that is padding.

    Between rounds, the target's KV cache holds every token but the last. That token is the root of
    the next draft tree.
    """

    tokens: Int[Array, "batch context"]
    lengths: Int[Array, "batch"]
    prompt_lengths: Int[Array, "batch"]
    seats: Int[Array, "batch"]  # the request slot: an index that a sequence keeps while it runs
    page_table: Int[Array, "batch pages"]
    sampling: Sampling
    # A hash of the request's `cache_salt`, or zeros. A drafter shares nothing between two salts.
    salts: UInt32[Array, "batch 2"]

    @property
    def active(self) -> Bool[Array, "batch"]:
        return self.lengths > 0

    @property
    def root_positions(self) -> Int[Array, "batch"]:
        return jnp.maximum(self.lengths - 1, 0)

    @property
    def roots(self) -> Int[Array, "batch"]:
        return take(self.tokens, self.root_positions)

    @partial(jax.jit, static_argnames="size")
    def read(self, start: Int[Array, "batch"], size: int) -> Int[Array, "batch size"]:
        """`size` tokens from position `start`. Those past a sequence's length are arbitrary."""
        return take(self.tokens, start[:, None] + jnp.arange(size))

    def attention_metadata(
        self, start: Int[Array, "batch"], count: Int[Array, "batch"], rows: int
    ) -> AttentionMetadata:
        """Describes a causal pass over `count` tokens from position `start`, padded to `rows`."""
        metadata = AttentionMetadata.causal(self.page_table, start, count, rows)
        return metadata.replace(seats=self.seats, lengths=self.lengths)

    @jax.jit
    def extend(self, tokens: Int[Array, "batch size"], count: Int[Array, "batch"]) -> "Sequences":
        """Appends the first `count` of `tokens`."""
        batch, size = tokens.shape
        places = self.lengths[:, None] + jnp.arange(size)
        return self.replace(
            tokens=self.tokens.at[jnp.arange(batch)[:, None], places].set(tokens),
            lengths=self.lengths + count,
        )
