"""Sharing pages and taking them away changes no answer."""

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import Engine, Request
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.scheduling.kv_cache_manager import KVCacheManager, page_keys
from specjax.models.target import Capacity
from tests.support.drafters import Oracle
from tests.support.eagles import RandomEagle
from tests.support.passes import one_bucket, random_text

PREFIX = random_text(100)
OPTIONS = {"ignore_eos": True, "temperature": 0.7, "seed": 1}


def ids(results):
    return [result.token_ids for result in results]


@pytest.fixture
def prefilled(monkeypatch):
    """The prompt and the count of tokens, for each chunk that is read."""
    chunks, real = [], ModelRunner.prefill_chunk

    def prefill_chunk(self, leases):
        (lease,), before = leases, leases[0].cached
        seconds = real(self, leases)
        chunks.append((lease.generation.prompt, lease.cached - before))
        return seconds

    monkeypatch.setattr(ModelRunner, "prefill_chunk", prefill_chunk)
    return chunks


def test_a_prefix_is_computed_once(engine, plain, prefilled):
    prompts = [PREFIX + random_text(5, seed) for seed in range(1, 4)]
    results = engine.generate(prompts, n=2, max_new_tokens=9, **OPTIONS)
    assert [result.stats.shared_tokens for result in results] == [0] + [96] * 5
    assert sum(count for _, count in prefilled) == 96 + 6 * 8
    for result in results:
        plain._scheduler.start_over()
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
        engine._scheduler.start_over()
        alone = engine.generate(prompt, max_new_tokens=40, **options)
        engine._scheduler.start_over()
        engine.generate(PREFIX + PREFIX, max_new_tokens=9)
        after = engine.generate(prompt, max_new_tokens=40, **options)
        assert after.stats.shared_tokens == (alike - (kind == "eagle")) // 32 * 32
        assert (after.token_ids, after.stats.accepted) == (alone.token_ids, alone.stats.accepted)


def test_a_drafter_that_states_no_lookahead_is_shown_every_prompt(tiny):
    class Paged(Oracle):
        def init_state(self, capacity):
            return jnp.zeros(capacity.pages)

    engine = Engine(tiny, drafter=Paged([PREFIX], 259), num_speculative_tokens=1, max_num_seqs=1)
    results = engine.generate(PREFIX, n=2, max_new_tokens=1)
    assert [result.stats.shared_tokens for result in results] == [0, 0]


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.long)])
def test_when_pages_run_out_the_newest_waits_and_none_starves(
    tiny, tiny_draft, plain, prefilled, platform
):
    prompts = [random_text(length, length) for length in (20, 30, 40, 150, 5, 6, 7, 8)]
    requests = [Request(prompt, max_new_tokens=160 - len(prompt)) for prompt in prompts]
    expected = ids(plain.generate(requests, **OPTIONS))
    prefilled.clear()
    engine = Engine(
        tiny,
        drafter=tiny_draft,
        num_speculative_tokens=3,
        platform=one_bucket(platform),
        max_model_len=160,
        max_num_seqs=4,
        cache_bytes={"cpu": 560_000, "reference": 210_000}[platform],
    )
    assert ids(engine.generate(requests, **OPTIONS)) == expected
    read = [prompts.index(prompt) for prompt, _ in prefilled]
    assert read.count(0) == 1 < read.count(2)
    assert list(dict.fromkeys(read)) == list(range(8))


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 1), min_size=1, max_size=12))))
def test_no_page_is_lost_or_holds_two_texts(steps):
    allocator, leases, held = KVCacheManager(Capacity(12, 2, 5), 0, most_idle=3), [], {}
    for action, text in steps:
        if action == 0 and leases:
            allocator.release(leases.pop(len(text) % len(leases)))
        elif action == 1 and leases:
            allocator.grow(leases[0], 2 * len(leases[0].pages) + 1)
            held[leases[0].pages[-1]] = None
        elif lease := allocator.lease(None, len(text) + 1, page_keys(text, 2, 1), 0):
            for number, page in enumerate(lease.pages):
                if 2 * number < lease.shared:
                    assert held[page] == text[: 2 * number + 3]
                else:
                    assert all(page not in other.pages for other in leases)
                    held[page] = text[: 2 * number + 3]
            allocator.publish(lease)
            leases.append(lease)
        in_use = {page for lease in leases for page in lease.pages}
        assert sorted([*in_use, *allocator.free_pages, *allocator.idle_pages]) == [*range(1, 12)]
