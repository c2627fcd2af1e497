"""Commits the accepted path of a tree, in the KV caches of all layers at once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int, Shaped

from pallas_kernels.hopper import layouts


@partial(jax.jit, static_argnames="interpret")
def compact(
    arrays: list[Shaped[Array, "pages slots _"]],
    page_table: Int[Array, "batch pages"],
    prefix_lengths: Int[Array, "batch"],
    path: Int[Array, "batch path"],
    interpret: Any = None,
) -> list[Array]:
    """In each array, moves the nodes of `path` to the slots that follow the prefix."""
    refs = [jax.new_ref(array) for array in arrays]
    grid = {"sequence": len(path), "array": len(arrays)}
    kernel = layouts.kernel(_compact, "compact_kv", grid, interpret=interpret)
    kernel(refs, page_table, prefix_lengths, path)
    return [jax.freeze(ref) for ref in refs]


def _compact(arrays: list[Any], page_table: Any, prefix_lengths: Any, path: Any) -> None:
    sequence = jax.lax.axis_index("sequence")
    page_size = jnp.int32(arrays[0].shape[1])

    def locate(node: Array) -> tuple[Array, Array]:
        place = prefix_lengths[sequence] + node
        return page_table[sequence, jax.lax.div(place, page_size)], jax.lax.rem(place, page_size)

    # A node only moves towards the root, so going in order overwrites none that is still needed.
    @pl.loop(1, path.shape[1])
    def _(depth: Array) -> None:
        node = path[sequence, depth]

        @pl.when(node > depth)
        def _() -> None:
            source = locate(node)
            destination = locate(depth)
            moves = [partial(_move, array, source, destination) for array in arrays]
            jax.lax.switch(jax.lax.axis_index("array"), moves)


def _move(array: Any, source: tuple[Array, Array], destination: tuple[Array, Array]) -> None:
    width = array.shape[2]
    whole = width - width % layouts.THREADS  # a vector gives every thread the same share
    if whole:
        array[(*destination, slice(whole))] = array[(*source, slice(whole))]
    if whole == width:
        return

    @pl.loop(whole, width)
    def _(column: Array) -> None:
        array[(*destination, column)] = array[(*source, column)]
