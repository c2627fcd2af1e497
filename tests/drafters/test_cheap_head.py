import jax
import numpy as np
import pytest

from specjax import Draft, Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import TreeShape, factory
from specjax.models.loading.precision import Precision
from specjax.ops.cpu.panels import PanelMatrix
from specjax.ops.platforms.select import choose_platform
from specjax.rules.registry import RULES
from tests.support.checkpoints import VOCAB
from tests.support.eagles import draft_once
from tests.support.mtps import write_mtp_model
from tests.support.passes import random_text


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_mtp_model(tmp_path_factory.mktemp("mimo"), "MiMo")


def test_a_copy_scores_its_tokens_as_the_head_does(model):
    def first_draft(**options):
        drafter = Draft("auto", **options)
        return draft_once(model, drafter, random_text(20), shape=TreeShape.chain(1))[()]

    kept = first_draft() * ((np.arange(VOCAB) < 100) | (np.arange(VOCAB) >= 256))  # special ones
    np.testing.assert_allclose(first_draft(head_tokens=100), kept / kept.sum(), rtol=1e-4)
    in_int8 = first_draft(head_tokens=np.flatnonzero(kept), head_quantize="int8")
    assert 1e-4 < np.abs(in_int8 - kept / kept.sum()).sum() < 0.02


@pytest.mark.parametrize(
    ("options", "dtype", "acceptance", "formats", "copies_head"),
    [
        ({}, "bfloat16", "match", {"int8"}, True),
        ({"head_quantize": None}, "bfloat16", "match", {"int8"}, False),
        ({"quantize": None}, "bfloat16", "match", {None}, False),
        ({"dtype": "float32"}, "bfloat16", "match", {None}, False),
        ({}, "float32", "match", {None}, False),
        ({}, "bfloat16", "rejection", {None}, False),
    ],
    ids=str,
)
def test_a_drafter_is_in_int8_where_that_changes_no_answer(
    model, options, dtype, acceptance, formats, copies_head
):
    def is_matrix(leaf):
        return isinstance(leaf, PanelMatrix)

    may_quantize = RULES[acceptance].reproduces_plain
    arguments = Checkpoint(model), choose_platform("cpu"), Precision(dtype), may_quantize
    drafter = factory.make_drafter(Draft("auto", **options), *arguments)
    matrices = filter(is_matrix, jax.tree.leaves(drafter, is_leaf=is_matrix))
    assert {matrix.quant and matrix.quant.name for matrix in matrices} == formats
    assert ("in int8" in drafter.describe().get("head", "")) == copies_head


@pytest.mark.parametrize("tokens", [0, VOCAB + 1, [], [VOCAB], "many", [[1]]])
def test_bad_tokens_are_refused(model, tokens, no_compilation):
    with pytest.raises(SpecjaxError, match="head_tokens"):
        Engine(model, drafter=Draft("mtp", head_tokens=tokens))


def test_it_is_refused_where_it_would_do_nothing(tiny, no_compilation):
    for source in (tiny, "auto"):
        with pytest.raises(SpecjaxError, match="does not use the target's head"):
            Engine(tiny, drafter=Draft(source, head_quantize="int8"))
