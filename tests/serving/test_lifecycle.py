"""Requests that end early, wait or fail, and a server that stops."""

import asyncio
import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from specjax.engine.runner.model_runner import ModelRunner
from specjax.serving import completions
from specjax.serving.errors import RequestError
from specjax.serving.outbox import MAX_UNREAD_BYTES, Delivery, Outbox
from tests.support.engines import check_nothing_is_held, core_of
from tests.support.servers import serving

ENDLESS = {"prompt": "Hi", "max_tokens": 390, "ignore_eos": True, "seed": 0}


def send(server, body, missing=0):
    """A socket that has sent a request, and reads nothing."""
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + missing}"
    )
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(head.encode() + b"\r\n\r\n" + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnection_cancels_answers_that_run_or_wait(spare, slowly, stream):
    with serving(spare) as server:
        with send(server, ENDLESS | {"stream": stream, "n": 6}):
            server.wait_for("num_requests_running", 4)
            assert server.metric("num_requests_waiting") == 2
            assert server.metric("kv_cache_usage_perc") > 0
        server.wait_for("kv_cache_usage_perc", 0)
        assert server.metric("request_success_total", finished_reason="abort") == 6
    check_nothing_is_held(core_of(spare).scheduler)


def test_a_full_queue_is_a_429_until_there_is_room(spare, slowly):
    with serving(spare, max_queue=1) as server:
        with send(server, ENDLESS | {"n": 4}):
            server.wait_for("num_requests_running", 4)
            assert server.post(**ENDLESS, n=2).status_code == 429
            with send(server, ENDLESS):
                server.wait_for("num_requests_waiting", 1)
                with pytest.raises(openai.RateLimitError):
                    server.openai.completions.create(model="tiny", prompt="Hi")
        server.wait_for("request_success_total", 5)
        assert server.post(prompt="Hi", n=5, max_tokens=1).is_success


def test_a_body_that_never_comes_gives_its_place_up(spare, monkeypatch):
    monkeypatch.setattr(completions, "UPLOAD_SECONDS", 0.05)
    with serving(spare) as server, send(server, ENDLESS, missing=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_reader_that_falls_behind_is_cancelled_and_told():
    async def run():
        cancelled = []
        written = []
        may_write = asyncio.Event()
        outbox = Outbox(lambda: cancelled.append(True))

        async def write(data):
            written.append(data)
            await may_write.wait()

        reader = asyncio.create_task(outbox.drain(write))
        for data in (b"first", bytes(MAX_UNREAD_BYTES), b"1", b"2", b"3"):
            assert bool(cancelled) == (data == b"3")
            outbox.put(Delivery(data))
            await asyncio.sleep(0)
        may_write.set()
        with pytest.raises(RequestError) as raised:
            await reader
        assert (raised.value.status, written, cancelled) == (429, [b"first"], [True])

    asyncio.run(run())


def test_a_failed_step_fails_one_request(spare, plain, slowly, monkeypatch):
    collect = ModelRunner.collect

    def fail_on_long_prompts(self, pending, seconds):
        if any(len(running.request.prompt) > 50 for running in pending.batch.requests):
            raise RuntimeError("a secret")
        return collect(self, pending, seconds)

    monkeypatch.setattr(ModelRunner, "collect", fail_on_long_prompts)
    with serving(spare) as server, ThreadPoolExecutor(1) as pool:
        other = pool.submit(server.post, **ENDLESS | {"max_tokens": 99})
        server.wait_for("num_requests_running", 1)
        failed = server.post(prompt="Hi" * 30)
        with pytest.raises(openai.APIError, match="The server failed"):
            list(server.openai.completions.create(model="tiny", prompt="Hi" * 30, stream=True))
        slowly()
        tokens = other.result().json()["choices"][0]["token_ids"]
    assert (failed.status_code, "secret" in failed.text) == (500, False)
    expected = plain.generate("Hi", max_new_tokens=99, ignore_eos=True, seed=0, temperature=1)
    assert tokens == expected.token_ids


def test_stopping_lets_answers_finish_but_waits_for_no_stalled_client(spare, slowly, monkeypatch):
    monkeypatch.setattr("specjax.serving.server.LAST_READ_SECONDS", 0.5)
    with serving(spare) as server, ThreadPoolExecutor(1) as pool, send(server, {}, missing=1):
        answer = pool.submit(server.events, **ENDLESS, n=5)
        server.wait_for("num_requests_waiting", 1)
        server.server.stop()
        with contextlib.suppress(httpx.TransportError):
            while True:
                server.http.get("/health")
        assert not answer.done()
        slowly()
        choices = [chunk["choices"][0] for chunk in answer.result()]
        assert sum(len(choice["token_ids"]) for choice in choices) == 5 * 390
        server.thread.join(30)
        assert not server.thread.is_alive()
