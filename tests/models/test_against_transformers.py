import numpy as np
import pytest

import specjax
from tests.support.checkpoints import LONGROPE, edit_json, edit_tensors, write_checkpoint
from tests.support.passes import PLATFORMS, Model, one_bucket, random_text

pytestmark = pytest.mark.torch
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-4.0-350m"

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SHORT = {"original_max_position_embeddings": 100}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True, "rope_theta": 500.0},
    "biased and sharded": {"attention_bias": True, "mlp_bias": True, "shards": 3},
    "stored as bfloat16": {"dtype": "bfloat16"},
    "stored as float16": {"dtype": "float16", "num_key_value_heads": 6},
    "linear, oldest spelling": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 90},
    "llama3, old spelling": {"rope_scaling": LLAMA3 | SHORT, "rope_theta": 5e3},
    "llama3, new spelling": {"rope_parameters": LLAMA3 | SHORT | {"rope_theta": 5e3}},
    "yarn": {"rope_scaling": YARN | SHORT},
    "yarn, tuned": {
        "rope_parameters": YARN
        | SHORT
        | {"rope_theta": 300.0, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
        | {"mscale": 1.0, "mscale_all_dim": 0.5}
    },
    "yarn, own gain": {"rope_scaling": YARN | SHORT | {"attention_factor": 1.3}},
    "longrope": {"rope_scaling": LONGROPE},
    "mistral": {"family": "Mistral", "sliding_window": 9},
    "mistral, no window": {"family": "Mistral", "sliding_window": None},
    "qwen2": {"family": "Qwen2", "sliding_window": 9, "use_sliding_window": False},
    "qwen2, sliding": {"family": "Qwen2", "max_window_layers": 1, **SLIDING},
    "qwen3": {"family": "Qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3, layer types": {
        "family": "Qwen3",
        "layer_types": ["sliding_attention", "full_attention"],
        **SLIDING,
    },
}


def theirs(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype="float32").requires_grad_(False)


def tensor(tokens):
    import torch

    return torch.tensor([tokens])


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_taps(name, tmp_path):
    folder = write_checkpoint(tmp_path, **MODELS[name])
    text = random_text(90)
    output = theirs(folder)(tensor(text), output_hidden_states=True)
    for platform in PLATFORMS:
        found = Model(folder, platform).read([text], chunk=40, taps=(0, 1))
        for ours, expected in zip(found, (output.logits, *output.hidden_states[:2]), strict=True):
            np.testing.assert_allclose(ours, expected.numpy(), atol=2e-4, err_msg=platform)


def test_minicpm_with_neutral_scalings_is_llama(tiny, tmp_path):
    neutral = {"scale_emb": 1, "scale_depth": 2**0.5, "dim_model_base": 72}
    folder = write_checkpoint(tmp_path, "MiniCPM", **neutral)
    text = random_text(40)
    expected = theirs(tiny)(tensor(text)).logits[0].numpy()
    np.testing.assert_allclose(Model(folder).logits(text), expected, atol=2e-4)


def test_experts_are_those_of_mixtral(tmp_path):
    experts = {"num_experts": 5, "num_local_experts": 5, "num_experts_per_tok": 2}
    neutral = {"scale_depth": 2**0.5, "dim_model_base": 72, "rope_theta": 1e4}
    ours = write_checkpoint(tmp_path / "ours", "MiniCPM", **experts, **neutral)
    mixtral = write_checkpoint(tmp_path, "Mixtral", **experts, **neutral)
    text = random_text(40)

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace(".mlp.", ".block_sparse_moe.")] = tensors.pop(name)

    edit_tensors(mixtral, rename)
    expected = theirs(mixtral)(tensor(text)).logits[0].numpy()
    np.testing.assert_allclose(Model(ours).logits(text), expected, atol=2e-4)


def test_a_checkpoint_as_transformers_saves_it(tmp_path):
    model = theirs(write_checkpoint(tmp_path / "in", **MODELS["qwen3"]))
    text = random_text(20)
    model.save_pretrained(tmp_path / "out", max_shard_size="100KB")
    expected = model(tensor(text)).logits[0].numpy()
    np.testing.assert_allclose(Model(tmp_path / "out").logits(text), expected, atol=2e-4)


def test_the_generation_config_is_followed(tmp_path):
    folder = write_checkpoint(tmp_path)
    prompt = [1, 2, 3]
    options = {"repetition_penalty": 1.5, "min_new_tokens": 9, "max_new_tokens": 60}
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, 256, 6)), **options)
    expected = theirs(folder).generate(tensor(prompt))[0, 3:].tolist()
    assert 9 < len(expected) < 60
    assert specjax.Engine(folder).generate(prompt).token_ids == expected


@pytest.mark.slow
@pytest.mark.parametrize("source", [SMOL, GRANITE, pytest.param(SMOL_3, marks=pytest.mark.soak)])
def test_greedy_text_of_a_real_model(source):
    from transformers import AutoTokenizer

    questions = ["Why is the sky blue?", "Repeat three times: « déjà vu 🙂 »", "Sort [3, 1] in C."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    options = {"dtype": "float32", "platform": one_bucket("cpu"), "max_num_seqs": 3}
    with specjax.Engine(source, tree="dynamic:4", **options) as engine:
        results = engine.generate(chats, max_new_tokens=32, temperature=0)
    assert sum(result.stats.accepted for result in results) > 0

    model = theirs(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    for chat, result in zip(chats, results, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        # One pass gives the greedy choice after each prefix of the answer.
        logits = model(tensor(prompt + result.token_ids[:-1])).logits[0, len(prompt) - 1 :]
        answer = logits.argmax(dim=-1).tolist()
        assert tokenizer.eos_token_id not in answer[:-1]
        assert len(answer) == 32 or answer[-1] == tokenizer.eos_token_id
        assert (result.prompt_token_ids, result.token_ids) == (prompt, answer)
        assert result.text == tokenizer.decode(answer, skip_special_tokens=True)
