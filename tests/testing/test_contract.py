"""Each drafter keeps the contract, and the suite notices those that do not."""

import jax.numpy as jnp
import pytest

import specjax
from examples.medusa import Medusa
from specjax.drafters import Proposal
from specjax.testing import check_drafter
from tests.support.checkpoints import MINICPM, write_checkpoint
from tests.support.eagles import RandomEagle
from tests.support.passes import one_bucket

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["ngram", "recycle", "model", "medusa"])
def test_drafters_keep_the_contract(name, tiny, tiny_draft):
    drafter = {"model": tiny_draft, "medusa": Medusa(72, 3)}.get(name, name)
    shapes = [specjax.drafters.TreeShape.chain(2)]
    platform = one_bucket("cpu", mixed=name == "model")
    check_drafter(drafter, tiny, shapes=shapes, learns=name == "recycle", platform=platform)


def test_eagle3_keeps_the_contract(tiny, tmp_path):
    folder = RandomEagle(tiny, 3).save(tmp_path)
    check_drafter(specjax.Draft(folder, taps=[0, 1, 2]), tiny)


def test_eagle_keeps_the_contract_on_minicpm(tmp_path):
    norms = [
        f"{name}.weight" for name in ("layers.0.input_layernorm", "input_norm1", "input_norm2")
    ]
    target = write_checkpoint(tmp_path / "target", **MINICPM)
    folder = RandomEagle(target, 1, norms, **MINICPM).save(tmp_path / "eagle")
    shapes = [specjax.drafters.TreeShape.chain(3)]
    check_drafter(folder, target, shapes=shapes, platform=one_bucket("cpu"))


class Forgetful(specjax.Drafter):
    """Counts its rounds, and never starts again."""

    def init_state(self, capacity):
        return jnp.zeros(capacity.seats, jnp.int32)

    def propose(self, rounds, context):
        seats = context.sequences.seats
        drafts = (rounds[seats, None] + jnp.arange(context.shape.size - 1)) % 200
        return Proposal(context.tree(drafts)), rounds.at[seats].add(1)


class Boastful(Forgetful):
    def propose(self, rounds, context):
        (tree, *_), rounds = super().propose(rounds, context)
        return Proposal(tree, confidences=jnp.full(tree.tokens.shape, 1.5)), rounds


@pytest.mark.parametrize(
    ("drafter", "complaint"), [(Forgetful(), "for the same text alone"), (Boastful(), "confidence")]
)
def test_a_broken_rule_is_named(drafter, complaint, tiny):
    with pytest.raises(AssertionError, match=complaint):
        check_drafter(drafter, tiny, platform=one_bucket("cpu"))
