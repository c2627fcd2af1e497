"""DSpark's heads: a low-rank logit bias from the previous token, and a confidence score."""

from typing import Any, NamedTuple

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

CONFIDENCE = "confidence_head.proj"


class MarkovHead(nnx.Module):
    """Turns the previous token into a bias for the logits. `w1` embeds it, and `w2` projects."""

    def __init__(self, build: BuildContext, loader: DraftLoader, rank: int) -> None:
        config = loader.config
        kinds = "vanilla", "gated", "rnn"
        self.kind = loader.hf_config.choice("markov_head_type", kinds, "vanilla")
        self.w1 = Embedding(build, "markov_head.markov_w1", config.vocab_size, rank)
        self.w2 = Embedding(build, "markov_head.markov_w2", loader.head_size, rank)
        self.mix: Any = nnx.data(None)
        axes = "rank", "embed"
        if self.kind == "gated":
            outputs = {"markov_head.gate_proj": rank}
            self.mix = Linear(build, outputs, config.hidden_size + rank, axes, bias=True)
        elif self.kind == "rnn":
            outputs = {"markov_head.joint_proj": 3 * rank}
            self.mix = Linear(build, outputs, config.hidden_size + 2 * rank, axes, bias=True)

    def step(self, memory: Rows, code: Rows, states: Rows, live: Live) -> tuple[Rows, Rows]:
        """Returns the new RNN state and the input of `w2`. `code` embeds the previous token."""
        if self.kind == "vanilla":
            return memory, code
        if self.kind == "gated":
            return memory, code * jax.nn.sigmoid(self.mix(jnp.dstack([states, code]), live))
        joint = self.mix(jnp.dstack([memory, code, states]), live)
        gate, fresh, output = jnp.split(joint, 3, axis=-1)
        kept = jax.nn.sigmoid(gate)
        return kept * memory + (1 - kept) * jnp.tanh(fresh), jnp.tanh(output)


class _Expanded(NamedTuple):
    """What the heads computed at the nodes that have been expanded so far."""

    depth: int
    memories: Float[Array, "batch nodes rank"]  # the Markov head's RNN states
    confidences: Float[Array, "batch nodes"]  # that each node's first child is accepted


class DSparkHead(DFlashHead):
    name = "dspark"

    def __init__(
        self,
        build: BuildContext,
        loader: DraftLoader,
        layout: BlockLayout,
        *,
        confidence_threshold: float = 0,
    ) -> None:
        """Dialects differ in their keys and defaults, so the tensors decide where there are any."""
        hf_config = loader.hf_config
        width = loader.config.hidden_size
        markov_weight = loader.files.tensors.get("markov_head.markov_w1.weight")
        stored_rank = sum(markov_weight.shape[1:]) if markov_weight else 0
        self.rank = hf_config.integer("markov_rank", stored_rank, low=0)
        self.markov = nnx.data(MarkovHead(build, loader, self.rank) if self.rank else None)

        confidence_weight = loader.files.tensors.get(f"{CONFIDENCE}.weight")
        if confidence_weight:
            has_confidence = True
            reads_code = confidence_weight.shape != (1, width)
        else:
            has_confidence = hf_config.flag(
                "enable_confidence_head", hf_config.flag("use_confidence_head")
            )
            reads_code = hf_config.flag("confidence_head_with_markov", True)
        self.confidence_inputs = width + self.rank if reads_code else width
        self.confidence: Any = nnx.data(None)
        if has_confidence:
            self.confidence = Linear(
                build, {CONFIDENCE: 1}, self.confidence_inputs, ("one", "embed"), bias=True
            )
        self.parallel = self.rank == 0 and not has_confidence

        self.threshold = check_number("confidence_threshold", confidence_threshold, 0, 1)
        if self.threshold and not has_confidence:
            raise OptionError(
                "This drafter has no confidence head. Leave out confidence_threshold."
            )

    def describe(self) -> str:
        choice = super().describe()
        if self.markov:
            choice = f"a {self.markov.kind} Markov head of rank {self.rank}"
        return f"{choice}, {'with' if self.confidence else 'without'} a confidence head"

    def _codes(self, tokens: Int[Array, "batch rows"]) -> Rows:
        return self.markov.w1.embed(tokens) if self.markov else jnp.zeros((*tokens.shape, 0))

    def _log_odds(self, states: Rows, codes: Rows, live: Live) -> Float[Array, "batch rows"]:
        inputs = jnp.dstack([states, codes])[..., : self.confidence_inputs]
        return self.confidence(inputs, live)[..., 0]

    def propose(self, block: BlockOutput, context: DraftContext) -> Proposal:
        if self.parallel:
            return super().propose(block, context)
        batch = len(block.anchors)

        def next_logits(expanded: _Expanded, tree: Tree, level: range) -> tuple[_Expanded, Logits]:
            depth, memories, confidences = expanded
            codes = self._codes(tree.tokens[:, level.start :])
            live = tree.live[:, level.start :]
            states = block.states[:, depth, None].repeat(len(level), axis=1)
            logits = block.logits[:, depth, None].repeat(len(level), axis=1)
            if self.markov:
                if depth == 0:
                    parent_memory = jnp.zeros_like(codes)
                else:
                    parent_memory = take(memories, tree.parents[:, level.start :])
                memory, bias = self.markov.step(parent_memory, codes, states, live)
                memories = jnp.hstack([memories, memory])
                logits += block.vocabulary.spread(self.markov.w2(bias, live))
            if self.confidence:
                confidence = jax.nn.sigmoid(self._log_odds(states, codes, live))
                confidences = jnp.hstack([confidences, confidence])
            return _Expanded(depth + 1, memories, confidences), logits

        start = _Expanded(0, jnp.zeros((batch, 0, self.rank)), jnp.zeros((batch, 0)))
        rejudge = _by_confidence if self.confidence else None
        expanded, proposal = grow(context, next_logits, start, rejudge)
        if self.threshold and isinstance(context.shape, TreeShape):
            # The draft is cut at the first node below the threshold. A cut that depended on later
            # confidences would depend on the sampled token itself, and so bias the output.
            doubted = take(expanded.confidences, proposal.tree.parents) < self.threshold
            proposal = proposal._replace(tree=proposal.tree.cut_at(doubted))
        return proposal

    def loss(self, block: BlockOutput, batch: AnchorBatch) -> LossAndDrafts:
        codes = self._codes(batch.previous)
        logits = block.logits
        live = block.live
        if self.markov:
            memory = jnp.zeros_like(codes[:, :1])
            biases = []
            for depth in range(live.shape[1]):
                row = np.s_[:, depth, None]
                memory, bias = self.markov.step(memory, codes[row], block.states[row], live[row])
                biases.append(bias)
            rows = block.vocabulary.rows_of(batch.tokens)
            logits += jnp.hstack(biases) @ self.markov.w2.embed(rows[None])[0].T
        loss, weights = batch.fit(logits)
        if self.confidence:
            # Binary cross-entropy with the acceptance rate, which is 1 - the total variation.
            acceptance = 1 - jax.lax.stop_gradient(batch.distance(logits)) / 2
            log_odds = self._log_odds(block.states, codes, live)
            loss += mean(jax.nn.softplus(log_odds) - acceptance * log_odds, weights)
        return loss, batch.tokens[logits.argmax(axis=-1)]


def _by_confidence(expanded: _Expanded, picks: Picks) -> Picks:
    """Gives the first child the head's confidence. The other children share the rest."""
    probs = picks.chances
    confidence = expanded.confidences[:, -probs.shape[1] :, None]
    others = probs[..., 1:]
    rest = jnp.maximum(1 - probs[..., :1], others.sum(axis=-1, keepdims=True) + 1e-20)
    return picks._replace(chances=jnp.dstack([confidence, (1 - confidence) * others / rest]))
