"""One round of speculative decoding. It never asks which drafter, target or platform it has."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.arrays import take
from specjax.core.packing import Metadata, PackedMetadata
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape
from specjax.decode import trimming
from specjax.decode.sequence_table import RoundRows
from specjax.decode.state import DeviceState, Models
from specjax.drafters import guard
from specjax.drafters.protocol import Checked, DraftContext, Observation, Proposal
from specjax.models.target import ImageEmbeddings, States
from specjax.ops.api import Logits, Sampler
from specjax.rules import guard as rule_guard
from specjax.rules.protocol import AcceptResult, Rule, RuleContext


@dataclass(frozen=True)
class RoundConfig:
    """The static choices of a round."""

    shape: Shape
    context: int  # the most tokens that a sequence of its batch can hold
    page_size: int
    rule: Rule
    sampler: Sampler
    trims: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the tree is only its root. The drafter is then suspended, and is not called."""
        return self.shape.size == 1

    def draft_context(
        self, models: Models, state: DeviceState, sequences: Sequences
    ) -> DraftContext:
        return DraftContext(
            sequences=sequences,
            shape=self.shape,
            target=models.target,
            target_cache=state.kv_cache,
            sampler=self.sampler,
            shares_noise=self.rule.reproduces_plain,
            least_chance=trimming.LEAST_CHANCE if self.trims else 0.0,
            unrolls_loops=self.sampler.unrolls_loops,
        )


class RoundInputs(NamedTuple):
    rows: RoundRows
    costs: trimming.Costs | None  # with which to trim the drafts
    max_nodes: Int[Array, "batch"] | None = None  # that trimming may keep of each tree


class RoundOutput(NamedTuple):
    tokens: Int[Array, "batch path"]  # the accepted drafts, the target's own token, then filler
    num_tokens: Int[Array, "batch"]  # 0 for a padding row
    path: Int[Array, "batch path"]  # the node whose logits gave each token
    tree: Tree
    logits: Logits


class Drafted(NamedTuple):
    sequences: Sequences
    proposal: Proposal
    tree: Tree  # the proposal's, trimmed


class PassInputs(NamedTuple):
    """What the target runs on."""

    tokens: Int[Array, "batch rows"]
    metadata: Metadata
    images: ImageEmbeddings | None = None


class Scored(NamedTuple):
    """What the target computed at each node of a tree."""

    metadata: Metadata  # of the pass; if it is packed, the trees are its first group
    final: States
    taps: tuple[States, ...]
    logits: Logits


class Committed(NamedTuple):
    sequences: Sequences  # with the new tokens
    seen: Observation


def decode_round(
    config: RoundConfig, models: Models, state: DeviceState, inputs: RoundInputs
) -> tuple[DeviceState, RoundOutput]:
    state, drafted = draft(config, models, state, inputs)
    state, scored = score(models, state, drafted)
    result = accept(config, drafted, scored.logits)
    state, committed, output = commit(config, models, state, drafted, scored, result)
    return observe_round(config, models, state, committed), output


def draft(
    config: RoundConfig, models: Models, state: DeviceState, inputs: RoundInputs
) -> tuple[DeviceState, Drafted]:
    state, sequences = _read_batch(config, state, inputs.rows)
    context = config.draft_context(models, state, sequences)
    if config.is_plain:
        proposal, _ = models.hidden_state_buffer.propose(None, context)
        return state, Drafted(sequences, proposal, proposal.tree)

    proposal, drafter_state = guard.propose(models.drafter, state.drafter, context)
    if not config.rule.gets_probabilities:
        proposal = proposal._replace(probabilities=None)
    tree = proposal.tree
    if inputs.costs is not None:
        if inputs.max_nodes is not None:
            tree = tree.replace(count=jnp.minimum(tree.count, inputs.max_nodes))
        offered = proposal._replace(tree=tree)
        tree = trimming.trim(offered, state.calibration, inputs.costs, sequences)
    return state._replace(drafter=drafter_state), Drafted(sequences, proposal, tree)


def tree_pass(drafted: Drafted) -> PassInputs:
    return PassInputs(drafted.tree.tokens, drafted.tree.attention_metadata(drafted.sequences))


def score(models: Models, state: DeviceState, drafted: Drafted) -> tuple[DeviceState, Scored]:
    """Runs the target on every node at once."""
    target = models.target
    tokens, metadata, _ = tree_pass(drafted)
    final, taps, kv_cache = target(tokens, metadata, state.kv_cache, models.drafter.taps())
    logits = target.logits(final, metadata.live)
    return state._replace(kv_cache=kv_cache), Scored(metadata, final, taps, logits)


def accept(config: RoundConfig, drafted: Drafted, logits: Logits) -> AcceptResult:
    probabilities = drafted.proposal.probabilities
    context = RuleContext(drafted.tree, logits, drafted.sequences, config.sampler, probabilities)
    return rule_guard.accept(config.rule, context)


def commit(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    drafted: Drafted,
    scored: Scored,
    result: AcceptResult,
) -> tuple[DeviceState, Committed, RoundOutput]:
    """Keeps the accepted path in the KV cache, and appends its tokens to the sequences."""
    sequences, proposal, tree = drafted
    path = tree.path_to(result.node, config.shape.depth + 1)
    accepted = take(tree.depths, result.node)
    count = (accepted + 1) * sequences.active
    kept, final, taps = jax.tree.map(
        lambda nodes: take(nodes, path), (tree.tokens, scored.final, scored.taps)
    )
    is_draft = jnp.arange(path.shape[1]) < accepted[:, None]
    emitted = jnp.where(is_draft, jnp.roll(kept, -1, axis=1), result.token[:, None])

    # Chunks of prompts that shared the pass are kept whole.
    paths = (path, None) if isinstance(scored.metadata, PackedMetadata) else path
    state = state._replace(
        kv_cache=models.target.commit(state.kv_cache, scored.metadata, paths),
        sequences=state.sequences.append(sequences, emitted, count),
    )
    if config.trims and not config.is_plain:
        calibration = trimming.learn(state.calibration, proposal, sequences, emitted, count)
        state = state._replace(calibration=calibration)

    checked = Checked(tree, scored.logits, path)
    seen = Observation(kept, sequences.root_positions, count, final, taps, checked)
    output = RoundOutput(emitted, count, path, tree, scored.logits)
    return state, Committed(sequences.extend(emitted, count), seen), output


def observe_round(
    config: RoundConfig, models: Models, state: DeviceState, committed: Committed
) -> DeviceState:
    """Shows the kept tokens to the drafter or, while it is suspended, buffers their states."""
    sequences, seen = committed
    if not config.is_plain:
        return observe(config, models, state, sequences, seen)
    context = config.draft_context(models, state, sequences)
    buffered = models.hidden_state_buffer.observe(state.buffered_states, seen, context)
    return state._replace(buffered_states=buffered)


def observe(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    sequences: Sequences,
    seen: Observation,
) -> DeviceState:
    context = config.draft_context(models, state, sequences)
    return state._replace(drafter=guard.observe(models.drafter, state.drafter, seen, context))


def resume_drafter(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    rows: RoundRows,
    missed: Int[Array, "batch"],
) -> DeviceState:
    """Shows the drafter the latest of the tokens that it `missed` while it was suspended."""
    state, sequences = _read_batch(config, state, rows)
    missed = missed * sequences.active
    seen = models.hidden_state_buffer.recall(state.buffered_states, sequences, missed)
    return observe(config, models, state, sequences, seen)


def _read_batch(
    config: RoundConfig, state: DeviceState, rows: RoundRows
) -> tuple[DeviceState, Sequences]:
    table = state.sequences.with_new_pages(rows)
    pages = -(-config.context // config.page_size)
    return state._replace(sequences=table), table.read_unfinished(rows.seats, config.context, pages)
