"""Seconds to the first token and peak memory of `specjax generate`, each in a new process.

    python scripts/measure_start.py [FLAGS OF specjax generate]

The first start has an empty compilation cache. The model is downloaded beforehand.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "specjax", "generate", "Why is the sky blue?", *sys.argv[1:]]
LATER_STARTS = 3


def start(cache: str) -> tuple[float, float]:
    """Seconds until the first output, and the most gigabytes that were ever resident."""
    began = time.perf_counter()
    with subprocess.Popen(
        [*COMMAND, "--max-new-tokens", "64"],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages.decode())
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as unused, tempfile.TemporaryDirectory() as cache:
        start(unused)
        first, *later = (start(cache) for _ in range(1 + LATER_STARTS))
    print("| | first token, s | peak memory, GB |\n|---|---|---|")
    print(f"| first start | {first[0]:.1f} | {first[1]:.2f} |")
    seconds, memory = zip(*later, strict=True)
    print(f"| later starts | {statistics.median(seconds):.1f} | {max(memory):.2f} |")


if __name__ == "__main__":
    main()
