"""The sizes that an engine's programs are compiled for."""

from collections.abc import Iterable

from specjax.decode.prefill import PrefillShape
from specjax.ops.api import Platform

# Beside a pass's chunks of prompts, padding a round up to this many sequences costs little, and
# saves programs.
_SMALLEST_MIXED_BATCH = 32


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
    """A context has room for its sequence, and for the `round_slots` that a round needs."""

    def __init__(
        self, platform: Platform, max_num_seqs: int, max_model_len: int, round_slots: int
    ) -> None:
        longest = max_model_len + round_slots
        self._round_slots = round_slots
        # With overlap, the host's lengths are one round old.
        self.slots_ahead = 2 * round_slots if platform.overlaps else round_slots
        self.mixes_prefill = platform.mixes_prefill and max_num_seqs > 1

        self.batches = Buckets.well_below(platform.batch_buckets, max_num_seqs)
        large = [size for size in self.batches.sizes[:-1] if size >= _SMALLEST_MIXED_BATCH]
        self.mixed_batches = Buckets(large, max_num_seqs)

        token_budget = min(platform.chunk_buckets[-1], longest)
        self._chunks = Buckets.well_below(platform.chunk_buckets, token_budget)
        chunks = min(platform.max_chunks, max_num_seqs)
        # Attention and the drafter get a rectangle of chunks, and XLA pays for all of its rows.
        rows = token_budget if platform.skips_padding or chunks == 1 else -(-token_budget // 2)
        self.packed_prefill = PrefillShape(chunks, rows, token_budget, returns_states=True)

        def contexts_for(lengths: tuple[int, ...]) -> Buckets:
            shorter = (length + round_slots for length in lengths if length < max_model_len)
            return Buckets(shorter, longest)

        self.contexts = Buckets.well_below(platform.context_buckets, longest)
        self._prompt_contexts = None
        if platform.ahead_of_time:
            self.contexts = contexts_for(platform.context_buckets)
            # The longest is always there, since a pre-empted request is prefilled with its answer.
            self._prompt_contexts = contexts_for(platform.ahead_of_time.prompt_buckets)

    @property
    def has_prompt_buckets(self) -> bool:
        return self._prompt_contexts is not None

    def slots_needed(self, length: int) -> int:
        """In the KV cache, for a sequence and the rounds that may be under way."""
        return min(length + self.slots_ahead, self.contexts.sizes[-1])

    def prefill(
        self, chunks: int, rows: int, length: int, needs_states: bool, is_mixed: bool
    ) -> tuple[PrefillShape, int]:
        """The shape and context for `chunks` of up to `rows` tokens from prompts of `length`."""
        slots = self.slots_needed(length)
        if self._prompt_contexts:
            context = self._prompt_contexts.fit(slots)
            return self._bucketed_prefill(context), context
        context = self.contexts.fit(slots)
        packed = self.packed_prefill
        if is_mixed:
            return next(shape for shape in self.mixed_prefills if rows <= shape.rows), context
        if chunks > 1 or needs_states:
            return packed, context
        return _single(self._chunks.fit(rows), returns_states=False), context

    @property
    def mixed_prefills(self) -> list[PrefillShape]:
        """The shapes that can share a pass with a round."""
        packed = self.packed_prefill
        if packed.rows == packed.tokens:
            return [packed]
        return [packed, _single(packed.tokens, returns_states=True)]

    @property
    def prefills(self) -> list[tuple[PrefillShape, int]]:
        """Every shape and context of a prefill in a pass of its own."""
        if self._prompt_contexts:
            return [(self._bucketed_prefill(each), each) for each in self._prompt_contexts.sizes]
        singles = [_single(rows, returns_states=False) for rows in self._chunks.sizes]
        shapes = [*singles, self.packed_prefill]
        return [(shape, context) for context in self.contexts.sizes for shape in shapes]

    def _bucketed_prefill(self, context: int) -> PrefillShape:
        rows = min(context - self._round_slots, self.packed_prefill.tokens)
        return _single(rows, returns_states=True)


def _single(rows: int, returns_states: bool) -> PrefillShape:
    return PrefillShape(1, rows, rows, returns_states)
