"""An answer ends where plain decoding ends it, even inside a run of accepted drafts."""

import pytest

from specjax import Engine
from tests.support.checkpoints import CONTEXT, EOS, RECITAL, RECITED, TURN
from tests.support.passes import PLATFORMS, one_bucket, random_text

SAID = RECITAL[1 : RECITAL.index(EOS) + 1]


@pytest.fixture(scope="module")
def reciting(reciter):
    return Engine(reciter, drafter=reciter, num_speculative_tokens=5)


def test_the_end_of_text_inside_a_run(reciting):
    result = reciting.generate(":")
    assert (result.text, result.token_ids, result.finish_reason) == (RECITED + "012", SAID, "stop")
    assert (result.stats.rounds, result.stats.accepted) == (4, len(SAID) - 3)


@pytest.mark.parametrize("count", [1, 2, 6, 7, 11])
def test_a_length_limit_inside_a_run(reciting, count):
    result = reciting.generate(":", max_new_tokens=count)
    assert (result.token_ids, result.finish_reason) == (SAID[:count], "length")
    assert result.stats.tokens_per_round == count / -(-count // 6)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(reciting):
    result = reciting.generate(":", stop_token_ids=[ord("c"), ord("x")], max_new_tokens=3)
    assert (result.text, result.token_ids, result.finish_reason) == ("ab", list(b"abc"), "stop")


@pytest.mark.parametrize(
    ("stop", "text", "last"),
    [
        ("bc", "a", b"c"),
        ("é🙂", "abc ", "🙂".encode()),  # across two rounds
        (["c é", "bc "], "a", b" "),
        (["c", "abc"], "", b"c"),
        (["abd", "z<|turn|>0"], RECITED[:-1], b"0"),
        (["z0", "n|>01"], RECITED, b"1"),  # a special token counts, even if it is not shown
        ("2</s>", RECITED + "01", [EOS]),
    ],
)
def test_a_stop_string_inside_a_run(reciting, stop, text, last):
    pieces = list(reciting.stream(":", stop=stop))
    result = pieces[-1].result
    assert "".join(piece.text for piece in pieces) == result.text == text
    assert (result.token_ids, result.finish_reason) == (SAID[: SAID.index(last[-1]) + 1], "stop")


def test_text_that_only_begins_a_stop_string_is_given_in_the_end(reciting):
    pieces = reciting.stream(":", stop="bc!", max_new_tokens=3)
    assert "".join(piece.text for piece in pieces) == "abc"


def test_a_stop_string_may_begin_in_the_prompt_but_must_end_in_the_answer(reciting):
    assert reciting.generate("!:", stop="!:").token_ids == SAID
    result = reciting.generate(":", stop=":ab")
    assert (result.text, result.token_ids) == ("", list(b"ab"))


def test_ignore_eos_and_special_tokens(reciting):
    options = {"ignore_eos": True, "max_new_tokens": len(SAID) + 2}
    assert reciting.generate(":", **options).text == RECITED + "01234"
    shown = reciting.generate(":", skip_special_tokens=False, **options)
    assert shown.text == RECITED + "<|turn|>012</s>34"


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_that_is_a_special_token(reciting, skip):
    result = reciting.generate(":", stop="<|turn|>", skip_special_tokens=skip)
    assert (result.text, result.token_ids[-1], result.finish_reason) == (RECITED, TURN, "stop")


def test_the_minimum_length_counts_drafts(reciting):
    options = {"stop_token_ids": [TURN], "max_new_tokens": 30}
    before = SAID.index(TURN)
    assert reciting.generate(":", min_new_tokens=before, **options).token_ids[before:] == [TURN]
    assert reciting.generate(":", min_new_tokens=before + 1, **options).token_ids[before] != TURN
    assert reciting.generate(":", stop="b", min_new_tokens=2).token_ids == SAID


@pytest.mark.parametrize("platform", PLATFORMS)
def test_generation_reaches_the_last_position(tiny, plain, platform):
    engine = Engine(
        tiny, drafter=tiny, num_speculative_tokens=3, platform=one_bucket(platform), max_num_seqs=1
    )
    for room in (1, 2, 3, 4, 5, 10):
        prompt = random_text(CONTEXT - room)
        result = engine.generate(prompt, ignore_eos=True)
        assert (len(result.token_ids), result.finish_reason) == (room, "length")
        assert result.token_ids == plain.generate(prompt, ignore_eos=True).token_ids
