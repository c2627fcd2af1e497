"""Checks specjax on a Neuron instance from end to end, and prints a report to paste into a bug.

Each mode must give the ids of plain float32 decoding on the CPU, greedy and seeded, while sequences
cross bucket edges, join and leave, and must compile nothing after its start.
"""

import argparse
import contextlib
import os
import platform
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax import Draft, Engine, Request, Result, SpecjaxError
from specjax.core.noise import Stream, make_keys
from specjax.jobs.doctor import compare
from specjax.ops.platforms.select import choose_platform
from specjax.utils.text import escape_controls

EAGLE = Path(__file__).parent.parent / "examples/smollm2-135m-eagle3"
PACKAGES = "specjax", "jax", "jaxlib", "flax", "jax-neuronx", "libneuronxla", "neuronx-cc"
BUCKETS = {"context_length_buckets": "32,96", "token_gen_buckets": "48,128"}
TEXT = (
    "The lighthouse keeper wrote down the weather each morning. On Monday the wind came from the "
    "north, and the sea was calm. On Tuesday the wind came from the west, and the sea was rough. "
    "On Wednesday the wind came from the south, and the sea was calm. On Thursday the wind came "
    "from the east, and the sea was rough. On Friday the wind came from the north, and the sea was "
    "calm. On Saturday the wind came from the west, and the sea was rough."
)
# The lengths of prompts and answers, on both sides of each bucket's edge.
LENGTHS = (9, 48), (32, 20), (33, 6), (96, 32)
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.1}


def modes(model: str, eagle: str) -> dict[str, dict[str, Any]]:
    on_host = {"override_neuron_config": {"on_device_generation": None}}
    tree = {"speculative_token_tree": "{0: [1, 2, 3], 1: [4, 5], 2: [6], 4: [7]}"}
    draft_model = partial(Draft, model, quantize="int8")
    chain = {"num_speculative_tokens": 3}
    return {
        "plain": {"drafter": None},
        "draft-model": {"drafter": draft_model(), **chain},
        "eagle-chain": {"drafter": eagle, **chain},
        "eagle-tree": {"drafter": eagle, "platform_options": tree},
        "ngram": {"drafter": "ngram", **chain},
        "host-sampling": {"drafter": "ngram", **chain, "platform_options": on_host},
        "two-cores": {"drafter": draft_model(tensor_parallel=1), **chain, "tensor_parallel": 2},
    }


def reference(model: str) -> tuple[list[Request], list[Result]]:
    """The requests that every mode gets, and their answers from plain decoding on the CPU."""
    with Engine(model, platform="cpu", dtype="float32", drafter=None, max_model_len=400) as engine:
        words = TEXT[:360]  # fits in max_model_len even if each character is a token
        tokens = 2 * engine.generate(words, max_new_tokens=1).prompt_token_ids
        requests = [
            Request(
                tokens[:prompt_length],
                max_new_tokens=answer_length,
                seed=prompt_length,
                ignore_eos=True,
                **options,
            )
            for options in ({"temperature": 0}, SAMPLING)
            for prompt_length, answer_length in LENGTHS
        ]
        return requests, engine.generate(requests, logprobs=8)


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """Yields a list that gains an entry for each compilation inside the block."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **kwargs: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def check_mode(
    model: str, options: dict[str, Any], requests: list[Request], expected: list[Result]
) -> tuple[bool, str]:
    options = options | {"platform_options": BUCKETS | options.get("platform_options", {})}
    began = time.perf_counter()
    with Engine(model, dtype="float32", max_num_seqs=3, **options) as engine:
        ready = time.perf_counter()
        with compilations() as late_compilations:
            results = engine.generate(requests)
        seconds = time.perf_counter() - ready
    comparison = compare(expected, results, exact=False)
    tokens = sum(len(result.token_ids) for result in results)
    rounds = sum(result.stats.rounds for result in results)
    errors = [result.error for result in results if result.error]
    passed = comparison.verdict != "fault" and not late_compilations and not errors
    outcome = errors[0] if errors else comparison.details
    details = (
        f"{outcome} {tokens / rounds:.2f} tokens a round, {tokens / seconds:.1f} a second; "
        f"{ready - began:.0f} s to start, and {len(late_compilations)} compilations after that."
    )
    return passed, details


def check_noise(device: Any) -> tuple[bool, str]:
    """Checks that the noise hash matches the CPU's. It needs 32-bit products to wrap around."""
    seeds = np.array([[1, 0], [2**32 - 1, 2**31]], np.uint32)
    positions = np.arange(256, dtype=np.int32)[None]

    @jax.jit
    def hash_keys(seeds: jax.Array, positions: jax.Array) -> jax.Array:
        return make_keys(seeds, Stream.TARGET, positions)

    def keys_on(where: Any) -> np.ndarray:
        return np.asarray(hash_keys(jax.device_put(seeds, where), jax.device_put(positions, where)))

    share = float(np.mean(keys_on(jax.devices("cpu")[0]) == keys_on(device)))
    return share == 1, f"{share:.1%} of the hash's words equal the CPU's."


def describe_system() -> Iterator[str]:
    yield f"{platform.platform()}, Python {platform.python_version()}"
    for name in PACKAGES:
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            yield f"{name} is not installed"
    for name, value in sorted(os.environ.items()):
        if name.startswith(("NEURON_", "XLA_")):
            # A URL is left out of the report, since it may hold a secret.
            yield f"{name}={'(an address)' if '://' in value else value}"
    if compiler := shutil.which("neuronx-cc"):
        command = [compiler, "list-operators", "--framework", "XLA"]
        listed = subprocess.run(command, capture_output=True, text=True, errors="replace")
        yield f"The compiler's operators: {' '.join(listed.stdout.split())}"


def report(name: str, check: Callable[[], tuple[bool, str]]) -> bool:
    try:
        passed, details = check()
    except Exception as error:
        passed = False
        if isinstance(error, SpecjaxError):
            details = str(error)
        else:
            details = "".join(traceback.format_exception(error, limit=-2))
        details = details[:3000]
    print(f"{'ok  ' if passed else 'FAIL'} {name}: {escape_controls(details)}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=("neuron", "neuron-sim"), default="neuron")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--eagle", default=str(EAGLE), help="an EAGLE drafter for the model")
    parser.add_argument("--modes", nargs="+", choices=list(modes("", "")), metavar="MODE")
    arguments = parser.parse_args()
    known = modes(arguments.model, arguments.eagle)
    chosen = {name: known[name] for name in arguments.modes or known}

    print("```", *map(escape_controls, describe_system()), sep="\n", flush=True)
    try:
        cores = max(options.get("tensor_parallel", 1) for options in chosen.values())
        device = choose_platform(arguments.platform, {"tensor_parallel": cores}).device
        print(f"{arguments.platform}: {jax.device_count(device.platform)} of {device.device_kind}")
        passed = [report("noise", partial(check_noise, device))]
        requests, expected = reference(arguments.model)
        for name, options in chosen.items():
            options = options | {"platform": arguments.platform}
            check = partial(check_mode, arguments.model, options, requests, expected)
            passed.append(report(name, check))
    except SpecjaxError as error:
        print(f"FAIL start: {escape_controls(str(error))}")
        passed = [False]
    print("```")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
