"""The scheduler against a fake runner, so that nothing is compiled."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.decode.suspension import CATCH_UP_TOKENS
from specjax.engine.policy.draft_shapes import PLAIN
from specjax.engine.policy.policy import Plan
from specjax.engine.scheduling.kv_cache_manager import KVCacheManager, PageKeys
from specjax.models.target import Capacity
from tests.support.engines import check_nothing_is_held, chunks_of
from tests.support.fake_runner import BUDGET, CHAIN, expected_answer, fake_core, make_request, run
from tests.support.passes import random_text


def distinct_prompt(number, length):
    return [10 + number] * length


def test_one_step_prefills_many_prompts_within_the_budget():
    requests = [make_request(distinct_prompt(n, 6)) for n in range(4)]
    first, second, *_ = run(fake_core(), requests)
    assert [chunk.size for chunk in first.prefill.chunks] == [5, 5, 5, 1]
    assert first.round is None
    assert [(chunk.start, chunk.size) for chunk in second.prefill.chunks] == [(1, 4)]
    assert [running.request for running in second.round.requests] == requests[:3]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_long_prompt_never_stalls_a_running_answer(overlaps):
    core = fake_core(overlaps=overlaps)
    answer = make_request([1, 2], max_new_tokens=50)
    core.add([answer])
    core.step()
    long = make_request(distinct_prompt(0, 3 * BUDGET + 2))
    core.add([long])
    while not long.tokens:
        before = len(answer.tokens)
        core.step()
        assert len(answer.tokens) > before


def test_without_mixed_passes_new_prompts_go_first_and_rounds_go_between_chunks():
    core = fake_core(mixes_prefill=False, max_chunks=1)
    lengths = [3, 3, 2 * BUDGET + 2]
    batches = run(core, [make_request(distinct_prompt(n, size)) for n, size in enumerate(lengths)])
    kinds = [(bool(batch.prefill), bool(batch.round)) for batch in batches[:6]]
    assert kinds == [(True, False)] * 3 + [(True, True)] * 2 + [(False, True)]


def test_a_shared_prefix_is_prefilled_once_and_holds_up_no_other_prompt():
    requests = [make_request(distinct_prompt(n, 6)) for n in (0, 0, 1, 1)]
    first, second, *_ = run(fake_core(), requests)
    assert [chunk.running.request for chunk in first.prefill.chunks] == requests[0::2]
    assert [(chunk.start, chunk.size) for chunk in second.prefill.chunks] == [(4, 1), (4, 1)]
    assert [request.result.stats.shared_tokens for request in requests] == [0, 4, 0, 4]


@pytest.mark.parametrize(
    ("drafter_has_pages", "pause", "shared"),
    [(False, 45, 48), (True, 45, 8), (True, CATCH_UP_TOKENS + 1, 8), (True, CATCH_UP_TOKENS, 48)],
)
def test_an_answer_is_cached_as_far_as_a_paged_drafter_has_seen_it(
    drafter_has_pages, pause, shared
):
    core = fake_core(shapes=(PLAIN, CHAIN), drafter_has_pages=drafter_has_pages)
    shapes = itertools.chain([PLAIN] * pause, itertools.repeat(CHAIN))
    core.scheduler.planner.policy.plan = lambda *arguments: Plan(next(shapes), None)
    first = make_request(random_text(9), max_new_tokens=41)
    run(core, [first])
    second = make_request(first.prompt + first.tokens + [1])
    run(core, [second])
    assert second.result.stats.shared_tokens == shared


def test_when_pages_run_out_the_newest_is_preempted_and_no_one_overtakes_it():
    requests = [make_request(distinct_prompt(n, 4), max_new_tokens=40) for n in range(6)]
    batches = run(fake_core(pages=17), requests)
    starts = [requests.index(c.running.request) for c in chunks_of(batches) if c.is_first]
    assert starts.count(0) == 1 < starts.count(1)
    assert list(dict.fromkeys(starts)) == list(range(6))
    assert [request.tokens for request in requests] == list(map(expected_answer, requests))


def test_replicas_share_the_load():
    requests = [make_request(distinct_prompt(n, 3)) for n in range(6)]
    _, second, *_ = run(fake_core(replicas=3), requests)
    assert list(map(len, second.round.by_replica)) == [2, 2, 2]


def test_an_answer_of_no_tokens_takes_no_round():
    request = make_request([1, 2, 3], max_new_tokens=0)
    assert [batch.round for batch in run(fake_core(overlaps=True), [request])] == [None]
    assert (request.result.finish_reason, request.tokens) == ("length", [])


def test_a_pipeline_shares_the_requests_out_among_its_stages():
    requests = [make_request(distinct_prompt(n, 2), max_new_tokens=40) for n in range(12)]
    batches = run(fake_core(seats=12, pages=200, stages=3), requests)
    for start in range(10, 20):
        in_flight = [each.round.requests for each in batches[start : start + 3]]
        assert list(map(len, in_flight)) == [4, 4, 4]
        assert len({running for own in in_flight for running in own}) == 12


def test_a_request_keeps_its_pages_until_its_batch_has_left_the_pipeline():
    core = fake_core(seats=2, pages=8, stages=4)
    first = make_request([1] * 20, max_new_tokens=9)
    core.add([first])
    while not first.tokens:
        core.step()
    core.abort([first])
    assert core.scheduler.managers[0].num_running == 1
    second = make_request([2] * 24, max_new_tokens=3)
    run(core, [second])
    assert second.tokens == expected_answer(second)
    check_nothing_is_held(core.scheduler)


@pytest.mark.parametrize(("recurrent", "gap"), [(False, 1), (True, 3)])
def test_chunks_follow_each_other_into_a_pipeline_unless_the_model_is_recurrent(recurrent, gap):
    answers = [make_request(distinct_prompt(n, 2), max_new_tokens=50) for n in range(3)]
    core = fake_core(seats=9, stages=3, recurrent=recurrent)
    core.add(answers)
    while not all(each.tokens for each in answers):
        core.step()
    batches = run(core, [make_request(distinct_prompt(3, 2 * BUDGET + 2))])
    with_chunks = [number for number, batch in enumerate(batches) if batch.prefill]
    assert with_chunks == [0, gap, 2 * gap]


PROMPTS = st.tuples(
    st.integers(0, 2), st.integers(0, 30), st.lists(st.integers(0, 1), min_size=1, max_size=9)
)
EVENTS = st.one_of(
    st.tuples(st.just("add"), PROMPTS, st.integers(0, 40), st.sampled_from([(), (0,)])),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("abort"), st.integers(0, 20)),
    st.tuples(st.just("reset")),
)
CORES = st.fixed_dictionaries(
    {
        "seats": st.integers(1, 5),
        "pages": st.sampled_from([16, 20, 100]),
        "replicas": st.integers(1, 2),
        "shapes": st.sampled_from([(CHAIN,), (PLAIN, CHAIN)]),
        "overlaps": st.booleans(),
        "stages": st.sampled_from([1, 1, 2, 4]),
        "recurrent": st.sampled_from([False, False, True]),
        "prefill_pays_by_token": st.booleans(),
        "skips_padding": st.booleans(),
        "mixes_prefill": st.booleans(),
        "max_shared_chunk": st.sampled_from([None, BUDGET // 4, BUDGET]),
        "free_context_tokens": st.sampled_from([0, 128]),
    }
)


@settings(max_examples=300)
@given(CORES, st.lists(EVENTS, min_size=8, max_size=40))
def test_whatever_happens_answers_are_right_and_no_page_is_lost(options, events):
    core = fake_core(**options)
    requests = []
    for kind, *arguments in events:
        if kind == "add":
            (family, shared, own), max_new_tokens, stops = arguments
            requests.append(
                make_request(random_text(30, family)[:shared] + own, max_new_tokens, stops)
            )
            core.add(requests[-1:])
        elif kind == "step":
            for _ in range(arguments[0]):
                core.step()
        elif kind == "abort":
            core.abort(requests[arguments[0] :][:1])
        else:
            core.reset()
    run(core)

    check_nothing_is_held(core.scheduler)
    for request in requests:
        expected = expected_answer(request)
        if request.result.finish_reason == "abort":
            expected = expected[: len(request.tokens)]
        assert request.result.token_ids == expected
    for batch in core.runner.batches:
        for chunks in batch.prefill.by_replica if batch.prefill else ():
            shape = batch.prefill.shape
            assert len(chunks) <= shape.chunks
            assert max((chunk.size for chunk in chunks), default=0) <= shape.rows
            assert sum(chunk.size for chunk in chunks) <= shape.tokens <= BUDGET


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 1), min_size=1, max_size=12))))
def test_no_page_is_lost_or_holds_two_texts_or_two_lookaheads(steps):
    manager = KVCacheManager(Capacity(12, 2, 5), 0, max_idle_pages=3)
    everyone = []
    held = {}
    for action, text in steps:
        keys = PageKeys(page_size=2, lookahead=1)
        keys.update(make_request(text))
        if action == 0 and everyone:
            manager.free(everyone.pop(len(text) % len(everyone)))
        elif action == 1 and everyone:
            manager.grow(everyone[0], 2 * len(everyone[0].pages) + 1)
            held[everyone[0].pages[-1]] = None
        elif running := manager.allocate(None, len(text) + 1, manager.cached_pages(keys.keys)):
            for number, page in enumerate(running.pages):
                if 2 * number < running.num_cached_tokens:
                    assert held[page] == text[: 2 * number + 3]
                else:
                    assert all(page not in other.pages for other in everyone)
                    held[page] = text[: 2 * number + 3]
            running.page_keys = keys
            manager.publish(running, len(text) - 1)
            everyone.append(running)
        in_use = {page for running in everyone for page in running.pages}
        assert sorted([*in_use, *manager.free_pages, *manager.idle_pages]) == [*range(1, 12)]


def test_a_step_that_is_read_after_a_pause_is_not_timed(monkeypatch):
    core = fake_core(overlaps=True)
    core.add([make_request([1, 2])])
    now = 0.0
    monkeypatch.setattr("specjax.engine.core.time.perf_counter", lambda: now)
    core.step()
    read_at_once = core.in_flight[0]
    core.step()
    read_late = core.in_flight[0]
    now += 1
    core.step()
    assert (read_at_once.time_is_unknown, read_late.time_is_unknown) == (False, True)
