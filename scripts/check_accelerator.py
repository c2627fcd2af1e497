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
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from measure_worst_cases import WrongDrafter
from specjax.ops.pallas.kernels import PallasKernels
from specjax.ops.pallas.trial import TOLERANCE, binary_tree, largest_error

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.attention_metadata import AttentionMetadata
from specjax.jobs.compile.chips import CHIPS
from specjax.models.loading.load import with_dummy_weights
from specjax.ops import reference
from specjax.ops.api import Platform
from specjax.ops.platforms.select import platform_for
from specjax.ops.reference.attention import KVCache
from specjax.utils.errors import summary

Key = TypeVar("Key")
Attend = Callable[..., jax.Array]
Timer = Callable[[], float]  # runs something, and returns its seconds

# Kernel timings that would start later are skipped, which leaves five minutes to time the model.
KERNELS_DEADLINE = time.monotonic() + 180

CACHED_TOKENS = 2**19  # at most, summed over the layers that one kernel timing runs
# Memory bandwidth in bytes a second, by device kind.
PEAKS = {chip.device_kind: chip.bandwidth for chip in CHIPS.values() if chip.platform == "tpu"}
PEAKS |= {"NVIDIA H100 80GB HBM3": CHIPS["cuda"].bandwidth, "NVIDIA H200": 4800e9}


class Size(NamedTuple):
    """How much work the script does."""

    config: dict[str, int]  # of the Llama model
    checks: list[tuple[int, int, int | None]]  # KV heads, head size and window of each check
    timed: list[tuple[int, int, int]]  # batch size, context and nodes of each kernel timing
    trees: tuple[int, ...]  # the nodes of each timed draft tree, its root included
    context: int  # the prompt's length when rounds are timed
    rounds: int  # in each timing
    repeats: int


FULL = Size(
    config={  # Llama-3.1-8B
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    checks=[(8, 128, None), (3, 64, None), (2, 256, 100), (1, 512, None)],
    timed=[(1, 2048, 1), (1, 2048, 32), (1, 32768, 32), (32, 2048, 1), (32, 2048, 16)],
    trees=(4, 8, 16, 32, 64),
    context=1024,
    rounds=40,
    repeats=5,
)
SMALL = Size(
    config={
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 256,
    },
    checks=[(1, 64, 100)],
    timed=[(1, 128, 4)],
    trees=(4,),
    context=20,
    rounds=2,
    repeats=1,
)


def interleave(timers: dict[Key, Timer], repeats: int) -> dict[Key, float]:
    """Runs the timers in turn, `repeats` times, and returns the median seconds of each."""
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(repeats)]
    return {name: statistics.median(turn[name] for turn in turns) for name in timers}


def pallas_attention(platform: Platform) -> Attend:
    """The Pallas kernel itself, which never falls back to XLA."""
    assert isinstance(platform.kernels, PallasKernels)
    return platform.kernels.run_kernel


def check_kernel(platform: Platform, size: Size) -> bool:
    print("\n| key heads | size | window | largest error | |\n|---|---|---|---|---|")
    verdicts = []
    attend = pallas_attention(platform)
    for heads, dim, window in size.checks:
        try:
            error = largest_error(attend, platform.page_size, heads, dim, jnp.bfloat16, window)
            verdicts.append("right" if error < TOLERANCE else "WRONG")
        except Exception as failure:
            error = np.nan
            verdicts.append(f"FAILED: {summary(failure)}")
        print(f"| {heads} | {dim} | {window or ''} | {error:.4f} | {verdicts[-1]} |", flush=True)
    return set(verdicts) == {"right"}


def dense_peers(platform: Platform) -> dict[str, Attend]:
    """Other libraries' attention, which takes unpaged keys and values, and a full-length mask."""
    peers: dict[str, Attend] = {
        "XLA, dense": partial(jax.nn.dot_product_attention, implementation="xla")
    }
    if platform.device.platform == "gpu":
        peers["cuDNN"] = partial(jax.nn.dot_product_attention, implementation="cudnn")
    with contextlib.suppress(ImportError):
        import tokamax

        peers["tokamax"] = tokamax.dot_product_attention
    return peers


def tree_metadata(batch: int, context: int, nodes: int, page_size: int) -> AttentionMetadata:
    """A binary draft tree at the end of each sequence, whose pages are scattered at random."""
    pages = context // page_size
    page_table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
    prefix_lengths = np.full(batch, context - nodes, np.int32)
    mask, depths = binary_tree(nodes)
    return AttentionMetadata(
        page_table=jnp.asarray(page_table),
        prefix_lengths=jnp.asarray(prefix_lengths),
        positions=jnp.asarray(prefix_lengths[:, None] + depths),
        mask=jnp.asarray(np.tile(mask, (batch, 1, 1))),
        live=jnp.ones((batch, nodes), bool),
    )


def attention_timers(
    platform: Platform, size: Size, batch: int, context: int, nodes: int
) -> tuple[dict[str, Timer], int]:
    """A timer for each implementation of attention, and the bytes of one layer's KV cache.

    A timer runs several layers, each with its own cache, and returns the seconds for one.
    """
    layers = min(size.config["num_hidden_layers"], CACHED_TOKENS // (batch * context))
    heads = size.config["num_attention_heads"]
    kv_heads = size.config["num_key_value_heads"]
    dim = size.config["hidden_size"] // heads
    keys = map(jax.random.key, itertools.count())

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16)

    page_size = platform.page_size
    metadata = tree_metadata(batch, context, nodes, page_size)
    pages = batch * (context // page_size)
    paged_caches = [normal(pages, page_size, 2 * kv_heads * dim) for _ in range(layers)]
    dense_shape = (batch, context, kv_heads, dim)
    dense_caches = [(normal(*dense_shape), normal(*dense_shape)) for _ in range(layers)]

    def paged(
        attend: Attend, queries: jax.Array, entries: jax.Array, metadata: AttentionMetadata
    ) -> jax.Array:
        return attend(queries, KVCache(entries, None), metadata, scale=dim**-0.5, window=None)

    def dense(
        attend: Attend,
        queries: jax.Array,
        cache: tuple[jax.Array, jax.Array],
        metadata: AttentionMetadata,
    ) -> jax.Array:
        keys, values = cache
        mask = None
        if nodes > 1:
            prefix_padding = ((0, 0), (0, 0), (context - nodes, 0))
            mask = jnp.pad(metadata.mask, prefix_padding, constant_values=True)[:, None]
        return attend(queries, keys, values, mask=mask)

    def make_timer(layer: Attend, caches: list[Any]) -> Timer:
        layer = jax.jit(layer)  # so that it is traced once for all layers

        @jax.jit
        def run_layers(
            queries: jax.Array, caches: list[Any], metadata: AttentionMetadata
        ) -> jax.Array:
            for cache in caches:
                queries = layer(queries, cache, metadata).astype(queries.dtype)
            return queries

        # This first call compiles the program, outside the timing.
        queries = run_layers(normal(batch, nodes, heads, dim), caches, metadata).block_until_ready()

        def timer() -> float:
            began = time.perf_counter()
            outputs = [run_layers(queries, caches, metadata) for _ in range(size.rounds)]
            jax.block_until_ready(outputs)
            return (time.perf_counter() - began) / size.rounds / layers

        return timer

    implementations: dict[str, tuple[Attend, list[Any]]] = {
        "Pallas": (partial(paged, pallas_attention(platform)), paged_caches),
        "XLA, paged": (partial(paged, reference.attend), paged_caches),
    }
    for name, peer in dense_peers(platform).items():
        implementations[name] = (partial(dense, peer), dense_caches)
    timers = {}
    for name, (layer, caches) in implementations.items():
        try:
            timers[name] = make_timer(layer, caches)
        except Exception as error:
            print(f"| {batch} | {context} | {nodes} | {name} | refused: {summary(error)} | | |")
    return timers, paged_caches[0].nbytes


def time_kernels(platform: Platform, size: Size, peak: float) -> None:
    print("\n| sequences | context | nodes | attention | µs | of peak | against Pallas |")
    print("|---|---|---|---|---|---|---|")
    for batch, context, nodes in size.timed:
        case = f"{batch} | {context} | {nodes}"
        if time.monotonic() > KERNELS_DEADLINE:
            print(f"| {case} | left out, for lack of time | | | |")
            continue
        timers, bytes_read = attention_timers(platform, size, batch, context, nodes)
        times = interleave(timers, size.repeats)
        for name, seconds in times.items():
            cells = f"{seconds * 1e6:.1f} | {bytes_read / seconds / peak:.0%}"
            ratio = seconds / times.get("Pallas", np.nan)
            print(f"| {case} | {name} | {cells} | {ratio:.2f} |", flush=True)
        del timers  # frees their caches before the next case allocates its own


def binary_tree_paths(nodes: int) -> list[tuple[int, ...]]:
    """The path to each node of a complete binary tree, except the root.

    With the root numbered 1, a node's path is the binary digits of its number after the first.
    """
    return [tuple(int(digit) for digit in f"{number:b}"[1:]) for number in range(2, nodes + 1)]


def time_rounds(platform: Platform, size: Size, peak: float, folder: Path) -> None:
    """Times whole rounds through `Engine.stream`, so that sampling and the host's work count."""
    config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config | size.config))
    model = with_dummy_weights(Checkpoint(folder))
    prompt = [position % 256 for position in range(size.context)]
    platform = dataclasses.replace(platform, chunk_buckets=platform.chunk_buckets[-1:])

    def make_engine(nodes: int) -> specjax.Engine:
        drafting: dict[str, Any] = {"drafter": None}
        if nodes > 1:
            drafting = {"drafter": WrongDrafter(), "tree": binary_tree_paths(nodes)}
        # With the tree, every engine then has the same context, and so the same prefill programs.
        max_model_len = 2 * size.context - nodes
        return specjax.Engine(
            model, platform=platform, max_model_len=max_model_len, max_num_seqs=1, **drafting
        )

    def round_seconds(engine: specjax.Engine) -> float:
        stream = engine.stream(prompt, max_new_tokens=size.rounds + 1, ignore_eos=True)
        next(stream)
        began = time.perf_counter()
        rounds = len(list(stream))
        return (time.perf_counter() - began) / rounds

    engines = {nodes: make_engine(nodes) for nodes in (1, *size.trees)}
    with ThreadPoolExecutor() as compilers:
        # The first two fill the compilation cache with the prefills that the others share.
        list(compilers.map(specjax.Engine.warmup, list(engines.values())[:2]))
        list(compilers.map(specjax.Engine.warmup, list(engines.values())[2:]))
    timers: dict[int, Timer] = {
        nodes: partial(round_seconds, engine) for nodes, engine in engines.items()
    }
    times = interleave(timers, size.repeats)
    target = engines[1].with_core(lambda core: core.runner.programs.lowering.models.target)
    bytes_read = target.bytes_per_pass / platform.devices.tp_size
    print("\n| nodes | round, ms | against plain | weights, of peak |\n|---|---|---|---|")
    for nodes, seconds in times.items():
        shares = f"{seconds / times[1]:.2f} | {bytes_read / seconds / peak:.0%}"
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
        reason, _, _ = str(error).partition(". Use")  # the advice that follows is for an engine
        sys.exit(f"{reason}. Without one, rehearse with --interpret tpu.")
    device_kind = platform.device.device_kind
    if arguments.peak:
        peak = arguments.peak * 1e9
    elif device_kind in PEAKS:
        peak = PEAKS[device_kind]
    elif arguments.interpret:
        peak = np.nan
    else:
        sys.exit(f"Give the memory bandwidth of {device_kind} with --peak.")
    print(f"{platform.description}; JAX {jax.__version__}; peak {peak / 1e9:.0f} GB/s")
    if arguments.interpret:
        print("This is a rehearsal in an interpreter. Its times mean nothing.")
    kernel_is_right = check_kernel(platform, size)
    time_kernels(platform, size, peak)
    with tempfile.TemporaryDirectory() as folder:
        time_rounds(platform, size, peak, Path(folder))
    if not kernel_is_right:
        sys.exit("The kernel is at fault on this device. Please report it, with the lines above.")


if __name__ == "__main__":
    main()
