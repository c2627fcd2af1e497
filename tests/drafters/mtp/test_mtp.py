"""MTP modules and their targets, against transformers' layers run on whole texts."""

from functools import partial

import numpy as np
import pytest

from specjax import Draft, Engine, SpecjaxError
from specjax.drafters import TreeShape
from tests.support.checkpoints import as_weights, edit_json, edit_tensors
from tests.support.eagles import TREE, draft_once
from tests.support.equations import check_probabilities
from tests.support.families import mtp_shapes, write_by_transformers
from tests.support.mtps import NAMES, Theirs, write_mtp_model
from tests.support.passes import PLATFORMS, Model, random_text
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.watching import check_every_round, watch

TEXT = random_text(37)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("family", "changes"),
    [("MiMo", {}), ("Glm4Moe", {}), ("Glm4Moe", {"norm_topk_prob": False, "topk_group": 3})],
)
def test_the_targets_logits(tmp_path, family, changes):
    expected = Theirs(write_mtp_model(tmp_path, family, **changes), family).target_logits(TEXT)
    for platform in PLATFORMS:
        np.testing.assert_allclose(Model(tmp_path, platform).logits(TEXT), expected, atol=2e-4)


@pytest.mark.torch
@pytest.mark.parametrize("family", NAMES)
def test_every_round_drafts_as_transformers_does(tmp_path, family):
    theirs = Theirs(write_mtp_model(tmp_path, family), family)
    check_every_round(watch(tmp_path, TREE), theirs.draft_logits)


@pytest.mark.torch
@pytest.mark.parametrize("sparse", [False, True])
def test_qwen3_5(tmp_path, sparse):
    theirs = Theirs(write_qwen3_5(tmp_path, sparse), "Qwen3_5Moe" if sparse else "Qwen3_5")
    for platform in PLATFORMS:
        found = Model(tmp_path, platform).logits(TEXT, chunk=16)
        np.testing.assert_allclose(found, theirs.target_logits(TEXT), atol=2e-4)
    check_every_round(watch(tmp_path, TREE), partial(theirs.draft_logits, blank=False))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "family"), [("deepseek-v3", "DeepseekV3"), ("qwen3-next", "Qwen3Next")]
)
def test_a_module_with_latent_attention_and_one_that_no_config_counts(tmp_path, name, family):
    write_by_transformers(tmp_path, name)

    def add_module(tensors):
        random = np.random.default_rng(0)
        for own, shape in mtp_shapes(name, {n: t.shape for n, t in tensors.items()}).items():
            tensors[own] = np.float32(as_weights(own, random.normal(size=shape)))

    edit_tensors(tmp_path, add_module)
    theirs = Theirs(tmp_path, family)
    blank = family == "DeepseekV3"
    check_every_round(watch(tmp_path, TREE), partial(theirs.draft_logits, blank=blank))


@pytest.mark.torch
def test_three_modules_draft_as_those_of_transformers_do(tmp_path):
    """A prompt that shares pages starts its deeper modules late, as a short one does."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    model = AutoModelForCausalLM.from_pretrained(write_mtp_model(tmp_path, "Glm4Moe", modules=3))
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{n}\..*" for n in (2, 3, 4)]
    modules = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def draft_logits(text, drafts):
        tokens, size = torch.tensor([[*text, *drafts]]), len(text) - 1
        states = model.model(tokens[:, :size]).last_hidden_state
        for index in range(len(drafts) + 1):
            following = tokens[:, 1 + index :][:, :size]
            states = modules.forward_layer(index, states, torch.arange(size)[None], None, following)
        return model.lm_head(states)[0, -1].numpy()

    shape = TreeShape.from_paths([(0,), (1,), (0, 0), (1, 0), (1, 1), (0, 0, 0), (1, 1, 0)])
    engine = watch(tmp_path, shape, Draft("mtp", blank_first_token=False))
    prompts = [[5], *(random_text(70)[:length] for length in (70, 67, 66, 35))]
    stats = check_every_round(engine, draft_logits, prompts, max_new_tokens=16)
    assert [each.shared_tokens for each in stats] == [0, 0, 64, 32, 32]


@pytest.mark.torch
def test_a_module_as_speculators_saves_it(tmp_path):
    import torch
    from speculators.models.mtp.core import MTPDraftModel
    from transformers import AutoConfig

    target = write_qwen3_5(tmp_path / "target")
    config = AutoConfig.from_pretrained(target).text_config
    theirs = MTPDraftModel.from_training_args(config, verifier_name_or_path=str(target))
    with torch.no_grad():
        theirs.mtp_layers[0].input_proj.weight.neg_()  # so that it is not the target's own
        theirs.save_pretrained(tmp_path / "saved")
        states = Theirs(target, "Qwen3_5").model.model(torch.tensor([TEXT])).last_hidden_state
        logits = theirs(torch.tensor([[*TEXT, 0, 0, 0]]), states)[0][0]
    check_probabilities(draft_once(target, tmp_path / "saved", TEXT)[()], logits[0, -1].numpy())
    assert Engine(tmp_path / "saved").drafter == "mtp"


@pytest.mark.torch
def test_each_disputed_choice_can_be_switched(tmp_path):
    theirs = Theirs(write_mtp_model(tmp_path, "MiMo"), "MiMo")
    drafter = Draft("mtp", reads_normed_state=True, norm_output=False, blank_first_token=False)
    for path, found in draft_once(tmp_path, drafter, TEXT, shape=TreeShape.chain(2)).items():
        check_probabilities(found, theirs.draft_logits(TEXT, path, True, False, False))


def test_several_modules_limit_the_depth(tmp_path, no_compilation):
    model = write_mtp_model(tmp_path, "MiMo", modules=3)
    with pytest.raises(SpecjaxError, match="at most 3 tokens ahead"):
        Engine(model, num_speculative_tokens=4)
    with pytest.raises(SpecjaxError, match=r"modules must be .* 1 to 3"):
        Engine(model, drafter=Draft("mtp", modules=4))
    Engine(model, drafter=Draft("mtp", modules=1), num_speculative_tokens=4)

    edit_json(write_mtp_model(tmp_path, "MiMo") / "config.json", num_nextn_predict_layers=3)
    Engine(model, num_speculative_tokens=4)  # only the first is there


@pytest.mark.parametrize("family", NAMES)
def test_it_is_the_default_where_its_tensors_are(tmp_path, tiny, no_compilation, family):
    whole = write_mtp_model(tmp_path / "whole", family)
    stripped = write_mtp_model(tmp_path / "stripped", family, modules=0)
    assert [Engine(model).drafter for model in (whole, stripped)] == ["mtp", "recycle"]
    assert Engine(whole, drafter=stripped).drafter == "draft model"
    assert Engine(stripped, drafter=whole).drafter == "draft model"
    for model in (stripped, tiny):
        with pytest.raises(SpecjaxError, match="no multi-token-prediction module"):
            Engine(model, drafter="mtp")

    assert Engine(stripped, drafter=Draft("mtp", original=whole)).drafter == "mtp"

    prefix, norm = NAMES[family][:2]
    edit_tensors(whole, lambda tensors: tensors.pop(f"{prefix}{norm}.weight"))
    with pytest.raises(SpecjaxError, match=f"lacks the tensors.*{norm}"):
        Engine(whole)
    assert Engine(whole, drafter=None).drafter == "none"


@pytest.mark.parametrize(
    "changes",
    [
        {"n_group": 2},
        {"topk_group": 4},
        {"num_experts_per_tok": 7},
        {"partial_rotary_factor": 0.25},
    ],
)
def test_a_bad_config_is_refused(tmp_path, changes):
    with pytest.raises(SpecjaxError, match=next(iter(changes))):
        Engine(write_mtp_model(tmp_path, "Glm4Moe", **changes))
