"""The models' equations on a whole text: float64, no cache, and nothing of specjax."""

import functools
import json

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit, log_softmax, softmax


class Equations:
    def __init__(self, config, tensors):
        self.config, self.get = config, config.get
        self.tensors = {n.removeprefix("model."): np.float64(t) for n, t in tensors.items()}

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def norm(self, name, x):
        if f"{name}.weight" not in self.tensors:
            return x
        spread = np.sqrt((x**2).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"])
        return self.tensors[f"{name}.weight"] * x / spread

    def rope(self, heads):
        half = int(heads.shape[-1] * self.get("partial_rotary_factor", 1)) // 2
        heads, still = np.split(heads, [2 * half], axis=-1)
        speeds, gain = self.get("rope_theta", 1e4) ** -(np.arange(half) / half), 1
        if scaling := self.get("rope_scaling"):
            original = scaling["original_max_position_embeddings"]
            stretch = self.config["max_position_embeddings"] / original
            speeds = speeds / scaling["long_factor" if len(heads) > original else "short_factor"]
            gain = np.sqrt(1 + np.log(stretch) / np.log(original))
        if self.get("neighbours_turn_together"):
            pairs = heads[..., ::2] + 1j * heads[..., 1::2]
        else:
            pairs = heads[..., :half] + 1j * heads[..., half:]
        turned = gain * pairs * np.exp(1j * np.arange(len(heads))[:, None, None] * speeds)
        return np.concatenate([turned, still], axis=-1)

    def attention(self, layer, x):
        name, size, places = f"layers.{layer}.self_attn", self.config["head_dim"], np.arange(len(x))
        q, k, v = (self.linear(f"{name}.{n}_proj", x).reshape(len(x), -1, size) for n in "qkv")
        q, k = self.rope(self.norm(f"{name}.q_norm", q)), self.rope(self.norm(f"{name}.k_norm", k))
        if growth := self.get("llama_4_scaling"):
            periods = places // growth["original_max_position_embeddings"]
            q = q * (1 + growth["beta"] * np.log(1 + periods))[:, None, None]
        k, v = (each.repeat(q.shape[1] // k.shape[1], axis=1) for each in (k, v))
        scores = np.einsum("thd,shd->hts", q, k.conj()).real / np.sqrt(size)
        behind = places[:, None] - places
        visible = (behind >= 0) & (behind < self.get("sliding_window", np.inf))
        mixed = np.einsum("hts,shd->thd", softmax(np.where(visible, scores, -np.inf), -1), v)
        return self.linear(f"{name}.o_proj", mixed.reshape(len(x), -1))

    def gated(self, x, gate, up, down):
        gates = self.linear(gate, x)
        if self.get("hidden_act") == "fatrelu":
            return self.linear(
                down, gates * (gates > self.get("hidden_act_param", 0)) * self.linear(up, x)
            )
        return self.linear(down, gates * expit(gates) * self.linear(up, x))

    def mlp(self, layer, x):
        name = f"layers.{layer}.mlp"
        if not self.get("num_experts"):
            return self.gated(x, *(f"{name}.{n}_proj" for n in ("gate", "up", "down")))
        shares = softmax(self.linear(f"{name}.gate", x), -1)
        shares *= shares >= np.sort(shares)[:, -self.config["num_experts_per_tok"], None]
        shares /= shares.sum(axis=-1, keepdims=True)
        return sum(
            share[:, None] * self.gated(x, *(f"{name}.experts.{expert}.w{n}" for n in "132"))
            for expert, share in enumerate(shares.T)
        )

    def layer(self, layer, u, branch=1):
        u = u + branch * self.attention(layer, self.norm(f"layers.{layer}.input_layernorm", u))
        return u + branch * self.mlp(
            layer, self.norm(f"layers.{layer}.post_attention_layernorm", u)
        )

    @property
    def shrink(self):
        return self.config["hidden_size"] / self.get("dim_model_base", self.config["hidden_size"])


class TargetEquations(Equations):
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        super().__init__(config, load_file(folder / "model.safetensors"))
        self.depth = config["num_hidden_layers"]
        self.embedding = self.tensors["embed_tokens.weight"]
        self.head = self.tensors.get("lm_head.weight", self.embedding)
        self._states = functools.cache(self._compute_states)  # every node of a tree asks for them

    def states(self, text):
        """What the head reads, and the stream that enters each layer or leaves the last."""
        final, streams = self._states(tuple(text))
        return final, list(streams)

    def _compute_states(self, text):
        streams = [self.get("scale_emb", 1) * self.embedding[list(text)]]
        branch = self.get("scale_depth", self.depth**0.5) / self.depth**0.5
        for layer in range(self.depth):
            streams.append(self.layer(layer, streams[-1], branch))
        return self.norm("norm", streams[-1]) / self.shrink, streams

    def logits(self, text):
        return self.states(text)[0] @ self.head.T


class EagleEquations(Equations):
    """A norm without a tensor is left out. The config has `taps` and `tokens` as they are meant."""

    def __init__(self, config, tensors, target):
        super().__init__(config, tensors)
        self.target = target

    def features(self, text):
        final, streams = self.target.states(text)
        if not (taps := self.get("taps")):
            return final
        normed = [self.norm(f"fc_norm.{j}", streams[tap]) for j, tap in enumerate(taps)]
        return self.linear("fc", self.norm("input_norm", np.hstack(normed)))

    def eagle1(self, embedded, features):
        embedded = self.norm("input_norm1", self.get("scale_emb", 1) * embedded)
        u = self.linear("fc", np.hstack([embedded, self.norm("input_norm2", features)]))
        branch = 1
        if scale := self.get("scale_depth"):
            branch = scale / self.get("mup_denominator", self.target.depth + 1) ** 0.5
        for layer in range(self.config["num_hidden_layers"]):
            u = self.layer(layer, u, branch)
        return (self.norm("norm", u) / self.shrink,) * 2

    def eagle3(self, embedded, features):
        normed = self.norm("layers.0.hidden_norm", features)
        both = np.hstack([self.norm("layers.0.input_layernorm", embedded), normed])
        u = (normed if self.get("norm_before_residual") else features) + self.attention(0, both)
        u = u + self.mlp(0, self.norm("layers.0.post_attention_layernorm", u))
        for layer in range(1, self.config["num_hidden_layers"]):
            u = self.layer(layer, u)
        final = self.norm("norm", u)
        return u if self.get("raw_head") else final, final if self.get("norm_output") else u

    def logits(self, text, drafts):
        """Of the token after the text and these drafts."""
        step = self.eagle3 if "layers.0.hidden_norm.weight" in self.tensors else self.eagle1
        embedding = self.tensors.get("embed_tokens.weight", self.target.embedding)
        features = self.features(text[:-1])
        for depth in range(len(drafts) + 1):
            final, feedback = step(embedding[[*text[1:], *drafts[:depth]]], features)
            features = np.vstack([features, feedback[-1]])
        tokens = self.get("tokens", np.arange(len(embedding)))
        head = self.tensors.get("lm_head.weight", self.target.head[tokens])
        logits = np.full(len(embedding), -np.inf)
        logits[tokens] = self.get("logit_scale", 1) * head @ final[-1]
        return logits


def check_probabilities(found, logits):
    np.testing.assert_allclose(found, np.exp(log_softmax(logits)), rtol=2e-3, atol=1e-9)
