"""Decides how long a sequence may be and how large the KV cache is."""

import logging
from functools import partial

import jax

from specjax.core.arrays import size_in_bytes
from specjax.decode.state import Models, initial_caches
from specjax.models.target import Capacity
from specjax.ops.api import Platform
from specjax.utils.errors import NoRoomError, check_integer
from specjax.utils.system import free_memory

logger = logging.getLogger("specjax")

MAX_SEQUENCES = 4096
# The n-gram drafter packs a match's length and its place into one 32-bit number.
MAX_CONTEXT = 2**22
# The share of free memory that the cache takes by default; a host has other uses for the rest.
_HOST_SHARE = 0.5
_ACCELERATOR_SHARE = 0.8


@jax.enable_x64(False)
def cache_bytes_of(models: Models, capacity: Capacity) -> int:
    return size_in_bytes(jax.eval_shape(partial(initial_caches, models, capacity)))


def bytes_per_page(models: Models, page_size: int) -> int:
    one = cache_bytes_of(models, Capacity(1, page_size, 1))
    return cache_bytes_of(models, Capacity(2, page_size, 1)) - one


def _bytes_per_seat(models: Models, page_size: int) -> int:
    one = cache_bytes_of(models, Capacity(1, page_size, 1))
    return cache_bytes_of(models, Capacity(1, page_size, 2)) - one


@jax.enable_x64(False)
def drafter_has_pages(models: Models, page_size: int) -> bool:
    """Whether some of the drafter's state is indexed by page."""
    one, two = (
        size_in_bytes(jax.eval_shape(partial(models.drafter.init_state, capacity)))
        for capacity in (Capacity(1, page_size, 1), Capacity(2, page_size, 1))
    )
    return two > one


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def plan_cache(
    models: Models,
    platform: Platform,
    round_slots: int,
    max_model_len: int | None,
    max_num_seqs: int | None,
    cache_bytes: int | None,
) -> tuple[Capacity, int]:
    """A replica's capacity, and the longest sequence, which needs `round_slots` beyond itself.

    Limits that are None are left to the engine. State that a drafter holds for the whole engine,
    and not by page or by seat, is no part of the cache.
    """
    page_size = platform.page_size
    context = min(models.target.context_length, MAX_CONTEXT)
    if max_model_len is not None:
        check_integer("For this model, max_model_len", max_model_len, 2, context)
    if platform.ahead_of_time:
        context = min(context, platform.ahead_of_time.usual_length)

    free = min(platform.devices.hosts.gather(free_memory(platform.devices.local)))
    if cache_bytes is not None and cache_bytes > free:
        raise NoRoomError(
            f"cache_bytes asks for {_amount(cache_bytes)}, but only {_amount(free)} of "
            "memory is free. Lower it, or leave it unset."
        )
    share = _HOST_SHARE if platform.device.platform == "cpu" else _ACCELERATOR_SHARE
    budget = int(cache_bytes or free * share)
    page_bytes = bytes_per_page(models, page_size)
    seat_bytes = _bytes_per_seat(models, page_size)

    sequences = max_num_seqs or platform.default_max_num_seqs
    counted_seats = sequences
    if models.target.recurrent:
        # Its seats are large. By default they leave half of the room to the pages, and the spare
        # seat counts too.
        if max_num_seqs is None:
            sequences = min(sequences, max(budget // 2 // seat_bytes, 1))
        counted_seats = sequences + 1
    fixed_bytes = page_bytes + counted_seats * seat_bytes  # with the spare page
    pages = (budget - fixed_bytes) // page_bytes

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
    if length < context and not max_model_len:
        logger.warning(
            "The cache has room for sequences of %s tokens, not the model's %s, so an answer ends "
            "there. Set max_model_len to choose the limit yourself.",
            f"{length:,}",
            f"{models.target.context_length:,}",
        )
    pages = min(max(pages, pages_each), sequences * pages_each)

    token_bytes = 4 * sequences * length  # of the sequence table
    if token_bytes > max(free - budget, free // 10):
        raise NoRoomError(
            f"The token ids of {sequences:,} sequences of {length:,} tokens need "
            f"{_amount(token_bytes)} beside the cache. Lower max_num_seqs or max_model_len."
        )
    return Capacity(pages + 1, page_size, sequences + 1), length
