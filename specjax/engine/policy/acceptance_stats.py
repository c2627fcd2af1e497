"""Running figures of how drafts fare, from which the policy prices a shape."""

from collections.abc import Sequence

import numpy as np

from specjax.engine.outputs.request_state import SequenceOutput

_DECAY = 0.85  # of older figures, at each review
_LEAST_WEIGHT = 4.0  # in rounds; a figure that rests on fewer does not decay


class NodeAcceptance:
    """For each node by its number, the shares of rounds that checked it and that accepted it."""

    def __init__(self, nodes: int) -> None:
        self.checked = np.zeros(nodes)
        self.accepted = np.zeros(nodes)
        self.drafting_rounds = 1
        self._weights = np.zeros(nodes)

    def count(self, outputs: Sequence[SequenceOutput], rounds: int, size: int) -> None:
        """Takes all outputs of some `rounds` with trees of `size` nodes."""
        drafted = [output.drafted for output in outputs]
        checked = (np.arange(size)[:, None] <= drafted).sum(axis=1)
        accepted_nodes = [node for output in outputs for node in (0, *output.nodes)]
        accepted = np.bincount(accepted_nodes, minlength=size)
        if size > 1:
            self.drafting_rounds += rounds
        self._weights[self._weights > _LEAST_WEIGHT] *= _DECAY
        self._weights[:size] += rounds
        rate = rounds / self._weights[:size]
        self.checked[:size] += rate * (checked / len(outputs) - self.checked[:size])
        self.accepted[:size] += rate * (accepted / len(outputs) - self.accepted[:size])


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
