"""Running figures of how drafts fare, from which the policy prices a shape."""

from collections.abc import Sequence

import numpy as np

from specjax.core.tree_shape import Shape
from specjax.engine.outputs.request_state import SequenceOutput

_DECAY = 0.85  # of older figures, at each review
_LEAST_WEIGHT = 4.0  # in rounds; a figure that rests on fewer does not decay


class NodeAcceptance:
    """For each node by its number, the shares of rounds that checked it and that accepted it.

    Acceptances are kept by depth too, since a large tree's first nodes may lie deeper than a small
    shape reaches.
    """

    def __init__(self, nodes: int, depth: int) -> None:
        self.checked = np.zeros(nodes)
        self.drafting_rounds = 1
        self._accepted = np.zeros((nodes, depth + 1))
        self._weights = np.zeros((nodes, depth + 1))

    def accepted_drafts(self, shape: Shape) -> float:
        """How many a round of this shape should accept."""
        return float(self._accepted[: shape.size, : shape.depth + 1].sum())

    def count(self, outputs: Sequence[SequenceOutput], rounds: int, shape: Shape) -> None:
        """Takes all outputs of some `rounds` with trees of one shape."""
        size = shape.size
        drafted = [output.drafted for output in outputs]
        checked = (np.arange(size)[:, None] <= drafted).sum(axis=1)
        depths = shape.depth + 1
        cells = [
            node * depths + min(depth, shape.depth)
            for output in outputs
            for depth, node in enumerate(output.nodes, start=1)
        ]
        accepted = np.bincount(cells, minlength=size * depths).reshape(size, depths)
        if size > 1:
            self.drafting_rounds += rounds

        reach = np.s_[:size, :depths]
        self._weights[self._weights > _LEAST_WEIGHT] *= _DECAY
        self._weights[reach] += rounds
        rate = rounds / self._weights[reach]
        self.checked[:size] += rate[:, 0] * (checked / len(outputs) - self.checked[:size])
        self._accepted[reach] += rate * (accepted / len(outputs) - self._accepted[reach])


class Evenness:
    """The median sequence's accepted drafts, as a share of the mean.

    Unless others wait for their seats, a few sequences that race ahead end the batch no sooner.
    """

    def __init__(self) -> None:
        self.share = 1.0
        self._accepted = np.zeros(0)  # by sequence

    def count(
        self, outputs: Sequence[SequenceOutput], rounds: int, batch: int, others_wait: bool
    ) -> None:
        if others_wait or batch < 3:
            self.share = 1.0
            return
        if len(outputs) != rounds * batch:  # a request joined or left
            return
        lengths = [len(output.nodes) for output in outputs]
        earlier = _DECAY * self._accepted if len(self._accepted) == batch else 1
        self._accepted = earlier + np.reshape(lengths, (rounds, batch)).sum(axis=0)
        self.share = min(float(np.median(self._accepted) / max(self._accepted.mean(), 1e-9)), 1)
