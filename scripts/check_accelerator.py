"""Checks and times Pallas attention on this TPU or GPU. It needs no network, and 20 GB on a chip.

    python scripts/check_accelerator.py [--peak GB_PER_SECOND] [--tensor-parallel N]

`--interpret tpu|gpu` rehearses it on a CPU at a small size, where its times mean nothing.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from measure_worst_cases import WrongDrafter

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.attention_metadata import AttentionMetadata
from specjax.jobs.compile.chips import CHIPS
from specjax.models.loading.load import with_dummy_weights
from specjax.ops import reference
from specjax.ops.api import Platform
from specjax.ops.pallas.trial import TOLERANCE, binary_tree, largest_error
from specjax.ops.platforms.select import platform_for
from specjax.ops.reference.attention import KVCache
from specjax.utils.errors import summary

KERNELS_DEADLINE = time.monotonic() + 180  # leaves the model five minutes

CACHED_TOKENS = 2**19  # in all the layers of a timing
PEAKS = {chip.device_kind: chip.bandwidth for chip in CHIPS.values() if chip.platform == "tpu"}
PEAKS |= {"NVIDIA H100 80GB HBM3": CHIPS["cuda"].bandwidth, "NVIDIA H200": 4800e9}


class Size(NamedTuple):
    config: dict[str, int]
    checks: list[tuple[int, int, int | None]]  # key heads, their size, and the window
    timed: list[tuple[int, int, int]]  # sequences, context and nodes
    trees: tuple[int, ...]  # their nodes, with the root
    context: int
    rounds: int
    repeats: int


def llama(layers: int, width: int, inner: int, heads: int, kv_heads: int, vocab: int) -> dict:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    sizes = dict(zip(names, (layers, width, inner, heads), strict=True))
    return sizes | {"num_key_value_heads": kv_heads, "vocab_size": vocab}


FULL = Size(
    llama(32, 4096, 14336, 32, 8, 128256),  # as Llama-3.1-8B
    checks=[(8, 128, None), (3, 64, None), (2, 256, 100), (1, 512, None)],
    timed=[(1, 2048, 1), (1, 2048, 32), (1, 32768, 32), (32, 2048, 1), (32, 2048, 16)],
    trees=(4, 8, 16, 32, 64),
    context=1024,
    rounds=40,
    repeats=5,
)
SMALL = Size(llama(1, 128, 64, 2, 1, 256), [(1, 64, 100)], [(1, 128, 4)], (4,), 20, 2, 1)


def interleave(runs: dict[Any, Callable[[], float]], repeats: int) -> dict[Any, float]:
    turns = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {name: statistics.median(turn[name] for turn in turns) for name in runs}


def check_kernel(platform: Platform, size: Size) -> bool:
    print("\n| key heads | size | window | largest error | |\n|---|---|---|---|---|")
    verdicts = []
    for heads, dim, window in size.checks:
        attend = platform.kernels.run_kernel
        try:
            error = largest_error(attend, platform.page_size, heads, dim, jnp.bfloat16, window)
            verdicts.append("right" if error < TOLERANCE else "WRONG")
        except Exception as failure:
            error = np.nan
            verdicts.append(f"FAILED: {summary(failure)}")
        print(f"| {heads} | {dim} | {window or ''} | {error:.4f} | {verdicts[-1]} |", flush=True)
    return set(verdicts) == {"right"}


def dense_peers(platform: Platform) -> dict[str, Callable]:
    """They take contiguous keys and values, and a mask as long as the context."""
    peers = {"XLA, dense": partial(jax.nn.dot_product_attention, implementation="xla")}
    if platform.device.platform == "gpu":
        peers["cuDNN"] = partial(jax.nn.dot_product_attention, implementation="cudnn")
    with contextlib.suppress(ImportError):
        import tokamax

        peers["tokamax"] = tokamax.dot_product_attention
    return peers


def attention_runs(platform: Platform, size: Size, batch: int, context: int, nodes: int) -> Any:
    """A pass through several layers with their own caches, for each way to attend."""
    config, layers = size.config, size.config["num_hidden_layers"]
    layers = min(layers, CACHED_TOKENS // (batch * context))
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    dim, pages = config["hidden_size"] // heads, context // platform.page_size
    keys = map(jax.random.key, itertools.count())

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16)

    (mask, depths), prefix = binary_tree(nodes), np.full(batch, context - nodes, np.int32)
    table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
    parts = table, prefix, prefix[:, None] + depths, np.tile(mask, (batch, 1, 1))
    metadata = AttentionMetadata(*map(jnp.asarray, parts), jnp.ones((batch, nodes), bool))
    pools = [normal(batch * pages, platform.page_size, 2 * kv_heads * dim) for _ in range(layers)]
    pairs = [[normal(batch, context, kv_heads, dim) for _ in "kv"] for _ in range(layers)]

    def paged(attend: Callable, queries: Any, pool: Any, metadata: AttentionMetadata) -> Any:
        return attend(queries, KVCache(pool, None), metadata, dim**-0.5, None)

    def dense(attend: Callable, queries: Any, pair: Any, metadata: AttentionMetadata) -> Any:
        whole = jnp.pad(metadata.mask, ((0, 0), (0, 0), (context - nodes, 0)), constant_values=True)
        return attend(queries, *pair, mask=whole[:, None] if nodes > 1 else None)

    def run_of(layer: Callable, caches: list) -> Callable[[], float]:
        layer = jax.jit(layer)  # so that it is traced once

        @jax.jit
        def through(queries: Any, caches: list, metadata: AttentionMetadata) -> Any:
            for cache in caches:
                queries = layer(queries, cache, metadata).astype(queries.dtype)
            return queries

        start = through(normal(batch, nodes, heads, dim), caches, metadata).block_until_ready()

        def run() -> float:
            began = time.perf_counter()
            jax.block_until_ready([through(start, caches, metadata) for _ in range(size.rounds)])
            return (time.perf_counter() - began) / size.rounds / layers

        return run

    ways = {
        "Pallas": (partial(paged, platform.kernels.run_kernel), pools),
        "XLA, paged": (partial(paged, reference.attend), pools),
        **{name: (partial(dense, peer), pairs) for name, peer in dense_peers(platform).items()},
    }
    runs = {}
    for name, way in ways.items():
        try:
            runs[name] = run_of(*way)
        except Exception as error:
            print(f"| {batch} | {context} | {nodes} | {name} | refused: {summary(error)} | | |")
    return runs, pools[0].nbytes


def time_kernels(platform: Platform, size: Size, peak: float) -> None:
    print("\n| sequences | context | nodes | attention | µs | of peak | against Pallas |")
    print("|---|---|---|---|---|---|---|")
    for case in size.timed:
        if time.monotonic() > KERNELS_DEADLINE:
            print(f"| {' | '.join(map(str, case))} | left out, for lack of time | | | |")
            continue
        runs, read = attention_runs(platform, size, *case)
        for name, seconds in (times := interleave(runs, size.repeats)).items():
            cells = f"{seconds * 1e6:.1f} | {read / seconds / peak:.0%}"
            ratio = seconds / times.get("Pallas", np.nan)
            print(f"| {' | '.join(map(str, case))} | {name} | {cells} | {ratio:.2f} |", flush=True)
        del runs


def time_rounds(platform: Platform, size: Size, peak: float, folder: Path) -> None:
    """Through `Engine.stream`, so that sampling and the host's work count."""
    config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config | size.config))
    model, prompt = with_dummy_weights(Checkpoint(folder)), [n % 256 for n in range(size.context)]

    platform = dataclasses.replace(platform, chunk_buckets=platform.chunk_buckets[-1:])

    def engine_of(nodes: int) -> specjax.Engine:
        paths = [tuple(map(int, f"{number:b}"[1:])) for number in range(2, nodes + 1)]
        drafting = {"drafter": WrongDrafter(), "tree": paths} if paths else {"drafter": None}
        room = 2 * size.context - nodes  # so that all that draft can share a prefill
        return specjax.Engine(
            model, platform=platform, max_model_len=room, max_num_seqs=1, **drafting
        )

    def round_seconds(engine: specjax.Engine) -> float:
        stream = engine.stream(prompt, max_new_tokens=size.rounds + 1, ignore_eos=True)
        next(stream)
        began = time.perf_counter()
        return 1 / len(list(stream)) * (time.perf_counter() - began)

    engines = {nodes: engine_of(nodes) for nodes in (1, *size.trees)}
    with ThreadPoolExecutor() as compilers:
        # The first two fill the compilation cache with the prefills that the others share.
        list(compilers.map(specjax.Engine.warmup, list(engines.values())[:2]))
        list(compilers.map(specjax.Engine.warmup, list(engines.values())[2:]))
    times = interleave({n: partial(round_seconds, e) for n, e in engines.items()}, size.repeats)
    target = engines[1].with_core(lambda core: core.runner.programs.lowering.models.target)
    read = target.bytes_per_pass / platform.devices.tp_size
    print("\n| nodes | round, ms | against plain | weights, of peak |\n|---|---|---|---|")
    for nodes, seconds in times.items():
        shares = f"{seconds / times[1]:.2f} | {read / seconds / peak:.0%}"
        print(f"| {nodes} | {seconds * 1e3:.2f} | {shares} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--interpret", choices=("tpu", "gpu"))
    parser.add_argument("--peak", type=float, help="GB/s (known for v5e, v6e, H100 SXM and H200)")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="for the model; v5e needs 2")
    arguments = parser.parse_args()
    size = SMALL if arguments.interpret else FULL
    attention = f"interpret-{arguments.interpret}" if arguments.interpret else "pallas"
    layout = {"tensor_parallel": arguments.tensor_parallel, "data_parallel": 1}
    try:
        platform = platform_for({"attention": attention, **layout})
    except specjax.SpecjaxError as error:
        sys.exit(f"{str(error).partition('. Use')[0]}. Without one, rehearse with --interpret tpu.")
    peak = arguments.peak * 1e9 if arguments.peak else PEAKS.get(platform.device.device_kind)
    if not (peak or arguments.interpret):
        sys.exit(f"Give the memory bandwidth of {platform.device.device_kind} with --peak.")
    peak = peak or np.nan
    print(f"{platform.description}; JAX {jax.__version__}; peak {peak / 1e9:.0f} GB/s")
    if arguments.interpret:
        print("This is a rehearsal in an interpreter. Its times mean nothing.")
    sound = check_kernel(platform, size)
    time_kernels(platform, size, peak)
    with tempfile.TemporaryDirectory() as folder:
        time_rounds(platform, size, peak, Path(folder))
    if not sound:
        sys.exit("The kernel is at fault on this device. Please report it, with the lines above.")


if __name__ == "__main__":
    main()
