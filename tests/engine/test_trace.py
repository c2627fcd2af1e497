import dataclasses
import itertools

import jax.numpy as jnp
import pytest
from scipy.special import softmax

import specjax
from specjax import Request
from specjax.data.fields import FieldRules
from specjax.drafters import Proposal, TreeShape
from specjax.engine.runner.program_keys import Kind
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket, random_text

PROMPT = random_text(7)
OPTIONS = {"max_new_tokens": 17, "ignore_eos": True, "seed": 3}


def along(traced, node):
    return [*along(traced, traced.parents[node]), traced.tokens[node]] if node else []


def check_adds_up(result):
    trace = result.trace
    assert list(itertools.chain(*(each.new_tokens for each in trace))) == result.token_ids
    assert len(trace) == result.stats.rounds
    assert sum(len(each.tokens) - 1 for each in trace) == result.stats.drafted
    assert sum(len(each.path) for each in trace) == result.stats.accepted
    for each in trace:
        assert along(each, [0, *each.path][-1]) == each.new_tokens[: len(each.path)]


@pytest.mark.parametrize(
    "platform", ["cpu", *(pytest.param(x, marks=pytest.mark.long) for x in ("reference", "host"))]
)
def test_a_trace_has_both_models_probabilities(tiny, tiny_draft, plain, platform):
    chosen = one_bucket("cpu" if platform == "cpu" else "reference")
    if platform == "host":
        chosen = dataclasses.replace(chosen, sampling_host=one_bucket("cpu"))
    engine = specjax.Engine(
        tiny, drafter=tiny_draft, tree="dynamic:4", platform=chosen, max_num_seqs=1
    )
    target, draft = TargetEquations(tiny), TargetEquations(tiny_draft)
    for temperature in (0, 0.6):
        result = engine.generate(PROMPT, trace=True, temperature=temperature, **OPTIONS)
        assert (
            result.token_ids == plain.generate(PROMPT, temperature=temperature, **OPTIONS).token_ids
        )
        check_adds_up(result)
        assert 0 < result.stats.accepted < result.stats.drafted
        text = list(PROMPT)
        for traced in result.trace[:4]:
            assert (traced.tokens[0], traced.probabilities[0]) == (text[-1], 1)
            for node, parent in enumerate(traced.parents[1:], start=1):
                before, token = [*text, *along(traced, parent)], traced.tokens[node]
                expected = softmax(target.logits(before)[-1] / (temperature or 1))[token]
                assert traced.probabilities[node] == pytest.approx(expected, rel=2e-3)
                if not temperature:
                    expected = traced.confidences[parent] * softmax(draft.logits(before)[-1])[token]
                    assert traced.confidences[node] == pytest.approx(expected, rel=2e-3)
            text += traced.new_tokens
            own = softmax(target.logits(text[:-1])[-1] / (temperature or 1))[text[-1]]
            expected = [*(traced.probabilities[node] for node in traced.path), own]
            assert traced.new_probabilities == pytest.approx(expected, rel=2e-3)


@pytest.mark.long
def test_only_those_who_ask_get_a_trace_or_pay_for_one(tiny):
    engine = specjax.Engine(tiny, platform=one_bucket("cpu", mixed=True), max_num_seqs=2)
    prompts = [random_text(5 + 30 * seed, seed, vocab=4) for seed in range(4)]
    usual = engine.generate(prompts, **OPTIONS)
    keys = engine.with_core(lambda core: list(core.runner.programs._compiled))
    assert not any(key.phase or key.kind == Kind.TRACE for key in keys)

    requests = [Request(prompt, trace=bool(number % 2)) for number, prompt in enumerate(prompts)]
    results = engine.generate(requests, **OPTIONS)
    assert [each.token_ids for each in results] == [each.token_ids for each in usual]
    assert [each.trace is None for each in results] == [True, False] * 2
    check_adds_up(results[1])
    check_adds_up(results[3])
    constrained = engine.generate("Hi", regex="abcd[e-h]{6}", trace=True)
    check_adds_up(constrained)
    assert {each.confidences for each in constrained.trace} == {None}


class Unordered(specjax.Drafter):
    """Its likeliest nodes are not its first, so trimming moves them."""

    def default_shapes(self):
        return (TreeShape.from_paths([(0,), (1,), (2,)]),)

    def propose(self, state, context):
        tree = context.tree(jnp.tile(jnp.array([10, 20, 30]), (len(context.sequences.roots), 1)))
        confidences = jnp.broadcast_to(jnp.array([1, 0.001, 0.5, 0.4]), tree.tokens.shape)
        return Proposal(tree, confidences=confidences), state


def test_confidences_stay_with_their_nodes_when_a_tree_is_trimmed(tiny):
    engine = specjax.Engine(tiny, drafter=Unordered(), platform=one_bucket("cpu"), max_num_seqs=1)
    trace = engine.generate(PROMPT, trace=True, **OPTIONS).trace
    drafted = [each for each in trace if len(each.tokens) > 1]
    assert any(each.tokens[1] != 10 for each in drafted)
    for each in drafted:
        expected = [{10: 0.001, 20: 0.5, 30: 0.4}[token] for token in each.tokens[1:]]
        assert each.confidences[1:] == pytest.approx(expected)


def test_plain_decoding_has_a_tree_of_one_node(plain):
    first, second = plain.generate(PROMPT, trace=True, max_new_tokens=2).trace
    assert (first.tokens, first.probabilities, first.path) == (PROMPT[-1:], [1], [])
    assert second.tokens == first.new_tokens


def test_a_files_field_named_trace_is_data():
    row = {"prompt": "Why?", "trace": "Traceback (most recent call last)"}
    assert FieldRules().read(row).options == {}
    assert FieldRules().carried(row)["trace"] == row["trace"]
