"""The order in which attention takes a sequence's pages."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.hopper.layouts import split

PAGE_SIZE = 64


class Pages(NamedTuple):
    """The pages from `first` to before `stop`, taken lane by lane."""

    first: Array
    stop: Array
    lanes: int

    @property
    def used_lanes(self) -> Array:
        return jnp.clip(self.stop - self.first, 0, self.lanes)

    def start_of(self, lane: Any) -> Array:
        """The lane's first page, which is not before `stop` if it has none."""
        _, first_lane = split(self.first, self.lanes)
        return self.first + split(lane + self.lanes - first_lane, self.lanes)[1]

    def count_in(self, lane: Array) -> Array:
        remaining = jnp.maximum(self.stop - self.start_of(lane), 0)
        return split(remaining + self.lanes - 1, self.lanes)[0]

    def used_lane(self, index: Any) -> Array:
        """The lanes that have pages, in rising order."""
        _, first_lane = split(self.first, self.lanes)
        wrapped = jnp.maximum(first_lane + self.used_lanes - self.lanes, 0)
        return jnp.where(index < wrapped, index, first_lane + index - wrapped)

    def after(self, page: Array) -> Array:
        """The page that is taken after `page`. After the last, it is `stop`."""
        _, lane = split(page, self.lanes)
        _, first_lane = split(self.first, self.lanes)
        in_next_lane = self.start_of(lane + 1)
        has_next_lane = (lane + 1 < self.lanes) & (in_next_lane < self.stop)
        otherwise = jnp.where(lane < first_lane, self.first, self.stop)
        next_start = jnp.where(has_next_lane, in_next_lane, otherwise)
        return jnp.where(page + self.lanes < self.stop, page + self.lanes, next_start)
