"""DFlash2's selector, which adds a low-rank score for each pair of neighbouring candidates."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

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
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding
from specjax.models.layers.linear import Linear

_NAME = "candidate_selector"
CODEBOOKS = f"{_NAME}.predecessor_codebook", f"{_NAME}.successor_codebook"


class DFlash2Head(CandidateHead):
    name = "dflash2"
    defaults: ClassVar[Mapping[str, Any]] = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "sliding_window_non_causal": True,
    }

    def __init__(self, build: BuildContext, loader: DraftLoader, layout: BlockLayout) -> None:
        hf_config = loader.hf_config
        config = loader.config
        self.rank = hf_config.integer("selector_rank")
        self.count = hf_config.integer("selector_top_k", high=min(MAX_CANDIDATES, loader.head_size))
        self.predecessors, self.successors = (
            Embedding(build, name, config.vocab_size, self.rank) for name in CODEBOOKS
        )
        outputs = {f"{_NAME}.hidden_projection": self.rank}
        self.hidden_projection = Linear(build, outputs, config.hidden_size, ("rank", "embed"))

    def describe(self) -> str:
        return f"a selector of rank {self.rank}, among {self.count} candidates"

    def _scores(
        self, block: BlockOutput, candidates: Candidates, previous: Int[Array, "batch drafts some"]
    ) -> Float[Array, "batch drafts some count"]:
        """Scores each position's candidates after each of some `previous` tokens."""

        def codes(table: Embedding, tokens: Array) -> Array:
            return table.embed(tokens.reshape(len(tokens), -1)).reshape(*tokens.shape, -1)

        projected = self.hidden_projection(block.states, block.live)
        queries = codes(self.predecessors, previous) * projected[:, :, None]
        keys = codes(self.successors, candidates.tokens)
        pairs = jnp.einsum("bkir,bkjr->bkij", queries, keys)
        return candidates.log_probs[:, :, None] + pairs

    def transitions(self, block: BlockOutput, candidates: Candidates) -> Transitions:
        previous = jnp.roll(candidates.tokens, 1, axis=1).at[:, 0].set(block.anchors[:, None])
        return self._scores(block, candidates, previous)

    def loss(self, block: BlockOutput, batch: AnchorBatch) -> LossAndDrafts:
        """The selector learns to choose the target's best token, where that is a candidate.

        A young backbone's candidates mostly lack that token. If it were put among them, the
        selector would learn that the unlikeliest candidate is right.
        """
        backbone_loss, weights = batch.fit(block.logits)
        columns = self.columns(block)
        is_label = columns == batch.target_logits.argmax(axis=-1, keepdims=True)
        candidates = self.candidates_at(columns, block, batch)
        scores = self._scores(block, candidates, batch.previous[..., None])[:, :, 0]
        cross_entropy = -jnp.where(is_label, jax.nn.log_softmax(scores), 0).sum(axis=-1)
        loss = backbone_loss + mean(cross_entropy * is_label.any(axis=-1), weights)
        return loss, best_candidates(candidates, scores)
