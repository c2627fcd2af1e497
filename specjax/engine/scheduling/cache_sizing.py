"""Decides how long a sequence may be and how large the cache is."""

import logging
from dataclasses import dataclass
from functools import partial

import jax

from specjax.core.arrays import size_in_bytes
from specjax.decode.round import Models, initial_state
from specjax.models.target import Capacity
from specjax.ops.api import Platform
from specjax.utils.errors import NoRoomError, check_integer, check_number
from specjax.utils.system import free_memory

logger = logging.getLogger("specjax")

MAX_SEQUENCES = 4096
# Lookup packs a match's length and its place into one 32-bit number.
MAX_CONTEXT = 2**22
# The share of free memory that the cache takes by default; a host has other uses for the rest.
_HOST_SHARE, _ACCELERATOR_SHARE = 0.5, 0.8


@dataclass(frozen=True)
class Limits:
    """What the user asked for; None leaves it to the engine."""

    max_model_len: int | None
    max_num_seqs: int | None
    cache_bytes: int | None

    def __post_init__(self) -> None:
        if self.max_model_len is not None:
            check_integer("max_model_len", self.max_model_len, 2, MAX_CONTEXT)
        if self.max_num_seqs is not None:
            check_integer("max_num_seqs", self.max_num_seqs, 1, MAX_SEQUENCES)
        if self.cache_bytes is not None:
            check_number("cache_bytes", self.cache_bytes, 1, 1e18)


@jax.enable_x64(False)
def state_bytes(models: Models, capacity: Capacity) -> int:
    return size_in_bytes(jax.eval_shape(partial(initial_state, models, capacity)))


def bytes_per_page(models: Models, page_size: int) -> int:
    one, two = (state_bytes(models, Capacity(pages, page_size, 1)) for pages in (1, 2))
    return two - one


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def plan_cache(
    models: Models, platform: Platform, limits: Limits, nodes: int
) -> tuple[Capacity, int]:
    """A replica's capacity, and the longest sequence, which needs `nodes` slots beyond itself."""
    context, page_size = min(models.target.context_length, MAX_CONTEXT), platform.page_size
    if limits.max_model_len is not None:
        check_integer("For this model, max_model_len", limits.max_model_len, 2, context)
    if platform.ahead_of_time:
        context = min(context, platform.ahead_of_time.usual_length)

    free = min(platform.devices.hosts.gather(free_memory(platform.devices.local)))
    if limits.cache_bytes is not None and limits.cache_bytes > free:
        raise NoRoomError(
            f"cache_bytes asks for {_amount(limits.cache_bytes)}, but only {_amount(free)} of "
            "memory is free. Lower it, or leave it unset."
        )
    share = _HOST_SHARE if platform.device.platform == "cpu" else _ACCELERATOR_SHARE
    budget = int(limits.cache_bytes or free * share)
    page_bytes = bytes_per_page(models, page_size)
    # What a drafter holds for the whole engine is no part of the cache.
    one, two = (state_bytes(models, Capacity(1, page_size, seats)) for seats in (1, 2))
    # A recurrent model's seats are large, and by default leave half of the room to the pages.
    fitting = max(budget // 2 // max(two - one, 1), 1) if models.target.recurrent else MAX_SEQUENCES
    sequences = int(limits.max_num_seqs or min(platform.default_max_num_seqs, fitting))
    spare = page_bytes + (sequences + models.target.recurrent) * (two - one)
    pages = (budget - spare) // page_bytes

    length = int(limits.max_model_len or max(min(context, pages * page_size - nodes), 2))
    pages_each = -(-(length + nodes) // page_size)
    needed = spare + pages_each * page_bytes
    if pages < pages_each and (limits.cache_bytes or needed > free):
        advice = "Lower max_model_len, or give" if limits.max_model_len else "Give"
        raise NoRoomError(
            f"The cache for one sequence of {length} tokens needs {_amount(needed)}, but there is "
            f"room for only {_amount(limits.cache_bytes or free)}. {advice} the cache more memory "
            "(cache_bytes)."
        )
    if length < context and not limits.max_model_len:
        logger.warning(
            "The cache has room for sequences of %s tokens, not the model's %s, so an answer ends "
            "there. Set max_model_len to choose the limit yourself.",
            f"{length:,}",
            f"{models.target.context_length:,}",
        )
    pages = min(max(pages, pages_each), sequences * pages_each)
    return Capacity(pages + 1, page_size, sequences + 1), length
