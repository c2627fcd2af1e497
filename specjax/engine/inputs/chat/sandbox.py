"""Renders a request's own chat template in another process, with limits on time and memory.

Jinja's sandbox keeps a template from files and from Python, but not from running for ever or from
filling the memory. This file is also that process's program.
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

MAX_SECONDS = 2  # of the processor's time, so that a busy machine changes nothing
MAX_BYTES = 1 << 30


class TemplateLimitError(Exception):
    """The template ran out of time or memory."""


class _Sandbox:
    """Its process starts with the first template, and again after one that exceeded a limit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, request: str) -> str:
        """The reply, which is empty if the process has ended."""
        with self._lock:
            reply = ""
            try:
                process = self._process = self._process or _start()
                assert process.stdin
                assert process.stdout
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                    reply = process.stdout.readline()
            finally:
                if not reply:  # also after Ctrl-C, whose late reply would go to the next request
                    self.close()
            return reply

    def close(self) -> None:
        process, self._process = self._process, None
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
        start_new_session=True,  # Ctrl-C is for the parent, which may want to finish its row
    )


_sandbox = _Sandbox()
atexit.register(_sandbox.close)
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_sandbox.forget)


def render(template: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """Raises `TemplateLimitError`, or a `ValueError` with the template's own complaint."""
    request = {**variables, "conversations": [messages], "chat_template": template}
    reply = json.loads(_sandbox.ask(json.dumps(request, default=str)) or "{}")
    if "error" in reply:
        raise ValueError(reply["error"])
    if "text" not in reply:
        raise TemplateLimitError(
            f"it needs more than {MAX_SECONDS} seconds or {MAX_BYTES >> 30} GB, the limits"
        )
    return reply["text"]


def _serve() -> None:
    """Answers each line of the standard input, and ends with it."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it, slowly
    import resource  # only on Unix

    import psutil
    from transformers.utils.chat_template_utils import render_jinja_template

    most = psutil.Process().memory_info().vms + MAX_BYTES
    with contextlib.suppress(ValueError):  # the process has a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside C code
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            texts, _ = render_jinja_template(**json.loads(line))
            reply = json.dumps({"text": texts[0]})
        except MemoryError:
            return
        except Exception as error:  # a template can raise anything
            reply = json.dumps({"error": str(error) or type(error).__name__})
        print(reply, flush=True)


if __name__ == "__main__":
    _serve()
