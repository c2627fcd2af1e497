"""Random MiMo and GLM-4.5 checkpoints with their MTP modules, in the published layouts."""

import functools
import json

import numpy as np
from safetensors.numpy import load_file

from tests.support.checkpoints import (
    CONFIG,
    VOCAB,
    as_weights,
    edit_json,
    edit_tensors,
    layer_shapes,
    prefixed,
    write_checkpoint,
)

WIDTH = CONFIG["hidden_size"]
GLM = {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
# The module's prefix; then its token norm, state norm, last norm and projection.
NAMES = {
    "MiMo": (
        "model.mtp_layers.0.",
        "token_layernorm",
        "hidden_layernorm",
        "final_layernorm",
        "input_proj",
    ),
    "Glm4Moe": ("model.layers.2.", "enorm", "hnorm", "shared_head.norm", "eh_proj"),
}
QWEN_NAMES = "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"


def block_shapes(family, sparse):
    if family == "MiMo":
        return {name[9:]: shape for name, shape in layer_shapes("Qwen2", CONFIG, 0)}
    shapes = {name[9:]: shape for name, shape in layer_shapes("Qwen3", CONFIG | GLM, 0)}
    del shapes["self_attn.o_proj.bias"]
    if not sparse:
        return shapes
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("mlp.")}
    for owner, inner in {"shared_experts": 40, **{f"experts.{n}": 20 for n in range(9)}}.items():
        sizes = {"gate": (inner, WIDTH), "up": (inner, WIDTH), "down": (WIDTH, inner)}
        shapes |= {f"mlp.{owner}.{part}_proj.weight": shape for part, shape in sizes.items()}
    return shapes | {"mlp.gate.weight": (9, WIDTH), "mlp.gate.e_score_correction_bias": (9,)}


def write_mtp_model(folder, family, modules=1, **changes):
    (prefix, *norms, projection), random = NAMES[family], np.random.default_rng(0)
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(2)
        for name, shape in block_shapes(family, sparse=layer > 0).items()
    }
    own = block_shapes(family, sparse=True) | {f"{norm}.weight": (WIDTH,) for norm in norms}
    own[f"{projection}.weight"] = WIDTH, 2 * WIDTH
    if family == "Glm4Moe":  # copies that go unused
        own |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), (VOCAB, WIDTH))
    for module in range(modules):
        shapes |= prefixed(f"{prefix[:-2]}{int(prefix[-2]) + module}.", own)

    def fill(tensors):
        for name in [name for name in tensors if ".layers." in name]:
            del tensors[name]
        for name, shape in shapes.items():
            tensors[name] = as_weights(name, random.normal(size=shape)).astype(np.float32)

    edit_tensors(write_checkpoint(folder, family), fill)
    settings = (GLM if family == "Glm4Moe" else {}) | changes
    edit_json(folder / "config.json", num_nextn_predict_layers=modules or 1, **settings)
    return folder


class Theirs:
    """transformers has no MiMo, but Qwen2 computes the same. Recursion is added here."""

    def __init__(self, folder, family):
        import torch
        import transformers
        from transformers.modeling_layers import MtpLayer

        self.mimo, tensors = family == "MiMo", load_file(folder / "model.safetensors")
        self.qwen = family.startswith("Qwen3_5")
        kind = getattr(transformers, f"{'Qwen2' if self.mimo else family}ForCausalLM")
        settings = json.loads((folder / "config.json").read_text())
        settings = settings.get("text_config", settings)
        del settings["model_type"]
        config = kind.config_class(**settings, mtp_hidden_states_first=self.mimo)
        self.model = kind.from_pretrained(folder, config=config).requires_grad_(False)
        trunk = self.model.model
        self.module = MtpLayer(self.model.config, type(trunk.layers[1]), type(trunk.norm), 1)

        prefix, *parts = NAMES.get("Glm4Moe" if "Deepseek" in family else family, QWEN_NAMES)
        renamed = dict(zip(parts, ("enorm", "hnorm", "post_norm", "eh_proj"), strict=True))
        own = {n.removeprefix(prefix): torch.tensor(t) for n, t in tensors.items() if prefix in n}
        own = {name.removeprefix("layers.0."): tensor for name, tensor in own.items()}
        state = {f"{theirs}.weight": own[f"{ours}.weight"] for ours, theirs in renamed.items()}
        state |= {f"mtp_block.{name}": tensor for name, tensor in own.items()}
        if "mlp.gate.weight" in own:  # transformers stacks the experts

            def stack(part):
                experts = range(len(own["mlp.gate.weight"]))
                return torch.stack([own[f"mlp.experts.{n}.{part}_proj.weight"] for n in experts])

            state["mtp_block.mlp.experts.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], 1)
            state["mtp_block.mlp.experts.down_proj"] = stack("down")
        assert not self.module.load_state_dict(state, strict=False).missing_keys
        self.module.requires_grad_(False)
        self.read = functools.cache(self._read)

    def _read(self, tokens):
        """The target's last states, before and after its norm."""
        import torch

        trunk, unnormed = self.model.model, []
        with trunk.norm.register_forward_pre_hook(lambda _, x: unnormed.append(x[0])):
            normed = trunk(torch.tensor([tokens])).last_hidden_state
        return unnormed[0], normed

    def target_logits(self, text):
        import torch

        return self.model(torch.tensor([text])).logits[0].numpy()

    def draft_logits(self, text, drafts, normed=None, norm_output=True, blank=True):
        import torch

        trunk, unnormed = self.model.model, []
        hook = self.module.post_norm.register_forward_pre_hook(lambda _, x: unnormed.append(x[0]))
        before, after = self.read(tuple(text[:-1]))
        states = after if (not self.mimo if normed is None else normed) else before
        for depth in range(len(drafts) + 1):
            embedded = trunk.embed_tokens(torch.tensor([[*text[1:], *drafts[:depth]]]))
            embedded[:, 0] *= not blank
            positions = torch.arange(size := embedded.shape[1])[None]
            mask = torch.full((1, 1, size, size), -torch.inf).triu(1)
            angles = trunk.rotary_emb(
                embedded, positions.expand(3, 1, -1) if self.qwen else positions
            )
            final = self.module(embedded, states, angles, mask, positions, None)
            states = torch.cat([states, (final if norm_output else unnormed[-1])[:, -1:]], dim=1)
        hook.remove()
        return self.model.lm_head(final)[0, -1].numpy()
