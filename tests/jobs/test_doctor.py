import dataclasses

import pytest

import specjax
from specjax.jobs.doctor import Trial, clearly_better, compare
from tests.support.passes import one_bucket


@pytest.mark.parametrize(("shares", "named"), [([0.52], False), ([0.5, 0.2], True)])
def test_only_a_clear_gain_is_named(shares, named):
    trials = [Trial("as it is", "", 100, [0.5]), Trial("another way", "", 100, shares)]
    assert clearly_better(trials) == (trials[1] if named else None)


def test_a_near_tie_is_told_from_a_fault(plain):
    def verdict(gap, exact=False):
        first, *rest = result.logprobs
        scores = type(first)(first.logprob, {0: first.logprob - gap})
        theirs = dataclasses.replace(result, logprobs=[scores, *rest])
        return compare([theirs], [dataclasses.replace(result, token_ids=[0, 0])], exact).verdict

    result = plain.generate([1, 2], max_new_tokens=2, logprobs=1)
    assert compare([result], [result], exact=True).verdict == "same"
    assert [verdict(0.01), verdict(2), verdict(0.01, exact=True)] == ["near-tie", "fault", "fault"]


def test_it_tries_a_template_without_thinking(tiny):
    template = "{{ messages[0].content }}{% if enable_thinking is false %}<no thought>{% endif %}"
    options = {"max_new_tokens": 2, "prompts": ["a"], "platform": one_bucket("cpu")}
    trial = specjax.doctor(tiny, "ngram", chat_template=template, **options).trials[-1]
    assert trial.remedy == """--chat-template-kwargs '{"enable_thinking": false}'"""
    assert trial.rounds


@pytest.mark.usefixtures("no_compilation")
def test_options_that_it_would_ignore_are_refused(tiny):
    with pytest.raises(specjax.SpecjaxError, match="temperature"):
        specjax.doctor(tiny, temperature=1)
