"""One suite for every sampler, against sampling by sorting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from specjax.core.arrays import NO_TOKEN, to_probabilities
from specjax.core.noise import Stream, gumbel, make_keys
from specjax.core.token_subset import TokenSubset
from specjax.ops.api import score_and_pick
from specjax.ops.cpu import sampler as cpu_sampler
from specjax.ops.reference.sampling import XlaSampler
from tests.support.passes import lineage, make_sequences, make_tree
from tests.support.sampling import distribution, fit

SAMPLERS = {"cpu": cpu_sampler, "branching": XlaSampler(True), "selecting": XlaSampler(False)}
SCORE = {name: jax.jit(sampler.score) for name, sampler in SAMPLERS.items()}
VOCAB = 37
PROMPT = [1, 2, 2, 36]
ANSWER = [2, 3, 3, 4]
TOKENS = (4, 3, 5, 5, 5, 1)
PARENTS = (0, 0, 0, 1, 2, 4)
OPTIONS = st.fixed_dictionaries(
    {"temperature": st.sampled_from([1.0, 0.0, 0.3, 2.5])},
    optional={
        "top_k": st.integers(0, VOCAB - 1),
        "top_p": st.floats(0.01, 0.99),
        "min_p": st.floats(0, 1),
        "repetition_penalty": st.floats(0.5, 3),
        "frequency_penalty": st.floats(-2, 2),
        "presence_penalty": st.floats(-2, 2),
        "logit_bias": st.dictionaries(st.integers(0, 6), st.floats(-5, 5) | st.just(-np.inf)),
        "min_new_tokens": st.integers(0, 8),
        "stop_token_ids": st.lists(st.integers(0, 6), max_size=3, unique=True),
    },
)
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


def normal(*shape, seed=0):
    return jnp.asarray(2 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def keys_of(sequences, rows=1):
    positions = sequences.lengths[:, None] + jnp.arange(rows)
    return make_keys(sequences.sampling.seed, Stream.TARGET, positions)


@each_sampler
@given(options=OPTIONS, seed=st.integers(0, 1000))
def test_each_node_is_scored_with_its_own_branch(name, options, seed):
    logits = normal(1, 6, VOCAB, seed=seed)
    sequences = make_sequences([PROMPT], [ANSWER], **options)
    scores = SCORE[name](logits, make_tree(TOKENS, PARENTS), sequences)
    for node, found in enumerate(to_probabilities(scores, sequences.sampling.temperature)[0]):
        answer = ANSWER + [TOKENS[each] for each in lineage(PARENTS, node)[1:]]
        expected = distribution(logits[0, node], PROMPT, answer, **options)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@each_sampler
@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.2}])
def test_tokens_that_tie_at_a_cut_are_all_kept(name, options):
    sequences = make_sequences([[0]], temperature=1, **options)
    scores = SCORE[name](jnp.array([[[1.0, 2, 1, -3, 1, 1]]]), make_tree(0, [0]), sequences)
    assert (scores[0, 0] > -100).tolist() == [True, True, True, False, True, True]


@each_sampler
@pytest.mark.parametrize("vocab", [7, 256, 9001])
def test_picks_are_the_best_with_their_chances(name, vocab, instruction_set):
    scores = np.random.default_rng(0).normal(0, 6, (2, 1, vocab)).astype(np.float32)
    scores[0, 0, [2, -1]] = scores.max()
    keys = keys_of(make_sequences([[0]] * 2))
    temperature = jnp.array([0.0, 1.0])
    picks = SAMPLERS[name].pick(jnp.array(scores), jnp.ones((2, 1), bool), temperature, keys, 5)
    scores[1] += np.asarray(gumbel(keys[1], vocab))
    order = np.argsort(-scores, kind="stable")[..., :5]
    np.testing.assert_array_equal(picks.tokens, order)
    expected = np.take_along_axis(special.softmax(scores, axis=-1), order, axis=-1)
    np.testing.assert_allclose(picks.chances, expected, rtol=1e-4)


@each_sampler
def test_two_picks_are_draws_without_replacement(name):
    chances = np.array([0.5, 0.3, 0.15, 0.05])
    sequences = make_sequences([[0]] * 4000)
    scores = jnp.broadcast_to(jnp.log(chances / chances.max()), (4000, 1, 4))
    live = jnp.ones((4000, 1), bool)
    first, second = (
        SAMPLERS[name].pick(scores, live, jnp.ones(4000), keys_of(sequences), 2).tokens[:, 0].T
    )
    pairs = (chances / (1 - chances))[:, None] * chances * (1 - np.eye(4))
    assert fit(4 * first + second, pairs.ravel()) > 1e-3


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.9}]
)
def test_a_seed_gives_one_token_on_every_sampler(options, instruction_set):
    logits = normal(40, 1, 5003)
    tree = make_tree(0, [0], 40)
    sequences = make_sequences([[0]] * 40, **options)
    found, expected = (
        jax.jit(SAMPLERS[name].sample)(logits, tree, sequences, keys_of(sequences))
        for name in ("cpu", "selecting")
    )
    np.testing.assert_array_equal(found, expected)


@each_sampler
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(name, temperature):
    logits = normal(4, 1, VOCAB).at[:3, 0, -1].set([np.nan, np.inf, -np.inf])
    sequences = make_sequences([[0]] * 4, temperature=temperature, top_p=0.9)
    sample = jax.jit(SAMPLERS[name].sample)
    tokens = sample(logits, make_tree(0, [0], 4), sequences, keys_of(sequences))
    assert (tokens[:, 0] == NO_TOKEN).tolist() == [True, True, True, False]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("has_subset", [False, True])
def test_the_cpu_drafts_as_it_scores_and_picks(temperature, has_subset):
    subset = None
    if has_subset:
        tokens = np.arange(VOCAB)[::-3]
        columns = np.full(VOCAB, -1)
        columns[tokens] = np.arange(len(tokens))
        subset = TokenSubset(jnp.asarray(tokens), jnp.asarray(columns))
    logits = normal(1, 3, len(subset.tokens) if subset else VOCAB)
    sequences = make_sequences([PROMPT], [ANSWER], temperature=temperature, presence_penalty=1)
    arguments = logits, make_tree(TOKENS, PARENTS), sequences, keys_of(sequences, 3), 4, subset
    expected = score_and_pick(cpu_sampler, *arguments)
    jax.tree.map(np.testing.assert_array_equal, cpu_sampler.draft(*arguments), expected)
