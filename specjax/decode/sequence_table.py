"""The running sequences, which stay on the device from their prefill to their end.

Prefill writes a sequence to the row of its seat, and each round appends to it there. A round's
batch is only a list of seats. So the host can send a step before it has read the tokens of the one
before, whichever requests have joined or left.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.arrays import first_true
from specjax.core.attention_metadata import SPARE_PAGE
from specjax.core.sequences import Sequences
from specjax.models.target import Capacity

# Padding rows have this seat, whose sequence is empty. No request owns it.
SPARE_SEAT = 0


class RoundRows(NamedTuple):
    """The sequences of a round, each with the end of its page table, where new pages are."""

    seats: Int[Array, "batch"]
    first_entries: Int[Array, "batch"]  # where in the page table `last_pages` begin
    last_pages: Int[Array, "batch entries"]


class SequenceTable(NamedTuple):
    rows: Sequences  # one for each seat
    max_lengths: Int[Array, "seats"]

    @classmethod
    def empty(cls, padding: Sequences, capacity: Capacity, context: int) -> "SequenceTable":
        """`padding` is a batch of one padding row."""
        seats = capacity.seats
        rows = jax.tree.map(lambda row: jnp.repeat(row, seats, axis=0), padding).replace(
            tokens=jnp.zeros((seats, context), jnp.int32),
            page_table=jnp.full((seats, -(-context // capacity.page_size)), SPARE_PAGE, jnp.int32),
        )
        return cls(rows, jnp.zeros(seats, jnp.int32))

    @jax.jit
    def write(self, sequences: Sequences, max_lengths: Int[Array, "batch"]) -> "SequenceTable":
        """Replaces whole rows, so that nothing of a seat's last request is left."""

        def widened(rows: Array, like: Array, filler: int) -> Array:
            missing = like.shape[1] - rows.shape[1]
            return jnp.pad(rows, ((0, 0), (0, missing)), constant_values=filler)

        whole = sequences.replace(
            tokens=widened(sequences.tokens, self.rows.tokens, 0),
            page_table=widened(sequences.page_table, self.rows.page_table, SPARE_PAGE),
        )
        holds_seat = jnp.arange(len(self.max_lengths))[:, None] == sequences.seats
        sources = first_true(holds_seat)  # for each seat, its row of the batch, if it has one

        def written(held: Array, rows: Array) -> Array:
            if held.ndim > 1:
                return held.at[sequences.seats].set(rows)
            # For one number a seat, a select is far quicker to compile than a scatter.
            return jnp.where(sources < len(rows), rows[jnp.minimum(sources, len(rows) - 1)], held)

        return jax.tree.map(written, self, SequenceTable(whole, max_lengths))

    @jax.jit
    def with_new_pages(self, batch: RoundRows) -> "SequenceTable":
        entries = batch.first_entries[:, None] + jnp.arange(batch.last_pages.shape[1])
        page_table = self.rows.page_table.at[batch.seats[:, None], entries].set(batch.last_pages)
        return self._replace(rows=self.rows.replace(page_table=page_table))

    def read(self, seats: Int[Array, "batch"]) -> Sequences:
        return jax.tree.map(lambda rows: rows[seats], self.rows)

    @partial(jax.jit, static_argnames=("context", "pages"))
    def read_unfinished(self, seats: Int[Array, "batch"], context: int, pages: int) -> Sequences:
        """The first `context` tokens and `pages` pages of each sequence.

        One that has reached its maximum length becomes padding. The host may not know that yet,
        and another round would overrun the context.
        """
        is_unfinished = self.rows.lengths[seats] < self.max_lengths[seats]
        narrowed = self.rows.replace(
            tokens=self.rows.tokens[:, :context], page_table=self.rows.page_table[:, :pages]
        )
        return self._replace(rows=narrowed).read(jnp.where(is_unfinished, seats, SPARE_SEAT))

    @jax.jit
    def append(
        self, sequences: Sequences, tokens: Int[Array, "batch path"], count: Int[Array, "batch"]
    ) -> "SequenceTable":
        """Appends the first `count` of `tokens` to sequences that were read from the table."""
        seats = sequences.seats
        places = sequences.lengths[:, None] + jnp.arange(tokens.shape[1])
        longer = self.rows.replace(
            tokens=self.rows.tokens.at[seats[:, None], places].set(tokens),
            lengths=self.rows.lengths.at[seats].set(sequences.lengths + count),
        )
        return self._replace(rows=longer)
