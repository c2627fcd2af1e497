"""Log-probabilities of prompts and answers, raw and processed."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from specjax import Engine, Request, SpecjaxError
from specjax.core.parallel.devices import OneDevice
from tests.support.checkpoints import VOCAB
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket, random_text

PROMPTS = [random_text(length, seed=length) for length in (150, 1, 40, 2)]
SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.fixture(scope="module", params=["cpu", "reference"])
def drafting(request, engine, tiny, tiny_draft):
    if request.param == "cpu":
        return engine
    platform = replace(one_bucket("reference"), max_chunks=3)
    return Engine(tiny, drafter=tiny_draft, tree=[(0,), (1,)], platform=platform, max_num_seqs=3)


def check_entry(entry, token, expected, count):
    """`expected` has every token's log-probability."""
    best = np.sort(expected[np.isfinite(expected)])[::-1][:count]
    assert entry.logprob == pytest.approx(expected[token], abs=2e-4)
    np.testing.assert_allclose(list(entry.top.values()), best, atol=2e-4)
    np.testing.assert_allclose(list(entry.top.values()), expected[list(entry.top)], atol=2e-4)


def check_prompt(result, logits, count):
    assert result.prompt_logprobs[0] is None
    rows = log_softmax(logits, axis=-1)[:-1]
    for entry, token, row in zip(
        result.prompt_logprobs[1:], result.prompt_token_ids[1:], rows, strict=True
    ):
        check_entry(entry, token, row, count)


def test_prompts_are_scored_whole_whatever_is_cached_or_in_the_batch(drafting, tiny):
    drafting.generate(PROMPTS[0], max_new_tokens=1)
    counts = [3, 0, VOCAB, 40]
    requests = [Request(p, prompt_logprobs=k) for p, k in zip(PROMPTS, counts, strict=True)]
    other, *results = drafting.generate(
        [Request("Hi", max_new_tokens=9), *requests], max_new_tokens=0
    )
    assert other.prompt_logprobs is None
    for result, count in zip(results, counts, strict=True):
        assert (result.token_ids, result.text, result.finish_reason) == ([], "", "length")
        check_prompt(result, TargetEquations(tiny).logits(result.prompt_token_ids), count)


def test_a_preempted_prompt_is_scored_once(tiny, plain):
    engine = Engine(tiny, drafter=None, platform=one_bucket("cpu"), max_num_seqs=2)
    engine.add_request(PROMPTS[0], prompt_logprobs=1, max_new_tokens=0)
    assert engine.step() == []
    engine.with_core(lambda core: core.reset())
    pieces = []
    while not pieces:
        pieces = engine.step()
    expected = plain.generate(PROMPTS[0], prompt_logprobs=1, max_new_tokens=2)
    assert pieces[0].result.prompt_logprobs == expected.prompt_logprobs


def test_only_a_few_numbers_for_each_token_come_to_the_host(engine, monkeypatch):
    widths = []
    fetch = OneDevice.fetch

    def watched(self, arrays):
        widths.extend(array.shape[-1] for array in arrays if array.ndim == 3)
        return fetch(self, arrays)

    monkeypatch.setattr(OneDevice, "fetch", watched)
    engine.generate(PROMPTS[2], logprobs=5, prompt_logprobs=5, max_new_tokens=5)
    assert set(widths) == {32}


def test_processed_greedy_scores_have_penalties_and_bans_but_no_filter(drafting, tiny):
    options = {"logit_bias": {5: -np.inf, 6: 3.0}, "top_k": 2, "max_new_tokens": 4}
    requests = [Request(PROMPTS[2], logprobs_mode=mode) for mode in ("processed", "raw")]
    processed, raw = drafting.generate(requests, logprobs=VOCAB, ignore_eos=True, **options)
    logits = TargetEquations(tiny).logits(PROMPTS[2] + raw.token_ids)[-5:-1].astype(np.float64)
    for place, token in enumerate(raw.token_ids):
        check_entry(raw.logprobs[place], token, log_softmax(logits[place]), VOCAB)
        logits[place, [5, 6]] += [-np.inf, 3]
        check_entry(processed.logprobs[place], token, log_softmax(logits[place]), VOCAB)


@pytest.mark.torch
def test_each_is_that_of_transformers(drafting, tiny):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(SAMPLING["repetition_penalty"]),
            transformers.TemperatureLogitsWarper(SAMPLING["temperature"]),
            transformers.TopKLogitsWarper(SAMPLING["top_k"]),
            transformers.TopPLogitsWarper(SAMPLING["top_p"]),
        ]
    )
    options = {"logprobs": 60, "prompt_logprobs": 5, "max_new_tokens": 25, "ignore_eos": True}
    modes = ["processed", "raw", "processed", "raw"]
    requests = [Request(p, logprobs_mode=mode) for p, mode in zip(PROMPTS, modes, strict=True)]
    results = drafting.generate(requests, seed=0, **SAMPLING, **options)
    assert sum(result.stats.accepted for result in results) > 0
    for result, mode in zip(results, modes, strict=True):
        start = len(result.prompt_token_ids)
        text = torch.tensor([result.prompt_token_ids + result.token_ids])
        logits = model(text).logits
        check_prompt(result, logits[0, :start].numpy(), 5)
        for place, (entry, token) in enumerate(zip(result.logprobs, result.token_ids, strict=True)):
            scores = logits[:, start + place - 1]
            if mode == "processed":
                scores = processors(text[:, : start + place], scores.clone())
            check_entry(entry, token, scores[0].log_softmax(-1).numpy(), 60)


def test_an_answer_that_a_job_has_saved_keeps_both_kinds(plain):
    options = {"logprobs": 2, "prompt_logprobs": 2, "max_new_tokens": 3, "seed": 0}
    (saved,), _ = plain.prepare(PROMPTS[2], options, "a test")
    plain.add_prepared([saved])
    while plain.has_unfinished_requests():
        plain.step()
    (restored,), _ = plain.prepare(PROMPTS[2], options, "a test")
    restored.restore(json.loads(json.dumps(saved.progress())))
    assert replace(restored.result, stats=None) == replace(saved.result, stats=None)


def test_a_prompt_without_an_answer_may_fill_the_context(tiny):
    engine = Engine(tiny, drafter=None, max_model_len=40, max_num_seqs=1)
    result = engine.generate(PROMPTS[2], prompt_logprobs=0, max_new_tokens=0)
    check_prompt(result, TargetEquations(tiny).logits(PROMPTS[2]), 0)
    with pytest.raises(SpecjaxError, match="must fit"):
        engine.generate(PROMPTS[2], max_new_tokens=1)
