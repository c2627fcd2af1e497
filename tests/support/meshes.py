"""Work for a process that has several devices."""

import dataclasses
import gc
from collections import Counter

import jax
import numpy as np
from safetensors.numpy import load_file

import specjax
from specjax import Draft, Engine, Request
from tests.support import grammars
from tests.support.benchmarks import small_bandwidth_probe
from tests.support.engines import (
    core_of,
    lower_round,
)
from tests.support.parse import noise
from tests.support.passes import one_bucket, random_text

PROMPTS = [random_text(70)[:length] + random_text(4, length) for length in (70, 3, 40, 9, 66, 1)]
REQUESTS = [Request(p, temperature=t) for p in PROMPTS for t in (0, 0.8)]
TREE = {0: [1, 2], 1: [3, 4], 2: [5], 3: [6]}
# Under this rule a sample depends on the drafter's logits, so they are compared too. Most of the
# answers still cross into a new page.
BLOCK_RULE = {"num_speculative_tokens": 2, "acceptance": "block", "tokens": 24}


def simulate_devices(count):
    gc.set_threshold(200_000)  # as in conftest.py
    jax.config.update("jax_num_cpu_devices", count)


def answers(model, platform="cpu", mixed=False, tokens=40, **options):
    """Greedy and seeded tokens, each with the number of drafts that were accepted.

    Several devices overlap their rounds, as accelerators do.
    """
    several = jax.device_count() > 1
    platform = dataclasses.replace(one_bucket(platform, mixed), overlaps=several)
    seats = 2 * options.get("pipeline_parallel", 1)
    engine = Engine(model, platform=platform, max_num_seqs=seats, max_model_len=128, **options)
    logprobs = 0 if several else None  # so that their program runs on the mesh
    results = engine.generate(
        REQUESTS, max_new_tokens=tokens, ignore_eos=True, seed=3, logprobs=logprobs
    )
    return [(result.token_ids, result.stats.accepted) for result in results]


ON_ONE_DEVICE = {}  # each answer is made once, and shared by the layouts


def check_like_one_device(four, model, layout, drafter=None, **options):
    alone = drafter.source if isinstance(drafter, Draft) else drafter
    if (key := repr((model, alone, options))) not in ON_ONE_DEVICE:
        ON_ONE_DEVICE[key] = answers(model, drafter=alone, **options)
    expected = ON_ONE_DEVICE[key]
    assert four(answers, model, drafter=drafter, **layout, **options) == expected
    return sum(accepted for _, accepted in expected)


def constrained(model, **options):
    platform = dataclasses.replace(one_bucket("cpu"), overlaps=jax.device_count() > 1)
    engine = Engine(model, platform=platform, max_num_seqs=2, max_model_len=128, **options)
    return grammars.ids_of(engine.generate(grammars.REQUESTS))


def read_pages(model, **options):
    platform = one_bucket("cpu", mixed=True)
    engine = Engine(model, platform=platform, max_num_seqs=2, num_speculative_tokens=1, **options)
    pages = [noise(*size, seed) for seed, size in enumerate([(256, 208), (60, 20), (64, 30)])]
    return [result.token_ids for result in engine.generate("", images=pages, max_new_tokens=9)]


def interpreted(model, **options):
    engine = Engine(model, drafter=None, max_num_seqs=1, max_model_len=99, **options)
    return engine.generate(PROMPTS[4], max_new_tokens=5, ignore_eos=True).token_ids


def most_on_a_device(arrays):
    held = Counter()
    for array in jax.tree.leaves(arrays):
        held.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
    return max(held.values())


def footprint(model, width, platform):
    layout = {"tensor_parallel": width, "data_parallel": 1, "platform": platform}
    runner = core_of(Engine(model, drafter=None, max_num_seqs=64, **layout)).runner
    lowering = runner.programs.lowering
    compiled = lower_round(lowering, 1, lowering.sizes.contexts.sizes[0]).program.compile()
    return {
        "weights": most_on_a_device(lowering.models),
        "cache": most_on_a_device(runner.state.kv_cache),
        "scratch": compiled.memory_analysis().temp_size_in_bytes,
    }


@small_bandwidth_probe()
def run_commands(model, folder):
    """The names of those that go wrong on a mesh."""
    prompts, states = ["One", "Two and three", "Four"], []
    for width, replicas in ((1, 1), (2, 2)):
        out, layout = folder / str(width), {"tensor_parallel": width, "data_parallel": replicas}
        layout |= {"platform": one_bucket("cpu"), "max_num_seqs": 2}
        specjax.extract(model, prompts, out, layers=[1, 2], max_new_tokens=4, **layout)
        files = sorted(out.glob("*.safetensors"))
        states.append(np.concatenate([load_file(file)["hidden_states"] for file in files]))
    del layout["max_num_seqs"]  # a benchmark has its batch sizes instead
    grid = {"drafters": ["ngram"], "num_speculative_tokens": 2}
    report = specjax.bench(model, prompts, max_new_tokens=50, **grid, **layout)
    sound = {
        "extract": np.allclose(*states, atol=1e-4),
        "bench": all(row["same_as_plain"] == row["prompts"] for row in report.rows),
    }
    return [name for name in sound if not sound[name]]
