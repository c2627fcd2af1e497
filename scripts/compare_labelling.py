"""Labels tickets with a three-field object: specjax, its plain decoding, and llama.cpp.

python scripts/compare_labelling.py [--repeats N] [--without-llama-cpp]

Also measures what a free request loses beside a constrained one. Only decoding is timed.
"""

import argparse
import csv
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from specjax import Engine, Request
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import read_workload, spread
from specjax.utils.system import usable_cores

TICKETS = Path(__file__).parent.parent / "examples/tickets.csv"
LABEL = {
    "type": "object",
    "properties": {
        "category": {"enum": ["billing", "bug", "account", "other"]},
        "urgency": {"enum": ["low", "medium", "high"]},
        "spam": {"type": "boolean"},
    },
    "required": ["category", "urgency", "spam"],
    "additionalProperties": False,
}
ASK = "Label this support ticket in JSON, with its category, its urgency and whether it is spam."
FREE_TOKENS = 64
# Each of these outlasts a free request. In the first, most tokens are forced; in the second, few.
NEIGHBOURS = {
    "a list of labels": {"type": "array", "items": LABEL, "minItems": 100},
    "a list of strings": {"type": "array", "items": {"type": "string"}, "minItems": 1000},
}

Labeller = Callable[[list[int]], tuple[list[int], float]]  # gives the tokens and their seconds


def forget(engine: Engine) -> None:
    """So that no drafter has seen the answers before."""
    engine.with_core(lambda core: core.reset())


def label(engine: Engine, prompt: list[int]) -> tuple[list[int], float]:
    result = engine.generate(prompt, json_schema=LABEL, temperature=0)
    return result.token_ids, result.stats.decode_seconds


def llama_cpp_labellers(checkpoint: Checkpoint, folder: str) -> dict[str, Labeller]:
    from llama_cpp_peer import LlamaCpp, export_gguf

    path = Path(folder, "bf16.gguf")
    export_gguf(checkpoint, "bf16", path, with_tokenizer=True)
    return {
        f"llama.cpp{', flash attention' * flash}": partial(
            LlamaCpp(path, usable_cores(), flash, context=512).answer_in_json, json.dumps(LABEL)
        )
        for flash in (False, True)
    }


def compare_labellers(
    labellers: dict[str, Labeller], engine: Engine, prompts: list[list[int]], repeats: int
) -> None:
    seconds = {name: [0.0] * repeats for name in labellers}
    answers: dict[str, list[list[int]]] = {name: [] for name in labellers}
    for labeller in labellers.values():
        labeller(prompts[0])
    for repeat in range(repeats):
        forget(engine)
        for prompt in prompts:
            for name, labeller in labellers.items():
                tokens, taken = labeller(prompt)
                answers[name].append(tokens)
                seconds[name][repeat] += taken
    assert answers["specjax"] == answers["plain"]

    print("| | tokens an answer | ms an answer | time against specjax |\n|---|---|---|---|")
    for name, own in seconds.items():
        tokens = statistics.mean(map(len, answers[name]))
        milliseconds = 1000 * statistics.mean(own) / len(prompts)
        ratios = [each / ours for each, ours in zip(own, seconds["specjax"], strict=True)]
        print(f"| {name} | {tokens:.1f} | {milliseconds:.0f} | {describe(ratios)} |", flush=True)


def seconds_beside(engine: Engine, prompt: Any, neighbour: Request) -> float:
    """The decoding time of a free request, while `neighbour` runs too."""
    forget(engine)
    other = engine.add_request(neighbour)
    own = engine.add_request(prompt, chat=True, max_new_tokens=FREE_TOKENS, ignore_eos=True)
    result = None
    while engine.has_unfinished_requests():
        for piece in engine.step():
            if piece.request_id == own and piece.result:
                result = piece.result
                engine.abort_request(other)
    assert result
    return result.stats.decode_seconds


def compare_neighbours(engine: Engine, prompts: list[list[int]], repeats: int) -> None:
    neighbours: dict[str, dict[str, Any]] = {"a free request": {"ignore_eos": True}}
    neighbours |= {name: {"json_schema": schema} for name, schema in NEIGHBOURS.items()}
    free_prompts = [task.prompt for task in spread(read_workload(None), 6)]
    for options in neighbours.values():
        seconds_beside(engine, free_prompts[0], Request(prompts[0], **options))
    seconds = {name: [0.0] * repeats for name in neighbours}
    for repeat in range(repeats):
        for free, other in zip(free_prompts, prompts, strict=False):
            for name, options in neighbours.items():
                seconds[name][repeat] += seconds_beside(engine, free, Request(other, **options))

    print("\n| A free request, beside | its speed against beside a free one |\n|---|---|")
    for name in NEIGHBOURS:
        pairs = zip(seconds["a free request"], seconds[name], strict=True)
        print(f"| {name} | {describe([usual / own for usual, own in pairs])} |")


def describe(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--without-llama-cpp", action="store_true")
    arguments = parser.parse_args()

    checkpoint = Checkpoint.of_target(arguments.model, {})
    engine = Engine(checkpoint)
    with TICKETS.open(newline="", encoding="utf-8") as file:
        questions = [f"{ASK}\n\n{row['text']}" for row in csv.DictReader(file)]
    prompts = [request.prompt for request in engine.prepare(questions, {"chat": True}, "it")[0]]
    labellers: dict[str, Labeller] = {
        "specjax": partial(label, engine),
        "plain": partial(label, Engine(checkpoint, drafter=None)),
    }
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.without_llama_cpp:
            labellers |= llama_cpp_labellers(checkpoint, folder)
        compare_labellers(labellers, engine, prompts, arguments.repeats)
    compare_neighbours(engine, prompts, arguments.repeats)


if __name__ == "__main__":
    main()
