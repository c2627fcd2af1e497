"""An engine that is shared, interrupted or given up on goes on giving the right answers."""

import asyncio
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import specjax
from specjax import Engine, Request, SpecjaxError
from specjax.engine import convenience
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.runner.lowering import Lowering
from specjax.engine.runner.model_runner import ModelRunner
from tests.support.checkpoints import RECITAL, edit_tensors, write_reciter
from tests.support.engines import (
    check_nothing_is_held,
    core_of,
    record_batches,
)
from tests.support.passes import PLATFORMS, one_bucket, random_text

PROMPTS = [random_text(length, seed=length) for length in (150, 3, 40, 9, 70, 21)]
OPTIONS = {"max_new_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def answers(plain):
    return [result.token_ids for result in plain.generate(PROMPTS, **OPTIONS)]


def check_idle_and_sound(engine, answers):
    check_nothing_is_held(core_of(engine).scheduler)
    assert [result.token_ids for result in engine.generate(PROMPTS, **OPTIONS)] == answers


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.token_ids]


def test_abandoned_streams_leak_nothing(engine, answers):
    closed, dropped, unread = (engine.stream(prompt, **OPTIONS) for prompt in PROMPTS[:3])
    next(closed), next(dropped)
    closed.close()
    del dropped
    check_idle_and_sound(engine, answers)
    assert tokens_of(unread) == answers[2]


@pytest.mark.parametrize(
    ("owner", "method"),
    [(ModelRunner, "launch"), (ModelRunner, "collect"), (RequestState, "_append")],
)
def test_a_step_that_fails_loses_only_its_own_call(engine, answers, monkeypatch, owner, method):
    bystander = engine.stream(PROMPTS[1], **OPTIONS)
    first, real = next(bystander), getattr(owner, method)

    def failing(self, *arguments, **options):
        result = real(self, *arguments, **options)
        if owner is ModelRunner or self.prompt == PROMPTS[0]:
            raise MemoryError
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, failing)
        with pytest.raises(MemoryError):
            list(engine.stream(PROMPTS[0], **OPTIONS))
    assert tokens_of([first, *bystander]) == answers[1]
    check_idle_and_sound(engine, answers)


def test_a_request_that_fails_every_step_fails_no_other_caller(engine, answers, monkeypatch):
    launch = ModelRunner.launch

    def failing(self, batch):
        if any(running.request.prompt == PROMPTS[0] for running in batch.requests):
            raise MemoryError
        return launch(self, batch)

    async def main():
        calls = [engine.agenerate(prompt, **OPTIONS) for prompt in PROMPTS]
        return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr(ModelRunner, "launch", failing)
    failed, *others = asyncio.run(main())
    assert isinstance(failed, MemoryError)
    assert [result.token_ids for result in others] == answers[1:]


def test_a_finaliser_may_close_an_engine_in_any_thread(tiny):
    class Owner:
        def __init__(self):
            self.engine = Engine(tiny, drafter=None)
            self.cycle = self

        def __del__(self):
            self.engine.close()
            closed.append(True)

    closed = []
    Owner()
    gc.collect()  # which ends the engine's thread before it calls `__del__`
    engine = Owner().engine
    engine.with_core(lambda core: gc.collect())
    assert closed == [True, True]
    with pytest.raises(SpecjaxError, match="closed"):
        engine.generate("Hi")


def test_an_interrupt_stops_a_warmup(tiny, monkeypatch):
    lowered = []
    lower = Lowering.lower
    was_interrupted = threading.Event()

    def interrupting(self, key):
        lowered.append(key)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        was_interrupted.wait(60)
        return lower(self, key)

    monkeypatch.setattr(Lowering, "lower", interrupting)
    with Engine(tiny) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.warmup()
        was_interrupted.set()
    assert len(lowered) == 1


@pytest.mark.parametrize("seats", [1, 4])
def test_generate_while_a_stream_is_open(tiny, answers, seats):
    engine = Engine(tiny, drafter=None, max_num_seqs=seats)
    stream = engine.stream(PROMPTS[0], **OPTIONS)
    first = next(stream)
    assert engine.generate(PROMPTS[1], **OPTIONS).token_ids == answers[1]
    assert tokens_of([first, *stream]) == answers[0]


def test_threads_share_an_engine(engine, answers):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda p: tokens_of(engine.stream(p, **OPTIONS)), PROMPTS)) == answers


def test_prompts_wait_for_pages_and_join_a_running_batch(tiny, answers, monkeypatch):
    engine = Engine(tiny, drafter=None, cache_bytes=270_000)
    batches = record_batches(monkeypatch)
    requests = [Request(PROMPTS[0], max_new_tokens=5), *PROMPTS[1:]]
    assert [r.token_ids for r in engine.generate(requests, **OPTIONS)][1:] == answers[1:]
    rounds = [batch.round.requests for batch in batches if batch.round]
    members = [{PROMPTS.index(each.request.prompt) for each in round} for round in rounds]
    assert (members[0], members[7]) == ({0, 1}, {1, 2, 3})


@pytest.mark.parametrize("platform", PLATFORMS)
def test_logits_that_are_not_finite_fail_one_request(tmp_path, platform):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][ord("c")] = np.nan

    edit_tensors(write_reciter(tmp_path, RECITAL), poison)
    engine = Engine(
        tmp_path,
        drafter=tmp_path,
        num_speculative_tokens=3,
        platform=one_bucket(platform, mixed=platform == "cpu"),
        max_num_seqs=2,
    )
    # Later prompts inherit the pages that the failed ones leave behind.
    results = engine.generate([":", "x", "c" * 40, "0", "x", "0"], max_new_tokens=4, logprobs=1)
    assert [result.text for result in results] == ["abc", "yz0", "", "12", "yz0", "12"]
    reasons = ["error", "length", "error", "stop", "length", "stop"]
    assert [result.finish_reason for result in results] == reasons
    assert "not finite" in results[0].error
    assert len(results[0].logprobs) == 3


def test_nothing_is_compiled_after_warmup(tiny):
    engine, events = Engine(tiny, max_num_seqs=2), []

    def listen(event, seconds, **details):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        engine.warmup()
        assert any("compile" in event for event in events)
        events.clear()
        engine.generate(PROMPTS, **OPTIONS)
        engine.generate(PROMPTS[:2], temperature=0.5, top_p=0.5, logit_bias={1: 2}, logprobs=2)
        engine.generate(
            PROMPTS, logprobs=40, logprobs_mode="processed", prompt_logprobs=1, **OPTIONS
        )
        list(engine.stream("Hi", top_k=3, temperature=2, stop="x", repetition_penalty=2))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []


def test_jax_in_64_bit_mode(tiny, answers):
    with jax.enable_x64():
        assert Engine(tiny).generate(PROMPTS[0], **OPTIONS).token_ids == answers[0]


def test_closing_frees_the_model(tiny):
    with Engine(tiny) as engine:
        programs, stream = weakref.ref(core_of(engine).runner.programs), engine.stream("Hi")
    gc.collect()
    assert programs() is None
    for call in (lambda: engine.generate("Hi"), lambda: next(stream), engine.warmup):
        with pytest.raises(SpecjaxError, match="closed"):
            call()


def test_generate_keeps_its_last_engine(tiny, answers, caplog, monkeypatch):
    monkeypatch.setattr(convenience, "_last", None)
    assert specjax.generate(tiny, PROMPTS[1], drafter=None, **OPTIONS).token_ids == answers[1]
    first = weakref.ref(convenience._last.engine)
    with caplog.at_level("INFO", "specjax"):
        specjax.generate(str(tiny), "Hi", drafter=None, acceptance="match", max_new_tokens=1)
    assert caplog.messages == []

    real = Engine.__init__

    def after_the_first_is_freed(self, *arguments, **options):
        assert first() is None
        real(self, *arguments, **options)

    monkeypatch.setattr(Engine, "__init__", after_the_first_is_freed)
    assert specjax.generate(tiny, PROMPTS[1], drafter=None, dtype="float16", **OPTIONS).stats.rounds
    assert convenience._last.engine is not first()


def test_generate_loads_a_folder_again_once_its_weights_have_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(convenience, "_last", None)
    options = {"drafter": None, "max_new_tokens": 2, "max_num_seqs": 1}
    assert specjax.generate(write_reciter(tmp_path, b":ab"), ":", **options).text == "ab"
    kept = convenience._last.engine
    (tmp_path / "notes.json").write_text("{}")
    specjax.generate(tmp_path, ":", **options)
    assert convenience._last.engine is kept

    weights = tmp_path / "model.safetensors"
    before = weights.stat()
    weights.write_bytes((write_reciter(tmp_path / "next", b":cd") / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` may leave it
    assert specjax.generate(tmp_path, ":", **options).text == "cd"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_does_not_hang(plain, tiny):
    def child(sender):
        for call in (
            lambda: plain.generate("Hi"),
            lambda: Engine(tiny),
            lambda: specjax.generate(tiny, "Hi"),
        ):
            with pytest.raises(SpecjaxError, match="'spawn'"):
                call()
        sender.send("refused")

    expected = plain.generate("Hi", max_new_tokens=3).token_ids
    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    process.join(60)
    process.kill()
    assert receiver.poll()
    assert plain.generate("Hi", max_new_tokens=3).token_ids == expected


@pytest.mark.slow
def test_so_is_one_whose_parent_used_only_jax(tiny):
    program = (
        "import os, signal, sys, specjax, jax.numpy as jnp\n"
        "jnp.ones(2).sum()\n"
        # At its exit, a child may wait for threads that only its parent has.
        "sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))\n"
        "if os.fork(): os.wait()\n"
        "else: signal.alarm(60); specjax.Engine(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny], capture_output=True, text=True)
    assert "get_context('spawn')" in done.stderr
