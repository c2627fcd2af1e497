"""DFlash2's selector, which adds a low-rank score for each pair of neighbouring candidates."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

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
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding
from specjax.models.layers.linear import Linear

_NAME = "candidate_selector"
_CODEBOOKS = f"{_NAME}.predecessor_codebook", f"{_NAME}.successor_codebook"


class DFlash2Head(CandidateHead):
    name = "dflash2"
    usual: ClassVar[Mapping[str, Any]] = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    }
    defaults: ClassVar[Mapping[str, Any]] = {**usual, "sliding_window_non_causal": True}

    def __init__(self, build: BuildContext, loader: DraftLoader, layout: BlockLayout) -> None:
        hf_config, config = loader.hf_config, loader.config
        self.rank = hf_config.integer("selector_rank")
        self.count = hf_config.integer("selector_top_k", high=min(MAX_CANDIDATES, loader.head_size))
        self.predecessors, self.successors = (
            Embedding(build, name, config.vocab_size, self.rank) for name in _CODEBOOKS
        )
        outputs = {f"{_NAME}.hidden_projection": self.rank}
        self.hidden_projection = Linear(build, outputs, config.hidden_size, ("rank", "embed"))

    @staticmethod
    def start(weights: dict[str, np.ndarray], random: np.random.Generator) -> None:
        for name in _CODEBOOKS:
            weights[name][:] = random.normal(0, 0.02, weights[name].shape)

    def describe(self) -> str:
        return f"a selector of rank {self.rank}, among {self.count} candidates"

    def _scores(
        self, block: BlockOutput, candidates: Candidates, previous: Int[Array, "batch drafts some"]
    ) -> Float[Array, "batch drafts some count"]:
        def codes(table: Embedding, tokens: Array) -> Array:
            return table.embed(tokens.reshape(len(tokens), -1)).reshape(*tokens.shape, -1)

        asked = (
            codes(self.predecessors, previous)
            * self.hidden_projection(block.states, block.live)[:, :, None]
        )
        pairs = jnp.einsum("bkir,bkjr->bkij", asked, codes(self.successors, candidates.tokens))
        return candidates.log_chances[:, :, None] + pairs

    def transitions(self, block: BlockOutput, candidates: Candidates) -> Transitions:
        previous = jnp.roll(candidates.tokens, 1, axis=1).at[:, 0].set(block.anchors[:, None])
        return self._scores(block, candidates, previous)

    def loss(self, block: BlockOutput, blocks: AnchorBatch) -> LossAndDrafts:
        """It learns the target's best token, which takes the last candidate's place if need be."""
        loss, weights = blocks.fit(block.logits)
        columns, label = self.columns(block), blocks.target_logits.argmax(axis=-1, keepdims=True)
        missing = ~(columns == label).any(axis=-1, keepdims=True)
        helped = jnp.where(missing & (jnp.arange(self.count) == self.count - 1), label, columns)

        def score(columns: Array) -> tuple[Candidates, Array]:
            candidates = self.candidates_at(columns, block, blocks)
            return candidates, self._scores(block, candidates, blocks.previous[..., None])[:, :, 0]

        surprise = -jnp.where(helped == label, jax.nn.log_softmax(score(helped)[1]), 0).sum(axis=-1)
        return loss + mean(surprise, weights), chosen(*score(columns))
