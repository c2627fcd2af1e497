"""The host's time for one step, when the drafter and the target's pass cost nothing.

python scripts/measure_host.py [--sequences 256] [--tokens-per-round 3]

The programs are replaced by ones that only upload their inputs and return fixed tokens. All else
is real: adding the requests that arrive, scheduling, building inputs, detokenizing and pieces.
"""

import argparse
import dataclasses
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from specjax.core.parallel.devices import Program
from specjax.core.tree import Tree
from specjax.decode.round import RoundOutput
from specjax.engine.core import EngineCore
from specjax.engine.runner.lowering import Lowering
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.program_keys import Kind, ProgramKey
from specjax.engine.runner.programs import Programs
from specjax.ops.platforms.select import choose_platform

WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "for", "on", "with", "as", "was"]


@partial(jax.jit, keep_unused=True)
def upload(inputs: Any) -> jax.Array:
    """A program that takes the inputs as a real one does, and computes nothing."""
    return jnp.zeros(())


class FreePrograms(Programs):
    def __init__(self, lowering: Lowering, tokens_per_round: int) -> None:
        super().__init__(lowering)
        self._tokens_per_round = tokens_per_round

    def compile(self, *arguments: Any, **options: Any) -> None:
        pass

    def __getitem__(self, key: ProgramKey) -> Program:
        def program(*arguments: Any) -> Any:
            upload(arguments[1:])
            match key.kind:
                case Kind.PREFILL:
                    return (), None
                case Kind.ROUND:
                    return (), self._output(key)
                case Kind.MIXED:
                    return (), self._output(key), None
            return ()

        return program

    def _output(self, key: ProgramKey) -> RoundOutput:
        assert key.shape
        columns = key.shape.depth + 1
        path: Any = np.tile(np.arange(columns), (key.batch, 1))
        count: Any = np.full(key.batch, min(self._tokens_per_round, columns))
        nodes: Any = np.full(key.batch, key.shape.size)
        return RoundOutput(300 + path, count, path, Tree(path, path, nodes), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--tokens-per-round", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    engine = specjax.Engine(
        arguments.model,
        platform=dataclasses.replace(choose_platform("cpu"), overlaps=True),
        drafter="ngram",
        num_speculative_tokens=3,
        max_num_seqs=arguments.sequences,
    )

    def replace_programs(core: EngineCore) -> None:
        lowering = core.runner.programs.lowering
        core.runner = ModelRunner(FreePrograms(lowering, arguments.tokens_per_round))

    engine.with_core(replace_programs)

    # Two requests arrive in each step, and each lasts long enough for them to fill the batch.
    random = np.random.default_rng(0)
    length = arguments.sequences // 2 * arguments.tokens_per_round
    seconds = []
    running = []
    for _ in range(arguments.steps + arguments.sequences):
        prompts = [" ".join(random.choice(WORDS, random.integers(20, 41))) for _ in range(2)]
        began = time.perf_counter()
        for prompt in prompts:
            engine.add_request(prompt, max_new_tokens=length, ignore_eos=True)
        added = time.perf_counter()
        engine.step()
        seconds.append((added - began, time.perf_counter() - added))
        running.append(engine.with_core(lambda core: len(core.scheduler.running)))

    milliseconds = 1e3 * np.array(seconds[arguments.sequences :])
    print(f"{np.mean(running[arguments.sequences :]):.0f} sequences running\n")
    print("| milliseconds | median | mean | 99th percentile |\n|---|---|---|---|")
    rows = {"step": milliseconds[:, 1], "with its two add_request calls": milliseconds.sum(axis=1)}
    for name, times in rows.items():
        figures = np.median(times), times.mean(), np.percentile(times, 99)
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
