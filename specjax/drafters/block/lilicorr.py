"""LiLiCorr's lattice transformer, which reads all candidates at once and scores their pairs."""

from dataclasses import replace
from typing import Any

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
    best_candidates,
)
from specjax.drafters.block.dflash import BlockOutput, LossAndDrafts
from specjax.drafters.block.layout import BlockLayout
from specjax.drafters.block.loss import AnchorBatch, mean
from specjax.drafters.common.loader import DraftLoader
from specjax.models.config_readers import MAX_LAYERS
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import LayerNorm, RMSNorm
from specjax.ops.api import Live, Rows
from specjax.utils.errors import OptionError

_FEATURES = 5  # the numbers that describe a candidate's probability and rank
_HEAD_WEIGHT = 0.25  # of the head's loss, against the backbone's
FACTOR_HEADS = "out_head", "in_head", "anchor_out_head"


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
    name = "lilicorr"
    reads_whole_block = True
    fill_in_only = True

    def __init__(self, build: BuildContext, loader: DraftLoader, layout: BlockLayout) -> None:
        hf_config = loader.hf_config
        backbone_width = loader.config.hidden_size
        epsilon = loader.config.norm_epsilon
        width = hf_config.integer("lilicorr_hidden_size", 0, 0) or backbone_width
        heads = hf_config.integer("lilicorr_num_heads")
        if width % heads:
            hf_config.refuse("lilicorr_num_heads", f"a divisor of the lattice's width, {width}")
        self.count = hf_config.integer(
            "lilicorr_candidate_topk", high=min(MAX_CANDIDATES, loader.head_size)
        )
        self.scale = hf_config.number("lilicorr_logit_scale")
        self.least_norm = hf_config.number("lilicorr_vector_eps")
        size = hf_config.integer("block_size")
        inner = max(int(width * hf_config.number("lilicorr_mlp_ratio")), 1)

        def table(name: str, *shape: int) -> Any:
            return nnx.data(build.weights.array(f"lilicorr.{name}", shape))

        embed_width = loader.target_model.hidden_size
        self.token_proj = nnx.data(
            None if width == embed_width else _linear(build, "token_proj", embed_width, width)
        )
        self.pass_hidden_proj = _linear(build, "pass_hidden_proj", backbone_width, width)
        self.context_proj = _linear(build, "context_proj", backbone_width, width)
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
            _linear(build, name, width, factors) for name in FACTOR_HEADS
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

    def describe(self) -> str:
        return f"a lattice of scale {self.scale:g}, among {self.count} candidates"

    def _nodes(self, block: BlockOutput, candidates: Candidates, live: Live) -> Rows:
        """Embeds each candidate: its token, position, rank, probability and hidden state."""
        tokens, log_probs = candidates
        _, drafts, count = tokens.shape
        ranks = jnp.arange(count)
        features = (
            log_probs,
            jnp.exp(log_probs),
            log_probs - log_probs[..., :1],
            ranks / max(count - 1, 1),
            ranks == 0,
        )
        joined = jnp.stack(jnp.broadcast_arrays(*features), axis=-1).reshape(*live.shape, _FEATURES)
        x = block.target.embed(tokens.reshape(live.shape))
        if self.token_proj:
            x = self.token_proj(x, live)
        by_draft = (
            self.pass_hidden_proj(block.states, block.live)[:, :, None]
            + self.slot_embedding[0, :, :drafts]
        )
        x += (by_draft + self.rank_embedding[0]).reshape(x.shape)
        return self.feature_mlp(self.feature_norm(joined, live), live, x)

    def _bias(self, drafts: int) -> Float[Array, "heads nodes nodes"]:
        """Returns the attention bias between candidates, by the distance of their positions."""
        slots = np.arange(drafts).repeat(self.count)
        apart = slots[:, None] - slots
        middle = self.relative_slot_bias.shape[1] // 2
        relative = self.relative_slot_bias.astype(jnp.float32)[:, apart + middle]
        return relative + self.same_slot_bias[:, None, None] * (apart == 0)

    def transitions(self, block: BlockOutput, candidates: Candidates) -> Transitions:
        live = block.live.repeat(self.count, axis=1)
        anchor_live = block.live[:, :1]
        x = self._nodes(block, candidates, live)
        bias = self._bias(block.live.shape[1])
        for layer in self.layers:
            x = layer(x, live, bias)
        x = self.output_norm(x, live)
        anchor = self.anchor_norm(
            self.context_proj(block.before[:, None], anchor_live), anchor_live
        )
        anchor = jnp.where(block.has_before[:, None, None], anchor, 0)
        joined = jnp.concatenate(jnp.broadcast_arrays(x, anchor, x * anchor), axis=-1)
        factors = jax.nn.silu(self.factor_input_proj(joined, live))

        def unit(vectors: Array) -> Array:
            squares = (vectors * vectors).sum(axis=-1, keepdims=True)
            return vectors * jax.lax.rsqrt(jnp.maximum(squares, self.least_norm**2))

        shape = (*candidates.tokens.shape, -1)
        leaving = unit(self.out_head(factors, live)).reshape(shape)
        entering = unit(self.in_head(factors, live)).reshape(shape)
        # A transition leaves a candidate of the position before, or the anchor.
        leaving_anchor = unit(self.anchor_out_head(anchor, anchor_live))
        leaving = jnp.roll(leaving, 1, axis=1).at[:, 0].set(leaving_anchor)
        return self.scale * jnp.einsum("bkif,bkjf->bkij", leaving, entering)

    def loss(self, block: BlockOutput, batch: AnchorBatch) -> LossAndDrafts:
        """The head is trained along the true tokens, up to the first that is not a candidate."""
        columns = self.columns(block)
        candidates = self.candidates_at(columns, block, batch)
        is_label = candidates.tokens == batch.labels[..., None]
        previous_rank = jnp.minimum(jnp.roll(first_true(is_label), 1, axis=1), self.count - 1)
        transitions = self.transitions(block, candidates)
        scores = jnp.take_along_axis(transitions, previous_rank[..., None, None], axis=2)[:, :, 0]

        weights = is_label.any(axis=-1).cumprod(axis=1) * batch.scored.all(axis=1, keepdims=True)
        cross_entropy = -jnp.where(is_label, jax.nn.log_softmax(scores), 0).sum(axis=-1)
        # The regret is how far the target's logit for the head's choice is below the label's.
        target_logits = jnp.take_along_axis(batch.target_logits, columns, axis=-1)
        label_logits = jnp.where(is_label, target_logits, 0).sum(axis=-1, keepdims=True)
        shortfalls = jnp.maximum(label_logits - target_logits, 0)
        regret = (jax.nn.softmax(scores) * shortfalls).sum(axis=-1)
        head_loss = _HEAD_WEIGHT * mean(cross_entropy + regret, weights)
        backbone_loss, _ = batch.fit(block.logits)
        return backbone_loss + head_loss, best_candidates(candidates, scores)
