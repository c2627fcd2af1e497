"""Drafters that know the answer, and a policy that knows nothing."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specjax
from specjax.drafters import Proposal, guard, loading
from specjax.engine.policy.policy import Plan, Policy
from tests.support.passes import lineage


class Oracle(specjax.Drafter):
    """Holds whole texts, and takes a request's seed as the number of its text.

    If `right`, the true tokens lie on the way to the tree's last node. All others are wrong.
    """

    def __init__(self, texts, vocab_size, right=True):
        table = np.zeros((len(texts), max(map(len, texts)) + 130), np.int32)
        for row, text in zip(table, texts, strict=True):
            row[: len(text)] = text
        self.texts, self.vocab_size, self.right = nnx.data(jnp.asarray(table)), vocab_size, right

    def propose(self, state, context):
        sequences, paths = context.sequences, context.shape.paths[1:]
        places = sequences.root_positions[:, None] + np.array([len(path) for path in paths])
        true = self.texts[sequences.sampling.seed[:, :1], places]
        on_way = [self.right and path == paths[-1][: len(path)] for path in paths]
        offsets = np.where(on_way, 0, [1 + path[-1] for path in paths])
        return Proposal(context.tree((true + offsets) % self.vocab_size)), state


def texts_of(results):
    return [result.prompt_token_ids + result.token_ids for result in results]


def switch_at_random(monkeypatch):
    """The policy changes shape every few rounds, and its costs come from no clock."""
    random = np.random.default_rng(0)

    def plan(self, lengths, bucket, is_mixed):
        shapes = self.shapes.for_batch(bucket)
        if not hasattr(self, "shape") or self.shape not in shapes or random.random() < 0.4:
            self.shape = shapes[random.integers(len(shapes))]
        drafts = np.arange(bucket * (self.shape.size - 1) + 1, dtype=np.float32)
        trims = self.shapes.trims and self.shape.size > 1
        return Plan(self.shape, 1 + drafts * np.float32(random.random() / 20) if trims else None)

    monkeypatch.setattr(Policy, "plan", plan)
    monkeypatch.setattr(Policy, "record", lambda *arguments: None)


def paths_of(tokens, parents, count, confidences):
    """Each drafted node's confidence, by the tokens that lead to it."""
    paths = [tuple(int(tokens[n]) for n in lineage(parents, node)[1:]) for node in range(1, count)]
    assert len(set(paths)) == len(paths)
    return dict(zip(paths, confidences[1:count].tolist(), strict=True))


def proposals_of(engine, prompt, rounds=None, **options):
    """The text before each round that drafted, and its proposal. The engine must be new."""
    found, real = [], guard.propose

    def note(text, length, *tree):
        if length:  # a rehearsal has only padding
            found.append((text[:length].tolist(), paths_of(*tree)))

    def propose(drafter, state, context):
        proposal, state = real(drafter, state, context)
        tree, sequences = proposal.tree, context.sequences
        if tree.size > 1:
            arrays = sequences.tokens, sequences.lengths, tree.tokens, tree.parents, tree.count
            jax.debug.callback(note, *(array[0] for array in (*arrays, proposal.confidences)))
        return proposal, state

    with mock.patch.object(guard, "propose", propose):
        list(itertools.islice(engine.stream(prompt, **options), rounds))
    jax.effects_barrier()
    return found


@pytest.fixture(scope="module", autouse=True)
def default_readings():
    """Random drafters keep their default reading anyway, so this spares the measurement."""
    with mock.patch.object(loading, "load_best_reading", lambda load, *_, **__: load()):
        yield


class Fills(specjax.Drafter):
    """Fills a static shape with one token, and can do no more."""

    def propose(self, state, context):
        drafts = jnp.full((len(context.sequences.roots), context.shape.size - 1), 7)
        return Proposal(context.tree(drafts)), state
