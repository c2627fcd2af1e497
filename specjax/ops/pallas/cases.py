"""The trials of attention and of experts, which any Pallas back end must pass on its device."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.quantized import QuantizedMatrix, QuantSpec
from specjax.ops.pallas.trials import ATTENTION, TrialError
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.matrices import DenseMatrix, pack
from specjax.ops.specs import (
    Activation,
    Angles,
    AttentionSpec,
    AttentionWeights,
    Extras,
    Norm,
    Routes,
)

# Kernels round differently from XLA. A wrong mask, page or expert errs by about 1.
TOLERANCE = 0.1
# Random values repeat with this period, which is a prime so that no two rows are equal.
_PERIOD = 100_003
_LARGE_BATCH = 128
# A tree in which the text goes on through nodes that do not lie where plain decoding puts them.
_PARENTS = (0, 0, 0, 1, 2, 2, 5)
PATH = (0, 2, 5, 6)


def normal(seed: int, *shape: int, dtype: Any = np.float32, deviation: float = 1.0) -> Any:
    values = deviation * np.random.default_rng(seed).standard_normal(_PERIOD, np.float32)
    return np.resize(values.astype(dtype), shape)


def random_matrix(
    shape: tuple[int, ...], dtype: Any, quant: QuantSpec | None = None
) -> DenseMatrix:
    """It keeps the magnitude of its inputs."""
    *experts, outputs, inputs = shape
    rows = math.prod(experts) * outputs
    if quant:
        return pack(QuantizedMatrix.random(quant, rows, inputs), dtype, *experts)
    return pack(normal(1, rows, inputs, dtype=dtype, deviation=inputs**-0.5), dtype, *experts)


def check_close(found: Any, expected: Any, what: str) -> None:
    found, expected = (np.asarray(each, np.float32) for each in (found, expected))
    error = (np.abs(found - expected) / np.maximum(np.abs(expected), 1)).max()
    if not error < TOLERANCE:
        raise TrialError(f"{what} erred by {error:.2g}")


def check_same(kernels: Any, found: Any, expected: Any, what: str) -> None:
    """For two ways to compute the same rows, which exact kernels must do to the last bit."""
    check_close(found, expected, what)
    if kernels.exact and not np.array_equal(found, expected):
        raise TrialError(f"{what} changed some bits")


@dataclass(frozen=True)
class AttentionCase:
    """A layer's `Kernels.attention` and the commit of its cache."""

    spec: AttentionSpec
    extras: Extras
    lengths: tuple[int, ...] = (1100, 67)  # of the texts; the tree crosses the end of a page

    kernel: ClassVar[str] = ATTENTION
    loss: ClassVar[str] = "It reads each context's whole bucket, which is slower."

    @classmethod
    def of(cls, spec: AttentionSpec, extras: Extras) -> "AttentionCase":
        """A layer that only writes its cache, or only reads it, is tried as one that does both."""
        projections = "qkv" if spec.projections == "q" else spec.projections
        cache = replace(spec.cache, dtype=jnp.dtype(spec.cache.dtype).name)
        spec = replace(spec, heads=spec.heads or cache.heads, cache=cache, projections=projections)
        return cls(spec, extras)

    def try_out(self, kernels: Any) -> None:
        """Prefills two texts, and then reaches their ends again by a tree and a plain step."""
        scene = _Scene(self, kernels.page_size)
        lengths = np.array(self.lengths, np.int32)
        prefill = AttentionMetadata.causal(scene.page_table, 0 * lengths, lengths, lengths.max())
        reference = ReferenceKernels(activation_dtype=kernels.activation_dtype)
        expected, _ = scene.attend(reference, scene.empty_cache(reference), prefill)
        whole, kv_cache = scene.attend(kernels, scene.empty_cache(kernels), prefill)
        live = np.asarray(prefill.live)
        check_close(whole[live], expected[live], "prefill")

        texts = np.arange(len(lengths))[:, None]
        path = np.tile(np.array(PATH, np.int32), (len(lengths), 1))
        tree = tree_metadata(scene.page_table, lengths - len(PATH) - 1)
        is_off_path = ~np.isin(np.arange(len(_PARENTS)), PATH)
        nodes, kv_cache = scene.attend(kernels, kv_cache, tree, is_off_path)
        on_path = np.asarray(tree.positions)[texts, path]
        check_same(kernels, nodes[texts, path], whole[texts, on_path], "a tree")

        (kv_cache,) = jax.jit(kernels.compact_kv_caches)([kv_cache], tree, path)
        step = AttentionMetadata.causal(scene.page_table, lengths - 1, 0 * lengths + 1, 1)
        last, _ = scene.attend(kernels, kv_cache, step)
        check_same(kernels, last, whole[texts, lengths[:, None] - 1], "a step after a commit")
        if kernels.exact:  # such kernels compute a large batch in another way
            padding = [(0, _LARGE_BATCH - len(lengths))]
            step = jax.tree.map(lambda x: np.pad(x, padding + [(0, 0)] * (x.ndim - 1)), step)
            padded, _ = scene.attend(kernels, kv_cache, step)
            check_same(kernels, padded[: len(lengths)], last, "a large batch")


class _Scene:
    """Random projections for each position of some texts, whose pages are scattered."""

    def __init__(self, case: AttentionCase, page_size: int) -> None:
        self.case = case
        self.page_size = page_size
        spec = case.spec
        dim = spec.cache.key_dim
        batch = len(case.lengths)
        pages = -(-(max(case.lengths) + len(_PARENTS)) // page_size)
        table = 1 + np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
        self.page_table = jnp.asarray(table, jnp.int32)

        # Large scores single out a few slots, so that one that is missed or wrongly seen shows.
        gain = 3 / (spec.scale * dim**0.5)
        heads = spec.heads + spec.cache.heads * (len(spec.projections) - 1)
        self.projected = normal(0, batch, max(case.lengths), heads * dim)
        self.projected[..., : spec.heads * dim] *= gain
        norms = [
            size * (1 + normal(seed, dim, deviation=0.1)) if has_norm else None
            for seed, (size, has_norm) in enumerate(
                zip((gain, 1, 1), case.extras.norms, strict=True)
            )
        ]
        self.weights = norms, 6 + normal(4, spec.heads) if case.extras.sinks else None

    def empty_cache(self, kernels: Any) -> Any:
        return kernels.init_kv_cache(self.page_table.size + 1, self.page_size, self.case.spec.cache)

    def attend(
        self, kernels: Any, kv_cache: Any, metadata: AttentionMetadata, is_other: Any = False
    ) -> tuple[np.ndarray, Any]:
        """Each row has the projections of its position, or others if it `is_other`."""
        positions = np.asarray(metadata.positions)
        places = np.where(is_other, positions // 2, positions)
        texts = np.arange(len(places))[:, None] % len(self.projected)
        projected = self.projected[texts, places]
        radians = positions[..., None] * 0.7 ** np.arange(self.case.extras.pairs)
        angles = (np.float32(np.cos(radians)), np.float32(np.sin(radians)))
        arrays = (projected, kv_cache, metadata, self.weights, angles if radians.size else None)
        output, kv_cache = _attention(kernels, self.case.spec, *arrays)
        return np.asarray(output), kv_cache


@partial(jax.jit, static_argnums=(0, 1))
def _attention(
    kernels: Any,
    spec: AttentionSpec,
    projected: Array,
    kv_cache: Any,
    metadata: AttentionMetadata,
    weights: tuple[list[Array | None], Array | None],
    angles: Angles | None,
) -> tuple[Array, Any]:
    norm_weights, sinks = weights
    q_norm, k_norm, v_norm = (None if each is None else Norm(each, 1e-6) for each in norm_weights)
    layer = AttentionWeights(q_norm, k_norm, v_norm, sinks)
    projected = kernels.as_activation(projected)
    return kernels.attention(projected, kv_cache, metadata, spec, layer, angles)


def tree_metadata(page_table: Array, prefix_lengths: np.ndarray) -> AttentionMetadata:
    mask = np.eye(len(_PARENTS), dtype=bool)
    for node, parent in enumerate(_PARENTS):
        mask[node] |= mask[parent]
    batch = len(prefix_lengths)
    return AttentionMetadata(
        page_table=page_table,
        prefix_lengths=jnp.asarray(prefix_lengths),
        positions=jnp.asarray(prefix_lengths[:, None] + mask.sum(axis=1, dtype=np.int32) - 1),
        mask=jnp.asarray(np.tile(mask, (batch, 1, 1))),
        live=jnp.ones((batch, len(_PARENTS)), bool),
    )


@dataclass(frozen=True)
class ExpertsCase:
    """A layer's `Kernels.routed_experts`. It is tried with a few of its experts."""

    width: int
    inner: int
    dtype: str
    activation: Activation
    quants: tuple[QuantSpec | None, QuantSpec | None] = (None, None)  # of its two matrices
    has_bias: bool = False
    tokens: int = 300  # in the larger of its two passes

    kernel: ClassVar[str] = "experts"
    loss: ClassVar[str] = "It reads every expert for every token, which is many times slower."

    @classmethod
    def of(
        cls, gate_up: DenseMatrix, down: DenseMatrix, activation: Activation, has_bias: bool
    ) -> "ExpertsCase":
        _, width, inner = down.shape
        quants = (gate_up.quant, down.quant)
        return cls(width, inner, jnp.dtype(down.dtype).name, activation, quants, has_bias)

    def try_out(self, kernels: Any) -> None:
        experts = 4
        gate_up = random_matrix((experts, 2 * self.inner, self.width), self.dtype, self.quants[0])
        down = random_matrix((experts, self.width, self.inner), self.dtype, self.quants[1])
        bias = jnp.asarray(normal(2, experts, 2 * self.inner)) if self.has_bias else None
        x = normal(0, 1, self.tokens, self.width, dtype=kernels.activation_dtype)
        preferences = normal(3, 1, self.tokens, experts)
        chosen = np.argsort(preferences)[..., :2].astype(np.int32)
        routes = Routes(jnp.asarray(chosen), jnp.asarray(np.abs(preferences[..., :2]) / 2))
        live = np.arange(self.tokens)[None] % 5 != 4

        def run(kernels: Any, tokens: int) -> np.ndarray:
            own_x, *rest = jax.tree.map(lambda array: array[:, :tokens], (x, routes, live))
            step = jax.jit(kernels.routed_experts, static_argnums=3)
            return np.asarray(step(own_x, gate_up, down, self.activation, *rest, bias))

        expected = run(ReferenceKernels(activation_dtype=kernels.activation_dtype), self.tokens)
        found = run(kernels, self.tokens)
        check_close(found[live], expected[live], "prefill")
        check_same(kernels, run(kernels, 1), found[:, :1], "a single token")
        if kernels.exact:  # whose tiles follow the number of tokens
            check_same(kernels, run(kernels, 4), found[:, :4], "a few tokens")
