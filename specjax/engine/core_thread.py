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


class _Reply(NamedTuple):
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Task(Generic[T]):
    """The core is stepped until the task `is_ready`, and `function` then gives its result."""

    function: Callable[[EngineCore], T]
    is_ready: Callable[[], bool] = lambda: True
    requests: Sequence[RequestState] = ()  # they are aborted if a step fails while it waits


class _Message(NamedTuple):
    task: Task[Any] | None  # None closes the core
    reply: Callable[[_Reply], None]


class CoreThread:
    """The thread ends when this object is dropped, or when the program exits."""

    def __init__(self, core: EngineCore) -> None:
        self._inbox: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        owner = _Owner(core, self._inbox)
        thread = threading.Thread(target=owner.serve, name="specjax-engine", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._inbox, thread)

    def post(self, function: Callable[[EngineCore], Any]) -> None:
        """Does not wait. The garbage collector may call this, in any thread."""
        self._inbox.put(_Message(Task(function), lambda reply: None))

    def call(self, task: Task[T]) -> T:
        return self._send_and_wait(task)

    def close(self) -> None:
        """Frees the core. Tasks that wait, and all later ones, fail."""
        self._send_and_wait(None)

    def _send_and_wait(self, task: Task[Any] | None) -> Any:
        refuse_forked_child()
        replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
        self._inbox.put(_Message(task, replies.put))
        reply = None
        while reply is None:
            with contextlib.suppress(queue.Empty):
                reply = replies.get(timeout=_WAKE_SECONDS)
        if reply.error:
            raise reply.error
        return reply.value

    def call_async(self, task: Task[T]) -> "asyncio.Future[T]":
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
        self._waiting: list[_Message] = []
        self._is_stopped = False

    def serve(self) -> None:
        while not self._is_stopped:
            self._receive()
            if self._waiting and not self._is_stopped:
                self._step()
                self._waiting = [each for each in self._waiting if not self._finish_if_ready(each)]
        self._close()

    def _receive(self) -> None:
        """Waits for a message if there is nothing to step for, and takes all that have come.

        Those that come meanwhile are left for later, so that no caller can hold up the steps.
        """
        count = self._inbox.qsize() if self._waiting else max(self._inbox.qsize(), 1)
        for _ in range(count):
            message = self._inbox.get()
            if message is None:
                self._is_stopped = True
            elif message.task is None:
                self._close()
                message.reply(_Reply())
            elif not self._finish_if_ready(message):
                self._waiting.append(message)
        # A function may have stepped the core, or aborted what another task waits for.
        if count:
            self._waiting = [each for each in self._waiting if not self._finish_if_ready(each)]

    def _close(self) -> None:
        self._core = None
        while self._waiting:
            self._finish_if_ready(self._waiting.pop())

    def _finish_if_ready(self, message: _Message) -> bool:
        assert message.task
        try:
            if self._core is None:
                raise SpecjaxError("This engine is closed. Make a new one.")
            if not message.task.is_ready():
                return False
            reply = _Reply(message.task.function(self._core))
        except BaseException as error:
            reply = _Reply(error=error)
        message.reply(reply)
        return True

    def _step(self) -> None:
        """A failure goes to the newest task, whose requests are its likeliest cause.

        The other requests are recomputed. If the cause lasts, each task gets the error in turn.
        """
        assert self._core
        try:
            if self._core.step() is None:
                raise RuntimeError("A caller waits for a request that the engine does not have.")
        except BaseException as error:
            message = self._waiting.pop()
            assert message.task
            self._core.abort(message.task.requests)
            message.reply(_Reply(error=error))
