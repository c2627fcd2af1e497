import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.drafters import TreeShape
from tests.support.checkpoints import VOCAB, as_weights
from tests.support.eagles import LAYER, TOKENS, draft_once
from tests.support.equations import check_probabilities
from tests.support.passes import random_text

pytestmark = pytest.mark.torch
TEXT, STEPS = random_text(37), 4
HALF = {"rope_theta": 300.0, "partial_rotary_factor": 0.5}
FORMS = {
    "plain": ({}, {}),
    "norms around": (
        dict.fromkeys(("norm_before_residual", "norm_before_fc", "norm_output"), True),
        {},
    ),
    "qwen3": (
        {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [1, 3, 6, 7]},
        {"model_type": "qwen3", "num_hidden_layers": 2, "rope_theta": 300.0},
    ),
    # It copies both from its target, and obeys only the activation.
    "a rotary share and GELU": (
        {},
        {"rope_parameters": HALF | {"rope_type": "default"}, "hidden_act": "gelu_pytorch_tanh"},
    ),
}


@pytest.fixture(autouse=True)
def eager():
    import torch

    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


def check_against(theirs, target, folder):
    import torch
    from transformers import AutoModelForCausalLM

    found = draft_once(target, folder, TEXT, shape=TreeShape.chain(STEPS))
    tokens, steps = torch.tensor([[*TEXT, *max(found, key=len)]]), []
    streams = AutoModelForCausalLM.from_pretrained(target)(tokens, output_hidden_states=True)
    taps = theirs.config.eagle_aux_hidden_state_layer_ids or [2, 4, 5]
    states = torch.cat([streams.hidden_states[tap][:, :-1] for tap in taps], dim=-1)
    theirs.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits))
    theirs(states, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=STEPS)

    assert len(found) == len(steps) == STEPS
    for path, probabilities in found.items():
        logits = np.full(VOCAB, -np.inf)
        logits[np.arange(len(theirs.d2t)) + theirs.d2t.numpy()] = steps[len(path)][0, len(TEXT) - 2]
        check_probabilities(probabilities, logits)


def written_by_speculators(deep, folder, flags, layer):
    import torch
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    random = np.random.default_rng(0)
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=LAYER | layer | {"attn_implementation": "eager"},
        draft_vocab_size=len(TOKENS),
        speculators_config={
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy"}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": str(deep), "architectures": ["LlamaForCausalLM"]},
        },
        **flags,
    )
    theirs = Eagle3DraftModel(config)
    for name, parameter in theirs.named_parameters():
        parameter.copy_(torch.tensor(as_weights(name, random.normal(size=parameter.shape))))
    mask, offsets = np.isin(np.arange(VOCAB), TOKENS), TOKENS - np.arange(len(TOKENS))
    theirs.load_vocab_mappings(torch.tensor(mask), torch.tensor(offsets))
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("form", FORMS)
def test_a_drafter_that_speculators_wrote(form, deep, tmp_path):
    check_against(written_by_speculators(deep, tmp_path, *FORMS[form]), deep, tmp_path)


def test_rope_on_half_of_each_head(deep, tmp_path):
    """With a scaling and its own patch, speculators obeys the share as vLLM does."""
    from speculators.models.eagle3 import rotary_partial

    layer = {"rope_parameters": HALF | {"rope_type": "linear", "factor": 2.0}}
    theirs = written_by_speculators(deep, tmp_path, {}, layer)
    rotary_partial.install_partial_neox_rotary()
    try:
        check_against(theirs, deep, specjax.Draft(tmp_path, partial_rotary_factor=0.5))
    finally:
        rotary_partial.uninstall_partial_neox_rotary()


def test_speculators_reads_what_is_trained_here(deep, tmp_path):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    options = {"draft_vocab_size": 100, "draft_steps": 1}
    prompts = ["a", "b", "c"]
    specjax.train(deep, tmp_path, prompts=prompts, method_options=options, sequence_length=32)
    assert "embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    config = SpeculatorModelConfig.from_pretrained(tmp_path)
    config.transformer_layer_config._attn_implementation = "eager"
    check_against(SpeculatorModel.from_pretrained(tmp_path, config=config), deep, tmp_path)
