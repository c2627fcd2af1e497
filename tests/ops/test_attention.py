"""One suite for every implementation of the paged cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.platforms.select import choose_platform
from specjax.ops.specs import AttentionSpec, KVCacheSpec
from tests.support.passes import lineage, make_tree

PREFIXES = np.array([0, 30, 150])
PARENTS = (0, 0, 0, 1, 2, 2, 5)
PATH = [0, 2, 5, 6]
BATCH = len(PREFIXES)
LONGEST = PREFIXES.max()
NODES = len(PARENTS)
CASES = [
    ("float32", 64, 3, None),
    ("float32", 12, 1, 3),
    ("bfloat16", 80, 7, 40, True),
    ("float16", 128, 2, None),
    ("float32", 40, 2, None, True, 1.5),
    ("bfloat16", 72, 70, None, False, None, 40),
    ("float32", 96, 3, 40, True, None, 64),
    ("int8", 72, 3, None, False, None, 64),
    ("int8", 72, 3, None),
]


class Scene:
    """Ragged prefixes, a tree after each, and one more token after the kept path."""

    def __init__(self, dtype, dim, group, window, sinks=False, cap=None, latent_dim=None):
        kv_heads = 1 if latent_dim else 2
        cache = KVCacheSpec(kv_heads, dim, latent_dim or dim, dtype)
        self.spec = AttentionSpec(kv_heads * group, cache, dim**-0.5, window, score_cap=cap)
        self.dim = dim
        self.window = window
        random = np.random.default_rng(0)
        self.sinks = jnp.linspace(-3, 6, self.spec.heads) if sinks else None

        def normal(heads):
            values = random.normal(size=(BATCH, LONGEST + NODES + 1, heads, dim))
            if dtype == "int8":  # on a grid of its own for each token and head
                step = np.abs(values).max(axis=-1, keepdims=True) / 127
                return (np.round(values / step) * step).astype(np.float32)
            return values.astype(dtype).astype(np.float32)

        self.queries = normal(self.spec.heads)
        self.keys = normal(kv_heads)
        self.values = self.keys[..., -latent_dim:] if latent_dim else normal(kv_heads)

    def run(self, platform):
        kernels = platform.kernels
        each = 192 // platform.page_size
        table = jnp.asarray(1 + np.random.default_rng(0).permutation(BATCH * each)).reshape(
            BATCH, -1
        )
        prefixes = jnp.asarray(PREFIXES)
        tree = make_tree(0, PARENTS, BATCH)

        def step(kv_cache, metadata, rows):
            q, k, v = (jnp.asarray(x[:, rows]) for x in (self.queries, self.keys, self.values))
            kv_cache = kernels.write(
                kv_cache, k, None if self.spec.cache.is_latent else v, metadata
            )
            return kv_cache, kernels.attend(q, kv_cache, metadata, self.spec, self.sinks)

        @jax.jit
        def passes():
            kv_cache = kernels.init_kv_cache(BATCH * each + 1, platform.page_size, self.spec.cache)
            kv_cache, _ = step(
                kv_cache,
                AttentionMetadata.causal(table, 0 * prefixes, prefixes, LONGEST),
                slice(LONGEST),
            )
            metadata = AttentionMetadata(
                table, prefixes, prefixes[:, None] + tree.depths, tree.ancestors, tree.live
            )
            kv_cache, of_tree = step(kv_cache, metadata, slice(LONGEST, -1))
            kv_cache = kernels.compact_kv(kv_cache, metadata, jnp.array([PATH] * BATCH))
            last = AttentionMetadata.causal(table, prefixes + len(PATH), jnp.ones(BATCH, int), 1)
            return jnp.concatenate([of_tree, step(kv_cache, last, slice(-1, None))[1]], axis=1)

        return np.asarray(passes())

    def expected(self, row, node):
        line = lineage((*PARENTS, PATH[-1]), node)
        seen = [*range(PREFIXES[row]), *(LONGEST + each for each in line)][-(self.window or 999) :]
        kv_heads = self.spec.cache.heads
        queries = np.float64(self.queries[row, LONGEST + node].reshape(kv_heads, -1, self.dim))
        scores = np.einsum("kgd,skd->kgs", queries, self.keys[row, seen]) * self.dim**-0.5
        if cap := self.spec.score_cap:
            scores = cap * np.tanh(scores / cap)
        if self.sinks is not None:
            scores = np.dstack([scores, self.sinks.reshape(kv_heads, -1)])
        shares = special.softmax(scores, -1)[..., : len(seen)]
        mixed = np.einsum("kgs,skd->kgd", shares, self.values[row, seen])
        return mixed.reshape(self.spec.heads, -1)

    def check(self, platform, tolerance):
        expected = [[self.expected(row, node) for node in range(NODES + 1)] for row in range(BATCH)]
        np.testing.assert_allclose(self.run(choose_platform(platform)), expected, atol=tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_attend_to_prefix_and_ancestors(case, instruction_set):
    Scene(*case).check("cpu", 1e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_attends_to_prefix_and_ancestors(case):
    # It rounds the attention weights to the cache's type.
    Scene(*case).check("reference", {"float32": 1e-5, "float16": 2e-3}.get(case[0], 2e-2))


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("part", ["keys", "values"])
@pytest.mark.parametrize("case", [CASES[0], *CASES[-3:]], ids=str)
def test_a_node_that_is_not_finite_spoils_only_its_descendants(platform, part, case):
    scene = Scene(*case)
    getattr(scene, part)[1, LONGEST + 1] = np.nan
    spoilt = ~np.isfinite(scene.run(choose_platform(platform))).all(axis=(2, 3))
    assert np.argwhere(spoilt).tolist() == [[1, 1], [1, 3]]
