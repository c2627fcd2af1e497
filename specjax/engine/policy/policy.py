"""The draft-budget policy: before each round, the shape that should give the most tokens a second.

Shapes extend one another, so the acceptance of each node, with the measured cost of each shape,
prices them all. Trials of the shapes not in use keep those figures fresh, within an allowance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.core.tree_shape import Shape
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.policy.acceptance_stats import Evenness, NodeAcceptance
from specjax.engine.policy.cost_model import RoundCosts
from specjax.engine.policy.draft_shapes import DraftShapes

# Python is slow after a pass has emptied the processor's caches, so the choice is reviewed only
# after this many rounds.
_REVIEW_ROUNDS = 6
_SHORT_TRIAL_ROUNDS = 2
_LONGEST_TRIAL_ROUNDS = 24
# Each round earns this credit for trials of other shapes, counted in rounds. A trial starts when
# the credit has reached the price, and is charged the time that it loses.
_TRIAL_ALLOWANCE = 0.01
_TRIAL_PRICE = 0.15
# A smaller shape is tried if its payoff is at least this share of the chosen shape's.
_WORTH_A_TRIAL = 0.85
# The choice changes once another shape would have saved this many rounds. A batch shows its
# acceptance sooner, so for one this is divided by the square root of its size.
_MAX_REGRET = 1.5
# A drafter that costs little may learn as it goes. So it is credited with this many tokens a
# round, divided by the square root of the rounds that it has drafted.
_EXPLORATION_BONUS = 0.5
# A batch lasts as long as its slowest sequence, so drafts for the others earn less.
_BATCH_SURCHARGE = 1.3
_LEAST_EVENNESS = 0.25

_PLAIN = 0  # its index among the shapes


class BatchClass(NamedTuple):
    """Costs depend on the batch and the context, so they are learned for each class apart."""

    bucket: int
    log_batch: int
    log_context: int


class Plan(NamedTuple):
    shape: Shape
    costs: np.ndarray | None  # by the number of drafts in the batch, if the round is to trim
    batch_class: BatchClass | None = None  # None if there is nothing to learn from the round


class Policy:
    def __init__(self, shapes: DraftShapes) -> None:
        self.shapes = shapes
        self._acceptance = NodeAcceptance(shapes.shapes[-1].size, shapes.max_depth)
        self._choosers: dict[BatchClass, _ShapeChooser] = {}

    def plan(self, lengths: Sequence[int], bucket: int, is_mixed: bool = False) -> Plan:
        """A round that `is_mixed` with chunks of prompts cannot be timed, so it is no trial."""
        if len(self.shapes.shapes) == 1:
            return Plan(self.shapes.shapes[0], None)
        batch = len(lengths)
        mean_length = sum(lengths) // batch
        key = BatchClass(bucket, (batch - 1).bit_length(), (mean_length // 512).bit_length())
        if key not in self._choosers:
            # The context changes costs little, so the choice for another length is a good start.
            alike = [each for other, each in self._choosers.items() if other[:2] == key[:2]]
            first = alike[-1].best if alike else None
            self._choosers[key] = _ShapeChooser(self.shapes, key, self._acceptance, first)
        chooser = self._choosers[key]
        return chooser.plan(chooser.safe_choice if is_mixed else chooser.choice, batch)

    def record(
        self,
        plan: Plan,
        outputs: Sequence[SequenceOutput],
        seconds: float,
        resume_seconds: float,
        others_wait: bool = False,
    ) -> None:
        """Takes a round's results and its time, and the time that the drafter took to catch up.

        A round that was sent early may have a shape that is no longer the choice. It is ignored.
        """
        chooser = self._choosers.get(plan.batch_class) if plan.batch_class else None
        if chooser and plan.shape == chooser.shape:
            chooser.record(outputs, seconds, resume_seconds, others_wait)


class _ShapeChooser:
    """Chooses for one class of batches. Shapes are known by their index."""

    def __init__(
        self,
        shapes: DraftShapes,
        batch_class: BatchClass,
        acceptance: NodeAcceptance,
        first_choice: int | None,
    ) -> None:
        self._all_shapes = shapes
        self._shapes = shapes.for_batch(batch_class.bucket)
        self._batch_class = batch_class
        self._acceptance = acceptance
        self._costs = RoundCosts(len(self._shapes), shapes.free_rows)
        self._evenness = Evenness()
        self._exploration_bonus = _EXPLORATION_BONUS if shapes.large_is_free else 0.0

        self.best = self._first_choice() if first_choice is None else first_choice
        self.choice = self.best  # the shape in use, which is another one during a trial
        self._rounds = 0
        self._trial_rounds = 0
        self._last_used = [0] * len(self._shapes)
        self._trial_credit = 0.0  # in rounds
        self._regret = 0.0  # in rounds

        drafts_are_cheap = shapes.large_is_free and batch_class.bucket == 1
        self._start_period(_REVIEW_ROUNDS if drafts_are_cheap else _SHORT_TRIAL_ROUNDS + 1)

    def _first_choice(self) -> int:
        """The widest shape whose rows are free, on a platform that has such rows."""
        free_rows = self._all_shapes.free_rows
        if not free_rows:
            return 1  # the smallest draft loses least if the drafter is useless
        batch = min(2**self._batch_class.log_batch, self._batch_class.bucket)
        free = [i for i, shape in enumerate(self._shapes) if batch * shape.size <= free_rows]
        return max(free, default=_PLAIN)

    def _start_period(self, rounds: int) -> None:
        self._period_rounds = rounds
        self._rounds_left = rounds
        self._outputs: list[SequenceOutput] = []
        self._plans: dict[tuple[int, int], Plan] = {}

    @property
    def shape(self) -> Shape:
        return self._shapes[self.choice]

    @property
    def safe_choice(self) -> int:
        """The best shape; but plain if drafts cannot be trimmed, and are not known to pay."""
        is_safe = self._all_shapes.trims or self._costs.known(_PLAIN)
        return self.best if is_safe else _PLAIN

    def plan(self, index: int, batch: int) -> Plan:
        if (index, batch) not in self._plans:
            costs = self._trimming_costs(index, batch)
            self._plans[index, batch] = Plan(self._shapes[index], costs, self._batch_class)
        return self._plans[index, batch]

    def _trimming_costs(self, index: int, batch: int) -> np.ndarray | None:
        count = self._all_shapes.num_costs(self._shapes[index], self._batch_class.bucket)
        if not count:
            return None
        costs = self._costs.hopeful_seconds(index, batch + np.arange(count)).astype(np.float32)
        if batch == 1:
            return costs
        surcharge = _BATCH_SURCHARGE / max(self._evenness.share, _LEAST_EVENNESS)
        return costs[0] + surcharge * np.maximum(costs - costs[0], 0)

    def record(
        self,
        outputs: Sequence[SequenceOutput],
        seconds: float,
        resume_seconds: float,
        others_wait: bool,
    ) -> None:
        batch = len(outputs)
        size = self.shape.size
        if self._all_shapes.trims:
            rows = batch + sum(output.drafted for output in outputs)
        else:
            rows = batch * size
        self._costs.record(self.choice, rows, seconds)
        self._trial_credit = min(self._trial_credit + _TRIAL_ALLOWANCE, 1)
        self._trial_credit -= resume_seconds / max(seconds, 1e-9)
        self._outputs += outputs
        self._rounds_left -= 1
        if self._rounds_left:
            return

        self._acceptance.count(self._outputs, self._period_rounds, self.shape)
        if size > 1:
            self._evenness.count(self._outputs, self._period_rounds, batch, others_wait)
        self._review([self._payoff(index, batch) for index in range(len(self._shapes))])

    def _payoff(self, index: int, batch: int) -> float:
        """Tokens a second for each sequence; 0 until the shape has been timed."""
        if not self._costs.known(index):
            return 0.0
        size = self._shapes[index].size
        acceptance = self._acceptance
        nodes = acceptance.checked[:size].sum() if self._all_shapes.trims else size
        tokens = 1 + self._evenness.share * acceptance.accepted_drafts(self._shapes[index])
        if size > 1:
            tokens += self._exploration_bonus / acceptance.drafting_rounds**0.5 / batch
        return float(tokens / self._costs.seconds(index, batch * nodes))

    def _review(self, payoffs: list[float]) -> None:
        trial_goes_on = self._charge_trial(payoffs)
        self._rounds += self._period_rounds
        self._last_used[self.choice] = self._rounds
        if self._update_best(payoffs) or not trial_goes_on:
            self.choice = self._next_choice(payoffs)
        self._start_period(_REVIEW_ROUNDS if self.choice == self.best else _SHORT_TRIAL_ROUNDS)

    def _charge_trial(self, payoffs: list[float]) -> bool:
        """Whether a trial should go on. A larger shape needs many rounds to show its acceptance."""
        if self.choice == self.best:
            self._trial_rounds = 0
            return False
        self._trial_rounds += self._period_rounds
        loss = payoffs[self.best] / payoffs[self.choice] - 1
        is_first_plain_trial = self.choice == _PLAIN and not self._last_used[_PLAIN]
        if not is_first_plain_trial:  # which is free, since plain decoding must be timed once
            self._trial_credit -= self._period_rounds * max(loss, 0.02)
        is_unproven = self.choice > self.best and self._trial_rounds < _LONGEST_TRIAL_ROUNDS
        return is_unproven and (loss < 0 or self._trial_credit > 0)

    def _update_best(self, payoffs: list[float]) -> bool:
        """Moves to a better shape once staying has cost enough, and says whether it did."""
        current = payoffs[self.best]
        rival = max(payoff for index, payoff in enumerate(payoffs) if index != self.best)
        self._regret = max(self._regret + self._period_rounds * (rival / current - 1), 0)
        max_regret = _MAX_REGRET / 2 ** (self._batch_class.log_batch / 2)
        if self._regret <= max_regret or rival <= current:
            return False
        self.best = payoffs.index(rival)
        self._regret = 0.0
        return True

    def _next_choice(self, payoffs: list[float]) -> int:
        """The best shape, or one to try.

        The next larger shape is always worth a trial, since its extra nodes are not being
        observed. A smaller one's nodes are, so it is tried only if its payoff is close.
        """
        if not payoffs[_PLAIN]:
            return _PLAIN
        close = _WORTH_A_TRIAL * payoffs[self.best]
        candidates = [i for i in range(self.best) if not payoffs[i] or payoffs[i] > close]
        if self.best + 1 < len(payoffs):
            candidates.append(self.best + 1)
        if self._trial_credit < _TRIAL_PRICE or not candidates:
            return self.best
        return min(candidates, key=self._last_used.__getitem__)
