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


def time_start(cache: str) -> tuple[float, float]:
    """Runs the command. Returns the seconds until its first output, and its peak memory in GB."""
    began = time.perf_counter()
    with subprocess.Popen(
        [*COMMAND, "--max-new-tokens", "64"],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout
        assert process.stderr
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages.decode())
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_maxrss * bytes_per_unit / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as discarded_cache:
        time_start(discarded_cache)  # downloads the model
    with tempfile.TemporaryDirectory() as cache:
        first_seconds, first_memory = time_start(cache)
        later = [time_start(cache) for _ in range(LATER_STARTS)]
    later_seconds = statistics.median(seconds for seconds, _ in later)
    later_memory = max(memory for _, memory in later)
    print("| | first token, s | peak memory, GB |\n|---|---|---|")
    print(f"| first start | {first_seconds:.1f} | {first_memory:.2f} |")
    print(f"| later starts | {later_seconds:.1f} | {later_memory:.2f} |")


if __name__ == "__main__":
    main()
