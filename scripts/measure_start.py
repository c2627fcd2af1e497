"""The time and peak memory of a two-token answer from `specjax generate`, in a new process.

    python scripts/measure_start.py [FLAGS OF specjax generate]

The first start has empty caches, apart from the model's download. Later starts take turns with a
process that only starts JAX.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

ANSWER = ["-m", "specjax", "generate", "Why is the sky blue?", "--max-new-tokens", "2"]
JAX_ALONE = ["-c", "import jax; jax.devices()"]
LATER_STARTS = 7


def time_python(arguments: list[str], cache: str) -> tuple[float, float]:
    """Returns the seconds until the process has ended, and its peak memory in GB."""
    hub_cache = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    variables = {"HF_HOME": hub_cache, **os.environ, "XDG_CACHE_HOME": cache}
    variables["JAX_COMPILATION_CACHE_DIR"] = cache
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stderr
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(messages.decode())
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_maxrss * bytes_per_unit / 1e9


def main() -> None:
    answer = [*ANSWER, *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as discarded_cache:
        time_python(answer, discarded_cache)  # downloads the model
    with tempfile.TemporaryDirectory() as cache:
        first_seconds, first_memory = time_python(answer, cache)
        pairs = [
            (*time_python(answer, cache), time_python(JAX_ALONE, cache)[0])
            for _ in range(LATER_STARTS)
        ]
    seconds, memory, jax_seconds = zip(*pairs, strict=True)
    ratios = sorted(ours / jax for ours, jax in zip(seconds, jax_seconds, strict=True))
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    print("| | seconds | peak memory, GB | against JAX alone |\n|---|---|---|---|")
    print(f"| first start | {first_seconds:.1f} | {first_memory:.2f} | |")
    print(f"| later starts | {statistics.median(seconds):.1f} | {max(memory):.2f} | {spread} |")


if __name__ == "__main__":
    main()
