"""Options and log-probabilities, against sampling written in the usual way."""

import numpy as np
import pytest
from scipy import special

from specjax import Engine, Request
from tests.support.checkpoints import VOCAB, edit_json, write_checkpoint
from tests.support.drafters import Oracle
from tests.support.passes import PLATFORMS, Model, random_text
from tests.support.sampling import distribution

PROMPT, LENGTH = [3, 1, 4, 1, 5], 30
LONG = {"max_new_tokens": LENGTH, "ignore_eos": True}
# So few tokens are likely that each round repeats some, on the accepted branch and beside it.
FEW_TOKENS = {"logit_bias": dict.fromkeys(range(6), 12.0)}
PENALTIES = [
    {"repetition_penalty": 1.2},
    {"frequency_penalty": 0.7},
    {"presence_penalty": 1.9},
    {"frequency_penalty": -0.05, "presence_penalty": 1.0, "repetition_penalty": 0.95},
    {"min_new_tokens": 14, "stop_token_ids": [0, 1, 2, 3], "frequency_penalty": 0.5},
]


@pytest.fixture(scope="module")
def logits_after(tiny):
    model = Model(tiny)
    return lambda text: model.logits(text + [0] * (64 - len(text)))[len(text) - 1]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_penalties_follow_the_accepted_branch(tiny, logits_after, platform):
    answers = [[] for _ in PENALTIES]
    for answer, options in zip(answers, PENALTIES, strict=True):
        while len(answer) < LENGTH and not {*answer} & {*options.get("stop_token_ids", ())}:
            logits = logits_after(PROMPT + answer)
            answer += [int(distribution(logits, PROMPT, answer, **options, **FEW_TOKENS).argmax())]

    oracle = Oracle([PROMPT + answer for answer in answers], vocab_size=6)
    tree = [(0,), (1,), (0, 0), (1, 0), (1, 1), (1, 1, 0), (1, 1, 1)]
    engine = Engine(tiny, drafter=oracle, tree=tree, platform=platform, max_num_seqs=1)
    requests = [Request(PROMPT, seed=seed, **options) for seed, options in enumerate(PENALTIES)]
    results = engine.generate(requests, **LONG, **FEW_TOKENS)
    assert [result.token_ids for result in results] == answers
    assert all(result.stats.tokens_per_round > 2 for result in results)


@pytest.mark.parametrize("rule", ["match", "rejection", "block"])
def test_logprobs_of_accepted_corrected_and_bonus_tokens(tiny, tiny_draft, logits_after, rule):
    engine = Engine(tiny, drafter=tiny_draft, num_speculative_tokens=2, acceptance=rule)
    options = {"temperature": 1.3, "repetition_penalty": 1.3, "seed": 0, "logprobs": 3}
    pieces = list(engine.stream(PROMPT, max_new_tokens=55, ignore_eos=True, **options))
    assert {len(piece.token_ids) for piece in pieces} == {1, 2, 3}

    result = pieces[-1].result
    for place, (token, found) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        raw = special.log_softmax(logits_after(PROMPT + result.token_ids[:place]))
        assert found.logprob == pytest.approx(raw[token], abs=1e-5)
        assert list(found.top) == np.argsort(-raw)[:3].tolist()
        assert list(found.top.values()) == pytest.approx(np.sort(raw)[:-4:-1], abs=1e-5)


def test_logprobs_are_given_only_when_asked_for(engine):
    none, zero = engine.generate([Request(PROMPT), Request(PROMPT, logprobs=0)], max_new_tokens=2)
    assert none.logprobs is None
    assert [entry.top for entry in zero.logprobs] == [{}, {}]


def test_top_k_of_zero_or_minus_one_is_off(engine):
    def answer(**options):
        return engine.generate(PROMPT, temperature=1, seed=5, **LONG, **options).token_ids

    assert answer(top_k=0) == answer(top_k=-1) == answer(top_k=VOCAB + 1) == answer()
    assert answer(top_k=1) == engine.generate(PROMPT, **LONG).token_ids != answer()


def test_a_bias_of_minus_infinity_bans_a_token(engine):
    first = engine.generate(PROMPT, **LONG).token_ids[0]
    assert first not in engine.generate(PROMPT, logit_bias={first: -np.inf}, **LONG).token_ids


def test_seeds(engine):
    def run(prompts, **options):
        return engine.generate(prompts, temperature=1, **LONG, **options)

    results = run([PROMPT, PROMPT], seed=7, n=2)
    assert results[0].seed == 7
    assert len({tuple(result.token_ids) for result in results}) == 4
    assert [r.token_ids for r in run([PROMPT] * 4, seed=7)] == [r.token_ids for r in results]
    assert [r.seed for r in run([Request(PROMPT, seed=3)] * 2, seed=7)] == [3, 3]

    unseeded = [run(PROMPT), run(PROMPT)]
    assert unseeded[0].token_ids != unseeded[1].token_ids
    for result in (*results, *unseeded, run(PROMPT, seed=2**64 - 1)):
        assert run(PROMPT, seed=result.seed).token_ids == result.token_ids


def test_unset_options_follow_the_checkpoint(tmp_path, plain):
    own = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "max_new_tokens": 12}
    edit_json(write_checkpoint(tmp_path) / "generation_config.json", do_sample=True, **own)
    engine, prompt = Engine(tmp_path, drafter=None, max_num_seqs=1), random_text(9)
    for given in ({}, {"temperature": 0}, {"top_k": 0, "max_new_tokens": 20}):
        expected = plain.generate(prompt, seed=1, **own | given)
        assert engine.generate(prompt, seed=1, **given).token_ids == expected.token_ids
