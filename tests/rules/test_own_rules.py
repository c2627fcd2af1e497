"""A user's rule: how it is named, what it is given, and what is done about its mistakes."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, softmax

import specjax
from examples.typical import Typical
from specjax import SpecjaxError
from specjax.rules import Block, Match, Rejection
from specjax.rules.registry import identify_rule, make_rule
from specjax.testing import check_rule
from tests.support.equations import TargetEquations
from tests.support.passes import random_text
from tests.support.rules import few_trials

PROMPT = random_text(7)
pytestmark = pytest.mark.usefixtures("few_programs")


class CorrectsFromTheTarget(Rejection):
    """The usual mistake: after a rejection it draws from the target, and not from the residual."""

    lossless = True

    def accept(self, context):
        node, _ = super().accept(context)
        return node, context.draw(context.at(node, context.target_probabilities))


class ClaimsPlainTokens(specjax.Rule):
    lossless = True
    reproduces_plain = True

    def accept(self, context):
        return 0 * context.tree.count, context.draw(context.target_probabilities[:, 0])


class Returns(specjax.Rule):
    def __init__(self, node, token):
        self.values = node, token

    def accept(self, context):
        return tuple(jnp.full(len(context.logits), value) for value in self.values)


@pytest.mark.long
@pytest.mark.soak
@pytest.mark.parametrize("rule", [Match(), "rejection", Block])
def test_the_built_in_rules_pass_the_check(rule):
    assert check_rule(rule) < 0.04


@pytest.mark.long
@few_trials()
def test_one_passes_a_smaller_check():
    assert check_rule("rejection") < 0.1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (CorrectsFromTheTarget(), "do not have the target's distribution"),
        (ClaimsPlainTokens(), "does not give plain decoding's tokens"),
        (Returns(9, 0), "does not exist"),
    ],
)
@few_trials()
def test_the_check_finds_a_false_claim(rule, message):
    with pytest.raises(AssertionError, match=message):
        check_rule(rule)


@pytest.mark.long
@few_trials()
def test_the_check_measures_a_lossy_rule():
    assert check_rule("examples.typical:Typical") > 0.2


@pytest.fixture(scope="module")
def typical(tiny, tiny_draft):
    rule = Typical(epsilon=0.05)
    engine = specjax.Engine(
        tiny, drafter=tiny_draft, tree="dynamic:5", acceptance=rule, max_num_seqs=1
    )
    rule.epsilon = 0  # the engine has its own copy
    return engine


def test_typical_acceptance_keeps_the_longest_typical_path(tiny, typical):
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 30, "ignore_eos": True}
    result = typical.generate(PROMPT, trace=True, **options)
    text, equations = list(PROMPT), TargetEquations(tiny)
    for traced in result.trace[:-1]:
        paths = {0: []}  # of the nodes whose every token is typical
        for node, parent in enumerate(traced.parents[1:], start=1):
            if parent in paths:
                target = softmax(equations.logits([*text, *paths[parent]])[-1])
                if target[traced.tokens[node]] > min(0.05, 0.3 * np.exp(-entr(target).sum())):
                    paths[node] = [*paths[parent], traced.tokens[node]]
        longest = max(paths.values(), key=len)
        assert traced.new_tokens == [*longest, equations.logits([*text, *longest])[-1].argmax()]
        text += traced.new_tokens
    assert len({len(traced.path) for traced in result.trace}) > 1


def test_it_gives_the_greedy_text(typical, plain):
    answers = [each.generate(PROMPT, max_new_tokens=20).token_ids for each in (typical, plain)]
    assert answers[0] == answers[1]


@pytest.mark.long
def test_a_lossy_rule_keeps_to_a_grammar(tiny):
    engine = specjax.Engine(
        tiny, num_speculative_tokens=1, acceptance=Returns(0, 0), max_num_seqs=1
    )
    assert re.fullmatch("[a-c]{5}", engine.generate("Hi", regex="[a-c]{5}").text)


@pytest.mark.parametrize("rule", [Returns(7, 1), Returns(0, 999)], ids=["node", "token"])
def test_a_result_that_does_not_exist_ends_the_answer(tiny, rule):
    engine = specjax.Engine(tiny, drafter=None, acceptance=rule, max_num_seqs=1)
    (result,) = engine.generate([PROMPT], max_new_tokens=3)
    assert (result.token_ids, "acceptance rule" in result.error) == ([], True)


def test_a_result_of_another_form_is_refused(tiny):
    with pytest.raises(SpecjaxError, match=r"Returns.accept must return \(node, token\)"):
        specjax.generate(tiny, PROMPT, drafter=None, acceptance=Returns(0, 0.5))
    with pytest.raises(SpecjaxError, match="Give its arguments defaults"):
        make_rule("acceptance", Returns)


def test_a_rule_for_chains_gets_a_chain_from_a_drafter_of_trees(tiny):
    engine = specjax.Engine(tiny, drafter="recycle", acceptance="block")
    (shape,) = engine.with_core(lambda core: core.runner.programs.lowering.shapes.shapes)
    assert shape.is_chain


def test_a_subclass_inherits_no_claim_about_another_accept():
    class Loose(Match):
        def accept(self, context):
            return super().accept(context)

    assert (Loose.name, Loose.lossless, Loose.reproduces_plain) == ("Loose", False, False)


def test_a_rule_that_needs_probabilities_refuses_fixed_choices(tiny):
    class Needy(Rejection):
        needs_probabilities = True

    with pytest.raises(SpecjaxError, match="needs the probabilities"):
        specjax.Engine(tiny, acceptance=Needy)
    with pytest.raises(SpecjaxError, match="needs the probabilities"):
        specjax.generate(tiny, PROMPT, drafter="ngram", acceptance=Needy, max_num_seqs=1)


def test_every_setting_tells_rules_apart(monkeypatch):
    zeros = np.zeros(2000)
    one_off = np.where(np.arange(2000) == 1000, 1.0, 0.0)
    rules = [Returns(zeros, softmax), Returns(one_off, softmax), Returns(zeros, np.mean)]
    found = list(map(identify_rule, rules))
    monkeypatch.setattr(Returns, "limit", 3, raising=False)
    assert len({*found, identify_rule(rules[0])}) == 4
    assert "0x" not in found[0]


def test_generate_notices_a_changed_setting(tiny):
    rule = Returns(0, 1)
    options = {"drafter": None, "acceptance": rule, "max_new_tokens": 1, "max_num_seqs": 1}
    assert specjax.generate(tiny, PROMPT, **options).token_ids == [1]
    rule.values = 0, 2
    assert specjax.generate(tiny, PROMPT, **options).token_ids == [2]


@pytest.mark.long
def test_a_job_does_not_resume_under_other_settings(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    options = {"drafter": None, "max_new_tokens": 2, "max_num_seqs": 1}
    specjax.batch(tiny, *files, acceptance=Typical(), **options)
    with pytest.raises(SpecjaxError, match="acceptance"):
        specjax.batch(tiny, *files, acceptance=Typical(0.5), **options)
