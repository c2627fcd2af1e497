"""Renders a request's own chat template in a worker process, with limits on time and memory.

Jinja's sandbox keeps a template from files and from Python, but not from running for ever or from
filling the memory. The worker runs this file as a script.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

MAX_SECONDS = 2  # of CPU time, so that a busy machine does not make a template fail
MAX_BYTES = 1 << 30


class TemplateLimitError(Exception):
    """The template ran out of time or memory."""


class TemplateSyntaxError(ValueError):
    """The template fails whatever the messages are."""


class _Sandbox:
    """Owns the worker, which starts on first use, and again after a template exceeded a limit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drops the worker without ending it. A forked child must not share its parent's."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, request: str) -> str:
        """Sends one line to the worker, and returns its reply, which is empty if it has ended."""
        with self._lock:
            reply = ""
            try:
                if self._process is None:
                    self._process = _start()
                process = self._process
                assert process.stdin
                assert process.stdout
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                    reply = process.stdout.readline()
            finally:
                # Ctrl-C ends the worker too, or its late reply would answer the next call.
                if not reply:
                    self.close()
            return reply

    def close(self) -> None:
        process = self._process
        self._process = None
        if process:
            process.kill()
            process.communicate()


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "TRANSFORMERS_VERBOSITY": "error"},
        start_new_session=True,  # so that Ctrl-C reaches only the parent, which may defer it
    )


_sandbox = _Sandbox()
atexit.register(_sandbox.close)
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_sandbox.forget)


def render(template: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """Renders a chat. Raises `TemplateLimitError`, or `ValueError` with the template's error."""
    request = {**variables, "conversations": [messages], "chat_template": template}
    line = _sandbox.ask(json.dumps(request, default=str))
    reply = json.loads(line) if line else {}
    if reply.get("is_syntax"):
        raise TemplateSyntaxError(reply["error"])
    if "error" in reply:
        raise ValueError(reply["error"])
    if "text" not in reply:
        raise TemplateLimitError(
            f"it needs more than {MAX_SECONDS} seconds or {MAX_BYTES >> 30} GB, the limits"
        )
    return reply["text"]


def _serve() -> None:
    """The worker's loop: answers each line of standard input, until that is closed."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it, slowly
    import resource  # only on Unix

    import jinja2
    import psutil
    from transformers.utils.chat_template_utils import render_jinja_template

    memory_limit = psutil.Process().memory_info().vms + MAX_BYTES
    with contextlib.suppress(ValueError):  # the process has a lower limit already
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, hard_limit))
    # The timer's signal then ends the process, even while it is inside C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            texts, _ = render_jinja_template(**json.loads(line))
            reply = json.dumps({"text": texts[0]})
        except MemoryError:
            return
        except Exception as error:  # a template can raise anything
            is_syntax = isinstance(error, jinja2.TemplateSyntaxError)
            reply = json.dumps(
                {"error": str(error) or type(error).__name__, "is_syntax": is_syntax}
            )
        print(reply, flush=True)


if __name__ == "__main__":
    _serve()
