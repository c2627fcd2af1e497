"""Sharing pages and taking them away changes no answer."""

import jax.numpy as jnp
import pytest

from specjax import Engine, Request
from tests.support.drafters import Oracle
from tests.support.eagles import RandomEagle
from tests.support.engines import (
    chunks_of,
    core_of,
    record_batches,
)
from tests.support.passes import one_bucket, random_text

PREFIX = random_text(100)
OPTIONS = {"ignore_eos": True, "temperature": 0.7, "seed": 1}


def ids(results):
    return [result.token_ids for result in results]


@pytest.fixture
def batches(monkeypatch):
    return record_batches(monkeypatch)


def test_a_prefix_is_computed_once(engine, plain, batches):
    prompts = [PREFIX + random_text(5, seed) for seed in range(1, 4)]
    results = engine.generate(prompts, n=2, max_new_tokens=9, **OPTIONS)
    assert [result.stats.shared_tokens for result in results] == [0] + [96] * 5
    assert sum(chunk.size for chunk in chunks_of(batches)) == 96 + 6 * 8
    for result in results:
        core_of(plain).reset()
        options = OPTIONS | {"seed": result.seed, "max_new_tokens": 9}
        assert plain.generate(result.prompt_token_ids, **options).token_ids == result.token_ids


@pytest.mark.parametrize("kind", ["draft model", "eagle"])
def test_a_drafter_drafts_as_well_after_a_shared_prefix(tiny, tiny_draft, tmp_path, kind):
    drafter = RandomEagle(tiny, 1).save(tmp_path) if kind == "eagle" else tiny_draft
    engine = Engine(
        tiny, drafter=drafter, num_speculative_tokens=2, acceptance="rejection", max_num_seqs=1
    )
    # Under this rule the sample depends on the drafts. The texts part at a page's edge and by it.
    for alike in (63, 64, 65, 100):
        prompt, options = PREFIX[:alike] + random_text(9, 1), OPTIONS | {"temperature": 1}
        core_of(engine).reset()
        alone = engine.generate(prompt, max_new_tokens=40, **options)
        core_of(engine).reset()
        engine.generate(PREFIX + PREFIX, max_new_tokens=9)
        after = engine.generate(prompt, max_new_tokens=40, **options)
        assert after.stats.shared_tokens == (alike - (kind == "eagle")) // 32 * 32
        assert (after.token_ids, after.stats.accepted) == (alone.token_ids, alone.stats.accepted)


@pytest.mark.parametrize("kind", ["draft model", "eagle"])
def test_a_chats_next_turn_finds_the_last_answer_in_the_cache(tiny, tiny_draft, tmp_path, kind):
    drafter = RandomEagle(tiny, 1).save(tmp_path) if kind == "eagle" else tiny_draft
    engine = Engine(
        tiny, drafter=drafter, num_speculative_tokens=2, acceptance="rejection", max_num_seqs=1
    )
    options = OPTIONS | {"temperature": 1, "max_new_tokens": 90, "logprobs": 0}
    first = engine.generate(PREFIX[:10], **options)
    prompt = first.prompt_token_ids + first.token_ids + random_text(9, 1)
    cached = engine.generate(prompt, **options)
    core_of(engine).reset()
    fresh = engine.generate(prompt, **options)
    assert (cached.stats.shared_tokens, fresh.stats.shared_tokens) == (96, 0)
    assert (cached.token_ids, cached.logprobs) == (fresh.token_ids, fresh.logprobs)
    assert cached.stats.accepted == fresh.stats.accepted


def test_a_drafter_that_states_no_lookahead_is_shown_every_prompt(tiny):
    class Paged(Oracle):
        def init_state(self, capacity):
            return jnp.zeros(capacity.pages)

    engine = Engine(tiny, drafter=Paged([PREFIX], 259), num_speculative_tokens=1, max_num_seqs=1)
    results = engine.generate(PREFIX, n=2, max_new_tokens=1)
    assert [result.stats.shared_tokens for result in results] == [0, 0]


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.long)])
def test_when_pages_run_out_the_newest_waits_and_none_starves(
    tiny, tiny_draft, plain, batches, platform
):
    prompts = [random_text(length, length) for length in (20, 30, 40, 150, 5, 6, 7, 8)]
    requests = [Request(prompt, max_new_tokens=160 - len(prompt)) for prompt in prompts]
    expected = ids(plain.generate(requests, **OPTIONS))
    batches.clear()
    engine = Engine(
        tiny,
        drafter=tiny_draft,
        num_speculative_tokens=3,
        platform=one_bucket(platform, mixed=platform == "cpu"),
        max_model_len=160,
        max_num_seqs=4,
        cache_bytes={"cpu": 560_000, "reference": 210_000}[platform],
    )
    assert ids(engine.generate(requests, **OPTIONS)) == expected
    read = [prompts.index(chunk.running.request.prompt) for chunk in chunks_of(batches)]
    assert read.count(0) == 1 < read.count(2)
    assert list(dict.fromkeys(read)) == list(range(8))
