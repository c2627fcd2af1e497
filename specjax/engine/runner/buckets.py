"""The sizes that an engine's programs are compiled for."""

from collections.abc import Iterable

from specjax.ops.api import Platform


class Buckets:
    def __init__(self, smaller: Iterable[int], largest: int) -> None:
        self.sizes = (*smaller, largest)

    @classmethod
    def well_below(cls, sizes: tuple[int, ...], largest: int) -> "Buckets":
        """A size close to the largest would save too little to be worth a program."""
        return cls((size for size in sizes if size * 9 // 8 < largest), largest)

    def fit(self, size: int) -> int:
        return next((bucket for bucket in self.sizes if bucket >= size), self.sizes[-1])


class Sizes:
    """A context has room for its sequence, and for the `room` slots that a round needs."""

    def __init__(self, platform: Platform, sequences: int, max_length: int, room: int) -> None:
        most, self._room = max_length + room, room
        self.batches = Buckets.well_below(platform.batch_buckets, sequences)
        self.contexts = Buckets.well_below(platform.context_buckets, most)
        chunks = platform.chunk_buckets
        self._chunks, self._prompts = Buckets.well_below(chunks, min(chunks[-1], most)), None
        if platform.ahead_of_time:
            # A sequence that lost its pages is read again, so the longest prefill is always there.
            self.contexts, self._prompts = (
                Buckets((length + room for length in lengths if length < max_length), most)
                for lengths in (platform.context_buckets, platform.ahead_of_time.prompt_buckets)
            )

    def prefill(self, unread: int, slots: int) -> tuple[int, int]:
        """The rows and the context with which to read on."""
        if self._prompts is None:
            return self._chunks.fit(unread), self.contexts.fit(slots)
        context = self._prompts.fit(slots)
        return min(context - self._room, self._chunks.sizes[-1]), context

    @property
    def prefills(self) -> list[tuple[int, int]]:
        contexts, chunks = (self._prompts or self.contexts).sizes, self._chunks.sizes
        return list(dict.fromkeys(self.prefill(rows, each) for each in contexts for rows in chunks))
