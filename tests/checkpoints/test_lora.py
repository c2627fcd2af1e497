import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from specjax import Draft, Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from tests.support.checkpoints import VOCAB, write_adapter, write_checkpoint
from tests.support.passes import Model, random_text
from tests.support.qwen3_5 import write_qwen3_5

TEXT = random_text(40)
TABLES = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
ADAPTERS = {
    "all linear": ({"family": "Qwen2"}, {"target_modules": "all-linear"}),
    "embedding and head": ({}, {"target_modules": ["q_proj", *TABLES]}),
    "tied, embedding alone": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, head alone": (TIED, {"target_modules": ["lm_head"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "rank-stabilised, with patterns": (
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.*q_proj": 3}},
    ),
    "dora": ({}, {"use_dora": True, "target_modules": ["o_proj", "embed_tokens"]}),
    "biases": ({"attention_bias": True}, {"bias": "all"}),
    "whole modules": ({}, {"modules_to_save": ["lm_head", "norm"]}),
    "new tokens": (TIED, {"modules_to_save": TABLES}),
}


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_match_peft(tmp_path, name):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    (family, settings), adapter = ADAPTERS[name], tmp_path / "adapter"
    folder = write_checkpoint(tmp_path / "model", **family)
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    if name == "new tokens":
        model.resize_token_embeddings(VOCAB + 5)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * torch.randn_like(weight) / 20
        model.save_pretrained(adapter)
        # PEFT merges the changes to both tied tables into one, which is not the model it trained.
        oracle = model if "tied" in name else model.merge_and_unload()
        expected = oracle(torch.tensor([TEXT])).logits[0].numpy()
    found = Model(folder, lora=adapter).logits(TEXT)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert np.abs(found[:, :VOCAB] - Model(folder).logits(TEXT)).max() > 0.1


def test_target_and_drafter_each_take_their_own(tiny, plain, tmp_path):
    adapter, options = write_adapter(tmp_path), {"max_new_tokens": 20, "ignore_eos": True}
    adapted, base = (
        Engine(tiny, lora=adapter, drafter=draft, num_speculative_tokens=3).generate(
            TEXT, **options
        )
        for draft in (Draft(tiny, lora=adapter), tiny)
    )
    assert adapted.token_ids == base.token_ids != plain.generate(TEXT, **options).token_ids
    assert adapted.stats.tokens_per_round == 4 > base.stats.tokens_per_round


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"module": "model.layers.7.mlp.up_proj"}, "has no 'model.layers.7"),
        ({"inputs": 73, "base_model_name_or_path": "a/b"}, "trained on, 'a/b'"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, no_compilation, changes, reason):
    with pytest.raises(SpecjaxError, match=reason):
        Engine(tiny, lora=write_adapter(tmp_path, **changes))


def test_a_model_is_no_adapter(tiny):
    with pytest.raises(SpecjaxError, match="Give a PEFT adapter"):
        Engine(tiny, lora=tiny)


@pytest.mark.parametrize("trunk", ["model", "model.language_model"])
def test_an_adapter_of_a_text_model_or_of_the_larger_one_around_it(tmp_path, trunk):
    model, module = Checkpoint(write_qwen3_5(tmp_path / "model")), "layers.0.mlp.up_proj"
    parts = {"lora_A": np.ones((1, 72), np.float32), "lora_B": np.ones((100, 1), np.float32)}
    tensors = {f"base_model.model.{trunk}.{module}.{n}.weight": t for n, t in parts.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"alpha_pattern": {f"{trunk}.{module}": 3}})
    )
    before, after = (
        each.tensors[f"model.{module}.weight"].read()
        for each in (model, model.with_adapter(tmp_path))
    )
    np.testing.assert_allclose(after, before + 3)
