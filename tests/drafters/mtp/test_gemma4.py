"""Gemma 4 and its assistant, against transformers."""

import functools

import numpy as np
import pytest

from specjax import Draft, Engine, SpecjaxError
from tests.support.checkpoints import CONFIG, VOCAB, edit_json, edit_tensors
from tests.support.eagles import TREE, draft_once
from tests.support.equations import check_probabilities
from tests.support.gemma4 import SMALL, SPARSE, write_assistant, write_gemma4, write_pair
from tests.support.passes import PLATFORMS, Model, random_text
from tests.support.watching import check_every_round, watch

TEXT = random_text(37)
KINDS = pytest.mark.parametrize("kind", [SMALL, SPARSE], ids=["small", "sparse"])


def load(kind, folder, **options):
    import transformers

    model, report = getattr(transformers, kind).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model.requires_grad_(False)


class Theirs:
    def __init__(self, folder):
        from transformers import AutoConfig

        options = {"config": AutoConfig.from_pretrained(folder).text_config}
        options["key_mapping"] = {r"^model\.language_model\.": "model."}
        self.target = load("Gemma4ForCausalLM", folder, **options)
        self.assistant = load("Gemma4AssistantForCausalLM", f"{folder}-assistant")
        self.read = functools.cache(self._read)

    def _read(self, tokens):
        import torch

        tokens = torch.tensor([tokens])
        return self.target.model(tokens, return_shared_kv_states=True, use_cache=False)

    def draft_logits(self, text, drafts, offset=0):
        import torch

        trunk, position = self.target.model, torch.tensor([[len(text) - 2 + offset]])
        read = self.read(tuple(text[:-1]))
        lent, state = dict(read.shared_kv_states), read.last_hidden_state[:, -1:]
        lent["sliding_attention"] = tuple(x[:, :, -9:] for x in lent["sliding_attention"])
        for token in (text[-1], *drafts):
            joined = torch.cat([trunk.embed_tokens(torch.tensor([[token]])), state], dim=-1)
            output = self.assistant(
                inputs_embeds=joined, position_ids=position, shared_kv_states=lent
            )
            state, logits = output.last_hidden_state, output.logits[0, 0].numpy()
        if self.assistant.masked_embedding:  # it gives the other tokens a finite score
            logits[logits == logits.min()] = -np.inf
        return logits


@pytest.mark.torch
@KINDS
def test_the_targets_logits(tmp_path, kind):
    import torch

    model = Theirs(write_pair(tmp_path / "model", kind)).target
    model.save_pretrained(tmp_path / "saved")  # whose config lists its layers' sizes
    expected = model(torch.tensor([TEXT])).logits[0].numpy()
    for folder, platform in zip(("model", "saved"), PLATFORMS, strict=True):
        found = Model(tmp_path / folder, platform).logits(TEXT, chunk=16)
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.torch
def test_the_unified_architecture(tmp_path):
    import torch
    from transformers import Gemma4UnifiedForCausalLM, Gemma4UnifiedTextConfig

    torch.manual_seed(0)
    sizes = CONFIG | {"global_head_dim": 24, "sliding_window": 9, "initializer_range": 0.1}
    model = Gemma4UnifiedForCausalLM(Gemma4UnifiedTextConfig(**sizes)).requires_grad_(False)
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([TEXT])).logits[0].numpy()
    np.testing.assert_allclose(Model(tmp_path).logits(TEXT), expected, atol=2e-4)


@pytest.mark.torch
@KINDS
def test_every_round_drafts_as_transformers_does(tmp_path, kind):
    model = write_pair(tmp_path / "model", kind)
    check_every_round(watch(model, TREE), Theirs(model).draft_logits)


@pytest.mark.torch
def test_the_other_position_and_suppressed_tokens(tmp_path):
    theirs = Theirs(model := write_pair(tmp_path / "model"))
    edit_json(tmp_path / "model-assistant/generation_config.json", suppress_tokens=list(range(50)))
    banned = np.where(np.arange(VOCAB) < 50, -np.inf, 0)
    for path, found in draft_once(
        model, Draft("mtp", position_offset=1), TEXT, "reference"
    ).items():
        check_probabilities(found, theirs.draft_logits(TEXT, path, offset=1) + banned)


def test_the_assistant_beside_it_is_its_default(tmp_path, no_compilation):
    model = write_gemma4(tmp_path / "model")
    assert Engine(model).drafter == "recycle"
    assistant = write_assistant(tmp_path / "model-assistant")
    assert {Engine(model, drafter=name).drafter for name in ("auto", "mtp", assistant)} == {
        "assistant"
    }


def test_what_does_not_fit_is_refused(tmp_path, tiny, no_compilation):
    model, assistant = write_gemma4(tmp_path / "model"), write_assistant(tmp_path / "assistant")
    wider = write_gemma4(tmp_path / "wider", global_head_dim=32)
    for arguments, complaint in [
        ((assistant, "auto"), "that of an assistant"),
        ((tiny, assistant), "assistant of Gemma 4"),
        ((wider, assistant), "queries do not fit"),
        ((model, write_assistant(tmp_path / "other", backbone_hidden_size=8)), "width 8"),
        ((write_gemma4(tmp_path / "lending", num_kv_shared_layers=3), None), "layer of each kind"),
    ]:
        with pytest.raises(SpecjaxError, match=complaint):
            Engine(arguments[0], drafter=arguments[1])
    edit_tensors(assistant, lambda tensors: tensors["masked_embedding.token_ordering"].fill(0))
    with pytest.raises(SpecjaxError, match="each token once"):
        Engine(model, drafter=assistant)
