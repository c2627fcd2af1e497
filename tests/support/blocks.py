"""Random block drafters in z-lab's layout, with the equations that they stand for."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file
from scipy.special import expit, softmax

from tests.support.checkpoints import CONFIG, as_weights, layer_shapes
from tests.support.equations import Equations, TargetEquations

LAYER = CONFIG | {"model_type": "qwen3", "intermediate_size": 80, "num_key_value_heads": 3}
LAYER |= {"head_dim": 16, "rope_theta": 300.0}
CONVOLVED = {"conv_kernel_size": 3, "conv_group_size": 8}
LATTICE = {
    "candidate_topk": 4,
    "hidden_size": 24,
    "num_layers": 1,
    "num_heads": 2,
    "mlp_ratio": 1.5,
    "factor_dim": 10,
    "logit_scale": 3.0,
    "vector_eps": 1e-4,
}
HEADS = {
    "dflash": {},
    "dflash2": CONVOLVED | {"selector_rank": 10, "selector_top_k": 4},
    "lilicorr": {f"lilicorr_{key}": value for key, value in LATTICE.items()},
    "dspark": {"markov_rank": 10, "markov_head_type": "rnn", "enable_confidence_head": True},
}
ARCHITECTURES = {"dflash": "DFlash", "dflash2": "DFlash2", "lilicorr": "LiLiCorr"}


def _biased(**linears):
    weights = {f"{name}.weight": shape for name, shape in linears.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in linears.items()}


def _lattice_shapes(width, size):
    own, inner, factors, count, heads = 24, 36, 10, 4, 2
    layer = {
        "attn.in_proj_weight": (3 * own, own),
        "attn.in_proj_bias": (3 * own,),
        **_biased(**{"attn.out_proj": (own, own), "mlp.up_proj": (inner, own)}),
        **_biased(**{"mlp.down_proj": (own, inner)}),
        **{f"{name}_norm.weight": (own,) for name in ("attn", "mlp")},
    }
    return {
        **{f"layers.0.{name}": shape for name, shape in layer.items()},
        **_biased(**{f"{n}_proj": (own, width) for n in ("token", "pass_hidden", "context")}),
        **_biased(**{f"{name}_head": (factors, own) for name in ("out", "in", "anchor_out")}),
        **_biased(**{"feature_mlp.up_proj": (own, 5), "feature_mlp.down_proj": (own, own)}),
        **_biased(feature_norm=(5,), factor_input_proj=(own, 3 * own)),
        **{f"{name}_norm.weight": (own,) for name in ("output", "anchor")},
        "slot_embedding": (1, 1, size - 1, 1, own),
        "rank_embedding": (1, 1, 1, count, own),
        "relative_slot_bias": (heads, 2 * size - 1),
        "same_slot_bias": (heads,),
    }


def _shapes(kind, config):
    width, vocab, rank = config["hidden_size"], config["vocab_size"], 10
    shapes = {"fc.weight": (width, len(config["target_layer_ids"]) * CONFIG["hidden_size"])}
    shapes |= {"hidden_norm.weight": (width,), "norm.weight": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= dict(layer_shapes("Qwen3", config, layer))
        if config.get("attention_sink_bias"):
            shapes[f"layers.{layer}.self_attn.attention_sink_bias"] = (6,)
        for part in ("attention", "mlp") if config.get("conv_kernel_size") else ():
            shapes[f"layers.{layer}.{part}_conv.base_kernel"] = 2, 3, width
            shapes[f"layers.{layer}.{part}_conv.kernel_projection.weight"] = 6 * width // 8, width
    if kind == "dflash2":
        shapes["candidate_selector.hidden_projection.weight"] = rank, width
        for side in ("predecessor", "successor"):
            shapes[f"candidate_selector.{side}_codebook"] = vocab, rank
    if kind == "lilicorr":
        lattice = _lattice_shapes(width, config["block_size"])
        shapes |= {f"lilicorr.{name}": shape for name, shape in lattice.items()}
    if kind == "dspark":
        shapes |= {f"markov_head.markov_w{n}.weight": (vocab, rank) for n in "12"}
        shapes |= _biased(**{"markov_head.joint_proj": (3 * rank, 2 * rank + width)})
        shapes |= _biased(**{"confidence_head.proj": (1, width + rank)})
    return shapes


class RandomBlock:
    """`own` goes into `dflash_config`, and `layer` to the top level."""

    def __init__(self, target, kind="dflash", tables=(), layer=(), **own):
        stated = json.loads((target / "config.json").read_text())
        stated = stated.get("text_config", stated)
        self.target, self.kind = target, kind
        self.own = {"target_layer_ids": [-1, 0], "mask_token_id": 3} | HEADS[kind] | own
        self.layer = LAYER | {"block_size": 4, "vocab_size": stated["vocab_size"]} | dict(layer)
        shapes = _shapes(kind, self.layer | self.own)
        table = self.layer["vocab_size"], self.layer["hidden_size"]
        shapes |= {f"{name}.weight": table for name in tables}
        random = np.random.default_rng(1)
        self.tensors = {
            name: as_weights(name, random.normal(size=shape)).astype(np.float32)
            for name, shape in shapes.items()
        }

    def equations(self, **meant):
        config = self.layer | self.own | {"anchor_first": self.kind == "dspark"} | meant
        return BlockEquations(config, self.tensors, TargetEquations(self.target))

    def save(self, folder, rename=lambda name: name, **stated):
        folder.mkdir(exist_ok=True)
        named = [f"{ARCHITECTURES.get(self.kind, 'DSpark')}DraftModel"]
        config = self.layer | {"architectures": named, "dflash_config": self.own} | stated
        (folder / "config.json").write_text(json.dumps(config))
        save_file({rename(n): t for n, t in self.tensors.items()}, folder / "model.safetensors")
        return folder


class BlockEquations(Equations):
    """All but LiLiCorr's head. `causal` and `windows` are by layer."""

    def __init__(self, config, tensors, target):
        super().__init__(config, tensors)
        self.target = target
        self._states = functools.cache(self._compute_states)  # every node of a tree asks for them

    def attend(self, layer, context, x):
        name, size = f"layers.{layer}.self_attn", self.config["head_dim"]
        rows = np.vstack([context, x])
        q, k, v = (
            self.linear(f"{name}.{n}_proj", rows).reshape(len(rows), -1, size) for n in "qkv"
        )
        q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        if layer not in self.get("no_rope_layers", ()):
            q, k = self.rope(q), self.rope(k)
        k, v = (each.repeat(q.shape[1] // k.shape[1], axis=1) for each in (k, v))
        scores = np.einsum("thd,shd->hts", q[len(context) :], k.conj()).real / np.sqrt(size)
        behind = np.arange(len(context), len(rows))[:, None] - np.arange(len(rows))
        visible = abs(behind) < self.get("windows", [np.inf] * 2)[layer]
        visible &= (behind >= 0) | (not self.get("causal_layers", [False] * 2)[layer])
        sinks = self.tensors.get(f"{name}.attention_sink_bias", np.full(len(scores), -np.inf))
        scores = np.dstack([np.where(visible, scores, -np.inf), np.tile(sinks, (len(x), 1)).T])
        mixed = np.einsum("hts,shd->thd", softmax(scores, -1)[..., :-1], v)
        scale = self.get("attention_value_scale", 1)
        return self.linear(f"{name}.o_proj", scale * mixed.reshape(len(x), -1))

    def convolved(self, name, sublayer, u):
        if (base := self.tensors.get(f"{name}.base_kernel")) is None:
            return sublayer(u)
        changes = self.linear(f"{name}.kernel_projection", u).reshape(len(u), *base.shape[:2], -1)
        kernels = base + changes.repeat(self.config["conv_group_size"], axis=-1)

        def convolve(side, w):
            lags = [range(min(j + 1, base.shape[1])) for j in range(len(w))]
            return np.array(
                [sum(kernels[j, side, t] * w[j - t] for t in lags[j]) for j in range(len(w))]
            )

        return convolve(1, sublayer(convolve(0, u)))

    def states(self, text):
        return self._states(tuple(text))

    def _compute_states(self, text):
        final, streams = self.target.states(text[:-1]) if len(text) > 1 else (None, None)
        context = np.zeros((0, self.config["hidden_size"]))
        if streams:
            streams[-1] = final if self.get("normed_tap", True) else streams[-1]
            taps = np.hstack([streams[1 + layer] for layer in self.config["target_layer_ids"]])
            context = self.norm("hidden_norm", self.linear("fc", taps))
        table = self.tensors.get("embed_tokens.weight", self.target.embedding)
        mask = self.get("mask_row", table[self.config["mask_token_id"]])
        x = np.vstack([table[text[-1]], *[mask] * (self.config["block_size"] - 1)])
        x = x * self.get("input_embedding_scale", 1)
        for n in range(self.config["num_hidden_layers"]):
            u = self.norm(f"layers.{n}.input_layernorm", x)
            x += self.convolved(
                f"layers.{n}.attention_conv", lambda w, n=n: self.attend(n, context, w), u
            )
            u = self.norm(f"layers.{n}.post_attention_layernorm", x)
            x += self.convolved(f"layers.{n}.mlp_conv", lambda w, n=n: self.mlp(n, w), u)
        return self.norm("norm", x)[not self.config["anchor_first"] :]

    def logits(self, text, drafts):
        """Of the token after the text and these drafts."""
        ys, previous = self.states(text), [text[-1], *drafts]
        y, head = ys[len(drafts)], self.tensors.get("lm_head.weight", self.target.head)
        z = self.get("output_multiplier", 1) * head @ y
        if cap := self.get("final_logit_softcapping"):
            z = cap * np.tanh(z / cap)
        if count := self.get("selector_top_k"):
            name = "candidate_selector"
            asked = self.tensors[f"{name}.predecessor_codebook"][previous[-1]]
            asked = asked * self.linear(f"{name}.hidden_projection", y)
            pairs = self.tensors[f"{name}.successor_codebook"] @ asked
            return np.where(z >= np.sort(z)[-count], z + pairs, -np.inf)
        if rank := self.get("markov_rank"):
            memory, codes = np.zeros(rank), self.tensors["markov_head.markov_w1.weight"]
            for token, y in zip(previous, ys, strict=False):
                joined = np.hstack([memory, codes[token], y])
                g, c, o = np.split(self.linear("markov_head.joint_proj", joined), 3)
                memory = expit(g) * memory + (1 - expit(g)) * np.tanh(c)
            return z + self.linear("markov_head.markov_w2", np.tanh(o))
        return z

    def confidence(self, text, drafts):
        """In the draft after these."""
        code = self.tensors["markov_head.markov_w1.weight"][[*text, *drafts][-1]]
        joined = np.hstack([self.states(text)[len(drafts)], code])
        return expit(self.linear("confidence_head.proj", joined))[0]
