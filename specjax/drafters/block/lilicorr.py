"""LiLiCorr's lattice transformer, which reads all candidates at once and scores their pairs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from specjax.core.arrays import first_true, softmax
from specjax.drafters.block.candidates import (
    MAX_CANDIDATES,
    CandidateHead,
    Candidates,
    Transitions,
    chosen,
)
from specjax.drafters.block.dflash import BlockOutput, LossAndDrafts
from specjax.drafters.block.layout import BlockLayout
from specjax.drafters.block.loss import AnchorBatch, mean
from specjax.drafters.common.loader import DraftLoader
from specjax.models.config import MAX_LAYERS
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import LayerNorm, RMSNorm
from specjax.ops.api import Live, Rows
from specjax.utils.errors import OptionError

_FEATURES, _HEAD_WEIGHT = 5, 0.25
_FACTOR_HEADS = "out_head", "in_head", "anchor_out_head"


def _linear(build: BuildContext, name: str, inputs: int, outputs: int) -> Linear:
    return Linear(build, {f"lilicorr.{name}": outputs}, inputs, ("lattice", "lattice"), bias=True)


class _MLP(nnx.Module):
    def __init__(self, build: BuildContext, name: str, inputs: int, inner: int, width: int) -> None:
        self.up_proj = _linear(build, f"{name}.up_proj", inputs, inner)
        self.down_proj = _linear(build, f"{name}.down_proj", inner, width)

    def __call__(self, x: Rows, live: Live, residual: Rows) -> Rows:
        return self.down_proj(jax.nn.silu(self.up_proj(x, live)), live, residual)


class _Layer(nnx.Module):
    def __init__(
        self, build: BuildContext, name: str, width: int, inner: int, epsilon: float
    ) -> None:
        self.attn_norm = RMSNorm(build, f"lilicorr.{name}.attn_norm", width, epsilon)
        self.in_proj = _linear(build, f"{name}.attn.in_proj", width, 3 * width)
        self.out_proj = _linear(build, f"{name}.attn.out_proj", width, width)
        self.mlp_norm = RMSNorm(build, f"lilicorr.{name}.mlp_norm", width, epsilon)
        self.mlp = _MLP(build, f"{name}.mlp", width, inner, width)

    def __call__(self, x: Rows, live: Live, bias: Float[Array, "heads nodes nodes"]) -> Rows:
        heads = self.in_proj(self.attn_norm(x, live), live).reshape(*live.shape, 3, len(bias), -1)
        queries, keys, values = jnp.unstack(heads, axis=2)
        scores = jnp.einsum("bihd,bjhd->bhij", queries, keys) * keys.shape[-1] ** -0.5 + bias
        mixed = jnp.einsum("bhij,bjhd->bihd", softmax(scores), values)
        x = self.out_proj(mixed.reshape(x.shape), live, x)
        return self.mlp(self.mlp_norm(x, live), live, x)


class LiLiCorrHead(CandidateHead):
    name, reads_whole_block, fill_in_only = "lilicorr", True, True
    usual: ClassVar[Mapping[str, Any]] = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "lilicorr_candidate_topk": 8,
        "lilicorr_hidden_size": 256,
        "lilicorr_num_layers": 2,
        "lilicorr_num_heads": 8,
        "lilicorr_mlp_ratio": 2,
        "lilicorr_factor_dim": 256,
        "lilicorr_logit_scale": 8,
        "lilicorr_vector_eps": 1e-4,
    }

    def __init__(self, build: BuildContext, loader: DraftLoader, layout: BlockLayout) -> None:
        hf_config, config = loader.hf_config, loader.config
        outer, epsilon = config.hidden_size, config.norm_epsilon
        width = hf_config.integer("lilicorr_hidden_size", 0, 0) or outer
        heads = hf_config.integer("lilicorr_num_heads")
        if width % heads:
            hf_config.refuse("lilicorr_num_heads", f"a divisor of the lattice's width, {width}")
        self.count = hf_config.integer(
            "lilicorr_candidate_topk", high=min(MAX_CANDIDATES, loader.head_size)
        )
        self.scale, self.least_norm = map(
            hf_config.number, ("lilicorr_logit_scale", "lilicorr_vector_eps")
        )
        size = hf_config.integer("block_size")
        inner = max(int(width * hf_config.number("lilicorr_mlp_ratio")), 1)

        def table(name: str, *shape: int) -> Any:
            return nnx.data(build.weights.array(f"lilicorr.{name}", shape))

        embedded = loader.target_model.hidden_size
        self.token_proj = nnx.data(
            None if width == embedded else _linear(build, "token_proj", embedded, width)
        )
        self.pass_hidden_proj = _linear(build, "pass_hidden_proj", outer, width)
        self.context_proj = _linear(build, "context_proj", outer, width)
        self.feature_norm = LayerNorm(build, "lilicorr.feature_norm", _FEATURES, 1e-5)
        self.feature_mlp = _MLP(build, "feature_mlp", _FEATURES, width, width)
        self.slot_embedding = table("slot_embedding", 1, 1, size - 1, 1, width)
        self.rank_embedding = table("rank_embedding", 1, 1, 1, self.count, width)
        self.relative_slot_bias = table("relative_slot_bias", heads, 2 * size - 1)
        self.same_slot_bias = table("same_slot_bias", heads)
        layers = range(hf_config.integer("lilicorr_num_layers", high=MAX_LAYERS))
        self.layers = nnx.List(_Layer(build, f"layers.{n}", width, inner, epsilon) for n in layers)
        self.output_norm = RMSNorm(build, "lilicorr.output_norm", width, epsilon)
        self.anchor_norm = RMSNorm(build, "lilicorr.anchor_norm", width, epsilon)
        self.factor_input_proj = _linear(build, "factor_input_proj", 3 * width, width)
        factors = hf_config.integer("lilicorr_factor_dim")
        self.out_head, self.in_head, self.anchor_out_head = (
            _linear(build, name, width, factors) for name in _FACTOR_HEADS
        )

    @classmethod
    def adjust(cls, layout: BlockLayout, loader: DraftLoader) -> BlockLayout:
        size = loader.hf_config.integer("block_size")
        if layout.anchor_first or layout.block_size > size:
            raise OptionError(
                f"This LiLiCorr drafter takes only fill-in blocks of at most {size} rows. "
                "Leave anchor_first and block_size unset."
            )
        return replace(layout, logit_scale=1, logit_cap=None)

    @staticmethod
    def start(weights: dict[str, np.ndarray], random: np.random.Generator) -> None:
        """No logit is added to its scores, so at first a node is mostly its rank and its chance."""
        factors = (f"{head}.weight" for head in _FACTOR_HEADS)
        deviations = dict.fromkeys(("slot_embedding", "relative_slot_bias", *factors), 0.02)
        for name, deviation in (deviations | {"rank_embedding": 0.5}).items():
            values = weights[f"lilicorr.{name}"]
            values[:] = random.normal(0, deviation, values.shape)
        weights["lilicorr.feature_mlp.down_proj.weight"] *= 20
        weights["lilicorr.pass_hidden_proj.weight"] *= 0.1
        of_node, *of_anchor = np.split(weights["lilicorr.factor_input_proj.weight"], 3, axis=1)
        of_node *= 2
        for part in of_anchor:
            part *= 0.1

    def describe(self) -> str:
        return f"a lattice of scale {self.scale:g}, among {self.count} candidates"

    def _nodes(self, block: BlockOutput, candidates: Candidates, live: Live) -> Rows:
        tokens, logs = candidates
        _, drafts, count = tokens.shape
        ranks = jnp.arange(count)
        features = logs, jnp.exp(logs), logs - logs[..., :1], ranks / max(count - 1, 1), ranks == 0
        joined = jnp.stack(jnp.broadcast_arrays(*features), axis=-1).reshape(*live.shape, _FEATURES)
        x = block.target.embed(tokens.reshape(live.shape))
        x = self.token_proj(x, live) if self.token_proj else x
        by_draft = (
            self.pass_hidden_proj(block.states, block.live)[:, :, None]
            + self.slot_embedding[0, :, :drafts]
        )
        x += (by_draft + self.rank_embedding[0]).reshape(x.shape)
        return self.feature_mlp(self.feature_norm(joined, live), live, x)

    def _bias(self, drafts: int) -> Float[Array, "heads nodes nodes"]:
        slots = np.arange(drafts).repeat(self.count)
        apart, middle = slots[:, None] - slots, self.relative_slot_bias.shape[1] // 2
        relative = self.relative_slot_bias.astype(jnp.float32)[:, apart + middle]
        return relative + self.same_slot_bias[:, None, None] * (apart == 0)

    def transitions(self, block: BlockOutput, candidates: Candidates) -> Transitions:
        live, first = block.live.repeat(self.count, axis=1), block.live[:, :1]
        x, bias = self._nodes(block, candidates, live), self._bias(block.live.shape[1])
        for layer in self.layers:
            x = layer(x, live, bias)
        x = self.output_norm(x, live)
        anchor = self.anchor_norm(self.context_proj(block.before[:, None], first), first)
        anchor = jnp.where(block.has_before[:, None, None], anchor, 0)
        joined = jnp.concatenate(jnp.broadcast_arrays(x, anchor, x * anchor), axis=-1)
        factors = jax.nn.silu(self.factor_input_proj(joined, live))

        def unit(vectors: Array) -> Array:
            squares = (vectors * vectors).sum(axis=-1, keepdims=True)
            return vectors * jax.lax.rsqrt(jnp.maximum(squares, self.least_norm**2))

        leaving, entering = (
            unit(head(factors, live)).reshape(*candidates.tokens.shape, -1)
            for head in (self.out_head, self.in_head)
        )
        leaving = (
            jnp.roll(leaving, 1, axis=1).at[:, 0].set(unit(self.anchor_out_head(anchor, first)))
        )
        return self.scale * jnp.einsum("bkif,bkjf->bkij", leaving, entering)

    def loss(self, block: BlockOutput, blocks: AnchorBatch) -> LossAndDrafts:
        """The head learns along the text, for as long as that stays among the candidates."""
        columns = self.columns(block)
        candidates = self.candidates_at(columns, block, blocks)
        is_label = candidates.tokens == blocks.labels[..., None]
        above = jnp.minimum(jnp.roll(first_true(is_label), 1, axis=1), self.count - 1)
        scores = jnp.take_along_axis(
            self.transitions(block, candidates), above[..., None, None], axis=2
        )[:, :, 0]

        counted = is_label.any(axis=-1).cumprod(axis=1) * blocks.scored.all(axis=1, keepdims=True)
        surprise = -jnp.where(is_label, jax.nn.log_softmax(scores), 0).sum(axis=-1)
        merits = jnp.take_along_axis(blocks.target_logits, columns, axis=-1)
        shortfalls = jnp.maximum(
            jnp.where(is_label, merits, 0).sum(axis=-1, keepdims=True) - merits, 0
        )
        regret = (jax.nn.softmax(scores) * shortfalls).sum(axis=-1)
        own = _HEAD_WEIGHT * mean(surprise + regret, counted)
        return blocks.fit(block.logits)[0] + own, chosen(candidates, scores)
