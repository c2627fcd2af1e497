"""The draft-budget policy: before each round, the shape that should give the most tokens a second.

Shapes extend one another, so the acceptance of each node, with the measured cost of each shape,
prices them all. Trials of the shapes not in use keep those figures fresh, within an allowance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.core.tree_shape import Shape
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.policy.cost_model import RoundCosts
from specjax.engine.policy.draft_shapes import DraftShapes

# Python is slow after a pass has emptied the caches, so decisions wait for this many rounds.
_REVIEW_ROUNDS, _SHORT_TRIAL, _LONGEST_TRIAL = 6, 2, 24
# The share of time that trials may lose, and how much of a round must be saved up for one.
_ALLOWANCE, _TRIAL_PRICE = 0.01, 0.15
_WORTH_A_TRIAL = 0.85  # of the best payoff, for a smaller shape
_REGRET = 1.5  # the rounds that another shape must have been able to save
# A drafter that costs little is given time to learn: at first, this many tokens over √rounds.
_HOPE = 0.5
# A batch lasts as long as its slowest sequence, so drafts for the others earn less.
_BATCH_SURCHARGE, _LEAST_EVENNESS = 1.3, 0.25
_FADING, _LEAST_WEIGHT = 0.85, 4.0


class Plan(NamedTuple):
    shape: Shape
    costs: np.ndarray | None  # by the number of drafts in the batch, if the round is to trim


class Policy:
    """Costs depend on the batch and the context, so each class of them is learned apart."""

    def __init__(self, menu: DraftShapes) -> None:
        self._menu, self._acceptance = menu, _Acceptance(max(s.size for s in menu.shapes))
        self._choosers: dict[tuple[int, ...], _Chooser] = {}

    def plan(self, lengths: Sequence[int], bucket: int) -> Plan:
        if len(self._menu.shapes) == 1:
            return Plan(self._menu.shapes[0], None)
        batch = len(lengths)
        key = bucket, (batch - 1).bit_length(), (sum(lengths) // batch >> 9).bit_length()
        if key not in self._choosers:
            self._choosers[key] = _Chooser(self._menu, bucket, self._acceptance)
        self._chooser = self._choosers[key]
        return self._chooser.plan(batch)

    def record(
        self,
        advances: Sequence[SequenceOutput],
        seconds: float,
        resuming: float,
        queued: bool = False,
        shape: Shape | None = None,
    ) -> None:
        """Takes a round's results, and the seconds that waking the drafter took.

        `queued` says whether other sequences wait for a seat. A round that was sent early may have
        a `shape` that is no longer the plan, and then does not count.
        """
        if len(self._menu.shapes) > 1 and shape in (None, self._chooser.shape):
            self._chooser.record(advances, seconds, resuming, queued)


class _Acceptance:
    """For each node by its number, the running shares of rounds that checked and accepted it."""

    def __init__(self, nodes: int) -> None:
        self.checked, self.accepted, self._weights = np.zeros((3, nodes))
        self.drafting_rounds = 1

    def count(self, advances: Sequence[SequenceOutput], rounds: int, size: int) -> None:
        checked = (np.arange(size)[:, None] <= [each.drafted for each in advances]).sum(axis=1)
        accepted = np.bincount([n for each in advances for n in (0, *each.nodes)], minlength=size)
        self.drafting_rounds += rounds * (size > 1)
        self._weights[self._weights > _LEAST_WEIGHT] *= _FADING
        self._weights[:size] += rounds
        for shares, counts in ((self.checked, checked), (self.accepted, accepted)):
            shares[:size] += (
                (counts / len(advances) - shares[:size]) * rounds / self._weights[:size]
            )


class _Evenness:
    """The median sequence's accepted drafts, as a share of the mean.

    Unless others wait for the seats, a few sequences that race ahead end the batch no sooner.
    """

    def __init__(self) -> None:
        self.share, self._gains = 1.0, np.zeros(0)

    def count(
        self, advances: Sequence[SequenceOutput], rounds: int, batch: int, queued: bool
    ) -> None:
        if queued or batch < 3:
            self.share = 1.0
        elif len(advances) == rounds * batch:
            gains = np.reshape([len(each.nodes) for each in advances], (rounds, batch)).sum(axis=0)
            self._gains = gains + (_FADING * self._gains if len(self._gains) == batch else 1)
            self.share = min(float(np.median(self._gains) / max(self._gains.mean(), 1e-9)), 1)


class _Chooser:
    def __init__(self, menu: DraftShapes, bucket: int, acceptance: _Acceptance) -> None:
        self._shapes, self._trims, self._bucket = menu.for_batch(bucket), menu.trims, bucket
        self._acceptance, self._costs = acceptance, RoundCosts(len(self._shapes))
        self._hope, self._evenness = _HOPE * menu.one_serves_all, _Evenness()
        # They differ during a trial. The smallest draft loses least if the drafter is useless.
        self._settled = self._choice = 1
        self._last_used, self._rounds, self._trial_rounds = [0] * len(self._shapes), 0, 0
        self._credit = self._regret = 0.0  # in rounds
        self._begin(_REVIEW_ROUNDS if menu.one_serves_all and bucket == 1 else _SHORT_TRIAL + 1)

    def _begin(self, length: int) -> None:
        self._length, self._left = length, length
        self._advances: list[SequenceOutput] = []
        self._plans: dict[int, Plan] = {}

    @property
    def shape(self) -> Shape:
        return self._shapes[self._choice]

    def plan(self, batch: int) -> Plan:
        if batch not in self._plans:
            shape, costs = self.shape, None
            if self._trims and shape.size > 1:
                rows = batch + np.arange(self._bucket * (shape.size - 1) + 1)
                costs = self._costs.seconds(self._choice, rows, hopeful=True).astype(np.float32)
                if batch > 1:
                    surcharge = _BATCH_SURCHARGE / max(self._evenness.share, _LEAST_EVENNESS)
                    costs = costs[0] + surcharge * np.maximum(costs - costs[0], 0)
            self._plans[batch] = Plan(shape, costs)
        return self._plans[batch]

    def record(
        self, advances: Sequence[SequenceOutput], seconds: float, resuming: float, queued: bool
    ) -> None:
        batch, size = len(advances), self.shape.size
        rows = batch + sum(each.drafted for each in advances) if self._trims else batch * size
        self._costs.record(self._choice, rows, seconds)
        self._credit = min(self._credit + _ALLOWANCE, 1) - resuming / max(seconds, 1e-9)
        self._advances += advances
        self._left -= 1
        if not self._left:
            self._acceptance.count(self._advances, self._length, size)
            if size > 1:
                self._evenness.count(self._advances, self._length, batch, queued)
            self._costs.review()
            self._review([self._payoff(index, batch) for index in range(len(self._shapes))])

    def _payoff(self, index: int, batch: int) -> float:
        """Tokens a second for each sequence; nothing until the shape has been timed."""
        if not self._costs.known(index):
            return 0.0
        size, acceptance = self._shapes[index].size, self._acceptance
        rows = batch * (acceptance.checked[:size].sum() if self._trims else size)
        hope = self._hope / acceptance.drafting_rounds**0.5 / batch if size > 1 else 0
        tokens = 1 + self._evenness.share * acceptance.accepted[1:size].sum() + hope
        return float(tokens / self._costs.seconds(index, rows))

    def _review(self, payoffs: list[float]) -> None:
        trial_goes_on = self._charge_trial(payoffs)
        self._rounds += self._length
        self._last_used[self._choice] = self._rounds
        if self._resettle(payoffs) or not trial_goes_on:
            self._choice = self._next_trial(payoffs)
        self._begin(_REVIEW_ROUNDS if self._choice == self._settled else _SHORT_TRIAL)

    def _charge_trial(self, payoffs: list[float]) -> bool:
        """Whether a trial should go on. A larger shape needs many rounds to show its acceptance."""
        if self._choice == self._settled:
            self._trial_rounds = 0
            return False
        self._trial_rounds += self._length
        loss = payoffs[self._settled] / payoffs[self._choice] - 1
        if self._choice or self._last_used[0]:  # plain must be timed once anyway
            self._credit -= self._length * max(loss, 0.02)
        unproven = self._choice > self._settled and self._trial_rounds < _LONGEST_TRIAL
        return unproven and (loss < 0 or self._credit > 0)

    def _resettle(self, payoffs: list[float]) -> bool:
        """Moves to the best shape once staying has cost enough, and says whether it did."""
        settled = payoffs[self._settled]
        runner_up = max(payoff for i, payoff in enumerate(payoffs) if i != self._settled)
        self._regret = max(self._regret + self._length * (runner_up / settled - 1), 0)
        if moves := self._regret > _REGRET and runner_up > settled:
            self._settled, self._regret = payoffs.index(runner_up), 0.0
        return moves

    def _next_trial(self, payoffs: list[float]) -> int:
        """A larger shape's acceptance is stale. Of a smaller one, only the cost can be."""
        if not payoffs[0]:
            return 0
        close = _WORTH_A_TRIAL * payoffs[self._settled]
        candidates = [i for i in range(self._settled) if not payoffs[i] or payoffs[i] > close]
        candidates += range(len(payoffs))[self._settled + 1 :][:1]
        if self._credit < _TRIAL_PRICE or not candidates:
            return self._settled
        return min(candidates, key=self._last_used.__getitem__)
