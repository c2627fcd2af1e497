"""Starts `specjax serve` on loopback, for the scripts that measure it."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def running_server(*flags: object) -> Iterator[str]:
    """Yields the server's address, without /v1. Raises unless it then stops cleanly."""
    command = [sys.executable, "-m", "specjax", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"at (http://\S+)/v1", line):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
                    yield found[1]
                    break
        finally:
            process.terminate()
            process.wait()
    if process.returncode:
        raise RuntimeError(f"The server ended with the status {process.returncode}")
