"""An engine for tests, which records its drafter's proposals and drafts only when told to."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.sequences import Sequences
from specjax.core.tree_shape import Shape
from specjax.drafters import guard
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.engine.core import EngineCore
from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.results import Result
from specjax.engine.policy.draft_shapes import PLAIN, DraftShapes
from specjax.engine.policy.policy import Plan, Policy
from specjax.models.target import Capacity
from specjax.ops.api import Platform


class RecordedProposal(NamedTuple):
    """One sequence's draft tree as the drafter proposed it, before any repair, without padding."""

    text: tuple[int, ...]  # the sequence's tokens when the proposal was made
    seed: int  # the low 32 bits of its request's seed
    tokens: np.ndarray
    parents: np.ndarray
    confidences: np.ndarray | None
    probabilities: np.ndarray | None


class _ProposalLog:
    def __init__(self) -> None:
        self.proposals: list[RecordedProposal] = []

    def record(self, sequences: Sequences, proposal: Proposal) -> None:
        """Records a batch's proposals. Rows of padding, which have length 0, are skipped."""
        sequences, proposal = jax.device_get((sequences, proposal))
        for row in np.flatnonzero(sequences.lengths).tolist():
            self.proposals.append(_proposal_of_row(sequences, proposal, row))


def _proposal_of_row(sequences: Sequences, proposal: Proposal, row: int) -> RecordedProposal:
    num_nodes = max(int(proposal.tree.count[row]), 1)  # the root is always kept

    def nodes_of(array: jax.Array) -> np.ndarray:
        return np.asarray(array[row, :num_nodes])

    return RecordedProposal(
        text=tuple(sequences.tokens[row, : sequences.lengths[row]].tolist()),
        seed=int(sequences.sampling.seed[row, 0]),
        tokens=nodes_of(proposal.tree.tokens),
        parents=nodes_of(proposal.tree.parents),
        confidences=None if proposal.confidences is None else nodes_of(proposal.confidences),
        probabilities=None if proposal.probabilities is None else nodes_of(proposal.probabilities),
    )


class _Spy(Drafter):
    """Wraps `drafter`: has it draft in `shape` alone, and sends each proposal to `log`."""

    def __init__(self, drafter: Drafter, shape: Shape, log: _ProposalLog) -> None:
        self.drafter = drafter
        self.shape = nnx.static(shape)
        self.log = log
        self.reads_states = drafter.reads_states
        self.lookahead = guard.lookahead_of(drafter)
        self.scratch_slots = drafter.scratch_slots

    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps()

    def default_shapes(self) -> tuple[Shape, ...]:
        return (self.shape,)

    def init_state(self, capacity: Capacity) -> Any:
        return self.drafter.init_state(capacity)

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        return guard.observe(self.drafter, state, seen, context)

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        context = dataclasses.replace(context, least_chance=0.0)
        proposal, state = guard.propose_unrepaired(self.drafter, state, context)
        jax.debug.callback(self.log.record, context.sequences, proposal)
        return proposal, state


class _ScriptedPolicy(Policy):
    """Cycles through `drafting`, which says whether each round drafts. No tree is trimmed."""

    def __init__(self, shapes: DraftShapes, drafting: Sequence[bool]) -> None:
        super().__init__(shapes)
        self._drafting = itertools.cycle(drafting)

    def plan(self, lengths: Sequence[int], bucket: int, is_mixed: bool = False) -> Plan:
        shape = self.shapes.shapes[-1] if next(self._drafting) else PLAIN
        num_costs = self.shapes.num_costs(shape, bucket)
        costs = np.ones(num_costs, np.float32) if num_costs else None
        return Plan(shape, costs)


class WatchedEngine:
    def __init__(
        self, target: Checkpoint, drafter: Drafter, shape: Shape, platform: Platform, **options: Any
    ) -> None:
        self._log = _ProposalLog()
        spy = _Spy(drafter, shape, self._log)
        self._engine = Engine(target, drafter=spy, platform=platform, **options)

    def run(
        self, requests: Sequence[Request], drafting: Sequence[bool] = (True,)
    ) -> tuple[list[Result], list[RecordedProposal]]:
        """Answers `requests`, and returns the results with every proposal that was made.

        `drafting` is a repeating pattern that says whether each round drafts. In the other rounds
        the drafter is suspended.
        """

        def follow_script(core: EngineCore) -> None:
            planner = core.scheduler.planner
            planner.policy = _ScriptedPolicy(planner.shapes, drafting)

        self._engine.with_core(follow_script)
        self._log.proposals = []
        results = self._engine.generate(list(requests))
        jax.effects_barrier()
        return results, self._log.proposals
