"""The work on one row of logits, as passes over its tiles. It skips what its options do not need.

Every sum runs in an order that only the row's width decides, so no row affects another's bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.sampling.adjust import Adjustments
from pallas_kernels.sampling.cuts import Split, smallest_gap
from pallas_kernels.sampling.problem import END, MASKED, Floats, Header, Job, Task, Tiles

Value = TypeVar("Value")
Weigh = Callable[[Array], Array | float]

# Gumbel noise from 31 bits lies between -2.9 and 22.2, so it cannot make up a larger gap than this.
_NOISE_RANGE = 26.0


def run(tiles: Tiles, job: Job, width: int, inputs: Any, outputs: Any) -> None:
    """`inputs` and `outputs` are references to one row, whose logits have `width` columns."""
    row = _Row(tiles, job, width, inputs, outputs)
    row.clear_picks()
    is_live = row.header.node >= 0
    pl.when(is_live)(row.process)
    if job.task is Task.SCORE:
        pl.when(~is_live)(row.clear_scores)


class _Row:
    def __init__(self, tiles: Tiles, job: Job, width: int, inputs: Any, outputs: Any) -> None:
        self.tiles = tiles
        self.job = job
        self.width = width
        self.steps = pl.cdiv(width, tiles.size)
        self.inputs = inputs
        self.outputs = outputs
        self.header = Header(*(inputs.records[i] for i in range(len(Header._fields))))
        self.floats = Floats(*(inputs.options.floats[i] for i in range(len(Floats._fields))))
        self.is_sampled = self.floats.temperature > 0
        self.divisor = jnp.where(self.is_sampled, self.floats.temperature, 1.0)

    def fold(self, visit: Callable[[Value, Array, Array], Value], value: Value) -> Value:
        """Calls `visit(value, first column, tile)` for each tile of the scores."""

        def visit_step(step: Array, value: Value) -> Value:
            start = step * self.tiles.size
            return visit(value, start, self.tiles.load(self.outputs.scores, start))

        return jax.lax.fori_loop(0, self.steps, visit_step, value)

    def clear_picks(self) -> None:
        @pl.loop(0, self.job.picks)
        def _(rank: Array) -> None:
            self.outputs.columns[rank] = jnp.int32(END)

    def clear_scores(self) -> None:
        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            self.tiles.store(self.outputs.scores, step * self.tiles.size, self.tiles.full(0))

    def process(self) -> None:
        peaks, is_finite = self.copy_logits()
        if self.job.task is Task.PICK:
            self.pick(lambda x: x)
            return
        pl.when(is_finite)(partial(self.process_finite, peaks))
        if self.job.task is Task.SCORE:
            pl.when(~is_finite)(self.clear_scores)

    def copy_logits(self) -> tuple[Array, Array]:
        """Copies the logits to the scores. Returns each lane's peak, and whether all are finite."""
        tiles = self.tiles
        scores = self.outputs.scores
        if self.width % tiles.size:
            tiles.store(scores, (self.steps - 1) * tiles.size, tiles.full(-jnp.inf))

        def copy(step: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            peaks, faults = found
            # The last tile is moved back into the row. No token may count towards two peaks.
            start = jnp.minimum(step * tiles.size, self.width - tiles.size)
            x = tiles.load(self.inputs.logits, start)
            tiles.store(scores, start, x)
            is_new = tiles.lanes() >= step * tiles.size - start
            peaks = jnp.where(is_new, jnp.maximum(peaks, x), peaks)
            return peaks, jnp.where(jnp.abs(x) < jnp.inf, faults, 1.0)

        nothing = tiles.full(-jnp.inf), tiles.full(0)
        peaks, faults = jax.lax.fori_loop(0, self.steps, copy, nothing)
        return peaks, faults.max() == 0

    def process_finite(self, peaks: Array) -> None:
        scores = self.outputs.scores
        adjustments = Adjustments(
            self.tiles, self.inputs, scores, self.header.node, self.floats, self.steps
        )

        def adjusted_peaks() -> Array:
            adjustments.apply()
            return self.fold(lambda peaks, _, x: jnp.maximum(peaks, x), self.tiles.full(-jnp.inf))

        peaks = jax.lax.cond(adjustments.are_needed(), adjusted_peaks, lambda: peaks)
        filters = _Filters(self, peaks, adjustments.integers.top_k)
        if self.job.task is Task.SAMPLE:
            self.outputs.columns[0] = self.sample(filters)
            return
        score = partial(filters.score, filters.cut())
        if self.job.task is Task.DRAFT:
            self.pick(score)
        else:
            self.fold(lambda _, start, x: self.tiles.store(scores, start, score(x)), None)

    def with_noise(self, scores: Array, start: Array) -> Array:
        def add_noise() -> Array:
            if self.inputs.tokens is None:
                tokens = self.tiles.lanes() + start
            else:
                tokens = self.tiles.load(self.inputs.tokens, start)
            return scores + self.job.noise(self.header.low_key, self.header.high_key, tokens)

        # The noise costs more than all the rest, and would not change a masked score.
        return jax.lax.cond(self.is_sampled & (scores.max() > MASKED), add_noise, lambda: scores)

    def first_lane(self, flags: Array) -> Array:
        return jnp.where(flags, self.tiles.lanes(), self.tiles.size - 1).min()

    def sample(self, filters: "_Filters") -> Array:
        """The best noisy token that passes the filters.

        Top-p's cut is not searched for. If the best token fails it, all that pass have smaller
        gaps, so the best of those is tried next. That takes 1 - ln(top_p) tries on average.
        """
        cut = filters.cut_by_top_k()
        wanted = filters.wanted_mass(cut)
        cut = filters.bound_by_top_p(cut, wanted)
        cut = jnp.minimum(cut, _NOISE_RANGE * self.floats.temperature)

        def try_best(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            _, _, cut = search
            column, gap = self.best_within(filters, cut)

            is_tested = filters.has_top_p & (gap > 0)
            test = partial(filters.split_row, filters.mass, gap)
            better = jax.lax.cond(is_tested, test, lambda: Split(gap, gap, gap))  # which is unused
            fails = is_tested & (better.weight >= wanted)
            return fails.astype(jnp.int32), column, better.inner

        start = jnp.int32(1), jnp.int32(0), cut
        return jax.lax.while_loop(lambda search: search[0] > 0, try_best, start)[1]

    def best_within(self, filters: "_Filters", cut: Array) -> tuple[Array, Array]:
        """The column and the gap of the first of the best noisy tokens within `cut`."""
        Best = tuple[Array, Array, Array]

        def visit(best: Best, start: Array, x: Array) -> Best:
            gaps = filters.peak - x

            def search_tile() -> Best:
                scores = jnp.where(gaps <= cut, (x - filters.peak) / self.divisor, MASKED)
                noisy = self.with_noise(scores, start)
                top = noisy.max()
                lane = self.first_lane(noisy == top)
                gap = jnp.where(self.tiles.lanes() == lane, gaps, 0.0).max()
                found = top, start + lane, gap
                return jax.tree.map(partial(jnp.where, top > best[0]), found, best)

            return jax.lax.cond(gaps.min() <= cut, search_tile, lambda: best)

        _, column, gap = self.fold(visit, (jnp.float32(MASKED), jnp.int32(0), jnp.float32(0)))
        return column, gap

    def pick(self, score: Callable[[Array], Array]) -> None:
        """Takes the best noisy scores in turn. Each tile's peak says where the next one lies."""
        tiles, outputs = self.tiles, self.outputs

        def store(peaks: Array, start: Array, x: Array) -> Array:
            tiles.store(outputs.scores, start, x)
            return jnp.where(tiles.lanes() * tiles.size == start, x.max(), peaks)

        def add_noise(peaks: Array, start: Array, x: Array) -> Array:
            return store(peaks, start, self.with_noise(score(x), start))

        peaks = self.fold(add_noise, tiles.full(-jnp.inf))
        peak = peaks.max()
        weights = self.fold(lambda weights, _, x: weights + jnp.exp(x - peak), tiles.full(0))
        outputs.totals[0] = weights.sum()

        def take_best(rank: Array, peaks: Array) -> Array:
            top = peaks.max()
            start = jnp.minimum(self.first_lane(peaks == top), self.steps - 1) * tiles.size
            x = tiles.load(outputs.scores, start)
            lane = self.first_lane(x == top)
            outputs.columns[rank] = start + lane
            outputs.log_weights[rank] = top - peak
            return store(peaks, start, jnp.where(tiles.lanes() == lane, -jnp.inf, x))

        jax.lax.fori_loop(0, self.job.picks, take_best, peaks)


class _Filters:
    """Temperature, min-p, top-k and top-p.

    The lanes' peaks are some of the row's tokens, and nearly always include its best few. So a cut
    that is found among them, without a pass, is a bound on the true one, and most often equals it.
    """

    def __init__(self, row: _Row, peaks: Array, top_k: Array) -> None:
        self.row = row
        self.peak = peaks.max()
        self.lane_gaps = self.peak - peaks
        self.top_k = top_k
        self.has_top_k = row.is_sampled & (top_k > 0)
        self.has_top_p = row.is_sampled & (row.floats.top_p < 1)

    def mass(self, gaps: Array) -> Array:
        return jnp.exp(-gaps / self.row.divisor)

    def split_lanes(self, weigh: Weigh, at: Array) -> Split:
        return Split.by_lane(self.lane_gaps, weigh(self.lane_gaps), at).across_lanes()

    def split_row(self, weigh: Weigh, at: Array) -> Split:
        def visit(split: Split, _: Array, x: Array) -> Split:
            gaps = self.peak - x
            return split.merge(Split.by_lane(gaps, weigh(gaps), at))

        full = self.row.tiles.full
        return self.row.fold(visit, Split(full(0), full(0), full(jnp.inf))).across_lanes()

    def search(self, applies: Array, weigh: Weigh, wanted: Array, cut: Array, exact: bool) -> Array:
        def tighter_cut() -> Array:
            bound = smallest_gap(partial(self.split_lanes, weigh), wanted, cut)
            if not exact:
                return bound
            return smallest_gap(partial(self.split_row, weigh), wanted, bound, close_steps=3)

        return jax.lax.cond(applies, tighter_cut, lambda: cut)

    def cut_by_top_k(self) -> Array:
        """The cut of min-p and top-k."""
        wanted = self.top_k.astype(jnp.float32)
        exact = self.row.job.task is not Task.DRAFT
        return self.search(self.has_top_k, lambda _: 1.0, wanted, self.row.floats.min_p_gap, exact)

    def wanted_mass(self, cut: Array) -> Array:
        """Top-p's share of the mass within `cut`. Without top-p, it is meaningless."""

        def add(masses: Array, _: Array, x: Array) -> Array:
            gaps = self.peak - x
            return masses + jnp.where(gaps <= cut, self.mass(gaps), 0.0)

        def share() -> Array:
            return self.row.floats.top_p * self.row.fold(add, self.row.tiles.full(0)).sum()

        return jax.lax.cond(self.has_top_p, share, lambda: cut)  # Triton cannot return a constant

    def bound_by_top_p(self, cut: Array, wanted: Array) -> Array:
        return self.search(self.has_top_p, self.mass, wanted, cut, exact=False)

    def cut(self) -> Array:
        """The cut of all filters."""
        cut = self.cut_by_top_k()
        exact = self.row.job.task is not Task.DRAFT
        return self.search(self.has_top_p, self.mass, self.wanted_mass(cut), cut, exact)

    def score(self, cut: Array, x: Array) -> Array:
        shifted = x - self.peak
        kept = jnp.where(-shifted <= cut, jnp.maximum(shifted / self.row.divisor, MASKED), MASKED)
        return jnp.where(self.row.is_sampled, kept, shifted)
