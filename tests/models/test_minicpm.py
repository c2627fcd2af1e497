import numpy as np
import pytest

from specjax import Engine
from tests.support.checkpoints import LONGROPE, MINICPM, VOCAB, write_checkpoint
from tests.support.equations import TargetEquations
from tests.support.passes import PLATFORMS, Model, one_bucket, random_text

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3}
FORMS = {
    "tied, with LongRoPE": {"tie_word_embeddings": True, "rope_scaling": LONGROPE},
    "fatrelu": {"hidden_act": "fatrelu", "hidden_act_param": 0.3},
    "experts": EXPERTS,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_logits_follow_the_equations(form, platform, tmp_path):
    folder = write_checkpoint(tmp_path, **MINICPM, **FORMS[form])
    text = random_text(40)
    expected = TargetEquations(folder).logits(text)
    np.testing.assert_allclose(Model(folder, platform).logits(text, 32), expected, atol=2e-4)


@pytest.mark.long
@pytest.mark.optimized
def test_experts_give_the_same_bits_under_any_draft(tmp_path):
    folder = write_checkpoint(tmp_path, **MINICPM, **EXPERTS)
    prompts = [[1, 2, 3], random_text(70)]
    options = {"max_new_tokens": 30, "logprobs": VOCAB, "logit_bias": dict.fromkeys(range(5), 9)}
    plain = Engine(folder, drafter=None, max_num_seqs=1, platform=one_bucket("cpu"))
    engine = Engine(folder, tree="dynamic:7", max_num_seqs=2, platform=one_bucket("cpu"))
    for ours, theirs in zip(
        *(e.generate(prompts, **options) for e in (engine, plain)), strict=True
    ):
        assert ours.stats.accepted
        assert bool(ours.logprobs == theirs.logprobs)
