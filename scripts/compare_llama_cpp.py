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
from llama_cpp_peer import FORMATS, LlamaCpp, gguf_file
from measure_worst_cases import WrongDrafter
from sample_text import sample_tokens

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.ops.cpu.library import library

PASS_SIZES = (1, 4, 8)  # in tokens
PASSES = 12  # in each timing
PEERS = {"llama.cpp": False, "llama.cpp, flash": True}  # whether each uses flash attention

Case = tuple[str, int | str]  # who runs, and a pass size or "prefill"


def our_pass(engine: specjax.Engine, prompt: list[int]) -> float:
    stream = engine.stream(prompt, max_new_tokens=PASSES + 1, ignore_eos=True, temperature=0)
    next(stream)
    began = time.perf_counter()
    rounds = len(list(stream))
    return (time.perf_counter() - began) / rounds


def our_prefill(engine: specjax.Engine, prompt: list[int]) -> float:
    engine.with_core(lambda core: core.reset())  # empties the prefix cache
    engine.generate(prompt[-8:], max_new_tokens=1)  # allocates the new KV cache, untimed
    began = time.perf_counter()
    engine.generate(prompt, max_new_tokens=1)
    return time.perf_counter() - began


def their_pass(peer: LlamaCpp, prompt: list[int], size: int) -> float:
    starts = range(len(prompt), len(prompt) + PASSES)
    return statistics.mean(peer.run(prompt[:size], start, all_logits=True) for start in starts)


def interleave(runs: dict[Case, Callable[[], float]], repeats: int) -> dict[Case, list[float]]:
    """Times each case in turn, `repeats` times, after one more turn that warms them up."""
    seconds: dict[Case, list[float]] = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            time.sleep(0.05)  # lets the other side's threads stop spinning
            seconds[name].append(run())
    return {name: values[1:] for name, values in seconds.items()}


def format_ratio(numerators: list[float], denominators: list[float]) -> str:
    """The median and the quartiles of the ratios of paired timings."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def compare(arguments: argparse.Namespace, format_name: str, folder: Path) -> None:
    (gguf_type, *_), quantize = FORMATS[format_name]
    checkpoint = Checkpoint(arguments.model)
    gguf_path = gguf_file(checkpoint, gguf_type, folder)
    context = sample_tokens(checkpoint, arguments.context)
    prompt = sample_tokens(checkpoint, arguments.prefill)
    max_length = max(len(context), len(prompt)) + 64

    # The drafts are wrong, so each round is a pass over `size` tokens that yields one.
    engines = {
        size: specjax.Engine(
            arguments.model,
            dtype="bfloat16",
            quantize=quantize,
            drafter=WrongDrafter(),
            num_speculative_tokens=size - 1,
        )
        for size in PASS_SIZES
    }
    runs: dict[Case, Callable[[], float]] = {}
    runs["specjax", "prefill"] = partial(our_prefill, engines[1], prompt)
    for size in PASS_SIZES:
        runs["specjax", size] = partial(our_pass, engines[size], context)
    for peer, flash_attention in PEERS.items():
        prefiller = LlamaCpp(gguf_path, library().threads, flash_attention, max_length)
        decoder = LlamaCpp(gguf_path, library().threads, flash_attention, max_length)
        decoder.run(context, 0, all_logits=False)
        our_tokens = engines[1].generate(context, max_new_tokens=1, temperature=0).token_ids
        if our_tokens != [decoder.best_token()]:
            print("Warning: the two disagree on the next token, so their weights may differ.")
        runs[peer, "prefill"] = partial(prefiller.run, prompt, 0, all_logits=False)
        for size in PASS_SIZES:
            runs[peer, size] = partial(their_pass, decoder, context, size)
    seconds = interleave(runs, arguments.repeats)

    print(f"\n{format_name} against {gguf_type}; {engines[1].kernels}; median (quartiles)\n")
    print_table(seconds, len(prompt))


def print_table(seconds: dict[Case, list[float]], prompt_length: int) -> None:
    print("| | specjax, ms | llama.cpp, ms | speed-up | cost against our 1-token pass |")
    print("|---|---|---|---|---|")
    titles: dict[int | str, str] = {size: f"{size}-token pass" for size in PASS_SIZES}
    titles["prefill"] = f"prefill of {prompt_length}"
    for work, title in titles.items():
        ours = seconds["specjax", work]
        theirs = min([seconds[peer, work] for peer in PEERS], key=statistics.median)
        times = " | ".join(f"{statistics.median(side) * 1e3:.1f}" for side in (ours, theirs))
        cost = format_ratio(ours, seconds["specjax", 1]) if work in PASS_SIZES[1:] else ""
        print(f"| {title} | {times} | {format_ratio(theirs, ours)} | {cost} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--context", type=int, default=128, help="tokens cached before a pass")
    parser.add_argument("--prefill", type=int, default=512, help="tokens in the timed prompt")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the GGUF files")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    print(
        f"llama-cpp-python {llama_cpp.__version__}:", llama_cpp.llama_print_system_info().decode()
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.formats:
            compare(arguments, name, arguments.keep or Path(folder))


if __name__ == "__main__":
    main()
