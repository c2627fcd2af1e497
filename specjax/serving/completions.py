"""Answers a request for a completion or a chat: from its first byte to its last."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from specjax.engine.inputs.chat import dates
from specjax.openai_format.requests import CHAT_ROUTE
from specjax.openai_format.responses import Response
from specjax.serving.engine_loop import Job
from specjax.serving.errors import RequestError, json_response, to_json
from specjax.serving.events import EventWriter, StreamOptions, event, usage_of
from specjax.serving.orders import Action, Order, Orders
from specjax.serving.outbox import Outbox
from specjax.serving.submissions import Preparer, Submission, parse_json
from specjax.utils.errors import SpecjaxError

MAX_BODY_BYTES = 16 << 20
UPLOAD_SECONDS = 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Completions:
    """An ASGI application. At most `capacity` answers are in it at once, running or not."""

    def __init__(
        self, model: str, capacity: int, preparer: Preparer, orders: Orders, spans_hosts: bool
    ) -> None:
        self._model = model
        self._capacity = capacity
        self._preparer = preparer
        self._orders = orders
        self._spans_hosts = spans_hosts
        self._numbers = itertools.count()
        self._num_answers = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # A request counts from its arrival, so that the capacity bounds the bodies too.
            with self._room_for(1):
                body = await _read_body(Request(scope, receive))
                await _unless_disconnected(self._answer(body, scope, receive, send), receive)
        except ClientDisconnect:
            pass
        except SpecjaxError as error:
            await RequestError(400, str(error)).response()(scope, receive, send)
        except RequestError as error:
            await error.response()(scope, receive, send)

    @contextlib.contextmanager
    def _room_for(self, answers: int) -> Iterator[None]:
        if self._num_answers + answers > self._capacity:
            raise RequestError(429, "The server's queue is full. Try again later.")
        self._num_answers += answers
        try:
            yield
        finally:
            self._num_answers -= answers

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_at = time.perf_counter()
        # Work that grows with the request runs in a thread, so that no stream waits for it.
        body = await asyncio.to_thread(parse_json, data)
        submission = Submission(body, scope["path"] == CHAT_ROUTE, scope["user"], self._defaults())
        request = await asyncio.to_thread(submission.read)
        stream_options = StreamOptions.of(body)
        count = len(request.prompts) * request.options.get("n", 1)
        if count > self._capacity:
            reason = f"The request asks for {count:,} answers, but the limit is {self._capacity:,}."
            raise RequestError(400, reason)

        with self._room_for(count - 1):
            answers = await asyncio.to_thread(self._preparer.prepare, submission, request)
            name = secrets.token_hex(12)
            response = Response(request, answers, name, self._model, int(time.time()))
            writer = stream_options and EventWriter(response, stream_options)
            number = next(self._numbers)
            cancel = partial(self._orders.put, Order(Action.CANCEL, number))
            outbox = Outbox(cancel)
            job = Job(number, answers, outbox, writer.write if writer else None, arrived_at)
            self._orders.put(Order(Action.ADD, number, submission, job))
            try:
                if writer:
                    await _stream(outbox, writer.end, send)
                else:
                    await outbox.drain(partial(_send_body, send))
                    whole = await asyncio.to_thread(_whole, response)
                    await json_response(whole)(scope, receive, send)
            finally:
                cancel()  # which does nothing to answers that have ended

    def _defaults(self) -> dict[str, Any]:
        """What other hosts would choose differently."""
        defaults: dict[str, Any] = {"seed": secrets.randbits(48)}
        if self._spans_hosts:
            defaults["template_date"] = dates.now()
        return defaults


async def _read_body(request: Request) -> bytes:
    too_large = RequestError(413, f"A request's body may have at most {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise RequestError(408, f"The body did not arrive within {UPLOAD_SECONDS} s.") from None
    return bytes(body)


async def _unless_disconnected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """After a request's body, the only message is that its client has gone."""
    task = asyncio.create_task(work)
    disconnection = asyncio.ensure_future(receive())
    disconnection.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if not disconnection.done():
            raise
    finally:
        disconnection.cancel()


async def _stream(outbox: Outbox, end: Callable[[], bytes], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await outbox.drain(partial(_send_body, send))
        last = end()
    except RequestError as error:
        last = event(error.body)
    await _send_body(send, last, is_last=True)


async def _send_body(send: Send, data: bytes, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not is_last})


def _whole(response: Response) -> bytes:
    return to_json(response.whole() | {"usage": usage_of(response)})
