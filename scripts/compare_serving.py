"""The server's speed: one stream against `engine.stream`, and many against llama.cpp's batching.

    pip install '.[serve,bench]' openai && python scripts/compare_serving.py --prompts FILE

All decode greedily on the same threads, and prefill counts. The two sides take turns, and swap
their order each time. The clients are OpenAI's, on the server's own cores. llama.cpp has no HTTP
and is timed in `llama_decode` alone, which favours it.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import openai
from compare_batched import Prompts, Total, with_llama_cpp
from llama_cpp_peer import FORMATS, LlamaCpp, eos_id_of, gguf_file
from server_process import running_server

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import encode_workload, read_workload, spread
from specjax.ops.cpu.library import library

Side = Callable[[Prompts], Total]


def with_server(url: str, clients: int, limit: int, prompts: Prompts) -> Total:
    async def ask_in_turn(client: openai.AsyncOpenAI, waiting: Iterator[list[int]]) -> int:
        tokens = 0
        for prompt in waiting:
            options = {"prompt": prompt, "max_tokens": limit, "temperature": 0}
            async for chunk in await client.completions.create(model="", stream=True, **options):
                tokens += len(chunk.choices[0].token_ids)
        return tokens

    async def run() -> Total:
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            waiting = iter(prompts)
            began = time.perf_counter()
            counts = await asyncio.gather(*(ask_in_turn(client, waiting) for _ in range(clients)))
            return Total(sum(counts), time.perf_counter() - began)

    return asyncio.run(run())


def with_stream(engine: specjax.Engine, limit: int, prompts: Prompts) -> Total:
    began = time.perf_counter()
    streams = (engine.stream(each, max_new_tokens=limit, temperature=0) for each in prompts)
    tokens = sum(len(piece.token_ids) for stream in streams for piece in stream)
    return Total(tokens, time.perf_counter() - began)


def with_peer(peer: LlamaCpp, slots: int, eos: int, limit: int, prompts: Prompts) -> Total:
    counts, seconds = zip(*with_llama_cpp(peer, slots, eos, prompts, limit), strict=True)
    return Total(sum(counts), sum(seconds))


def compare(title: str, ours: Side, theirs: Side, turns: list[Prompts]) -> None:
    """The first turn only warms both up."""
    totals = {ours: Total(), theirs: Total()}
    for number, prompts in enumerate(turns):
        for side in (ours, theirs) if number % 2 else (theirs, ours):
            time.sleep(0.05)  # lets the previous run's threads stop spinning
            turn = side(prompts)
            if number:
                totals[side].tokens += turn.tokens
                totals[side].seconds += turn.seconds
    own_rate, their_rate = (total.tokens / total.seconds for total in totals.values())
    print(
        f"| {title} | {own_rate:.1f} | {their_rate:.1f} | {own_rate / their_rate:.3f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--format", choices=FORMATS, default="bfloat16")
    add("--prompts", help="as for specjax bench")
    add("--limit", type=int, default=96, help="as for specjax bench")
    add("--streams", type=int, default=24, help="how many of the prompts one stream answers")
    add("--clients", type=int, default=16)
    add("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args()

    (gguf_type, *_), quantize = FORMATS[arguments.format]
    target = Checkpoint(arguments.model)
    limit = arguments.max_new_tokens
    clients = arguments.clients
    tasks = spread(read_workload(arguments.prompts), arguments.limit)
    prompts, max_length = encode_workload(tasks, target, {"chat": True, "max_new_tokens": limit})
    flags = ["--model", arguments.model, "--dtype", "bfloat16"]
    if quantize:
        flags += ["--quantize", quantize]
    warm_up = [[prompts[0][:8]] * count for count in (1, clients)]
    print("| Against | Server, tokens/s | Other, tokens/s | Ratio |\n|---|---|---|---|")

    # Each comparison has a new server, so that no answer is known to its drafter.
    if arguments.streams:
        chosen = prompts[:: max(len(prompts) // arguments.streams, 1)]
        engine = specjax.Engine(target, dtype="bfloat16", quantize=quantize)
        with running_server(*flags) as url, engine:
            sides = partial(with_server, url, 1, limit), partial(with_stream, engine, limit)
            compare("`engine.stream`", *sides, [warm_up[0], *([prompt] for prompt in chosen)])
    if clients:
        count = max(len(prompts) // (2 * clients), 1)
        turns = [warm_up[1], *(prompts[start::count] for start in range(count))]
        with running_server(*flags) as url, tempfile.TemporaryDirectory() as folder:
            path = gguf_file(target, gguf_type, Path(folder))
            peer = LlamaCpp(path, library().threads, True, max_length, clients)
            theirs = partial(with_peer, peer, clients, eos_id_of(target), limit)
            compare("llama.cpp", partial(with_server, url, clients, limit), theirs, turns)


if __name__ == "__main__":
    main()
