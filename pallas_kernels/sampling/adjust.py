"""Applies the logit bias, the penalties and the minimum length to a row of scores, in place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.sampling.problem import END, MASKED, Floats, Header, Integers, Tiles


class Adjustments:
    def __init__(
        self, tiles: Tiles, inputs: Any, scores: Any, node: Array, floats: Floats, steps: int
    ) -> None:
        """`inputs` and `scores` are references to one row, which has `steps` tiles."""
        self.tiles = tiles
        self.inputs = inputs
        self.options = inputs.options
        self.scores = scores
        self.node = node
        self.floats = floats
        self.steps = steps
        self.integers = Integers(*(self.options.integers[i] for i in range(len(Integers._fields))))

    def are_needed(self) -> Array:
        has_biases = self.options.bias_columns[0] != END
        return has_biases | (self.integers.penalizes > 0) | (self.integers.missing_length > 0)

    def apply(self) -> None:
        integers, options = self.integers, self.options
        depth = self.fold_path(lambda depth, _: depth + 1, jnp.int32(0))
        is_first = integers.answer_length + depth == 0
        biases = jnp.where(is_first, options.biases.shape[0], integers.lasting_biases)
        self.change(options.bias_columns, biases, lambda x, index: x + options.biases[index])

        @pl.when(integers.penalizes > 0)
        def _() -> None:
            pl.loop(0, self.steps)(self.penalize)

        stops = jnp.where(
            depth < integers.missing_length, jnp.int32(options.stop_columns.shape[0]), 0
        )
        self.change(options.stop_columns, stops, lambda x, index: 2 * MASKED)

    def fold_path(self, visit: Callable[[Array, Array], Array], value: Array) -> Array:
        """Calls `visit(value, column)` for each drafted token from this node up to the root."""
        records = self.inputs.records
        columns_at = len(Header._fields)
        parents_at = (columns_at + records.shape[0]) // 2

        def climb(walk: tuple[Array, Array]) -> tuple[Array, Array]:
            node, value = walk
            parent = jnp.minimum(records[parents_at + node], node - 1)
            return parent, visit(value, records[columns_at + node])

        return jax.lax.while_loop(lambda walk: walk[0] > 0, climb, (self.node, value))[1]

    def change(self, columns: Any, most: Array, changed: Callable[[Array, Array], Any]) -> None:
        """Replaces the score x at each of the first `most` columns by `changed(x, its index)`."""
        tiles = self.tiles

        def is_listed(index: Array) -> Array:
            return (index < most) & (columns[jnp.minimum(index, columns.shape[0] - 1)] != END)

        def change_one(index: Array) -> Array:
            column = columns[index]
            step = jax.lax.div(jnp.maximum(column, 0), jnp.int32(tiles.size))
            start = jnp.minimum(step, self.steps - 1) * tiles.size
            x = tiles.load(self.scores, start)
            x = jnp.where(tiles.lanes() == column - start, changed(x, index), x)
            tiles.store(self.scores, start, x)
            return index + 1

        jax.lax.while_loop(is_listed, change_one, jnp.int32(0))

    def penalize(self, step: Array) -> None:
        tiles, floats = self.tiles, self.floats
        start = step * tiles.size

        def add_draft(tallies: Array, column: Array) -> Array:
            return jnp.where(tiles.lanes() == column - start, tallies + 1, tallies)

        tallies = self.fold_path(add_draft, tiles.load(self.inputs.tallies, start))
        counts = tallies.astype(jnp.int32).astype(jnp.float32)
        x = tiles.load(self.scores, start)
        damped = jnp.where(x > 0, x / floats.repetition_penalty, x * floats.repetition_penalty)
        x = jnp.where(tallies > 0, damped, x) - floats.frequency_penalty * counts
        tiles.store(self.scores, start, jnp.where(counts > 0, x - floats.presence_penalty, x))
