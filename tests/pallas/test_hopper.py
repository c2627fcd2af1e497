"""The Hopper kernels on a card, or in the interpreter, which raises on a race or a stray access."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import PackedMetadata, groups_of
from specjax.core.quantized import INT8, QuantizedMatrix
from specjax.ops.pallas.cases import (
    AttentionCase,
    ExpertsCase,
    normal,
    random_matrix,
    tree_metadata,
)
from specjax.ops.pallas.trials import TrialError, Trials
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.attention import KVCache
from specjax.ops.specs import (
    GELU_TANH,
    SILU,
    Activation,
    AttentionSpec,
    AttentionWeights,
    Extras,
    KVCacheSpec,
    Routes,
)
from tests.support.hopper import checked_hopper
from tests.support.kernel_steps import check_skipped_experts
from tests.support.passes import lineage
from tests.support.quantized import CODINGS

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("The GPU kernels need JAX 0.11.2", allow_module_level=True)

from pallas_kernels.hopper import attention, linear
from pallas_kernels.hopper.linear import Tiles
from pallas_kernels.hopper.tiles import Product
from pallas_kernels.problem import Layer
from specjax.ops.pallas.hopper import tuning
from specjax.ops.pallas.hopper.cases import DeltaCase, HeadsCase, NormCase
from specjax.ops.pallas.hopper.metadata import queries_of
from specjax.ops.pallas.hopper.tuning import Gate, ProductCase

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("products_in_order")]
PAGE = 64
CLAMPED = Activation("clamped_swiglu", 1.0, 1.7)
PARENTS = [0, 0, 0, 2, 1, 3]


@pytest.fixture(scope="module")
def kernels():
    return checked_hopper().kernels.for_weights("bfloat16")


@pytest.mark.parametrize(
    ("case", "tiles"),
    [
        (
            ProductCase(
                Product(70, 256, 72, 1, None, 2), "bfloat16", "bfloat16", None, *[True] * 3
            ),
            Tiles(outputs=48, strips=1, stages=3, warpgroups=1),
        ),
        (
            ProductCase(Product(70, 256, 64, 2, INT8, 4), "float16", "float32", Gate(SILU, 0.5)),
            Tiles(outputs=64, strips=1, stages=3, warpgroups=2),
        ),
        (
            ProductCase(
                Product(70, 256, 72, 2, CODINGS["nvfp4"], 2), *["bfloat16"] * 2, Gate(SILU)
            ),
            Tiles(outputs=64, strips=2, stages=3, warpgroups=2),
        ),
    ],
    ids=["norm, bias and residual", "gated, in int8", "gated, in NVFP4"],
)
def test_other_tiles_and_more_rows_give_the_same_bits(kernels, case, tiles):
    """Neither the rows nor the outputs fill their tiles, and the pipeline wraps around."""
    assert case.fastest([tiles], kernels.interpret) == tiles


@pytest.mark.parametrize("activation", [SILU, GELU_TANH, Activation("fatrelu", 0.3), CLAMPED])
def test_a_gate_is_the_references_activation(kernels, activation):
    x = jnp.asarray(normal(0, 1, 1, 400, deviation=3))
    found = Gate(activation)(*jnp.split(x, 2, axis=-1))
    expected = kernels.for_weights("float32").activate(x, activation, jnp.ones((1, 1), bool))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_tuning_keeps_the_fastest_tiles_that_give_the_same_bits(monkeypatch):
    @functools.partial(jax.jit, static_argnums=(1, 2, 3))
    def product(operands, fusion, tiles, interpret):
        y = jnp.matmul(operands.x, operands.matrix[0].T, preferred_element_type=jnp.float32)
        return y + 1e-3 if tiles.stages == 99 else y

    monkeypatch.setattr(linear, "linear", product)
    case = ProductCase(Product(8, 64, 8, 1, None, 4), "bfloat16", "float32")
    right, wrong = Tiles(8, 1, 98, 1), Tiles(8, 1, 99, 1)
    assert case.fastest([wrong, right], None) == right
    with pytest.raises(TrialError, match="depend on its tiles"):
        case.fastest([wrong], None)


@pytest.mark.parametrize(
    "case",
    [
        NormCase(128, has_bias=True),
        NormCase(72, has_bias=True),
        DeltaCase(key_dim=16, value_dim=64, length=7),
        ExpertsCase(
            64, 64, "bfloat16", CLAMPED, (CODINGS["mxfp4"], INT8), has_bias=True, tokens=10
        ),
        HeadsCase(64, 64, "bfloat16", tokens=3),
        AttentionCase(
            AttentionSpec(3, KVCacheSpec(1, 192, 128, "bfloat16"), 0.1, None, "qk", score_cap=2.0),
            Extras(pairs=32),
            lengths=(67,),
        ),
        AttentionCase(
            AttentionSpec(1, KVCacheSpec(1, 64, 64, "int8"), 0.1, 40, "qk", query_growth=(0.3, 9)),
            Extras(pairs=16, norms=(True, True, True)),
            lengths=(67,),
        ),
    ],
    ids=lambda case: case.kernel,
)
def test_a_kernel_passes_its_trial(kernels, case):
    case.try_out(kernels)
    assert case.kernel not in kernels.trials.losses


@pytest.mark.parametrize("name", CODINGS)
def test_a_product_decodes_its_weights(name):
    """Its outputs are padded to a tile, and four-bit inputs to a block."""
    kernels = checked_hopper().kernels.for_weights("bfloat16")
    quantized = QuantizedMatrix.random(CODINGS[name], 24, 192)
    x = normal(0, 1, 3, 192, dtype="bfloat16")
    arrays = (x, kernels.pack(quantized, "bfloat16"), np.ones((1, 3), bool), None, None)
    found = jax.jit(kernels.linear)(*arrays)
    np.testing.assert_allclose(found, np.float32(x) @ quantized.dequantize().T, atol=0.02)
    assert not kernels.lost


def test_a_token_multiplies_only_by_its_own_experts(kernels, products_in_order):
    gate_up, down = (random_matrix((5, size, 64), "bfloat16") for size in (128, 64))
    routes = Routes(jnp.array([[[4, 1]]]), jnp.ones((1, 1, 2)))
    x, live = jnp.ones((1, 1, 64)), jnp.ones((1, 1), bool)
    kernels.routed_experts(x, gate_up, down, SILU, routes, live).block_until_ready()
    assert sum(products_in_order) == 2 * (128 + 64) * 64


def test_experts_of_other_devices_take_no_part(kernels):
    check_skipped_experts(kernels, [False, True])


def test_a_large_product_is_checked_on_a_few_of_its_outputs(monkeypatch):
    monkeypatch.setattr(ProductCase, "fastest", lambda case, tiles, _: (case.product, len(tiles)))
    head = Product(2048, 5120, 151936, 1, None, 4)
    assert ProductCase(head, "bfloat16", "float32").tune(None) == (head._replace(outputs=1024), 1)


def test_packed_chunks_and_a_drafters_level_that_write_and_read_apart(kernels):
    """A block drafter writes its cache in a step of its own, and then attends with gates."""
    spec = AttentionSpec(2, KVCacheSpec(1, 64, 64, "bfloat16"), 0.2, projections="q")
    table = jnp.arange(1, 9).reshape(4, 2)
    level = tree_metadata(table[:1], np.array([61], np.int32))
    level = level.replace(mask=level.mask[:, 4:], live=level.live[:, 4:])
    chunks = AttentionMetadata.causal(table[1:], jnp.array([0, 9, 62]), jnp.array([2, 0, 4]), 5)
    metadata = PackedMetadata.of([(level, 3), (chunks, 7)])
    projected = jnp.asarray(normal(0, 1, 10, 4 * 64, dtype="bfloat16"))
    gates = jnp.asarray(normal(1, 1, 10, 2, 64))

    def run(kernels):
        kv_cache = KVCache(normal(2, 9, PAGE, 128, dtype="bfloat16"), None)
        writes = dataclasses.replace(spec, heads=0, projections="qkv")
        kv_cache = kernels.cache_projections(
            projected[..., 128:],
            jax.device_put(kv_cache),
            metadata,
            writes,
            AttentionWeights(),
            None,
        )
        output, _ = kernels.attention(
            projected[..., :128], kv_cache, metadata, spec, AttentionWeights(), None, gates
        )
        return output[0, :9].astype(np.float32), kv_cache.entries[1:]

    found, expected = (
        jax.jit(run, static_argnums=0)(each) for each in (kernels, ReferenceKernels())
    )
    np.testing.assert_allclose(found[0], expected[0], atol=0.02)
    np.testing.assert_array_equal(found[1], expected[1])


class Scene:
    """One sequence. Slots that hold no token are NaN, and unused pages lie outside the cache."""

    def __init__(self, kernels, kv_heads, group, dim, window, has_sinks):
        self.kernels = kernels
        self.shape = kv_heads, group, dim
        self.layer = Layer(dim**-0.5, window)
        self.sinks = 3 + normal(9, kv_heads * group) if has_sinks else None

    def attend(self, queries, vectors, parents, in_one_launch):
        """The last of `vectors` are the keys and values of a tree, whose nodes have `queries`."""
        kv_heads, group, dim = self.shape
        nodes, pages = len(parents), 20
        table = np.random.default_rng(0).permutation(pages).astype(np.int32)
        entries = np.full((pages, PAGE, 2 * kv_heads * dim), np.nan, vectors.dtype)
        places = np.arange(len(vectors))
        entries[table[places // PAGE], places % PAGE] = vectors.reshape(len(vectors), -1)
        table[-(-len(vectors) // PAGE) :] = 10**6

        mask = np.array([np.isin(range(nodes), lineage(parents, node)) for node in range(nodes)])
        prefix = np.array([len(vectors) - nodes], np.int32)
        positions = prefix[:, None] + mask.sum(axis=1, dtype=np.int32) - 1
        live = np.ones((1, nodes), bool)
        metadata = AttentionMetadata(table[None], prefix, positions, mask[None], live)
        folded = queries.swapaxes(0, 1).reshape(kv_heads, -1, dim)
        folded = np.pad(folded, ((0, 0), (0, 64), (0, 0)), constant_values=np.nan)
        output = np.zeros((nodes, kv_heads * group, dim), np.float32)
        (own,) = groups_of(jax.device_put(metadata))
        arrays = output, folded, entries, None, self.sinks, queries_of(own)
        interpret = self.kernels.interpret
        return np.asarray(attention.attend(*arrays, self.layer, in_one_launch, interpret))

    def expected(self, query, vectors):
        keys, values = np.float64(vectors[-(self.layer.window or 9999) :]).swapaxes(0, 1)
        scores = np.einsum("kgd,skd->kgs", np.float64(query), keys) * self.layer.scale
        if self.sinks is not None:
            scores = np.dstack([scores, self.sinks.reshape(scores.shape[:2])])
        weights = special.softmax(scores, axis=-1)[..., : len(keys)]
        return np.einsum("kgs,skd->kgd", weights, values).reshape(-1, keys.shape[-1])


@pytest.mark.parametrize(
    ("layout", "dtype", "prefixes"),
    [
        ((1, 3, 64, None, False), "bfloat16", [0, 62, 1150]),
        ((1, 2, 192, 200, True), "float16", [1085]),
    ],
    ids=["more pages than lanes", "a window over the last lane, sinks and parts"],
)
def test_a_node_gets_the_bits_of_plain_decoding(kernels, layout, dtype, prefixes):
    scene = Scene(kernels, *layout)
    kv_heads, group, dim = scene.shape
    random = functools.partial(normal, dtype=dtype)
    for prefix in prefixes:
        queries = random(prefix, len(PARENTS), kv_heads, group, dim, deviation=2)
        vectors = random(1, prefix + len(PARENTS), 2, kv_heads, dim)
        vectors[prefix + 4, 0] = np.nan  # a key that only its own node sees
        found = scene.attend(queries, vectors, PARENTS, in_one_launch=False)
        assert np.isnan(found).any(axis=(1, 2)).tolist() == [node == 4 for node in range(6)]
        for node in (0, 5):
            seen = vectors[[*range(prefix), *prefix + np.array(lineage(PARENTS, node))]]
            np.testing.assert_allclose(found[node], scene.expected(queries[node], seen), atol=1e-2)
            alone = scene.attend(queries[node, None], seen, [0], in_one_launch=True)
            np.testing.assert_array_equal(found[node], alone[0])


def test_a_product_is_tuned_once_and_its_tiles_are_kept(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "_TIMINGS", 1)
    monkeypatch.setattr(tuning, "_TIMED_BYTES", 1)
    matrix = random_matrix((16, 64), "bfloat16")
    x, live = jnp.asarray(normal(0, 1, 3, 64)), jnp.ones((1, 3), bool)
    for _ in range(2):
        tried = dataclasses.replace(kernels, trials=Trials(jax.devices()[0], required=False))
        found = jax.jit(tried.linear)(x, matrix, live, None, None)
        np.testing.assert_allclose(found, x @ matrix.unpack().T, atol=0.02)
        assert not tried.lost
        monkeypatch.delattr(ProductCase, "fastest", raising=False)
