"""Decides how long a sequence may be and how large the KV cache is."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax

from specjax.core.arrays import size_in_bytes
from specjax.decode.state import Models, initial_caches
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.scheduling.scratch import estimate_scratch
from specjax.models.target import Capacity
from specjax.ops.api import Platform
from specjax.ops.platforms.gpu_memory import unseen_by_scheduler
from specjax.ops.platforms.memory import free_memory
from specjax.utils.errors import NoRoomError, check_integer

logger = logging.getLogger("specjax")

MAX_SEQUENCES = 4096
# The n-gram drafter packs a match's length and its place into one 32-bit number.
MAX_CONTEXT = 2**22
# The share of free memory that the cache takes by default. A host has other uses for the rest, and
# so has XLA's attention.
_HOST_SHARE = 0.5
_XLA_ATTENTION_SHARE = 0.8
# With attention kernels, this share is left beyond the programs' needs, for fragmentation.
_SPARE_SHARE = 0.02
# The default number of sequences is halved while the reserve exceeds this share of free memory,
# down to `_FEW_SEQUENCES`. Below that, the reserve hardly shrinks.
_MOST_RESERVED = 1 / 3
_FEW_SEQUENCES = 32
# The cache gives up at most this share of its room to stay within what XLA's scheduler expects.
_MOST_GIVEN_UP = 0.2
# By default the cache holds no more than this many tokens for each sequence, or `_FEW_SEQUENCES` of
# full length if that is more.
_USUAL_TOKENS = 1024
# Programs are compiled for one size of cache, and free memory varies from start to start. So the
# default size keeps only these leading bits, which gives up at most an eighth on a host, or 2%.
_HOST_BITS = 4
_ACCELERATOR_BITS = 7


@jax.enable_x64(False)
def cache_bytes_of(models: Models, capacity: Capacity) -> int:
    return size_in_bytes(jax.eval_shape(partial(initial_caches, models, capacity)))


def bytes_per_page(models: Models, page_size: int) -> int:
    one = cache_bytes_of(models, Capacity(1, page_size, 1))
    return cache_bytes_of(models, Capacity(2, page_size, 1)) - one


class CacheCosts(NamedTuple):
    """All that sizing learns by tracing, so that a warm start can recall it instead."""

    smallest_bytes: int  # of a cache with one page and one seat
    page_bytes: int
    seat_bytes: int
    drafter_has_pages: bool  # whether some of the drafter's state is indexed by page
    int8_page_sizes: frozenset[int]  # of the arrays of an int8 cache


@jax.enable_x64(False)
def trace_cache_costs(models: Models, page_size: int) -> CacheCosts:
    arrays = jax.eval_shape(partial(initial_caches, models, Capacity(1, page_size, 1)))
    smallest = size_in_bytes(arrays)
    one, two = (
        size_in_bytes(jax.eval_shape(partial(models.drafter.init_state, capacity)))
        for capacity in (Capacity(1, page_size, 1), Capacity(2, page_size, 1))
    )
    return CacheCosts(
        smallest_bytes=smallest,
        page_bytes=cache_bytes_of(models, Capacity(2, page_size, 1)) - smallest,
        seat_bytes=cache_bytes_of(models, Capacity(1, page_size, 2)) - smallest,
        drafter_has_pages=two > one,
        int8_page_sizes=frozenset(x.size for x in jax.tree.leaves(arrays) if x.dtype == "int8"),
    )


def _rounded_down(size: int, bits: int) -> int:
    """Keeps the leading `bits`."""
    dropped = max(size.bit_length() - bits, 0)
    return size >> dropped << dropped


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def _default_budget(
    models: Models,
    costs: CacheCosts,
    platform: Platform,
    shapes: DraftShapes,
    length: int,
    max_num_seqs: int | None,
    free: int,
) -> tuple[int, int]:
    """The cache's bytes if `cache_bytes` is unset, and the number of sequences."""
    sequences = max_num_seqs or platform.default_max_num_seqs * len(platform.stages)
    if platform.gathers_context:
        share = _HOST_SHARE if platform.device.platform == "cpu" else _XLA_ATTENTION_SHARE
        return int(free * share), sequences

    # The smallest cache includes what the drafter holds for the whole engine.
    fixed_bytes = costs.smallest_bytes + _SPARE_SHARE * free

    def held(sequences: int) -> float:
        return fixed_bytes + 4 * sequences * length  # with the sequence table's token ids

    def reserve(sequences: int) -> float:
        sizes = Sizes(platform, sequences, length, shapes.slots)
        return held(sequences) + estimate_scratch(models, shapes, sizes)

    if max_num_seqs is None:
        while sequences > _FEW_SEQUENCES and reserve(sequences) > _MOST_RESERVED * free:
            sequences //= 2
    # On a device that the weights nearly fill, the cache still gets a share. Most requests need far
    # less than the reserve, which is for log-probabilities in the largest batch.
    budget = max(free - reserve(sequences), _MOST_RESERVED * free)
    expected = free - held(sequences) - unseen_by_scheduler(platform.device)
    if expected > (1 - _MOST_GIVEN_UP) * budget:
        budget = min(budget, expected)
    return int(budget), sequences


class CacheLimits(NamedTuple):
    """The engine's options. Those that are None are left to the engine."""

    max_model_len: int | None
    max_num_seqs: int | None
    cache_bytes: int | None


def plan_cache(
    stages: Sequence[tuple[Models, CacheCosts]],
    platform: Platform,
    shapes: DraftShapes,
    limits: CacheLimits,
) -> tuple[Capacity, int]:
    """A replica's capacity, and the longest sequence, which needs a round's slots beyond itself.

    All stages and hosts share one page table, so the one with the least room decides.
    """
    target = stages[-1][0].target
    context = min(target.context_length, MAX_CONTEXT)
    if limits.max_model_len is not None:
        check_integer("For this model, max_model_len", limits.max_model_len, 2, context)
    if platform.ahead_of_time:
        context = min(context, platform.ahead_of_time.usual_length)

    hosts = platform.devices.hosts
    with hosts.all_or_none():
        own_plans = [
            _plan_stage(models, costs, platform, shapes, limits, context, free_memory(stage))
            for index, (models, costs) in enumerate(stages)
            if not (stage := platform.on_stage(index)).devices.is_remote
        ]
    plans = itertools.chain.from_iterable(hosts.gather(own_plans))
    pages, sequences, length = map(min, zip(*plans, strict=True))
    if length < context and not limits.max_model_len:
        logger.warning(
            "The cache has room for sequences of %s tokens, not the model's %s, so an answer ends "
            "there. Set max_model_len to choose the limit yourself.",
            f"{length:,}",
            f"{target.context_length:,}",
        )
    return Capacity(pages + 1, platform.page_size, sequences + 1), length


def _plan_stage(
    models: Models,
    costs: CacheCosts,
    platform: Platform,
    shapes: DraftShapes,
    limits: CacheLimits,
    context: int,
    free: int,
) -> tuple[int, int, int]:
    """The pages, the sequences and the length for which a device has room.

    State that a drafter holds for the whole engine, and not by page or by seat, is no part of the
    cache.
    """
    max_model_len, max_num_seqs, cache_bytes = limits
    page_size = platform.page_size
    round_slots = shapes.slots
    if cache_bytes is not None and cache_bytes > free:
        raise NoRoomError(
            f"cache_bytes asks for {_amount(cache_bytes)}, but only {_amount(free)} of "
            "memory is free. Lower it, or leave it unset."
        )
    default_budget, sequences = _default_budget(
        models, costs, platform, shapes, max_model_len or context, max_num_seqs, free
    )
    bits = _HOST_BITS if platform.device.platform == "cpu" else _ACCELERATOR_BITS
    budget = int(cache_bytes or _rounded_down(default_budget, bits))
    page_bytes = max(costs.page_bytes, 1)  # a model whose layers are all recurrent has no pages
    seat_bytes = costs.seat_bytes

    counted_seats = sequences
    if models.target.recurrent and seat_bytes:
        # Its seats are large. By default they leave half of the room to the pages, and the spare
        # seat counts too.
        if max_num_seqs is None:
            sequences = min(sequences, max(budget // 2 // seat_bytes, 1))
        counted_seats = sequences + 1
    fixed_bytes = page_bytes + counted_seats * seat_bytes  # with the spare page

    def usable(pages: int) -> int:
        return platform.kernels.usable_pages(pages + 1, costs.int8_page_sizes) - 1

    pages = usable((budget - fixed_bytes) // page_bytes)

    length = max_model_len or max(min(context, pages * page_size - round_slots), 2)
    pages_each = -(-(length + round_slots) // page_size)
    needed = fixed_bytes + pages_each * page_bytes
    if pages < pages_each and (cache_bytes or needed > free):
        advice = "Lower max_model_len, or give" if max_model_len else "Give"
        raise NoRoomError(
            f"The cache for one sequence of {length} tokens needs {_amount(needed)}, but there is "
            f"room for only {_amount(cache_bytes or free)}. {advice} the cache more memory "
            "(cache_bytes)."
        )
    pages = min(max(pages, pages_each), sequences * pages_each)
    if max_num_seqs is None and cache_bytes is None:
        usual_pages = sequences * _USUAL_TOKENS // page_size
        pages = min(pages, max(usual_pages, _FEW_SEQUENCES * pages_each))
    pages = max(usable(pages), pages_each)

    token_bytes = 4 * sequences * length  # of the sequence table
    if token_bytes > max(free - budget, free // 10):
        raise NoRoomError(
            f"The token ids of {sequences:,} sequences of {length:,} tokens need "
            f"{_amount(token_bytes)} beside the cache. Lower max_num_seqs or max_model_len."
        )
    return pages, sequences, length
