"""Keeps a server busy with many clients, of which some disconnect, and checks every answer.

    pip install '.[serve]' openai && python scripts/soak_server.py

The right text is that of plain decoding, one request at a time. The exit status is 1 if any text is
wrong, if a page of the KV cache is still held at the end, or if memory has kept growing.
"""

import argparse
import asyncio
import collections
import random
import sys
import time
import urllib.request
from typing import Any, NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families
from server_process import running_server

import specjax
from specjax.data.workloads import read_workload

KEYS = "first", "second", "third"
DISCONNECTING = 0.2  # of the requests
MOST_GROWTH = 0.02  # of memory, after the first stretch has touched the KV cache and the buffers
STRETCHES = 5
KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "stop": ["e ", "\n\n"]},
    {"temperature": 0.7, "regex": "[A-Za-z ,]{9,60}[.]"},
]


class Case(NamedTuple):
    messages: list[dict[str, str]]
    options: dict[str, Any]
    text: str


def make_cases(model: str, count: int, max_tokens: int, prompt_characters: int) -> list[Case]:
    tasks = read_workload(None)
    cases = []
    with specjax.Engine(model, drafter=None, max_num_seqs=1) as engine:
        for number in range(count):
            question = str(tasks[number % len(tasks)].prompt)[:prompt_characters]
            messages = [{"role": "user", "content": question}]
            options = KINDS[number % len(KINDS)] | {"seed": number, "max_new_tokens": max_tokens}
            cases.append(Case(messages, options, engine.generate(messages, **options).text))
    return cases


async def ask(client: openai.AsyncOpenAI, case: Case, streams: bool, parts: list[str]) -> None:
    response = await client.chat.completions.create(
        model="any", messages=case.messages, stream=streams, logprobs=True, extra_body=case.options
    )
    if not streams:
        parts.append(response.choices[0].message.content)
        return
    async with response:
        async for chunk in response:
            parts.append(chunk.choices[0].delta.content or "")


async def keep_asking(
    url: str, seed: int, cases: list[Case], until: float, counts: collections.Counter[str]
) -> None:
    chance = random.Random(seed)
    usual_seconds = 1.0
    key = chance.choice(KEYS)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        while time.monotonic() < until:
            case = chance.choice(cases)
            parts: list[str] = []
            began = time.monotonic()
            task = asyncio.create_task(ask(client, case, chance.random() < 0.75, parts))
            disconnects = chance.random() < DISCONNECTING
            await asyncio.wait(
                [task], timeout=chance.uniform(0, usual_seconds) if disconnects else None
            )
            if task.done():
                task.result()
                usual_seconds = time.monotonic() - began
                counts["answered" if "".join(parts) == case.text else "wrong"] += 1
            else:
                task.cancel()
                await asyncio.wait([task])
                counts["disconnected" if case.text.startswith("".join(parts)) else "wrong"] += 1


def read_metrics(url: str) -> dict[str, float]:
    request = urllib.request.Request(
        f"{url}/metrics", headers={"Authorization": f"Bearer {KEYS[0]}"}
    )
    with urllib.request.urlopen(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


async def soak(url: str, cases: list[Case], clients: int, seconds: float) -> bool:
    """Prints the server's state before the first stretch of work, and after each."""
    counts: collections.Counter[str] = collections.Counter()
    memory = []
    held = []
    print("| Stretch | Answered | Disconnected | Wrong | KV cache in use | Memory, MB |")
    print("|---|---|---|---|---|---|")
    for stretch in range(STRETCHES + 1):
        if stretch:
            until = time.monotonic() + seconds / STRETCHES
            seeds = range(stretch * clients, (stretch + 1) * clients)
            await asyncio.gather(*(keep_asking(url, seed, cases, until, counts) for seed in seeds))
            await asyncio.sleep(0.5)  # for the last disconnections to arrive
        metrics = read_metrics(url)
        memory.append(metrics["process_resident_memory_bytes"] / 1e6)
        held.append(metrics["vllm:kv_cache_usage_perc"])
        row = stretch, counts["answered"], counts["disconnected"], counts["wrong"], held[-1]
        print("|", " | ".join(map(str, row)), f"| {memory[-1]:.0f} |", flush=True)
    is_steady = memory[-1] <= memory[1] * (1 + MOST_GROWTH)
    return counts["answered"] > 0 and not counts["wrong"] and not any(held) and is_steady


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--clients", type=int, default=64)
    add("--seconds", type=float, default=600)
    add("--cases", type=int, default=48, help="how many different requests there are")
    add("--max-new-tokens", type=int, default=64)
    add("--prompt-characters", type=int, default=1000)
    arguments, server_flags = parser.parse_known_args()

    limits = arguments.max_new_tokens, arguments.prompt_characters
    cases = make_cases(arguments.model, arguments.cases, *limits)
    with running_server("--model", arguments.model, "--api-key", *KEYS, *server_flags) as url:
        is_sound = asyncio.run(soak(url, cases, arguments.clients, arguments.seconds))
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
