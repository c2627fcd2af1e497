"""Batched prefill and prefix caching rely on `observe` not caring how its tokens arrive.

The hidden states are random, since a drafter cannot tell, so the target never runs.
"""

import itertools

import jax
import numpy as np
import pytest

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import DraftContext, Observation, TreeShape, guard
from specjax.drafters.factory import make_drafter
from specjax.models.loading.precision import Precision
from specjax.models.target import Capacity
from tests.support.blocks import RandomBlock
from tests.support.checkpoints import CONFIG
from tests.support.eagles import RandomEagle
from tests.support.mtps import write_mtp_model
from tests.support.passes import Model, make_sequences, random_text

BATCH = 4
ROWS = 24  # the most tokens of a chunk
TEXTS = 3
PAGES = 4  # of each text
SHAPE = TreeShape.from_paths([(0,), (1,), (0, 0), (0, 0, 0)])


class Harness:
    """Shows a drafter chunks of three texts, the last two of which begin alike."""

    def __init__(self, target, drafter):
        model = Model(target)
        self.drafter = make_drafter(drafter, Checkpoint(target), model.platform, Precision())
        self.page_size = model.platform.page_size
        self.capacity = Capacity(1 + TEXTS * PAGES, self.page_size, 1 + TEXTS)
        self.page_tables = 1 + np.arange(TEXTS * PAGES, dtype=np.int32).reshape(TEXTS, PAGES)

        context_length = PAGES * self.page_size
        self.length = 2 * self.page_size + 9
        self.tokens = np.array([random_text(context_length, seed) for seed in range(TEXTS)])
        kinds = 1 + len(self.drafter.taps())
        shape = TEXTS, context_length, kinds, CONFIG["hidden_size"]
        self.states = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        common = self.page_size + guard.lookahead_of(self.drafter)
        self.tokens[2, :common] = self.tokens[1, :common]
        self.states[2, :common] = self.states[1, :common]
        self.padding = jax.device_get(make_sequences([[0]] * BATCH, context=context_length))

        def step(target, drafter, state, sequences, seen):
            context = DraftContext(sequences, SHAPE, target, None, model.platform.sampler, False)
            state = guard.observe(drafter, state, seen, context)
            return guard.propose(drafter, state, context), state

        self.target = model.target
        self.step = jax.jit(step)

    def run(self, batches, rounds=0):
        """Each batch lists chunks as (text, start, count).

        The first `rounds` batches keep what `propose` writes, as rounds with rejected drafts do.
        Returns the final state, and each text's last proposal.
        """
        state = self.drafter.init_state(self.capacity)
        proposals = {}
        for number, chunks in enumerate(batches):
            sequences, seen = self._inputs(chunks, begun=proposals)
            (proposal, drafted), state = self.step(
                self.target, self.drafter, state, sequences, seen
            )
            if number < rounds:
                state = drafted
            proposal = jax.device_get(proposal)
            for row, (text, _, _) in enumerate(chunks):
                proposals[text] = proposal.tree.tokens[row], proposal.confidences[row]
        return state, proposals

    def _inputs(self, chunks, begun):
        tokens = np.zeros_like(self.padding.tokens)
        page_table = np.zeros((BATCH, PAGES), np.int32)
        starts, counts, lengths, seats = np.zeros((4, BATCH), np.int32)
        begins = np.zeros(BATCH, bool)
        states = np.full((BATCH, ROWS, *self.states.shape[2:]), np.nan, np.float32)
        for row, (text, start, count) in enumerate(chunks):
            length = start + count + 1
            tokens[row, :length] = self.tokens[text, :length]
            page_table[row] = self.page_tables[text]
            starts[row] = start
            counts[row] = count
            lengths[row] = length
            seats[row] = 1 + text
            begins[row] = text not in begun
            states[row, :count] = self.states[text, start : start + count]
        sequences = self.padding.replace(
            tokens=tokens, lengths=lengths, seats=seats, page_table=page_table
        )
        kept = np.take_along_axis(tokens, starts[:, None] + np.arange(ROWS), axis=1)
        final, *taps = np.moveaxis(states, 2, 0)
        return sequences, Observation(kept, starts, counts, final, tuple(taps), None, begins=begins)

    def chunks(self, text, sizes, start=0):
        """Cuts a text from `start` into chunks, whose sizes are those of `sizes` in turn."""
        chunks = []
        while start < self.length:
            count = min(sizes[len(chunks) % len(sizes)], self.length - start)
            chunks.append((text, start, count))
            start += count
        return chunks

    def full_pages(self, state):
        """The first two pages of each text, from every array of the drafter's KV cache."""
        arrays = [np.asarray(array) for array in jax.tree.leaves(state.cache)]
        assert all(len(array) == self.capacity.pages for array in arrays)
        return [array[self.page_tables[:, :2]] for array in arrays]


@pytest.fixture(params=["draft model", "eagle3", "three MTP modules", "dflash"])
def harness(request, tiny, tiny_draft, tmp_path):
    if request.param == "draft model":
        return Harness(tiny, tiny_draft)
    if request.param == "eagle3":
        eagle = RandomEagle(tiny, 3, meant={"taps": [0, 2]})
        return Harness(tiny, eagle.save(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 2]))
    if request.param == "dflash":
        return Harness(tiny, RandomBlock(tiny).save(tmp_path))
    return Harness(write_mtp_model(tmp_path, "MiMo", modules=3), "mtp")


def test_pages_and_drafts_do_not_depend_on_how_tokens_arrive(harness):
    alone = [[chunk] for text in range(TEXTS) for chunk in harness.chunks(text, [ROWS])]
    state, expected_drafts = harness.run(alone)
    expected_pages = harness.full_pages(state)

    def check(batches, rounds):
        state, found_drafts = harness.run(batches, rounds)
        np.testing.assert_equal(found_drafts, expected_drafts)
        np.testing.assert_equal(harness.full_pages(state), expected_pages)

    def side_by_side(*texts):
        return [[chunk for chunk in batch if chunk] for batch in itertools.zip_longest(*texts)]

    assert all(np.isfinite(pages).all() and pages.any() for pages in expected_pages)
    assert all(np.isfinite(confidences).all() for _, confidences in expected_drafts.values())
    ragged = side_by_side(
        harness.chunks(2, [1]), harness.chunks(0, [1, 2, 7, ROWS]), harness.chunks(1, [3, 1, 4])
    )
    check(ragged, rounds=0)
    check(ragged, rounds=len(ragged))

    # Text 2 takes over the first page that the rounds of text 1 left, and starts after it.
    harness.page_tables[2, 0] = harness.page_tables[1, 0]
    first = side_by_side(harness.chunks(1, [3, 1, 4]))
    second = side_by_side(
        harness.chunks(0, [5]), harness.chunks(2, [1, 1, 1, 6], start=harness.page_size)
    )
    check(first + second, rounds=len(first))
