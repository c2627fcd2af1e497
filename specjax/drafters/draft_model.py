"""A small language model with the target's tokenizer (Leviathan et al. 2023, arXiv 2211.17192)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import MASKED, take, to_probabilities
from specjax.core.errors import CheckpointError, show
from specjax.core.platform import Logits, Picks, Platform
from specjax.core.sequences import Sequences
from specjax.core.shape import DynamicTree, GrownShape, Shape, TreeShape
from specjax.core.span import Span
from specjax.core.tree import Tree
from specjax.drafters.growth.levels import grow_by_levels
from specjax.drafters.protocol import CATCH_UP_TOKENS, DraftContext, Drafter, Observation, Proposal
from specjax.models.loading import Precision, load_model, outline_model
from specjax.models.target import Capacity, Target


class State(NamedTuple):
    cache: Any  # holds every token that the model has read, the root too
    roots: Float[Array, "seats embed"]  # the model's final state at each root
    skipped: Int[Array, "seats"]  # tokens that passed while it was suspended, and were never read


class Growth(NamedTuple):
    cache: Any
    scores: tuple[Logits, ...]


class DraftModel(Drafter):
    name = "draft model"

    def __init__(self, model: Target) -> None:
        self.model = nnx.data(model)

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        return GrownShape.of(tree, depth=4, width=max(tree.nodes // 4, 2))

    def init_state(self, capacity: Capacity) -> State:
        roots = jnp.zeros((capacity.seats, self.model.hidden_size), jnp.float32)
        return State(self.model.empty_cache(capacity), roots, jnp.zeros(capacity.seats, jnp.int32))

    def observe(self, state: State, seen: Observation, context: DraftContext) -> State:
        """Reads the kept tokens and the one after them, whichever branch they came from."""
        sequences, rows = context.sequences, seen.tokens.shape[1] + 1
        skipped = jnp.where(seen.start == 0, 0, state.skipped[sequences.seats])
        count = (seen.count + 1) * sequences.active
        return self._read(state, sequences, seen.start, count, rows, skipped)

    def resume(self, state: State, missed: Array, context: DraftContext) -> State:
        """Reads the latest tokens only, and closes the gap before them."""
        sequences, count = context.sequences, jnp.minimum(missed, CATCH_UP_TOKENS)
        skipped = state.skipped[sequences.seats] + missed - count
        return self._read(
            state, sequences, sequences.lengths - count, count, CATCH_UP_TOKENS, skipped
        )

    def _read(
        self,
        state: State,
        sequences: Sequences,
        start: Array,
        count: Array,
        rows: int,
        skipped: Array,
    ) -> State:
        span, seats = (
            Span.causal(sequences.page_table, start - skipped, count, rows),
            sequences.seats,
        )
        output = self.model(self.model.embed(sequences.read(start, rows)), span, state.cache)
        roots = jnp.where(count[:, None] > 0, take(output.final, count - 1), state.roots[seats])
        return State(
            output.cache, state.roots.at[seats].set(roots), state.skipped.at[seats].set(skipped)
        )

    def propose(self, state: State, context: DraftContext) -> tuple[Proposal, State]:
        sequences, sampler, model = context.sequences, context.sampler, self.model
        temperature = sequences.sampling.temperature
        as_read = sequences.replace(lengths=sequences.lengths - state.skipped[sequences.seats])

        def expand(growth: Growth, tree: Tree, level: range, fanout: int) -> tuple[Growth, Picks]:
            span = tree.span(as_read, level.start)
            if level.start == 0:
                final, cache = state.roots[sequences.seats][:, None], growth.cache
            else:
                x = model.embed(tree.tokens[:, level.start :])
                final, _, cache = model(x, span, growth.cache)
            logits = _fit_vocabulary(model.logits(final, span.live), context.target.vocab_size)
            scores, keys = sampler.score(logits, tree, sequences), context.keys(tree, level.start)
            picks = sampler.pick(scores, span.live, temperature, keys, fanout)
            return Growth(cache, (*growth.scores, scores)), picks

        growth, proposal = grow_by_levels(context, expand, Growth(state.cache, ()))
        # Reranking prunes by the tokens drawn, after which they count as fixed choices.
        if isinstance(context.shape, TreeShape):
            drawn_from = to_probabilities(jnp.concatenate(growth.scores, axis=1), temperature)
            leaves = (0, 0), (0, context.shape.size - drawn_from.shape[1]), (0, 0)
            proposal = proposal._replace(probabilities=jnp.pad(drawn_from, leaves))
        return proposal, state._replace(cache=growth.cache)


def _fit_vocabulary(logits: Logits, size: int) -> Logits:
    """Vocabularies may differ by padding rows."""
    missing = (0, 0), (0, 0), (0, max(size - logits.shape[-1], 0))
    return jnp.pad(logits[..., :size], missing, constant_values=MASKED)


def load(
    draft: Checkpoint, target: Checkpoint, platform: Platform, precision: Precision
) -> Drafter:
    sizes = [outline_model(checkpoint.config)[0].vocab_size for checkpoint in (draft, target)]
    if draft.tokenizer and target.tokenizer:
        agree = draft.tokenizer.vocabulary() == target.tokenizer.vocabulary()
        fault = "have different tokenizers"
    else:
        agree = sizes[0] == sizes[1]
        fault = f"have {sizes[0]} and {sizes[1]} tokens, and no pair of tokenizers to compare"
    if not agree:
        raise CheckpointError(
            f"The draft model {show(draft.name)} and the target {show(target.name)} {fault}. "
            "Choose a smaller model of the target's family, or drafter='ngram'."
        )
    return DraftModel(load_model(draft, platform, precision))
