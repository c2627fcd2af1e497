"""This checkout against another, in interleaved runs: time, programs launched and equal answers.

python scripts/compare_checkouts.py OTHER_CHECKOUT [--model M] [--repeats 9]

Each checkout needs its own build of the CPU kernels, and runs in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

QUESTIONS = Path(__file__).parents[1] / "specjax/data/prompts.jsonl"


class Case(NamedTuple):
    prompts: int
    lengths: tuple[int, int] | None  # of random prompts; None takes a built-in question
    new_tokens: int
    engine_options: dict[str, Any]


CASES = {
    "one sequence, no drafter": Case(1, None, 128, {"drafter": None}),
    "one sequence": Case(1, None, 128, {}),
    "one prompt of 1,000 tokens": Case(1, (1000, 1000), 1, {}),
    "256 short prompts": Case(256, (20, 40), 8, {}),
    "256 short prompts, 256 seats": Case(256, (20, 40), 8, {"max_num_seqs": 256}),
}


def prompts_of(case: Case, seed: int) -> list[Any]:
    """Each run has new ones, or they would be found in the prefix cache."""
    if case.lengths is None:
        rows = QUESTIONS.read_text("utf-8").splitlines()
        return [[{"role": "user", "content": json.loads(rows[seed % len(rows)])["prompt"]}]]
    random = np.random.default_rng(seed)
    lengths = random.integers(*case.lengths, size=case.prompts, endpoint=True)
    return [random.integers(100, 10_000, size=length).tolist() for length in lengths]


def serve(model: str, case: Case) -> None:
    """Runs the case for each seed that arrives on standard input."""
    import jax

    import specjax

    launches = 0
    call = jax.stages.Compiled.__call__

    def counted(*arguments: Any) -> Any:
        nonlocal launches
        launches += 1
        return call(*arguments)

    jax.stages.Compiled.__call__ = counted
    engine = specjax.Engine(model, **case.engine_options)
    engine.warmup()
    for line in sys.stdin:
        seed = int(line)
        prompts = prompts_of(case, seed)
        options = {"max_new_tokens": case.new_tokens, "ignore_eos": True, "seed": seed}
        launches = 0
        began = time.perf_counter()
        results = engine.generate(prompts, temperature=0.7 * (seed % 2), **options)
        seconds = time.perf_counter() - began
        print(json.dumps([seconds, launches, [each.token_ids for each in results]]), flush=True)


def start(checkout: Path, model: str, name: str) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, str(checkout), "--model", model, "--serve", name]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def run(worker: subprocess.Popen[str], seed: int) -> Any:
    assert worker.stdout
    print(seed, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(other: Path, model: str, name: str, repeats: int) -> None:
    with start(QUESTIONS.parents[2], model, name) as ours, start(other, model, name) as theirs:
        pairs = []
        for seed in range(repeats + 1):
            order = (ours, theirs) if seed % 2 else (theirs, ours)
            found = {worker: run(worker, seed) for worker in order}
            pairs.append((found[ours], found[theirs]))
    is_same = all(mine[2] == others[2] for mine, others in pairs)
    del pairs[0]  # which warmed both up
    low, median, high = np.quantile(
        [mine[0] / others[0] for mine, others in pairs], (0.25, 0.5, 0.75)
    )
    launches = [statistics.median(pair[side][1] for pair in pairs) for side in (0, 1)]
    print(
        f"| {name} | {median:.2f} ({low:.2f} to {high:.2f}) | {launches[0]:.0f} against "
        f"{launches[1]:.0f} | {'yes' if is_same else 'NO'} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    parser.add_argument("--serve", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.model, CASES[arguments.serve])
        return
    print("| case | time, of the other's (quartiles) | programs launched | same answers |")
    print("|---|---|---|---|")
    for name in arguments.cases:
        compare(arguments.other.absolute(), arguments.model, name, arguments.repeats)


if __name__ == "__main__":
    main()
