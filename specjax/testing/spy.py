"""An engine whose drafter is watched, and is suspended on demand."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from specjax.checkpoints.checkpoint import Checkpoint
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
    """A sequence's live nodes as the drafter gave them, before any repair."""

    text: tuple[int, ...]
    seed: int
    tokens: np.ndarray
    parents: np.ndarray
    confidences: np.ndarray | None
    probabilities: np.ndarray | None


class _Log:
    def __init__(self) -> None:
        self.sightings: list[RecordedProposal] = []

    def note(self, sequences: Any, proposal: Proposal) -> None:
        sequences, (tree, *optional) = jax.device_get((sequences, proposal))
        for row in np.flatnonzero(sequences.lengths):
            text = tuple(sequences.tokens[row, : sequences.lengths[row]].tolist())
            arrays = tree.tokens, tree.parents, *optional[::-1]
            live: Any = [None if a is None else a[row, : max(tree.count[row], 1)] for a in arrays]
            self.sightings.append(
                RecordedProposal(text, int(sequences.sampling.seed[row, 0]), *live)
            )


class _Spy(Drafter):
    def __init__(self, drafter: Drafter, shape: Shape, log: _Log) -> None:
        self.drafter, self.shape, self.log = drafter, nnx.static(shape), log
        self.reads_states, self.lookahead = drafter.reads_states, guard.lookahead_of(drafter)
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
        jax.debug.callback(self.log.note, context.sequences, proposal)
        return proposal, state


class _ScriptedPolicy(Policy):
    """Drafts in the rounds for which `drafting` is true, over and over, and trims nothing."""

    def __init__(self, shapes: DraftShapes, drafting: Sequence[bool]) -> None:
        super().__init__(shapes)
        self._drafting = itertools.cycle(drafting)

    def plan(self, lengths: Sequence[int], bucket: int, is_mixed: bool = False) -> Plan:
        shape = self.shapes.shapes[-1] if next(self._drafting) else PLAIN
        num_costs = self.shapes.num_costs(shape, bucket)
        return Plan(shape, np.ones(num_costs, np.float32) if num_costs else None)


class WatchedEngine:
    def __init__(
        self, target: Checkpoint, drafter: Drafter, shape: Shape, platform: Platform, **options: Any
    ) -> None:
        self._log = _Log()
        spy = _Spy(drafter, shape, self._log)
        self._engine = Engine(target, drafter=spy, platform=platform, **options)

    def run(
        self, requests: Sequence[Request], drafting: Sequence[bool] = (True,)
    ) -> tuple[list[Result], list[RecordedProposal]]:
        """`drafting` says, round by round and over again, whether the drafter is awake."""

        def follow_script(core: EngineCore) -> None:
            planner = core.scheduler.planner
            planner.policy = _ScriptedPolicy(planner.shapes, drafting)

        self._engine.with_core(follow_script)
        self._log.sightings = []
        results = self._engine.generate(list(requests))
        jax.effects_barrier()
        return results, self._log.sightings
