"""Runs the kernels' own trials, and times each step of a layer beside XLA's version."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accelerator.bench import OURS, XLA, Bench, Timer
from accelerator.models import BFLOAT16, random_array
from specjax.checkpoints.quantization.scheme import MXFP4
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.quantized import QUANTIZE, QuantSpec
from specjax.ops.api import Kernels
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import AttentionCase, ExpertsCase, random_matrix
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import (
    SILU,
    AttentionSpec,
    AttentionWeights,
    Extras,
    KVCacheSpec,
    Norm,
    Projection,
    Routes,
)

# A timing goes through this many layers' arrays, so that they cannot stay in the L2 cache.
_LAYERS = 8
_SEEDS = itertools.count(0, 1_000_003)


def kernels(bench: Bench) -> None:
    platforms = {contender: bench.platform(contender) for contender in (OURS, XLA)}
    by_name = {name: each.kernels.for_weights(BFLOAT16) for name, each in platforms.items()}
    ours = by_name[OURS]
    if isinstance(ours, PallasKernels):
        _run_trials(bench, ours)

    def compare(what: str, make_timer: Callable[[str], Timer]) -> None:
        bench.compare(f"{what}, µs", {name: partial(make_timer, name) for name in by_name})

    for batch, context, nodes in bench.size.attention:
        compare(
            f"Attention for {batch} x {nodes} nodes at {context} tokens",
            lambda name, case=(batch, context, nodes): _attention_timer(
                bench, by_name[name], platforms[name].page_size, *case
            ),
        )
    for rows, quantize in itertools.product(bench.size.rows, (None, *QUANTIZE)):
        compare(
            f"An MLP{f' in {quantize}' if quantize else ''} for {rows} rows",
            lambda name, case=(rows, quantize): _mlp_timer(bench, by_name[name], *case),
        )
    for rows in bench.size.rows[:2]:
        compare(
            f"Routed experts for {rows} rows",
            lambda name, rows=rows: _experts_timer(bench, by_name[name], rows),
        )
    if isinstance(ours, PallasKernels):
        bench.record("Kernels that gave way to XLA", OURS, sorted(ours.trials.losses))


def _run_trials(bench: Bench, kernels: PallasKernels) -> None:
    """Those that an engine runs at its first start, for more kinds of layer than one model has."""

    def attention(heads: int, dim: int, dtype: str, window: int | None, extras: Extras) -> Any:
        spec = AttentionSpec(4 * heads, KVCacheSpec(heads, dim, dim, dtype), dim**-0.5, window)
        case = AttentionCase(spec, extras, bench.size.trial_lengths)
        return case, kernels.cache_objection(spec.cache) or kernels.attention_objection(case)

    def latent_attention() -> Any:
        spec = AttentionSpec(16, KVCacheSpec(1, 576, 512, "bfloat16"), 0.05, projections="qk")
        case = AttentionCase(spec, Extras(32), bench.size.trial_lengths)
        return case, kernels.cache_objection(spec.cache)

    def experts(quant: QuantSpec | None) -> Any:
        case = ExpertsCase(512, 256, "bfloat16", SILU, (quant, quant))
        return case, kernels.experts_objection(case)

    normed = Extras(pairs=32, norms=(True, True, False))
    trials = {"heads of 64, with sinks": attention(1, 64, "bfloat16", 100, Extras(32, sinks=True))}
    if not bench.is_rehearsal:
        trials |= {
            "heads of 128": attention(8, 128, "bfloat16", None, Extras(64)),
            "an int8 cache": attention(8, 128, "int8", None, Extras(64)),
            "heads of 256, with norms": attention(2, 256, "bfloat16", 100, normed),
            "heads of 512": attention(1, 512, "bfloat16", None, normed),
            "latent attention": latent_attention(),
            "experts": experts(None),
            **{f"experts in {name}": experts(quant) for name, quant in QUANTIZE.items()},
            "experts in MXFP4": experts(MXFP4),
        }
    for name, (case, objection) in trials.items():
        what = f"Trial of {name}"
        with bench.attempt(what, OURS):
            if not objection:
                case.try_out(kernels.untried())
            bench.record(what, OURS, f"not served, since {objection}" if objection else "right")


def _random(*shape: int) -> jax.Array:
    return random_array(np.uint32(next(_SEEDS) % 2**32), shape)


def _matrix(quantize: str | None, *shape: int) -> DenseMatrix:
    if quantize:
        return random_matrix(shape, BFLOAT16, QUANTIZE[quantize])
    return DenseMatrix(_random(*shape), None, BFLOAT16)


def _layers(bench: Bench) -> range:
    return range(1 if bench.is_rehearsal else _LAYERS)


def _timer(bench: Bench, run_layers: Callable[[], Any], layers: int) -> Timer:
    """Returns the microseconds of one layer."""
    jax.block_until_ready(run_layers())  # compiles

    def timer() -> float:
        began = time.perf_counter()
        jax.block_until_ready([run_layers() for _ in range(bench.size.calls)])
        return 1e6 * (time.perf_counter() - began) / bench.size.calls / layers

    return timer


def _chain_timer(bench: Bench, layer: Callable[..., Any], x: Any, weights: list[Any]) -> Timer:
    layer = jax.jit(layer)  # so that it is traced once for all layers

    @jax.jit
    def run_layers(x: jax.Array, weights: list[Any]) -> jax.Array:
        for own in weights:
            x = layer(x, *own)
        return x

    return _timer(bench, partial(run_layers, x, weights), len(weights))


def _mlp_timer(bench: Bench, kernels: Kernels, rows: int, quantize: str | None) -> Timer:
    width, inner = (bench.size.llama[name] for name in ("hidden_size", "intermediate_size"))

    def layer(x: jax.Array, norm: jax.Array, gate_up: Any, down: Any) -> jax.Array:
        live = jnp.ones((1, rows), bool)
        projections = Projection(gate_up), Projection(down)
        return kernels.gated_mlp(x, Norm(norm, 1e-5), *projections, SILU, live, residual=x)

    weights = [
        (jnp.ones(width), _matrix(quantize, 2 * inner, width), _matrix(quantize, width, inner))
        for _ in _layers(bench)
    ]
    return _chain_timer(bench, layer, kernels.as_activation(_random(1, rows, width)), weights)


def _experts_timer(bench: Bench, kernels: Kernels, rows: int) -> Timer:
    config = bench.size.experts
    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    experts, count = config["num_experts"], config["num_experts_per_tok"]
    random = np.random.default_rng(0)

    def routes() -> Routes:
        chosen = np.argsort(random.random((1, rows, experts)))[..., :count]
        return Routes(jnp.asarray(chosen, jnp.int32), jnp.full(chosen.shape, 1 / count))

    def layer(x: jax.Array, gate_up: Any, down: Any, routes: Routes) -> jax.Array:
        return x + kernels.routed_experts(x, gate_up, down, SILU, routes, jnp.ones((1, rows), bool))

    weights = [
        (_matrix(None, experts, 2 * inner, width), _matrix(None, experts, width, inner), routes())
        for _ in _layers(bench)[:4]
    ]
    return _chain_timer(bench, layer, kernels.as_activation(_random(1, rows, width)), weights)


def _attention_timer(
    bench: Bench, kernels: Kernels, page_size: int, batch: int, context: int, nodes: int
) -> Timer:
    """All between a layer's projections: RoPE, the write to the KV cache, and attention."""
    config = bench.size.llama
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    dim = config["head_dim"]
    spec = AttentionSpec(heads, KVCacheSpec(kv_heads, dim, dim, BFLOAT16), dim**-0.5)
    metadata = _binary_trees(batch, context, nodes, page_size)
    angles = (jnp.ones((batch, nodes, dim // 2)), jnp.zeros((batch, nodes, dim // 2)))
    projected = kernels.as_activation(_random(batch, nodes, (heads + 2 * kv_heads) * dim))
    pages = metadata.page_table.size + 1
    caches = [kernels.init_kv_cache(pages, page_size, spec.cache) for _ in _layers(bench)]

    @jax.jit
    def layer(projected: jax.Array, cache: Any, metadata: AttentionMetadata, angles: Any) -> Any:
        return kernels.attention(projected, cache, metadata, spec, AttentionWeights(), angles)

    @partial(jax.jit, donate_argnums=0)
    def all_layers(caches: list[Any], projected: jax.Array, *shared: Any) -> Any:
        return list(zip(*(layer(projected, cache, *shared) for cache in caches), strict=True))

    def run_layers() -> Any:
        outputs, caches[:] = all_layers(caches, projected, metadata, angles)
        return outputs

    return _timer(bench, run_layers, len(caches))


def _binary_trees(batch: int, context: int, nodes: int, page_size: int) -> AttentionMetadata:
    """A tree at the end of each sequence, whose pages are scattered at random."""
    pages = context // page_size
    page_table = 1 + np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
    prefix_lengths = np.full(batch, context - nodes, np.int32)
    numbers = np.arange(1, nodes + 1)
    ancestors = numbers[:, None] >> np.arange(nodes.bit_length())
    mask = (ancestors[..., None] == numbers).any(axis=1)
    return AttentionMetadata(
        page_table=jnp.asarray(page_table, jnp.int32),
        prefix_lengths=jnp.asarray(prefix_lengths),
        positions=jnp.asarray(prefix_lengths[:, None] + mask.sum(axis=1) - 1, jnp.int32),
        mask=jnp.asarray(np.tile(mask, (batch, 1, 1))),
        live=jnp.ones((batch, nodes), bool),
    )
