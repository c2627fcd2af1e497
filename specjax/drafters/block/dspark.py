"""DSpark's heads: a low-rank bias from the token before, and a confidence in each draft."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.tree import Tree
from specjax.core.tree_shape import TreeShape
from specjax.drafters.block.dflash import BlockOutput, DFlashHead, LossAndDrafts
from specjax.drafters.block.layout import BlockLayout
from specjax.drafters.block.loss import AnchorBatch, mean
from specjax.drafters.common.loader import DraftLoader
from specjax.drafters.growth.drawn import grow
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding
from specjax.models.layers.linear import Linear
from specjax.ops.api import Live, Logits, Picks, Rows
from specjax.utils.errors import OptionError, check_number

_CONFIDENCE = "confidence_head.proj"


class MarkovHead(nnx.Module):
    def __init__(self, build: BuildContext, loader: DraftLoader, rank: int) -> None:
        config, kinds = loader.config, ("vanilla", "gated", "rnn")
        self.kind = loader.hf_config.choice("markov_head_type", kinds, "vanilla")
        self.w1 = Embedding(build, "markov_head.markov_w1", config.vocab_size, rank)
        self.w2 = Embedding(build, "markov_head.markov_w2", loader.head_size, rank)
        self.mix: Any = nnx.data(None)
        if self.kind != "vanilla":
            name, outputs, own = ("gate", 1, 1) if self.kind == "gated" else ("joint", 3, 2)
            inputs = config.hidden_size + own * rank
            named = {f"markov_head.{name}_proj": outputs * rank}
            self.mix = Linear(build, named, inputs, ("rank", "embed"), bias=True)

    def step(self, memory: Rows, code: Rows, states: Rows, live: Live) -> tuple[Rows, Rows]:
        """The new memory, and what `w2` turns into a bias. `code` is the previous token's."""
        if self.kind == "vanilla":
            return memory, code
        if self.kind == "gated":
            return memory, code * jax.nn.sigmoid(self.mix(jnp.dstack([states, code]), live))
        gate, fresh, output = jnp.split(self.mix(jnp.dstack([memory, code, states]), live), 3, -1)
        kept = jax.nn.sigmoid(gate)
        return kept * memory + (1 - kept) * jnp.tanh(fresh), jnp.tanh(output)


class Walk(NamedTuple):
    """Of the nodes that have been expanded."""

    depth: int
    memories: Float[Array, "batch nodes rank"]
    confidences: Float[Array, "batch nodes"]  # in each one's first child


class DSparkHead(DFlashHead):
    name = "dspark"
    usual: ClassVar[Mapping[str, Any]] = {
        "sample_from_anchor": True,
        "markov_rank": 256,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }

    def __init__(
        self,
        build: BuildContext,
        loader: DraftLoader,
        layout: BlockLayout,
        *,
        confidence_threshold: float = 0,
    ) -> None:
        """Dialects differ in their keys and their defaults, so any tensors decide."""
        hf_config, width = loader.hf_config, loader.config.hidden_size
        codes = loader.files.tensors.get("markov_head.markov_w1.weight")
        scorer = loader.files.tensors.get(f"{_CONFIDENCE}.weight")
        self.rank = hf_config.integer("markov_rank", sum(codes.shape[1:]) if codes else 0, low=0)
        self.markov = nnx.data(MarkovHead(build, loader, self.rank) if self.rank else None)

        confident = scorer or hf_config.flag(
            "enable_confidence_head", hf_config.flag("use_confidence_head")
        )
        with_code = (
            scorer.shape != (1, width)
            if scorer
            else hf_config.flag("confidence_head_with_markov", True)
        )
        self.read = width + self.rank * with_code
        scoring = {_CONFIDENCE: 1}, self.read, ("one", "embed")
        self.confidence: Any = nnx.data(Linear(build, *scoring, bias=True) if confident else None)
        self.parallel = not (self.rank or confident)

        self.threshold = check_number("confidence_threshold", confidence_threshold, 0, 1)
        if self.threshold and not confident:
            raise OptionError(
                "This drafter has no confidence head. Leave out confidence_threshold."
            )

    @staticmethod
    def start(weights: dict[str, np.ndarray], random: np.random.Generator) -> None:
        for name, values in weights.items():
            if name.startswith(("markov_head.markov_w", f"{_CONFIDENCE}.weight")):
                values[:] = random.normal(0, 0.02, values.shape)

    def describe(self) -> str:
        own = (
            f"a {self.markov.kind} Markov head of rank {self.rank}"
            if self.markov
            else super().describe()
        )
        return f"{own}, {'with' if self.confidence else 'without'} a confidence head"

    def _codes(self, tokens: Int[Array, "batch rows"]) -> Rows:
        return self.markov.w1.embed(tokens) if self.markov else jnp.zeros((*tokens.shape, 0))

    def _log_odds(self, states: Rows, codes: Rows, live: Live) -> Float[Array, "batch rows"]:
        return self.confidence(jnp.dstack([states, codes])[..., : self.read], live)[..., 0]

    def propose(self, block: BlockOutput, context: DraftContext) -> Proposal:
        if self.parallel:
            return super().propose(block, context)
        batch = len(block.anchors)

        def next_logits(walk: Walk, tree: Tree, level: range) -> tuple[Walk, Logits]:
            depth, memories, confidences = walk
            codes, live = self._codes(tree.tokens[:, level.start :]), tree.live[:, level.start :]
            states, logits = (
                rows[:, depth, None].repeat(len(level), axis=1)
                for rows in (block.states, block.logits)
            )
            if self.markov:
                above = (
                    take(memories, tree.parents[:, level.start :])
                    if depth
                    else jnp.zeros_like(codes)
                )
                memory, bias = self.markov.step(above, codes, states, live)
                memories = jnp.hstack([memories, memory])
                logits += block.vocabulary.spread(self.markov.w2(bias, live))
            if self.confidence:
                confidences = jnp.hstack(
                    [confidences, jax.nn.sigmoid(self._log_odds(states, codes, live))]
                )
            return Walk(depth + 1, memories, confidences), logits

        start = Walk(0, jnp.zeros((batch, 0, self.rank)), jnp.zeros((batch, 0)))
        walk, proposal = grow(
            context, next_logits, start, _by_confidence if self.confidence else None
        )
        if self.threshold and isinstance(context.shape, TreeShape):
            # It stops at the first doubt. Looking further would let a token decide its own fate.
            doubted = take(walk.confidences, proposal.tree.parents) < self.threshold
            proposal = proposal._replace(tree=proposal.tree.cut_at(doubted))
        return proposal

    def loss(self, block: BlockOutput, blocks: AnchorBatch) -> LossAndDrafts:
        codes, logits, live = self._codes(blocks.previous), block.logits, block.live
        if self.markov:
            memory, biases = jnp.zeros_like(codes[:, :1]), []
            for row in (np.s_[:, depth, None] for depth in range(live.shape[1])):
                memory, bias = self.markov.step(memory, codes[row], block.states[row], live[row])
                biases.append(bias)
            rows = block.vocabulary.rows_of(blocks.tokens)
            logits += jnp.hstack(biases) @ self.markov.w2.embed(rows[None])[0].T
        loss, weights = blocks.fit(logits)
        if self.confidence:
            accepted = 1 - jax.lax.stop_gradient(blocks.distance(logits)) / 2
            odds = self._log_odds(block.states, codes, live)
            loss += mean(jax.nn.softplus(odds) - accepted * odds, weights)
        return loss, blocks.tokens[logits.argmax(axis=-1)]


def _by_confidence(walk: Walk, picks: Picks) -> Picks:
    """The first child gets the head's confidence, and the others share what is left."""
    chances = picks.chances
    confidence = walk.confidences[:, -chances.shape[1] :, None]
    others = chances[..., 1:]
    left = jnp.maximum(1 - chances[..., :1], others.sum(axis=-1, keepdims=True) + 1e-20)
    return picks._replace(chances=jnp.dstack([confidence, (1 - confidence) * others / left]))
