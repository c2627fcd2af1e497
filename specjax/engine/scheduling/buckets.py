"""The sizes that an engine's programs are compiled for."""

from collections.abc import Iterable

from specjax.decode.prefill import PrefillShape
from specjax.ops.api import Platform

# Beside a pass's chunks of prompts, padding a round up to this many sequences costs little, and
# saves programs.
_SMALLEST_MIXED_BATCH = 32
# With fewer seats, fewer prompts begin in a step. So the token budget, and with it the scratch
# memory, has room for one full chunk for this many seats.
_SEATS_PER_CHUNK = 64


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
        """In a pipeline, the `max_num_seqs` are shared out among a batch for each stage."""
        longest = max_model_len + round_slots
        self.num_stages = len(platform.stages)
        largest_batch = -(-max_num_seqs // self.num_stages)
        self._platform = platform
        self._round_slots = round_slots
        # With overlap, the host's lengths are one round old.
        self.slots_ahead = 2 * round_slots if platform.overlaps else round_slots
        self.spreads_prefill = self.num_stages > 1 and platform.prefill_pays_by_token
        self.mixes_prefill = platform.mixes_prefill and max_num_seqs > 1

        self.batches = Buckets.well_below(platform.batch_buckets, largest_batch)
        longest_chunk = min(platform.chunk_buckets[-1], longest)
        self._chunks = Buckets.well_below(platform.chunk_buckets, longest_chunk)
        self.packed_prefill = _packed(platform, largest_batch, longest_chunk)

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

    def contexts_of(self, batch: int) -> Buckets:
        """Those that a batch of this bucket is compiled for."""
        longest = self.contexts.sizes[-1]
        if batch * longest <= self._platform.free_context_tokens:
            return Buckets((), longest)
        return self.contexts

    def mixed_batches(self, nodes: int) -> Buckets:
        """The batch buckets of a round with trees of `nodes`, in a pass that it shares."""
        *smaller, largest = self.batches.sizes
        smallest = _SMALLEST_MIXED_BATCH
        if rows := self._platform.mixed_round_rows:
            smallest = max((size for size in self.batches.sizes if size * nodes <= rows), default=1)
        return Buckets((size for size in smaller if size >= smallest), largest)

    def lone_chunk(self, is_mixed: bool) -> int:
        """How many tokens a chunk may have if it is the only one in its pass."""
        return self.mixed_prefills[-1].rows if is_mixed else self._chunks.sizes[-1]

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
        if is_mixed:
            shape = next(shape for shape in self.mixed_prefills if rows <= shape.rows)
            return shape, self.contexts.fit(slots)
        context = self.contexts_of(1).fit(slots)
        if chunks > 1 or needs_states:
            return self.packed_prefill, context
        return _single(self._chunks.fit(rows), returns_states=False), context

    @property
    def mixed_prefills(self) -> list[PrefillShape]:
        """The shapes that can share a pass with a round."""
        packed = self.packed_prefill
        if packed.rows == packed.tokens or self._platform.max_shared_chunk:
            return [packed]
        return [packed, _single(packed.tokens, returns_states=True)]

    @property
    def prefills(self) -> list[tuple[PrefillShape, int]]:
        """Every shape and context of a prefill in a pass of its own."""
        if self._prompt_contexts:
            return [(self._bucketed_prefill(each), each) for each in self._prompt_contexts.sizes]
        singles = [_single(rows, returns_states=False) for rows in self._chunks.sizes]
        shapes = [*singles, self.packed_prefill]
        return [(shape, context) for context in self.contexts_of(1).sizes for shape in shapes]

    def _bucketed_prefill(self, context: int) -> PrefillShape:
        rows = min(context - self._round_slots, self.packed_prefill.tokens)
        return _single(rows, returns_states=True)


def _packed(platform: Platform, max_num_seqs: int, longest_chunk: int) -> PrefillShape:
    """Attention and the drafter get a rectangle of chunks, and XLA pays for all of its rows."""
    chunks = min(platform.max_chunks, max_num_seqs)
    tokens = longest_chunk
    if platform.max_shared_chunk:
        rows = min(platform.max_shared_chunk, longest_chunk)
        for_seats = -(-max_num_seqs // _SEATS_PER_CHUNK) * platform.max_shared_chunk
        tokens = min(platform.chunk_buckets[-1], for_seats, chunks * rows)
    elif platform.skips_padding or chunks == 1:
        rows = tokens
    else:
        rows = -(-tokens // 2)
    return PrefillShape(chunks, rows, tokens, returns_states=True)


def _single(rows: int, returns_states: bool) -> PrefillShape:
    return PrefillShape(1, rows, rows, returns_states)
