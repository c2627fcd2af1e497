"""Hands out cache pages and seats."""

from dataclasses import dataclass

from specjax.core.span import SPARE_PAGE
from specjax.engine.generation import Generation
from specjax.models.target import Capacity

SPARE_SEAT = 0


@dataclass(eq=False)
class Lease:
    """A running generation's share of the device."""

    generation: Generation
    seat: int
    pages: list[int]
    cached: int = 0  # tokens prefilled so far
    prefilled: bool = False
    unobserved: int = 0  # tokens that came while the drafter was suspended


class Allocator:
    """Freed pages are reused first, so the memory that is ever touched stays small."""

    def __init__(self, capacity: Capacity) -> None:
        self._page_size = capacity.page_size
        self.free_pages = list(range(capacity.pages - 1, SPARE_PAGE, -1))
        self.free_seats = list(range(capacity.seats - 1, SPARE_SEAT, -1))

    def lease(self, generation: Generation, slots: int) -> Lease | None:
        count = -(-slots // self._page_size)
        if not self.free_seats or count > len(self.free_pages):
            return None
        return Lease(
            generation, self.free_seats.pop(), [self.free_pages.pop() for _ in range(count)]
        )

    def release(self, lease: Lease) -> None:
        self.free_pages += reversed(lease.pages)
        self.free_seats.append(lease.seat)
