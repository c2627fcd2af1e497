"""Writes and moves slots of the KV cache, in place.

A copy from or to the cache cannot address one slot, since a sublane holds two rows of bfloat16. So
a step of the grid takes some tokens, fetches the aligned groups of slots that they lie in, changes
their rows, and stores the groups again. It starts all of its copies before it waits for any.

A slot is named by its index among all slots of the cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.sizes import power_of_two_within, round_up
from pallas_kernels.tpu import memory

NO_SLOT = -1
_GROUP = memory.PACKED_ROWS
_SUBLANES = 8
_GROUPS_BYTES = 4 << 20
_TOKENS_PER_CALL = 1 << 14  # whose slots take at most a quarter of the scalar memory
_IN_HBM = pl.BlockSpec(memory_space=pl.ANY)

Entries = Float[Array, "pages slots width"]


class _Places(NamedTuple):
    """Each token's slot, and the buffer that holds the slot's group during the token's step."""

    slots: Any
    buffers: Any  # the index in the step of the first token that lies in the same group


def takes(width: int, dtype: Any) -> bool:
    """Whether the kernels can address a cache with such slots."""
    return dtype in (jnp.bfloat16, jnp.float32) and width % memory.LANES == 0


def objection(width: int, dtype: Any) -> str | None:
    """Why they cannot serve such a cache on this chip, or None if they can."""
    return memory.objection(_vmem_bytes(_step_size(_TOKENS_PER_CALL, width, dtype), width, dtype))


@partial(jax.jit, static_argnames="interpret")
def write(
    entries: Entries,
    rows: Float[Array, "tokens width"],
    slots: Int[Array, "tokens"],
    interpret: Any = None,
) -> Entries:
    """Stores each row in its slot, unless that is `NO_SLOT`."""
    width = entries.shape[2]
    step = _step_size(len(slots), width, entries.dtype)
    # Only rows of 32 bits can be read one at a time.
    rows = jnp.pad(rows.astype(jnp.float32), ((0, -len(rows) % step), (0, 0)))
    for tokens in _calls(len(slots)):
        targets = _places(slots[tokens], step)
        entries = pl.pallas_call(
            _write_kernel,
            out_shape=jax.ShapeDtypeStruct(entries.shape, entries.dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(len(targets.slots) // step,),
                in_specs=[pl.BlockSpec((step, width), lambda number, _: (number, 0)), _IN_HBM],
                out_specs=_IN_HBM,
                scratch_shapes=[
                    pltpu.VMEM((step, _GROUP, width), entries.dtype),
                    pltpu.SemaphoreType.DMA(()),
                ],
            ),
            input_output_aliases={3: 0},
            compiler_params=_compiler_params(step, entries),
            interpret=interpret or False,
            name="cache_write",
        )(targets, rows[tokens], entries)
    return entries


@partial(jax.jit, static_argnames="interpret")
def move(
    entries: Entries,
    sources: Int[Array, "tokens"],
    targets: Int[Array, "tokens"],
    interpret: Any = None,
) -> Entries:
    """Copies each source slot to its target, unless that is `NO_SLOT`.

    No token's source may be the target of an earlier token.
    """
    width = entries.shape[2]
    step = _step_size(len(targets), width, entries.dtype)
    sources = jnp.where(targets == NO_SLOT, NO_SLOT, sources)
    for tokens in _calls(len(targets)):
        places = _places(sources[tokens], step), _places(targets[tokens], step)
        entries = pl.pallas_call(
            _move_kernel,
            out_shape=jax.ShapeDtypeStruct(entries.shape, entries.dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(len(places[0].slots) // step,),
                in_specs=[_IN_HBM],
                out_specs=_IN_HBM,
                scratch_shapes=[
                    pltpu.VMEM((step, _GROUP, width), entries.dtype),
                    pltpu.VMEM((step, _GROUP, width), entries.dtype),
                    pltpu.VMEM((_GROUP, width), jnp.float32),
                    pltpu.SemaphoreType.DMA(()),
                ],
            ),
            input_output_aliases={4: 0},
            compiler_params=_compiler_params(step, entries),
            interpret=interpret or False,
            name="cache_move",
        )(*places, entries)
    return entries


def _step_size(tokens: int, width: int, dtype: Any) -> int:
    """How many tokens a step takes. Each may lie in a group of its own."""
    fitting = _GROUPS_BYTES // memory.size_of((_GROUP, width), dtype)
    return min(power_of_two_within(fitting, _SUBLANES, 64), round_up(tokens, _SUBLANES))


def _vmem_bytes(step: int, width: int, dtype: Any) -> int:
    """Enough for either kernel."""
    groups = 2 * memory.size_of((step, _GROUP, width), dtype)
    rows = 2 * memory.size_of((step, width), jnp.float32)
    widened = 3 * memory.size_of((_GROUP, width), jnp.float32)
    return groups + rows + widened


def _compiler_params(step: int, entries: Entries) -> Any:
    # Two steps may change one group, so they must not run on two cores at once.
    return memory.compiler_params(_vmem_bytes(step, entries.shape[2], entries.dtype), "arbitrary")


def _calls(tokens: int) -> list[slice]:
    return [slice(start, start + _TOKENS_PER_CALL) for start in range(0, tokens, _TOKENS_PER_CALL)]


def _places(slots: Int[Array, "tokens"], step: int) -> _Places:
    """The result is the same for all layers, so XLA computes it once."""
    slots = jnp.pad(slots, (0, -len(slots) % step), constant_values=NO_SLOT)
    groups = (slots // _GROUP).reshape(-1, step)
    is_shared = groups[:, :, None] == groups[:, None]
    buffers = jnp.where(is_shared, jnp.arange(step, dtype=jnp.int32), step).min(axis=-1)
    return _Places(slots, buffers.ravel())


class _Groups:
    """The groups of slots in which the tokens of one step lie, and their copies in VMEM."""

    def __init__(self, places: _Places, entries: Any, buffers: Any, semaphore: Any) -> None:
        self.places = places
        self.entries = entries
        self.buffers = buffers
        self.semaphore = semaphore
        self.first_token = pl.program_id(0) * buffers.shape[0]

    def slot(self, index: Array) -> Array:
        return self.places.slots[self.first_token + index]

    def buffer(self, index: Array) -> Array:
        return self.places.buffers[self.first_token + index]

    def row(self, index: Array) -> Array:
        return jax.lax.rem(self.slot(index), _GROUP)

    def for_tokens(self, body: Callable[[Array], None]) -> None:
        """Calls `body` with the index in the step of each token that has a slot."""

        @pl.loop(0, self.buffers.shape[0])
        def visit(index: Array) -> None:
            pl.when(self.slot(index) != NO_SLOT)(partial(body, index))

    def copy(self, to_cache: bool, wait: bool) -> None:
        """Starts or awaits one copy for each group."""
        page_size = self.entries.shape[1]

        @self.for_tokens
        def copy_group(index: Array) -> None:
            @pl.when(self.buffer(index) == index)
            def copy_once() -> None:
                start = self.slot(index) - self.row(index)
                within = pl.ds(pl.multiple_of(jax.lax.rem(start, page_size), _GROUP), _GROUP)
                ends = (
                    self.entries.at[jax.lax.div(start, page_size), within],
                    self.buffers.at[index],
                )
                source, target = reversed(ends) if to_cache else ends
                copy = pltpu.make_async_copy(source, target, self.semaphore)
                if wait:
                    copy.wait()
                else:
                    copy.start()

    def widened(self, index: Array) -> Float[Array, "group width"]:
        return self.buffers[self.buffer(index)].astype(jnp.float32)

    def replace_row(self, index: Array, row: Float[Array, "1 width"]) -> None:
        group = self.widened(index)
        is_replaced = jax.lax.broadcasted_iota(jnp.int32, group.shape, 0) == self.row(index)
        group = jnp.where(is_replaced, row, group)
        self.buffers[self.buffer(index)] = group.astype(self.buffers.dtype)


def _write_kernel(
    places: _Places, rows: Any, _aliased: Any, entries: Any, buffers: Any, semaphore: Any
) -> None:
    targets = _Groups(places, entries, buffers, semaphore)
    for wait in (False, True):
        targets.copy(to_cache=False, wait=wait)

    @targets.for_tokens
    def write_row(index: Array) -> None:
        targets.replace_row(index, rows[pl.ds(index, 1), :])

    for wait in (False, True):
        targets.copy(to_cache=True, wait=wait)


def _move_kernel(
    source_places: _Places,
    target_places: _Places,
    _aliased: Any,
    entries: Any,
    source_buffers: Any,
    target_buffers: Any,
    widened: Any,
    semaphore: Any,
) -> None:
    sources = _Groups(source_places, entries, source_buffers, semaphore)
    targets = _Groups(target_places, entries, target_buffers, semaphore)
    for wait in (False, True):
        sources.copy(to_cache=False, wait=wait)
        targets.copy(to_cache=False, wait=wait)

    @targets.for_tokens
    def move_row(index: Array) -> None:
        widened[...] = sources.widened(index)
        targets.replace_row(index, widened[pl.ds(sources.row(index), 1), :])

    for wait in (False, True):
        targets.copy(to_cache=True, wait=wait)
