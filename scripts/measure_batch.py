"""How a batch job scales: its memory with the number of rows, and the price of a shared prefix.

python scripts/measure_batch.py memory|prefix [--quantize int8]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from sample_text import sample_tokens

import specjax
from specjax.checkpoints.checkpoint import Checkpoint

PREFIX, QUESTION, PROMPTS = 1000, 20, 64


def peak_gigabytes(rows: int, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.txt").write_text("".join(f"{row} is\n" for row in range(rows)))
        files = "--input", Path(folder, "in.txt"), "--output", Path(folder, "out.jsonl")
        command = sys.executable, "-m", "specjax", "batch", "--raw", "--max-new-tokens", "3"
        with subprocess.Popen([*command, *files, *flags]) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The job failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def memory(model: str, quantize: str | None) -> None:
    flags = ["--model", model, *(["--quantize", quantize] if quantize else [])]
    peak_gigabytes(100, flags)  # fills the compilation cache
    peaks = {rows: peak_gigabytes(rows, flags) for rows in (1000, 10_000)}
    print("| rows | peak memory, GB |\n|---|---|")
    for rows, peak in peaks.items():
        print(f"| {rows:,} | {peak:.3f} |")


def prefix(model: str, quantize: str | None) -> None:
    """Now and then comes a prompt as long that shares nothing."""
    text = sample_tokens(Checkpoint(model), 8 * PREFIX)
    engine = specjax.Engine(model, quantize=quantize)
    shared, apart = [], []
    for number in range(PROMPTS):
        question = text[PREFIX + number * QUESTION :][:QUESTION]
        shared.append(engine.generate(text[:PREFIX] + question, max_new_tokens=1).stats)
        if number % 16 == 0:
            other = text[3 * PREFIX + number * 50 :][: PREFIX + QUESTION]
            apart.append(engine.generate(other, max_new_tokens=1).stats.prefill_seconds)
    computed = sum(PREFIX + QUESTION - stats.shared_tokens for stats in shared)
    seconds, each = sum(stats.prefill_seconds for stats in shared), statistics.median(apart)
    print(f"{PROMPTS} prompts of {PREFIX + QUESTION} tokens, {PREFIX} of them alike")
    print(f"computed {computed:,} of {PROMPTS * (PREFIX + QUESTION):,} tokens in {seconds:.1f} s")
    print(
        f"one that shares nothing takes {each:.1f} s: {PROMPTS * each / seconds:.1f} times as long"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("memory", "prefix"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    {"memory": memory, "prefix": prefix}[arguments.what](arguments.model, arguments.quantize)


if __name__ == "__main__":
    main()
