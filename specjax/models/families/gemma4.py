"""The text model of Gemma 4: four norms a layer, per-layer inputs, and shared KV caches."""

import re
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import single_experts
from specjax.checkpoints.tensors import Tensors
from specjax.core.arrays import rounded
from specjax.core.packing import Metadata
from specjax.models.config import DecoderConfig
from specjax.models.decoder import Decoder, KVCaches, run_layer
from specjax.models.families.gemma4_config import read_layers
from specjax.models.layers.attention import Attention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding, embedding_scale
from specjax.models.layers.experts import ExpertStack, route
from specjax.models.layers.linear import Linear
from specjax.models.layers.mlp import GatedMLP
from specjax.models.layers.norms import RMSNorm
from specjax.models.target import States
from specjax.ops.specs import GELU_TANH, Angles, KVCache, Live, Norm, Projections


class ExpertBranch(nnx.Module):
    """Routed experts that run beside the dense MLP. Each output is normed before they are added."""

    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        self.kernels = build.kernels
        self.config = config
        outputs = {f"{name}.router.proj": config.experts}
        self.router = Linear(build, outputs, config.hidden_size, ("experts", "embed"))
        vector = build.weights.vector
        self.router_scale = nnx.data(vector({f"{name}.router.scale": config.hidden_size}))
        self.expert_scales = nnx.data(vector({f"{name}.router.per_expert_scale": config.experts}))
        self.stack = ExpertStack(build, f"{name}.experts", config)
        self.pre_norm = RMSNorm.of(build, f"{name}.pre_feedforward_layernorm_2", config)
        self.dense_norm = RMSNorm.of(build, f"{name}.post_feedforward_layernorm_1", config)
        self.post_norm = RMSNorm.of(build, f"{name}.post_feedforward_layernorm_2", config)

    def __call__(self, x: States, dense: States, live: Live) -> States:
        config = self.config
        router_norm = Norm(self.router_scale * config.hidden_size**-0.5, config.norm_epsilon)
        logits = self.router(x, live, norm=router_norm)
        routes = route(self.kernels, logits, config.experts_per_token)
        routes = routes._replace(weights=routes.weights * self.expert_scales[routes.experts])
        routed = self.stack(self.pre_norm(x, live), routes, live)
        return self.dense_norm(dense, live) + self.post_norm(routed, live)


class InputBranch(nnx.Module):
    """Brings a layer's own input into the residual stream, through a gate that the stream sets."""

    def __init__(self, build: BuildContext, name: str, config: DecoderConfig, width: int) -> None:
        embed = config.hidden_size
        axes = ("embed", "embed")
        self.kernels = build.kernels
        self.gate = Linear(build, {f"{name}.per_layer_input_gate": width}, embed, axes)
        self.projection = Linear(build, {f"{name}.per_layer_projection": embed}, width, axes)
        self.norm = RMSNorm.of(build, f"{name}.post_per_layer_input_norm", config)

    def __call__(self, x: States, layer_input: Array, live: Live) -> States:
        gate_and_input = jnp.concatenate([self.gate(x, live), layer_input], axis=-1)
        gated = self.kernels.activate(gate_and_input, GELU_TANH, live)
        return self.norm(self.projection(gated, live), live)


class GemmaLayer(nnx.Module):
    """Attention and the MLP each have a norm before and after them."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        config: DecoderConfig,
        projections: Projections,
        inputs: int = 0,
    ) -> None:
        """`inputs` is the width of its per-layer input, if it has one."""
        self.kernels = build.kernels
        self.rope = config.rope
        self.window = config.windows[0]
        self.self_attn = Attention(
            build, f"{name}.self_attn", config, self.window, projections=projections
        )
        self.mlp = GatedMLP(build, f"{name}.mlp", config)
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self.norms = nnx.List(RMSNorm.of(build, f"{name}.{n}_layernorm", config) for n in places)
        self.experts = nnx.data(ExpertBranch(build, name, config) if config.experts else None)
        self.inputs = nnx.data(InputBranch(build, name, config, inputs) if inputs else None)
        self.scalar = nnx.data(build.weights.vector({f"{name}.layer_scalar": 1}))

    def __call__(
        self,
        x: States,
        metadata: Metadata,
        angles: Angles,
        kv_cache: KVCache,
        layer_input: Array | None = None,
    ) -> tuple[States, KVCache]:
        live = metadata.live
        pre_attention, post_attention, pre_mlp, post_mlp = self.norms
        attended, kv_cache = self.self_attn(x, metadata, angles, kv_cache, norm=pre_attention.spec)
        x += post_attention(attended, live)
        branch = self.mlp(x, live, norm=pre_mlp.spec)
        if self.experts:
            branch = self.experts(x, branch, live)
        x += post_mlp(branch, live)
        if self.inputs and layer_input is not None:
            x += self.inputs(x, layer_input, live)
        return self.kernels.as_activation(rounded(x * self.scalar)), kv_cache


class LayerInputs(nnx.Module):
    """Makes the per-layer inputs: a second token embedding, plus a projection of the first."""

    def __init__(self, build: BuildContext, config: DecoderConfig, tokens: int, width: int) -> None:
        self.width = width
        self.embed = config.hidden_size
        self.scale = embedding_scale(width, build)
        all_widths = width * len(config.windows)
        self.table = Embedding(build, "model.embed_tokens_per_layer", tokens, all_widths)
        outputs = {"model.per_layer_model_projection": all_widths}
        self.projection = Linear(build, outputs, self.embed, ("embed", "embed"))
        self.norm = RMSNorm.of(build, "model.per_layer_projection_norm", config, width)

    def __call__(self, tokens: Array, x: States, live: Live) -> tuple[Array, ...]:
        shape = *live.shape, -1, self.width
        projected = self.norm(self.projection(x, live).reshape(shape) * self.embed**-0.5, live)
        embedded = rounded(self.table.embed(tokens).reshape(shape) * self.scale)
        return jnp.unstack(rounded((projected + embedded) * 0.5**0.5), axis=2)


def _count_kv_owners(hf_config: HFConfig) -> int:
    """How many layers have a KV cache of their own. They are the first ones."""
    layers = hf_config.integer("num_hidden_layers")
    return layers - hf_config.integer("num_kv_shared_layers", 0, 0, layers - 1)


class Gemma4(Decoder):
    def __init__(self, hf_config: HFConfig, build: BuildContext) -> None:
        self.configs = read_layers(hf_config)
        self.num_kv_owners = _count_kv_owners(hf_config)
        default_width = 0 if "unified" in str(hf_config.get("model_type")) else 256
        self.input_width = hf_config.integer("hidden_size_per_layer_input", default_width, low=0)
        self.keys_are_values = hf_config.flag("attention_k_eq_v")
        self.has_double_wide_mlp = hf_config.flag("use_double_wide_mlp")
        last = self.configs[-1]
        windows = tuple(config.windows[0] for config in self.configs)
        if set(windows) != set(windows[: self.num_kv_owners]):
            hf_config.refuse("num_kv_shared_layers", "small enough to leave a layer of each kind")
        super().__init__(
            build,
            replace(last, windows=windows, embed_scale=embedding_scale(last.hidden_size, build)),
        )

        tokens = hf_config.integer("vocab_size_per_layer_input", 262144, low=0)
        self.inputs = nnx.data(None)
        if self.input_width and self.is_last_stage:
            self.inputs = LayerInputs(build, self.config, tokens, self.input_width)

    def make_layer(self, build: BuildContext, index: int) -> GemmaLayer:
        config = self.configs[index]
        projections: Projections = "qkv"
        if index >= self.num_kv_owners:
            projections = "q"
            if self.has_double_wide_mlp:
                config = replace(config, intermediate_size=2 * config.intermediate_size)
        elif self.keys_are_values and config.windows[0] is None:
            projections = "qk"
        return GemmaLayer(build, f"model.layers.{index}", config, projections, self.input_width)

    @property
    def rope_switches(self) -> tuple[int, ...]:
        return tuple({config.rope.long.after for config in self.configs if config.rope.long})

    @property
    def last_cut(self) -> int:
        """The lenders share a stage with the layers and the drafter that read their caches."""
        lenders = (self.lender(window) for window in set(self.config.windows))
        return min(index for index in lenders if index is not None)

    def lender(self, window: int | None) -> int | None:
        """The layer whose KV cache the later layers of its kind, sliding or full, share."""
        owners = enumerate(self.config.windows[: self.num_kv_owners])
        return max((index for index, each in owners if bool(each) == bool(window)), default=None)

    def layer_inputs(self, tokens: Array, x: States, live: Live) -> tuple[Array, ...] | None:
        return self.inputs(tokens, x, live) if self.inputs else None

    def run_layers(
        self,
        layers: range,
        x: States,
        metadata: Metadata,
        cache: KVCaches,
        layer_inputs: tuple[Array, ...] | None = None,
    ) -> tuple[list[States], KVCaches]:
        ropes = dict.fromkeys(config.rope for config in self.configs)
        angles = {rope: rope.angles(metadata) for rope in ropes}
        kv_caches = list(cache)
        outputs = []
        for index in layers:
            layer = self.layers[index]
            owner = index if layer.self_attn.owns_cache else self.lender(layer.window)
            assert owner is not None  # the constructor has checked that each kind has one
            layer_input = layer_inputs[index] if layer_inputs else None
            x, kv_caches[owner] = run_layer(
                layer, x, metadata, angles[layer.rope], kv_caches[owner], layer_input
            )
            outputs.append(x)
        return outputs, tuple(kv_caches)


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    """Splits stacked experts, and drops any key and value weights of layers that share a cache."""

    def is_unused(name: str) -> bool:
        found = re.match(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_", name)
        return found is not None and int(found[1]) >= _count_kv_owners(hf_config)

    used = {name: tensor for name, tensor in stored.items() if not is_unused(name)}
    return hf_config, single_experts(used)
