"""EAGLE-3 (Li et al. 2025, arXiv 2503.01840): predicts tokens from several layers' states."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.attention_metadata import AttentionMetadata
from specjax.drafters.common.draft_files import (
    Ambiguities,
    DraftFiles,
    dummy_vocabulary,
    flatten_config,
)
from specjax.drafters.common.features import DraftStep, FeatureDrafter
from specjax.drafters.common.loader import DraftLoader
from specjax.drafters.common.norms import fusable_norm
from specjax.drafters.eagle.dialects import may_be_eagle, read_eagle
from specjax.drafters.eagle.layout import (
    Eagle3Wiring,
    find_ambiguities,
    read_wiring,
)
from specjax.drafters.eagle.loading import EagleLoader
from specjax.drafters.protocol import Drafter
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer, make_attention
from specjax.models.layers.linear import Linear
from specjax.models.layers.mlp import GatedMLP
from specjax.models.layers.norms import RMSNorm
from specjax.models.layers.rope import Angles
from specjax.models.loading.build import build_abstract
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.precision import Precision
from specjax.models.target import States
from specjax.ops.api import KVCache, Live, Platform

# AngelSlim trains with a RoPE base of 10,000 whatever the config says, as SpecForge did until
# October 2025. Both took their layer from the original trainer.
_MAY_IGNORE_ROPE_THETA = "AngelSlim", "SpecForge", "original"


class FirstLayer(nnx.Module):
    """A decoder layer whose attention reads the token's embedding and the feature, concatenated."""

    def __init__(
        self, build: BuildContext, config: DecoderConfig, norm_before_residual: bool
    ) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(build, f"layers.0.{name}", config.hidden_size, config.norm_epsilon)

        window = config.windows[0]
        inputs = 2 * config.hidden_size
        self.token_norm = norm("input_layernorm")
        self.feature_norm = norm("hidden_norm")
        self.self_attn = make_attention(build, "layers.0.self_attn", config, window, inputs)
        self.mlp_layernorm = norm("post_attention_layernorm")
        self.mlp = GatedMLP(build, "layers.0.mlp", config)
        self.norm_before_residual = norm_before_residual

    def __call__(
        self,
        embedded: States,
        feature: States,
        metadata: AttentionMetadata,
        angles: Angles,
        kv_cache: KVCache,
    ) -> tuple[States, KVCache]:
        token = fusable_norm(self.token_norm, embedded, metadata.live)
        normed = fusable_norm(self.feature_norm, feature, metadata.live)
        both = jnp.concatenate([token, normed], axis=-1)
        residual = normed if self.norm_before_residual else feature
        x, kv_cache = self.self_attn(both, metadata, angles, kv_cache, residual)
        return self.mlp(x, metadata.live, residual=x, norm=self.mlp_layernorm.spec), kv_cache


class Eagle3(FeatureDrafter):
    name = "eagle3"

    def __init__(
        self, wiring: Eagle3Wiring, loader: DraftLoader, build: BuildContext, steps: int = 1
    ) -> None:
        config = loader.config
        self.wiring = wiring
        self.steps = steps
        self.width = config.hidden_size
        self.rope = config.rope
        tap_width = loader.target_model.hidden_size
        joined = len(wiring.taps) * tap_width

        def norm(name: str, size: int) -> RMSNorm:
            return RMSNorm(build, name, size, config.norm_epsilon)

        fc = Linear(build, {"fc": self.width}, joined, ("embed", "joined")) if joined else None
        self.fc = nnx.data(fc)
        self.input_norm = nnx.data(norm("input_norm", joined) if wiring.norm_before_fc else None)
        normed_taps = range(len(wiring.taps) if wiring.fc_norm else 0)
        self.tap_norms = nnx.List(norm(f"fc_norm.{tap}", tap_width) for tap in normed_taps)
        layers: list[nnx.Module] = [FirstLayer(build, config, wiring.norm_before_residual)]
        for index, window in enumerate(config.windows[1:], start=1):
            layers.append(DecoderLayer(build, f"layers.{index}", config, window))
        self.layers = nnx.List(layers)
        self.norm = norm("norm", self.width)
        self.vocabulary = loader.vocabulary(build)
        self.load_info = loader.load_info(
            wiring.facts(), wiring.suspects(loader.target_model.depth)
        )

    def taps(self) -> tuple[int, ...]:
        return self.wiring.taps

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        if self.fc is None:
            return final
        if self.tap_norms:
            taps = tuple(norm(tap, live) for norm, tap in zip(self.tap_norms, taps, strict=True))
        joined = jnp.concatenate(taps, axis=-1)
        if self.input_norm:
            joined = self.input_norm(joined, live)
        return self.fc(joined, live)

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        angles = self.rope.angles(metadata)
        kv_caches = list(cache)
        x, kv_caches[0] = self.layers[0](embedded, feature, metadata, angles, kv_caches[0])
        for index in range(1, len(kv_caches)):
            x, kv_caches[index] = self.layers[index](x, metadata, angles, kv_caches[index])
        normed = self.norm(x, metadata.live)
        final = normed if self.wiring.norm_before_head else x
        feedback = normed if self.wiring.norm_output else x
        return DraftStep(final, feedback, tuple(kv_caches))


def load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    taps: Sequence[int] | None = None,
    rope: str | float | None = None,
    partial_rotary_factor: float | None = None,
    norm_before_residual: bool | None = None,
    norm_output: bool | None = None,
    norm_before_head: bool | None = None,
) -> Drafter:
    loader = EagleLoader(read_eagle(draft), target, rope, partial_rotary_factor)
    flags = {
        "norm_before_residual": norm_before_residual,
        "norm_output": norm_output,
        "norm_before_head": norm_before_head,
    }
    wiring = read_wiring(loader.files, loader.target_model.depth, taps, flags)
    loader.check_taps(wiring.taps)
    return loader.load(partial(Eagle3, wiring), draft, platform, precision)


def ambiguities(draft: Checkpoint, target: Checkpoint, given: Mapping[str, Any]) -> Ambiguities:
    loader = EagleLoader(
        read_eagle(draft), target, given.get("rope"), given.get("partial_rotary_factor")
    )
    found = loader.ambiguities()
    rope = loader.config.rope
    is_unscaled = rope.scaling == "default"
    if loader.files.dialect in _MAY_IGNORE_ROPE_THETA and is_unscaled and rope.base != 10000:
        found["rope"] = rope.base, 10000.0
    return found | find_ambiguities(loader.files, loader.target_model.depth)


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> dict[str, StoredTensor] | None:
    config = flatten_config(draft.config)
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "eagle3" not in names and not (config.get("draft_vocab_size") and may_be_eagle(config)):
        return None
    tokens, offsets = dummy_vocabulary(config)
    # The loader asks only whether these tables exist, so their shapes do not matter.
    tables = {"lm_head.weight": (0,)}
    if config.get("hidden_size") != target.config.get("hidden_size"):
        tables["embed_tokens.weight"] = (0,)
    files = DraftFiles("", config, dummy_tensors(tables, config), vocabulary=tokens)
    loader = EagleLoader(files, target)
    wiring = read_wiring(files, loader.target_model.depth, taps=None, flags={})
    _, specs = build_abstract(partial(Eagle3, wiring, loader))
    return dummy_tensors(specs.shapes, config) | {"d2t": offsets}
