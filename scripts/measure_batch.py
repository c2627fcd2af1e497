"""Measures how a batch job's memory grows with its rows, or what prefix caching saves.

python scripts/measure_batch.py memory|prefix [--quantize int8]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

from sample_text import sample_tokens

import specjax
from specjax.checkpoints.checkpoint import Checkpoint

PREFIX_TOKENS = 1000
QUESTION_TOKENS = 20
PROMPT_TOKENS = PREFIX_TOKENS + QUESTION_TOKENS
NUM_PROMPTS = 64


def peak_gigabytes(rows: int, flags: list[str]) -> float:
    """The peak memory of `specjax batch` on that many short prompts."""
    with tempfile.TemporaryDirectory() as folder:
        input_path = Path(folder, "in.txt")
        input_path.write_text("".join(f"{row} is\n" for row in range(rows)))
        command = [sys.executable, "-m", "specjax", "batch", "--raw", "--max-new-tokens", "3"]
        command += ["--input", str(input_path), "--output", str(Path(folder, "out.jsonl")), *flags]
        with subprocess.Popen(command) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The job failed.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * bytes_per_unit / 1e9


def measure_memory(model: str, quantize: Literal["int8"] | None) -> None:
    flags = ["--model", model]
    if quantize:
        flags += ["--quantize", quantize]
    peak_gigabytes(100, flags)  # fills the compilation cache
    peaks = {rows: peak_gigabytes(rows, flags) for rows in (1000, 10_000)}
    print("| rows | peak memory, GB |\n|---|---|")
    for rows, peak in peaks.items():
        print(f"| {rows:,} | {peak:.3f} |")


def measure_prefix(model: str, quantize: Literal["int8"] | None) -> None:
    """Times prompts that share a prefix. After every 16th, one that shares nothing is timed too."""
    text = sample_tokens(Checkpoint(model), 8 * PREFIX_TOKENS)
    prefix = text[:PREFIX_TOKENS]
    engine = specjax.Engine(model, quantize=quantize)
    computed_tokens = 0
    shared_seconds = 0.0
    unshared_seconds = []
    for number in range(NUM_PROMPTS):
        start = PREFIX_TOKENS + number * QUESTION_TOKENS
        question = text[start : start + QUESTION_TOKENS]
        stats = engine.generate(prefix + question, max_new_tokens=1).stats
        computed_tokens += PROMPT_TOKENS - stats.shared_tokens
        shared_seconds += stats.prefill_seconds
        if number % 16 == 0:
            start = 3 * PREFIX_TOKENS + number * 50
            stats = engine.generate(text[start : start + PROMPT_TOKENS], max_new_tokens=1).stats
            unshared_seconds.append(stats.prefill_seconds)

    total_tokens = NUM_PROMPTS * PROMPT_TOKENS
    unshared = statistics.median(unshared_seconds)
    ratio = NUM_PROMPTS * unshared / shared_seconds
    print(f"{NUM_PROMPTS} prompts of {PROMPT_TOKENS} tokens, {PREFIX_TOKENS} of them alike")
    print(f"computed {computed_tokens:,} of {total_tokens:,} tokens in {shared_seconds:.1f} s")
    print(f"one that shares nothing takes {unshared:.1f} s: {ratio:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("memory", "prefix"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    if arguments.what == "memory":
        measure_memory(arguments.model, arguments.quantize)
    else:
        measure_prefix(arguments.model, arguments.quantize)


if __name__ == "__main__":
    main()
