"""Times specjax and a natively built llama.cpp in turn, on the same weights and threads.

    pip install '.[bench]' && python scripts/compare_llama_cpp.py

specjax is timed through `Engine.generate`: whole rounds, with sampling and host work. llama.cpp is
timed in `llama_decode` alone, with flash attention on and off, and the faster setting counts.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llama_cpp
from llama_cpp_peer import FORMATS, LlamaCpp, export_gguf
from measure_worst_cases import WrongDrafter
from sample_text import sample_tokens

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.ops.cpu.library import library

PASS_SIZES, PASSES = (1, 4, 8), 12


def our_pass(engine: specjax.Engine, prompt: list[int]) -> float:
    stream = engine.stream(prompt, max_new_tokens=PASSES + 1, ignore_eos=True, temperature=0)
    next(stream)
    began = time.perf_counter()
    rounds = len(list(stream))
    return (time.perf_counter() - began) / rounds


def our_prefill(engine: specjax.Engine, prompt: list[int]) -> float:
    engine.with_core(lambda core: core.reset())  # or the prompt would be found in the cache
    engine.generate(prompt[-8:], max_new_tokens=1)  # makes the new cache
    began = time.perf_counter()
    engine.generate(prompt, max_new_tokens=1)
    return time.perf_counter() - began


def their_pass(peer: LlamaCpp, prompt: list[int], size: int) -> float:
    starts = range(len(prompt), len(prompt) + PASSES)
    return statistics.mean(peer.run(prompt[:size], start, all_logits=True) for start in starts)


def interleave(runs: dict[tuple, Callable[[], float]], repeats: int) -> dict[tuple, list[float]]:
    """Runs each in turn, again and again. The first turn warms up and is dropped."""
    seconds = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            time.sleep(0.05)  # lets the other side's threads stop spinning
            seconds[name].append(run())
    return {name: values[1:] for name, values in seconds.items()}


def ratio(above: list[float], below: list[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def compare(arguments: argparse.Namespace, name: str, folder: Path) -> None:
    (kind, quantize), checkpoint = FORMATS[name], Checkpoint(arguments.model)
    export_gguf(checkpoint, kind, folder / kind)
    context = sample_tokens(checkpoint, arguments.context)
    prompt = sample_tokens(checkpoint, arguments.prefill)
    room = max(len(context), len(prompt)) + 64

    load = partial(specjax.Engine, arguments.model, dtype="bfloat16", quantize=quantize)
    engines = {n: load(drafter=WrongDrafter(), num_speculative_tokens=n - 1) for n in PASS_SIZES}
    runs = {("specjax", "prefill"): partial(our_prefill, engines[1], prompt)}
    runs |= {("specjax", n): partial(our_pass, engines[n], context) for n in PASS_SIZES}
    for flash in (False, True):
        reader, decoder = (
            LlamaCpp(folder / kind, library().threads, flash, room) for _ in range(2)
        )
        decoder.run(context, 0, all_logits=False)
        theirs = decoder.best_token()
        if [theirs] != engines[1].generate(context, max_new_tokens=1, temperature=0).token_ids:
            print("Warning: the two disagree on the next token, so their weights may differ.")
        runs[flash, "prefill"] = partial(reader.run, prompt, 0, all_logits=False)
        runs |= {(flash, n): partial(their_pass, decoder, context, n) for n in PASS_SIZES}
    seconds = interleave(runs, arguments.repeats)

    print(f"\n{name} against {kind}; {engines[1].kernels}; median (quartiles)\n")
    print("| | specjax, ms | llama.cpp, ms | speed-up | cost against our 1-token pass |")
    print("|---|---|---|---|---|")
    for case in (*PASS_SIZES, "prefill"):
        ours = seconds["specjax", case]
        theirs = min(seconds[False, case], seconds[True, case], key=statistics.median)
        title = f"prefill of {len(prompt)}" if case == "prefill" else f"{case}-token pass"
        times = " | ".join(f"{statistics.median(side) * 1e3:.1f}" for side in (ours, theirs))
        cost = ratio(ours, seconds["specjax", 1]) if case in PASS_SIZES[1:] else ""
        print(f"| {title} | {times} | {ratio(theirs, ours)} | {cost} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--context", type=int, default=128, help="tokens cached before a pass")
    parser.add_argument("--prefill", type=int, default=512, help="tokens in the timed prompt")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    print(
        f"llama-cpp-python {llama_cpp.__version__}:", llama_cpp.llama_print_system_info().decode()
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.formats:
            compare(arguments, name, Path(folder))


if __name__ == "__main__":
    main()
