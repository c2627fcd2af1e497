"""A transformer's layer: attention and an MLP, with norms in one of the usual arrangements."""

from typing import Any

from flax import nnx

from specjax.core.packing import Metadata
from specjax.models.config import DecoderConfig
from specjax.models.layers.attention import Attention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.experts import Experts
from specjax.models.layers.latent_attention import LatentAttention
from specjax.models.layers.mlp import GatedMLP
from specjax.models.layers.norms import RMSNorm, spec_of
from specjax.models.target import States
from specjax.ops.specs import Angles, KVCache


def make_attention(
    build: BuildContext, name: str, config: DecoderConfig, window: int | None, inputs: int = 0
) -> Attention | LatentAttention:
    kind = LatentAttention if config.latent else Attention
    return kind(build, name, config, window, inputs)


class DecoderLayer(nnx.Module):
    """A pre-norm transformer layer."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        config: DecoderConfig,
        window: int | None,
        normed: bool = True,
        mixer: Any = None,
    ) -> None:
        """Unless `normed`, attention has no norm before it. A `mixer` replaces attention."""
        norm = RMSNorm.of(build, f"{name}.input_layernorm", config) if normed else None
        self.input_layernorm: Any = nnx.data(norm)
        self.self_attn = mixer or make_attention(build, f"{name}.self_attn", config, window)
        self.mlp_layernorm: Any = RMSNorm.of(build, f"{name}.post_attention_layernorm", config)
        mlp_class = Experts if config.experts else GatedMLP
        self.mlp: Any = mlp_class(build, f"{name}.mlp", config)

    def __call__(
        self, x: States, metadata: Metadata, angles: Angles | None, kv_cache: KVCache
    ) -> tuple[States, KVCache]:
        norm = spec_of(self.input_layernorm)
        x, kv_cache = self.self_attn(x, metadata, angles, kv_cache, residual=x, norm=norm)
        return self.mlp(x, metadata.live, residual=x, norm=self.mlp_layernorm.spec), kv_cache


class PostNormLayer(nnx.Module):
    """Norms what attention and the MLP add, as OLMo 2 does. Gemma norms their inputs too."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        config: DecoderConfig,
        window: int | None,
        norms_inputs: bool,
    ) -> None:
        def norm(place: str) -> RMSNorm:
            return RMSNorm.of(build, f"{name}.{place}_layernorm", config)

        self.self_attn = make_attention(build, f"{name}.self_attn", config, window)
        self.mlp = GatedMLP(build, f"{name}.mlp", config)
        self.pre_attention = nnx.data(norm("input") if norms_inputs else None)
        self.pre_mlp = nnx.data(norm("pre_feedforward") if norms_inputs else None)
        self.post_attention = norm("post_attention")
        self.post_mlp = norm("post_feedforward")

    def __call__(
        self, x: States, metadata: Metadata, angles: Angles | None, kv_cache: KVCache
    ) -> tuple[States, KVCache]:
        live = metadata.live
        norm = spec_of(self.pre_attention)
        attended, kv_cache = self.self_attn(x, metadata, angles, kv_cache, norm=norm)
        x += self.post_attention(attended, live)
        x += self.post_mlp(self.mlp(x, live, norm=spec_of(self.pre_mlp)), live)
        return x, kv_cache
