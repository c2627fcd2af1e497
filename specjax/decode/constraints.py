"""The second half of a round in which some sequences follow a grammar.

The host has rebuilt their trees, and has found the tokens that may follow each node.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, UInt32

from specjax.core.tree import Tree
from specjax.decode.round import (
    Drafted,
    RoundConfig,
    RoundOutput,
    Scored,
    accept,
    commit,
    observe_round,
    score,
)
from specjax.decode.state import DeviceState, Models
from specjax.ops.api import Logits
from specjax.rules.lossless import Match
from specjax.rules.protocol import AcceptResult, RuleContext

WORD_BITS = 32
# Far below a token that a sampling option bans, so that the grammar wins over every option. It
# stays so, and stays finite, under the strongest bias and repetition penalty.
FORBIDDEN = -1e35


class Constraints(NamedTuple):
    tree: Tree  # takes the place of the drafter's
    masks: UInt32[Array, "batch nodes words"]  # bit t % 32 of word t // 32 allows token t
    is_constrained: Bool[Array, "batch"]
    wants_raw_logits: Bool[Array, "batch"]  # for raw log-probabilities


class MaskedLogits(NamedTuple):
    logits: Logits
    is_constrained: Bool[Array, "batch"]


def verify_constrained(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    drafted: Drafted,
    constraints: Constraints,
) -> tuple[DeviceState, RoundOutput]:
    """All of a round that follows `draft`."""
    state, drafted, scored, masked = score_constrained(config, models, state, drafted, constraints)
    result = accept_constrained(config, drafted, masked)
    state, committed, output = commit(config, models, state, drafted, scored, result)
    return observe_round(config, models, state, committed), output


def score_constrained(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    drafted: Drafted,
    constraints: Constraints,
) -> tuple[DeviceState, Drafted, Scored, MaskedLogits]:
    drafted = drafted._replace(tree=constraints.tree)
    state, scored = score(models, state, drafted)
    masked = apply_masks(scored.logits, constraints.masks)
    reported = jnp.where(constraints.wants_raw_logits[:, None, None], scored.logits, masked)
    scored = scored._replace(logits=reported)
    return state, drafted, scored, MaskedLogits(masked, constraints.is_constrained)


def accept_constrained(config: RoundConfig, drafted: Drafted, masked: MaskedLogits) -> AcceptResult:
    """A sequence with a grammar gets `Match`.

    Its rebuilt tree was not sampled from the drafter, and a lossy rule might leave the grammar.
    """
    by_rule = accept(config, drafted, masked.logits)
    if config.rule.reproduces_plain:
        return by_rule
    context = RuleContext(drafted.tree, masked.logits, drafted.sequences, config.sampler)
    matched = Match().accept(context)
    return jax.tree.map(
        lambda own, other: jnp.where(masked.is_constrained, own, other), matched, by_rule
    )


def apply_masks(logits: Logits, masks: UInt32[Array, "batch nodes words"]) -> Logits:
    """A sum, so that logits that are not finite stay so."""
    vocab_size = logits.shape[-1]
    padded = jnp.pad(logits, ((0, 0), (0, 0), (0, -vocab_size % WORD_BITS)))
    bits = np.uint32(1) << np.arange(WORD_BITS, dtype=np.uint32)
    penalties = jnp.where((masks[..., None] & bits) > 0, 0, FORBIDDEN)
    masked = padded.reshape(penalties.shape) + penalties
    return masked.reshape(padded.shape)[..., :vocab_size]
