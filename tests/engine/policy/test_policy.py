"""The policy on simulated machines, so that no test depends on a clock."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from specjax import Drafter, Engine
from specjax.core.tree_shape import GrownShape, TreeShape
from specjax.drafters.recycle.drafter import Recycle
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.policy.acceptance_stats import NodeAcceptance
from specjax.engine.policy.cost_model import RoundCosts
from specjax.engine.policy.draft_shapes import PLAIN, DraftShapes
from specjax.engine.policy.policy import Policy
from specjax.engine.scheduling.buckets import Buckets
from tests.support.accelerators import draft_shapes, platform_of
from tests.support.drafters import switch_at_random
from tests.support.engines import (
    lowering_of,
)

SIZES = (0, 1, 3, 6)


class Machine:
    """A pass is free up to `free_rows`, and a drafting step costs `step` of one."""

    def __init__(self, step, free_rows):
        self.step, self.free_rows = step, free_rows
        self.policy = Policy(DraftShapes(tuple(map(TreeShape.chain, SIZES))))
        self.random, self.pace, self.suspended = np.random.default_rng(0), 0.0, False

    def cost(self, size, batch):
        return size * self.step + max(1, batch * (size + 1) / self.free_rows)

    def speedup(self, size, acceptance, batch):
        tokens = sum(acceptance**depth for depth in range(size + 1))
        return tokens * self.cost(0, batch) / self.cost(size, batch)

    def run(self, acceptance, rounds, batch=1, queued=False):
        """The speed-up that the policy got."""
        tokens = spent = 0
        for _ in range(rounds):
            plan = self.policy.plan([100] * batch, batch)
            size = plan.shape.size - 1
            runs = (self.random.random((batch, size)) < acceptance).cumprod(axis=1).sum(axis=1)
            waking, self.suspended = 3 * self.step * (self.suspended and size > 0), size == 0
            self.pace = 0.98 * self.pace + self.random.normal(0, 0.03)
            noise = np.exp(self.pace + self.random.normal(0, 0.05) + (self.random.random() < 0.02))
            outputs = [SequenceOutput([], size, list(range(1, run + 1))) for run in runs]
            self.policy.record(
                plan, outputs, noise * self.cost(size, batch), noise * waking, queued
            )
            tokens, spent = tokens + 1 + runs.mean(), spent + self.cost(size, batch) + waking
        return tokens * self.cost(0, batch) / spent


@pytest.mark.parametrize("batch", [1, 8, 32])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.7, 0.95])
@pytest.mark.parametrize(("step", "free_rows"), [(0, 4), (0.1, 4), (0.4, 4), (0.05, 128)])
def test_it_comes_near_the_best_size_and_never_far_below_plain(step, free_rows, acceptance, batch):
    machine = Machine(step, free_rows)
    best = max(machine.speedup(size, acceptance, batch) for size in SIZES)
    assert machine.run(acceptance, 1500, batch) > max(0.9 * best, 0.95)


class Card:
    """An H100 with EAGLE-3. 150 rows are free, and a level of drafting costs 0.07 of a pass.

    `row_cost` is for a mixture of experts, where no row is free.
    """

    def __init__(self, row_cost=0.0):
        platform = platform_of("cuda")
        self.shapes = draft_shapes(platform)
        self.policy = Policy(self.shapes)
        self.buckets = Buckets.well_below(platform.batch_buckets, 256)
        self.row_cost = row_cost
        self.random = np.random.default_rng(0)

    def cost(self, shape, batch):
        rows = batch * shape.size
        return 0.07 * shape.depth + max(1, rows / 150) + self.row_cost * (rows - 1)

    def chances(self, shape, acceptance):
        """That each node is accepted. The likeliest come first, so the shapes extend each other."""
        return acceptance * np.arange(1, shape.size) ** -(1.5 - acceptance)

    def speedup(self, shape, acceptance, batch):
        tokens = 1 + self.chances(shape, acceptance).sum()
        return tokens * self.cost(PLAIN, batch) / self.cost(shape, batch)

    def plan(self, batch):
        return self.policy.plan([300] * batch, self.buckets.fit(batch))

    def run(self, acceptance, rounds, batch):
        tokens = spent = 0
        for _ in range(rounds):
            plan = self.plan(batch)
            chances = self.chances(plan.shape, acceptance)
            accepted = self.random.random((batch, len(chances))) < chances
            outputs = [
                SequenceOutput([], len(chances), (1 + np.flatnonzero(own)).tolist())
                for own in accepted
            ]
            seconds = self.cost(plan.shape, batch)
            self.policy.record(plan, outputs, seconds * self.random.uniform(0.98, 1.02), 0, True)
            tokens += 1 + accepted.sum() / batch
            spent += seconds
        return tokens * self.cost(PLAIN, batch) / spent


@pytest.mark.parametrize(("batch", "nodes"), [(1, 32), (5, 16), (30, 4), (60, 1), (256, 1)])
def test_a_card_starts_on_the_widest_tree_whose_rows_are_free(batch, nodes):
    assert Card().plan(batch).shape.size == nodes


def test_a_short_answer_on_a_card_has_most_of_the_wide_trees_gain():
    card = Card()
    best = card.speedup(card.shapes.shapes[-1], 0.8, 1)
    assert best > 1.5 * card.speedup(card.shapes.shapes[1], 0.8, 1)
    assert card.run(0.8, rounds=50, batch=1) > 0.85 * best


@pytest.mark.parametrize(
    ("batch", "row_cost"), [(1, 0), (1, 0.2), (6, 0), (20, 0), (50, 0), (200, 0)]
)
@pytest.mark.parametrize("acceptance", [0, 0.4, 0.8])
def test_on_a_card_it_comes_near_the_best_of_all_shapes(batch, row_cost, acceptance):
    card = Card(row_cost)
    best = max(card.speedup(shape, acceptance, batch) for shape in card.shapes.shapes)
    assert card.run(acceptance, 600, batch) > max(0.8 * best, 0.93)


@pytest.mark.parametrize(("unrolls_loops", "sizes"), [(False, [1, 4, 32]), (True, [1, 4, 8])])
def test_a_tree_that_grows_node_by_node_stays_small_where_loops_are_unrolled(unrolls_loops, sizes):
    platform = replace(platform_of("cuda"), sampler=SimpleNamespace(unrolls_loops=unrolls_loops))
    assert [shape.size for shape in draft_shapes(platform, Recycle()).for_batch(1)] == sizes
    assert draft_shapes(platform).for_batch(1)[-1].size == 32


def test_a_card_widens_no_chain():
    shapes = draft_shapes(platform_of("cuda"), Drafter())
    assert [shape.size for shape in shapes.for_batch(1)] == [1, 2, 4, 7]


def test_it_stops_drafting_and_comes_back():
    machine = Machine(step=0.15, free_rows=8)
    for acceptance, least in ((0.9, 2.2), (0, 0.95), (0.9, 2.2)):
        machine.run(acceptance, 400)
        assert machine.run(acceptance, 600) > least


def test_drafts_for_a_few_of_a_batch_pay_only_if_others_wait_for_their_seats():
    two_of_eight = np.array([0.95] * 2 + [0] * 6)[:, None]
    assert Machine(step=0.05, free_rows=128).run(two_of_eight, 600, 8, queued=True) > 1.4
    machine = Machine(step=0.05, free_rows=128)
    machine.run(two_of_eight, 600, 8)
    assert machine.run(two_of_eight, 600, 8) == pytest.approx(1, abs=0.2)


def test_costs_are_learned_through_a_drifting_pace():
    costs, random = RoundCosts(1), np.random.default_rng(0)
    for round in range(600):
        rows = int(random.choice([1, 3, 4, 4, 4, 5, 8, 16]))
        costs.record(0, rows, max(1, rows / 4) * (1 + round / 600) * random.uniform(0.97, 1.03))
    assert costs.seconds(0, np.array([1, 4, 8, 16])) == pytest.approx([2, 2, 4, 8], rel=0.06)


def test_the_cost_of_a_row_is_learned_from_timings_that_vary_far_more():
    costs, random = RoundCosts(1), np.random.default_rng(0)
    for _ in range(300):
        rows = int(random.integers(2, 12))
        interruption = 2 * (random.random() < 0.03)
        costs.record(0, rows, (1 + 0.03 * rows) * np.exp(random.normal(0, 0.08)) + interruption)
    steps = np.diff(costs.hopeful_seconds(0, np.arange(2, 12)))
    assert steps == pytest.approx(np.full(9, 0.03), abs=0.015)


def test_a_shallow_shape_gets_no_credit_for_a_deep_trees_first_nodes():
    shallow, deep = GrownShape(4, depth=2, width=2), GrownShape(16, depth=5, width=3)
    acceptance = NodeAcceptance(deep.size, deep.depth)
    acceptance.count([SequenceOutput([], 8, [1, 2, 3, 7])], 1, deep)
    assert (acceptance.accepted_drafts(shallow), acceptance.accepted_drafts(deep)) == (2, 4)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [1, 16]),
        ({"platform": "reference"}, [1, 4, 8, 16]),
        ({"num_speculative_tokens": 2}, [3]),
        ({"tree": "dynamic:5"}, [6]),
        ({"acceptance": "rejection"}, [8]),
        ({"num_speculative_tokens": 0}, [1]),
    ],
    ids=str,
)
def test_a_given_shape_or_another_rule_leaves_no_choice(tiny, options, sizes):
    shapes = lowering_of(Engine(tiny, **options)).shapes
    assert [shape.size for shape in shapes.for_batch(1)] == sizes
    assert shapes.trims == (not options)


def test_switching_compiles_nothing(tiny, tiny_draft, monkeypatch, request):
    engine = Engine(tiny, drafter=tiny_draft)
    engine.generate("Hi", max_new_tokens=1)
    request.getfixturevalue("no_compilation")
    switch_at_random(monkeypatch)
    stats = engine.generate("Hi", max_new_tokens=100, ignore_eos=True).stats
    assert 0 < stats.drafted < 6 * stats.rounds


def test_a_round_beside_prompts_drafts_only_once_drafts_are_known_to_pay():
    machine = Machine(step=0.05, free_rows=128)
    assert machine.policy.plan([100] * 8, 8, is_mixed=True).shape.size == 1
    machine.run(0.9, 100, batch=8)
    assert machine.policy.plan([100] * 8, 8, is_mixed=True).shape.size > 1
    machine.run(0, 500, batch=8)
    assert machine.policy.plan([100] * 8, 8, is_mixed=True).shape.size == 1
