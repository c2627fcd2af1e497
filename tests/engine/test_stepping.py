"""`add_request`, `step` and `abort_request`, and the calls for asyncio."""

import asyncio
from collections import defaultdict

import pytest

from specjax import Request, SpecjaxError
from specjax.engine.runner.model_runner import ModelRunner
from tests.support.engines import check_nothing_is_held, core_of, record_batches
from tests.support.passes import random_text

PROMPTS = [random_text(length, seed=length) for length in (150, 3, 40, 9, 70, 21)]
OPTIONS = {"max_new_tokens": 20, "ignore_eos": True, "temperature": 0.8, "seed": 3, "logprobs": 1}


@pytest.fixture(scope="module")
def answers(plain):
    return plain.generate([Request(prompt, seed=3) for prompt in PROMPTS], **OPTIONS)


def finish(engine):
    """The pieces of each answer, by request id and index."""
    pieces = defaultdict(list)
    while engine.has_unfinished_requests():
        for piece in engine.step():
            pieces[piece.request_id, piece.index].append(piece)
    return pieces


def check_pieces(pieces, expected):
    assert [piece.result is None for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    assert "".join(piece.text for piece in pieces) == pieces[-1].result.text == expected.text
    assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs] == expected.logprobs


def test_stepping_gives_the_answers_of_generate(engine, answers):
    ids = [engine.add_request(prompt, **OPTIONS) for prompt in PROMPTS]
    pieces = finish(engine)
    for request_id, expected in zip(ids, answers, strict=True):
        check_pieces(pieces[request_id, 0], expected)
    assert engine.step() == []


def test_a_step_is_one_pass(engine, monkeypatch):
    batches = record_batches(monkeypatch)
    engine.add_request(PROMPTS[1], **OPTIONS)
    assert engine.step() == []
    engine.add_request(random_text(9, 77), **OPTIONS)
    assert len(engine.step()) == 1
    assert [(bool(b.prefill), bool(b.round)) for b in batches] == [(True, False), (True, True)]
    finish(engine)


def test_the_answers_of_one_request_have_an_index(engine):
    request_id = engine.add_request(PROMPTS[2], n=3, **OPTIONS)
    pieces = finish(engine)
    for index, expected in enumerate(engine.generate(PROMPTS[2], n=3, **OPTIONS)):
        check_pieces(pieces[request_id, index], expected)


def test_an_aborted_request_keeps_its_tokens(engine, answers):
    running, other = (engine.add_request(prompt, **OPTIONS) for prompt in PROMPTS[1:3])
    early = [piece for _ in range(3) for piece in engine.step() if piece.request_id == running]
    waiting = engine.add_request(PROMPTS[0], **OPTIONS)
    for request_id in (running, waiting, running):
        engine.abort_request(request_id)

    pieces = finish(engine)
    (last,), (only,) = pieces[running, 0], pieces[waiting, 0]
    tokens = [token for piece in early for token in piece.token_ids]
    assert (last.result.finish_reason, last.result.token_ids) == ("abort", tokens)
    assert tokens == answers[1].token_ids[: len(tokens)] != []
    assert (only.result.finish_reason, only.result.token_ids) == ("abort", [])
    assert pieces[other, 0][-1].result.token_ids == answers[2].token_ids
    engine.abort_request(other)
    assert not engine.has_unfinished_requests()
    check_nothing_is_held(core_of(engine).scheduler)


def test_another_call_takes_no_pieces_away(engine, answers):
    request_id = engine.add_request(PROMPTS[1], **OPTIONS)
    engine.generate(PROMPTS[3], max_new_tokens=99, ignore_eos=True)
    check_pieces(finish(engine)[request_id, 0], answers[1])


def test_bad_calls_are_refused_and_queue_nothing(engine):
    with pytest.raises(SpecjaxError, match="one prompt"):
        engine.add_request(["a", "b"])
    with pytest.raises(SpecjaxError, match="temperature must"):
        engine.add_request("a", temperature=-1)
    for request_id in (10**6, -1, "0", None, []):
        with pytest.raises(SpecjaxError, match="No request has the id"):
            engine.abort_request(request_id)
    assert not engine.has_unfinished_requests()


async def collected(stream):
    return [piece async for piece in stream]


def test_tasks_are_batched_together(engine, answers, monkeypatch):
    batches = record_batches(monkeypatch)

    async def main():
        calls = [engine.agenerate(prompt, **OPTIONS) for prompt in PROMPTS[:3]]
        streams = [collected(engine.astream(prompt, **OPTIONS)) for prompt in PROMPTS[3:]]
        return await asyncio.gather(*calls, *streams)

    found = asyncio.run(main())
    assert [each.token_ids for each in found[:3]] == [each.token_ids for each in answers[:3]]
    for pieces, expected in zip(found[3:], answers[3:], strict=True):
        check_pieces(pieces, expected)
    assert max(len(batch.round.requests) for batch in batches if batch.round) > 1


def test_a_cancelled_task_and_a_closed_stream_leak_nothing(engine):
    endless = {"ignore_eos": True, "n": 1}

    async def main():
        task = asyncio.create_task(engine.agenerate(PROMPTS * 50, **endless))
        while not engine.with_core(lambda core: len(core.scheduler.running)):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        stream = engine.astream(PROMPTS[1], **endless)
        await anext(stream)
        await stream.aclose()

    asyncio.run(main())
    check_nothing_is_held(core_of(engine).scheduler)


def test_a_step_that_fails_is_raised_in_a_stream_whose_reader_was_busy(engine, monkeypatch):
    launch = ModelRunner.launch

    def failing(self, batch):
        if batch.round and len(batch.round.requests[0].request.tokens) > 8:
            raise MemoryError
        return launch(self, batch)

    async def main():
        async for _ in engine.astream(PROMPTS[1], **OPTIONS):
            while engine.with_core(lambda core: len(core.scheduler.running)):
                await asyncio.sleep(0)

    monkeypatch.setattr(ModelRunner, "launch", failing)
    with pytest.raises(MemoryError):
        asyncio.run(main())
    check_nothing_is_held(core_of(engine).scheduler)


def test_an_interrupted_step_loses_no_piece(engine, answers, monkeypatch):
    request_id = engine.add_request(PROMPTS[1], **OPTIONS)
    with_core = engine.with_core

    def interrupted(function):
        with_core(function)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine, "with_core", interrupted)
        for _ in range(30):
            with pytest.raises(KeyboardInterrupt):
                engine.step()
    check_pieces(finish(engine)[request_id, 0], answers[1])
