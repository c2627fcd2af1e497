"""The one thread that owns an engine's core. Callers send it functions, and wait for the replies.

Python raises KeyboardInterrupt only in the main thread, so no step is ever cut short. A caller
touches nothing shared but `SimpleQueue`s, whose operations an interrupt cannot leave half done.
"""

import asyncio
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from specjax.engine.core import EngineCore
from specjax.engine.outputs.request_state import RequestState
from specjax.utils.errors import SpecjaxError
from specjax.utils.forks import refuse_forked_child

T = TypeVar("T")

# A waiting caller wakes this often, for interrupts that come without a signal, as in notebooks.
_WAKE_SECONDS = 0.1
_CLOSED = "This engine is closed. Make a new one."


class _Reply(NamedTuple):
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class CoreTask(Generic[T]):
    """The core is stepped until the task `is_ready`, and `function` then gives its result."""

    function: Callable[[EngineCore], T]
    is_ready: Callable[[], bool] = lambda: True
    # `is_ready` is asked again whenever one of these changes. They are aborted if the task fails.
    requests: Sequence[RequestState] = ()
    adds_requests: bool = False  # whether they are new, and are first added to the core


@dataclass(eq=False)
class _Message:
    task: CoreTask[Any] | None  # None closes the core
    reply: Callable[[_Reply], None]


class CoreThread:
    """The thread ends when this object is dropped, or when the program exits."""

    def __init__(self, core: EngineCore) -> None:
        self._inbox: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        self._owner = _Owner(core, self._inbox)
        self._thread = threading.Thread(
            target=self._owner.serve, name="specjax-engine", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, _stop, self._inbox, self._thread)

    def post(self, function: Callable[[EngineCore], Any]) -> None:
        """Does not wait. The garbage collector may call this, in any thread."""
        self._inbox.put(_Message(CoreTask(function), lambda reply: None))

    def call(self, task: CoreTask[T]) -> T:
        if threading.current_thread() is self._thread:
            raise SpecjaxError("An engine cannot be called from inside one of its own steps.")
        reply = self._send_and_wait(task)
        if reply.error:
            raise reply.error
        return reply.value

    def close(self) -> None:
        """Frees the core. Tasks that wait, and all later ones, fail.

        A `__del__` may call this in the thread itself, or after the thread has ended.
        """
        if threading.current_thread() is self._thread:
            self._inbox.put(_Message(None, lambda reply: None))
        else:
            self._send_and_wait(None)

    def _send_and_wait(self, task: CoreTask[Any] | None) -> _Reply:
        refuse_forked_child()
        replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
        self._inbox.put(_Message(task, replies.put))
        while not self._owner.has_ended or not replies.empty():
            with contextlib.suppress(queue.Empty):
                return replies.get(timeout=_WAKE_SECONDS)
        return _Reply(error=SpecjaxError(_CLOSED))

    def call_async(self, task: CoreTask[T]) -> "asyncio.Future[T]":
        refuse_forked_child()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()

        def resolve(reply: _Reply) -> None:
            if future.cancelled():
                return
            if reply.error:
                future.set_exception(reply.error)
            else:
                future.set_result(reply.value)

        def send_to_loop(reply: _Reply) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is waiting
                loop.call_soon_threadsafe(resolve, reply)

        self._inbox.put(_Message(task, send_to_loop))
        return future


def _stop(inbox: "queue.SimpleQueue[_Message | None]", thread: threading.Thread) -> None:
    """Waits for a step that is under way, since XLA must not be running when Python exits."""
    inbox.put(None)
    if thread is not threading.current_thread():
        thread.join()


class _Owner:
    """All of this runs in the thread."""

    def __init__(self, core: EngineCore, inbox: "queue.SimpleQueue[_Message | None]") -> None:
        self._core: EngineCore | None = core
        self._inbox = inbox
        self._waiting: dict[_Message, CoreTask[Any]] = {}  # oldest first
        self._waiting_for: dict[RequestState, list[_Message]] = {}
        self._is_stopping = False
        self.has_ended = False

    def serve(self) -> None:
        try:
            while not self._is_stopping:
                self._receive()
                if self._waiting and not self._is_stopping:
                    self._step()
                    self._wake()
            self._close()
        finally:
            self.has_ended = True

    def _receive(self) -> None:
        """Waits for a message if there is nothing to step for, and takes all that have come.

        Those that come meanwhile are left for later, so that no caller can hold up the steps.
        """
        count = self._inbox.qsize() if self._waiting else max(self._inbox.qsize(), 1)
        for _ in range(count):
            message = self._inbox.get()
            if message is None:
                self._is_stopping = True
            elif message.task is None:
                self._close()
                message.reply(_Reply())
            else:
                self._waiting[message] = message.task
                for request in message.task.requests:
                    self._waiting_for.setdefault(request, []).append(message)
                if message.task.adds_requests and self._core:
                    self._core.add(message.task.requests)
                self._finish_if_ready(message)
                self._wake()  # its function may have stepped the core, or aborted a request

    def _wake(self) -> None:
        """Looks only at the tasks whose requests have changed, since thousands may be waiting."""
        for request in self._core.take_changed() if self._core else ():
            for message in list(self._waiting_for.get(request, ())):
                self._finish_if_ready(message)

    def _close(self) -> None:
        self._core = None
        for message in list(self._waiting):
            self._finish_if_ready(message)

    def _finish_if_ready(self, message: _Message) -> None:
        task = self._waiting[message]
        try:
            if self._core is None:
                raise SpecjaxError(_CLOSED)
            if not task.is_ready():
                return
            reply = _Reply(task.function(self._core))
        except BaseException as error:
            reply = _Reply(error=error)
        self._finish(message, reply)

    def _finish(self, message: _Message, reply: _Reply) -> None:
        for request in self._waiting.pop(message).requests:
            self._waiting_for[request].remove(message)
            if not self._waiting_for[request]:
                del self._waiting_for[request]
        message.reply(reply)

    def _step(self) -> None:
        """A failure goes to one task, and all other requests are recomputed."""
        assert self._core
        try:
            if self._core.step() is None:
                raise RuntimeError("A caller waits for a request that the engine does not have.")
        except BaseException as error:
            message = self._task_to_blame(self._core.suspects())
            self._core.abort(self._waiting[message].requests)
            self._finish(message, _Reply(error=error))

    def _task_to_blame(self, suspects: list[RequestState]) -> _Message:
        """That of the first suspect for which a task waits, or else the newest task."""
        for request in suspects:
            if request in self._waiting_for:
                return self._waiting_for[request][-1]
        return next(reversed(self._waiting))
