"""The round as the compiler sees it."""

import re

import pytest

from specjax import Engine
from specjax.core.arrays import size_in_bytes
from specjax.decode.prefill import PrefillShape
from specjax.engine.policy.draft_shapes import PLAIN
from specjax.engine.runner.program_keys import Kind, ProgramKey
from tests.support.engines import (
    lower_round,
    lowering_of,
)
from tests.support.passes import PLATFORMS
from tests.support.qwen3_5 import write_qwen3_5

TREE = {0: [1, 2], 1: [3]}
FORBIDDEN = {"sort", "top_k", "case", "if", "rng", "rng_bit_generator", "custom_call"}


def lowered_round(*arguments, **options):
    return lower_round(lowering_of(Engine(*arguments, **options)), 2, 64, shape=-1).program


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("ngram", {"tree": TREE}),
        ("recycle", {}),
        ("model", {"tree": "dynamic:4:2"}),
        ("model", {"tree": TREE, "acceptance": "rejection"}),
        ("model", {"acceptance": "block"}),
    ],
    ids=str,
)
def test_the_reference_round_has_no_sort_conditional_or_generator(tiny, drafter, options):
    drafter = tiny if drafter == "model" else drafter
    text = lowered_round(tiny, drafter=drafter, platform="reference", **options).as_text()
    operations = set(re.findall(r"\b(?:stablehlo|chlo|mhlo)\.(\w+)", text))
    assert "dot_general" in operations
    assert not operations & FORBIDDEN
    assert "threefry" not in text


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cache_is_updated_in_place(tiny, platform, dtype):
    options = {"drafter": tiny, "tree": [(0,), (1,)], "platform": platform, "dtype": dtype}
    small, large = (
        lowered_round(tiny, max_num_seqs=count, **options).compile().memory_analysis()
        for count in (2, 64)
    )
    assert large.alias_size_in_bytes > 20 * small.alias_size_in_bytes
    assert large.temp_size_in_bytes == small.temp_size_in_bytes


@pytest.mark.long
@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_recurrent_state_is_updated_in_place(tmp_path, platform):
    engine = Engine(write_qwen3_5(tmp_path), drafter=None, platform=platform, max_num_seqs=512)
    lowering = lowering_of(engine)
    smallest = size_in_bytes(lowering.state_shapes.kv_cache[0].latest)
    chunks = PrefillShape(chunks=2, rows=6, tokens=8, returns_states=True)
    for key in (
        ProgramKey(Kind.ROUND, 64, 1, PLAIN),
        ProgramKey(Kind.PREFILL, 64, prefill=PrefillShape(1, 8, 8, returns_states=False)),
        ProgramKey(Kind.MIXED, 64, 1, PLAIN, chunks),
    ):
        lowered = lowering.lower(key)
        assert lowered.program.compile().memory_analysis().temp_size_in_bytes < smallest / 2


def test_one_row_is_written_in_place(tiny):
    engine = Engine(tiny, drafter=None, platform="reference", max_num_seqs=64)
    lowered = lower_round(lowering_of(engine), 1, 64).program
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 20


def test_the_recycled_table_is_updated_in_place(tiny):
    memory = lowered_round(tiny, drafter="recycle").compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 50
