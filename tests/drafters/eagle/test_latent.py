"""EAGLE-3 with latent attention, in TorchSpec's layout, against transformers' attention."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import Draft
from tests.support.checkpoints import CONFIG, as_weights, edit_json, mlp_shapes
from tests.support.eagles import draft_once
from tests.support.equations import check_probabilities
from tests.support.families import LATENT, YARN, write_by_transformers
from tests.support.passes import PLATFORMS, random_text

TEXT = random_text(37)
WIDTH = CONFIG["hidden_size"]
SETTINGS = {k: v for k, v in (CONFIG | LATENT).items() if v is not None} | {
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
SHAPES = {
    "fc.weight": (WIDTH, 3 * WIDTH),
    "norm.weight": (WIDTH,),
    "midlayer.input_layernorm.weight": (WIDTH,),
    "midlayer.hidden_norm.weight": (WIDTH,),
    "midlayer.post_attention_layernorm.weight": (WIDTH,),
    "midlayer.self_attn.q_a_proj.weight": (24, 2 * WIDTH),
    "midlayer.self_attn.q_a_layernorm.weight": (24,),
    "midlayer.self_attn.q_b_proj.weight": (6 * 18, 24),
    "midlayer.self_attn.kv_a_proj_with_mqa.weight": (40, 2 * WIDTH),
    "midlayer.self_attn.kv_a_layernorm.weight": (32,),
    "midlayer.self_attn.kv_b_proj.weight": (6 * 24, 32),
    "midlayer.self_attn.o_proj.weight": (WIDTH, 6 * 14),
    **mlp_shapes("midlayer.mlp.", CONFIG["intermediate_size"]),
}


def write_drafter(folder):
    folder.mkdir()
    random = np.random.default_rng(0)
    tensors = {n: np.float32(as_weights(n, random.normal(size=s))) for n, s in SHAPES.items()}
    save_file(tensors, folder / "model.safetensors")
    names = {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "deepseek_v3"}
    edit_json(folder / "config.json", **names, **SETTINGS)
    return folder


def their_logits(target, folder, drafts):
    import torch
    from torch.nn.functional import rms_norm, silu
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    tensors = load_file(folder / "model.safetensors")
    weights = {n.removeprefix("midlayer.")[:-7]: torch.tensor(t) for n, t in tensors.items()}
    config = deepseek.DeepseekV3Config(**SETTINGS, attn_implementation="eager")
    attention = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False)
    for name, module in attention.named_children():
        module.weight.data = weights[f"self_attn.{name}"]

    def norm(x, name):
        return rms_norm(x, (WIDTH,), weights[name], 1e-6)

    taps = target(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states[:3]
    features = torch.cat(taps, dim=-1) @ weights["fc"].T
    for depth in range(len(drafts) + 1):
        embedded = target.model.embed_tokens(torch.tensor([[*TEXT[1:], *drafts[:depth]]]))
        both = torch.cat([norm(embedded, "input_layernorm"), norm(features, "hidden_norm")], -1)
        size = both.shape[1]
        angles = deepseek.DeepseekV3RotaryEmbedding(config)(both, torch.arange(size)[None])
        x = features + attention(both, angles, torch.full((size, size), -torch.inf).triu(1))[0]
        normed = norm(x, "post_attention_layernorm")
        hidden = silu(normed @ weights["mlp.gate_proj"].T) * (normed @ weights["mlp.up_proj"].T)
        x = x + hidden @ weights["mlp.down_proj"].T
        features = torch.cat([features, x[:, -1:]], dim=1)
    return target.lm_head(norm(x, "norm"))[0, -1].numpy()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("family", "platform"), list(zip(["deepseek-v3", "gpt-oss"], PLATFORMS, strict=True))
)
def test_each_node_has_transformers_probabilities(tmp_path, family, platform):
    layers = {"num_hidden_layers": 3}
    target = write_by_transformers(tmp_path / "target", family, **layers)
    folder = write_drafter(tmp_path / "drafter")
    found = draft_once(tmp_path / "target", Draft(folder, taps=[0, 1, 2]), TEXT, platform)
    for drafts, probabilities in found.items():
        check_probabilities(probabilities, their_logits(target, folder, drafts))
