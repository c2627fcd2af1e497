"""A small language model with the target's tokenizer (Leviathan et al. 2023, arXiv 2211.17192)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import MASKED, take, to_probabilities
from specjax.core.errors import CheckpointError, show
from specjax.core.platform import Logits, Platform
from specjax.core.shape import TreeShape
from specjax.core.span import Span
from specjax.core.tree import Tree
from specjax.drafters.growth import Candidates, grow_tree
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.loading import Precision, load_model, outline_model
from specjax.models.target import Capacity, Target


class State(NamedTuple):
    cache: Any  # holds every committed token, the root too
    roots: Float[Array, "seats embed"]  # the model's final state at each root


class Growth(NamedTuple):
    cache: Any
    scores: tuple[Logits, ...]


class DraftModel(Drafter):
    def __init__(self, model: Target) -> None:
        self.model = nnx.data(model)

    def default_shape(self) -> TreeShape:
        return TreeShape.chain(3)

    def init_state(self, capacity: Capacity) -> State:
        roots = jnp.zeros((capacity.seats, self.model.hidden_size), jnp.float32)
        return State(self.model.empty_cache(capacity), roots)

    def observe(self, state: State, seen: Observation, context: DraftContext) -> State:
        """Reads the kept tokens and the one after them, whichever branch they came from."""
        sequences, rows = context.sequences, seen.tokens.shape[1] + 1
        span = Span.causal(
            sequences.page_table, seen.start, (seen.count + 1) * sequences.active, rows
        )
        output = self.model(self.model.embed(sequences.read(seen.start, rows)), span, state.cache)
        return State(
            output.cache, state.roots.at[sequences.seats].set(take(output.final, seen.count))
        )

    def propose(self, state: State, context: DraftContext) -> tuple[Proposal, State]:
        sequences, sampler, model = context.sequences, context.sampler, self.model
        temperature = sequences.sampling.temperature

        def expand(
            growth: Growth, tree: Tree, level: range, fanout: int
        ) -> tuple[Growth, Candidates]:
            span = tree.span(sequences, level.start)
            if level.start == 0:
                final, cache = state.roots[sequences.seats][:, None], growth.cache
            else:
                final, _, cache = model(
                    model.embed(tree.tokens[:, level.start :]), span, growth.cache
                )
            logits = _fit_vocabulary(model.logits(final, span.live), context.target.vocab_size)
            scores = sampler.score(logits, tree, sequences)
            picks = sampler.pick(scores, temperature, context.keys(tree, level.start), fanout)
            return Growth(cache, (*growth.scores, scores)), picks

        growth, tree = grow_tree(context, expand, Growth(state.cache, ()))
        probabilities = to_probabilities(jnp.concatenate(growth.scores, axis=1), temperature)
        leaves = (0, 0), (0, tree.size - probabilities.shape[1]), (0, 0)
        return Proposal(tree, jnp.pad(probabilities, leaves)), State(growth.cache, state.roots)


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
