"""Asks the policy for each round's plan, and keeps several hosts to the same one."""

from collections.abc import Sequence

import numpy as np

from specjax.core.parallel.hosts import Hosts
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.policy.policy import Plan, Policy

# An exchange between hosts waits for the round that is under way, so exchanges are rare.
_ROUNDS_PER_AGREEMENT = 8
# Where each row takes time, a grammar's long runs would slow the free requests beside it. So it
# gets about as many nodes there as a free request does.
_NODES_BESIDE_FREE = 2
_NEVER_PAYS = 1e30  # as the cost of a round


class Planner:
    """The policy goes by the clock, so on several hosts only the first may ask it."""

    def __init__(self, shapes: DraftShapes, hosts: Hosts) -> None:
        self.shapes = shapes
        self._hosts = hosts
        self.reset()

    def reset(self) -> None:
        """Forgets what the policy has learned."""
        self.policy = Policy(self.shapes)
        # The plans of the next rounds, by their batch's bucket and whether they are mixed.
        self._agreed: dict[tuple[int, bool], list[Plan]] = {}

    def plan(self, lengths: Sequence[int], bucket: int, is_mixed: bool = False) -> Plan:
        if not self._hosts.several or len(self.shapes.for_batch(bucket)) == 1:
            return self.policy.plan(lengths, bucket, is_mixed)
        plans = self._agreed.setdefault((bucket, is_mixed), [])
        if not plans:
            plans += [self._agree(lengths, bucket, is_mixed)] * _ROUNDS_PER_AGREEMENT
        return plans.pop()

    def plan_mixed(self, lengths: Sequence[int], bucket: int, padded_bucket: int) -> Plan:
        """For a round that shares its pass with prompts, and is padded to `padded_bucket`."""
        plan = self.plan(lengths, bucket, is_mixed=True)
        if plan.shape.size == 1:
            return plan
        shape = self.shapes.for_mixed_step()[-1]
        if plan.costs is None:
            return Plan(shape, None)
        # The table of costs is cut or padded to the mixed program's size. No draft reaches the
        # padding, since the batch itself is no larger than before.
        entries = np.arange(self.shapes.num_costs(shape, padded_bucket))
        return Plan(shape, plan.costs.take(entries, mode="clip"))

    def for_grammars(
        self, plan: Plan, requests: Sequence[RequestState], bucket: int
    ) -> tuple[Plan, int]:
        """The plan for a round in which some requests follow a grammar, and their most nodes."""
        has_free = any(request.constraint is None for request in requests)
        if has_free and self.shapes.trims and not self.shapes.free_rows:
            return plan, min(plan.shape.size, _NODES_BESIDE_FREE)
        if len(self.shapes.for_batch(bucket)) > 1:
            forced_tokens = sum(request.num_forced_tokens() for request in requests)
            plan = self._with_room_for(forced_tokens // len(requests), plan, bucket)
        return plan, plan.shape.size

    def _with_room_for(self, forced_tokens: int, plan: Plan, bucket: int) -> Plan:
        """Deepens a plan for tokens that grammars force, since those always pay.

        Where drafts are trimmed, the drafter gets no more nodes than in `plan`.
        """
        shapes = self.shapes.for_batch(bucket)
        larger = shapes[shapes.index(plan.shape) :]
        deepest = max(larger, key=lambda shape: shape.depth)
        shape = next((each for each in larger if each.depth >= forced_tokens), deepest)
        if shape == plan.shape:
            return plan
        costs = np.full(self.shapes.num_costs(shape, bucket), _NEVER_PAYS, np.float32)
        if not len(costs):
            return Plan(shape, None)
        known = np.ones(1) if plan.costs is None else plan.costs
        costs[: len(known)] = known
        return Plan(shape, costs)

    def record(
        self,
        plan: Plan,
        outputs: Sequence[SequenceOutput],
        seconds: float,
        resume_seconds: float,
        others_wait: bool,
    ) -> None:
        if self._hosts.leads:
            self.policy.record(plan, outputs, seconds, resume_seconds, others_wait)

    def warm_up(self, buckets: Sequence[int]) -> None:
        """Compiles the exchange by which hosts agree on a plan for each of these buckets."""
        for bucket in buckets:
            self._hosts.broadcast((np.int32(0), self._blank_costs(bucket)))

    def _blank_costs(self, bucket: int) -> np.ndarray:
        return np.zeros(bucket * self.shapes.for_batch(bucket)[-1].size, np.float32)

    def _agree(self, lengths: Sequence[int], bucket: int, is_mixed: bool) -> Plan:
        shapes = self.shapes.for_batch(bucket)
        plan = Plan(shapes[0], None)
        if self._hosts.leads:
            plan = self.policy.plan(lengths, bucket, is_mixed)
        costs = self._blank_costs(bucket)
        if plan.costs is not None:
            costs[: len(plan.costs)] = plan.costs
        choice, costs = self._hosts.broadcast((np.int32(shapes.index(plan.shape)), costs))
        shape = shapes[choice]
        count = self.shapes.num_costs(shape, bucket)
        return plan._replace(shape=shape, costs=costs[:count] if count else None)
