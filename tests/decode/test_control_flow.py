"""With a GPU's sampler, no drafter and no acceptance rule puts a loop or a branch in a round.

The CPU's kernels stand in for a GPU's, since they too are single calls, and are far quicker to
lower. tests/pallas/test_compilers.py checks what a GPU's compiler makes of some whole rounds.
"""

import re

import pytest

from specjax import Draft, Engine
from specjax.ops.cpu import sampler as cpu_sampler
from tests.support.blocks import HEADS, RandomBlock
from tests.support.eagles import RandomEagle
from tests.support.engines import lower_round, lowering_of
from tests.support.gemma4 import write_pair
from tests.support.mtps import write_mtp_model
from tests.support.passes import one_bucket

pytestmark = pytest.mark.long
DYNAMIC = {"tree": "dynamic:3:2"}
CHAIN = {"num_speculative_tokens": 2}


def control_flow(model, **options):
    lowering = lowering_of(Engine(model, platform=one_bucket("cpu"), max_num_seqs=1, **options))
    context = lowering.sizes.contexts.sizes[-1]
    text = lower_round(lowering, 1, context, shape=-1).program.as_text()
    return set(re.findall(r"stablehlo\.(while|case|if)\b", text))


@pytest.fixture
def unrolled(monkeypatch):
    monkeypatch.setattr(cpu_sampler, "unrolls_loops", True)


def test_elsewhere_the_default_drafter_keeps_its_loop(tiny):
    assert control_flow(tiny, **DYNAMIC) == {"while"}


def test_the_drafters_without_weights_and_their_union(tiny, unrolled):
    assert not control_flow(tiny, drafter=["recycle", "ngram"])


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_draft_model_under_each_other_rule(tiny, tiny_draft, unrolled, rule):
    assert not control_flow(tiny, drafter=tiny_draft, acceptance=rule, **CHAIN)


def test_eagle(tiny, tmp_path, unrolled):
    assert not control_flow(tiny, drafter=Draft(RandomEagle(tiny, 1).save(tmp_path)), **DYNAMIC)


@pytest.mark.parametrize("kind", HEADS)
def test_each_block_drafter(tiny, tmp_path, unrolled, kind):
    assert not control_flow(tiny, drafter=RandomBlock(tiny, kind).save(tmp_path), **DYNAMIC)


@pytest.mark.parametrize("kind", ["chained", "assistant"])
def test_mtp(tmp_path, unrolled, kind):
    folder = tmp_path / "model"
    model = write_pair(folder) if kind == "assistant" else write_mtp_model(folder, "MiMo", 2)
    assert not control_flow(model, drafter="mtp", **DYNAMIC)
