"""Throughput on many prompts at once: specjax's default against llama.cpp and transformers.

    pip install '.[bench,compare]' && python scripts/compare_batched.py --prompts FILE

All decode greedily on the same threads, and prefill counts. They take turns: whoever has generated
the fewest tokens goes next. llama.cpp is timed in `llama_decode` alone, which flatters it.
"""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from llama_cpp_peer import FORMATS, LlamaCpp, Row, common_length, export_gguf

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import encode_workload, read_workload, spread
from specjax.jobs.batch.pipeline import Pipeline
from specjax.jobs.batch.requests import BatchRequest
from specjax.ops.cpu.library import library

Steps = Iterator[tuple[int, float]]  # the tokens generated in each, and its seconds
Prompts = list[list[int]]
TURN_SECONDS = 2.0


def with_specjax(engine: specjax.Engine, prompts: Prompts, limit: int) -> Steps:
    """The loop of `specjax batch`."""
    orders = (BatchRequest(index, "", turns=[prompt]) for index, prompt in enumerate(prompts))
    pipeline = Pipeline(engine, orders, {"seed": 0, "max_new_tokens": limit, "temperature": 0}, {})
    while not pipeline.is_finished:
        began, before = time.perf_counter(), pipeline.tokens
        list(pipeline.step())
        yield pipeline.tokens - before, time.perf_counter() - began


def with_llama_cpp(peer: LlamaCpp, slots: int, eos: int, prompts: Prompts, limit: int) -> Steps:
    """Continuous batching, in which a slot keeps what its last prompt shares with its next."""
    waiting, texts = deque(prompts), [[] for _ in range(slots)]
    cached, ends = [0] * slots, {}
    while waiting or ends:
        for slot in range(slots):
            if waiting and slot not in ends:
                prompt = waiting.popleft()
                cached[slot] = min(cached[slot], common_length(texts[slot], prompt[:-1]))
                texts[slot], ends[slot] = list(prompt), len(prompt) + limit
                peer.forget(slot, cached[slot])
        rows = [
            Row(texts[slot][place], place, slot, place == len(texts[slot]) - 1)
            for slot in sorted(ends)
            for place in range(cached[slot], len(texts[slot]))
        ]
        # Mixed with single tokens, a prompt would be cut into many small passes.
        rows = ([row for row in rows if not row.wants_logits] or rows)[: peer.BATCH]
        seconds = peer.decode(rows)
        for number, row in enumerate(rows):
            cached[row.slot] += 1
            if row.wants_logits:
                (text := texts[row.slot]).append(peer.best_token(number))
                if text[-1] == eos or len(text) == ends[row.slot]:
                    del ends[row.slot]
        yield sum(row.wants_logits for row in rows), seconds


def with_transformers(name: str, dtype: str, size: int, prompts: Prompts, limit: int) -> Steps:
    """Prompts are sorted by length, to spare it padding."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(library().threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts, eos = sorted(prompts, key=len), tokenizer.eos_token_id
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt")
        began = time.perf_counter()
        texts = model.generate(**batch, max_new_tokens=limit, do_sample=False)
        seconds, answers = (
            time.perf_counter() - began,
            texts[:, batch.input_ids.shape[1] :].tolist(),
        )
        yield sum(each.index(eos) + 1 if eos in each else len(each) for each in answers), seconds


def take_turns(runs: dict[str, Steps]) -> dict[str, tuple[int, float]]:
    totals, going = dict.fromkeys(runs, (0, 0.0)), set(runs)
    while going:
        name = min(going, key=totals.__getitem__)
        time.sleep(0.05)  # lets the last one's threads stop spinning
        until = totals[name][1] + TURN_SECONDS
        for tokens, seconds in runs[name]:
            totals[name] = totals[name][0] + tokens, totals[name][1] + seconds
            if totals[name][1] >= until:
                break
        else:
            going.remove(name)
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

    (kind, quantize), target = FORMATS[arguments.format], Checkpoint(arguments.model)
    tasks, limit = (
        spread(read_workload(arguments.prompts), arguments.limit),
        arguments.max_new_tokens,
    )
    prompts, longest = encode_workload(tasks, target, {"chat": True, "max_new_tokens": limit})
    engine = specjax.Engine(target, dtype="bfloat16", quantize=quantize)
    engine.warmup()
    runs = {"specjax": with_specjax(engine, prompts, limit)}
    with tempfile.TemporaryDirectory() as folder:
        export_gguf(target, kind, path := Path(folder, kind))
        for setting in arguments.llama_cpp:
            slots, eos = int(setting.removesuffix(":flash")), target.tokenizer.eos_id
            peer = LlamaCpp(path, library().threads, "flash" in setting, longest, slots)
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
    ours = totals["specjax"][0] / totals["specjax"][1]
    for name, (tokens, seconds) in totals.items():
        rate = tokens / seconds
        print(f"| {name} | {tokens} | {seconds:.1f} | {rate:.1f} | {ours / rate:.2f} |")


if __name__ == "__main__":
    main()
