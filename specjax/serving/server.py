"""Runs the engine loop and, on the first host, the HTTP server in a thread beside it."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import uvicorn

from specjax.engine.engine import Engine
from specjax.serving.app import make_app
from specjax.serving.completions import Completions
from specjax.serving.engine_loop import EngineLoop, Mail
from specjax.serving.metrics import Metrics
from specjax.serving.orders import Action, Order, Orders
from specjax.serving.submissions import Preparer
from specjax.utils.errors import SpecjaxError

# When the server stops and all answers have ended, clients get this long to read them.
LAST_READ_SECONDS = 10.0
_POLL_SECONDS = 0.1
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class Settings:
    model: str  # the name in responses
    keys: Sequence[str]
    max_queue: int  # the answers that may wait, beyond those that run
    defaults: Mapping[str, Any]  # options of every request


class Server:
    """Only the first host has a `listener`, which must be listening by the time of `run`."""

    def __init__(self, engine: Engine, settings: Settings, listener: socket.socket | None) -> None:
        hosts = engine.with_core(lambda core: core.hosts)
        preparer = Preparer(engine.input_processor, settings.defaults)
        metrics = Metrics(settings.model)
        self._engine = engine
        self._listener = listener
        self._orders = Orders(hosts)
        self._loop = EngineLoop(self._orders, preparer, metrics, self._post)
        capacity = engine.seats + settings.max_queue
        completions = Completions(settings.model, capacity, preparer, self._orders, hosts.several)
        app = make_app(settings.model, engine.max_model_len, completions, metrics, settings.keys)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._http_error: BaseException | None = None

    def warm_up(self) -> None:
        """Compiles all that any request can need."""
        self._engine.warmup(grammars=True)
        self._orders.warm_up()

    def stop(self) -> None:
        """Makes `run` return once the answers have ended. Any thread or host may call it."""
        self._orders.wants_stop = True

    def run(self) -> None:
        thread = threading.Thread(target=self._serve_http, name="specjax-http", daemon=True)
        if self._listener:
            thread.start()
        try:
            self._engine.with_core(self._loop.run)
        finally:
            self._loop.is_abandoned = True
            self.stop()
            if thread.is_alive():
                thread.join()
        if self._http_error:
            raise SpecjaxError(f"The HTTP server failed ({self._http_error!r}).")

    def _serve_http(self) -> None:
        try:
            asyncio.run(self._serve_until_stopped())
        except BaseException as error:
            self._http_error = error
        finally:
            self._orders.put(Order(Action.EXIT))

    async def _serve_until_stopped(self) -> None:
        assert self._listener
        self._event_loop = asyncio.get_running_loop()
        watcher = asyncio.create_task(self._stop_when_asked())
        await self._http.serve([self._listener])
        watcher.cancel()

    async def _stop_when_asked(self) -> None:
        """uvicorn takes no new connection, and waits for those that have a request."""
        while not self._orders.wants_stop:
            await asyncio.sleep(_POLL_SECONDS)
        self._http.should_exit = True
        busy_at = time.monotonic()
        while not self._loop.is_abandoned and time.monotonic() - busy_at < LAST_READ_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._loop.is_idle:
                busy_at = time.monotonic()
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()

    def _post(self, mail: Mail) -> None:
        def deliver() -> None:
            for outbox, delivery in mail:
                outbox.put(delivery)

        assert self._event_loop
        with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is waiting
            self._event_loop.call_soon_threadsafe(deliver)
