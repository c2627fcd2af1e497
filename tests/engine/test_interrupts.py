"""Ctrl-C at random moments, while a second thread generates."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import check_nothing_is_held, core_of
from tests.support.passes import random_text

PROMPTS = [random_text(length, seed=length) for length in (70, 3, 40, 9)]
OPTIONS = {"max_new_tokens": 6, "ignore_eos": True}
INTERRUPTS = 1000


def by_generate(engine, prompt):
    return engine.generate(prompt, **OPTIONS).token_ids


def by_stream(engine, prompt):
    return [token for piece in engine.stream(prompt, **OPTIONS) for token in piece.token_ids]


def by_stepping(engine, prompt):
    request_id = engine.add_request(prompt, **OPTIONS)
    while True:
        for piece in engine.step():
            if piece.request_id == request_id and piece.result:
                return piece.result.token_ids


# An interrupt that lands in a finaliser, such as a dropped stream's, is reported and swallowed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_leave_the_engine_right_and_leak_no_page(engine, plain):
    answers = [result.token_ids for result in plain.generate(PROMPTS, **OPTIONS)]
    engine.generate(PROMPTS * 2, **OPTIONS)
    chance = random.Random(0)
    is_over = threading.Event()
    is_armed = False

    def interrupt_once(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    def send_signals():
        while not is_over.is_set():
            time.sleep(chance.random() * 0.006)
            os.kill(os.getpid(), signal.SIGINT)

    def bystander():
        calls = 0
        while not is_over.is_set():
            call = (by_generate, by_stream)[calls % 2]
            assert call(engine, PROMPTS[calls % 4]) == answers[calls % 4]
            calls += 1
        return calls

    usual = signal.signal(signal.SIGINT, interrupt_once)
    interrupts = 0
    try:
        with ThreadPoolExecutor(2) as pool:
            try:
                other = pool.submit(bystander)
                pool.submit(send_signals)
                while interrupts < INTERRUPTS:
                    call = chance.choice([by_generate, by_stream, by_stepping])
                    number = chance.randrange(len(PROMPTS))
                    try:
                        is_armed = True
                        found = call(engine, PROMPTS[number])
                        is_armed = False
                        assert found == answers[number]
                    except KeyboardInterrupt:
                        interrupts += 1
            finally:
                is_armed = False
                is_over.set()
    finally:
        signal.signal(signal.SIGINT, usual)

    assert other.result() > 0
    while engine.has_unfinished_requests():
        for piece in engine.step():
            if result := piece.result:
                assert result.token_ids == answers[PROMPTS.index(result.prompt_token_ids)]
    check_nothing_is_held(core_of(engine).scheduler)
    assert [result.token_ids for result in engine.generate(PROMPTS, **OPTIONS)] == answers
