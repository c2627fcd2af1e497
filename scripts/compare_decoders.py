"""Decoding speed on a workload: specjax's default against each mode of llama.cpp and transformers.

    pip install '.[bench,compare]' && python scripts/compare_decoders.py [--prompts FILE]

All decode greedily on the same threads, and take turns prompt by prompt. Prefill is left out.
specjax and transformers are timed whole; llama.cpp in `llama_decode` alone, which flatters it.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_cpp_peer import FORMATS, LlamaCpp, export_gguf

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import read_workload, spread
from specjax.engine.inputs.options import Options
from specjax.engine.inputs.prompts import PromptEncoder
from specjax.ops.cpu.library import library

Decoder = Callable[[list[int], int], tuple[int, float]]  # to the tokens made, and the seconds
Drafter = Callable[[list[int]], tuple[list[int], float]]
# Their passes grow dear with each token, so short drafts serve them best.
DRAFT_TOKENS, CONTEXT = 2, 4096


def with_specjax(engine: specjax.Engine, prompt: list[int], limit: int) -> tuple[int, float]:
    began = time.perf_counter()
    result = engine.generate(prompt, max_new_tokens=limit, temperature=0)
    return len(result.token_ids), time.perf_counter() - began - result.stats.prefill_seconds


def with_llama_cpp(
    peer: LlamaCpp, draft: Drafter, eos: int, prompt: list[int], limit: int
) -> tuple[int, float]:
    peer.catch_up(prompt[:-1])
    draft(prompt)
    text, seconds = list(prompt), 0.0
    while len(text) - len(prompt) < limit and eos not in text[len(prompt) :]:
        drafts, drafting = draft(text)
        seconds += drafting + peer.run([text[-1], *drafts], len(text) - 1, all_logits=True)
        for row, drafted in enumerate([*drafts, None]):
            text.append(peer.best_token(row))
            if text[-1] != drafted:
                break
    return len(text) - len(prompt), seconds


def lookup(text: list[int]) -> tuple[list[int], float]:
    drafter = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=DRAFT_TOKENS)
    return drafter(np.array(text, np.intc)).tolist(), 0.0


def small_model(peer: LlamaCpp, text: list[int]) -> tuple[list[int], float]:
    drafts, seconds = [], 0.0
    for _ in range(DRAFT_TOKENS):
        seconds += peer.catch_up(text + drafts)
        drafts.append(peer.best_token())
    return drafts, seconds


def llama_cpp_modes(target: Checkpoint, draft: Checkpoint, kind: str, folder: Path) -> dict:
    for name, checkpoint in (("target", target), ("draft", draft)):
        export_gguf(checkpoint, kind, folder / name)
    peer, small = (
        LlamaCpp(folder / n, library().threads, False, CONTEXT) for n in ("target", "draft")
    )
    drafters = {
        "plain": lambda _: ([], 0.0),
        "lookup": lookup,
        "draft model": partial(small_model, small),
    }
    eos = target.tokenizer.eos_id
    return {f"llama.cpp, {n}": partial(with_llama_cpp, peer, d, eos) for n, d in drafters.items()}


def transformers_modes(target: Checkpoint, draft: Checkpoint, dtype: str) -> dict:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(library().threads)
    model, small = (
        AutoModelForCausalLM.from_pretrained(c.name, dtype=dtype) for c in (target, draft)
    )

    class Clock:
        """A streamer, which is handed the prompt and then each step's tokens."""

        def __init__(self) -> None:
            self.steps = []

        def put(self, tokens: torch.Tensor) -> None:
            self.steps.append((tokens.numel(), time.perf_counter()))

        def end(self) -> None:
            pass

    def decode(options: dict, prompt: list[int], limit: int) -> tuple[int, float]:
        clock, ids = Clock(), torch.tensor([prompt])
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, max_new_tokens=limit, streamer=clock, **options)
        return sum(count for count, _ in clock.steps[2:]), clock.steps[-1][1] - clock.steps[1][1]

    modes = {
        "plain": {},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assisted": {"assistant_model": small},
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
    arguments = parser.parse_args()

    (kind, quantize), target = FORMATS[arguments.format], Checkpoint(arguments.model)
    draft = Checkpoint(arguments.draft_model)
    engine = specjax.Engine(target, dtype="bfloat16", quantize=quantize, max_num_seqs=1)
    engine.warmup()
    encoder = PromptEncoder(target.tokenizer, target.config.integer("vocab_size"), CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        decoders: dict[str, Decoder] = {"specjax": partial(with_specjax, engine)}
        if arguments.peer == "llama.cpp":
            decoders |= llama_cpp_modes(target, draft, kind, Path(folder))
        else:
            decoders |= transformers_modes(target, draft, arguments.their_dtype)
        totals = {name: np.zeros(2) for name in decoders}
        for task in spread(read_workload(arguments.prompts), arguments.limit):
            prompt = encoder.encode(task.prompt, Options(chat=True))
            for name, decode in decoders.items():
                totals[name] += decode(prompt, arguments.max_new_tokens)

    rates = {name: tokens / seconds for name, (tokens, seconds) in totals.items()}
    print(f"{arguments.model}, {arguments.format}; {engine.kernels}\n")
    print("| | tokens/s | specjax's speed-up |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rates['specjax'] / rate:.2f} |")


if __name__ == "__main__":
    main()
