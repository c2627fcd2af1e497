"""The kernels on their hardware, or in interpreters that raise on a race or a stray access."""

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

from pallas_kernels.tpu import attention as tpu
from pallas_kernels.tpu.problem import AttentionMetadata
from specjax.core import attention_metadata as engine
from specjax.ops import reference
from specjax.ops.reference.attention import KVCache
from tests.support.passes import lineage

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


LAYOUTS = {
    "decoding": Layout(3, 3, 64, nodes=1, rows=1, pages=10),
    "a tree, with sinks": Layout(2, 4, 128, nodes=20, rows=20, pages=10, sinks=True),
    "a drafter's last level, in a window": Layout(4, 1, 512, nodes=9, rows=4, pages=5, window=70),
    "a window within the tree": Layout(1, 2, 192, nodes=12, rows=12, pages=3, window=3),
    "a chunk of prefill": Layout(1, 4, 256, nodes=80, rows=80, pages=3, dtype="other"),
}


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
def runnable(kernel, layout, **options):
    checks = {"detect_races": True, "out_of_bounds_reads": "raise", **options}
    interpret = kernel.interpreter(**checks) if jax.default_backend() == "cpu" else None
    fixed = {"scale": layout.dim**-0.5, "window": layout.window, "interpret": interpret}
    return jax.jit(functools.partial(kernel.attend, **fixed))


@pytest.fixture(autouse=True)
def no_race_is_reported(capfd):
    """Before JAX 0.12, a race is only printed."""
    yield
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_attend_to_prefix_and_ancestors(kernel, name):
    layout = LAYOUTS[name]
    if layout.dtype == "other":
        layout = layout._replace(dtype="float32" if kernel is tpu else "float16")
    longest = layout.pages * PAGE - layout.nodes
    near = itertools.product(range(0, longest + PAGE, PAGE), (-layout.nodes, -1, 0, 1))
    edges = sorted({min(max(edge + step, 0), longest) for edge, step in near})
    prefixes = st.sampled_from(edges) | st.integers(0, longest)

    @settings(max_examples=4 if jax.default_backend() == "cpu" else 50)
    @example([longest, 0, 64], [layout.rows, layout.rows, 0], 0)
    @example([5, longest - 1, 63], [0, 1, layout.rows], 1)
    @given(
        st.tuples(*[prefixes] * BATCH),
        st.tuples(*[st.integers(0, layout.rows)] * BATCH),
        st.integers(0, 99),
    )
    def check(prefixes, counts, seed):
        Scene(layout, prefixes, counts, seed).check(runnable(kernel, layout))

    check()


def test_a_key_that_is_not_finite_spoils_only_those_who_see_it(kernel):
    layout = LAYOUTS["a tree, with sinks"]
    scene = Scene(layout, [60, 3, 0], [20, 20, 20], 0)
    scene.kv_cache[scene.metadata.page_table[0, 1], 2, 0] = np.nan  # node 6
    found = runnable(kernel, layout)(
        scene.queries, scene.kv_cache, scene.metadata, sinks=scene.sinks
    )
    spoilt = ~np.isfinite(found).all(axis=(2, 3))
    assert spoilt.tolist() == [scene.metadata.mask[0, :, 6].tolist(), [False] * 20, [False] * 20]


def test_rows_that_see_only_the_first_node(kernel):
    """As those of Gemma 4's assistant do, from that node's position."""
    layout = LAYOUTS["a drafter's last level, in a window"]
    scene = Scene(layout, [200, 0, 63], [4, 1, 3], 0)
    scene.metadata.mask[..., 1:] = False
    scene.metadata.positions[:] = scene.metadata.prefix_lengths[:, None]
    scene.check(runnable(kernel, layout))


@pytest.mark.parametrize("family", ["tpu"], indirect=True)
def test_tpu_copies_that_land_at_once_and_a_table_too_large_for_one_call(kernel, monkeypatch):
    monkeypatch.setattr(kernel, "_TABLE_ENTRIES", 20)
    layout = LAYOUTS["decoding"]
    Scene(layout, [600, 0, 512], [1, 1, 1], 0).check(
        runnable(kernel, layout, dma_execution_mode="eager")
    )


@pytest.mark.parametrize("name", list(LAYOUTS)[:4])
def test_the_reference_agrees(name):
    """It reads whole tables, so it needs them in range and finite."""
    layout = LAYOUTS[name]

    def attend(queries, kv_cache, metadata, sinks):
        metadata = engine.AttentionMetadata(
            *map(jnp.asarray, (metadata.page_table % len(kv_cache), *metadata[1:]))
        )
        kv_cache = KVCache(jnp.nan_to_num(kv_cache), None)
        return reference.attend(
            jnp.asarray(queries),
            kv_cache,
            metadata,
            layout.dim**-0.5,
            layout.window,
            sinks if sinks is None else jnp.asarray(sinks),
        )

    Scene(layout, [130, 0, 63], [layout.rows, 1, layout.rows], 0).check(attend)
