import numpy as np
import pytest

from specjax import Draft, Engine, SpecjaxError
from specjax.drafters import TreeShape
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


@pytest.mark.parametrize("tokens", [0, VOCAB + 1, [], [VOCAB], "many", [[1]]])
def test_bad_tokens_are_refused(model, tokens, no_compilation):
    with pytest.raises(SpecjaxError, match="head_tokens"):
        Engine(model, drafter=Draft("mtp", head_tokens=tokens))


def test_it_is_refused_where_it_would_do_nothing(tiny, no_compilation):
    for source in (tiny, "auto"):
        with pytest.raises(SpecjaxError, match="does not use the target's head"):
            Engine(tiny, drafter=Draft(source, head_quantize="int8"))
