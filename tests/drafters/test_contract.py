"""What holds for every drafter: the answer is that of plain decoding."""

import dataclasses
import functools
import itertools

import jax.numpy as jnp
import pytest

import specjax
from specjax import Engine, Request
from specjax.core.tree import Tree
from specjax.decode.logprobs import TOP_K_PER_CALL
from specjax.drafters import Proposal, guard
from specjax.drafters.registry import NAMED
from tests.support.checkpoints import VOCAB
from tests.support.drafters import Oracle, switch_at_random, texts_of
from tests.support.passes import one_bucket, random_text

TREE = "[(0,), (1,), (2,), (0, 0), (1, 0), (1, 1), (1, 1, 0)]"
SHALLOW = "[(0,), (1,), (2,), (0, 0), (1, 0), (1, 1)]"  # each level is slow to compile
FEW_TOKENS = dict.fromkeys(range(5), 9.0)  # so that the text repeats, and lookup has work
PROMPTS_AND_OPTIONS = [
    (1, {}),
    (31, {"logit_bias": FEW_TOKENS, "max_new_tokens": 70}),
    (140, {"temperature": 0.8, "max_new_tokens": 17}),
    (129, {"temperature": 1.0, "top_k": 4, "logit_bias": FEW_TOKENS}),
    (2, {"temperature": 0.6, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.4}),
    (64, {"frequency_penalty": 0.3, "presence_penalty": 0.5, "logit_bias": FEW_TOKENS}),
]
SHARED = {"max_new_tokens": 41, "ignore_eos": True}
REQUESTS = [
    Request(random_text(length, seed), seed=seed, **(SHARED | options))
    for seed, (length, options) in enumerate(PROMPTS_AND_OPTIONS)
]

# The CPU kernels skip unused slots, but the reference pays for each.
SHORT = {"max_model_len": 176}


class Unruly(specjax.Drafter):
    """Breaks every rule of trees."""

    def propose(self, state, context):
        lengths = context.sequences.lengths
        junk = lengths[:, None] * (jnp.arange(context.shape.size) + 3) ** 2
        tree = Tree(junk % 290 - 10, junk % 11 - 2, lengths % 13 - 2)
        return Proposal(tree, confidences=(junk % 7 - 2) / (junk % 5)), state


def check_same_answers(engine, expected, logprobs):
    """Equal log-probabilities show that the logits have the same bits."""
    together = engine.generate(REQUESTS, logprobs=logprobs)
    alone = [engine.generate(request, logprobs=logprobs) for request in REQUESTS]
    for results in (together, alone):
        assert [r.token_ids for r in results] == [r.token_ids for r in expected]
        assert [r.text for r in results] == [r.text for r in expected]
        if logprobs:
            same = [a.logprobs == b.logprobs for a, b in zip(results, expected, strict=True)]
            assert all(same)
    return [result.stats for result in together]


@functools.cache
def plain_answers(model, logprobs, optimized):
    """Bits are compared between programs that were compiled alike."""
    engine = Engine(model, drafter=None)
    return [engine.generate(request, logprobs=logprobs) for request in REQUESTS]


@pytest.fixture
def optimized(request):
    return bool(request.node.get_closest_marker("optimized"))


@pytest.fixture
def logprobs(optimized):
    """A changed state moves every logit. Optimised code might round only some in another way."""
    return VOCAB if optimized else TOP_K_PER_CALL


@pytest.fixture
def expected(tiny, logprobs, optimized):
    return plain_answers(tiny, logprobs, optimized)


SHAPES = {
    "chain": {"num_speculative_tokens": 3},
    "tree": {"tree": TREE},
    "tree on the reference": {"tree": SHALLOW, **SHORT},
    "dynamic": {"tree": specjax.DynamicTree(6, depth=3)},
    "policy": {},
    "policy on the reference": SHORT,
}
LONG_ON_THE_REFERENCE = ["cpu", pytest.param("reference", marks=pytest.mark.long)]
SCORED = [*sorted(NAMED.keys() - {"none", "auto"}), "model"]
# Each kind of drafter, the policy and the reference meet packed and mixed steps in one case.
MIXED = {
    ("ngram", "tree"),
    ("recycle", "tree"),
    ("right", "tree"),
    ("joined", "dynamic"),
    ("right", "policy"),
    ("model", "tree on the reference"),
}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *itertools.product([*SCORED, "right", "wrong", "unruly"], ["chain", "tree"]),
        *itertools.product([*SCORED, "joined"], ["dynamic"]),
        *itertools.product(["recycle", "model", "right", "unruly", "joined"], ["policy"]),
        pytest.param("right", "tree", marks=pytest.mark.optimized, id="optimized"),
        ("unruly", "tree on the reference"),
        pytest.param("model", "tree on the reference", marks=pytest.mark.long),
        pytest.param("recycle", "policy on the reference", marks=pytest.mark.long),
    ],
)
def test_the_answer_is_that_of_plain_decoding(
    name, shape, tiny, tiny_draft, expected, logprobs, monkeypatch
):
    drafter = {
        "model": tiny_draft,
        "joined": [tiny_draft, "ngram"],
        "right": Oracle(texts_of(expected), VOCAB),
        "wrong": Oracle(texts_of(expected), VOCAB, right=False),
        "unruly": Unruly(),
    }.get(name, name)
    switch_at_random(monkeypatch)
    platform = one_bucket("reference" if "reference" in shape else "cpu", (name, shape) in MIXED)
    if (name, shape) == ("model", "tree"):
        platform = "cpu"  # with all of its buckets
    if shape == "policy on the reference":  # where each shape takes seconds to compile
        monkeypatch.setattr(guard, "shapes_of", lambda each, real=guard.shapes_of: real(each)[:2])
    engine = Engine(tiny, drafter=drafter, platform=platform, max_num_seqs=3, **SHAPES[shape])
    stats = check_same_answers(engine, expected, None if "reference" in shape else logprobs)

    accepted, drafted = sum(s.accepted for s in stats), sum(s.drafted for s in stats)
    if name == "right" and shape != "policy":
        assert [s.rounds for s in stats] == [-(-len(r.token_ids) // 4) for r in expected]
    elif name == "wrong":
        assert accepted == 0 < drafted
    elif name != "unruly":
        assert 20 < accepted < drafted


@pytest.mark.parametrize("platform", LONG_ON_THE_REFERENCE)
def test_plain_decoding_is_the_same_in_a_batch(tiny, platform, expected):
    if platform == "cpu":
        engine = Engine(tiny, drafter=None, platform=platform, max_num_seqs=4)
        stats = check_same_answers(engine, plain_answers(tiny, VOCAB, optimized=False), VOCAB)
    else:
        platform = dataclasses.replace(one_bucket(platform), batch_buckets=(1,))
        engine = Engine(tiny, drafter=None, platform=platform, max_num_seqs=4, **SHORT)
        stats = check_same_answers(engine, expected, logprobs=None)
    assert {(s.tokens_per_round, s.drafted) for s in stats} == {(1.0, 0)}


@pytest.mark.optimized
@pytest.mark.parametrize(
    "precision", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str
)
def test_logits_are_bitwise_equal_with_fewer_bits(tiny, tiny_draft, precision):
    plain = Engine(tiny, drafter=None, max_num_seqs=1, **precision)
    expected = plain.generate(REQUESTS, logprobs=VOCAB)
    platform = one_bucket("cpu", mixed=precision == {"dtype": "bfloat16"})
    options = {"tree": TREE, "platform": platform, "max_num_seqs": 3, **precision}
    engine = Engine(tiny, drafter=tiny_draft, **options)
    assert all(stats.accepted for stats in check_same_answers(engine, expected, logprobs=VOCAB))


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("platform", LONG_ON_THE_REFERENCE)
def test_other_rules_keep_greedy_answers_and_repeat_sampled_ones(
    rule, platform, tiny, tiny_draft, expected
):
    shape = {"tree": TREE} if rule == "rejection" else {}
    if platform == "reference":
        shape = {"tree": SHALLOW} if rule == "rejection" else {"num_speculative_tokens": 2}
        shape |= SHORT
    engine = Engine(
        tiny,
        drafter=tiny_draft,
        acceptance=rule,
        platform=one_bucket(platform, mixed=platform == "cpu"),
        max_num_seqs=3,
        **shape,
    )
    results = engine.generate(REQUESTS)
    for request, result, plain in zip(REQUESTS, results, expected, strict=True):
        same = engine.generate(request) if request.options.get("temperature") else plain
        assert result.token_ids == same.token_ids
        assert result.stats.accepted > 0
