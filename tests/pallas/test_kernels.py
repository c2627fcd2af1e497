"""The TPU's and Triton's kernels on their hardware, or in an interpreter.

The interpreter raises on a race or a stray access, and fills unwritten memory with NaN.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special

from pallas_kernels.tpu import attention as tpu_attention
from pallas_kernels.tpu import cache as tpu_cache
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import PackedMetadata
from specjax.core.quantized import INT8, QuantizedMatrix
from specjax.ops import reference
from specjax.ops.pallas.cases import AttentionCase, ExpertsCase, normal, random_matrix
from specjax.ops.pallas.tpu import CacheCase, TpuKernels
from specjax.ops.pallas.trials import Trials
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.attention import KVCache
from specjax.ops.specs import SILU, Activation, AttentionSpec, Extras, KVCacheSpec, Routes
from tests.support.kernel_steps import check_skipped_experts
from tests.support.passes import lineage
from tests.support.quantized import CODINGS

pytestmark = pytest.mark.long
PAGE = 64
BATCH = 3


class Layout(NamedTuple):
    kv_heads: int
    group: int
    dim: int
    nodes: int
    rows: int
    pages: int
    window: int | None = None
    sinks: bool = False
    dtype: str = "bfloat16"

    @property
    def spec(self):
        cache = KVCacheSpec(self.kv_heads, self.dim, self.dim, "bfloat16")
        return AttentionSpec(self.kv_heads * self.group, cache, self.dim**-0.5, self.window)


LAYOUTS = {
    "decoding": Layout(3, 3, 64, nodes=1, rows=1, pages=10),
    "a tree, with sinks": Layout(2, 4, 128, nodes=20, rows=20, pages=10, sinks=True),
    "a drafter's last level, in a window": Layout(4, 1, 512, nodes=9, rows=4, pages=5, window=70),
    "a window within the tree": Layout(1, 2, 192, nodes=12, rows=12, pages=3, window=3),
    "a chunk of prefill": Layout(1, 4, 256, nodes=80, rows=80, pages=3, dtype="other"),
}
only_tpu = pytest.mark.parametrize("kernels", ["tpu"], indirect=True)
only_triton = pytest.mark.parametrize("kernels", ["triton"], indirect=True)


def checked(kernels_class, **options):
    """Kernels that never give way to XLA."""
    checks = {"detect_races": True, "out_of_bounds_reads": "raise", **options}
    interpret = kernels_class.interpreter(**checks) if jax.default_backend() == "cpu" else None
    return kernels_class(Trials(None, required=True), interpret)


@pytest.fixture(params=["tpu", "triton"])
def kernels(request, monkeypatch):
    """With an accelerator in JAX_PLATFORMS, its kernels run on it, and the others are left out."""
    if jax.default_backend() not in ("cpu", {"tpu": "tpu", "triton": "gpu"}[request.param]):
        pytest.skip("The interpreter runs on a CPU")
    if request.param == "tpu":
        return checked(TpuKernels)
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("The GPU kernels need JAX 0.11.2")
    from specjax.ops.pallas.triton import TritonKernels

    if jax.default_backend() == "cpu":  # where every thread block takes time
        monkeypatch.setattr(TritonKernels.attention_kernel, "_MOST_SPLITS", 2)
    return checked(TritonKernels)


class Scene:
    """Every slot that no live row can see holds NaN, and unused pages lie outside the cache."""

    def __init__(self, layout, prefixes, counts, seed):
        self.layout = layout
        self.counts = counts
        random = np.random.default_rng(seed)
        kv_heads, group, dim, nodes, rows, pages = layout[:6]

        def normal(*shape):
            return random.normal(size=shape).astype(layout.dtype).astype(np.float32)

        self.queries = normal(BATCH, rows, kv_heads * group, dim)
        self.sinks = 3 * normal(kv_heads * group) if layout.sinks else None
        self.cache = normal(BATCH, pages * PAGE, 2, kv_heads, dim)
        table = random.permutation(BATCH * pages).reshape(BATCH, pages)
        mask = np.zeros((BATCH, nodes, nodes), bool)
        positions = np.zeros((BATCH, nodes), int)
        kv_cache = np.full((BATCH * pages, PAGE, 2 * kv_heads * dim), np.nan, layout.dtype)
        for row, (prefix, count) in enumerate(zip(prefixes, counts, strict=True)):
            parents = [max(n - int(random.geometric(0.5)), 0) for n in range(nodes)]
            for node in range(nodes):
                mask[row, node, lineage(parents, node)] = True
            positions[row] = prefix + mask[row].sum(axis=1) - 1
            used = np.arange(prefix + nodes - rows + count if count else 0)
            kv_cache[table[row, used // PAGE], used % PAGE] = self.cache[row, used].reshape(
                -1, kv_cache.shape[2]
            )
            table[row, -(-len(used) // PAGE) :] = 10**6
        live = np.arange(rows) < np.array(counts)[:, None]
        self.kv_cache = kv_cache
        self.metadata = AttentionMetadata(
            table, np.array(prefixes), positions, mask[:, -rows:], live
        )

    def expected(self, row, node):
        layout = self.layout
        metadata = self.metadata
        prefix = self.metadata.prefix_lengths[row]
        seen = [*range(prefix), *prefix + np.flatnonzero(metadata.mask[row, node])]
        keys, values = self.cache[row, seen[-(layout.window or 9999) :]].swapaxes(0, 1)
        queries = self.queries[row, node].reshape(layout.kv_heads, -1, layout.dim).astype(float)
        scores = np.einsum("kgd,skd->kgs", queries, keys) * layout.dim**-0.5
        if layout.sinks:
            scores = np.dstack([scores, self.sinks.reshape(layout.kv_heads, -1)])
        weights = special.softmax(scores, axis=-1)[..., : len(keys)]
        return np.einsum("kgs,skd->kgd", weights, values).reshape(-1, layout.dim)

    def check(self, attend):
        found = np.asarray(attend(self.queries, self.kv_cache, self.metadata, sinks=self.sinks))
        tolerance = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}[self.layout.dtype]
        for row, node in np.argwhere(self.metadata.live):
            np.testing.assert_allclose(found[row, node], self.expected(row, node), atol=tolerance)


@functools.cache
def runnable(kernels, layout):
    @jax.jit
    def attend(queries, entries, metadata, sinks):
        kv_cache = KVCache(entries, None)
        return kernels.attend(queries, kv_cache, metadata, layout.spec, sinks)

    return attend


@pytest.fixture(autouse=True)
def no_race_is_reported(capfd):
    """Before JAX 0.12, a race is only printed."""
    yield
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_attend_to_prefix_and_ancestors(kernels, name):
    layout = LAYOUTS[name]
    if layout.dtype == "other":
        layout = layout._replace(dtype="float32" if isinstance(kernels, TpuKernels) else "float16")
    longest = layout.pages * PAGE - layout.nodes
    near = itertools.product(range(0, longest + PAGE, PAGE), (-layout.nodes, -1, 0, 1))
    edges = sorted({min(max(edge + step, 0), longest) for edge, step in near})
    prefixes = st.sampled_from(edges) | st.integers(0, longest)

    interpreted_examples = 4 if isinstance(kernels, TpuKernels) else 1  # Triton's grid is slower

    @settings(max_examples=interpreted_examples if kernels.interpret else 50)
    @example([longest, 0, 64], [layout.rows, layout.rows, 0], 0)
    @example([5, longest - 1, 63], [0, 1, layout.rows], 1)
    @given(
        st.tuples(*[prefixes] * BATCH),
        st.tuples(*[st.integers(0, layout.rows)] * BATCH),
        st.integers(0, 99),
    )
    def check(prefixes, counts, seed):
        Scene(layout, prefixes, counts, seed).check(runnable(kernels, layout))

    check()


def test_a_key_that_is_not_finite_spoils_only_those_who_see_it(kernels):
    layout = LAYOUTS["a tree, with sinks"]
    scene = Scene(layout, [60, 3, 0], [20, 20, 20], 0)
    scene.kv_cache[scene.metadata.page_table[0, 1], 2, 0] = np.nan  # node 6
    found = runnable(kernels, layout)(
        scene.queries, scene.kv_cache, scene.metadata, sinks=scene.sinks
    )
    spoilt = ~np.isfinite(found).all(axis=(2, 3))
    assert spoilt.tolist() == [scene.metadata.mask[0, :, 6].tolist(), [False] * 20, [False] * 20]


def test_rows_that_see_only_the_first_node(kernels):
    """As those of Gemma 4's assistant do, from that node's position."""
    layout = LAYOUTS["a drafter's last level, in a window"]
    scene = Scene(layout, [200, 0, 63], [4, 1, 3], 0)
    scene.metadata.mask[..., 1:] = False
    scene.metadata.positions[:] = scene.metadata.prefix_lengths[:, None]
    scene.check(runnable(kernels, layout))


@only_tpu
def test_copies_that_land_at_once_and_a_table_too_large_for_one_call(kernels, monkeypatch):
    monkeypatch.setattr(tpu_attention, "_TABLE_ENTRIES", 20)
    layout = LAYOUTS["decoding"]
    eager = checked(TpuKernels, dma_execution_mode="eager")
    Scene(layout, [600, 0, 512], [1, 1, 1], 0).check(runnable(eager, layout))


@pytest.mark.parametrize("name", list(LAYOUTS)[:4])
def test_the_reference_agrees(name):
    """It reads whole tables, so it needs them in range and finite."""
    layout = LAYOUTS[name]

    def attend(queries, kv_cache, metadata, sinks):
        metadata = metadata.replace(page_table=metadata.page_table % len(kv_cache))
        metadata = jax.tree.map(jnp.asarray, metadata)
        kv_cache = KVCache(jnp.nan_to_num(kv_cache), None)
        return reference.attend(
            jnp.asarray(queries),
            kv_cache,
            metadata,
            layout.spec,
            sinks if sinks is None else jnp.asarray(sinks),
        )

    Scene(layout, [130, 0, 63], [layout.rows, 1, layout.rows], 0).check(attend)


@only_triton
def test_unseen_slots_of_an_int8_cache_may_have_any_scale(kernels):
    """Its heads of 80 are cut into strips of 64 and 16."""
    entries = normal(0, 2, PAGE, 160, dtype=np.int8, deviation=25)
    scales = 0.02 + np.abs(normal(1, 2, PAGE, 2, deviation=0.02))
    metadata = AttentionMetadata.causal(np.array([[1]]), np.array([20]), np.array([3]), 3)
    queries = jnp.asarray(normal(2, 1, 3, 2, 80))
    spec = AttentionSpec(2, KVCacheSpec(1, 80, 80, "int8"), 0.2)
    expected = reference.attend(
        queries, KVCache(jnp.asarray(entries), jnp.asarray(scales)), metadata, spec
    )
    spoilt = np.where(np.arange(PAGE)[:, None] < 23, scales, np.nan)
    found = kernels.attend(queries, KVCache(entries, spoilt), metadata, spec)
    np.testing.assert_allclose(found, expected, atol=1e-2)


@only_tpu
@pytest.mark.parametrize(("dtype", "mode"), [("bfloat16", "on_wait"), ("float32", "eager")])
def test_writes_and_commits_store_what_the_reference_does(kernels, monkeypatch, dtype, mode):
    """In small steps and calls, so that a group of slots is changed by more than one of each."""
    monkeypatch.setattr(tpu_cache, "_GROUPS_BYTES", 0)
    monkeypatch.setattr(tpu_cache, "_TOKENS_PER_CALL", 32)
    CacheCase(128, dtype, rows=20).try_out(checked(TpuKernels, dma_execution_mode=mode))


@only_tpu
def test_flat_tokens_are_written_in_one_call(kernels):
    """A drafter's last level beside two chunks. One value is not finite, and so spoils its key."""
    level = AttentionMetadata.causal(np.array([[1, 2]]), np.array([60]), np.array([6]), 6)
    level = level.replace(mask=level.mask[:, 3:], live=jnp.array([[True, False, True]]))
    chunks = AttentionMetadata.causal(np.array([[4], [3]]), np.array([14, 0]), np.array([3, 2]), 4)
    metadata = PackedMetadata.of([(level, 3), (chunks, 7)])
    keys, values = normal(0, 2, 1, 10, 1, 64)
    values[0, 4, 0, 9] = np.inf
    arrays = KVCache(normal(1, 5, PAGE, 128, dtype="bfloat16"), None), keys, values, metadata
    found, expected = (
        np.float32(jax.jit(each.write_packed)(*arrays).entries)[1:]
        for each in (kernels, ReferenceKernels())
    )
    assert np.isnan(found).sum() == 64
    np.testing.assert_array_equal(found, expected)
    assert str(jax.make_jaxpr(kernels.write_packed)(*arrays)).count("pallas_call[") == 1


@pytest.mark.parametrize(
    ("dtype", "quant", "tolerance"),
    [("bfloat16", None, 3e-2), ("bfloat16", INT8, 3e-2), ("float32", None, 1e-5)],
)
def test_experts_that_no_live_token_chose_take_no_part(kernels, dtype, quant, tolerance):
    """Expert 1 fills more than a tile, and expert 0 is chosen only by padding, which is NaN."""
    stacks = [random_matrix(shape, dtype, quant) for shape in ((5, 96, 160), (5, 160, 48))]
    live = np.arange(22).reshape(2, 11) % 8 != 0
    second = np.where(live, 3 + np.arange(11) % 2, 0)
    weights = np.abs(normal(1, 2, 11, 2, deviation=0.5))
    routes = Routes(np.stack([np.ones_like(second), second], axis=-1), weights)
    x = np.where(live[..., None], normal(0, 2, 11, 160), np.nan)
    found, expected = (
        jax.jit(each.routed_experts, static_argnums=3)(x, *stacks, SILU, routes, live)
        for each in (kernels, ReferenceKernels())
    )
    np.testing.assert_allclose(found[live], expected[live], atol=tolerance)


@pytest.mark.parametrize("held", [[False, True], [False, False]], ids=["one", "none"])
def test_experts_of_other_devices_take_no_part(kernels, held):
    check_skipped_experts(kernels, held)


def test_only_the_tiles_in_use_are_computed(kernels):
    """The outputs take several blocks, of which the TPU's last is partial."""
    outputs = 2112 if isinstance(kernels, TpuKernels) else 192
    rows = normal(0, 48, 32)
    stack = normal(1, 3, outputs, 32)
    experts = np.array([2, 0, -1], np.int32)
    found = kernels.experts_kernel.grouped_product(rows, stack, experts, kernels.interpret)
    expected = np.concatenate([rows[:16] @ stack[2].T, rows[16:32] @ stack[0].T])
    np.testing.assert_allclose(found[:32], expected, atol=1e-4)
    for matrix in stack:
        assert not np.allclose(found[32:], rows[32:] @ matrix.T, atol=1e-4)


def test_experts_pass_their_trial(kernels):
    """Its second pass is of one token, which is grouped in another way."""
    activation = Activation("clamped_swiglu", 1.0, 1.7)
    ExpertsCase(64, 32, "bfloat16", activation, has_bias=True, tokens=10).try_out(kernels)


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(3, KVCacheSpec(1, 112, 96, "bfloat16"), 0.1, projections="qk"),
        AttentionSpec(2, KVCacheSpec(1, 64, 64, "bfloat16"), 0.1, score_cap=2.0),
    ],
    ids=["latent", "capped"],
)
def test_attention_passes_its_trial(kernels, spec):
    AttentionCase(spec, Extras(pairs=8), lengths=(67,)).try_out(kernels)


@only_triton
@pytest.mark.parametrize("name", CODINGS)
def test_a_product_decodes_its_weights(kernels, name):
    """Neither its outputs nor its inputs fill their last tile."""
    quantized = QuantizedMatrix.random(CODINGS[name], 24, 160)
    matrix = kernels.pack(quantized, "float32")
    x = normal(0, 1, 3, 160)
    arrays = (x, matrix, np.ones((1, 3), bool), None, None)
    assert "pallas_call" in str(jax.make_jaxpr(kernels.linear)(*arrays))
    found = jax.jit(kernels.linear)(*arrays)
    np.testing.assert_allclose(found, x @ quantized.dequantize().T, atol=1e-4)
