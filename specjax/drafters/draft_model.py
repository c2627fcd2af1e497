"""A small language model with the target's tokenizer (Leviathan et al. 2023, arXiv 2211.17192)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.arrays import MASKED, take
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.growth.drawn import grow
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.load import abstract_model, load_model
from specjax.models.loading.precision import Precision
from specjax.models.registry import find_family
from specjax.models.target import Capacity, Target
from specjax.ops.api import Logits, Platform
from specjax.utils.errors import CheckpointError, show


class DraftModelState(NamedTuple):
    cache: Any  # the KV cache of every observed token, and of the root
    roots: Float[Array, "seats embed"]  # the draft model's final hidden state at each root
    skipped: Int[Array, "seats"]  # how many tokens were never observed, because of suspensions


class DraftModel(Drafter):
    name = "draft model"
    reads_states = False
    lookahead = 0
    borrows_head = False

    def __init__(self, model: Target) -> None:
        self.model = nnx.data(model)

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        return GrownShape.of(tree, depth=4, width=max(tree.nodes // 4, 2))

    def init_state(self, capacity: Capacity) -> DraftModelState:
        return DraftModelState(
            cache=self.model.empty_cache(capacity),
            roots=jnp.zeros((capacity.seats, self.model.hidden_size), jnp.float32),
            skipped=jnp.zeros(capacity.seats, jnp.int32),
        )

    def observe(
        self, state: DraftModelState, seen: Observation, context: DraftContext
    ) -> DraftModelState:
        """Runs the model on the kept tokens and the one after them, which is the next root.

        The kept tokens are processed again even if they were drafted, since a tree's nodes are not
        in the slots of their positions.
        """
        sequences = context.sequences
        seats = sequences.seats
        rows = seen.tokens.shape[1] + 1
        count = (seen.count + 1) * sequences.active
        skipped = seen.all_skipped(state.skipped[seats])
        metadata = sequences.attention_metadata(seen.start - skipped, count, rows)
        output = self.model(sequences.read(seen.start, rows), metadata, state.cache)
        roots = state.roots.at[seats].set(take(output.final, count - 1))
        return DraftModelState(output.cache, roots, state.skipped.at[seats].set(skipped))

    def propose(
        self, state: DraftModelState, context: DraftContext
    ) -> tuple[Proposal, DraftModelState]:
        sequences = context.sequences
        skipped = state.skipped[sequences.seats]

        def next_logits(cache: Any, tree: Tree, level: range) -> tuple[Any, Logits]:
            metadata = tree.attention_metadata(sequences, level.start, behind=skipped)
            if level.start == 0:
                final = state.roots[sequences.seats][:, None]
            else:
                final, _, cache = self.model(tree.tokens[:, level.start :], metadata, cache)
            logits = self.model.logits(final, metadata.live)
            return cache, _fit_vocabulary(logits, context.target.vocab_size)

        cache, proposal = grow(context, next_logits, state.cache)
        return proposal, state._replace(cache=cache)


def _fit_vocabulary(logits: Logits, size: int) -> Logits:
    """Cuts or pads the logits to `size`, since models may pad one vocabulary differently."""
    missing = max(size - logits.shape[-1], 0)
    return jnp.pad(logits[..., :size], ((0, 0), (0, 0), (0, missing)), constant_values=MASKED)


def is_model(draft: Checkpoint) -> bool:
    return find_family(draft.config) is not None


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> dict[str, StoredTensor] | None:
    if not is_model(draft):
        return None
    _, specs = abstract_model(draft.config)
    return dummy_tensors(specs.shapes, draft.config)


def load(
    draft: Checkpoint, target: Checkpoint, platform: Platform, precision: Precision, /
) -> Drafter:
    draft_model, _ = abstract_model(draft.config)
    target_model, _ = abstract_model(target.config)
    if draft_model.recurrent:
        raise CheckpointError(
            f"{show(draft.name)} has recurrent layers, so it cannot be a draft model. Use "
            "drafter='auto', or borrow its MTP module with Draft('mtp', original=...)."
        )
    if draft_model.vision:
        raise CheckpointError(
            f"{show(draft.name)} reads pages, but a draft model is given only text. Use "
            "drafter='auto'."
        )
    if draft.tokenizer and target.tokenizer:
        agree = draft.tokenizer.vocabulary() == target.tokenizer.vocabulary()
        fault = "have different tokenizers"
    else:
        agree = draft_model.vocab_size == target_model.vocab_size
        sizes = f"{draft_model.vocab_size} and {target_model.vocab_size}"
        fault = f"have {sizes} tokens, and no pair of tokenizers to compare"
    if not agree:
        raise CheckpointError(
            f"The draft model {show(draft.name)} and the target {show(target.name)} {fault}. "
            "Choose a smaller model of the target's family, or drafter='ngram'."
        )
    return DraftModel(load_model(draft, platform, precision))
