"""Requests with different salts learn nothing from each other."""

import pytest

from specjax import DynamicTree, Engine, Request, SpecjaxError
from tests.support.engines import chunks_of, record_batches
from tests.support.passes import random_text

LONG = {"max_new_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def recycling(tiny):
    return Engine(tiny, drafter="recycle", tree=DynamicTree(7), max_num_seqs=1)


def test_each_salt_starts_as_on_a_new_engine(recycling):
    salts = ["a", None, "\ud800"]
    prompt = random_text(40)
    first = [recycling.generate(prompt, cache_salt=salt, **LONG) for salt in salts]
    again = [recycling.generate(prompt, cache_salt=salt, **LONG) for salt in salts]
    assert len({tuple(result.token_ids) for result in first + again}) == 1
    assert {(each.stats.shared_tokens, each.stats.rounds) for each in first} == {
        (0, first[0].stats.rounds)
    }
    for result in again:
        assert result.stats.shared_tokens == 32
        assert result.stats.rounds < first[0].stats.rounds / 3


def test_prompts_of_one_call_share_only_within_a_salt(engine):
    requests = [Request(random_text(70, 5), cache_salt=salt) for salt in "abab"]
    results = engine.generate(requests, max_new_tokens=1)
    assert [result.stats.shared_tokens for result in results] == [0, 0, 64, 64]


def test_a_score_reads_a_context_once_for_each_salt(engine, monkeypatch):
    batches = record_batches(monkeypatch)
    for salt in "aab":
        engine.score(random_text(70, 6), [[1]], cache_salt=salt)
    assert [chunk.start for chunk in chunks_of(batches) if chunk.is_first] == [0, 64, 0]


@pytest.mark.parametrize("salt", ["", 7, "secret" * 200], ids=["empty", "number", "long"])
def test_a_bad_salt_is_refused_and_not_shown(plain, salt):
    with pytest.raises(SpecjaxError, match="cache_salt must be") as raised:
        plain.generate("Hi", cache_salt=salt)
    assert "secret" not in str(raised.value)
