"""Decoding speed on a workload: specjax's default against each mode of llama.cpp and transformers.

    pip install '.[bench,compare]' && python scripts/compare_decoders.py [--prompts FILE]

All decode greedily on the same threads, and take turns prompt by prompt. Prefill is left out.
specjax and transformers are timed with their host work. llama.cpp is timed in `llama_decode` alone,
which favours it.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_cpp_peer import FORMATS, LlamaCpp, eos_id_of, gguf_file

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import read_workload, spread
from specjax.engine.inputs.options import Options
from specjax.engine.inputs.prompts import PromptEncoder
from specjax.ops.cpu.library import library

# Takes a prompt and a limit on new tokens. Returns how many it generated, and the seconds.
Decoder = Callable[[list[int], int], tuple[int, float]]
# Takes the tokens so far. Returns the drafts, and the seconds that count against llama.cpp.
Drafter = Callable[[list[int]], tuple[list[int], float]]
DRAFT_TOKENS = 2  # llama.cpp's passes cost more with each token, so short drafts suit it best
CONTEXT = 4096


def with_specjax(engine: specjax.Engine, prompt: list[int], limit: int) -> tuple[int, float]:
    began = time.perf_counter()
    result = engine.generate(prompt, max_new_tokens=limit, temperature=0)
    return len(result.token_ids), time.perf_counter() - began - result.stats.prefill_seconds


def with_llama_cpp(
    peer: LlamaCpp, draft: Drafter, eos: int, prompt: list[int], limit: int
) -> tuple[int, float]:
    """Greedy speculative decoding with a chain of drafts."""
    # Neither the target's prefill nor the drafter's is timed.
    peer.catch_up(prompt[:-1])
    draft(prompt)
    text = list(prompt)
    seconds = 0.0
    while len(text) - len(prompt) < limit and eos not in text[len(prompt) :]:
        drafts, draft_seconds = draft(text)
        seconds += draft_seconds
        seconds += peer.run([text[-1], *drafts], len(text) - 1, all_logits=True)
        for row, drafted in enumerate([*drafts, None]):
            text.append(peer.best_token(row))
            if text[-1] != drafted:
                break
    return len(text) - len(prompt), seconds


def draft_by_lookup(text: list[int]) -> tuple[list[int], float]:
    drafter = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=DRAFT_TOKENS)
    return drafter(np.array(text, np.intc)).tolist(), 0.0


def draft_by_model(peer: LlamaCpp, text: list[int]) -> tuple[list[int], float]:
    drafts: list[int] = []
    seconds = 0.0
    for _ in range(DRAFT_TOKENS):
        seconds += peer.catch_up(text + drafts)
        drafts.append(peer.best_token())
    return drafts, seconds


def llama_cpp_modes(
    target: Checkpoint, draft: Checkpoint, gguf_type: str, folder: Path, flash_attention: bool
) -> dict[str, Decoder]:
    def load(checkpoint: Checkpoint) -> LlamaCpp:
        path = gguf_file(checkpoint, gguf_type, folder)
        return LlamaCpp(path, library().threads, flash_attention, CONTEXT)

    peer = load(target)
    drafters: dict[str, Drafter] = {
        "plain": lambda _: ([], 0.0),
        "lookup": draft_by_lookup,
        "draft model": partial(draft_by_model, load(draft)),
    }
    eos = eos_id_of(target)
    return {
        f"llama.cpp {gguf_type}, {name}": partial(with_llama_cpp, peer, drafter, eos)
        for name, drafter in drafters.items()
    }


def transformers_modes(target: Checkpoint, draft: Checkpoint, dtype: str) -> dict[str, Decoder]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(library().threads)
    model = AutoModelForCausalLM.from_pretrained(target.name, dtype=dtype)
    draft_model = AutoModelForCausalLM.from_pretrained(draft.name, dtype=dtype)

    class Clock:
        """A transformers streamer. It is given the prompt, and then each step's tokens."""

        def __init__(self) -> None:
            self.counts: list[int] = []
            self.times: list[float] = []

        def put(self, tokens: torch.Tensor) -> None:
            self.counts.append(tokens.numel())
            self.times.append(time.perf_counter())

        def end(self) -> None:
            pass

    def decode(options: dict[str, Any], prompt: list[int], limit: int) -> tuple[int, float]:
        clock = Clock()
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, max_new_tokens=limit, streamer=clock, **options)
        # Entry 0 is the prompt, and entry 1 is the step that includes the prefill.
        return sum(clock.counts[2:]), clock.times[-1] - clock.times[1]

    modes: dict[str, dict[str, Any]] = {
        "plain": {},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assisted": {"assistant_model": draft_model},
    }
    return {f"transformers, {name}": partial(decode, options) for name, options in modes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", choices=("llama.cpp", "transformers"), default="llama.cpp")
    parser.add_argument("--format", choices=FORMATS, default="bfloat16")
    parser.add_argument("--their-dtype", default="bfloat16", help="for transformers")
    parser.add_argument("--prompts", help="as for specjax bench")
    parser.add_argument("--limit", type=int, help="as for specjax bench")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--modes", default="", help="a pattern for the peer's modes to time")
    parser.add_argument("--flash-attention", action="store_true", help="for llama.cpp")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the GGUF files")
    arguments = parser.parse_args()

    gguf_types, quantize = FORMATS[arguments.format]
    target = Checkpoint(arguments.model)
    draft = Checkpoint(arguments.draft_model)
    make_engine = partial(specjax.Engine, target, dtype="bfloat16", quantize=quantize)
    engine = make_engine(max_num_seqs=1)
    plain = make_engine(max_num_seqs=1, drafter=None)
    engine.warmup()
    plain.warmup()
    encoder = PromptEncoder(target.tokenizer, target.config.integer("vocab_size"), CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        decoders: dict[str, Decoder] = {"specjax": partial(with_specjax, engine)}
        decoders["specjax, plain"] = partial(with_specjax, plain)
        if arguments.peer == "llama.cpp":
            files = arguments.keep or Path(folder)
            for gguf_type in gguf_types:
                decoders |= llama_cpp_modes(
                    target, draft, gguf_type, files, arguments.flash_attention
                )
        else:
            decoders |= transformers_modes(target, draft, arguments.their_dtype)
        decoders = {
            name: decode
            for name, decode in decoders.items()
            if name.startswith("specjax") or re.search(arguments.modes, name)
        }
        totals = {name: np.zeros(2) for name in decoders}  # tokens and seconds
        for task in spread(read_workload(arguments.prompts), arguments.limit):
            prompt = encoder.encode(task.prompt, Options(chat=True))
            for name, decode in decoders.items():
                totals[name] += decode(prompt, arguments.max_new_tokens)

    rates = {name: tokens / seconds for name, (tokens, seconds) in totals.items()}
    print(f"{arguments.model}, {arguments.format}; {engine.kernels}\n")
    print("| | tokens/s | specjax's speed-up | That of its plain decoding |\n|---|---|---|---|")
    for name, rate in rates.items():
        speedups = (f"{rates[ours] / rate:.2f}" for ours in ("specjax", "specjax, plain"))
        print(f"| {name} | {rate:.1f} | {' | '.join(speedups)} |")


if __name__ == "__main__":
    main()
