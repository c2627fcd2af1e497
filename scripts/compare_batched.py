"""Throughput on many prompts at once: specjax's default against llama.cpp and transformers.

    pip install '.[bench,compare]' && python scripts/compare_batched.py --prompts FILE

All decode greedily on the same threads, and prefill counts. They take turns: whoever has generated
the fewest tokens goes next. llama.cpp is timed in `llama_decode` alone, which favours it.
"""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llama_cpp_peer import FORMATS, LlamaCpp, Row, common_prefix_length, eos_id_of, gguf_file

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import encode_workload, read_workload, spread
from specjax.jobs.batch.pipeline import Pipeline
from specjax.jobs.batch.requests import BatchRequest
from specjax.ops.cpu.library import library

Steps = Iterator[tuple[int, float]]  # how many tokens each step generated, and its seconds
Prompts = list[list[int]]
TURN_SECONDS = 2.0


def with_specjax(engine: specjax.Engine, prompts: Prompts, limit: int) -> Steps:
    """Runs the same loop as `specjax batch`."""
    requests = (BatchRequest(index, "", turns=[prompt]) for index, prompt in enumerate(prompts))
    options = {"seed": 0, "max_new_tokens": limit, "temperature": 0}
    pipeline = Pipeline(engine, requests, options, begun={})
    while not pipeline.is_finished:
        tokens_before = pipeline.tokens
        began = time.perf_counter()
        list(pipeline.step())
        yield pipeline.tokens - tokens_before, time.perf_counter() - began


def with_llama_cpp(peer: LlamaCpp, slots: int, eos: int, prompts: Prompts, limit: int) -> Steps:
    """Continuous batching. A slot reuses the cache of the prefix that its next prompt shares."""
    waiting = deque(prompts)
    texts: list[list[int]] = [[] for _ in range(slots)]
    num_cached = [0] * slots
    max_lengths: dict[int, int] = {}  # of the slots that are busy
    while waiting or max_lengths:
        for slot in range(slots):
            if waiting and slot not in max_lengths:
                prompt = waiting.popleft()
                shared = common_prefix_length(texts[slot], prompt[:-1])
                num_cached[slot] = min(num_cached[slot], shared)
                texts[slot] = list(prompt)
                max_lengths[slot] = len(prompt) + limit
                peer.forget(slot, num_cached[slot])
        rows = [
            Row(
                texts[slot][position], position, slot, wants_logits=position == len(texts[slot]) - 1
            )
            for slot in sorted(max_lengths)
            for position in range(num_cached[slot], len(texts[slot]))
        ]
        # Prompts run apart from decoding. In a mixed batch, llama.cpp would cut them into many
        # small passes.
        if prefill_rows := [row for row in rows if not row.wants_logits]:
            rows = prefill_rows
        rows = rows[: peer.BATCH]
        seconds = peer.decode(rows)
        num_generated = 0
        for index, row in enumerate(rows):
            num_cached[row.slot] += 1
            if row.wants_logits:
                token = peer.best_token(index)
                texts[row.slot].append(token)
                num_generated += 1
                if token == eos or len(texts[row.slot]) == max_lengths[row.slot]:
                    del max_lengths[row.slot]
        yield num_generated, seconds


def with_transformers(name: str, dtype: str, size: int, prompts: Prompts, limit: int) -> Steps:
    """Static batches of `size`. The prompts are sorted by length, to reduce padding."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(library().threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = sorted(prompts, key=len)
    eos = tokenizer.eos_token_id
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt")
        began = time.perf_counter()
        texts = model.generate(**batch, max_new_tokens=limit, do_sample=False)
        seconds = time.perf_counter() - began
        num_generated = 0
        for answer in texts[:, batch.input_ids.shape[1] :].tolist():
            num_generated += answer.index(eos) + 1 if eos in answer else len(answer)
        yield num_generated, seconds


@dataclass(order=True)
class Total:
    tokens: int = 0
    seconds: float = 0.0


def take_turns(runs: dict[str, Steps]) -> dict[str, Total]:
    totals = {name: Total() for name in runs}
    unfinished = set(runs)
    while unfinished:
        name = min(unfinished, key=lambda name: totals[name])
        total = totals[name]
        time.sleep(0.05)  # lets the previous run's threads stop spinning
        end_of_turn = total.seconds + TURN_SECONDS
        for tokens, seconds in runs[name]:
            total.tokens += tokens
            total.seconds += seconds
            if total.seconds >= end_of_turn:
                break
        else:
            unfinished.remove(name)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--format", choices=FORMATS, default="bfloat16")
    add("--prompts", help="as for specjax bench")
    add("--limit", type=int, default=64, help="as for specjax bench")
    add("--max-new-tokens", type=int, default=128)
    add("--llama-cpp", nargs="*", default=["16", "16:flash"], metavar="SLOTS[:flash]")
    add("--transformers", nargs="*", default=[], metavar="BATCH:DTYPE")
    arguments = parser.parse_args()

    (gguf_type, *_), quantize = FORMATS[arguments.format]
    target = Checkpoint(arguments.model)
    tasks = spread(read_workload(arguments.prompts), arguments.limit)
    limit = arguments.max_new_tokens
    prompts, max_length = encode_workload(tasks, target, {"chat": True, "max_new_tokens": limit})
    engine = specjax.Engine(target, dtype="bfloat16", quantize=quantize)
    engine.warmup()
    runs = {"specjax": with_specjax(engine, prompts, limit)}
    with tempfile.TemporaryDirectory() as folder:
        path = gguf_file(target, gguf_type, Path(folder))
        eos = eos_id_of(target)
        for setting in arguments.llama_cpp:
            slots = int(setting.removesuffix(":flash"))
            peer = LlamaCpp(path, library().threads, "flash" in setting, max_length, slots)
            runs[f"llama.cpp, {setting}"] = with_llama_cpp(peer, slots, eos, prompts, limit)
        for setting in arguments.transformers:
            size, dtype = setting.split(":")
            steps = with_transformers(arguments.model, dtype, int(size), prompts, limit)
            runs[f"transformers, {setting}"] = steps
        totals = take_turns(runs)

    lengths = sorted(map(len, prompts))
    print(f"{arguments.model}, {arguments.format}; {engine.kernels}")
    print(
        f"{len(lengths)} prompts of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths)} in all\n"
    )
    print("| | tokens | seconds | tokens/s | specjax's speed-up |\n|---|---|---|---|---|")
    our_rate = totals["specjax"].tokens / totals["specjax"].seconds
    for name, total in totals.items():
        rate = total.tokens / total.seconds
        speed_up = our_rate / rate
        print(f"| {name} | {total.tokens} | {total.seconds:.1f} | {rate:.1f} | {speed_up:.2f} |")


if __name__ == "__main__":
    main()
