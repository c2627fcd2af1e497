"""A pass on flat tokens gives each sequence what a pass of its own gives."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core.arrays import size_in_bytes
from specjax.core.attention_metadata import SPARE_PAGE, AttentionMetadata
from specjax.core.packing import PackedMetadata
from specjax.models.target import Capacity, ImageEmbeddings
from tests.support.checkpoints import LONGROPE, write_checkpoint
from tests.support.gemma4 import write_gemma4
from tests.support.parse import write_parse
from tests.support.passes import PLATFORMS, Model, make_tree, random_text
from tests.support.qwen3_5 import write_qwen3_5

FAMILIES = {
    "longrope": lambda folder: write_checkpoint(folder, rope_scaling=LONGROPE),
    "gemma4": write_gemma4,
    "qwen3.5": lambda folder: write_qwen3_5(folder, sparse=True),
    "parse": write_parse,
}
ROWS = 32
CHUNK_TOKENS = 48
PARENTS = (0, 0, 0, 2, 2)
PATH = (0, 2, 4)


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one sequence does in a pass: it prefills `count` tokens, or checks `count` nodes."""

    seat: int
    start: int
    count: int
    is_tree: bool = False


PADDING = Piece(seat=0, start=0, count=0)
# Each step has trees and chunks. A later step reads what the commit of an earlier one has kept.
STEPS = [
    ([], [Piece(1, 0, 30), Piece(2, 0, 2), Piece(3, 0, 9)]),
    ([Piece(1, 30, 5, True), Piece(2, 2, 3, True)], [Piece(3, 9, 32), PADDING, Piece(4, 0, 16)]),
    ([Piece(2, 4, 1, True), Piece(1, 33, 5, True)], [Piece(4, 16, 1), Piece(3, 41, 20), PADDING]),
]
LENGTHS = np.array([0, 40, 10, 70, 20])  # by seat, on both sides of LongRoPE's switch


def rectangle(pieces, table):
    """The tokens, metadata and accepted path of a group of trees or of chunks."""
    is_tree = pieces[0].is_tree
    rows = len(PARENTS) if is_tree else ROWS
    tokens = np.array([random_text(rows, seed=100 * p.seat + p.start) for p in pieces], np.int32)
    places = np.array([(p.seat, p.start, p.count) for p in pieces], np.int32)
    return tokens, *metadata_and_path(places, table, is_tree)


@partial(jax.jit, static_argnames="is_tree")
def metadata_and_path(places, table, is_tree):
    seats, starts, counts = places.T
    pages = jnp.where(seats[:, None] > 0, table[seats - 1], SPARE_PAGE)
    if is_tree:
        tree = make_tree(0, PARENTS, len(places))
        live = jnp.arange(len(PARENTS)) < counts[:, None]
        positions = starts[:, None] + tree.depths
        metadata = AttentionMetadata(pages, starts, positions, tree.ancestors, live)
        path = jnp.where(jnp.array(PATH) < counts[:, None], jnp.array(PATH), 0)
    else:
        metadata = AttentionMetadata.causal(pages, starts, counts, ROWS)
        path = None
    return metadata.replace(seats=seats, lengths=jnp.asarray(LENGTHS)[seats]), path


def run(target, tokens, metadata, paths, cache):
    images = None
    if target.vision:  # it fills the rows of even tokens
        states = jnp.sin(tokens[..., None] * jnp.arange(target.hidden_size))
        images = ImageEmbeddings(states, tokens % 2 == 0)
    final, (tap,), cache = target(tokens, metadata, cache, (1,), images)
    return jnp.concatenate([final, tap], axis=-1), target.commit(cache, metadata, paths)


run_alone = jax.jit(run)


@jax.jit
def run_packed(target, groups, cache):
    tokens, rectangles, paths = zip(*groups, strict=True)
    sizes = [each.live.size for each in rectangles[:-1]] + [CHUNK_TOKENS]
    metadata = PackedMetadata.of(list(zip(rectangles, sizes, strict=True)))
    states, cache = run(target, metadata.pack(tokens), metadata, paths, cache)
    return [group.unpack(states) for group in metadata.groups], cache


def packed_and_alone(model):
    """The states of all live rows, computed both ways."""
    cache, table = model.empty(4, 128)
    own_cache, _ = model.empty(4, 128)
    packed = []
    alone = []
    for step in STEPS:
        groups = [pieces for pieces in step if pieces]
        states, cache = run_packed(model.target, [rectangle(g, table) for g in groups], cache)
        for pieces, of_group in zip(groups, states, strict=True):
            for piece, rows in zip(pieces, np.asarray(of_group), strict=True):
                if piece is not PADDING:
                    own, own_cache = run_alone(model.target, *rectangle([piece], table), own_cache)
                    packed.append(rows[: piece.count])
                    alone.append(np.asarray(own)[0, : piece.count])
    assert np.isfinite(np.concatenate(alone)).all()
    return np.concatenate(packed), np.concatenate(alone)


@pytest.mark.optimized
@pytest.mark.parametrize("family", FAMILIES)
def test_packing_changes_no_bit_on_the_cpu_kernels(family, tmp_path):
    kv_dtype = "int8" if family == "longrope" else None
    model = Model(FAMILIES[family](tmp_path), kv_dtype=kv_dtype)
    np.testing.assert_array_equal(*packed_and_alone(model))


def test_packing_changes_only_rounding_on_the_reference_kernels(tmp_path):
    model = Model(FAMILIES["qwen3.5"](tmp_path), "reference")
    np.testing.assert_allclose(*packed_and_alone(model), atol=2e-4)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_two_groups_update_the_cache_in_place(platform, tmp_path):
    """With no path, as in plain decoding, only the layers order their writes after their reads."""
    model = Model(write_qwen3_5(tmp_path), platform)
    _, table = model.empty(4, 128)
    groups = [(*rectangle(pieces, table)[:2], None) for pieces in STEPS[1]]
    capacity = Capacity(pages=4096, page_size=model.platform.page_size, seats=4096)
    cache = jax.eval_shape(lambda: model.target.empty_cache(capacity))
    program = jax.jit(run_packed, donate_argnums=2).lower(model.target, groups, cache).compile()
    smallest = min(map(size_in_bytes, jax.tree.leaves(cache)))
    assert program.memory_analysis().temp_size_in_bytes < smallest / 2
