"""MTP modules and their targets, against transformers' layers run on whole texts."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import Draft, Engine, Request, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import TreeShape
from specjax.drafters.registry import make_drafter
from specjax.jobs.compile import compilers
from specjax.models.precision import Precision
from specjax.testing import check_drafter
from specjax.testing.spy import WatchedEngine
from tests.support.checkpoints import VOCAB, edit_tensors
from tests.support.eagles import TREE, by_path, draft_once
from tests.support.equations import check_probabilities
from tests.support.mtps import NAMES, write_mtp_model
from tests.support.passes import PLATFORMS, Model, one_bucket, random_text

TEXT = random_text(37)


class Theirs:
    """transformers has no MiMo, but Qwen2 computes the same. Recursion is added here."""

    def __init__(self, folder, family):
        import torch
        import transformers
        from transformers.modeling_layers import MtpLayer

        self.mimo, tensors = family == "MiMo", load_file(folder / "model.safetensors")
        kind = transformers.Qwen2ForCausalLM if self.mimo else transformers.Glm4MoeForCausalLM
        settings = json.loads((folder / "config.json").read_text())
        del settings["model_type"]
        config = kind.config_class(**settings, mtp_hidden_states_first=self.mimo)
        self.model = kind.from_pretrained(folder, config=config).requires_grad_(False)
        trunk = self.model.model
        self.module = MtpLayer(self.model.config, type(trunk.layers[1]), type(trunk.norm), 1)

        prefix, *parts = NAMES[family]
        renamed = dict(zip(parts, ("enorm", "hnorm", "post_norm", "eh_proj"), strict=True))
        own = {n.removeprefix(prefix): torch.tensor(t) for n, t in tensors.items() if prefix in n}
        state = {f"{theirs}.weight": own[f"{ours}.weight"] for ours, theirs in renamed.items()}
        state |= {f"mtp_block.{name}": tensor for name, tensor in own.items()}
        if not self.mimo:  # transformers stacks the experts

            def stack(part):
                return torch.stack([own[f"mlp.experts.{n}.{part}_proj.weight"] for n in range(9)])

            state["mtp_block.mlp.experts.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], 1)
            state["mtp_block.mlp.experts.down_proj"] = stack("down")
        assert not self.module.load_state_dict(state, strict=False).missing_keys
        self.module.requires_grad_(False)

    def target_logits(self, text):
        import torch

        return self.model(torch.tensor([text])).logits[0].numpy()

    def draft_logits(self, text, drafts, normed=None, norm_output=True, blank=True):
        import torch

        trunk, unnormed = self.model.model, []
        norms = trunk.norm, self.module.post_norm
        hooks = [n.register_forward_pre_hook(lambda _, x: unnormed.append(x[0])) for n in norms]
        states = trunk(torch.tensor([text[:-1]])).last_hidden_state
        states = states if (not self.mimo if normed is None else normed) else unnormed[0]
        for depth in range(len(drafts) + 1):
            embedded = trunk.embed_tokens(torch.tensor([[*text[1:], *drafts[:depth]]]))
            embedded[:, 0] *= not blank
            positions = torch.arange(size := embedded.shape[1])[None]
            mask = torch.full((1, 1, size, size), -torch.inf).triu(1)
            angles = trunk.rotary_emb(embedded, positions)
            final = self.module(embedded, states, angles, mask, positions, None)
            states = torch.cat([states, (final if norm_output else unnormed[-1])[:, -1:]], dim=1)
        for hook in hooks:
            hook.remove()
        return self.model.lm_head(final)[0, -1].numpy()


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
    """Whatever was rejected before, in a batch and after a pause."""
    theirs, platform = Theirs(write_mtp_model(tmp_path, family), family), one_bucket("cpu")
    target = Checkpoint(tmp_path)
    drafter = make_drafter("auto", target, platform, Precision())
    engine = WatchedEngine(target, drafter, TREE, platform, max_num_seqs=2)
    options = {"temperature": 1, "max_new_tokens": 30, "logit_bias": dict.fromkeys(range(3), 7)}
    requests = [Request(random_text(n), seed=n, ignore_eos=True, **options) for n in (2, 70)]
    results, sightings = engine.run(requests, drafting=[True, True, True, False, False])
    for seen in sightings:
        for path, found in by_path(seen.tokens, seen.parents.tolist(), seen.probabilities).items():
            check_probabilities(
                found, theirs.draft_logits(seen.text, path) + 7 * (np.arange(VOCAB) < 3)
            )
    assert 5 < sum(result.stats.accepted for result in results) < 50


@pytest.mark.torch
def test_each_disputed_choice_can_be_switched(tmp_path):
    theirs = Theirs(write_mtp_model(tmp_path, "MiMo"), "MiMo")
    drafter = Draft("mtp", reads_normed_state=True, norm_output=False, blank_first_token=False)
    for path, found in draft_once(tmp_path, drafter, TEXT, shape=TreeShape.chain(2)).items():
        check_probabilities(found, theirs.draft_logits(TEXT, path, True, False, False))


@pytest.mark.long
def test_it_keeps_the_contract(tmp_path):
    check_drafter("mtp", write_mtp_model(tmp_path, "Glm4Moe"), shapes=[TREE], dtype="bfloat16")


@pytest.mark.long
def test_grouped_experts_give_the_same_bits_under_any_draft(tmp_path):
    model, options = write_mtp_model(tmp_path, "Glm4Moe"), {"max_new_tokens": 30, "logprobs": 3}
    alone = Engine(model, drafter=None).generate(TEXT, **options)
    engine = Engine(model, tree="dynamic:6:2", platform=one_bucket("cpu"), max_num_seqs=3)
    assert engine.generate([[1, 2], TEXT], **options)[1].logprobs == alone.logprobs


@pytest.mark.long
def test_it_is_lowered_from_the_config_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(compilers, "targets", lambda *_: [])
    (write_mtp_model(tmp_path, "Glm4Moe") / "model.safetensors").unlink()
    options = {"tensor_parallel": 2, "max_model_len": 99, "max_num_seqs": 1, "tree": "dynamic:3"}
    report = specjax.compile(tmp_path, platform="tpu-v5e", **options)
    assert "drafter 'mtp'" in report.title
    assert len(report.programs) == 3


@pytest.mark.parametrize("family", NAMES)
def test_it_is_the_default_where_its_tensors_are(tmp_path, tiny, no_compilation, family):
    whole = write_mtp_model(tmp_path / "whole", family)
    stripped = write_mtp_model(tmp_path / "stripped", family, module=False)
    assert [Engine(model).drafter for model in (whole, stripped)] == ["mtp", "recycle"]
    assert Engine(whole, drafter=stripped).drafter == "draft model"
    assert Engine(stripped, drafter=whole).drafter == "draft model"
    for model in (stripped, tiny):
        with pytest.raises(SpecjaxError, match="no multi-token-prediction module"):
            Engine(model, drafter="mtp")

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
